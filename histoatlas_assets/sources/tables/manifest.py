"""Read the slide manifest, a table with one row per slide."""

import difflib
import re
from functools import partial
from pathlib import Path
from typing import NamedTuple

import polars as pl

from histoatlas_assets.errors import InputError
from histoatlas_assets.sources.tables.parsing.cells import mask_missing_values, require_numbers
from histoatlas_assets.sources.tables.parsing.column_names import PATIENT_COLUMNS, normalize_name
from histoatlas_assets.sources.tables.parsing.formats import open_table
from histoatlas_assets.sources.tables.parsing.samples import SUMMARY_ROW_PATTERN, select_configured_columns
from histoatlas_assets.sources.tables.parsing.spec import TableSpec
from histoatlas_assets.sources.tables.parsing.table import TableReader
from histoatlas_core.labels import VALID_MPP_RANGE


class ManifestRow(NamedTuple):
    """One row of the manifest. The field names are the documented column names."""

    slide: str
    patient: str | None = None
    cancer_type: str | None = None
    site: str | None = None
    mpp: float | None = None
    region: str | None = None
    cells: str | None = None
    cells_mpp: float | None = None
    tissue: str | None = None
    tissue_mpp: float | None = None


class Manifest(NamedTuple):
    rows: list[ManifestRow]
    ignored_columns: list[str]
    patients_without_slides: list[str]
    """The patients of rows with a blank ``slide``, which a clinical sheet has for patients who were not scanned."""


def is_annotation(name: str) -> bool:
    """Return whether a tissue file contains polygon annotations rather than a label image."""
    return name.lower().removesuffix(".gz").endswith((".geojson", ".json", ".xml"))


def read_manifest(root: Path, spec: TableSpec) -> Manifest:
    """Read and validate the manifest. Summary rows such as ``Total`` are skipped."""
    table = open_table(root / spec.path, spec, ["slide"])
    column_indices, ignored_columns = _find_manifest_columns(table)
    blocks = list(table.iter_blocks())
    columns = {
        field: mask_missing_values(pl.concat(table.read_text_column(block, index) for block in blocks))
        for field, index in column_indices.items()
    }

    def describe_row(row_index: int) -> str:
        return f"row {row_index + 1} ({columns['slide'][row_index] or 'no slide'})"

    def describe_cell(field: str, row_index: int) -> str:
        return f"{field} of {describe_row(row_index)}"

    for field, cells in columns.items():
        if field.endswith("mpp"):
            columns[field] = require_numbers(cells, table.decimal_mark, table.path, partial(describe_cell, field))
    manifest = Manifest([], ignored_columns, [])
    for row_index, values in enumerate(pl.DataFrame(columns).to_dicts()):
        row = ManifestRow(**values)
        if error_message := _get_row_error(row):
            raise InputError(f"{table.path}, {describe_row(row_index)}: {error_message}")
        if not row.slide:
            manifest.patients_without_slides.extend([row.patient] if row.patient else [])
        elif not re.search(SUMMARY_ROW_PATTERN, row.slide):
            manifest.rows.append(row)
    return manifest


def _find_manifest_columns(table: TableReader) -> tuple[dict[str, int], list[str]]:
    """Return the column index of each ``ManifestRow`` field that the table has, and the other columns' names."""
    spec = table.spec
    indices = {"slide": table.require_column("slide", 'Map the column of file names: rename = { "..." = "slide" }.')}
    if spec.id:
        indices["patient"] = table.require_column(spec.rename.get(spec.id, spec.id), "Correct `id`.")
    selected_indices = select_configured_columns(table, range(len(table.names)))
    for field in ManifestRow._fields:
        synonyms = [name for name in PATIENT_COLUMNS if name.startswith(field)] or [normalize_name(field)]
        index = table.find_column(synonyms)
        if index is not None and index in selected_indices:
            indices.setdefault(field, index)

    ignored_names = (table.names[index] for index in selected_indices if index not in indices.values())
    ignored_by_key = {normalize_name(name): name for name in ignored_names}
    for field in ManifestRow._fields:
        if field not in indices:
            _reject_misspelled_column(table.path, field, ignored_by_key)
    return indices, [name for name in ignored_by_key.values() if name]


def _reject_misspelled_column(path: Path, missing_field: str, ignored_by_key: dict[str, str]) -> None:
    field_key = normalize_name(missing_field)
    similar_keys = difflib.get_close_matches(field_key, ignored_by_key, cutoff=0.8)
    similar_keys += [key for key in ignored_by_key if set(key) == set(field_key)]
    if similar_keys:
        name = ignored_by_key[similar_keys[0]]
        raise InputError(
            f"{path}: the column {name!r} would be ignored. Did you mean {missing_field!r}? Rename it to that or to a "
            f'dissimilar name, either in the file or with rename = {{ "{name}" = "{missing_field}" }}.'
        )


def _get_row_error(row: ManifestRow) -> str | None:
    min_mpp, max_mpp = VALID_MPP_RANGE
    if not row.slide and (row.region or row.cells or row.tissue):
        return "`slide` is blank. Enter the file's path relative to the slides directory."
    if row.mpp is not None and not min_mpp <= row.mpp <= max_mpp:
        return f"mpp {row.mpp:g} is not between {min_mpp:g} and {max_mpp:g} µm/px. Correct it."
    if row.cells_mpp is not None and not row.cells_mpp > 0:
        return f"cells_mpp is {row.cells_mpp:g}. Enter a positive µm per pixel, or leave it blank."
    if row.tissue and not is_annotation(row.tissue) and not (row.tissue_mpp or 0) > 0:
        return f"the label image {row.tissue} requires `tissue_mpp`, its µm per pixel."
    return None
