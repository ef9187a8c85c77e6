"""Draw a slide's nuclei. Low zoom reads all centroids, and high zoom reads only the row groups in view."""

from collections.abc import Collection
from pathlib import Path
from threading import Lock
from typing import Any, NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray
from pyarrow.parquet import ParquetFile

from histoatlas_assets.queries.caching import cache_result
from histoatlas_core.array_types import UInt8Array
from histoatlas_core.imaging.overlay import draw_centroids, draw_outlines
from histoatlas_core.imaging.tiles import Box
from histoatlas_core.labels import CELL_COLORS, CELL_TYPES

_PALETTE = np.array([(*CELL_COLORS[name], 255) for name in CELL_TYPES], np.uint8)
_MAX_OUTLINE_MPP, _MAX_DOT_MPP = 1, 2
_MAX_RADIUS_UM = 64
_STEPS_PER_UM = 16  # vertices are cached as int16, in steps of 1/16 µm
_SUBPIXELS = 16  # draw_outlines takes fixed-point coordinates


class Centroids(NamedTuple):
    x_um: NDArray[np.float32]
    y_um: NDArray[np.float32]
    types: UInt8Array

    def find_rows_in_box(self, box_um: NDArray[np.float64], hidden: Collection[str]) -> NDArray[np.intp]:
        left, top, right, bottom = box_um.tolist()
        rows = np.flatnonzero((self.x_um >= left) & (self.x_um < right) & (self.y_um >= top) & (self.y_um < bottom))
        return rows[~np.isin(CELL_TYPES, list(hidden))[self.types[rows]]] if hidden else rows


def _collect_centroids(cells: pl.LazyFrame) -> Centroids:
    codes = pl.col("cell_type").cast(pl.Enum(CELL_TYPES)).to_physical()
    table = cells.select(pl.col("x_um", "y_um").cast(pl.Float32), codes).collect()
    return Centroids(*(column.to_numpy() for column in table))


class NucleiLayer:
    def __init__(self, path: Path) -> None:
        self._path, self._file, self._lock = path, ParquetFile(path), Lock()
        columns = [self._file.schema.names.index(name) for name in ("x_um", "y_um")]
        self._boxes_um = {}  # (left, top, right, bottom) of each row group
        for group_index in range(self._file.num_row_groups):
            group = self._file.metadata.row_group(group_index)
            if group.num_rows:
                x, y = (group.column(column).statistics for column in columns)
                self._boxes_um[group_index] = x.min, y.min, x.max, y.max

    @cache_result
    def load_centroids(self) -> Centroids:
        return _collect_centroids(pl.scan_parquet(self._path, glob=False))

    @cache_result
    def _read_row_group(self, group_index: int) -> tuple[Centroids, NDArray[Any], NDArray[np.int16]]:
        """Return the centroids, each nucleus's start index in the vertices, and the vertices relative to centroids."""
        with self._lock:
            table = self._file.read_row_group(group_index, ["x_um", "y_um", "cell_type", "outline"], use_threads=False)
        outlines = table["outline"].combine_chunks()
        # Arrow's own to_numpy would import pandas, which takes longer than drawing many tiles.
        starts, *offsets_um = map(np.from_dlpack, (outlines.offsets, *outlines.values.flatten()))
        vertices = np.rint(np.column_stack(offsets_um) * _STEPS_PER_UM).astype(np.int16)
        return _collect_centroids(pl.DataFrame(table.drop_columns("outline")).lazy()), starts, vertices

    def warm_cache(self) -> None:
        """Load the centroids for the initial, zoomed-out view.

        If imported nuclei are not sorted spatially, every view overlaps every row group, so load the outlines too.
        """
        centroids = self.load_centroids()
        if centroids.x_um.size:
            areas = [(right - left) * (bottom - top) for left, top, right, bottom in self._boxes_um.values()]
            if np.mean(areas) > np.ptp(centroids.x_um) * np.ptp(centroids.y_um) / 2:
                for group_index in self._boxes_um:
                    self._read_row_group(group_index)

    def _get_outlines_um(self, box_um: NDArray[np.float64], hidden: Collection[str]) -> list[tuple[NDArray[Any], int]]:
        """Return ``(vertices, cell_type)`` pairs. A nucleus without an outline has its centroid as its only vertex."""
        nuclei = []
        for group_index, (left, top, right, bottom) in self._boxes_um.items():
            if left < box_um[2] and top < box_um[3] and right >= box_um[0] and bottom >= box_um[1]:
                centroids, starts, vertices = self._read_row_group(group_index)
                for row in centroids.find_rows_in_box(box_um, hidden).tolist():
                    start, stop = starts[row], starts[row + 1]
                    offsets_um = vertices[start:stop] / _STEPS_PER_UM if stop > start else np.zeros((1, 2))
                    nuclei.append(
                        (offsets_um + np.array([centroids.x_um[row], centroids.y_um[row]]), centroids.types[row])
                    )
        return nuclei

    def draw_nuclei(self, box: Box, mpp: float, hidden: Collection[str]) -> UInt8Array:
        """Draw the nuclei in a square ``box`` of pixels at ``mpp`` as RGBA, without the ``hidden`` cell types."""
        margin_px = round(_MAX_RADIUS_UM / mpp) if mpp <= _MAX_DOT_MPP else 0
        box_um, side_px = mpp * np.array(box.expand_by(margin_px), float), box.shape[0]
        corner = np.array([box.left, box.top]) + 0.5  # OpenCV coordinates refer to pixel centroids
        if mpp <= _MAX_OUTLINE_MPP:
            nuclei = self._get_outlines_um(box_um, hidden)
            outlines = [(_SUBPIXELS * (outline / mpp - corner)).astype(np.int32) for outline, _ in nuclei]
            return draw_outlines(outlines, np.array([code for _, code in nuclei], np.uint8), side_px, mpp, _PALETTE)
        centroids = self.load_centroids()
        rows = centroids.find_rows_in_box(box_um, hidden)
        x_um, y_um, types = centroids.x_um[rows], centroids.y_um[rows], centroids.types[rows]
        if mpp > _MAX_DOT_MPP:
            return draw_centroids(x_um / mpp - box.left, y_um / mpp - box.top, types, side_px, mpp, _PALETTE)
        dots = (_SUBPIXELS * (np.column_stack([x_um, y_um]) / mpp - corner)).astype(np.int32)
        return draw_outlines(list(dots[:, None]), types, side_px, mpp, _PALETTE)
