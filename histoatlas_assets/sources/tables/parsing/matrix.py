"""Patient-by-variable matrices, which are the input of the statistics."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import compress

import numpy as np
import polars as pl
from numpy.typing import NDArray

from histoatlas_assets.sources.tables.parsing.table import ParseReport
from histoatlas_core.cohort.patients import harmonize_patient_ids, match_patients

CONFLICT_REASON = "values that conflict with an earlier table, for patients"
_CHUNK_VALUES = 1 << 23


def iter_chunks(row_count: int, row_width: int) -> Iterable[slice]:
    """Return slices that cover ``row_count`` rows, each small enough to copy without a large allocation."""
    step = max(_CHUNK_VALUES // max(row_width, 1), 1)
    return (slice(start, start + step) for start in range(0, row_count, step))


@dataclass(frozen=True, eq=False)
class PatientMatrix:
    target_set: str
    patients: list[str]
    names: list[str]
    values: NDArray[np.float32]
    """Shape (patients, names), with NaN for missing values. Column-major, and memory-mapped if the table is cached."""

    @cached_property
    def _column_indices(self) -> dict[str, int]:
        return {name: index for index, name in enumerate(self.names)}

    def filter_present_names(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if name in self._column_indices]

    def align_to_patients(self, patients: Sequence[str], names: Sequence[str] | None = None) -> NDArray[np.float32]:
        """Return an array of shape (patients, names) in the given order, with NaN for absent patients and names."""
        rows = match_patients(list(patients), self.patients)
        columns = np.array(
            [self._column_indices.get(name, -1) for name in (self.names if names is None else names)], int
        )
        aligned = np.empty((len(rows), len(columns)), np.float32)
        for chunk in iter_chunks(len(columns), len(self.patients)):
            aligned[:, chunk] = self.values.T[columns[chunk]][:, rows].T
        aligned[rows < 0] = np.nan
        aligned[:, columns < 0] = np.nan
        return aligned


@dataclass(frozen=True, eq=False)
class CategoricalMatrix:
    target_set: str
    patients: list[str]
    values: pl.DataFrame
    """One row per patient and one string column per variable, with null for missing values."""

    @property
    def names(self) -> list[str]:
        return self.values.columns

    def align_to_patients(self, patients: Sequence[str], names: Sequence[str] | None = None) -> pl.DataFrame:
        """Return a frame of these patients and names in the given order, with null for absent ones."""
        rows = find_patient_rows(patients, self.patients)
        null_column = pl.repeat(None, len(rows), dtype=pl.String, eager=True)
        requested_names = self.names if names is None else names
        return pl.DataFrame(
            {name: self.values[name].gather(rows) if name in self.values else null_column for name in requested_names}
        )


def find_patient_rows(patients: Sequence[str], table_patients: Sequence[str]) -> pl.Series:
    """Return each patient's index in ``table_patients``, or null if absent, for use with ``gather``."""
    return pl.Series(match_patients(list(patients), list(table_patients))).replace(-1, None)


@dataclass
class ParsedTables:
    """The parsed content of all tables of one kind."""

    reports: list[ParseReport] = field(default_factory=list)
    """One report per table, in the order of the settings."""
    matrices: list[PatientMatrix] = field(default_factory=list)
    frames: dict[str, pl.DataFrame] = field(default_factory=dict)


def pool_patients[Matrix: (PatientMatrix, CategoricalMatrix)](
    matrices: Sequence[Matrix],
) -> tuple[list[Matrix], list[str]]:
    """Return the matrices with harmonized patient IDs, and the sorted union of those IDs."""
    harmonized_ids = harmonize_patient_ids(matrix.patients for matrix in matrices)
    all_patients = sorted({patient for ids in harmonized_ids for patient in ids})
    return [replace(matrix, patients=ids) for matrix, ids in zip(matrices, harmonized_ids, strict=True)], all_patients


def merge_matrices(target_set: str, matrices: Sequence[PatientMatrix], reports: Sequence[ParseReport]) -> PatientMatrix:
    """Merge by patient and name. In a conflict the earlier value is kept, and the later table's report records it."""
    if len(matrices) == 1:
        return replace(matrices[0], target_set=target_set)
    matrices, patients = pool_patients(matrices)
    names = list(dict.fromkeys(name for matrix in matrices for name in matrix.names))
    merged = PatientMatrix(target_set, patients, names, np.full((len(names), len(patients)), np.nan, np.float32).T)
    for matrix, report in zip(matrices, reports, strict=True):
        rows = match_patients(matrix.patients, patients)
        columns = np.array([merged._column_indices[name] for name in matrix.names])
        has_conflict = np.zeros(len(rows), bool)
        for chunk in iter_chunks(len(columns), len(rows)):
            cell_indices = np.ix_(rows, columns[chunk])
            earlier, later = merged.values[cell_indices], matrix.values[:, chunk]
            has_conflict |= (np.abs(earlier - later) > 0).any(axis=1)
            merged.values[cell_indices] = np.where(np.isnan(earlier), later, earlier)
        report.record_exclusions(CONFLICT_REASON, compress(matrix.patients, has_conflict))
    return merged
