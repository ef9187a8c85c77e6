"""Minimum detectable effects of rank tests, for normally distributed groups that differ by a location shift."""

from functools import cache

import numpy as np
from scipy.special import chdtri, fdtri, ncfdtrinc, ndtr, ndtri, owens_t

from histoatlas_core.array_types import Float64Array, IndexArray
from histoatlas_core.statistics.inference.config import AssociationConfig, EvidenceConfig
from histoatlas_core.statistics.inference.power import compute_critical_z

MIN_PATIENTS_FOR_FORMULA = 100
"""With fewer patients, the formula for more than two groups overestimates power, and simulation is cheap."""


def compute_detectable_delta(n: int, balance: Float64Array, config: EvidenceConfig) -> Float64Array:
    """Return the minimum detectable Cliff's δ for groups with proportions c and 1 - c of ``n`` patients.

    ``balance`` is c(1 - c). This is Noether's (1987) formula with the variance of U under the alternative instead of
    the null, which keeps it accurate for a group of five.
    """
    pair_count = n**2 * np.where(balance > 0, balance, np.nan)
    threshold = compute_critical_z(config) * np.sqrt((n + 1) / (12 * pair_count)) + 0.5 / pair_count
    low = np.full_like(pair_count, 0.5)
    high = np.ones_like(pair_count)
    for _ in range(24):
        win_probability = (low + high) / 2  # P(a group member > a non-member)
        double_win_probability = win_probability - 2 * owens_t(ndtri(win_probability), 3**-0.5)
        variance = (
            win_probability * (1 - win_probability) + (n - 2) * (double_win_probability - win_probability**2)
        ) / pair_count
        has_power = ndtr((win_probability - 0.5 - threshold) / np.sqrt(variance)) >= config.power
        low = np.where(has_power, low, win_probability)
        high = np.where(has_power, win_probability, high)
    return np.asarray(2 * high - 1)


def compute_detectable_variance_explained(
    degrees: IndexArray, residual_degrees: IndexArray, config: EvidenceConfig
) -> Float64Array:
    """Return the minimum detectable between-group fraction of rank variance, from the noncentral F distribution."""
    critical = fdtri(degrees, residual_degrees, 1 - config.alpha)
    noncentrality = ncfdtrinc(degrees, residual_degrees, 1 - config.power, critical)
    return np.asarray(noncentrality / (noncentrality + degrees + residual_degrees + 1))


def simulate_detectable_variance_explained(sizes: tuple[int, ...], config: AssociationConfig) -> float:
    """Estimate the same quantity as ``compute_detectable_variance_explained`` by simulation.

    It bisects on the distance between the equally spaced means of groups of the given ``sizes``.
    """
    return _search_detectable_effect(sizes, config.alpha, config.power, config.power_simulations, config.seed)


@cache
def _search_detectable_effect(sizes: tuple[int, ...], alpha: float, power: float, simulations: int, seed: int) -> float:
    n = sum(sizes)
    group_indices = np.arange(len(sizes))
    counts = np.array(sizes)
    groups = group_indices.repeat(counts)
    noise = np.random.default_rng(seed).standard_normal((simulations, n), np.float32)
    bin_offsets = np.arange(simulations)[:, None] * len(sizes)
    ranks = np.tile(np.arange(n) - (n - 1) / 2, simulations)
    low, high = 0.0, 4.0
    for _ in range(10):
        shift = (low + high) / 2
        sorted_groups = groups[(noise + (shift * groups).astype(np.float32)).argsort()]
        rank_sums = np.bincount((bin_offsets + sorted_groups).ravel(), ranks).reshape(simulations, -1)
        statistics = 12 / (n * (n + 1)) * (rank_sums**2 / counts).sum(axis=1)
        low, high = (low, shift) if np.mean(statistics > chdtri(len(sizes) - 1, alpha)) >= power else (shift, high)
    mean_ranks = ndtr((low + high) / 2 * (group_indices[:, None] - group_indices) / np.sqrt(2)) @ counts / n
    return float(12 * counts @ (mean_ranks - 0.5) ** 2 / n)
