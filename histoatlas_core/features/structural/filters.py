"""Double-precision filters for the structural axes, tested against SciPy and scikit-image.

Many axes count the pixels on one side of a threshold, so an approximate filter would change their values.
"""

from collections.abc import Iterable, Iterator
from functools import cache
from itertools import pairwise, starmap

import cv2
import numpy as np
from numpy.typing import NDArray
from scipy.fft import dctn, idctn

from histoatlas_core.array_types import BoolArray, Float64Array, UInt8Array
from histoatlas_core.jit import compile_kernel

SECTORS = 72
"""The number of gradient direction sectors. Histograms of 8, 18 and 36 bins are sums of adjacent sectors."""
_TANGENTS = np.tan(np.radians(np.arange(5, 90, 5))).round(15)
_ROUNDING_TOLERANCE = 1e-14
"""Smaller gradients are rounding error, which must not move an axis-aligned gradient into the next sector."""


@cache
def _compute_gaussian_taps(sigma: float) -> Float64Array:
    """Return SciPy's Gaussian kernel from its centre outwards, zero-padded to a radius that is a multiple of 4."""
    radius = int(4 * sigma + 0.5)
    taps = np.exp(-0.5 / sigma**2 * np.arange(-radius, radius + 1) ** 2)
    return np.pad(taps[radius:] / taps.sum(), (0, -radius % 4))


@compile_kernel
def _apply_separable_filter(
    plane: Float64Array,
    taps: Float64Array,
    rows: NDArray[np.intp],
    columns: NDArray[np.intp],
    padded: Float64Array,
    out: Float64Array,
) -> None:
    """Convolve ``plane`` with the symmetric kernel ``taps`` along both axes, into ``out``.

    ``rows`` and ``columns`` map each index of the padded plane to its source index. ``padded`` is a scratch buffer for
    one padded row.
    """
    radius, width = len(taps) - 1, plane.shape[1]
    line = padded[radius:]
    for y in range(len(plane)):
        centre, row, target = y + radius, plane[y], out[y]
        for x in range(width):
            line[x] = row[x] * taps[0]
        for k in range(radius, 0, -4):  # four taps per pass, summed in SciPy's order so that rounding is identical
            s, t, u, v = taps[k], taps[k - 1], taps[k - 2], taps[k - 3]
            top, bottom = centre - k, centre + k
            a, b, c, d = plane[rows[top]], plane[rows[top + 1]], plane[rows[top + 2]], plane[rows[top + 3]]
            e, f, g, h = plane[rows[bottom]], plane[rows[bottom - 1]], plane[rows[bottom - 2]], plane[rows[bottom - 3]]
            for x in range(width):
                line[x] = line[x] + (a[x] + e[x]) * s + (b[x] + f[x]) * t + (c[x] + g[x]) * u + (d[x] + h[x]) * v
        for x in range(radius):
            padded[x], line[width + x] = line[columns[x]], line[columns[radius + width + x]]
        for x in range(width):
            target[x] = line[x] * taps[0]
        for k in range(radius, 0, -4):
            s, t, u, v = taps[k], taps[k - 1], taps[k - 2], taps[k - 3]
            a, e = padded[radius - k :], padded[radius + k - 3 :]
            for x in range(width):
                total = target[x] + (a[x] + e[x + 3]) * s + (a[x + 1] + e[x + 2]) * t
                target[x] = total + (a[x + 2] + e[x + 1]) * u + (a[x + 3] + e[x]) * v


@cache
def _get_mirrored_indices(size: int, radius: int) -> NDArray[np.intp]:
    return np.pad(np.arange(size), radius, "symmetric")


def apply_gaussian_blur(plane: Float64Array, sigma: float) -> Float64Array:
    """Return the equivalent of ``scipy.ndimage.gaussian_filter(plane, sigma)``."""
    taps, out = _compute_gaussian_taps(sigma), np.empty(plane.shape)
    rows, columns = (_get_mirrored_indices(size, len(taps) - 1) for size in plane.shape)
    _apply_separable_filter(plane, taps, rows, columns, np.empty(len(columns)), out)
    return out


@cache
def _compute_transfer_function(size: int, sigma: float) -> Float64Array:
    taps = _compute_gaussian_taps(sigma)
    return np.asarray(2 * np.cos(np.outer(np.arange(size), np.arange(len(taps))) * np.pi / size) @ taps - taps[0])


def iter_dct_blurs(plane: Float64Array, sigmas: Iterable[float], differences: bool = False) -> Iterator[Float64Array]:
    """Yield the Gaussian blur at each sigma or, with ``differences``, the differences of consecutive blurs.

    With mirrored borders, a Gaussian blur is a multiplication in the DCT domain.
    """
    spectrum = dctn(plane)
    gains = (
        np.outer(_compute_transfer_function(plane.shape[0], sigma), _compute_transfer_function(plane.shape[1], sigma))
        for sigma in sigmas
    )
    for gain in starmap(np.subtract, pairwise(gains)) if differences else gains:
        gain *= spectrum
        yield idctn(gain, overwrite_x=True)


@compile_kernel
def _fill_gradient(plane: Float64Array, gradient_x: Float64Array, magnitude: Float64Array, sectors: UInt8Array) -> None:
    height, width = plane.shape
    for y in range(height):
        row, above, below = plane[y], plane[max(y - 1, 0)], plane[min(y + 1, height - 1)]
        step, row_magnitude, inner = 0.5 if 0 < y < height - 1 else 1.0, magnitude[y], gradient_x[1:]
        gradient_x[0], gradient_x[-1] = row[1] - row[0], row[-1] - row[-2]
        for x in range(width - 2):
            inner[x] = (row[x + 2] - row[x]) * 0.5
        for x in range(width):
            row_magnitude[x] = np.sqrt(gradient_x[x] ** 2 + ((below[x] - above[x]) * step) ** 2)
        if not len(sectors):
            continue
        direction = sectors[y]
        for x in range(width):  # rotate into the first quadrant, then count the sector boundaries below the angle
            gx, gy = gradient_x[x], (below[x] - above[x]) * step
            gx, gy = gx * (abs(gx) > _ROUNDING_TOLERANCE), gy * (abs(gy) > _ROUNDING_TOLERANCE)
            in_upper_half = (gy > 0) | ((gy == 0) & (gx > 0))
            in_second_quadrant = (gx == 0) | ((gy != 0) & ((gx < 0) == (gy > 0)))
            run, rise = abs(gy) if in_second_quadrant else abs(gx), abs(gx) if in_second_quadrant else abs(gy)
            sector = 36 * in_upper_half + 18 * in_second_quadrant
            for k in range(17):
                sector += rise >= run * _TANGENTS[k]
            direction[x] = sector


def compute_gradient(plane: Float64Array) -> tuple[Float64Array, UInt8Array]:
    """Return the magnitude of ``numpy.gradient``, and the sector that contains atan2(gy, gx) + π."""
    magnitude, sectors = np.empty(plane.shape), np.empty(plane.shape, np.uint8)
    _fill_gradient(plane, np.empty(plane.shape[1]), magnitude, sectors)
    return magnitude, sectors


def compute_gradient_magnitude(plane: Float64Array) -> Float64Array:
    magnitude = np.empty(plane.shape)
    _fill_gradient(plane, np.empty(plane.shape[1]), magnitude, np.empty((0, 0), np.uint8))
    return magnitude


@compile_kernel
def _apply_non_maximum_suppression(
    gradient_y: Float64Array, gradient_x: Float64Array, magnitude: Float64Array, out: Float64Array
) -> None:
    for y in range(1, len(out) - 1):
        above, row, below, gy, gx, target = (
            magnitude[y - 1],
            magnitude[y],
            magnitude[y + 1],
            gradient_y[y],
            gradient_x[y],
            out[y],
        )
        for x in range(len(row) - 2):
            rise, run, centre = abs(gy[x + 1]), abs(gx[x + 1]), row[x + 1]
            is_steep, same_sign, weight = rise > run, gy[x + 1] * gx[x + 1] >= 0, min(rise, run) / max(rise, run)
            north, east, south, west = above[x + 1], row[x + 2], below[x + 1], row[x]
            north_west, north_east, south_west, south_east = above[x], above[x + 2], below[x], below[x + 2]
            forward = (south if is_steep else east if same_sign else west) * (1 - weight)
            backward = (north if is_steep else west if same_sign else east) * (1 - weight)
            forward += (south_east if same_sign else south_west) * weight
            backward += (north_west if same_sign else north_east) * weight
            target[x + 1] = centre if (forward <= centre) & (backward <= centre) else 0.0


@cache
def _compute_kernel_coverage(shape: tuple[int, int]) -> Float64Array:
    return _apply_zero_padded_blur(np.ones(shape)) + np.finfo(float).eps


def _apply_zero_padded_blur(plane: Float64Array) -> Float64Array:
    # The blur mirrors the border, so two zeros cover the kernel's radius of four.
    return apply_gaussian_blur(np.pad(plane, 2), 1)[2:-2, 2:-2]


def find_ridges(plane: Float64Array) -> Float64Array:
    """Run Canny's first stage at σ = 1: return the Sobel magnitude after non-maximum suppression."""
    smoothed = _apply_zero_padded_blur(plane) / _compute_kernel_coverage(plane.shape)
    slopes = (cv2.Sobel(smoothed, cv2.CV_64F, dx, 1 - dx, borderType=cv2.BORDER_REFLECT) for dx in (0, 1))
    gradient_y, gradient_x = (np.asarray(slope, np.float64) for slope in slopes)
    magnitude = np.asarray(cv2.magnitude(gradient_y, gradient_x), np.float64)
    ridges = np.zeros(plane.shape)
    _apply_non_maximum_suppression(gradient_y, gradient_x, magnitude, ridges)
    return ridges


def apply_hysteresis(peaks: Float64Array, low: float, high: float) -> BoolArray:
    """Run Canny's second stage: keep the components of ``peaks >= low`` that contain a pixel ``>= high``."""
    weak = peaks >= max(low, _ROUNDING_TOLERANCE)
    count, components = cv2.connectedComponents(weak.view(np.uint8), connectivity=8)
    is_strong, labels = np.zeros(count, bool), np.asarray(components, np.int32)
    is_strong[labels[weak & (peaks >= high)]] = True
    return is_strong.take(labels)
