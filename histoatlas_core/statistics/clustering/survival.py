"""Survival of each cluster against all other patients, by a Cox model and the log-rank test."""

from collections.abc import Sequence

import numpy as np
import polars as pl
from scipy.special import chdtrc

from histoatlas_core.array_types import BoolArray, Float64Array, IndexArray
from histoatlas_core.cohort.covariates import Design
from histoatlas_core.statistics.enrichment.contrasts import build_comparison_mask, count_group_sizes
from histoatlas_core.statistics.inference.config import AssociationConfig
from histoatlas_core.statistics.inference.results import MIN_P_VALUE
from histoatlas_core.statistics.inference.status import EstimateStatus
from histoatlas_core.statistics.survival.cox import run_cox_tests


def compute_log_rank_p_values(
    members: BoolArray, time_days: Float64Array, events: BoolArray, strata: IndexArray
) -> Float64Array:
    """Return the stratified log-rank p-value of each column of ``members`` (patients, groups), or NaN if undefined."""
    observed_minus_expected, variance = np.zeros((2, members.shape[1]))
    for stratum in np.unique(strata):
        rows = np.flatnonzero(strata == stratum)
        rows = rows[np.argsort(time_days[rows], kind="stable")]
        times, event_counts = np.unique(time_days[rows][events[rows]], return_counts=True)
        first = np.searchsorted(time_days[rows], times)
        at_risk = len(rows) - first
        member_fraction = members[rows][::-1].cumsum(axis=0)[::-1][first] / at_risk[:, None]
        observed_minus_expected += members[rows][events[rows]].sum(axis=0) - event_counts @ member_fraction
        variance += (event_counts * (at_risk - event_counts) / np.maximum(at_risk - 1, 1)) @ (
            member_fraction * (1 - member_fraction)
        )
    return np.asarray(chdtrc(1, observed_minus_expected**2 / np.where(variance > 0, variance, np.nan)))


def run_cluster_survival_tests(
    labels: IndexArray,
    clusters: Sequence[int],
    time_days: Float64Array,
    events: Float64Array,
    design: Design,
    config: AssociationConfig,
) -> pl.DataFrame:
    """Compare the survival of each cluster's members with that of the other patients.

    The log-rank test adjusts only for the design's strata. It is reported even if the Cox model has separation, as when
    no member has an event.

    Parameters
    ----------
    labels : ndarray of shape (patients,)
        Cluster label of each patient.
    clusters : sequence of int
        The labels to test, each against all other patients.
    time_days, events : ndarray of shape (patients,)
        Follow-up time in days, and 1 for an event or 0 for censoring. NaN where missing.
    design : Design
        The patients, covariates and strata of the model.
    config : AssociationConfig
        Significance level and minimum sample sizes.

    Returns
    -------
    DataFrame
        One row per cluster, with the columns of ``run_cox_tests``, ``n_members`` and ``logrank_p_value``.
    """
    design = design.select_rows(np.isfinite(time_days + events)[design.row_indices])
    rows = design.row_indices
    is_member = labels[design.row_indices, None] == np.asarray(clusters)
    indicators = np.full((len(labels), len(clusters)), np.nan)
    indicators[rows] = np.where(
        build_comparison_mask(labels[rows], clusters, design.cancer_type_codes), is_member, np.nan
    )
    sizes = count_group_sizes(labels[rows], clusters, design.cancer_type_codes, config.min_group_patients)
    p_value = np.maximum(
        compute_log_rank_p_values(is_member, time_days[rows], events[rows] == 1, design.strata), MIN_P_VALUE
    )
    has_valid_groups = pl.lit(sizes["status"]) == EstimateStatus.ok.value
    has_enough_data = (
        has_valid_groups & (pl.col("n") >= config.min_patients) & (pl.col("n_events") >= config.min_events)
    )
    return run_cox_tests(indicators, time_days, events, design, config, per_sd=False).with_columns(
        pl.when(has_valid_groups).then(pl.col("error_factor", "ph_p_value", "ph_flag")),
        status=pl.when(has_valid_groups).then("status").otherwise(sizes["status"]),
        n_members=sizes["n_members"],
        logrank_p_value=pl.when(has_enough_data).then(pl.Series(p_value, nan_to_null=True)),
    )
