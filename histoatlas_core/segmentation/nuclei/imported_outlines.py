"""Build the cell table from imported outlines with varying numbers of vertices."""

import numpy as np
import polars as pl
from numpy.typing import NDArray

from histoatlas_core.array_types import FloatArray
from histoatlas_core.segmentation.nuclei.cell_table import CELL_SCHEMA, build_cell_table

_MIN_AREA_UM2 = 1e-6


def measure_imported_outlines(vertices_um: FloatArray, lengths: NDArray[np.intp]) -> pl.DataFrame:
    """Measure outlines that are concatenated in ``vertices_um`` (vertices, 2), with ``lengths`` vertices each.

    The caller fills in the types and scores. An outline without area, such as a point or a line, gets a position but no
    shape or outline.
    """
    starts = lengths.cumsum() - lengths
    centres = np.add.reduceat(vertices_um, starts) / lengths[:, None]
    is_closed = (lengths > 1) & (vertices_um[starts] == vertices_um[starts + lengths - 1]).all(axis=1)
    lengths = lengths - is_closed
    buckets = np.ceil(2 * np.log2(lengths))
    tables = [pl.DataFrame(schema=CELL_SCHEMA).with_columns(row=pl.Series(dtype=pl.Int64))]
    for bucket in np.unique(buckets[lengths >= 3]):  # outlines of similar length are padded into one array
        rows = np.flatnonzero(buckets == bucket)
        vertex_indices = starts[rows, None] + np.minimum(np.arange(lengths[rows].max()), lengths[rows, None] - 1)
        outlines = vertices_um[vertex_indices] - centres[rows, None]
        with np.errstate(all="ignore"):
            table = build_cell_table(centres[rows], outlines, np.zeros(len(rows), np.uint8), np.zeros(len(rows)))
        # The centroid of a self-intersecting outline can be arbitrarily far away.
        offsets = table["x_um", "y_um"].to_numpy() - centres[rows]
        is_valid = np.hypot(*offsets.T) <= np.abs(outlines).max(axis=(1, 2))
        tables.append(table.with_columns(row=rows).filter(is_valid, pl.col("area_um2") > _MIN_AREA_UM2))
    measured = pl.concat(tables)
    degenerate_rows = np.setdiff1d(np.arange(len(lengths)), measured["row"])
    points = pl.DataFrame(
        {"x_um": centres[degenerate_rows, 0], "y_um": centres[degenerate_rows, 1], "row": degenerate_rows}
    )
    return pl.concat([measured, points], how="diagonal").sort("row").drop("row")
