"""Read the sheets of an Excel or OpenDocument workbook as text cells."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import fastexcel
import polars as pl

from histoatlas_assets.errors import InputError
from histoatlas_assets.sources.tables.parsing.blocks import TextBlock
from histoatlas_assets.sources.tables.parsing.cells import trim_cells
from histoatlas_assets.sources.tables.parsing.column_names import format_names, normalize_name
from histoatlas_assets.sources.tables.parsing.limits import check_size

SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")


class Sheet(NamedTuple):
    name: str
    other_sheet_names: list[str]
    block: TextBlock
    """The rows that are not blank."""


def read_sheets(path: Path, sheet_name: str | None) -> Iterator[Sheet]:
    """Yield the sheet named ``sheet_name``, or every visible sheet if it is None. Empty sheets are skipped."""
    check_size(path, "bytes in a workbook", path.stat().st_size)
    try:
        workbook = fastexcel.read_excel(path.read_bytes())
        names = [
            name
            for name in workbook.sheet_names
            if sheet_name is None or normalize_name(name) == normalize_name(sheet_name)
        ]
        if not names:
            raise InputError(
                f"{path} has no sheet {sheet_name!r}. Set `sheet` to one of {format_names(workbook.sheet_names, 20)}."
            )
        for name in [sheet_name] if sheet_name in names else names:
            sheet = workbook.load_sheet(name, header_row=None, dtypes="string")
            if not sheet.height or (sheet_name is None and sheet.visible != "visible"):
                continue
            cells = sheet.to_polars()
            if cells.select(pl.any_horizontal(pl.all().str.contains(r"^-?(\d+\.\d+|0)$").any())).item():
                numbers = workbook.load_sheet(name, header_row=None, dtypes="float").to_polars()
                cells = pl.DataFrame(_restore_precision(*columns) for columns in zip(cells, numbers, strict=True))
            cells = pl.DataFrame(trim_cells(column) for column in cells)
            block = TextBlock.from_frame(cells.filter(pl.any_horizontal(pl.all().is_not_null())))
            yield Sheet(name, [other_name for other_name in names if other_name != name], block)
    except (OSError, fastexcel.FastExcelError) as error:
        cause = str(error).splitlines()[0]
        raise InputError(f"{path} cannot be read as a workbook ({cause}). Save it again without a password.") from error


def _restore_precision(cells: pl.Series, numbers: pl.Series) -> pl.Series:
    """Replace the cells that lost digits: fastexcel rounds a number to nine decimals when it reads it as a string."""
    is_rounded = (cells.cast(pl.Float64, strict=False) != numbers).fill_null(False)
    return numbers.cast(pl.String).zip_with(is_rounded, cells)
