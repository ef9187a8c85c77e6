"""Estimate the length scale of a Gaussian process with a constant mean, an RBF kernel and white noise.

A small map uses the exact marginal likelihood. A large map uses a composite likelihood over a bounded number of blocks
of bounded size, so the cost does not grow with the slide.
"""

import numpy as np
from numpy.typing import NDArray
from scipy.interpolate import CubicSpline
from scipy.spatial.distance import cdist
from threadpoolctl import threadpool_limits

from histoatlas_core.array_types import Float64Array

MAX_EXACT_PATCHES, BLOCK_PATCHES, MAX_BLOCKS = 256, 128, 8
MIN_LENGTH_SCALE = 0.25
"""In patches. At this scale, neighbouring patches are effectively independent."""

_STEPS_PER_OCTAVE = 3
_NOISE_RATIOS = np.geomspace(1e-4, 1e3, 96)
_MIN_LOG_LIKELIHOOD_GAIN = 2.0
"""The required gain over a noise-only model: the AIC penalty for two parameters, scale and signal variance."""


def partition_points(points: Float64Array) -> list[NDArray[np.intp]]:
    """Return compact blocks of point indices from across the map, and one scattered block for long distances."""
    if len(points) <= MAX_EXACT_PATCHES:
        return [np.arange(len(points))]
    groups = [np.arange(len(points))]
    while len(groups[0]) > BLOCK_PATCHES:
        sorted_groups = [
            group[points[group, np.ptp(points[group], axis=0).argmax()].argsort(kind="stable")] for group in groups
        ]
        groups = [half for group in sorted_groups for half in np.array_split(group, 2)]
    scattered = np.concatenate(groups)[np.linspace(0, len(points) - 1, BLOCK_PATCHES).astype(int)]
    return [*groups[:: max(len(groups) // MAX_BLOCKS, 1)], scattered]


def fit_length_scales(points: Float64Array, maps: Float64Array) -> Float64Array:
    """Fit a length scale to each non-constant row of ``maps`` (maps, patches), in the units of ``points`` (patches, 2).

    Each scale is between ``MIN_LENGTH_SCALE`` and the map's diagonal. A map without spatial structure gets the minimum.
    """
    groups, diagonal = partition_points(points), max(float(np.hypot(*np.ptp(points, axis=0))), 1)
    squared_distances = [cdist(points[group], points[group], "sqeuclidean") for group in groups]
    values = [np.vstack([np.ones(len(group)), maps[:, group] - maps.mean(axis=1)[:, None]]) for group in groups]
    log_scales = np.linspace(
        np.log(MIN_LENGTH_SCALE), np.log(diagonal), int(_STEPS_PER_OCTAVE * np.log2(diagonal / MIN_LENGTH_SCALE)) + 1
    )
    with threadpool_limits(1, "blas"):  # threading only adds overhead for matrices this small
        profile = np.array(
            [_compute_profile_likelihood(squared_distances, values, scale) for scale in np.exp(log_scales)]
        )
    fine_log_scales = np.linspace(log_scales[0], log_scales[-1], 2000)
    best_scales = np.exp(fine_log_scales[CubicSpline(log_scales, profile)(fine_log_scales).argmax(axis=0)])
    return np.where(profile.max(axis=0) - profile[0] > _MIN_LOG_LIKELIHOOD_GAIN, best_scales, MIN_LENGTH_SCALE)


def _compute_profile_likelihood(
    squared_distances: list[Float64Array], values: list[Float64Array], scale: float
) -> Float64Array:
    """Return each map's log-likelihood at ``scale``, maximised over mean, variance and noise.

    One eigendecomposition per block is shared by all maps and noise ratios.
    """
    spectra = [
        np.linalg.eigh(np.exp(np.maximum(-0.5 * block_distances / scale**2, -40)))
        for block_distances in squared_distances
    ]
    ones, *rotated = np.hstack([block @ spectrum.eigenvectors for block, spectrum in zip(values, spectra, strict=True)])
    variances = np.concatenate([spectrum.eigenvalues for spectrum in spectra])[:, None] + _NOISE_RATIOS
    maps, precisions = np.array(rotated), 1 / variances
    residual = maps**2 @ precisions - ((maps * ones) @ precisions) ** 2 / (ones**2 @ precisions)
    likelihoods = -0.5 * (len(ones) * np.log(np.maximum(residual, 1e-300)) + np.log(variances).sum(axis=0))
    return np.asarray(likelihoods.max(axis=1))
