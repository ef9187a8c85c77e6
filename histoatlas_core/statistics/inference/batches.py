"""Batching of tests that use the same patients, and assembly of their results."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import polars as pl

from histoatlas_core.array_types import BoolArray, Float64Array, FloatArray, IndexArray
from histoatlas_core.cohort.covariates import Design
from histoatlas_core.statistics.inference.status import EstimateStatus

_COUNT_COLUMNS = ("n", "n_events", "n_group", "groups")
_TILE_TESTS = 40_000
_MAX_TILE_VALUES = 4_000_000


def iter_missingness_patterns(values: FloatArray) -> Iterator[tuple[BoolArray, IndexArray]]:
    """Group the columns of a (patients, columns) matrix by their pattern of missing values.

    Yields the mask of non-missing patients and the column indices for each pattern.
    """
    is_observed = np.isfinite(values)
    columns: dict[bytes, list[int]] = {}
    for column, bits in enumerate(np.packbits(is_observed, axis=0).T):
        columns.setdefault(bits.tobytes(), []).append(column)
    for column_indices in columns.values():
        yield is_observed[:, column_indices[0]], np.array(column_indices)


def iter_test_batches(
    values: FloatArray, design: Design, names: Sequence[str] | None = None
) -> Iterator[tuple[Design, IndexArray]]:
    """Yield each batch of columns of ``values`` (patients, columns) that can share a design, with that design.

    The columns of a batch are non-missing for the same patients and have the same covariates. A column that duplicates
    a covariate is not adjusted for that covariate.
    """
    values = values[design.row_indices]
    for is_observed, columns in iter_missingness_patterns(values):
        cases = design.select_rows(is_observed)
        if not cases.covariates:
            yield cases, columns
            continue
        duplicated = cases.find_duplicated_covariates(
            values[np.ix_(np.flatnonzero(is_observed), columns)], names and [names[index] for index in columns]
        )
        for covariate in np.unique(duplicated):
            yield cases.drop_covariate(covariate), columns[duplicated == covariate]


class ResultTableBuilder:
    """An array of test results that is filled batch by batch. Cells that are never set become null."""

    def __init__(self, shape: tuple[int, ...], schema: Mapping[str, type[Any]]) -> None:
        self._schema = {"covariates": str, "n": int, "status": str} | dict(schema)
        self._schema |= dict.fromkeys(("effect", "ci_low", "ci_high", "p_value", "mdes"), float)
        self._cells = {name: np.full(shape, None if dtype is str else np.nan) for name, dtype in self._schema.items()}

    def set_values(self, *indices: IndexArray, **values: Any) -> None:
        """Assign ``values`` by column name to the block of cells that ``indices`` selects, one index array per axis."""
        cells = np.ix_(*indices)
        for name, value in values.items():
            self._cells[name][cells] = value

    def initialize_cells(
        self, design: Design, *indices: IndexArray, status: EstimateStatus = EstimateStatus.ok
    ) -> None:
        """Record the covariates, patient count and status of a block of tests."""
        self.set_values(
            *indices, covariates=", ".join(design.covariates), n=len(design.row_indices), status=status.value
        )

    def build_table(self) -> pl.DataFrame:
        """Return one row per cell, in C order. Where the status is not ok, numbers other than counts are null."""
        is_ok, columns = self._cells["status"] == EstimateStatus.ok.value, []
        for name, cells in self._cells.items():
            dtype = self._schema[name]
            if dtype is str:
                columns.append(pl.Series(name, cells.ravel().tolist(), pl.String))
            else:
                values = cells if name in _COUNT_COLUMNS else np.where(is_ok, cells, np.nan)
                column = pl.Series(name, values.ravel(), nan_to_null=True)
                columns.append(column if dtype is float else column.cast(dtype))
        return pl.DataFrame(columns)


def find_run_boundaries(codes: IndexArray) -> IndexArray:
    """Return the start index of each run of equal ``codes``, followed by the end of the last run."""
    return np.concatenate(([0], (codes[1:] != codes[:-1]).nonzero()[0] + 1, [len(codes)]))


def compute_group_means(values: FloatArray, codes: IndexArray) -> Float64Array:
    """Replace each row of ``values`` by the mean over its run of equal ``codes``."""
    edges = find_run_boundaries(codes)
    sizes = np.diff(edges)
    return np.repeat(np.add.reduceat(values, edges[:-1]) / sizes[:, None], sizes, axis=0)


def has_within_group_variation(values: FloatArray, codes: IndexArray) -> BoolArray:
    """Return whether each column of ``values`` varies within at least one run of equal ``codes``."""
    return np.asarray(((values[1:] != values[:-1]) & (codes[1:] == codes[:-1])[:, None]).any(axis=0))


def iter_batch_tiles(
    feature_indices: IndexArray, target_indices: IndexArray, row_count: int
) -> Iterator[tuple[IndexArray, IndexArray]]:
    """Split a batch of features × targets into tiles whose resamples fit in a few hundred megabytes."""
    if not len(feature_indices) * len(target_indices):
        return
    max_side = max(_MAX_TILE_VALUES // max(row_count, 1), 16)
    for feature_tile in np.array_split(
        feature_indices, math.ceil(len(feature_indices) / min(max_side, math.isqrt(_TILE_TESTS)))
    ):
        for target_tile in np.array_split(
            target_indices, math.ceil(len(target_indices) / min(max_side, _TILE_TESTS // len(feature_tile)))
        ):
            yield feature_tile, target_tile
