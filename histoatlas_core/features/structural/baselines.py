"""Baseline features of the raw image (colour, texture and edges), against which the structural axes are compared."""

import math

import cv2
import numpy as np
from numpy.typing import NDArray
from scipy.special import entr

from histoatlas_core.array_types import UInt8Array
from histoatlas_core.features.structural.definitions import BASELINES, GLCM_DISTANCES_PX, LBP_RADII_PX
from histoatlas_core.imaging.stains.deconvolution import compute_optical_density

GREY_LEVELS = 32
_NEIGHBOUR_OFFSETS = ((0, 1), (1, 1), (1, 0), (1, -1), (0, -1), (-1, -1), (-1, 0), (-1, 1))
_BITS = np.arange(256)[:, None] >> np.arange(8) & 1
_UNIFORM_PATTERNS = np.where((np.roll(_BITS, 1, axis=1) != _BITS).sum(axis=1) <= 2, _BITS.sum(axis=1), 9)
"""The uniform LBP label of each 8-bit code: its number of ones if they are contiguous, else 9 (Ojala et al. 2002)."""
_CANNY_THRESHOLDS = 40, 100


def measure_baselines(rgb: UInt8Array) -> dict[str, float]:
    grey = np.asarray(cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY), np.uint8)
    values = {
        "colour": _measure_colour(rgb),
        "texture": _measure_cooccurrence(grey) + _measure_binary_patterns(grey),
        "edges": _measure_edges(grey),
    }
    return {name: float(value) for block in values for name, value in zip(BASELINES[block], values[block], strict=True)}


def _compute_histogram(*planes: np.ndarray, levels: int) -> NDArray[np.float64]:
    histogram = cv2.calcHist(list(planes), range(len(planes)), None, [levels] * len(planes), [0, levels] * len(planes))
    return histogram.astype(float).squeeze()


def _summarize_histogram(values: NDArray[np.floating], counts: NDArray[np.float64]) -> list[float]:
    """Return the mean, the SD and the 10th, 50th and 90th percentiles of a histogram."""
    order = values.argsort()
    values, probabilities = values[order], counts[order] / counts.sum()
    mean, cumulative = probabilities @ values, counts[order].cumsum() / counts.sum()
    return [
        float(mean),
        math.sqrt(probabilities @ (values - mean) ** 2),
        *values[cumulative.searchsorted([0.1, 0.5, 0.9])],
    ]


def _measure_colour(rgb: UInt8Array) -> list[float]:
    channels, levels = cv2.split(rgb), np.arange(256, dtype=np.uint8)
    counts = [_compute_histogram(channel, levels=256) for channel in channels]
    # Level 0 takes the optical density of level 1; otherwise one black pixel would dominate the standard deviation.
    scales = levels / 255, compute_optical_density(np.maximum(levels, 1)).ravel()
    values = [value for scale in scales for histogram in counts for value in _summarize_histogram(scale, histogram)]
    total = np.maximum(channels[0].astype(np.float32) + channels[1] + channels[2], 1)
    for channel in channels[::2]:
        chromaticity = (channel * np.float32(4095) / total + 0.5).astype(np.uint16)
        values += _summarize_histogram(np.arange(4096) / 4095, _compute_histogram(chromaticity, levels=4096))
    return values


def _shift_plane(plane: UInt8Array, dy: int, dx: int, margins: tuple[int, int, int, int]) -> UInt8Array:
    top, bottom, left, right = margins
    return plane[top + dy : plane.shape[0] - bottom + dy, left + dx : plane.shape[1] - right + dx]


def _measure_cooccurrence(grey: UInt8Array) -> list[float]:
    """Return Haralick's measures of the symmetric co-occurrence matrix, averaged over four directions."""
    levels, values = grey // np.uint8(256 // GREY_LEVELS), []
    i, j = np.indices((GREY_LEVELS, GREY_LEVELS))
    for distance in GLCM_DISTANCES_PX:
        diagonal, directions = round(distance / math.sqrt(2)), []
        for dy, dx in ((0, distance), (diagonal, diagonal), (distance, 0), (diagonal, -diagonal)):
            margins = 0, dy, max(-dx, 0), max(dx, 0)
            pairs = _compute_histogram(
                _shift_plane(levels, 0, 0, margins), _shift_plane(levels, dy, dx, margins), levels=GREY_LEVELS
            )
            p = (pairs + pairs.T) / (2 * pairs.sum())
            contrast, variance = (p * (i - j) ** 2).sum(), (p * (i - (p * i).sum()) ** 2).sum()
            homogeneity, correlation = (p / (1 + (i - j) ** 2)).sum(), 1 - contrast / (2 * variance or 1)
            directions.append([contrast, homogeneity, math.sqrt((p**2).sum()), correlation, entr(p).sum()])
        values += np.mean(directions, axis=0).tolist()
    return values


def _measure_binary_patterns(grey: UInt8Array) -> list[float]:
    values = []
    for radius in LBP_RADII_PX:
        margins = radius, radius, radius, radius
        centre = _shift_plane(grey, 0, 0, margins)
        codes = np.zeros(centre.shape, np.uint8)
        for bit, (dy, dx) in enumerate(_NEIGHBOUR_OFFSETS):
            codes += (_shift_plane(grey, dy * radius, dx * radius, margins) >= centre) * np.uint8(1 << bit)
        values += (np.bincount(_UNIFORM_PATTERNS, _compute_histogram(codes, levels=256)) / codes.size).tolist()
    return values


def _measure_edges(grey: UInt8Array) -> list[float]:
    edges = cv2.Canny(cv2.GaussianBlur(grey, (0, 0), 1), *_CANNY_THRESHOLDS, L2gradient=True) // 255
    total = cv2.countNonZero(edges)
    if not total:
        return [0, 0, *[math.nan] * 6]
    is_edge = edges.astype(bool)
    sizes = np.bincount(cv2.connectedComponents(edges, connectivity=8)[1][is_edge])[1:]
    neighbours = cv2.boxFilter(edges, -1, (3, 3), normalize=False, borderType=cv2.BORDER_CONSTANT)[is_edge] - 1
    adjacency_counts = np.array(
        [
            np.count_nonzero(is_edge[1:-1, 1:-1] & _shift_plane(is_edge, *step, (1, 1, 1, 1)))
            for step in _NEIGHBOUR_OFFSETS[:4]
        ]
    )
    block_densities = cv2.resize(edges.astype(np.float32), (4, 4), interpolation=cv2.INTER_AREA)
    return [
        total / edges.size,
        len(sizes) / edges.size * 10_000,
        sizes.mean(),
        sizes.max() / total,
        (neighbours <= 1).mean(),
        (neighbours >= 3).mean(),
        entr(adjacency_counts / max(adjacency_counts.sum(), 1)).sum() / math.log(4),
        float(block_densities.std() / block_densities.mean()),
    ]
