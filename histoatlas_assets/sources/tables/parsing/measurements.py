"""Read a numeric matrix whose samples are either rows or columns, and aggregate it by patient."""

import re
import warnings
from collections.abc import Callable, Collection, Sequence
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
import polars as pl
from numpy.typing import DTypeLike, NDArray

from histoatlas_assets.errors import InputError
from histoatlas_assets.sources.tables.parsing.blocks import Block, TextBlock
from histoatlas_assets.sources.tables.parsing.cells import parse_numbers
from histoatlas_assets.sources.tables.parsing.column_names import GENE_COLUMNS, is_identifier_column, normalize_name
from histoatlas_assets.sources.tables.parsing.limits import check_size
from histoatlas_assets.sources.tables.parsing.matrix import PatientMatrix, iter_chunks
from histoatlas_assets.sources.tables.parsing.samples import (
    SUMMARY_ROW_PATTERN,
    find_barcode_columns,
    find_id_columns,
    group_rows_by_patient,
    iter_sample_blocks,
    select_configured_columns,
)
from histoatlas_assets.sources.tables.parsing.spec import MatrixSpec
from histoatlas_assets.sources.tables.parsing.table import TableReader
from histoatlas_core.cohort.barcodes import find_barcode

BlockConverter = Callable[[Block, Sequence[int], pl.Series], NDArray[Any]]
"""Maps a block, column indices and row labels to an array of shape (rows, columns)."""
PatientProvider = Callable[[], Collection[str]]
"""Returns the study's known patient IDs. It is called only when needed, because it reads other tables."""

_GENE_ANNOTATION_KEYS = frozenset(
    ["length", "genelength", "start", "end", "locusid", "cytoband", "chr", "chromosome", "strand", "description"]
)
_NUMBER_LIKE_PATTERN = r"^\s*([<>~]?-?\d[\d.,]*(\s+\S{1,10})?|-?inf)\s*$"
"""An invalid value that still indicates a numeric column, such as ``<5``, ``3 mm`` or an ambiguous ``1,234``."""


class Measurements(NamedTuple):
    ids: list[str]
    names: list[str]
    values: NDArray[Any]
    """Shape (ids, names)."""


def has_patients_as_columns(table: TableReader, get_known_patients: PatientProvider) -> bool | None:
    """Determine the orientation from the ``patients`` option, barcodes or known IDs. Return None if undecided."""
    if isinstance(table.spec, MatrixSpec) and table.spec.patients:
        return table.spec.patients == "columns"
    if 2 * sum(find_barcode(name) is not None for name in table.names[:200]) >= len(table.names[:200]):
        return True
    if find_barcode_columns(table):
        return False
    known_ids = {patient.casefold() for patient in get_known_patients()}
    row_labels = table.read_text_column(table.first_block, 0).drop_nulls()
    column_matches = sum(name.casefold() in known_ids for name in table.names)
    row_matches = sum(label.casefold() in known_ids for label in row_labels)
    # Row numbers and Entrez IDs can coincide with patient IDs, so a gene column overrides row_matches.
    if column_matches > 0 and table.find_column(GENE_COLUMNS) is not None:
        return True
    return None if column_matches == row_matches else column_matches > row_matches


def select_numeric_columns(table: TableReader, column_indices: Sequence[int]) -> list[int]:
    """Return the columns in which at most 80% of the values are text.

    Text in a returned column raises an error when it is read, so a typing mistake cannot silently drop a column.
    """
    if not column_indices:
        return []
    cells = table.read_cells(table.first_block, column_indices)
    values, is_invalid = parse_numbers(cells, table.decimal_mark)
    is_number, is_text = values.is_not_null().to_numpy(writable=True), is_invalid.to_numpy(writable=True)
    is_number[is_text] = cells.filter(is_invalid).cast(pl.String).str.contains(_NUMBER_LIKE_PATTERN).to_numpy()
    shape = (len(table.first_block), len(column_indices))
    is_text_column = (is_text & ~is_number).reshape(shape).sum(axis=0) > 4 * is_number.reshape(shape).sum(axis=0)
    text_names = (table.names[index] for index in compress(column_indices, is_text_column))
    table.report.record_exclusions("text columns", text_names)
    return list(compress(column_indices, ~is_text_column))


def select_value_columns(
    table: TableReader, get_exclusion_reason: Callable[[str], str | None] = lambda name: None
) -> list[int]:
    """Return the value columns of a table with one row per sample.

    These are the columns that the ``columns`` option selects, except identifiers and those for whose name
    ``get_exclusion_reason`` returns a reason.
    """
    id_columns = find_id_columns(table)
    candidates = [index for index in range(len(table.names)) if index not in id_columns]
    value_columns = []
    for index in select_configured_columns(table, candidates):
        name = table.names[index]
        reason = "identifier columns" if is_identifier_column(name) else get_exclusion_reason(name)
        if reason:
            table.report.record_exclusions(reason, [name] if name else [])
        else:
            value_columns.append(index)
    return value_columns


class _MatrixBuilder:
    """Appends blocks of rows to one buffer, so that the matrix is never in memory twice."""

    def __init__(self, table: TableReader, column_count: int, dtype: DTypeLike) -> None:
        if not column_count:
            raise InputError(
                f"{table.path} has no value column.{table.report.describe_exclusions()} "
                "Add one, or remove the table from [tables]."
            )
        check_size(table.path, "numbers", table.estimated_row_count * column_count)
        self._path, self._column_count, self._dtype = table.path, column_count, np.dtype(dtype)
        self._buffer = bytearray()
        self.row_labels: list[str] = []

    def append_rows(self, row_labels: pl.Series, values: NDArray[Any]) -> None:
        self.row_labels += row_labels.to_list()
        check_size(self._path, "numbers", len(self.row_labels) * self._column_count)
        if (np.abs(values) > np.finfo(np.float32).max).any():
            raise InputError(
                f"{self._path}: the value {np.nanmax(np.abs(values)):g} is too large for a 32-bit float. "
                "Correct it, or leave it blank."
            )
        self._buffer += values.astype(self._dtype).tobytes()

    def to_array(self) -> NDArray[Any]:
        return np.frombuffer(self._buffer, self._dtype).reshape(len(self.row_labels), self._column_count)


def read_sample_rows(
    table: TableReader,
    column_indices: Sequence[int],
    convert_block: BlockConverter | None = None,
    dtype: DTypeLike = np.float32,
) -> Measurements:
    """Read these columns of a table with one row per sample."""
    convert_block = convert_block or table.read_numeric_columns
    builder = _MatrixBuilder(table, len(column_indices), dtype)
    for ids, block in iter_sample_blocks(table):
        builder.append_rows(ids, convert_block(block, column_indices, ids))
    return Measurements(builder.row_labels, [table.names[index] for index in column_indices], builder.to_array())


def read_sample_columns(table: TableReader, convert_block: BlockConverter | None = None) -> Measurements:
    """Read a table with one column per sample. Rows are labelled by the gene columns, else by the first column."""
    filled_columns = (index for index in range(len(table.names)) if _has_values(table, index))
    label_columns = list(table.find_columns(GENE_COLUMNS)) or [next(filled_columns, 0)]
    sample_columns = [
        index
        for index, name in enumerate(table.names)
        if name
        and index not in label_columns
        and normalize_name(name) not in _GENE_ANNOTATION_KEYS
        and not re.match(SUMMARY_ROW_PATTERN, name)
    ]
    annotation_names = (name for name in table.names if normalize_name(name) in _GENE_ANNOTATION_KEYS)
    table.report.record_exclusions("gene annotation columns", annotation_names)
    if convert_block is None:
        sample_columns, convert_block = select_numeric_columns(table, sample_columns), table.read_numeric_columns

    builder = _MatrixBuilder(table, len(sample_columns), np.float32)
    for block in table.iter_blocks():
        label_candidates = (table.read_text_column(block, index).alias(str(index)) for index in label_columns)
        labels = pl.select(pl.coalesce(label_candidates)).to_series()
        keep = ~labels.str.contains(SUMMARY_ROW_PATTERN).fill_null(True)
        if isinstance(block, TextBlock):
            keep &= pl.Series(block.row_lengths > 1)
        table.report.record_exclusions(
            "unlabelled rows, summary rows and footnotes", labels.filter(~keep).fill_null("")
        )
        labels = labels.filter(keep)
        builder.append_rows(labels, convert_block(block.filter_rows(keep.to_numpy()), sample_columns, labels))
    if not builder.row_labels:
        raise InputError(
            f"{table.path} has no row with a label in column {table.names[label_columns[0]]!r}. Export it again."
        )
    return Measurements([table.names[index] for index in sample_columns], builder.row_labels, builder.to_array().T)


def _has_values(table: TableReader, column_index: int) -> bool:
    return bool(table.read_text_column(table.first_block, column_index).is_not_null().any())


def compute_nanmean(values: NDArray[Any]) -> NDArray[Any]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)  # The mean of an all-NaN column is meant to be NaN.
        return np.asarray(np.nanmean(values, axis=0))


def aggregate_by_patient(
    table: TableReader,
    measurements: Measurements,
    columns: dict[str, int] | None = None,
    combine_samples: Callable[[NDArray[Any]], NDArray[Any]] = compute_nanmean,
    are_slides: bool = False,
) -> PatientMatrix:
    """Return one row per patient, reducing a patient's selected samples with ``combine_samples``.

    ``columns`` maps each output name to a column index in ``measurements``. By default, all columns are kept.
    """
    ids, names, sample_values = measurements
    if columns is None:
        columns = {name: index for index, name in enumerate(names)}
    has_values = np.zeros(len(ids), bool)
    for chunk in iter_chunks(len(names), len(ids)):
        has_values |= ~np.isnan(sample_values[:, chunk]).all(axis=1)
    table.report.record_exclusions("rows with no values", compress(ids, ~has_values))

    filled_rows = np.flatnonzero(has_values)
    rows_by_patient = group_rows_by_patient(table, list(compress(ids, has_values)), are_slides)
    row_groups = [filled_rows[group] for group in rows_by_patient.values()]
    replicate_groups = {patient_index: group for patient_index, group in enumerate(row_groups) if len(group) > 1}
    if replicate_groups:
        table.report.notes.append(f"patients with several rows, which were combined: {len(replicate_groups)}")

    column_indices, first_rows = list(columns.values()), [group[0] for group in row_groups]
    values = np.empty((len(column_indices), len(row_groups)), sample_values.dtype).T
    for chunk in iter_chunks(len(column_indices), len(ids)):
        chunk_values = sample_values[:, column_indices[chunk]]
        values[:, chunk] = chunk_values[first_rows]
        for patient_index, group in replicate_groups.items():
            values[patient_index, chunk] = combine_samples(chunk_values[group])
    return PatientMatrix("", table.report.patients, list(columns), values)
