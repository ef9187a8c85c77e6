"""Detect, for ``init``, how slides map to patients: through a table that lists them, or through their file names."""

import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from histoatlas_assets.errors import InputError
from histoatlas_assets.sources.tables.parsing import workbook
from histoatlas_assets.sources.tables.parsing.column_names import (
    CLINICAL_KEYS,
    CLINICAL_SYNONYMS,
    PATIENT_COLUMNS,
    format_names,
    is_outcome,
    normalize_name,
)
from histoatlas_assets.sources.tables.parsing.formats import open_table
from histoatlas_assets.sources.tables.parsing.spec import TableSpec
from histoatlas_assets.sources.tables.parsing.table import TableReader
from histoatlas_assets.study.slides import get_slide_stem, index_by_file_name, normalize_slide_name
from histoatlas_core.cohort.barcodes import find_barcode
from histoatlas_core.cohort.patients import match_patients

TableOptions = dict[str, Any]
"""The options of one table, as they are written to the settings."""

_SLIDE_COLUMN_PATTERN = re.compile(r"slide|file|image|scan|wsi")
_COVARIATE_KEYS = CLINICAL_KEYS.difference(CLINICAL_SYNONYMS["cancer_type"], CLINICAL_SYNONYMS["site"])
"""The clinical columns that a manifest cannot provide."""
_BATCH_NAME_PATTERN = re.compile(
    r"batch|scan|rack|tray|export|delivery|shipment|upload|\b(run|box|set|part|lot|dis[ck])[\W_]*\d|\b20\d\d"
    r"|^(january|february|march|april|may|june|july|august|september|october|november|december)\b"
    r"|aperio|leica|hamamatsu|nanozoomer|3dhistech|pannoramic|philips|ventana|zeiss|olympus|pacs|dicom|^(svs|ndpi)$",
    re.IGNORECASE,
)
FIRST_NUMBER_PATTERN = r"\d+"
_PATIENT_PATTERNS = (r"^[^ ]+", r"^[^ _]+", r"^[^ _-]+[ _-][^ _-]+", r"^[^ _-]+", FIRST_NUMBER_PATTERN)
"""Ordered from the longest match to the shortest."""


def _iter_sheets(root: Path, name: str) -> Iterator[TableReader]:
    """Yield each readable sheet of a workbook, or the table itself for other formats."""
    with suppress(InputError):
        is_workbook = Path(name).suffix.lower() in workbook.SUFFIXES
        sheets: list[str | None] = (
            [sheet.name for sheet in workbook.read_sheets(root / name, None)] if is_workbook else []
        )
        for sheet in sheets if len(sheets) > 1 else [None]:
            with suppress(InputError):
                yield open_table(root / name, TableSpec(path=name, sheet=sheet), [*PATIENT_COLUMNS, "slide"])


def requires_manifest(slides: Collection[str]) -> bool:
    """Return whether any slide name lacks a TCGA barcode to identify its patient."""
    return not all(map(find_barcode, slides))


def find_manifest(root: Path, tables: Iterable[str], slides: Collection[str]) -> TableOptions | None:
    """Find the table, sheet and column that list the most slides. They must cover half its rows or half the slides."""
    names_with_suffix = {
        normalize_slide_name(name)
        for path in slides
        for name in (path, Path(path).name)
        if name != get_slide_stem(Path(path))
    }
    names = names_with_suffix | index_by_file_name(slides).keys()
    best_count, best = 0, None
    for table in (sheet for name in tables for sheet in _iter_sheets(root, name)):
        for column_index, column in enumerate(table.names):
            cells = {
                normalize_slide_name(cell.replace("\\", "/"))
                for cell in table.read_text_column(table.first_block, column_index).drop_nulls()
            }
            # A value without a file suffix may be a patient ID or an age, unless the column name refers to slides.
            count = len(cells & (names if _SLIDE_COLUMN_PATTERN.search(normalize_name(column)) else names_with_suffix))
            if column and count > best_count and 2 * count >= min(len(cells), len(slides)):
                best_count, best = count, (table, column_index)
    return _build_manifest_options(*best) if best else None


def _build_manifest_options(table: TableReader, slide_column: int) -> TableOptions:
    rename = {} if normalize_name(table.names[slide_column]) == "slide" else {table.names[slide_column]: "slide"}
    for column_index, name in enumerate(table.names):
        if normalize_name(name) in ("region", "cells", "tissue"):
            cells = table.read_text_column(table.first_block, column_index).drop_nulls()
            if len(cells) and not cells.str.contains(r"\.[A-Za-z]").any():  # The values are not file names.
                rename[name] = f"the sheet's own {name}"
    return _build_table_options(table) | ({"rename": rename} if rename else {})


def _build_table_options(table: TableReader) -> TableOptions:
    """Return the options, with ``id`` if the manifest must use the same patient column as the clinical reader."""
    patient = next((name for key in PATIENT_COLUMNS for name in table.names if normalize_name(name) == key), "patient")
    needs_id = _count_clinical_columns(table) and not normalize_name(patient).startswith("patient")
    return table.spec.model_dump(exclude_defaults=True) | ({"id": patient} if needs_id else {})


def _count_clinical_columns(table: TableReader) -> int:
    """Count covariates and outcomes. A single outcome, such as ``status``, may describe the scan and is ignored."""
    outcome_count = sum(map(is_outcome, table.names))
    return (outcome_count if outcome_count > 1 else 0) + sum(
        normalize_name(name) in _COVARIATE_KEYS for name in table.names
    )


def find_clinical_table(root: Path, manifest: TableOptions) -> TableOptions | None:
    """Find the sheet of the manifest's file that has the most clinical columns."""
    sheet = max(_iter_sheets(root, manifest["path"]), key=_count_clinical_columns, default=None)
    if not (sheet and _count_clinical_columns(sheet)):
        return None
    if not any(normalize_name(name) in PATIENT_COLUMNS for name in sheet.names):
        raise InputError(
            f"The clinical columns of {manifest['path']} are not used: none of {format_names(sheet.names, 20)} is "
            'a recognized patient ID column. Also list it as `clinical`, and add id = "..." there and to `manifest`.'
        )
    return _build_table_options(sheet)


def find_patient_pattern(slides: Sequence[str], patients: Sequence[str]) -> str | None:
    """Find the pattern that extracts ``patients`` from the most slide names. It must match half of either list."""

    def count_matches(pattern: str) -> int:
        matches = (re.search(pattern, get_slide_stem(Path(slide))) for slide in slides)
        return int((match_patients([match[0] for match in matches if match], patients) >= 0).sum())

    best = max(_PATIENT_PATTERNS, key=count_matches)
    return best if 2 * count_matches(best) >= min(len(slides), len(patients)) else None


def has_batch_names(subdirectories: Collection[str]) -> bool:
    """Return whether most subdirectories are named after a scan batch, date or scanner instead of a cancer type."""
    return 2 * sum(bool(_BATCH_NAME_PATTERN.search(name)) for name in subdirectories) > len(subdirectories)
