"""Convert between polygons in µm and lattice masks."""

import numpy as np
import shapely
from numpy.typing import NDArray
from shapely.geometry.base import BaseGeometry

from histoatlas_core.array_types import BoolArray, UInt8Array
from histoatlas_core.imaging.tiles import Box, sample_lattice
from histoatlas_core.labels import LATTICE_UM


def rasterize_polygon(lattice: NDArray[np.generic], area_um: BaseGeometry, value: int) -> None:
    """Set to ``value``, in place, the lattice pixels whose centres lie in ``area_um``."""
    for part in shapely.get_parts(area_um):
        if not part.is_empty:
            box = Box(*part.bounds).scale_by(1 / LATTICE_UM).clip_to(lattice.shape)
            rows, columns = np.ogrid[box.slices]
            inside = shapely.intersects_xy(part, (columns + 0.5) * LATTICE_UM, (rows + 0.5) * LATTICE_UM)
            lattice[box.slices][inside] = value


def _merge_edge_segments(edges: BoolArray, junctions: BoolArray) -> NDArray[np.intp]:
    """Merge consecutive unit edges in each row into segments, which are split at ``junctions``.

    The result has shape (n, 2, 2): segment, end point, and (row, column).
    """
    padded = np.pad(edges, ((0, 0), (1, 1)))
    before, after = padded[:, :-1], padded[:, 1:]
    return np.stack([np.argwhere(after & (~before | junctions)), np.argwhere(before & (~after | junctions))], axis=1)


def trace_labels(labels: UInt8Array) -> dict[int, shapely.MultiPolygon]:
    """Return, for each non-zero label, valid polygons in µm that follow its pixel edges exactly."""
    padded = np.pad(labels, 1)
    horizontal, vertical = padded[:-1, 1:-1] != padded[1:, 1:-1], padded[1:-1, :-1] != padded[1:-1, 1:]
    corners = np.zeros((len(horizontal), vertical.shape[1]), bool)
    corners[:-1] |= vertical
    corners[1:] |= vertical
    corners &= np.pad(horizontal, ((0, 0), (1, 0))) | np.pad(horizontal, ((0, 0), (0, 1)))
    segments = np.concatenate(
        [_merge_edge_segments(horizontal, corners)[..., ::-1], _merge_edge_segments(vertical.T, corners.T)]
    )
    faces = shapely.get_parts(shapely.polygonize(shapely.linestrings(segments * LATTICE_UM)))
    codes = sample_lattice(labels, *shapely.get_coordinates(shapely.point_on_surface(faces)).T)
    return {int(code): shapely.multipolygons(faces[codes == code]) for code in np.unique(codes) if code}
