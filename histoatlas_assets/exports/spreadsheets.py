"""Write tables as CSV and Excel. Text comes from users' files, so it must never be evaluated as a formula."""

import math
import re
from collections.abc import Iterable, Iterator
from io import BytesIO
from itertools import count, product
from pathlib import Path
from typing import IO
from zipfile import ZIP_DEFLATED, ZipFile

import polars as pl
import polars.selectors as cs

MAX_SHEET_ROWS, MAX_SHEET_COLUMNS, MAX_CELL_CHARACTERS = 1_048_576, 16_384, 32_767
_SHEET_NAME_CHARACTERS = 31
_FORMULA_PATTERN = r"^(\s*[=+\-@＝＋－＠]|[\t\r])"
_ESCAPES = {"&": "&amp;", "<": "&lt;", ">": "&gt;"} | {
    chr(code): f"_x{code:04X}_" for code in (*range(9), *range(11, 32), 0xFFFE, 0xFFFF)
}
_ROW_COLUMN = "\0row"
_BATCH_CELLS, _CELL_BYTES = 1 << 18, 80


def _flatten_columns(table: pl.LazyFrame) -> pl.LazyFrame:
    """Cast every column to a number, a boolean or text. A list becomes its items, joined by semicolons."""
    lists = (cs.list() | cs.array()).cast(pl.List(pl.String)).list.eval(pl.element().fill_null("")).list.join("; ")
    table = table.with_columns(lists, cs.float().fill_nan(None))
    return table.with_columns((~(cs.numeric() | cs.boolean())).cast(pl.String))


def write_csv(table: pl.DataFrame | pl.LazyFrame, file: Path | IO[bytes]) -> None:
    """Write UTF-8 with a byte order mark, which Excel needs. Text that starts like a formula gets an apostrophe."""
    escaped = _flatten_columns(table.lazy()).with_columns(cs.string().str.replace(_FORMULA_PATTERN, "'$1"))
    escaped.rename(lambda name: re.sub(_FORMULA_PATTERN, r"'\1", name)).sink_csv(file, include_bom=True)


def _split_long_text(table: pl.DataFrame) -> pl.DataFrame:
    """Split text that exceeds Excel's cell limit across several columns."""
    part_length, columns = MAX_CELL_CHARACTERS // 2, []  # Excel counts some characters twice
    lengths = table.select(cs.string().str.len_chars().max())
    for column in table:
        max_length = (lengths[column.name].item() or 0) if column.name in lengths else 0
        if max_length > part_length:
            columns += [
                column.str.slice(start, part_length).alias(f"{column.name} (part {start // part_length + 1})")
                for start in range(0, max_length, part_length)
            ]
        else:
            columns.append(column)
    return pl.DataFrame(columns)


def _split_into_sheets(table: pl.DataFrame) -> Iterator[pl.DataFrame]:
    """Yield parts that each fit in a sheet. Every part repeats the header and the first column."""
    rows, columns = MAX_SHEET_ROWS - 1, MAX_SHEET_COLUMNS - 1
    for top, left in product(range(0, max(table.height, 1), rows), range(1, max(table.width, 2), columns)):
        yield table.slice(top, rows)[table.columns[:1] + table.columns[left : left + columns]]


def _make_sheet_name(name: str, used_names: set[str]) -> str:
    name = re.sub(r"[^\w -]", "_", name)
    suffixes = (f" ({number})" if number > 1 else "" for number in count(1))
    names = (name[: _SHEET_NAME_CHARACTERS - len(suffix)] + suffix for suffix in suffixes)
    return next(name for name in names if name.lower() not in used_names)


def _build_cell_xml(name: str, dtype: pl.DataType, letters: str) -> pl.Expr:
    """Return the XML of a column's cells as XlsxWriter would write it, with null for a blank cell."""
    value, cell_start = pl.selectors.by_name(name), pl.concat_str(pl.lit(f'<c r="{letters}'), _ROW_COLUMN)
    text = value.cast(pl.String)
    if dtype == pl.String:
        text = text.str.replace_all("_(x[0-9a-fA-F]{4})", "_x005F_$1").str.replace_many(_ESCAPES)
    as_text = pl.concat_str(
        cell_start, pl.lit('" t="inlineStr"><is><t xml:space="preserve">'), text, pl.lit("</t></is></c>")
    )
    if dtype == pl.Boolean:
        return pl.concat_str(cell_start, pl.lit('" t="b"><v>'), value.cast(pl.UInt8), pl.lit("</v></c>"))
    as_number = pl.concat_str(cell_start, pl.lit('"><v>'), text, pl.lit("</v></c>"))
    if dtype.is_float():
        return pl.when(value.is_finite()).then(as_number).otherwise(as_text)
    return as_number if dtype.is_numeric() else as_text


def _fill_sheet(file: IO[bytes], template: bytes, sheet_table: pl.DataFrame) -> None:
    """Write the XML of a sheet, inserting the rows into a template that has only the header."""
    from xlsxwriter.utility import xl_col_to_name

    head, end, tail = template.partition(b"</sheetData>")
    last_cell = f"{xl_col_to_name(sheet_table.width - 1)}{sheet_table.height + 1}"
    file.write(re.sub(b'<dimension ref="[^"]*"', f'<dimension ref="A1:{last_cell}"'.encode(), head, count=1))
    cells = (_build_cell_xml(*column, xl_col_to_name(index)) for index, column in enumerate(sheet_table.schema.items()))
    row = pl.concat_str(pl.lit('<row r="'), _ROW_COLUMN, pl.lit('">'), *cells, pl.lit("</row>"), ignore_nulls=True)
    for rows in sheet_table.with_row_index(_ROW_COLUMN, offset=2).iter_slices(
        max(_BATCH_CELLS // sheet_table.width, 1)
    ):
        file.write(rows.cast({_ROW_COLUMN: pl.String}).select(row.str.join()).item().encode())
    file.write(end + tail)


def write_excel(tables: Iterable[tuple[str, pl.LazyFrame]], path: Path) -> None:
    """Write a sheet for each named table, or several for a table that is too long or too wide.

    XlsxWriter writes the workbook structure and the headers. Polars writes the rows, which is several times faster.
    """
    from xlsxwriter import Workbook

    tables_by_part: dict[str, pl.DataFrame] = {}
    template = BytesIO()
    with Workbook(template, {"in_memory": True}) as workbook:
        bold = workbook.add_format({"bold": True})
        for name, table in tables:
            for sheet_table in _split_into_sheets(_split_long_text(_flatten_columns(table).collect())):
                sheet = workbook.add_worksheet(_make_sheet_name(name, {used.lower() for used in workbook.sheetnames}))
                tables_by_part[f"xl/worksheets/sheet{len(tables_by_part) + 1}.xml"] = sheet_table
                for column, header in enumerate(sheet_table.columns):
                    sheet.set_column(column, column, min(max(len(header) + 4, 12), 40))
                    if header.startswith("<r>") and header.endswith("</r>"):  # XlsxWriter would treat it as markup
                        sheet.write_rich_string(0, column, header[0], header[1], header[2:], bold)
                    else:
                        sheet.write_string(0, column, header, bold)
                sheet.freeze_panes(1, 0)
                sheet.autofilter(0, 0, sheet_table.height, sheet_table.width - 1)
    with ZipFile(template) as template_file, ZipFile(path, "w", ZIP_DEFLATED, compresslevel=1) as workbook_file:
        for part in template_file.namelist():
            needs_zip64 = (
                part in tables_by_part
                and tables_by_part[part].estimated_size() + _CELL_BYTES * math.prod(tables_by_part[part].shape)
                > 1 << 30
            )
            with workbook_file.open(part, "w", force_zip64=needs_zip64) as file:
                if part in tables_by_part:
                    _fill_sheet(file, template_file.read(part), tables_by_part[part])
                else:
                    file.write(template_file.read(part))
