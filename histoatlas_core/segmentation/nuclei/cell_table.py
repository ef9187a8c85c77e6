"""The cell table: one row per nucleus, with its position, type, shape and outline."""

import numpy as np
import polars as pl
from numpy.typing import NDArray

from histoatlas_core.array_types import FloatArray
from histoatlas_core.labels import CELL_TYPES
from histoatlas_core.segmentation.nuclei.outlines import measure_polygons

SHAPE_COLUMNS = ("area_um2", "eccentricity", "irregularity")
CELL_SCHEMA = pl.Schema(
    [
        ("x_um", pl.Float64()),
        ("y_um", pl.Float64()),
        ("cell_type", pl.String()),
        *((name, pl.Float64()) for name in SHAPE_COLUMNS),
        ("score", pl.Float32()),
        ("outline", pl.List(pl.Struct({"dx_um": pl.Float32, "dy_um": pl.Float32}))),
    ]
)
_OUTLINE_STEPS_PER_UM = 16  # quantised so that Parquet stores a coordinate in about one byte


def build_cell_table(
    anchor_um: FloatArray, outline_um: FloatArray, cell_type: NDArray[np.uint8], score: FloatArray
) -> pl.DataFrame:
    """Build the cell table from (n, vertices, 2) outlines, which are relative to their (n, 2) anchors.

    The table stores each outline relative to its centroid, without the repeats of the last vertex that pad it.
    """
    if not len(anchor_um):
        return pl.DataFrame(schema=CELL_SCHEMA)
    shapes = measure_polygons(outline_um)
    offsets = np.rint((outline_um - shapes.centroid[:, None]) * _OUTLINE_STEPS_PER_UM) / _OUTLINE_STEPS_PER_UM
    vertices = pl.DataFrame({"dx_um": offsets[..., 0].ravel(), "dy_um": offsets[..., 1].ravel()}).to_struct()
    outlines = vertices.reshape(offsets.shape[:2]).arr.to_list()
    padding_lengths = (outline_um[:, -2::-1] == outline_um[:, -1:]).all(axis=2).argmin(axis=1)
    if padding_lengths.any():
        outlines = outlines.list.head(pl.lit(outline_um.shape[1] - padding_lengths))
    columns = [
        *(anchor_um + shapes.centroid).T,
        pl.Series(CELL_TYPES).gather(cell_type),
        shapes.area,
        shapes.eccentricity,
        shapes.irregularity,
        pl.Series(score, nan_to_null=True),
        outlines,
    ]
    return pl.DataFrame(dict(zip(CELL_SCHEMA, columns, strict=True))).cast(CELL_SCHEMA)


def extract_outlines(cells: pl.DataFrame) -> list[FloatArray]:
    """Return the (vertices, 2) outline of each nucleus, in µm from the slide's origin."""
    vertices = cells["x_um", "y_um", "outline"].explode("outline").unnest("outline").to_numpy()
    return np.split(vertices[:, :2] + vertices[:, 2:], cells["outline"].list.len().cum_sum().to_numpy())[:-1]
