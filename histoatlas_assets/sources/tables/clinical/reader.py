"""Read clinical and purity tables into ``CLINICAL_SCHEMA``, with one row per patient."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl

from histoatlas_assets.errors import InputError
from histoatlas_assets.sources.tables.clinical.cells import MAX_YEARS, ClinicalCells
from histoatlas_assets.sources.tables.clinical.survival import find_endpoints, read_endpoint
from histoatlas_assets.sources.tables.parsing.column_names import (
    CANCER_TYPE_COLUMNS,
    CLINICAL_SYNONYMS,
    format_names,
    normalize_name,
    normalize_names,
)
from histoatlas_assets.sources.tables.parsing.matrix import CONFLICT_REASON, ParsedTables
from histoatlas_assets.sources.tables.parsing.measurements import (
    aggregate_by_patient,
    read_sample_rows,
    select_numeric_columns,
    select_value_columns,
)
from histoatlas_assets.sources.tables.parsing.samples import (
    find_barcode_columns,
    find_id_columns,
    harmonize_labels,
    open_patient_table,
    read_text_columns,
    require_patients,
    select_configured_columns,
)
from histoatlas_assets.sources.tables.parsing.spec import TableSpec
from histoatlas_assets.sources.tables.parsing.table import TableReader
from histoatlas_assets.sources.tables.targets import normalize_categories
from histoatlas_core.cohort.barcodes import find_barcode, normalize_patient_id
from histoatlas_core.cohort.patients import harmonize_patient_ids, select_samples
from histoatlas_core.cohort.selection import ENDPOINTS, normalize_cancer_type
from histoatlas_core.cohort.stages import parse_stage, parse_tnm

CLINICAL_SCHEMA = pl.Schema(
    [
        *((name, pl.String()) for name in ("patient", "cancer_type", "sex", "stage", "site")),
        *((name, pl.String()) for name in ("t_stage", "n_stage", "m_stage", "msi")),
        ("age", pl.Float64()),
        ("purity", pl.Float64()),
        *((f"{endpoint}_days", pl.Float64()) for endpoint in ENDPOINTS),
        *((f"{endpoint}_event", pl.Boolean()) for endpoint in ENDPOINTS),
        ("redacted", pl.Boolean()),
    ]
)
"""Every column is always present, with null for missing values. ``sex`` is female or male, and ``stage`` is I to IV."""

_SEX_CODES = (
    dict.fromkeys(normalize_names("f female woman w"), "female")
    | dict.fromkeys(normalize_names("m male man"), "male")
    | dict.fromkeys(normalize_names("u x other intersex diverse unspecified"))
)
_REDACTED_CODES = dict.fromkeys(normalize_names("redacted yes y true 1"), True) | dict.fromkeys(
    normalize_names("no n false 0"), False
)
_CODED_COLUMNS: dict[str, tuple[Callable[[str], object], str, str]] = {
    "sex": (lambda text: _SEX_CODES[normalize_name(text)], "female or male", "female"),
    "stage": (parse_stage, "a stage from I to IV", "II"),
    **{f"{axis.lower()}_stage": (partial(parse_tnm, letter=axis), f"a {axis} stage", f"{axis}1") for axis in "TNM"},
    "redacted": (lambda text: _REDACTED_CODES[normalize_name(text)], "yes or no", "yes"),
}
"""For each coded column: the value parser, a description of a valid value, and an example."""


def read_clinical(root: Path, specs: Sequence[TableSpec], extra_columns: Sequence[str] = ()) -> ParsedTables:
    """Merge the clinical tables. ``extra_columns`` are columns that the settings use; a table may have only those."""
    tables = [open_patient_table(root, spec) for spec in specs]
    return _merge_tables(tables, [_read_clinical_table(table, extra_columns) for table in tables])


def read_clinical_column(root: Path, specs: Sequence[TableSpec], name: str) -> pl.DataFrame | None:
    """Return the columns ``patient`` and ``value`` (text), or None if no table has ``name``. Earlier tables win."""
    merged = None
    for table in (open_patient_table(root, spec) for spec in specs):
        if (column_index := table.find_column([normalize_name(name)])) is None:
            continue
        ids, columns = read_text_columns(table, [column_index], tumour_only=False)
        values = normalize_categories(table, columns[column_index])
        # The quoted name appears in error messages, and cannot collide with "patient".
        rows = pl.DataFrame({"patient": _parse_patient_ids(ids), repr(table.names[column_index]): values})
        if values.null_count() < len(ids):
            rows = _merge_patient_rows(table, rows)
        rows.columns = ["patient", "value"]
        merged = rows if merged is None else pl.concat([merged, _align_patient_ids(merged, rows)])
    if merged is None:
        return None
    return (
        merged.drop_nulls()
        .unique("patient", keep="first", maintain_order=True)
        .with_columns(pl.col("value").map_batches(harmonize_labels, pl.String))
    )


def _parse_patient_ids(ids: pl.Series) -> pl.Series:
    return pl.Series([normalize_patient_id(text) for text in ids], dtype=pl.String)


def _align_patient_ids(earlier: pl.DataFrame, later: pl.DataFrame) -> pl.DataFrame:
    """Return ``later`` with its patient IDs spelled as in ``earlier``."""
    _, ids = harmonize_patient_ids([earlier["patient"].to_list(), later["patient"].to_list()])
    return later.with_columns(patient=pl.Series(ids, dtype=pl.String))


def read_purities(root: Path, specs: Sequence[TableSpec]) -> ParsedTables:
    tables = [open_patient_table(root, spec) for spec in specs]
    return _merge_tables(tables, [_read_purity_table(table, _find_purity_column(table)) for table in tables])


def _read_purity_table(table: TableReader, column_index: int) -> pl.DataFrame:
    measurements = read_sample_rows(table, [column_index], dtype=np.float64)
    fractions = _to_fraction(table, table.names[column_index], pl.Series(measurements.values[:, 0], nan_to_null=True))
    matrix = aggregate_by_patient(table, measurements._replace(values=fractions.to_numpy()[:, None]))
    return pl.DataFrame({"patient": matrix.patients, "purity": matrix.values[:, 0]})


def _to_fraction(table: TableReader, name: str, values: pl.Series) -> pl.Series:
    """Return purity as a fraction. The values are percentages if most of them exceed 1."""
    is_percentage = (values > 1).sum() > (values <= 1).sum()
    invalid_values = values.filter(~values.is_between(0, 100 if is_percentage else 1))
    if len(invalid_values):
        raise InputError(
            f"{table.path}, column {name!r}: {invalid_values[0]:g} is not a valid purity. "
            "Use either fractions from 0 to 1 or percentages throughout."
        )
    return values / 100 if is_percentage else values


def _find_purity_column(table: TableReader) -> int:
    if table.spec.columns is None and (column_index := table.find_column(CLINICAL_SYNONYMS["purity"])) is not None:
        return column_index
    column_indices = select_numeric_columns(table, select_value_columns(table))
    if len(column_indices) != 1:
        raise InputError(
            f"{table.path} has no column 'purity'. Its columns: {format_names(table.names, 20)}. "
            'Map the column: rename = { "..." = "purity" }.'
        )
    return column_indices[0]


def find_cancer_type_column(table: TableReader) -> int | None:
    """Return the index of the cancer type column. The name ``type`` qualifies only in a table of TCGA barcodes."""
    tcga_synonyms = normalize_names("type") if find_barcode_columns(table) else ()
    return table.find_column(CANCER_TYPE_COLUMNS + tcga_synonyms)


def normalize_cancer_types(labels: pl.Series) -> pl.Series:
    return harmonize_labels(
        labels.replace({label: normalize_cancer_type(label) for label in labels.drop_nulls().unique()})
    )


def _read_clinical_table(table: TableReader, extra_columns: Sequence[str]) -> pl.DataFrame:
    extra_indices = {
        repr(table.names[column_index]): column_index
        for column_index in table.find_columns(map(normalize_name, extra_columns))
    }
    if table.spec.columns is not None:
        selected_indices = {*select_configured_columns(table, range(len(table.names))), *find_id_columns(table)}
        table.set_names(
            [name if column_index in selected_indices else "" for column_index, name in enumerate(table.names)]
        )
    source_indices = {name: list(table.find_columns(synonyms)) for name, synonyms in CLINICAL_SYNONYMS.items()}
    type_column = find_cancer_type_column(table)
    source_indices["cancer_type"] = [] if type_column is None else [type_column]
    for name in ("age", "site", "purity", "msi"):
        source_indices[name] = source_indices[name][:1]
    endpoints = find_endpoints(table)
    column_indices = [column_index for indices in source_indices.values() for column_index in indices]
    column_indices += [column_index for source in endpoints.values() for column_index in source.column_indices]
    column_indices += extra_indices.values()
    if not column_indices:
        extra_names = f", nor {format_names(extra_columns)}" if extra_columns else ""
        raise InputError(
            f"{table.path} has none of the clinical columns, such as os_days, os_event, age, sex or stage"
            f"{extra_names}. Its columns: {format_names(table.names, 20)}. "
            'Map them: rename = { "Column name" = "age" }.'
        )
    # GDC exports have one row per diagnosis, and this column marks the primary one.
    primary_column = table.find_column(normalize_names("diagnosis_is_primary_disease"))
    read_indices = {*column_indices} if primary_column is None else {*column_indices, primary_column}
    ids, text_columns = read_text_columns(table, sorted(read_indices), tumour_only=False)
    unused_indices = set(range(len(table.names))) - {*column_indices, *find_id_columns(table)}
    table.report.record_exclusions(
        "unrecognized columns", filter(None, (table.names[index] for index in sorted(unused_indices)))
    )

    cells = ClinicalCells(table, ids, text_columns)
    columns = {"patient": _parse_patient_ids(ids)} | {
        name: normalize_categories(table, text_columns[column_index]) for name, column_index in extra_indices.items()
    }
    columns |= {
        name: _parse_clinical_column(cells, name, indices) for name, indices in source_indices.items() if indices
    }
    for endpoint, source in endpoints.items():
        columns |= read_endpoint(cells, endpoint, source)
    # A row without any value, such as a footnote, must not count as a patient who has no date of death.
    has_values = pl.any_horizontal(column.is_not_null() for column in text_columns.values())
    rows = pl.DataFrame(columns).with_columns(pl.when(has_values).then(pl.exclude("patient")))
    if primary_column is not None:
        rows = rows.filter(text_columns[primary_column].str.to_lowercase().ne_missing("false"))
    return _merge_patient_rows(table, rows).drop(pl.selectors.by_name(extra_indices))


def _parse_clinical_column(cells: ClinicalCells, name: str, column_indices: Sequence[int]) -> pl.Series:
    """Return the ``CLINICAL_SCHEMA`` column ``name`` from these source columns, listed in order of precedence."""
    table, column_index = cells.table, column_indices[0]
    if name in _CODED_COLUMNS:  # For example, the clinical stage fills in a missing pathological stage.
        candidates = [
            cells.parse_coded_column(index, CLINICAL_SCHEMA[name], *_CODED_COLUMNS[name]) for index in column_indices
        ]
        return pl.select(pl.coalesce(candidates)).to_series()
    if name == "age":
        # GDC exports give age_at_diagnosis in days.
        is_in_days = (
            normalize_name(table.names[column_index]) == "ageatdiagnosis"
            and table.find_column(normalize_names("days_to_birth")) is not None
        )
        years = cells.parse_numeric_column(column_index) / (365.25 if is_in_days else 1)
        cells.reject_invalid_rows(column_index, ~years.is_between(0, MAX_YEARS), "an age in years")
        return years
    if name == "purity":
        selected_ids = cells.ids.gather([rows[0] for rows in select_samples(cells.ids.to_list()).by_patient.values()])
        fractions = _to_fraction(table, table.names[column_index], cells.parse_numeric_column(column_index))
        return fractions.set(~cells.ids.is_in(selected_ids.implode()), None)
    return (normalize_cancer_types if name == "cancer_type" else harmonize_labels)(cells.columns[column_index])


def _merge_patient_rows(table: TableReader, rows: pl.DataFrame) -> pl.DataFrame:
    """Merge each patient's rows, such as one per sample or treatment. Raise InputError if they conflict."""
    values = pl.exclude("patient")
    is_empty = rows.select(pl.all_horizontal(values.is_null())).to_series()
    table.report.record_exclusions("rows with no values", rows["patient"].filter(is_empty))
    distinct = rows.filter(~is_empty).group_by("patient").agg(values.drop_nulls().unique().sort()).sort("patient")
    for name in distinct.columns[1:]:
        conflicts = distinct.filter(pl.col(name).list.len() > 1)
        if len(conflicts):
            raise InputError(
                f"{table.path}: patient {conflicts['patient'][0]!r} has rows that disagree on {name}: "
                f"{format_names(map(str, conflicts[name][0]))}. Keep one row, or make them agree."
            )
    table.report.patients = distinct["patient"].to_list()
    require_patients(table)
    return distinct.with_columns(values.list.first())


def _merge_tables(tables: Sequence[TableReader], frames: Sequence[pl.DataFrame]) -> ParsedTables:
    merged = pl.DataFrame(schema=CLINICAL_SCHEMA)
    for table, frame in zip(tables, frames, strict=True):
        merged, conflicting_patients = merge_clinical_frames(merged, frame)
        table.report.record_exclusions(CONFLICT_REASON, conflicting_patients)
    return ParsedTables([table.report for table in tables], frames={"patients": merged})


def merge_clinical_frames(earlier: pl.DataFrame, later: pl.DataFrame) -> tuple[pl.DataFrame, list[str]]:
    """Fill the missing values of ``earlier`` from ``later``. Also return the patients with conflicting values.

    An endpoint's time and event always come from the same table.
    """
    later = pl.concat([pl.DataFrame(schema=CLINICAL_SCHEMA), _align_patient_ids(earlier, later)], how="diagonal")
    joined = earlier.join(later, on="patient", how="full", coalesce=True, validate="1:1", suffix="_later")
    joined = joined.sort("patient")
    values, conflict_masks = [], []
    for name, dtype in list(CLINICAL_SCHEMA.items())[1:]:
        endpoint = name.partition("_")[0]
        linked_columns = [f"{endpoint}_days", f"{endpoint}_event"] if endpoint in ENDPOINTS else [name]
        earlier_value, later_value = pl.col(name), pl.col(f"{name}_later")
        is_earlier_complete = pl.all_horizontal(pl.col(linked_columns).is_not_null())
        is_later_empty = pl.all_horizontal(pl.col(f"{column}_later").is_null() for column in linked_columns)
        values.append(
            pl.when(is_earlier_complete | is_later_empty).then(earlier_value).otherwise(later_value).alias(name)
        )
        conflict_masks.append(
            ~earlier_value.is_close(later_value, rel_tol=0.002) if dtype == pl.Float64 else earlier_value != later_value
        )
    merged = joined.select("patient", *values)
    merged = merged.with_columns(harmonize_labels(merged[name]) for name in ("cancer_type", "site", "msi"))
    return merged, joined.filter(pl.any_horizontal(conflict_masks))["patient"].to_list()


def extract_barcode_sites(patients: pl.Series) -> pl.Series:
    """Return the tissue source site of each TCGA barcode, and null for other IDs."""
    return pl.Series([barcode.site if barcode else None for barcode in map(find_barcode, patients)], dtype=pl.String)
