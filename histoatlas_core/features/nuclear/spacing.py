"""Measure the distances from each nucleus to its neighbours in the Delaunay triangulation.

A triangle whose circumcircle is wider than ``max_gap_um`` spans a lumen, a tear or glass, and is discarded. All other
triangles depend only on nearby nuclei, so triangulating overlapping blocks gives the same result as the whole slide.
"""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import polars as pl
from numpy.typing import NDArray

from histoatlas_core.array_types import Float64Array

BLOCK_NUCLEI = 100_000


def measure_spacing(
    points_um: Float64Array, max_gap_um: float, threads: int = 1, block_nuclei: int = BLOCK_NUCLEI
) -> pl.DataFrame:
    """Return ``distMean``, ``distMax`` and ``distMin`` for (n, 2) points; null for a point without neighbours."""
    distances = np.full((len(points_um), 3), np.nan, np.float32)

    def measure_block(block: tuple[NDArray[np.intp], int]) -> None:
        indices, interior_count = block
        distances[indices[:interior_count]] = _compute_neighbour_distances(points_um[indices], max_gap_um)[
            :interior_count
        ]

    point_count = len(points_um)
    blocks = _split_into_blocks(points_um, np.arange(point_count), point_count, max_gap_um, block_nuclei)
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(measure_block, blocks))
    return pl.DataFrame(distances, ["distMean", "distMax", "distMin"], orient="row").fill_nan(None)


def _split_into_blocks(
    points: Float64Array, indices: NDArray[np.intp], interior_count: int, halo: float, max_points: int
) -> list[tuple[NDArray[np.intp], int]]:
    """Bisect recursively until each block has at most ``max_points`` interior points.

    A block is (indices, interior_count): its interior points come first in ``indices``, followed by its halo.
    """
    if interior_count <= max_points:
        return [(indices, interior_count)]
    coordinates = points[indices, np.ptp(points[indices[:interior_count]], axis=0).argmax()]
    blocks = []
    for half in np.array_split(coordinates[:interior_count].argpartition(interior_count // 2), [interior_count // 2]):
        in_halo = (coordinates >= coordinates[half].min() - halo) & (coordinates <= coordinates[half].max() + halo)
        in_halo[half] = False
        blocks += _split_into_blocks(
            points, np.append(indices[np.sort(half)], indices[in_halo]), len(half), halo, max_points
        )
    return blocks


def _compute_neighbour_distances(points: Float64Array, max_gap: float) -> Float64Array:
    from scipy.spatial import Delaunay, QhullError

    distances = np.full((len(points), 3), np.nan)
    if len(points) < 3:
        return distances
    try:
        triangulation = Delaunay(points - points.mean(axis=0))
    except QhullError:  # the points are collinear
        return distances
    # The edge opposite each vertex, in the order of `triangulation.neighbors`.
    start, end = triangulation.simplices[:, [1, 2, 0]], triangulation.simplices[:, [2, 0, 1]]
    dx, dy = (axis[end] - axis[start] for axis in points.T)
    lengths = np.sqrt(dx * dx + dy * dy)
    is_kept = lengths.prod(axis=1) <= max_gap * np.abs(dx[:, 0] * dy[:, 1] - dx[:, 1] * dy[:, 0])
    is_unique_edge = is_kept[:, None] & (
        (triangulation.neighbors < np.arange(len(is_kept))[:, None]) | ~is_kept[triangulation.neighbors]
    )
    endpoints, lengths = np.append(start[is_unique_edge], end[is_unique_edge]), np.tile(lengths[is_unique_edge], 2)
    degree = np.bincount(endpoints, minlength=len(points))
    longest, shortest = np.zeros(len(points)), np.full(len(points), np.inf)
    np.maximum.at(longest, endpoints, lengths)
    np.minimum.at(shortest, endpoints, lengths)
    mean = np.bincount(endpoints, lengths, len(points)) / np.maximum(degree, 1)
    distances[degree > 0] = np.column_stack([mean, longest, shortest])[degree > 0]
    # Qhull omits duplicate points, so each takes the distances of the vertex that it duplicates.
    distances[triangulation.coplanar[:, 0]] = distances[triangulation.coplanar[:, 2]]
    return distances
