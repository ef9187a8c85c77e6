"""The geometric axes: blobs, the centroid path, voids, contours and radial decay."""

import math

import cv2
import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import gaussian_filter1d
from scipy.optimize import minimize_scalar
from scipy.spatial import cKDTree
from scipy.spatial.distance import jensenshannon

from histoatlas_core.array_types import BoolArray, Float64Array
from histoatlas_core.features.structural.filters import apply_gaussian_blur, apply_hysteresis, iter_dct_blurs
from histoatlas_core.features.structural.planes import compute_centroid, compute_marginals
from histoatlas_core.jit import compile_kernel

_BLOB_SIGMAS = 6 * 1.6 ** np.arange(4)
_NEIGHBOURHOOD = np.mgrid[-1:2, -1:2].reshape(2, 9, 1)
_RING_COUNT = 60


def _compute_turning_angles(path: Float64Array) -> Float64Array:
    steps = np.diff(path, axis=0)
    units = steps / (np.linalg.norm(steps, axis=1, keepdims=True) + 1e-8)
    return np.asarray(np.arccos(np.clip((units[1:] * units[:-1]).sum(axis=1), -1, 1)))


_ANGLES = _compute_turning_angles(np.array([[0, 0], [0, 1], [0, 2], [0.5, 2.5], [1, 3], [1.5, 2.5]]))
"""A contour's turning angles: along an axis, axis to diagonal, along a diagonal, and between diagonals."""


def measure_blobs(haematoxylin: Float64Array) -> dict[str, float]:
    """Return the density and size of the blobs, which are the same as those of scikit-image's ``blob_dog``."""
    scale_space = list(iter_dct_blurs(haematoxylin, _BLOB_SIGMAS, differences=True))
    (height, width), blobs = haematoxylin.shape, []
    for scale, layer in enumerate(scale_space):
        peaks = layer > 0.05 * (1.6 - 1)
        # a cheap prefilter for the comparison with all 26 neighbours
        for flags, values in ((peaks, layer), (peaks.T, layer.T)):
            flags[1:-1] &= (values[1:-1] >= values[:-2]) & (values[1:-1] >= values[2:])
        y, x = np.divmod(np.flatnonzero(peaks), width)
        neighbour_indices = (y + _NEIGHBOURHOOD[0]).clip(0, height - 1) * width + (x + _NEIGHBOURHOOD[1]).clip(
            0, width - 1
        )
        neighbourhood_max = np.max(
            [other.take(neighbour_indices) for other in scale_space[max(scale - 1, 0) : scale + 2]], axis=(0, 1)
        )
        y, x = np.array([y, x])[:, layer[y, x] >= neighbourhood_max]
        blobs.append(np.column_stack([y, x, np.full(len(y), _BLOB_SIGMAS[scale]), -layer[y, x]]))
    rows = np.vstack(blobs)
    if not len(rows):
        return dict.fromkeys(("blob_density", "blob_size_mean", "blob_size_cv"), 0.0)
    rows = rows[np.lexsort(rows.T[[2, 1, 0, 3]])]  # sort by decreasing response
    radii = _remove_overlapping_blobs(rows[:, :2], rows[:, 2] * math.sqrt(2))
    density = len(radii) / haematoxylin.size * 10_000
    return {"blob_density": density, "blob_size_mean": radii.mean(), "blob_size_cv": radii.std() / radii.mean()}


def _remove_overlapping_blobs(centres: Float64Array, radii: Float64Array) -> Float64Array:
    """Return the radii that remain after dropping each disc that is over half covered by one at least as large.

    Pairs are processed in scikit-image's order.
    """
    pairs = np.array(list(cKDTree(centres).query_pairs(2 * radii.max())), int).reshape(-1, 2)
    (a, b), distances = radii[pairs.T], np.linalg.norm(centres[pairs[:, 0]] - centres[pairs[:, 1]], axis=1)
    angles = [
        2 * np.arccos(np.clip((distances**2 + r**2 - s**2) / (2 * distances * r), -1, 1)) for r, s in ((a, b), (b, a))
    ]
    overlap_areas = sum(r**2 * (angle - np.sin(angle)) / 2 for r, angle in zip((a, b), angles, strict=True))
    is_kept = np.ones(len(radii), bool)
    for first, second in pairs[overlap_areas > np.pi * np.minimum(a, b) ** 2 / 2]:
        if is_kept[first] and is_kept[second]:
            is_kept[second if radii[first] > radii[second] else first] = False
    return radii[is_kept]


def measure_centroid_path(lightness: Float64Array) -> dict[str, float]:
    """Measure the path of the centre of lightness under increasing blur.

    The marginals of a blurred plane equal its blurred marginals, so only one-dimensional blurs are needed.
    """
    marginals = compute_marginals(lightness)
    path = np.array(
        [
            compute_centroid(tuple(gaussian_filter1d(marginal, sigma) for marginal in marginals))
            for sigma in (2, 4, 8, 16, 32)
        ]
    )
    path /= lightness.shape
    return {
        "g1_len": np.linalg.norm(np.diff(path, axis=0), axis=1).sum(),
        "g1_curv": _compute_turning_angles(path).mean(),
    }


def measure_voids(lightness: Float64Array) -> dict[str, float]:
    smoothed, block = apply_gaussian_blur(lightness, 3), max(31, min(lightness.shape) // 10 | 1)
    threshold = apply_gaussian_blur(smoothed, (block - 1) / 6)
    threshold += 0.02
    mask: np.ndarray = (smoothed <= threshold).view(np.uint8)
    for operation, radius in ((cv2.MORPH_OPEN, 2), (cv2.MORPH_CLOSE, 3)):
        disc = np.hypot(*np.ogrid[-radius : radius + 1, -radius : radius + 1]) <= radius
        mask = cv2.morphologyEx(mask, operation, disc.view(np.uint8))
    _, labels, boxes, _ = cv2.connectedComponentsWithStats(mask, connectivity=4)
    for label in (np.flatnonzero(boxes[1:, cv2.CC_STAT_AREA] < max(64, mask.size // 500)) + 1).tolist():
        left, top, width, height, _ = boxes[label]
        window = slice(top, top + height), slice(left, left + width)
        mask[window][labels[window] == label] = 0
    _, labels, boxes, _ = cv2.connectedComponentsWithStats(mask, labels, connectivity=8)
    areas, ratios = boxes[1:, cv2.CC_STAT_AREA], []
    for label, (left, top, width, height, _) in enumerate(boxes[1:], start=1):
        moments = cv2.moments((labels[top : top + height, left : left + width] == label).view(np.uint8))
        trace = moments["mu20"] + moments["mu02"]
        eigenvalue_gap = math.hypot(moments["mu20"] - moments["mu02"], 2 * moments["mu11"])
        if trace > eigenvalue_gap:
            ratios.append(math.sqrt((trace + eigenvalue_gap) / (trace - eigenvalue_gap)))
    return {
        "g2_V": float(areas.sum() / mask.size),
        "g2_n": len(areas),
        "g2_AR": float(np.mean(ratios or 1)),
        "g2_cut": float(areas.max(initial=0) / mask.size),
    }


@compile_kernel
def _trace_contours(edges: BoolArray, width: int, visited: BoolArray, angles: Float64Array) -> tuple[int, float, float]:
    """Return the contour count, and the sums over contours of the turning-angle variance and mean-crossing rate.

    ``edges`` is a flattened mask with an empty border. A contour runs clockwise around 4-connected pixels, through the
    midpoints of their exposed sides. Marching squares closes a contour in its last cell in raster order and does not
    count the turn there, so each traversal starts from that cell.
    """
    side_offsets, contours, variances, crossing_rates = (1, width, -1, -width), 0, 0.0, 0.0
    for cell in range(len(edges) - width - 2, -1, -1):
        inside = edges[cell]
        if (edges[cell + 1] == inside) | (edges[cell + width] == inside) | (not (inside | edges[cell + width + 1])):
            continue
        pixel, side = (cell, 1) if inside else (cell + 1, 2)
        steps, previous_turn, total = 0, 0, 0.0
        while not visited[pixel, side]:
            visited[pixel, side] = True
            next_pixel = pixel + side_offsets[(side + 1) & 3]
            turn = 1 if not edges[next_pixel] else -1 if edges[next_pixel + side_offsets[side]] else 0
            pixel = pixel if turn == 1 else next_pixel + side_offsets[side] if turn else next_pixel
            side = (side + turn) & 3
            angles[steps] = _ANGLES[abs(turn) + abs(previous_turn) + (turn * previous_turn == 1)]
            total += angles[steps] if steps else 0.0
            steps, previous_turn = steps + 1, turn
        if steps:
            mean, squares, crossings = total / (steps - 1), 0.0, 0
            for step in range(1, steps):
                squares += (angles[step] - mean) ** 2
                crossings += step > 1 and (angles[step] > mean) != (angles[step - 1] > mean)
            contours += 1
            variances += squares / (steps - 1)
            crossing_rates += crossings / (steps + 1)
    return contours, variances, crossing_rates


def measure_contours(lightness: Float64Array, peaks: Float64Array) -> dict[str, float]:
    """Measure the curvature of strong edge contours. ``peaks`` is ``find_ridges(lightness)``."""
    levels = (255 * lightness).astype(np.uint8)
    counts = cv2.calcHist([levels], [0], None, [256], [0, 256]).astype(int).cumsum()
    ranks = np.array([0.85, 0.97]) * (levels.size - 1)
    below, above = (counts.searchsorted(round_rank(ranks), "right") for round_rank in (np.floor, np.ceil))
    edges = apply_hysteresis(peaks, *(below + (above - below) * (ranks % 1)) / 255).ravel()
    angle_buffer = np.empty(4 * np.count_nonzero(edges))
    count, variances, crossing_rates = _trace_contours(
        edges, lightness.shape[1], np.zeros((len(edges), 4), bool), angle_buffer
    )
    return {"g3_kvar": variances / max(count, 1), "g3_infl": crossing_rates / max(count, 1)}


@compile_kernel
def _add_rings(plane: Float64Array, y: float, x: float, ring: NDArray[np.uint32], rings: Float64Array) -> None:
    height, width = plane.shape
    farthest = math.sqrt(max(y, height - 1 - y) ** 2 + max(x, width - 1 - x) ** 2)
    for row in range(height):
        for column in range(width):
            ring[column] = min(math.sqrt((row - y) ** 2 + (column - x) ** 2) / farthest * _RING_COUNT, _RING_COUNT - 1)
        for column in range(width):
            rings[column & 3, ring[column]] += plane[row, column]  # four accumulators avoid a serial dependency


def fit_radial_decay(plane: Float64Array, centre: Float64Array) -> float:
    """Return how closely the mass in rings around a (y, x) centre follows an exponential decay, up to 1."""
    # The published values use a single-precision centre, which determines the ring of a pixel on a ring boundary.
    y, x = centre.astype(np.float32).tolist()
    sums = np.zeros((4, _RING_COUNT))
    _add_rings(plane, y, x, np.empty(plane.shape[1], np.uint32), sums)
    rings, radii = sums.sum(axis=0) / sums.sum(), np.linspace(0, 1, _RING_COUNT)

    def compute_decay(rate: float) -> Float64Array:
        curve = np.exp(-rate * radii)
        return np.asarray(curve / curve.sum())

    rate = minimize_scalar(
        lambda rate: ((compute_decay(rate) - rings) ** 2).sum(), bounds=(0.1, 200), method="bounded"
    ).x
    return float(1 - jensenshannon(rings, compute_decay(rate)))
