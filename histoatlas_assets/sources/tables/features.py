"""Read precomputed features, with one row per patient. Outcome columns are always excluded to prevent leakage."""

import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl
from numpy.typing import NDArray

from histoatlas_assets.errors import InputError
from histoatlas_assets.sources.tables.clinical.reader import find_cancer_type_column, normalize_cancer_types
from histoatlas_assets.sources.tables.parsing.blocks import Block
from histoatlas_assets.sources.tables.parsing.cells import mask_missing_values
from histoatlas_assets.sources.tables.parsing.column_names import (
    CLINICAL_KEYS,
    format_names,
    is_outcome,
    normalize_name,
    normalize_names,
    split_words,
)
from histoatlas_assets.sources.tables.parsing.matrix import ParsedTables, PatientMatrix
from histoatlas_assets.sources.tables.parsing.measurements import (
    Measurements,
    aggregate_by_patient,
    read_sample_rows,
    select_numeric_columns,
    select_value_columns,
)
from histoatlas_assets.sources.tables.parsing.samples import open_patient_table, validate_variable_names
from histoatlas_assets.sources.tables.parsing.spec import FeatureSpec
from histoatlas_assets.sources.tables.parsing.table import TableReader, find_duplicates
from histoatlas_core.cohort.barcodes import normalize_patient_id
from histoatlas_core.cohort.patients import harmonize_patient_ids

_STAIN_SUFFIX = re.compile(r"_(HE|FFPE)$")
"""PathAI appends one of these to every feature name, and the suffix differs between cohorts."""
_NON_FEATURE_KEYS = CLINICAL_KEYS | set(
    normalize_names("label class target response grade fold split batch dataset cohort year initial_pathologic_dx_year")
)


def read_features(root: Path, specs: Sequence[FeatureSpec], outcome_columns: Collection[str]) -> ParsedTables:
    """Read and merge the feature tables.

    The result has three frames: ``values`` (``patient``, then the features), ``types`` (the cancer type of the same
    rows) and ``logged`` (the names of the features that use log1p). ``outcome_columns`` are excluded in addition to
    the columns that ``is_outcome`` recognizes.
    """
    tables = [open_patient_table(root, spec) for spec in specs]
    harmonized_names = _harmonize_feature_names([table.names for table in tables])
    matrices, cancer_type_frames = [], []
    uses_log1p: dict[str, bool] = {}
    for spec, table in zip(specs, tables, strict=True):
        table.harmonized_names = [harmonized_names.get(name, name) for name in table.names]
        measurements, cancer_types = _read_feature_table(table, spec, outcome_columns)
        names = [harmonized_names.get(name, name) for name in measurements.names]
        if conflicts := [name for name in names if uses_log1p.setdefault(name, spec.log1p) != spec.log1p]:
            raise InputError(
                f"{table.path}: log1p differs between the tables that have {format_names(conflicts)}. "
                "Set the same `log1p` for all of them."
            )
        if spec.log1p:
            _validate_log1p_domain(table, measurements)
        matrices.append(replace(aggregate_by_patient(table, measurements, are_slides=True), names=names))
        cancer_type_frames.append(cancer_types)

    for table, matrix in zip(tables, matrices, strict=True):
        note = f"{len(matrix.names):,} features"
        if missing_names := sorted(uses_log1p.keys() - matrix.names):
            note += f"; it lacks {len(missing_names):,} that another table has: {format_names(missing_names, 3)}"
        table.report.notes.insert(0, note)
    values = _merge_feature_matrices(matrices)
    frames = {
        "values": values,
        "types": _align_cancer_types(values["patient"], pl.concat(cancer_type_frames), tables),
        "logged": pl.DataFrame({"name": [name for name in uses_log1p if uses_log1p[name]]}, {"name": pl.String}),
    }
    return ParsedTables([table.report for table in tables], frames=frames)


def _validate_log1p_domain(table: TableReader, measurements: Measurements) -> None:
    invalid_cells = np.argwhere(measurements.values <= -1)
    if invalid_cells.size:
        row, column = invalid_cells[0]
        raise InputError(
            f"{table.path}, column {measurements.names[column]!r}, row {measurements.ids[row]!r}: log1p is undefined "
            f"for {measurements.values[row, column]:g}. List such columns in a separate entry without log1p = true."
        )


def _merge_feature_matrices(matrices: Sequence[PatientMatrix]) -> pl.DataFrame:
    """Return one row per patient, sorted by ID. Values that several tables have for a patient are averaged."""
    frames = []
    for matrix, patients in zip(matrices, harmonize_patient_ids(matrix.patients for matrix in matrices), strict=True):
        frame = pl.DataFrame(matrix.values, matrix.names, orient="row").fill_nan(None)
        frames.append(frame.insert_column(0, pl.Series("patient", patients)))
    values = pl.concat(frames, how="diagonal")
    if values["patient"].is_duplicated().any():
        values = values.group_by("patient").mean()
    return values.sort("patient")


def _align_cancer_types(patients: pl.Series, cancer_types: pl.DataFrame, tables: Sequence[TableReader]) -> pl.DataFrame:
    """Return ``patient`` and ``cancer_type`` for each of ``patients``. Raise InputError if a patient has two types."""
    cancer_types = cancer_types.drop_nulls()
    _, ids = harmonize_patient_ids([patients.to_list(), cancer_types["patient"].to_list()])
    cancer_types = cancer_types.with_columns(
        normalize_cancer_types(cancer_types["cancer_type"]), patient=pl.Series(ids, dtype=pl.String)
    ).unique(maintain_order=True)
    if duplicates := find_duplicates(cancer_types["patient"]):
        paths = ", ".join(str(table.path) for table in tables)
        conflicting_types = format_names(cancer_types.filter(patient=duplicates[0])["cancer_type"])
        raise InputError(
            f"{paths}: patient {duplicates[0]!r} has the cancer types {conflicting_types}. "
            "Keep one, or give each tumour its own ID."
        )
    return patients.to_frame().join(cancer_types, "patient", "left", validate="1:1", maintain_order="left")


def _read_feature_table(
    table: TableReader, spec: FeatureSpec, outcome_columns: Collection[str]
) -> tuple[Measurements, pl.DataFrame]:
    """Return the features, and a frame with each row's ``patient`` and ``cancer_type``."""
    type_column = None if spec.cancer_type else find_cancer_type_column(table)
    cancer_types: list[str | None] = []

    def convert_block(block: Block, column_indices: Sequence[int], ids: pl.Series) -> NDArray[np.float64]:
        # The blocks can be iterated only once, so the cancer types are collected in the same pass.
        if type_column is None:
            cancer_types.extend([spec.cancer_type] * len(ids))
        else:
            cancer_types.extend(mask_missing_values(table.read_text_column(block, type_column)))
        return table.read_numeric_columns(block, column_indices, ids)

    measurements = read_sample_rows(table, _select_feature_columns(table, outcome_columns), convert_block, np.float64)
    validate_variable_names(table, measurements.names)
    patients = list(map(normalize_patient_id, measurements.ids))
    schema = {"patient": pl.String, "cancer_type": pl.String}
    return measurements, pl.DataFrame([patients, cancer_types], schema, orient="col")


def _select_feature_columns(table: TableReader, outcome_columns: Collection[str]) -> list[int]:
    uses_stain_suffix = 10 * sum(bool(_STAIN_SUFFIX.search(name)) for name in table.names) > 8 * len(table.names)
    outcome_keys = {normalize_name(name) for name in outcome_columns}

    def get_exclusion_reason(name: str) -> str | None:
        key = normalize_name(name)
        if is_outcome(name) or key in outcome_keys:
            return "outcome columns"
        is_clinical = (
            key in _NON_FEATURE_KEYS
            or split_words(name)[0] == "is"
            or (uses_stain_suffix and not _STAIN_SUFFIX.search(name))
        )
        return "clinical columns" if key == "cancertype" or (is_clinical and table.spec.columns is None) else None

    return select_numeric_columns(table, select_value_columns(table, get_exclusion_reason))


def _harmonize_feature_names(headers: Sequence[Sequence[str]]) -> dict[str, str]:
    """Map names that differ only in case, stain suffix or R's replacement of punctuation by dots to one name.

    That name is the first spelling that R has not rewritten. Names that one table distinguishes are not mapped.
    """
    stems = {name: _STAIN_SUFFIX.sub("", name).casefold() for header in headers for name in header}
    stems_by_r_spelling: dict[str, list[str]] = {}
    for stem in dict.fromkeys(stems.values()):
        r_spelling = re.sub(r"[^\w.]", ".", stem)
        if r_spelling != stem:
            stems_by_r_spelling.setdefault(r_spelling, []).append(stem)
    original_stems = {r_spelling: found[0] for r_spelling, found in stems_by_r_spelling.items() if len(found) == 1}
    resolved_stems = {name: original_stems.get(stem, stem) for name, stem in stems.items()}
    ambiguous_stems = {stem for header in headers for stem in find_duplicates(resolved_stems[name] for name in header)}
    first_names = {stem: name for name, stem in reversed(stems.items())}
    return {name: first_names[stem] for name, stem in resolved_stems.items() if stem not in ambiguous_stems}
