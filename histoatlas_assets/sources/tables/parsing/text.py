"""Read a whole table into a frame of strings, as needed for imported cells, patch indexes and training labels."""

from collections.abc import Sequence
from pathlib import Path

import polars as pl

from histoatlas_assets.errors import InputError
from histoatlas_assets.sources.tables.parsing.cells import detect_decimal_mark, require_numbers, trim_cells
from histoatlas_assets.sources.tables.parsing.column_names import normalize_name, split_words
from histoatlas_assets.sources.tables.parsing.formats import open_table
from histoatlas_assets.sources.tables.parsing.limits import check_size
from histoatlas_assets.sources.tables.parsing.spec import TableSpec
from histoatlas_assets.sources.tables.parsing.table import find_duplicates


def read_text_table(path: Path, required: Sequence[str]) -> pl.DataFrame:
    """Return every cell as trimmed text, or null where blank. Parquet columns with fractional values stay numeric.

    Column names are converted to snake case. Raise InputError if one of the ``required`` columns is missing.
    """
    table = open_table(path, TableSpec(path=path.name), [normalize_name(name) for name in required])
    check_size(path, "cells of text", table.estimated_row_count * len(table.names))
    names = {index: "_".join(split_words(name)) for index, name in enumerate(table.names) if split_words(name)}
    names |= {table.require_column(name, "Add it, or rename the column that holds it."): name for name in required}
    if duplicates := find_duplicates(names.values()):
        raise InputError(f"{path} has the column {duplicates[0]!r} twice. Rename or remove one.")
    blocks = list(table.iter_blocks())
    columns = {name: pl.concat([block.select_columns([index]) for block in blocks]) for index, name in names.items()}
    frame = pl.DataFrame(
        {name: cells if _has_fractional_values(cells) else trim_cells(cells) for name, cells in columns.items()}
    )
    return frame.filter(pl.any_horizontal(pl.all().is_not_null()))


def _has_fractional_values(cells: pl.Series) -> bool:
    return cells.dtype.is_float() and bool((cells.drop_nans() % 1 != 0).any())


def parse_numeric_column(column: pl.Series, path: Path) -> pl.Series:
    """Return floats, with null where blank. Decimal commas are accepted, and an invalid cell raises InputError."""
    has_commas = column.dtype == pl.String and column.str.contains(",", literal=True).any()
    decimal_mark = detect_decimal_mark(column) if has_commas else None
    return require_numbers(column, decimal_mark, path, lambda row: f"column {column.name!r}, row {row + 1}")
