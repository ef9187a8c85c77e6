"""Compute the landscape features from the class counts of the patches."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from histoatlas_core.array_types import Float64Array
from histoatlas_core.features.landscape import COMPONENTS, LANDSCAPE, PARAMETERS
from histoatlas_core.features.landscape.estimators import (
    compute_gini,
    compute_gini_neighbour_fraction,
    compute_morans_i,
    find_neighbour_pairs,
    fit_dirichlet,
)
from histoatlas_core.features.landscape.length_scale import fit_length_scales
from histoatlas_core.features.landscape.maps import LandscapeParameters, compute_fraction_maps

MIN_PATCHES = 9
"""The minimum number of patches for every statistic except the mean."""

_ValuesOrReasons = dict[str, float | str]
"""For each feature, its value or the reason why it is null."""


class LandscapeSummary(NamedTuple):
    maps: Float64Array
    values: dict[str, float | None]
    null_reasons: dict[str, str]
    gini_neighbour_shares: dict[str, float | None]


def summarize_landscape(counts: NDArray[np.int64], parameters: LandscapeParameters) -> LandscapeSummary:
    """Compute the landscape features of one slide.

    Parameters
    ----------
    counts : ndarray of shape (3, rows, columns)
        The number of tumour, stroma and immune mini-patches in each patch.
    parameters : LandscapeParameters
        The patch size, and the coverage that a patch needs to be mapped.

    Returns
    -------
    LandscapeSummary
        The fraction maps, the feature values and the reason for each null. ``tumor_stroma_ratio`` and ``stromal_tils``
        include the mini-patches of unmapped patches.
    """
    maps = compute_fraction_maps(counts, parameters)
    is_valid = np.isfinite(maps[0])
    fractions, pairs = maps[:, is_valid], find_neighbour_pairs(is_valid)
    varying = np.ptp(fractions, axis=1) > 0 if is_valid.sum() >= MIN_PATCHES else np.zeros(len(COMPONENTS), bool)
    alphas, scales_um = np.full((2, len(COMPONENTS)), np.nan)
    if varying.any():
        smoothed = (counts[:, is_valid] + 0.5) / (counts[:, is_valid] + 0.5).sum(axis=0)
        if np.ptp(smoothed, axis=1).any():
            alphas = fit_dirichlet(smoothed)
        scales_um[varying] = (
            fit_length_scales(np.argwhere(is_valid).astype(float), fractions[varying]) * parameters.patch_um
        )

    tumor, stroma, immune = counts.sum(axis=(1, 2))
    results: _ValuesOrReasons = {
        "tumor_stroma_ratio": tumor / counts.sum() if counts.any() else "the tumour region is empty",
        "stromal_tils": immune / (stroma + immune) if stroma + immune else "the tumour region has no stroma",
    }
    neighbour_fractions = {}
    for name, values, varies, alpha, scale_um in zip(COMPONENTS, fractions, varying, alphas, scales_um, strict=True):
        results |= {
            f"{name}_share_{key}": value for key, value in _describe_component(values, pairs, alpha, scale_um).items()
        }
        neighbour_fractions[name] = compute_gini_neighbour_fraction(values, pairs) if varies else None
    reasons = {name: value for name, value in results.items() if isinstance(value, str)}
    feature_values = {
        feature.name: None if feature.name in reasons else float(results[feature.name]) for feature in LANDSCAPE
    }
    return LandscapeSummary(maps, feature_values, reasons, neighbour_fractions)


def _describe_component(
    values: Float64Array, pairs: NDArray[np.intp], alpha: float, scale_um: float
) -> _ValuesOrReasons:
    if len(values) < MIN_PATCHES:
        reasons: _ValuesOrReasons = dict.fromkeys(PARAMETERS, f"the tumour region has fewer than {MIN_PATCHES} patches")
        return reasons | ({"mean": values.mean()} if len(values) else {})
    results: _ValuesOrReasons = dict.fromkeys(PARAMETERS, "the share is the same in every patch")
    results |= {"mean": values.mean(), "variance": values.var(ddof=1)}
    results |= zip(("p5", "p95"), np.percentile(values, [5, 95]), strict=True)
    if np.isfinite(alpha):
        results["dirichlet_alpha"] = alpha
    if values.any():
        results["gini"] = compute_gini(values)
    if np.ptp(values):
        z_scores = (values - values.mean()) / values.std()
        results |= {"skewness": np.mean(z_scores**3), "kurtosis": np.mean(z_scores**4) - 3, "length_scale_um": scale_um}
        results["morans_i"] = compute_morans_i(values, pairs) if pairs.size else "no two patches touch"
    return results
