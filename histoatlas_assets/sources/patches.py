"""Read a dataset of labelled patches, listed in a table or laid out as ``label/slide/patch``."""

import os
from pathlib import Path

import numpy as np
import polars as pl
from PIL import Image as Pillow

from histoatlas_assets.errors import InputError
from histoatlas_assets.sources.tables.parsing.cells import detect_decimal_mark, mask_missing_values, require_numbers
from histoatlas_assets.sources.tables.parsing.column_names import format_names
from histoatlas_assets.sources.tables.parsing.text import read_text_table
from histoatlas_core.array_types import UInt8Array

MIN_SIDE_PX, MAX_SIDE_PX = 32, 4096
_INDEX_FILE_NAMES = "index.csv", "patches.csv", "metadata.csv"
_IMAGE_SUFFIXES = ".png", ".jpg", ".jpeg", ".tif", ".tiff", ".bmp", ".webp"
_COLUMN_ALIASES = {
    "slide": ("slide", "slide_id"),
    "patient": ("patient", "patient_id"),
    "site": ("site", "hospital", "centre", "center"),
    "x": ("x", "x_um", "x_px", "x_coord"),
    "y": ("y", "y_um", "y_px", "y_coord"),
}


class PatchDataset:
    """A validated index of patches.

    ``rows`` has the columns ``sample`` (a path relative to ``directory``), ``label``, ``slide``, ``patient``, ``site``,
    ``x`` and ``y``. ``extra_columns`` has the table's other columns, unparsed. Both are sorted by ``sample``.
    """

    def __init__(self, path: Path, label: str) -> None:
        if not path.exists():
            raise InputError(f"{path} is missing. Correct `patches` under [transport].")
        self.source = next((path / name for name in _INDEX_FILE_NAMES if (path / name).is_file()), path)
        self.directory = path if path.is_dir() else path.parent
        if self.source.is_dir():
            table, label = _index_patch_directory(path), "label"
        else:
            table = read_text_table(self.source, ["file", label])
        table = table.with_columns(pl.col("file").str.replace_all("\\", "/", literal=True)).sort("file")
        self._decimal = detect_decimal_mark(pl.concat(table.head(1000).select(pl.selectors.string()).get_columns()))
        column_by_role = {
            role: next((name for name in names if name in table.columns), None)
            for role, names in _COLUMN_ALIASES.items()
        }
        parsed_columns = {
            role: self.parse_numeric_column(table[name]) if role in "xy" else mask_missing_values(table[name])
            for role, name in column_by_role.items()
            if name
        }
        null_columns = {role: pl.lit(None, pl.Float64 if role in "xy" else pl.String) for role in _COLUMN_ALIASES}
        self.rows = (
            table.select(sample="file", label=mask_missing_values(table[label]), **null_columns | parsed_columns)
            .with_columns(pl.col(name).first().over(pl.col(name).str.to_lowercase()) for name in ("patient", "site"))
            .with_columns(slide=pl.coalesce("slide", "patient"), patient=pl.coalesce("patient", "slide"))
        )
        self.extra_columns = table.drop(
            {"file", "sample", "dropped", label, *filter(None, column_by_role.values())}, strict=False
        )
        self._validate_rows()

    def parse_numeric_column(self, column: pl.Series) -> pl.Series:
        """Parse numbers with the whole table's decimal mark, because values such as 1,000 are ambiguous alone."""
        return require_numbers(column, self._decimal, self.source, lambda _: f"column {column.name!r}")

    def _validate_rows(self) -> None:
        rows = self.rows
        if rows["sample"].has_nulls() or rows.is_empty():
            raise InputError(f"{self.source}: `file` is blank in a row, or there is no row. Give each patch's path.")
        unassigned = rows.filter(pl.col("slide").is_null())["sample"].to_list()
        if unassigned:
            raise InputError(
                f"{self.source} gives no `slide` or `patient` for {format_names(unassigned)}. Add one: without it, "
                "patches from one slide would be in both the training set and the test set."
            )
        duplicates = rows.filter(~pl.col("sample").is_first_distinct())["sample"].to_list()
        if duplicates:
            raise InputError(f"{self.source} lists {format_names(duplicates)} twice. Keep one row for each patch.")
        for child, parent in (("slide", "patient"), ("patient", "site")):
            conflicts = rows.filter(pl.col(parent).n_unique().over(child) > 1)[child].unique().sort().to_list()
            if conflicts:
                raise InputError(
                    f"{self.source} gives the {child} {format_names(conflicts)} more than one {parent}, or leaves it "
                    f"blank in some rows. Give each {child} one {parent} and a unique name."
                )


def _index_patch_directory(directory: Path) -> pl.DataFrame:
    files = [
        Path(parent, name).relative_to(directory).parts
        for parent, _, names in os.walk(directory, followlinks=True)
        for name in names
        if name.lower().endswith(_IMAGE_SUFFIXES)
    ]
    files = [parts for parts in files if not any(part.startswith((".", "__MACOSX")) for part in parts)]
    if not files or any(len(parts) != 3 for parts in files):
        raise InputError(
            f"{directory} has no {_INDEX_FILE_NAMES[0]}, and its images are not laid out as label/slide/patch.png. "
            "Use that layout, or add a table with the columns `file`, `slide` and the label."
        )
    return pl.DataFrame([("/".join(parts), *parts[:2]) for parts in files], ["file", "label", "slide"], orient="row")


def read_patch(path: Path) -> UInt8Array:
    try:
        with Pillow.open(path) as image:
            if min(image.size) < max(MIN_SIDE_PX, max(image.size) / 8) or max(image.size) > MAX_SIDE_PX:
                raise InputError(
                    f"{path} measures {image.width} × {image.height} px. A patch must have sides of {MIN_SIDE_PX} to "
                    f"{MAX_SIDE_PX} px, and an aspect ratio of at most 8. Extract it again, or remove it."
                )
            return np.array(image.convert("RGB"))
    except (OSError, Pillow.DecompressionBombError) as error:
        raise InputError(f"{path} cannot be read as an image ({error}). Replace it, or remove it.") from error
