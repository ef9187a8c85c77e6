"""Interpret table cells as missing values, text, or numbers in any locale's notation."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import polars as pl

from histoatlas_assets.errors import InputError

WHITESPACE = " \t\r\n\u00a0\u2007\u2009\u202f\u3000\u200b\ufeff"
AMBIGUOUS_DECIMAL = "?"
"""The decimal mark of a file that may use either a point or a comma. A value such as 1.234 is then rejected."""

_TCGA_MISSING_PATTERN = r"\[(not [a-z ]+|unknown|discrepancy|pending)\]"
_MISSING_PATTERN = (
    r"|#?n/?a|n\.a\.|<na>|nan|null|'?--+|\.|\?|unknown|missing"
    rf"|{_TCGA_MISSING_PATTERN}(\|{_TCGA_MISSING_PATTERN})*"
    r"|not (reported|available|applicable|evaluated|known|assessed)"
)
# These are missing only in numeric columns. As categories they have a meaning: no treatment, or a negative stain.
_MISSING_NUMBER_PATTERN = rf"{_MISSING_PATTERN}|none|[-–—]|n\.?d\.?"

_EXPONENT_PATTERN = r"([eE][+-]?\d+)?"
_DECIMAL_POINT_PATTERN = rf"^[+-]?([1-9]\d{{0,2}}(,\d{{3}})+|\d*)(\.\d*)?{_EXPONENT_PATTERN}$"
_DECIMAL_COMMA_PATTERN = rf"^[+-]?([1-9]\d{{0,2}}(\.\d{{3}})+|\d*)(,\d+)?{_EXPONENT_PATTERN}$"
_AMBIGUOUS_NUMBER_PATTERN = r"^[+-]?[1-9]\d{0,2}[.,]\d{3}$"


def trim_cells(cells: pl.Series) -> pl.Series:
    """Return the cells as text without surrounding whitespace, and null where empty. The float 7.0 becomes "7"."""
    if cells.dtype.is_float():
        cells = cells.fill_nan(None).cast(pl.String).str.strip_suffix(".0")
    cells = cells.cast(pl.String).str.strip_chars(WHITESPACE)
    return cells.set(cells == "", None)


def mask_missing_values(cells: pl.Series) -> pl.Series:
    """Return the cells as trimmed text, with null for missing-value markers such as ``NA``."""
    cells = trim_cells(cells)
    return cells.set(cells.str.contains(f"(?i)^({_MISSING_PATTERN})$").fill_null(False), None)


def detect_decimal_mark(cells: pl.Series) -> str | None:
    """Return "." or "," if unambiguous numbers use it over ten times as often as the other mark, else None."""
    cells = trim_cells(cells.filter(cells.str.contains(r"\d[.,]\d")))
    fits_point, fits_comma = cells.str.contains(_DECIMAL_POINT_PATTERN), cells.str.contains(_DECIMAL_COMMA_PATTERN)
    point_count, comma_count = int((fits_point & ~fits_comma).sum()), int((fits_comma & ~fits_point).sum())
    if point_count > 10 * comma_count:
        return "."
    return "," if comma_count > 10 * point_count else None


def parse_numbers(cells: pl.Series, decimal_mark: str | None) -> tuple[pl.Series, pl.Series]:
    """Return each cell's value (null if it has none), and a mask of the cells that are neither numbers nor missing."""
    if cells.dtype != pl.String:
        values = cells.cast(pl.Float64).fill_nan(None)
        return values, values.is_infinite().fill_null(False)
    plain_cells = cells.str.replace(",", ".", literal=True) if decimal_mark == "," else cells
    values = plain_cells.cast(pl.Float64, strict=False)
    is_unparsed = cells.is_not_null() & pl.Series(~np.isfinite(values.to_numpy()))
    if decimal_mark in (",", AMBIGUOUS_DECIMAL):
        is_unparsed |= cells.str.contains(".", literal=True).fill_null(False)
    if not is_unparsed.any():
        return values, is_unparsed

    # The slower localized parser runs once per distinct string.
    cell_indices, unparsed_cells = is_unparsed.arg_true(), cells.filter(is_unparsed)
    distinct_cells = unparsed_cells.unique()
    parsed = _parse_localized_numbers(distinct_cells, decimal_mark)
    parsed = parsed[unparsed_cells.replace_strict(distinct_cells, pl.int_range(len(distinct_cells), eager=True))]
    return values.scatter(cell_indices, parsed["value"]), is_unparsed.scatter(cell_indices, parsed["is_invalid"])


def _parse_localized_numbers(cells: pl.Series, decimal_mark: str | None) -> pl.DataFrame:
    """Parse percentages, thousands separators and decimal commas. Return the columns ``value`` and ``is_invalid``."""
    text, digits = pl.col("text"), pl.col("digits")
    stripped = text.str.replace(r" ?%$", "").str.replace("^[−–]", "-").str.replace_all(r"\b[ '’](\d{3})\b", "$1")
    stripped = stripped.str.replace(r"^\(([\d.,]+)\)$|^([\d.,]+)-$", "-$1$2")  # Accounting notation: (2.5) or 2.5-
    with_point = digits.str.replace_all(",", "", literal=True)
    with_comma = digits.str.replace_all(".", "", literal=True).str.replace(",", ".", literal=True)
    if_ambiguous = {".": with_point, ",": with_comma, AMBIGUOUS_DECIMAL: pl.lit(None), None: digits}[decimal_mark]
    value = (
        pl.when(digits.str.contains(_AMBIGUOUS_NUMBER_PATTERN))
        .then(if_ambiguous)
        .when(digits.str.contains(_DECIMAL_POINT_PATTERN))
        .then(with_point)
        .when(digits.str.contains(_DECIMAL_COMMA_PATTERN))
        .then(with_comma)
        .cast(pl.Float64, strict=False)
    ) / pl.when(text.str.ends_with("%")).then(100).otherwise(1)
    is_missing = text.str.contains(f"(?i)^({_MISSING_NUMBER_PATTERN})$")
    return (
        pl.DataFrame({"text": cells.str.strip_chars(WHITESPACE).str.normalize("NFKC")})
        .with_columns(digits=stripped)
        .with_columns(value=pl.when(value.is_finite()).then(value))
        .select("value", is_invalid=pl.col("value").is_null() & ~is_missing)
    )


def _has_ambiguous_thousands(cells: pl.Series) -> bool:
    """Return whether points may separate thousands, as in 950, 1.020, 2.115.

    That is the case if there are three-digit integers, and every point is followed by exactly three digits.
    """
    if cells.dtype != pl.String:
        return False
    sample = trim_cells(cells.head(10_000))
    with_point = sample.filter(sample.str.contains(".", literal=True))
    return bool(
        len(with_point)
        and with_point.str.contains(_AMBIGUOUS_NUMBER_PATTERN).all()
        and sample.str.contains(r"^-?\d{3}$").any()
    )


def require_numbers(
    cells: pl.Series, decimal_mark: str | None, path: Path, describe_location: Callable[[int], str]
) -> pl.Series:
    """Return the cells as floats, with null for missing values.

    Raise InputError for the first invalid cell. ``describe_location`` maps its index to text for the message.
    """
    if decimal_mark is None and _has_ambiguous_thousands(cells):
        decimal_mark = AMBIGUOUS_DECIMAL
    values, is_invalid = parse_numbers(cells, decimal_mark)
    if not is_invalid.any():
        return values
    index = int(is_invalid.arg_true()[0])
    cell = trim_cells(cells[index : index + 1])
    if cell.str.contains(_AMBIGUOUS_NUMBER_PATTERN)[0]:
        problem = (
            "is ambiguous: its mark could separate decimals or thousands. Save the numbers with decimal points and "
            'without thousands separators, or set decimal = "," or decimal = "." for this table'
        )
    else:
        problem = "is not a number. Correct it, or leave it blank"
    raise InputError(f"{path}, {describe_location(index)}: {cell[0][:80]!r} {problem}.")
