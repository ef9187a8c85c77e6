"""The 42 structural axes of Parrish (2026).

The published definitions are in pixels. They are reproduced exactly, including their irregularities.
"""

import math

import numpy as np
from PIL import Image as Pillow
from scipy.spatial.distance import pdist

from histoatlas_core.array_types import Float64Array, UInt8Array
from histoatlas_core.features.structural import geometry
from histoatlas_core.features.structural.definitions import AXES
from histoatlas_core.features.structural.filters import (
    apply_gaussian_blur,
    apply_hysteresis,
    compute_gradient,
    compute_gradient_magnitude,
    find_ridges,
    iter_dct_blurs,
)
from histoatlas_core.features.structural.planes import (
    ACTIVE_THRESHOLD,
    Planes,
    compute_centroid,
    compute_inactive_fraction,
    compute_marginals,
    compute_mask_statistics,
    compute_mass_statistics,
    compute_orientation_entropy,
    compute_planes,
    compute_sector_weights,
    scale_to_unit_range,
)

LONGEST_EDGE_PX, SHORTEST_EDGE_PX = 512, 8


def measure_axes(rgb: UInt8Array) -> dict[str, float]:
    with np.errstate(invalid="ignore", divide="ignore"):
        planes = compute_planes(_prepare_image(rgb))
        peaks, weights = find_ridges(planes.lightness), compute_sector_weights(planes.magnitude, planes.sectors)
        axes = (
            _measure_edge_axes(planes, peaks)
            | _measure_confirmed_edge_axes(planes)
            | _measure_orientation_axes(planes.lightness, weights)
        )
        axes |= geometry.measure_blobs(planes.haematoxylin) | geometry.measure_centroid_path(planes.lightness)
        axes |= geometry.measure_voids(planes.lightness) | geometry.measure_contours(planes.lightness, peaks)
        axes["omega"] = pdist(np.array(planes.centroids)).mean() if len(planes.centroids) > 1 else math.nan
        axes["gamma"] = axes["k_rv"] - compute_inactive_fraction(planes.strongest_cone)
        axes["delta_r"] = axes["k_rv"] - axes["b_rv"]
        axes["beta"] = 1 - compute_inactive_fraction(
            scale_to_unit_range(planes.red_green * (planes.edges < ACTIVE_THRESHOLD))
        )
        axes["sci"] = _compute_sci(planes, weights)
        axes["vcli_g"] = _compute_vcli(axes)
    return {name: float(axes.get(name, math.nan)) for name in AXES}


def _prepare_image(rgb: UInt8Array) -> UInt8Array:
    rgb = np.asarray(rgb)
    if rgb.dtype != np.uint8 or rgb.ndim != 3 or rgb.shape[2] != 3:
        raise ValueError(f"rgb must be uint8 of shape (height, width, 3), not {rgb.dtype} of shape {rgb.shape}")
    scale = LONGEST_EDGE_PX / max(rgb.shape)
    if scale < 1:
        height, width = (max(round(side * scale), 1) for side in rgb.shape[:2])
        rgb = np.asarray(Pillow.fromarray(rgb).resize((width, height), Pillow.Resampling.LANCZOS))
    if min(rgb.shape[:2]) < SHORTEST_EDGE_PX:
        raise ValueError(f"rgb must be {SHORTEST_EDGE_PX} px or more each way, not {rgb.shape[1]} × {rgb.shape[0]}")
    return np.array(rgb, order="C")  # a single memory layout, so that each kernel is compiled once


def _add_prefix(prefix: str, statistics: dict[str, float]) -> dict[str, float]:
    return {f"{prefix}_{name}": value for name, value in statistics.items()}


def _measure_edge_axes(planes: Planes, peaks: Float64Array) -> dict[str, float]:
    edges, strong = planes.edges, planes.edges > ACTIVE_THRESHOLD
    values = edges.take(np.flatnonzero(strong))
    low, high = np.percentile(np.sort(values), [30, 70]) if len(values) > 100 else np.percentile(edges, [70, 90])
    gaps = strong & ~apply_hysteresis(peaks, low, max(high, 1.5 * low, low + 0.001))
    axes = _add_prefix("b", compute_mask_statistics(edges >= ACTIVE_THRESHOLD, planes) | compute_mass_statistics(edges))
    axes |= _add_prefix("gap", compute_mask_statistics(gaps, planes))
    return axes | {"gap_delta_vs_baseline": axes["gap_rv"] - axes["b_rv"]}


def _measure_confirmed_edge_axes(planes: Planes) -> dict[str, float]:
    confirmed, masses = planes.confirmed, compute_marginals(planes.confirmed)
    if masses[0].sum() / confirmed.size < 1e-4:
        return {"k_rv": math.nan}
    axes = _add_prefix(
        "k", compute_mask_statistics(confirmed >= ACTIVE_THRESHOLD, planes) | compute_mass_statistics(confirmed)
    )
    axes["rc_f"] = geometry.fit_radial_decay(confirmed, (np.array(confirmed.shape) - 1) / 2)
    axes["rc_s"] = geometry.fit_radial_decay(confirmed, compute_centroid(masses))
    return axes | {"drc": axes["rc_s"] - axes["rc_f"]}


def _measure_orientation_axes(lightness: Float64Array, weights: Float64Array) -> dict[str, float]:
    by_scale = (
        weights,
        *(compute_sector_weights(*compute_gradient(blurred)) for blurred in iter_dct_blurs(lightness, (8, 32))),
    )
    axes = {
        f"g4_s{sigma}": 5 * compute_orientation_entropy(scale_weights, 36)
        for sigma, scale_weights in zip((1, 8, 32), by_scale, strict=True)
    }
    return axes | {"g4_slope": (axes["g4_s32"] - axes["g4_s1"]) / math.log(32)}


def _compute_sci(planes: Planes, weights: Float64Array) -> float:
    lightness, (y, x) = planes.lightness, np.array(planes.lightness.shape) // 2
    quadrants = [part.mean() for half in np.split(planes.magnitude, [y]) for part in np.split(half, [x], axis=1)]
    by_scale = [compute_gradient_magnitude(apply_gaussian_blur(lightness, sigma)).mean() for sigma in (1, 2, 4)]
    leading_pixels = lightness.ravel()[:1000] - lightness.mean()
    correlation = np.abs(np.correlate(leading_pixels, leading_pixels, "full"))
    balance, scale_stability = 1 / (1 + 1000 * np.var(quadrants)), 1 / (1 + 100 * np.var(by_scale))
    alignment, repetition = 1 - compute_orientation_entropy(weights, 18), 2 * correlation.mean() / correlation.max()
    return float(np.clip(5 * (0.30 * balance + 0.30 * alignment + 0.25 * scale_stability + 0.15 * repetition), 0, 5))


def _compute_vcli(axes: dict[str, float]) -> float:
    weights, values, centres, spreads = np.array(
        [
            (0.25, axes["g1_len"], 0.05, 0.04),
            (0.25 * 0.5, axes["g1_curv"], 0.3, 0.25),
            (0.20, axes["g2_V"], 0.3, 0.2),
            (0.20 * 0.75, math.log1p(axes["g2_cut"]), 0.5, 0.4),
            (0.20 * 0.5, axes["g2_AR"], 2, 1.5),
            (0.20 * 0.5, -min(128, axes["g2_n"]), -30, 20),
            (0.27, math.log1p(axes["g3_kvar"]), 0.3, 0.3),
            (0.27, axes["g3_infl"], 0.2, 0.2),
            (0.20 * 0.5, axes["g4_s1"], 2.5, 1),
            (0.20 * 0.5, -axes["g4_slope"], 0.10, 0.15),
        ]
    ).T
    total = weights @ np.clip((values - centres) / spreads, -3.5, 3.5) + 0.016 * axes["sci"]
    return float(np.clip(2.5 + 2.5 / 3.5 * total, 0, 5))
