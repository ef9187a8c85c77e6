"""Import cells from a table file or a data frame, with coordinates in µm or pixels."""

from contextlib import suppress
from pathlib import Path

import polars as pl

from histoatlas_assets.errors import InputError, SlideError, format_truncated_list
from histoatlas_assets.sources.segmentations.coordinates import CoordinateFrame
from histoatlas_assets.sources.tables.parsing.cells import trim_cells
from histoatlas_assets.sources.tables.parsing.column_names import normalize_name
from histoatlas_assets.sources.tables.parsing.text import parse_numeric_column, read_text_table
from histoatlas_core.segmentation.nuclei.cell_table import CELL_SCHEMA, SHAPE_COLUMNS

MAX_POSITION_UM = 1e7
_NUMERIC_COLUMNS = ("x_um", "y_um", *SHAPE_COLUMNS, "x_px", "y_px", "area_px")
_COLUMN_BY_NORMALIZED_NAME = {normalize_name(name): name for name in ("cell_type", *_NUMERIC_COLUMNS)}


def read_cell_table(path: Path) -> pl.DataFrame:
    """Read a cell table. Outlines are kept only for a Parquet file written by HistoAtlas."""
    with suppress(OSError, pl.exceptions.PolarsError):
        parquet = pl.scan_parquet(path, glob=False)
        if parquet.collect_schema().get("outline") == CELL_SCHEMA["outline"]:
            return parquet.collect()
    try:
        return read_text_table(path, required=["cell_type"])
    except InputError as error:
        raise SlideError(str(error)) from error


def convert_cell_table(table: pl.DataFrame, source: Path, frame: CoordinateFrame, mpp: float | None) -> pl.DataFrame:
    """Convert a table to the cell schema, with its class names unmapped. µm columns take precedence over pixels."""
    columns = {
        _COLUMN_BY_NORMALIZED_NAME[normalize_name(column.name)]: column
        for column in table
        if normalize_name(column.name) in _COLUMN_BY_NORMALIZED_NAME
    }
    unit = "um" if columns.keys() & {"x_um", "y_um"} else "px"
    if not columns.keys() >= {f"x_{unit}", f"y_{unit}", "cell_type"}:
        raise SlideError(
            f"{source} needs the columns cell_type and x_um and y_um, or in pixels x_px and y_px. "
            f"Rename the columns. It has {format_truncated_list(map(repr, table.columns), 20)}."
        )
    try:
        cells = pl.DataFrame(
            {name: parse_numeric_column(columns[name], source) for name in _NUMERIC_COLUMNS if name in columns}
        )
    except InputError as error:
        raise SlideError(str(error)) from error
    if unit == "px" or ("area_px" in columns and "area_um2" not in columns):
        transform = frame.get_transform(source, from_scanned_corner=False, override_mpp=mpp)
        conversions = {"x_um": ("x_px", transform.mpp_x), "y_um": ("y_px", transform.mpp_y)}
        conversions["area_um2"] = "area_px", transform.mpp_x * transform.mpp_y
        cells = cells.with_columns(
            **{
                um: pl.col(px) * factor
                for um, (px, factor) in conversions.items()
                if px in columns and um not in columns
            }
        )
    native_columns = (table[name] for name in ("score", "outline") if table.schema.get(name) == CELL_SCHEMA[name])
    cells = cells.with_columns(*native_columns, cell_type=trim_cells(columns["cell_type"]))
    cells = pl.concat([pl.DataFrame(schema=CELL_SCHEMA), cells], how="diagonal").select(CELL_SCHEMA.names())
    for name in ("x_um", "y_um", "cell_type"):
        if null_count := cells[name].null_count():
            raise SlideError(f"{source}: {null_count:,} cells have no {name}. Fill it in, or remove those rows.")
    if (abs(cells["x_um", "y_um"].to_numpy()) >= MAX_POSITION_UM).any():
        raise SlideError(
            f"{source}: a position is {MAX_POSITION_UM / 1e6:g} or more metres from the slide origin. "
            "Correct it, or remove its row."
        )
    return cells
