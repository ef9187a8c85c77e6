"""Open a Parquet file, a workbook or delimited text as a ``TableReader``."""

import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

import polars as pl

from histoatlas_assets.errors import InputError
from histoatlas_assets.sources.tables.parsing import workbook
from histoatlas_assets.sources.tables.parsing.blocks import TextBlock, TypedBlock
from histoatlas_assets.sources.tables.parsing.cells import (
    AMBIGUOUS_DECIMAL,
    WHITESPACE,
    detect_decimal_mark,
    trim_cells,
)
from histoatlas_assets.sources.tables.parsing.column_names import format_names, normalize_name
from histoatlas_assets.sources.tables.parsing.delimited import RowBatch, read_rows
from histoatlas_assets.sources.tables.parsing.header import HEADER_SEARCH_ROWS, find_header_index
from histoatlas_assets.sources.tables.parsing.limits import check_size
from histoatlas_assets.sources.tables.parsing.spec import TableSpec
from histoatlas_assets.sources.tables.parsing.table import TableReader
from histoatlas_core.cohort.barcodes import find_barcode

_TYPED_BLOCK_CELLS = 1 << 24
_DECIMAL_SAMPLE_CELLS = 200_000
_WHITESPACE_RUN = re.compile(f"[{WHITESPACE}]+")
_DECIMAL_NUMBER = re.compile(r"-?\d*[.,]\d+([eE]-?\d+)?")


def open_table(path: Path, spec: TableSpec, header_keys: Collection[str]) -> TableReader:
    """Open a table and apply its ``rename`` option.

    ``header_keys`` are normalized column names that distinguish the header from the titles above it.
    """
    if not path.is_file():
        raise InputError(f"{path} is missing. Restore the file, or correct the path.")
    check_size(path, "bytes", path.stat().st_size)
    header_keys = {*header_keys, *(normalize_name(name) for name in (*spec.rename, spec.id) if name)}
    if path.suffix.lower() in (".parquet", ".pq"):
        table = _open_parquet(path, spec)
    elif path.suffix.lower() in workbook.SUFFIXES:
        table = _open_workbook(path, spec, header_keys)
    else:
        batches = read_rows(path, spec.encoding, spec.separator, header_keys)
        table = _open_row_batches(path, spec, header_keys, batches)
    check_size(path, "rows", table.estimated_row_count)
    if spec.rename:
        _rename_columns(table)
    return table


def _rename_columns(table: TableReader) -> None:
    """Apply the ``rename`` option. A column that already has one of the new names becomes unnamed."""
    new_names = {table.require_column(old, "Correct `rename`."): new for old, new in table.spec.rename.items()}
    new_keys = {normalize_name(name) for name in new_names.values()}
    kept_names = ["" if normalize_name(name) in new_keys else name for name in table.names]
    table.set_names([new_names.get(index, name) for index, name in enumerate(kept_names)])


@contextmanager
def _translate_parquet_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, pl.exceptions.PolarsError) as error:
        raise InputError(f"{path} cannot be read as Parquet ({error}). Copy or write it again.") from error


def _open_parquet(path: Path, spec: TableSpec) -> TableReader:
    with _translate_parquet_errors(path):
        source = pl.scan_parquet(path, glob=False, hive_partitioning=False)
        schema, row_count = source.collect_schema(), source.select(pl.len()).collect().item()
    scalar_columns = {name: dtype for name, dtype in schema.items() if not dtype.is_nested() and dtype != pl.Binary}
    check_size(path, "columns", len(scalar_columns))
    check_size(path, "rows", row_count)
    check_size(path, "numbers", row_count * len(scalar_columns))

    text_dtypes = pl.Schema({name: pl.String() for name, dtype in scalar_columns.items() if not dtype.is_numeric()})
    with _translate_parquet_errors(path):
        frame = source.select(pl.selectors.by_name(scalar_columns)).cast(text_dtypes).collect()
    block_rows = _TYPED_BLOCK_CELLS // max(len(scalar_columns), 1)
    blocks = (TypedBlock(frame.slice(start, block_rows)) for start in range(0, max(row_count, 1), block_rows))
    names = ["" if name == "__index_level_0__" else _normalize_whitespace(name) for name in scalar_columns]
    table = TableReader(path, spec, names, next(blocks), blocks, row_count, spec.decimal)
    table.report.record_exclusions("list or binary columns", [name for name in schema if name not in scalar_columns])
    return table


def _open_workbook(path: Path, spec: TableSpec, header_keys: Collection[str]) -> TableReader:
    """Open the first sheet whose header contains a header key, else the first sheet with several columns."""
    selected_sheet = None
    for sheet in workbook.read_sheets(path, spec.sheet):
        if not (rows := sheet.block.list_rows(HEADER_SEARCH_ROWS)):
            continue
        if any(normalize_name(name) in header_keys for name in rows[find_header_index(rows, header_keys)]):
            selected_sheet = sheet
            break
        if selected_sheet is None and len(rows[0]) > 1:
            selected_sheet = sheet
    batches = [RowBatch(selected_sheet.block, None, 1.0)] if selected_sheet else []
    table = _open_row_batches(path, spec, header_keys, iter(batches))
    assert selected_sheet
    table.report.record_exclusions(f"sheets other than {selected_sheet.name!r}", selected_sheet.other_sheet_names)
    return table


def _normalize_whitespace(name: str) -> str:
    return _WHITESPACE_RUN.sub(" ", name).strip()


def _read_header(path: Path, rows: list[list[str]], header_keys: Collection[str]) -> tuple[list[str], int]:
    """Return the column names and the index of the first data row."""
    header_index = find_header_index(rows, header_keys)
    names, body = [_normalize_whitespace(name) for name in rows[header_index]], rows[header_index + 1 :]
    if any(normalize_name(name) in header_keys for name in names):
        return names, header_index + 1
    is_decimal = [bool(_DECIMAL_NUMBER.fullmatch(name)) for name in names]
    if any(is_decimal):
        if sum(is_decimal) > 1 or not any(map(find_barcode, names)):
            raise InputError(
                f"{path} has no header: it starts with {format_names(names)}. Add a row that names the columns."
            )
        # TCGA's leukocyte estimates have no header, only barcodes and one number. That column takes the file's name.
        return [path.name.partition(".")[0] if is_value else "" for is_value in is_decimal], header_index
    if body and all(len(row) == len(names) + 1 for row in body) and any(row[-1] for row in body):
        names = ["", *names]  # R writes no header cell for its row names.
    return names, header_index + 1


def _open_row_batches(
    path: Path, spec: TableSpec, header_keys: Collection[str], batches: Iterator[RowBatch]
) -> TableReader:
    batch = next(batches, None)
    if batch is None:
        raise InputError(f"{path} is empty. Export it again.")
    check_size(path, "columns", int(batch.block.row_lengths.max()))
    leading_rows = batch.block.list_rows(HEADER_SEARCH_ROWS)
    names, data_start = _read_header(path, leading_rows, header_keys)

    data_block = batch.block.filter_rows(slice(data_start, None))
    table = TableReader(path, spec, names, data_block, iter(()), len(batch.block) / batch.fraction_read)
    titles = (_normalize_whitespace(" ".join(row)) for row in leading_rows[: max(data_start - 1, 0)])
    table.report.record_exclusions("lines above the header", (line for line in titles if not line.startswith("#")))
    table.first_block = _validate_rows(table, batch._replace(block=data_block))
    table.remaining_blocks = (_validate_rows(table, later_batch) for later_batch in batches)

    table.decimal_mark = spec.decimal
    if batch.separator and not spec.decimal:  # In a workbook, a point is always the decimal mark.
        detected_mark = detect_decimal_mark(data_block.get_cells(0, _DECIMAL_SAMPLE_CELLS)) if len(data_block) else None
        table.decimal_mark = detected_mark or (AMBIGUOUS_DECIMAL if batch.separator == ";" else None)
    return table


def _validate_rows(table: TableReader, batch: RowBatch) -> TextBlock:
    """Drop comments and repeated headers, and reject rows whose cells cannot be aligned with the header."""
    block, column_count = batch.block, len(table.names)
    first_cells = trim_cells(block.select_columns([0])).fill_null("")
    keep = ~(first_cells.str.starts_with("#").to_numpy() & (block.row_lengths != column_count))
    if table.names[0]:
        for index in (first_cells == table.names[0]).arg_true():
            keep[index] &= [_normalize_whitespace(cell) for cell in block.get_row(index)] != table.names

    has_extra_values = keep & block.has_text(first_column=column_count)
    if has_extra_values.any():
        index = int(has_extra_values.argmax())
        raise InputError(
            f"{table.path}: the row that starts with {first_cells[index][:40]!r} has {block.row_lengths[index]} cells, "
            f"but the header has {column_count}. Quote each value that contains {batch.separator!r}, or name every "
            "column."
        )

    named_column_count = max((index + 1 for index, name in enumerate(table.names) if name), default=0)
    is_short = keep & (block.row_lengths > 1) & (block.row_lengths < named_column_count)
    if is_short.any():
        if batch.ends_mid_line and is_short[-1] and is_short.sum() == 1:
            raise InputError(
                f"{table.path} ends in the middle of the row that starts with {first_cells[-1][:40]!r}. "
                "Copy the file again, or complete that row."
            )
        if table.first_short_row is None:
            table.first_short_row = first_cells[int(is_short.argmax())]
            table.report.notes.append(
                f"rows with too few cells, such as {table.first_short_row!r}, are padded with missing values"
            )
    return block.filter_rows(keep)
