"""The image planes from which the structural axes are computed, and the statistics of a single plane."""

import math
from itertools import combinations
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray
from scipy.special import entr

from histoatlas_core.array_types import BoolArray, Float64Array, UInt8Array
from histoatlas_core.features.structural.filters import SECTORS, apply_gaussian_blur, compute_gradient
from histoatlas_core.jit import compile_kernel

ACTIVE_THRESHOLD = 0.18
"""The value from which a pixel is active, in a plane scaled to [0, 1]."""

_SRGB = np.arange(256) / 255
_LINEAR = np.where(_SRGB <= 0.04045, _SRGB / 12.92, ((_SRGB + 0.055) / 1.055) ** 2.4)
_DENSITY = -np.log10(np.maximum(_SRGB, 1e-6))
# The stain matrix has stains as rows but is applied as if they were columns, as in the published definition.
_UNMIX = np.linalg.inv([[0.644211, 0.716556, 0.266844], [0.092789, 0.954111, 0.283111], [0.0, 0.0, 1.0]])
_HULL_POINTS = 1500


@compile_kernel
def _fill_colour_planes(rgb: UInt8Array, luminance: Float64Array, out: Float64Array) -> None:
    """Fill ``luminance``, and ``out`` with the three cone responses, two opponent signals, haematoxylin and eosin."""
    for y in range(rgb.shape[0]):
        for x in range(rgb.shape[1]):
            red, green, blue = _LINEAR[rgb[y, x, 0]], _LINEAR[rgb[y, x, 1]], _LINEAR[rgb[y, x, 2]]
            luminance[y, x] = 0.2126729 * red + 0.7151522 * green + 0.0721750 * blue
            long = max(0.38971 * red + 0.68898 * green - 0.07868 * blue, 0.0)
            medium = max(-0.22981 * red + 1.18340 * green + 0.04641 * blue, 0.0)
            out[0, y, x], out[1, y, x], out[2, y, x] = long, medium, blue
            out[3, y, x], out[4, y, x] = max(long - medium, 0.0), max(long + medium - 2 * blue, 0.0)
            red, green, blue = _DENSITY[rgb[y, x, 0]], _DENSITY[rgb[y, x, 1]], _DENSITY[rgb[y, x, 2]]
            for stain in range(2):
                concentration = _UNMIX[stain, 0] * red + _UNMIX[stain, 1] * green + _UNMIX[stain, 2] * blue
                out[5 + stain, y, x] = max(concentration, 0.0)


def scale_to_unit_range(plane: Float64Array) -> Float64Array:
    """Rescale the plane to [0, 1] in place, and return it."""
    low, high = plane.min(), plane.max()
    if low:
        plane -= low
    plane *= 1 / (high - low + 1e-8)
    return plane


def _compute_centre_surround(plane: Float64Array) -> Float64Array:
    """Return centre minus surround, unclipped. The filter is linear, so it commutes with averaging planes."""
    surround = apply_gaussian_blur(plane, 3)
    return np.asarray(cv2.scaleAdd(surround, -0.65, apply_gaussian_blur(plane, 1), surround))


def _compute_response(contrast: Float64Array) -> Float64Array:
    return scale_to_unit_range(np.maximum(contrast, 0, out=contrast))


def compute_inactive_fraction(plane: Float64Array) -> float:
    """Return the fraction of inactive pixels in a plane scaled to [0, 1]."""
    return np.count_nonzero(plane < ACTIVE_THRESHOLD) / plane.size


def compute_marginals(plane: Float64Array) -> tuple[Float64Array, Float64Array]:
    """Return the row sums and the column sums."""
    return plane @ np.ones(plane.shape[1]), np.ones(plane.shape[0]) @ plane


def compute_centroid(marginals: tuple[Float64Array, ...]) -> Float64Array:
    """Return the (y, x) centre of mass from the output of ``compute_marginals``."""
    return np.array([mass @ np.arange(len(mass)) / mass.sum() for mass in marginals])


class Planes(NamedTuple):
    lightness: Float64Array
    magnitude: Float64Array
    sectors: UInt8Array
    """``magnitude`` and ``sectors`` describe the gradient of lightness."""
    haematoxylin: Float64Array
    edges: Float64Array
    """The B plane: ``magnitude`` scaled to [0, 1]."""
    red_green: Float64Array
    confirmed: Float64Array
    """The K plane: ``edges`` weighted by the red-green response."""
    strongest_cone: Float64Array
    centroids: list[Float64Array]
    """The centroids of those of the eleven responses that are over 3% active, as fractions of the height and width."""


def compute_planes(rgb: UInt8Array) -> Planes:
    luminance, colours = np.empty(rgb.shape[:2]), np.empty((7, *rgb.shape[:2]))
    _fill_colour_planes(rgb, luminance, colours)
    lightness, dark = np.cbrt(luminance), luminance <= (6 / 29) ** 3
    lightness[dark] = luminance[dark] / (3 * (6 / 29) ** 2) + 4 / 29
    lightness *= 116
    lightness -= 16
    lightness /= 100
    magnitude, sectors = compute_gradient(lightness)
    edges, centroids = scale_to_unit_range(magnitude.copy()), []

    def record_centroid(response: Float64Array) -> Float64Array:
        if compute_inactive_fraction(response) < 0.97:
            centroids.append(compute_centroid(compute_marginals(response)) / response.shape)
        return response

    record_centroid(edges)
    cones = [_compute_centre_surround(scale_to_unit_range(cone)) for cone in colours[:3]]
    for first, second in combinations(cones, 2):
        record_centroid(_compute_response(np.asarray(cv2.addWeighted(first, 0.5, second, 0.5, 0, luminance))))
    strongest = _compute_response(np.maximum(np.maximum(cones[0], cones[1], out=luminance), cones[2], out=luminance))
    for cone in cones:
        record_centroid(_compute_response(cone))
    red_green = record_centroid(_compute_response(_compute_centre_surround(scale_to_unit_range(colours[3]))))
    for other in colours[4:]:
        record_centroid(_compute_response(_compute_centre_surround(scale_to_unit_range(other))))
    confirmed = scale_to_unit_range(edges * red_green)
    return Planes(lightness, magnitude, sectors, colours[5], edges, red_green, confirmed, strongest, centroids)


def compute_sector_weights(magnitude: Float64Array, sectors: UInt8Array) -> Float64Array:
    return np.asarray(np.bincount(sectors.ravel(), magnitude.ravel(), SECTORS), np.float64)


def compute_orientation_entropy(weights: Float64Array, bins: int) -> float:
    """Return the normalised entropy of gradient direction, from 0 (one direction) to 1 (uniform)."""
    return float(entr(weights.reshape(bins, -1).sum(axis=1) / weights.sum()).sum() / math.log(bins))


@compile_kernel
def _sum_distance_transform(active: BoolArray, indices: NDArray[np.intp], column_distances: NDArray[np.int32]) -> float:
    """Return the sum of the Euclidean distance transform over the flat ``indices`` of the active pixels.

    Active pixels form thin lines, so the outward search is short. ``column_distances`` is a scratch buffer for each
    pixel's vertical distance to the nearest inactive pixel.
    """
    height, width = active.shape
    for x in range(width):
        column_distances[0, x] = active[0, x] * (height + width)
    for y in range(1, height):
        for x in range(width):
            column_distances[y, x] = (column_distances[y - 1, x] + 1) * active[y, x]
    for y in range(height - 2, -1, -1):
        for x in range(width):
            column_distances[y, x] = min(column_distances[y, x], column_distances[y + 1, x] + 1)
    total = 0.0
    for index in indices:
        y, x = divmod(index, width)
        nearest, step = column_distances[y, x] ** 2, 1
        while step * step < nearest:
            neighbour_distance = min(
                column_distances[y, max(x - step, 0)], column_distances[y, min(x + step, width - 1)]
            )
            nearest, step = min(nearest, step * step + neighbour_distance**2), step + 1
        total += math.sqrt(nearest)
    return total


def compute_mask_statistics(active: BoolArray, planes: Planes) -> dict[str, float]:
    """Return ``rv``, ``sdi``, ``rho``, ``theta`` and ``ds``, the statistics of the mask of active pixels."""
    indices = np.flatnonzero(active)
    if not len(indices):
        return {"rv": 1.0} | dict.fromkeys(("sdi", "rho", "theta", "ds"), math.nan)
    y = indices // active.shape[1]
    x = indices - y * active.shape[1]
    hull_sample = np.linspace(0, len(indices) - 1, min(len(indices), _HULL_POINTS)).astype(int)
    hull = cv2.contourArea(cv2.convexHull(np.column_stack([x[hull_sample], y[hull_sample]]).astype(np.int32)))
    weights = compute_sector_weights(planes.magnitude.take(indices), planes.sectors.take(indices))
    distance_sum = _sum_distance_transform(active, indices, np.empty(active.shape, np.int32))
    return {
        "rv": 1 - len(indices) / active.size,
        "sdi": np.sqrt((x - x.mean()) ** 2 + (y - y.mean()) ** 2).mean() / math.hypot(*active.shape),
        "rho": min(150, 100 * len(indices) / hull) if hull else math.nan,
        "theta": 1 - compute_orientation_entropy(weights, 8),
        "ds": 2 * distance_sum / len(indices) / min(active.shape),
    }


def compute_mass_statistics(plane: Float64Array) -> dict[str, float]:
    """Return ``mu``, the fraction of mass in the top quartile, and ``xp``, the fraction in the outer 15%."""
    (height, width), total = plane.shape, plane.sum()
    top, left, rank = int(0.15 * height), int(0.15 * width), math.ceil(0.75 * (plane.size - 1))
    ranked = np.sort(plane, axis=None)  # faster than np.partition, which is slow with many zeros
    return {
        "mu": ranked[ranked.searchsorted(ranked[rank]) :].sum() / total,
        "xp": 1 - plane[top : height - top, left : width - left].sum() / total,
    }
