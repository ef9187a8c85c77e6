"""Evidence tiers, which summarise a test's q-value, effect size, precision and sample size."""

from enum import StrEnum

import polars as pl

from histoatlas_core.statistics.inference.config import EvidenceConfig


class EffectMeasure(StrEnum):
    """The values of ``effect_name`` for which evidence tiers are defined."""

    hazard_ratio = "hazard_ratio"
    odds_ratio = "odds_ratio"
    rmst_difference = "rmst_difference_days"
    rho = "spearman_rho"
    delta = "cliffs_delta"
    epsilon_squared = "epsilon_squared"
    eta_squared = "partial_eta_squared"


def assign_evidence_tier(config: EvidenceConfig, horizon_days: pl.Expr | float = 1.0) -> pl.Expr:
    """Return an expression for the tier of each result row. An RMST difference is first divided by its horizon."""
    effect_name = pl.col("effect_name")
    q = pl.col("q_value")
    n = pl.col("n")
    is_ratio = effect_name.is_in([EffectMeasure.hazard_ratio.value, EffectMeasure.odds_ratio.value])
    is_variance_fraction = effect_name.is_in([EffectMeasure.epsilon_squared.value, EffectMeasure.eta_squared.value])
    unit = pl.when(effect_name == EffectMeasure.rmst_difference.value).then(horizon_days).otherwise(1.0)
    effect, low, high = (pl.col(column) / unit for column in ("effect", "ci_low", "ci_high"))

    def is_effect_at_least(ratio: float, rho: float, delta: float, eta_squared: float) -> pl.Expr:
        return (
            pl.when(is_ratio)
            .then(pl.max_horizontal(effect, 1 / effect) >= ratio)
            .when(is_variance_fraction)
            .then(effect >= eta_squared)
            .otherwise(effect.abs() >= pl.when(effect_name == EffectMeasure.delta.value).then(delta).otherwise(rho))
        )

    def is_interval_narrower_than(ratio: float, width: float) -> pl.Expr:
        return pl.when(is_ratio).then(high / low < ratio).otherwise(high - low < width)

    null_value = pl.when(is_ratio).then(1.0).otherwise(0.0)
    # A fraction of variance cannot be below its null value, so its p-value is used instead of its interval.
    excludes_null = (
        pl.when(is_variance_fraction)
        .then(pl.col("p_value") < config.alpha)
        .otherwise((low > null_value) | (high < null_value))
    )
    is_large = is_effect_at_least(
        config.strong_ratio, config.strong_rho, config.strong_delta, config.strong_eta_squared
    )
    is_moderate = is_effect_at_least(
        config.moderate_ratio, config.moderate_rho, config.moderate_delta, config.moderate_eta_squared
    )
    return (
        pl.when(
            q < config.strong_q,
            is_large,
            is_interval_narrower_than(config.narrow_ratio, config.narrow_width),
            n >= config.strong_n,
        )
        .then(pl.lit("strong"))
        .when(
            q < config.moderate_q,
            is_moderate,
            is_interval_narrower_than(config.wide_ratio, config.wide_width),
            n >= config.moderate_n,
        )
        .then(pl.lit("moderate"))
        .when((q < config.suggestive_q) | excludes_null, n >= config.suggestive_n)
        .then(pl.lit("suggestive"))
        .otherwise(pl.lit("insufficient"))
    )
