"""Locate the header row of a table that may start with titles and comments."""

from collections.abc import Collection

from histoatlas_assets.sources.tables.parsing.column_names import normalize_name

HEADER_SEARCH_ROWS = 60
"""The number of leading rows in which the header is searched for."""


def has_header_key(row: list[str], header_keys: Collection[str]) -> bool:
    """Return whether one of the first 50 or last 100 cells is a normalized column name in ``header_keys``."""
    return any(normalize_name(cell) in header_keys for cell in row[:50] + row[50:][-100:])


def find_header_index(rows: list[list[str]], header_keys: Collection[str]) -> int:
    """Return the index of the first full-width row that contains a header key, else of the first full-width row.

    A row is full-width if it fills more than half as many cells as a typical row, which excludes titles. Comment
    rows are considered last.
    """
    filled_counts = [len(list(filter(str.strip, row[1:]))) + 1 for row in rows]
    typical_count = sorted(filled_counts)[len(filled_counts) * 3 // 4]
    candidates = [index for index, count in enumerate(filled_counts) if 2 * count > typical_count]
    candidates.sort(key=lambda index: rows[index][0].lstrip().startswith("#"))
    for index in sorted(candidates[:10], key=lambda index: filled_counts[index] < min(typical_count, 3)):
        if has_header_key(rows[index], header_keys):
            return index
    return candidates[0]
