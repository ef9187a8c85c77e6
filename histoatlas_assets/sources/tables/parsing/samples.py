"""Identify the patient of each row, and exclude the rows that are not tumour samples."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import polars as pl

from histoatlas_assets.errors import InputError
from histoatlas_assets.sources.tables.parsing.blocks import Block
from histoatlas_assets.sources.tables.parsing.cells import mask_missing_values
from histoatlas_assets.sources.tables.parsing.column_names import (
    GENE_COLUMNS,
    PATIENT_COLUMNS,
    SAMPLE_TYPE_COLUMNS,
    format_names,
    is_identifier_column,
    normalize_name,
    select_by_pattern,
)
from histoatlas_assets.sources.tables.parsing.formats import open_table
from histoatlas_assets.sources.tables.parsing.spec import TableSpec
from histoatlas_assets.sources.tables.parsing.table import TableReader, find_duplicates
from histoatlas_core.cohort.barcodes import find_barcode, normalize_patient_id
from histoatlas_core.cohort.patients import select_samples

SUMMARY_ROW_PATTERN = r"(?i)^((grand |sub ?)?totals?|sum|mean|average|median|std|sd)[:.]?$"


def open_patient_table(root: Path, spec: TableSpec) -> TableReader:
    return open_table(root / spec.path, spec, PATIENT_COLUMNS + GENE_COLUMNS)


def find_barcode_columns(table: TableReader) -> list[int]:
    """Return the indices of the columns of TCGA barcodes, ordered from the most to the least specific barcodes."""
    head = table.first_block.filter_rows(np.arange(len(table.first_block)) < 100)
    column_count = len(table.names)
    cells = head.select_columns(range(column_count))
    if cells.dtype != pl.String or not len(head):
        return []
    has_prefix = cells.str.contains("(?i)tcga[-._]").fill_null(False).to_numpy().reshape(-1, column_count)
    specificity = {}
    for index in np.flatnonzero(2 * has_prefix.sum(axis=0) > len(head)).tolist():
        barcodes = list(filter(None, map(find_barcode, table.read_text_column(head, index).drop_nulls())))
        # A MAF also has a column of matched normal samples.
        if 2 * len(barcodes) > len(head) and "norm" not in normalize_name(table.names[index]):
            specificity[index] = sum(1 + (barcode.sample_type is not None) + barcode.is_frozen for barcode in barcodes)
    return sorted(specificity, key=lambda index: -specificity[index])


def find_id_columns(table: TableReader) -> tuple[int, int | None]:
    """Return the index of the patient ID column, and of another column with more specific barcodes if one exists."""
    barcode_columns = find_barcode_columns(table)
    sample_column = barcode_columns[0] if barcode_columns else None
    id_column: int | None
    if table.spec.id is not None:
        id_column = table.require_column(table.spec.rename.get(table.spec.id, table.spec.id), "Correct `id`.")
    elif (id_column := table.find_column(PATIENT_COLUMNS[:1])) is None:
        candidates = table.find_columns(PATIENT_COLUMNS)
        id_column = next(
            (index for index in candidates if index in barcode_columns or not barcode_columns), sample_column
        )
    if id_column is None:
        id_column = _find_row_name_column(table)
    if id_column is None:
        raise InputError(
            f"{table.path} has no column 'patient'. Its columns: {format_names(table.names, 20)}. "
            f'Set `id` to the column of patient IDs: {{ path = "{table.spec.path}", id = "..." }}.'
        )
    return id_column, None if sample_column == id_column else sample_column


def _find_row_name_column(table: TableReader) -> int | None:
    """Return the column of row names that R and pandas write. A column of row numbers does not qualify."""
    for index, name in enumerate(table.names):
        is_unnamed = not name or (index == 0 and is_identifier_column(name))
        if is_unnamed and table.read_text_column(table.first_block, index).str.contains(r"\D").any():
            return index
    return None


def iter_sample_blocks(table: TableReader, tumour_only: bool = True) -> Iterator[tuple[pl.Series, Block]]:
    """Yield the sample IDs and the rows of each block.

    Rows without an ID and summary rows are excluded. With ``tumour_only``, so are rows whose sample type is normal.
    """
    id_column, sample_column = find_id_columns(table)
    sample_type_column = table.find_column(SAMPLE_TYPE_COLUMNS) if tumour_only else None
    row_offset = 0
    for block in table.iter_blocks():
        ids = table.read_text_column(block, id_column)
        if sample_column is not None:
            barcodes = table.read_text_column(block, sample_column)
            ids = pl.Series(list(map(_select_sample_id, ids, barcodes, strict=True)), dtype=pl.String)
        lacks_id = ids.is_null() | ids.str.contains(r"^(#N/A|'?--+)$").fill_null(False)
        row_numbers = (lacks_id.arg_true() + row_offset + 1).to_list()
        table.report.record_exclusions("rows without a patient ID", (f"row {number}" for number in row_numbers))
        row_offset += len(block)

        keep = ~lacks_id
        exclusion_masks = {"summary rows": ids.str.contains(SUMMARY_ROW_PATTERN)}
        if sample_type_column is not None:
            sample_types = table.read_text_column(block, sample_type_column)
            exclusion_masks["samples of normal tissue"] = sample_types.str.contains(r"(?i)\bnormal\b")
        for reason, is_excluded in exclusion_masks.items():
            table.report.record_exclusions(reason, ids.filter(keep & is_excluded).unique(maintain_order=True))
            keep &= ~is_excluded.fill_null(False)
        yield ids.filter(keep), block.filter_rows(keep.to_numpy())


def _select_sample_id(patient_id: str | None, barcode: str | None) -> str | None:
    """Return the sample barcode if it belongs to this patient, else the patient ID."""
    is_same_patient = patient_id and barcode and normalize_patient_id(patient_id) == normalize_patient_id(barcode)
    return barcode if is_same_patient else patient_id


def read_text_columns(
    table: TableReader, column_indices: Sequence[int], tumour_only: bool = True
) -> tuple[pl.Series, dict[int, pl.Series]]:
    """Return the sample IDs, and the columns keyed by index, with null for missing values."""
    columns_per_block = [
        [ids, *(mask_missing_values(table.read_text_column(block, index)) for index in column_indices)]
        for ids, block in iter_sample_blocks(table, tumour_only)
    ]
    ids, *columns = (pl.concat(chunks) for chunks in zip(*columns_per_block, strict=True))
    return ids, dict(zip(column_indices, columns, strict=True))


def group_rows_by_patient(table: TableReader, ids: Sequence[str], are_slides: bool = False) -> dict[str, list[int]]:
    """Return the indices of the rows selected for each patient, and record the other rows in the table's report."""
    samples = select_samples(ids, are_slides)
    for reason, excluded_ids in samples.excluded_by_reason.items():
        table.report.record_exclusions(reason, excluded_ids)
    table.report.patients = list(samples.by_patient)
    require_patients(table)
    return samples.by_patient


def require_patients(table: TableReader) -> None:
    if not table.report.patients:
        raise InputError(
            f"{table.path} has no patient with a value.{table.report.describe_exclusions()} "
            "Add values, or remove the table from [tables]."
        )


def select_configured_columns(table: TableReader, column_indices: Sequence[int]) -> list[int]:
    """Return the subset of ``column_indices`` that the ``columns`` option selects."""
    spellings = ([names[index] for index in column_indices] for names in (table.harmonized_names, table.names) if names)
    return [column_indices[index] for index in select_by_pattern(table.path, table.spec.columns, *spellings)]


def validate_variable_names(table: TableReader, names: Sequence[str]) -> None:
    """Reject duplicate names, and names of the form ``^...$``, which Polars interprets as regular expressions."""
    if duplicates := find_duplicates(names):
        raise InputError(f"{table.path} has {duplicates[0]!r} twice. Rename or remove one.")
    if patterns := [name for name in names if name.startswith("^") and name.endswith("$")]:
        raise InputError(f"{table.path}: the name {patterns[0]!r} would be read as a regular expression. Rename it.")


def harmonize_labels(labels: pl.Series) -> pl.Series:
    """Give the most frequent spelling to labels that differ only in case, width, whitespace or a final period."""
    labels = labels.str.normalize("NFC").str.replace_all(r"\s+", " ")
    counts = labels.drop_nulls().alias("label").value_counts().sort("count", "label", descending=[True, False])
    keys = counts["label"].str.normalize("NFKC").str.strip_suffix(".")
    spelling_by_key: dict[str, str] = {}
    pairs = zip(counts["label"], keys, strict=True)
    return labels.replace({label: spelling_by_key.setdefault(key.casefold(), label) for label, key in pairs})
