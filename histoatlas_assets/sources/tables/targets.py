"""Read continuous and categorical targets, and group their tables into target sets."""

from collections.abc import Sequence
from itertools import compress
from pathlib import Path

import numpy as np
import polars as pl

from histoatlas_assets.errors import InputError
from histoatlas_assets.sources.tables.molecular.genes import load_human_genes
from histoatlas_assets.sources.tables.parsing.cells import parse_numbers
from histoatlas_assets.sources.tables.parsing.column_names import (
    CANCER_TYPE_COLUMNS,
    format_names,
    is_outcome,
    is_time,
    normalize_name,
    normalize_names,
    select_by_pattern,
)
from histoatlas_assets.sources.tables.parsing.limits import check_size
from histoatlas_assets.sources.tables.parsing.matrix import (
    CONFLICT_REASON,
    CategoricalMatrix,
    ParsedTables,
    PatientMatrix,
    merge_matrices,
    pool_patients,
)
from histoatlas_assets.sources.tables.parsing.measurements import (
    PatientProvider,
    aggregate_by_patient,
    has_patients_as_columns,
    read_sample_columns,
    read_sample_rows,
    select_numeric_columns,
    select_value_columns,
)
from histoatlas_assets.sources.tables.parsing.samples import (
    group_rows_by_patient,
    harmonize_labels,
    open_patient_table,
    read_text_columns,
    validate_variable_names,
)
from histoatlas_assets.sources.tables.parsing.spec import CategoricalSpec, ContinuousSpec
from histoatlas_assets.sources.tables.parsing.table import TableReader

MAX_GROUPS = 100
_MAX_INTEGER_GROUPS = 10
"""A numeric column with more distinct values is treated as a measurement, unless ``columns`` selects it."""
_CIBERSORT_FIT_KEYS = normalize_names("p_value correlation rmse")
_COMMENT_KEYS = normalize_names("note notes remark remarks comment comments")
_RESERVED_SET_NAMES = frozenset({"expression", "mutations", "pathways"})


def read_continuous(root: Path, specs: Sequence[ContinuousSpec], get_known_patients: PatientProvider) -> ParsedTables:
    """Return one matrix per target set."""
    tables = [open_patient_table(root, spec) for spec in specs]
    matrices = [_read_continuous_table(table, get_known_patients) for table in tables]
    reports = [table.report for table in tables]
    target_sets = [
        merge_matrices(name, [matrices[index] for index in indices], [reports[index] for index in indices])
        for name, indices in _group_target_sets("continuous", specs, matrices).items()
    ]
    return ParsedTables(reports, target_sets)


def _read_continuous_table(table: TableReader, get_known_patients: PatientProvider) -> PatientMatrix:
    if table.spec.id is None and has_patients_as_columns(table, get_known_patients):
        measurements = read_sample_columns(table)
        indices = select_by_pattern(table.path, table.spec.columns, measurements.names)
        validate_variable_names(table, [measurements.names[index] for index in indices])
        return aggregate_by_patient(table, measurements, {measurements.names[index]: index for index in indices})
    is_cibersort = table.spec.columns is None and set(_CIBERSORT_FIT_KEYS) <= set(map(normalize_name, table.names))

    def get_exclusion_reason(name: str) -> str | None:
        if is_outcome(name) and name not in load_human_genes():
            return "outcome columns"
        return "CIBERSORT fit statistics" if is_cibersort and normalize_name(name) in _CIBERSORT_FIT_KEYS else None

    column_indices = select_numeric_columns(table, select_value_columns(table, get_exclusion_reason))
    measurements = read_sample_rows(table, column_indices)
    validate_variable_names(table, measurements.names)
    return aggregate_by_patient(table, measurements)


def read_categorical(root: Path, specs: Sequence[CategoricalSpec]) -> ParsedTables:
    """Return one frame per target set. In a conflict, the earlier table's value is kept."""
    tables = [open_patient_table(root, spec) for spec in specs]
    matrices = [_read_categorical_table(table) for table in tables]
    frames = {}
    for name, indices in _group_target_sets("categorical", specs, matrices).items():
        members, patients = pool_patients([matrices[index] for index in indices])
        columns: dict[str, pl.Series] = {}
        for index, matrix in zip(indices, members, strict=True):
            has_conflict = np.zeros(len(patients), bool)
            for column in matrix.align_to_patients(patients):
                earlier = columns.setdefault(column.name, column)
                has_conflict |= (earlier.str.to_lowercase() != column.str.to_lowercase()).fill_null(False).to_numpy()
                columns[column.name] = harmonize_labels(earlier.fill_null(column))
            tables[index].report.record_exclusions(CONFLICT_REASON, compress(patients, has_conflict))
        frames[name] = pl.DataFrame({"patient": patients} | columns)
    return ParsedTables([table.report for table in tables], frames=frames)


def _read_categorical_table(table: TableReader) -> CategoricalMatrix:
    has_endpoints = any(is_outcome(name) and is_time(name) for name in table.names)

    def get_exclusion_reason(name: str) -> str | None:
        if table.spec.columns is not None:
            return None
        if has_endpoints and is_outcome(name):
            return "outcome columns"
        if normalize_name(name) in _COMMENT_KEYS:
            return "comment columns"
        return "cancer type columns" if normalize_name(name) in CANCER_TYPE_COLUMNS else None

    column_indices = select_value_columns(table, get_exclusion_reason)
    validate_variable_names(table, [table.names[index] for index in column_indices])
    check_size(table.path, "cells of text", table.estimated_row_count * len(column_indices))
    ids, columns = read_text_columns(table, column_indices)
    frame = pl.DataFrame(_select_categorical_columns(table, list(columns.values())))
    has_values = frame.select(pl.any_horizontal(pl.all().is_not_null())).to_series()
    table.report.record_exclusions("rows with no values", ids.filter(~has_values))
    return _aggregate_categories(table, ids.filter(has_values), frame.filter(has_values))


def _select_categorical_columns(table: TableReader, columns: Sequence[pl.Series]) -> list[pl.Series]:
    """Return the columns that hold categories, with normalized labels."""
    is_requested = table.spec.columns is not None
    selected = []
    for cells in columns:
        numbers, labels = _try_parse_numbers(table, cells), normalize_categories(table, cells)
        group_count = labels.drop_nulls().n_unique()
        if is_requested and group_count > MAX_GROUPS:
            raise InputError(
                f"{table.path}, column {labels.name!r}: {group_count} distinct values, such as "
                f"{labels.drop_nulls()[0]!r}, are too many groups (the limit is {MAX_GROUPS}). "
                "Merge them, or remove the column from `columns`."
            )
        if not is_requested and numbers is not None and (group_count > _MAX_INTEGER_GROUPS or (numbers % 1 != 0).any()):
            table.report.record_exclusions("continuous columns", [labels.name])
        elif not 0 < group_count <= MAX_GROUPS:
            table.report.record_exclusions(f"columns that are empty or have over {MAX_GROUPS} groups", [labels.name])
        else:
            selected.append(labels)
    if not selected:
        raise InputError(
            f"{table.path} has no categorical column among {format_names(table.names, 10)}. "
            'Select one with columns = "...", or list the table under `continuous`.'
        )
    return selected


def _aggregate_categories(table: TableReader, ids: pl.Series, frame: pl.DataFrame) -> CategoricalMatrix:
    """Return one row per patient. Conflicts within a sample raise InputError, and between samples become null."""
    rows_by_patient = group_rows_by_patient(table, ids.to_list())
    row_indices = pl.Series([row for rows in rows_by_patient.values() for row in rows])
    patients = pl.Series([patient for patient, rows in rows_by_patient.items() for _ in rows])
    columns = {}
    for column in frame:
        samples = pl.DataFrame(
            {"patient": patients, "id": ids.gather(row_indices), "value": column.gather(row_indices)}
        )
        conflicts = (
            samples.drop_nulls().unique(["id", "value"], maintain_order=True).filter(pl.col("id").is_duplicated())
        )
        if len(conflicts):
            sample_id = conflicts["id"][0]
            labels = format_names(conflicts.filter(id=sample_id)["value"])
            raise InputError(f"{table.path}, column {column.name!r}: {sample_id!r} has {labels}. Keep one row.")
        value = pl.col("value").drop_nulls()
        merged = samples.group_by("patient", maintain_order=True).agg(value.first(), has_conflict=value.n_unique() > 1)
        reason = f"patients whose samples disagree on {column.name!r}"
        table.report.record_exclusions(reason, merged.filter("has_conflict")["patient"])
        columns[column.name] = merged["value"].set(merged["has_conflict"], None)
    return CategoricalMatrix("", table.report.patients, pl.DataFrame(columns))


def normalize_categories(table: TableReader, cells: pl.Series) -> pl.Series:
    """Give each category one spelling. In a numeric column, 1 and 1.0 are the same category."""
    is_numeric = _try_parse_numbers(table, cells) is not None
    return harmonize_labels(cells.str.replace(r"^(-?\d+)[.,]0$", "$1") if is_numeric else cells)


def _try_parse_numbers(table: TableReader, cells: pl.Series) -> pl.Series | None:
    """Return the cells as numbers, or None if any non-null cell is not a number."""
    values, is_invalid = parse_numbers(cells, table.decimal_mark)
    return values if not is_invalid.any() and values.null_count() == cells.null_count() else None


def _group_target_sets(
    kind: str, specs: Sequence[ContinuousSpec | CategoricalSpec], matrices: Sequence[PatientMatrix | CategoricalMatrix]
) -> dict[str, list[int]]:
    """Return the table indices of each target set, keyed by the set's name.

    Tables form one set if they have the same ``name``, or have no name, the same columns and disjoint patients.
    """

    def is_same_set(index: int, other_index: int) -> bool:
        if specs[index].name or specs[other_index].name:
            return specs[index].name == specs[other_index].name
        matrix, other = matrices[index], matrices[other_index]
        return set(matrix.names) == set(other.names) and set(matrix.patients).isdisjoint(other.patients)

    groups: list[list[int]] = []
    for index in range(len(specs)):
        for group in groups:
            if all(is_same_set(index, member) for member in group):
                group.append(index)
                break
        else:
            groups.append([index])

    used_names = {spec.name for spec in specs if spec.name}
    if reserved := sorted(used_names & _RESERVED_SET_NAMES):
        raise InputError(f"[tables] {kind}: name = {reserved[0]!r} is reserved for another target set. Change it.")
    used_names |= _RESERVED_SET_NAMES
    target_sets = {}
    for group in groups:
        spec = specs[group[0]]
        default_name = kind if len(groups) == 1 else Path(spec.path.removesuffix(".gz")).stem
        name = spec.name or (f"{default_name} {group[0] + 1}" if default_name in used_names else default_name)
        target_sets[name] = group
        used_names.add(name)
    return target_sets
