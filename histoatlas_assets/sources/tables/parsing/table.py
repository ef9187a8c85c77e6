"""An open table: its column names, its blocks of rows, and a report of what was excluded."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from pathlib import Path

import numpy as np
import polars as pl
from numpy.typing import NDArray

from histoatlas_assets.errors import InputError
from histoatlas_assets.sources.tables.parsing.blocks import Block
from histoatlas_assets.sources.tables.parsing.cells import require_numbers, trim_cells
from histoatlas_assets.sources.tables.parsing.column_names import format_names, normalize_name
from histoatlas_assets.sources.tables.parsing.spec import TableSpec


@dataclass
class ParseReport:
    """The patients read from one table, and the content that was excluded."""

    patients: list[str] = field(default_factory=list)
    excluded_by_reason: dict[str, list[str]] = field(default_factory=dict)
    """The names of the excluded rows, samples or columns, keyed by the reason."""
    notes: list[str] = field(default_factory=list)

    def record_exclusions(self, reason: str, names: Iterable[str]) -> None:
        for name in names:
            self.excluded_by_reason.setdefault(reason, []).append(name)

    def describe_exclusions(self) -> str:
        """Return one sentence per reason, each with a leading space, for an error about an empty result."""
        return "".join(
            f" Excluded {reason}: {format_names(names)}." for reason, names in self.excluded_by_reason.items()
        )


@dataclass
class TableReader:
    """A table whose first block is in memory and whose other blocks can be iterated once."""

    path: Path
    spec: TableSpec
    names: list[str]
    """The column names. An unnamed column has an empty string."""
    first_block: Block
    remaining_blocks: Iterator[Block]
    estimated_row_count: float
    decimal_mark: str | None = None
    report: ParseReport = field(default_factory=ParseReport)
    first_short_row: str | None = None
    """The first cell of the first row that had fewer cells than the header."""
    harmonized_names: list[str] | None = None
    """The column names after several feature tables are merged."""

    def iter_blocks(self) -> Iterator[Block]:
        """Iterate over all blocks. Only the first call yields the remaining blocks."""
        return chain([self.first_block], self.remaining_blocks)

    def set_names(self, names: list[str]) -> None:
        self.names = names
        vars(self).pop("_indices_by_key", None)

    @cached_property
    def _indices_by_key(self) -> dict[str, list[int]]:
        indices_by_key: dict[str, list[int]] = {}
        for index, name in enumerate(self.names):
            indices_by_key.setdefault(normalize_name(name), []).append(index)
        return indices_by_key

    def find_columns(self, column_keys: Iterable[str]) -> Iterator[int]:
        """Yield the indices of the columns with these normalized names, in the order of ``column_keys``."""
        for key in column_keys:
            indices = self._indices_by_key.get(key, [])
            if len(indices) > 1:
                duplicates = format_names(self.names[index] for index in indices)
                raise InputError(f"{self.path} has the same column twice: {duplicates}. Rename or remove one.")
            yield from indices

    def find_column(self, column_keys: Iterable[str]) -> int | None:
        """Return the index of the column for the first of ``column_keys`` that the table has, or None."""
        return next(self.find_columns(column_keys), None)

    def require_column(self, name: str, advice: str = "") -> int:
        """Return the index of the column ``name``, or raise an InputError that ends with ``advice``."""
        index = self.names.index(name) if self.names.count(name) == 1 else self.find_column([normalize_name(name)])
        if index is None:
            raise InputError(
                f"{self.path} has no column {name!r}. Its columns: {format_names(self.names, 20)}. {advice}".strip()
            )
        return index

    @cached_property
    def _value_mappings(self) -> dict[int, dict[str, str]]:
        """The ``values`` option, keyed by column index and then by lower-case code."""
        return {
            self.require_column(self.spec.rename.get(name, name), "Correct `values`."): {
                code.strip().lower(): value for code, value in mapping.items()
            }
            for name, mapping in self.spec.values.items()
        }

    def read_cells(self, block: Block, column_indices: Sequence[int]) -> pl.Series:
        """Return the cells of these columns in row-major order, with the ``values`` option applied."""
        cells = block.select_columns(column_indices)
        for column_index, mapping in self._value_mappings.items():
            if column_index in column_indices:
                cells = trim_cells(cells)
                cell_indices = np.arange(column_indices.index(column_index), len(cells), len(column_indices))
                codes = cells.gather(cell_indices)
                values = codes.str.to_lowercase().replace_strict(mapping, default=codes, return_dtype=pl.String)
                cells = cells.scatter(cell_indices, values)
        return cells

    def read_text_column(self, block: Block, column_index: int) -> pl.Series:
        """Return one column as trimmed text, with null for blank cells."""
        return trim_cells(self.read_cells(block, [column_index])).alias(self.names[column_index])

    def read_numeric_columns(
        self, block: Block, column_indices: Sequence[int], row_labels: pl.Series
    ) -> NDArray[np.float64]:
        """Return an array of shape (rows, columns), with NaN for missing values. Errors cite ``row_labels``."""

        def describe_location(cell_index: int) -> str:
            row, column = divmod(cell_index, len(column_indices))
            return f"column {self.names[column_indices[column]]!r}, row {row_labels[row]!r}"

        cells = self.read_cells(block, column_indices)
        values = require_numbers(cells, self.decimal_mark, self.path, describe_location)
        return values.to_numpy().reshape(len(block), len(column_indices))


def find_duplicates(names: Iterable[str]) -> list[str]:
    return [name for name, count in Counter(names).items() if count > 1]
