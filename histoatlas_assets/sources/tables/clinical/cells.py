"""Parse the columns of a clinical table, with errors that name the patient and the column."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import polars as pl

from histoatlas_assets.errors import InputError
from histoatlas_assets.sources.tables.parsing.cells import require_numbers
from histoatlas_assets.sources.tables.parsing.table import TableReader

DASHES = ["-", "–", "—"]
MAX_YEARS = 125.0
"""The largest valid age or follow-up time."""


@dataclass(frozen=True)
class ClinicalCells:
    table: TableReader
    ids: pl.Series
    columns: dict[int, pl.Series]
    """The text of each column, keyed by column index, with null for missing values."""

    def _describe_location(self, column_index: int, row_index: int) -> str:
        return f"column {self.table.names[column_index]!r}, row {self.ids[row_index]!r}"

    def parse_numeric_column(self, column_index: int) -> pl.Series:
        describe_location = partial(self._describe_location, column_index)
        return require_numbers(self.columns[column_index], self.table.decimal_mark, self.table.path, describe_location)

    def reject_invalid_rows(self, column_index: int, is_invalid: pl.Series, expected: str) -> None:
        """Raise InputError for the first row where ``is_invalid`` is true. ``expected`` describes a valid value."""
        if is_invalid.any():
            row_index = is_invalid.arg_true()[0]
            raise InputError(
                f"{self.table.path}, {self._describe_location(column_index, row_index)}: "
                f"{self.columns[column_index][row_index]!r} cannot be {expected}. Correct it, or leave it blank."
            )

    def parse_coded_column(
        self, column_index: int, dtype: pl.DataType, parse_value: Callable[[str], object], expected: str, example: str
    ) -> pl.Series:
        """Apply ``parse_value`` to each distinct value. It raises KeyError or ValueError for an invalid one.

        ``expected`` and ``example`` describe a valid value in the error message.
        """
        cells, parsed_values = self.columns[column_index], {}
        for text in cells.drop_nulls().unique(maintain_order=True):
            try:
                parsed_values[text] = None if text in DASHES else parse_value(text)
            except KeyError, ValueError:
                raise InputError(
                    f"{self.table.path}, column {cells.name!r}: {text[:80]!r} is not {expected}. Correct it, leave it "
                    f'blank, or map it: values = {{ "{cells.name}" = {{ "{text[:80]}" = "{example}" }} }}.'
                ) from None
        unknown_values = (text for text, value in parsed_values.items() if value is None)
        self.table.report.record_exclusions(f"values of {cells.name!r} that are treated as missing", unknown_values)
        return pl.Series([parsed_values.get(text) for text in cells], dtype=dtype)
