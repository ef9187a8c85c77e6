"""In-memory blocks of table rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import polars as pl
from numpy.typing import NDArray

from histoatlas_assets.sources.tables.parsing.cells import WHITESPACE

if TYPE_CHECKING:
    import pyarrow as pa

_MIN_CELLS_FOR_ARROW_TAKE = 1 << 18
"""Smaller blocks do not repay the time to import ``pyarrow.compute``."""


@dataclass(frozen=True)
class TextBlock:
    """Rows of text cells, which may differ in length.

    The cells are stored in one flat array, because building a frame of 20,000 columns for every block is slow.
    """

    cells: pa.Array
    """The cells in row-major order. Entries that belong to no row are ignored."""
    row_starts: NDArray[np.int64]
    """The index in ``cells`` of each row's first cell."""
    row_lengths: NDArray[np.int64]

    @classmethod
    def from_frame(cls, frame: pl.DataFrame) -> TextBlock:
        """Build a block from a frame of string columns. Nulls become empty strings."""
        row_lengths = np.full(frame.height, frame.width, np.int64)
        return cls(_flatten_as_text(frame).fill_null("").to_arrow(), np.cumsum(row_lengths) - row_lengths, row_lengths)

    def __len__(self) -> int:
        return len(self.row_starts)

    def filter_rows(self, selection: NDArray[np.bool_] | slice) -> TextBlock:
        return TextBlock(self.cells, self.row_starts[selection], self.row_lengths[selection])

    def get_row(self, row_index: int) -> list[str]:
        return self.get_cells(row_index, int(self.row_lengths[row_index])).to_list()

    def get_cells(self, row_index: int, max_count: int) -> pl.Series:
        """Return up to ``max_count`` consecutive entries of ``cells``, from the start of this row."""
        return pl.Series(self.cells.slice(self.row_starts[row_index], max_count))

    def _gather_cells(self, cell_indices: pl.Series) -> pl.Series:
        # Conversion to Polars has a cost per cell, so a small selection, such as one MAF column, is taken first.
        if len(self.cells) > max(_MIN_CELLS_FOR_ARROW_TAKE, 2 * len(cell_indices)):
            return pl.Series(self.cells.take(cell_indices.to_arrow()))
        return pl.Series(self.cells).gather(cell_indices)

    def list_rows(self, max_count: int | None = None) -> list[list[str]]:
        return [self.get_row(row_index) for row_index in range(len(self))[:max_count]]

    def select_columns(self, column_indices: Sequence[int]) -> pl.Series:
        """Return the cells of these columns in row-major order, with null beyond the end of a short row."""
        columns = np.asarray(column_indices, np.uint32)
        cell_indices = pl.Series((self.row_starts.astype(np.uint32)[:, None] + columns).ravel())
        if len(cell_indices) and columns.max() >= self.row_lengths.min():
            cell_indices = cell_indices.set(pl.Series((columns >= self.row_lengths[:, None]).ravel()), None)
        return self._gather_cells(cell_indices)

    def has_text(self, first_column: int = 0) -> NDArray[np.bool_]:
        """Return, for each row, whether any cell from ``first_column`` onwards is not blank."""
        if self.row_lengths.max(initial=0) <= first_column:
            return np.zeros(len(self), bool)
        cell_counts = np.maximum(self.row_lengths - first_column, 0)
        row_indices = np.repeat(np.arange(len(self)), cell_counts)
        offsets = self.row_starts + first_column - (np.cumsum(cell_counts) - cell_counts)
        cells = self._gather_cells(pl.Series(np.arange(len(row_indices)) + offsets[row_indices]))
        is_filled = (cells.str.strip_chars(WHITESPACE) != "").to_numpy()
        return np.bincount(row_indices[is_filled], minlength=len(self)) > 0

    def drop_blank_rows(self) -> TextBlock:
        # Most rows start with a visible ASCII character, so only the other rows are scanned in full.
        first_cells = self.select_columns([0])
        keep = ((first_cells >= "!") & (first_cells <= "~")).to_numpy(writable=True)
        keep[~keep] = self.filter_rows(~keep).has_text()
        return self.filter_rows(keep)


@dataclass(frozen=True)
class TypedBlock:
    """Rows of a Parquet file, whose columns are either numeric or strings."""

    frame: pl.DataFrame

    def __len__(self) -> int:
        return self.frame.height

    def filter_rows(self, keep: NDArray[np.bool_]) -> TypedBlock:
        return self if keep.all() else TypedBlock(self.frame.filter(keep))

    def select_columns(self, column_indices: Sequence[int]) -> pl.Series:
        """Return the cells of these columns in row-major order: as numbers, unless one column holds strings."""
        if len(column_indices) == 1:
            return self.frame.to_series(column_indices[0])
        selected = self.frame[:, list(column_indices)]
        if pl.String not in selected.dtypes:
            return pl.Series(selected.to_numpy().astype(np.float64).ravel(), nan_to_null=True)
        return _flatten_as_text(selected)


Block = TextBlock | TypedBlock


def _flatten_as_text(frame: pl.DataFrame) -> pl.Series:
    row_major_order = np.arange(frame.height * frame.width).reshape(frame.width, -1).T.ravel()
    return pl.concat(frame.cast(pl.String).get_columns(), rechunk=True).gather(row_major_order)
