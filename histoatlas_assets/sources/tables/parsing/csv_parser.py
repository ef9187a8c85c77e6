"""Split delimited text into rows of cells with Arrow's CSV parser.

Arrow requires a fixed number of columns and has a large cost per column, whereas these tables have titles, short rows
and up to 250,000 columns. The text is therefore passed to Arrow as a single column: each separator becomes a line
break, and each line break becomes a line that holds ``ROW_END``. Arrow applies the quoting rules, and both
substitutions are reversed inside quoted cells.
"""

import re
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

from histoatlas_assets.sources.tables.parsing.blocks import TextBlock

if TYPE_CHECKING:
    import pyarrow as pa

ROW_END = "\x1e"
"""The ASCII record separator. The input must not contain it."""
_ROW_END_LINE = f"\n{ROW_END}\n"
_FINAL_LINE = b'end"\n'
"""Closes a quoted cell that is still open at the end of the input. Otherwise it is an ordinary cell."""
_SPACES_BEFORE_QUOTED_CELL = re.compile(rb'\n +(?="[^"]|""\n)')


class ParsedRows(NamedTuple):
    block: TextBlock
    """The complete rows that are not blank."""
    remainder: bytes
    """The input from the start of a row whose quoted cell is still open. Empty if all quotes are closed."""
    suspect_row_index: int | None
    """The first row with a multi-line cell that holds a whole row's separators, as two stray quotes produce."""


def parse_rows(lines: bytes, separator: str) -> ParsedRows:
    """Parse UTF-8 ``lines``, each of which ends in a line feed."""
    column_text = _to_single_column(lines, separator)
    has_quotes = b'"' in lines
    if has_quotes and b" " in lines:
        column_text = _SPACES_BEFORE_QUOTED_CELL.sub(b"\n", b"\n" + column_text)[1:]
    cells, row_ends = _read_single_column(column_text, separator)

    row_starts = np.concatenate([[0], row_ends + 1])
    open_line_count = int(pl.Series(cells.slice(row_starts[-1])).str.count_matches(ROW_END, literal=True).sum())
    remainder = b"\n".join(lines.rsplit(b"\n", open_line_count + 1)[-open_line_count - 1 :]) if open_line_count else b""
    row_starts, row_lengths = row_starts[:-1], row_ends - row_starts[:-1]

    suspect_starts = row_starts[:0]
    if has_quotes and np.count_nonzero(np.frombuffer(column_text, np.uint8) == ord("\n")) != len(cells):
        series = pl.Series(cells)
        cell_indices = series.head(int(row_ends.max(initial=0))).str.contains("\n", literal=True).arg_true()
        restored_cells = _restore_quoted_text(series.gather(cell_indices), separator)
        cells = series.scatter(cell_indices, restored_cells).to_arrow()
        row_indices = np.searchsorted(row_ends, cell_indices.to_numpy())
        separator_counts = restored_cells.str.count_matches(separator, literal=True).to_numpy()
        is_multiline = restored_cells.str.contains("\n", literal=True).to_numpy()
        is_suspect = is_multiline & (separator_counts >= row_lengths[row_indices]) & (row_lengths[row_indices] > 2)
        suspect_starts = row_starts[row_indices[is_suspect]]

    block = TextBlock(cells, row_starts, row_lengths).drop_blank_rows()
    suspect_row_index = int(np.searchsorted(block.row_starts, suspect_starts[0])) if len(suspect_starts) else None
    return ParsedRows(block, remainder, suspect_row_index)


def _to_single_column(lines: bytes, separator: str) -> bytes:
    codes = np.frombuffer(lines.replace(b"\n", _ROW_END_LINE.encode()), np.uint8)
    # This replaces each separator by a line feed, several times faster than bytes.replace does for so many matches.
    column_codes = (codes == ord(separator)).view(np.uint8)
    column_codes *= ord(separator) ^ ord("\n")
    column_codes ^= codes
    return b"".join([column_codes.data, _FINAL_LINE])


def _read_single_column(column_text: bytes, absent_character: str) -> tuple[pa.Array, NDArray[np.int64]]:
    """Return the cells, and the indices of those that equal ``ROW_END``."""
    # Imported here so that commands and workers that parse no table do not load Arrow.
    import pyarrow as pa
    from pyarrow import csv

    table = csv.read_csv(
        pa.BufferReader(column_text),
        csv.ReadOptions(column_names=["cell"], use_threads=False, block_size=len(column_text) + 1),
        csv.ParseOptions(delimiter=absent_character, ignore_empty_lines=False),
        csv.ConvertOptions(column_types={"cell": pa.string()}, check_utf8=False),
    )
    (cells,) = table["cell"].chunks  # The input is a single block.
    _, offset_buffer, data_buffer = cells.buffers()
    offsets = np.frombuffer(offset_buffer, np.int32, len(cells) + 1)
    first_bytes = np.frombuffer(data_buffer, np.uint8).take(offsets[:-1])
    cell_indices = np.flatnonzero(first_bytes == ord(ROW_END))
    # An empty cell has the same offset as the next cell, so the length is checked too.
    return cells, cell_indices[offsets[cell_indices + 1] - offsets[cell_indices] == 1]


def _restore_quoted_text(cells: pl.Series, separator: str) -> pl.Series:
    return cells.str.replace_many([_ROW_END_LINE, "\n"], ["\n", separator], leftmost=True)
