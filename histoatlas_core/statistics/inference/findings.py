"""Selection, ordering and display labels of the tests that are reported as findings."""

import polars as pl

from histoatlas_core.cohort.covariates import MODEL_COVARIATES
from histoatlas_core.statistics.inference.evidence import EffectMeasure

EVIDENCE_TIERS = ("strong", "moderate", "suggestive", "insufficient")
HYPOTHESIS_COLUMNS = ("cancer_type", "feature", "target_set", "target")
"""Tests with equal values in these columns test the same hypothesis under different models."""

ENDPOINT_LABELS = {
    "os": "Overall survival",
    "pfs": "Progression-free survival",
    "dss": "Disease-specific survival",
    "dfs": "Disease-free survival",
}
EFFECT_LABELS: dict[str, str] = {
    EffectMeasure.hazard_ratio: "Hazard ratio",
    EffectMeasure.odds_ratio: "Odds ratio",
    EffectMeasure.rmst_difference: "RMST difference, days",
    EffectMeasure.rho: "Spearman’s ρ",
    EffectMeasure.delta: "Cliff’s δ",
    EffectMeasure.epsilon_squared: "ε²",
    EffectMeasure.eta_squared: "Partial η²",
}


def _get_category_index(column: str, order: tuple[str, ...]) -> pl.Expr:
    return pl.col(column).cast(pl.Enum(order)).to_physical()


def select_most_adjusted(tests: pl.LazyFrame) -> pl.LazyFrame:
    """Keep the most adjusted model with an estimate per hypothesis. Keeping the most significant would bias results."""
    adjustment = _get_category_index("model", tuple(MODEL_COVARIATES))
    return tests.filter(status="ok").filter(adjustment == adjustment.max().over(HYPOTHESIS_COLUMNS))


def sort_by_evidence(tests: pl.LazyFrame) -> pl.LazyFrame:
    """Sort by evidence tier, then p-value. The analytic p-value breaks ties at the permutation floor."""
    tie_breaker = pl.selectors.by_name("p_analytic", require_all=False)
    return tests.sort(
        _get_category_index("evidence", EVIDENCE_TIERS),
        "p_value",
        tie_breaker,
        *HYPOTHESIS_COLUMNS,
        nulls_last=True,
        maintain_order=True,
    )
