"""Represent nuclei as polygons, and measure their shape.

The networks predict star-convex polygons: a point, and its distance to the outline along ``RAYS`` fixed directions
(Schmidt et al., MICCAI 2018).
"""

from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from histoatlas_core.array_types import FloatArray

RAYS, TRACED_VERTICES = 24, 32
_ANGLES = np.arange(RAYS) * (2 * np.pi / RAYS)
DIRECTIONS = np.stack([np.cos(_ANGLES), np.sin(_ANGLES)], axis=1).astype(np.float32)


class ShapeMeasures(NamedTuple):
    centroid: FloatArray
    area: FloatArray
    eccentricity: FloatArray
    irregularity: FloatArray


def measure_polygons(polygons: FloatArray) -> ShapeMeasures:
    """Measure polygons exactly, by Green's theorem.

    The best-fit ellipse has the polygon's area and the axis ratio of its second moments. Irregularity is the
    polygon's perimeter divided by that ellipse's, which is approximated by Ramanujan's formula.

    Parameters
    ----------
    polygons
        (n, vertices, 2) coordinates, x then y, in any unit and either winding order.

    Returns
    -------
    ShapeMeasures
        (n, 2) centroids and (n,) areas in the unit of ``polygons``, and (n,) eccentricities and irregularities.
    """
    x, y = polygons[..., 0].astype(np.float64), polygons[..., 1].astype(np.float64)
    next_x, next_y = np.roll(x, -1, axis=1), np.roll(y, -1, axis=1)
    cross = x * next_y - next_x * y
    twice_area = cross.sum(axis=1)

    def integrate_edges(values: FloatArray, divisor: int) -> FloatArray:
        return np.asarray(np.einsum("nv,nv->n", values, cross) / (divisor * twice_area))

    sum_x, sum_y = x + next_x, y + next_y
    centroid_x, centroid_y = integrate_edges(sum_x, 3), integrate_edges(sum_y, 3)
    xx = integrate_edges(sum_x * sum_x - x * next_x, 6) - centroid_x * centroid_x
    yy = integrate_edges(sum_y * sum_y - y * next_y, 6) - centroid_y * centroid_y
    xy = integrate_edges(sum_x * sum_y + x * y + next_x * next_y, 12) - centroid_x * centroid_y
    eigenvalue_gap = np.hypot(xx - yy, 2 * xy)
    squared_ratio = np.clip((xx + yy - eigenvalue_gap) / (xx + yy + eigenvalue_gap), 1e-12, 1)
    area, ratio = np.abs(twice_area) / 2, np.sqrt(squared_ratio)
    semi_major = np.sqrt(area / (np.pi * ratio))
    ellipse_perimeter = np.pi * semi_major * (3 * (1 + ratio) - np.sqrt((3 + ratio) * (1 + 3 * ratio)))
    perimeter = np.sqrt((next_x - x) ** 2 + (next_y - y) ** 2).sum(axis=1)
    irregularity = perimeter / ellipse_perimeter
    return ShapeMeasures(np.stack([centroid_x, centroid_y], axis=1), area, np.sqrt(1 - squared_ratio), irregularity)


def trace_instances(instances: NDArray[np.integer], ids: NDArray[np.integer]) -> FloatArray:
    """Trace the outlines of instances in a label image.

    Parameters
    ----------
    instances
        (height, width) instance ids, with 0 for background.
    ids
        (n,) ids to trace.

    Returns
    -------
    FloatArray
        (n, ``TRACED_VERTICES``, 2) polygons, in pixels from the image's top left corner. An absent id has NaN.
    """
    from scipy.ndimage import find_objects  # slow to import, and every command imports this module

    boxes = find_objects(instances, max_label=int(ids.max(initial=0)))
    polygons = np.full((len(ids), TRACED_VERTICES, 2), np.nan, np.float32)
    vertex_indices = np.arange(TRACED_VERTICES)
    for row, label in enumerate(ids.tolist()):
        if (box := boxes[label - 1]) is None:
            continue
        # Contours run through pixel centres, so upsample 4x to trace within an eighth of a pixel of the edge.
        mask = (instances[box] == label).view(np.uint8).repeat(4, axis=1).repeat(4, axis=0)
        corner = 4 * box[1].start, 4 * box[0].start
        contour = max(cv2.findContours(mask, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_NONE, offset=corner)[0], key=len)
        polygons[row] = contour[vertex_indices * len(contour) // TRACED_VERTICES, 0]
    return (polygons + 0.5) / 4
