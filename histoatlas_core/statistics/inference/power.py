"""Minimum detectable effect sizes at the configured significance level and power."""

import math
from statistics import NormalDist

import polars as pl

from histoatlas_core.statistics.inference.config import EvidenceConfig


def compute_critical_z(config: EvidenceConfig) -> float:
    """Return the two-sided critical value of the standard normal distribution: 1.96 by default."""
    return NormalDist().inv_cdf(1 - config.alpha / 2)


def compute_detectable_z(config: EvidenceConfig) -> float:
    """Return the minimum detectable effect in standard errors: 1.96 + 0.84 by default."""
    return compute_critical_z(config) + NormalDist().inv_cdf(config.power)


def compute_detectable_hazard_ratio(
    events: pl.Expr, config: EvidenceConfig, predictor_sd: pl.Expr | float = 1.0
) -> pl.Expr:
    """Return the minimum detectable hazard ratio, by Schoenfeld's formula.

    ``predictor_sd`` is 1 for a z-score, and √(p(1 - p)) for the indicator of a group with proportion p.
    """
    return (compute_detectable_z(config) / (events.sqrt() * predictor_sd)).exp()


def compute_detectable_correlation(n: int, covariate_count: int, config: EvidenceConfig) -> float:
    """Return the minimum detectable correlation among ``n`` patients, by Fisher's z transform."""
    degrees_of_freedom = n - covariate_count - 3
    return (
        math.tanh(compute_detectable_z(config) / math.sqrt(degrees_of_freedom)) if degrees_of_freedom > 0 else math.nan
    )
