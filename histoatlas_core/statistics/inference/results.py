"""The result table of every analysis: correction families, q-values and evidence tiers."""

from collections.abc import Sequence

import polars as pl

from histoatlas_core.statistics.inference.config import EvidenceConfig
from histoatlas_core.statistics.inference.evidence import assign_evidence_tier
from histoatlas_core.statistics.inference.status import EstimateStatus

RESULT_SCHEMA = pl.Schema(
    [
        *((name, pl.String()) for name in ("cancer_type", "feature", "target", "target_set", "model", "covariates")),
        ("n", pl.Int64()),
        ("n_events", pl.Int64()),
        ("effect_name", pl.String()),
        *((name, pl.Float64()) for name in ("effect", "ci_low", "ci_high", "p_value", "q_value")),
        ("correction_family_id", pl.String()),
        ("n_tests_in_family", pl.Int64()),
        ("mdes", pl.Float64()),
        ("evidence", pl.String()),
        ("status", pl.String()),
    ]
)
"""The leading columns of every analysis's result table."""

MIN_P_VALUE = 1e-300
"""Lower bound of stored p-values, which keeps their logarithm finite after an underflow."""


def adjust_benjamini_hochberg(p: pl.Expr) -> pl.Expr:
    """Return an expression for Benjamini-Hochberg adjusted p-values. Nulls stay null and are not counted."""
    scaled = p * p.count() / p.rank("max")
    return scaled.sort_by(p, descending=True, nulls_last=True).cum_min().gather(p.rank("ordinal", descending=True) - 1)


def add_q_values_and_evidence(tests: pl.DataFrame, config: EvidenceConfig) -> pl.DataFrame:
    """Add ``q_value`` and ``evidence``, where absent, to tests that have a ``correction_family_id``."""
    if "q_value" not in tests:
        tests = tests.with_columns(q_value=adjust_benjamini_hochberg(pl.col("p_value")).over("correction_family_id"))
    if "evidence" not in tests:
        tests = tests.with_columns(
            evidence=assign_evidence_tier(config, pl.col("horizon_days") if "horizon_days" in tests else 1.0)
        )
    return tests


def build_results_table(
    tests: pl.DataFrame, analysis: str, family: Sequence[str], config: EvidenceConfig
) -> pl.DataFrame:
    """Correct p-values within each family, assign evidence tiers, and order the columns.

    Parameters
    ----------
    tests : DataFrame
        One row per planned test, with or without an estimate.
    analysis : str
        Prefix of ``correction_family_id``.
    family : sequence of str
        The columns that identify a correction family.
    config : EvidenceConfig
        Thresholds of the evidence tiers.

    Returns
    -------
    DataFrame
        The columns of ``RESULT_SCHEMA``, null where ``tests`` lacks them, then the other columns. NaN becomes null.
    """
    missing_columns = [name for name in RESULT_SCHEMA if name not in (*tests.columns, "q_value", "evidence")]
    estimate_columns = [name for name in ("effect", "ci_low", "ci_high", "p_value", "mdes") if name in tests]
    tests = (
        tests.fill_nan(None)
        .with_columns(pl.when(pl.col("status") == EstimateStatus.ok.value).then(pl.col(estimate_columns)))
        .with_columns(pl.lit(None, RESULT_SCHEMA[name]).alias(name) for name in missing_columns)
        .with_columns(
            pl.col("p_value").clip(MIN_P_VALUE, 1.0),
            correction_family_id=pl.concat_str(pl.lit(analysis), *family, separator="/"),
        )
        .with_columns(n_tests_in_family=pl.col("p_value").count().over("correction_family_id"))
    )
    leading_columns = (pl.col(name).cast(dtype) for name, dtype in RESULT_SCHEMA.items())
    return add_q_values_and_evidence(tests, config).select(*leading_columns, pl.exclude(RESULT_SCHEMA.names()))
