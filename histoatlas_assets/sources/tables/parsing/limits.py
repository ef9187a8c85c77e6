"""Size limits for tables. A larger table would exhaust a workstation's memory, so it is rejected before parsing."""

from pathlib import Path

from histoatlas_assets.errors import InputError

TABLE_LIMITS = {
    "bytes": 20 * 10**9,
    "bytes in a workbook": 200 * 10**6,
    "bytes in gene sets": 200 * 10**6,
    "bytes in a line": 50 * 10**6,
    "rows": 50 * 10**6,
    "columns": 250_000,
    "numbers": 2 * 10**9,
    "cells of text": 250 * 10**6,
}


def check_size(path: Path, limit_name: str, count: float) -> None:
    """Raise InputError if ``count``, which may be an estimate, exceeds ``TABLE_LIMITS[limit_name]``."""
    limit = TABLE_LIMITS[limit_name]
    if count > limit:
        raise InputError(
            f"{path} is too large: it has about {count:,.0f} {limit_name}, and the limit is {limit:,}. "
            "Keep only the patients and columns that this study needs."
        )
