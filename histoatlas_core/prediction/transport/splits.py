"""Train/test splits of the transport test. Each is a list of folds in which every sample is tested once."""

from typing import NamedTuple

import numpy as np
import polars as pl

from histoatlas_core.array_types import BoolArray, Float64Array, IndexArray
from histoatlas_core.prediction.folds import assign_stratified_folds

FOLD_COUNT = 5


class Fold(NamedTuple):
    train: BoolArray
    test: BoolArray


def encode_groups(samples: pl.DataFrame, *columns: str) -> IndexArray:
    """Return a zero-based code for each distinct combination of ``columns``, in sorted order."""
    return samples.select(pl.struct(columns).rank("dense") - 1).to_series().to_numpy().astype(np.intp)


def _build_rotating_folds(fold_indices: IndexArray, buffer: bool = True) -> list[Fold]:
    """Build one fold per index, which tests on it and, with ``buffer``, excludes the next index from training.

    There is no buffer if there are fewer than ``FOLD_COUNT`` indices. Samples with index -1 are never used.
    """
    fold_count = fold_indices.max() + 1
    gap = int(buffer and fold_count == FOLD_COUNT)
    return [
        Fold((fold_indices >= 0) & ((fold_indices - index) % fold_count > gap), fold_indices == index)
        for index in range(fold_count)
    ]


def split_randomly(samples: pl.DataFrame, rng: np.random.Generator) -> list[Fold]:
    return _build_rotating_folds(assign_stratified_folds(encode_groups(samples, "slide", "label"), FOLD_COUNT, rng))


def split_by_region(samples: pl.DataFrame) -> list[Fold]:
    """Split each slide into five bands along its principal axis.

    The fifth of the samples nearest a band is its buffer.
    """
    positions = np.full(samples.height, np.nan)
    points = samples.select("x", "y").to_numpy()
    for rows in samples.with_row_index().drop_nulls(["x", "y"]).group_by("slide").agg("index")["index"]:
        positions[rows] = _rank_along_principal_axis(points[rows]) * FOLD_COUNT
    starts = np.clip(np.arange(FOLD_COUNT) - 0.5, 0, FOLD_COUNT - 2)
    return [
        Fold((positions < start) | (positions >= start + 2), np.floor(positions) == band)
        for band, start in enumerate(starts)
    ]


def _rank_along_principal_axis(points: Float64Array) -> Float64Array:
    """Return each point's rank along the first principal component, scaled to (0, 1)."""
    centred = points - points.mean(axis=0)
    axis = np.linalg.eigh(centred.T @ centred).eigenvectors[:, -1]
    axis *= np.sign(axis[np.abs(axis).argmax()])
    return np.asarray(((centred @ axis).argsort(kind="stable").argsort() + 0.5) / len(points))


def split_by_patient(samples: pl.DataFrame, strata: IndexArray, rng: np.random.Generator, buffer: bool) -> list[Fold]:
    """Split so that each patient is in one fold, and each stratum is spread evenly over the folds."""
    _, first, patient = np.unique(encode_groups(samples, "patient"), return_index=True, return_inverse=True)
    return _build_rotating_folds(assign_stratified_folds(strata[first], FOLD_COUNT, rng)[patient], buffer)


def split_by_site(samples: pl.DataFrame) -> list[Fold]:
    """Split by whole sites, assigning each, largest first, to the fold with the fewest patients so far."""
    sites = samples.drop_nulls("site").group_by("site").agg(pl.col("patient").n_unique())
    sizes = np.zeros(FOLD_COUNT, int)
    fold_by_site = {}
    for site, patient_count in sites.sort("patient", "site", descending=[True, False]).iter_rows():
        fold_by_site[site] = fold = int(sizes.argmin())
        sizes[fold] += patient_count
    return _build_rotating_folds(
        samples["site"].replace_strict(fold_by_site, default=-1, return_dtype=pl.Int64).to_numpy()
    )
