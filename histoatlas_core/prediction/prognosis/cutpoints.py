"""Maximally selected log-rank cutpoints (Hothorn and Lausen 2003), and the survival on each side of them."""

from functools import cached_property

import numpy as np
import polars as pl
from numpy.typing import NDArray
from scipy.special import ndtr

from histoatlas_core.array_types import Float64Array, IndexArray
from histoatlas_core.cohort.covariates import Design
from histoatlas_core.jit import compile_kernel
from histoatlas_core.prediction.prognosis.outcomes import Outcome, PrognosisDataset
from histoatlas_core.statistics.inference.batches import ResultTableBuilder, iter_missingness_patterns
from histoatlas_core.statistics.inference.config import AssociationConfig
from histoatlas_core.statistics.inference.power import compute_critical_z
from histoatlas_core.statistics.inference.resampling import (
    PERMUTATION_SCHEMA,
    StratifiedResampler,
    compute_permutation_p_values,
)
from histoatlas_core.statistics.inference.status import EstimateStatus
from histoatlas_core.statistics.survival.cox import run_cox_tests
from histoatlas_core.statistics.survival.kaplan_meier import build_curve_table, fit_kaplan_meier

_SEARCH_SCHEMA = {"cutpoint": float, "p_uncorrected": float, "critical": float} | PERMUTATION_SCHEMA
_CURVE_KEYS = ("feature", "split", "group")
_TIE_FACTOR = 1 - 1e-9


@compile_kernel
def _fill_maxima(
    scores: Float64Array, permutations: NDArray[np.int32], scales: Float64Array, maxima: Float64Array
) -> None:
    for draw in range(len(permutations)):
        total = largest = 0.0
        for position in range(len(scales)):
            total += scores[permutations[draw, position]]
            largest = max(largest, abs(total) * scales[position])
        maxima[draw] = largest


def _compute_maxima(scores: Float64Array, permutations: NDArray[np.int32], scales: Float64Array) -> Float64Array:
    """Return the maximum statistic over all cutpoints for each permutation of the patients."""
    maxima = np.empty(len(permutations))
    _fill_maxima(scores, permutations, scales, maxima)
    return maxima


def compute_log_rank_scores(outcome: Outcome) -> Float64Array:
    """Return each patient's event indicator minus the cumulative hazard at their time.

    The sum of these scores over a group is its observed minus expected event count.
    """
    assert outcome.time_days is not None
    curve = fit_kaplan_meier(outcome.time_days, outcome.events)
    hazards = (curve.events / curve.at_risk).cumsum()
    return np.asarray(outcome.events - hazards[np.searchsorted(curve.time_days, outcome.time_days)])


class CutpointSearch:
    """Log-rank statistics of one feature at each cutpoint that leaves ``min_fraction`` of the patients on each side."""

    def __init__(self, values: Float64Array, scores: Float64Array, min_fraction: float) -> None:
        order = values.argsort(kind="stable")
        count = len(values)
        self.values = values[order]
        self.scores = scores
        self.strata = np.zeros(count, np.intp)
        low_counts = np.arange(1, count)
        is_allowed = (np.diff(self.values) > 0) & (
            np.minimum(low_counts, count - low_counts) >= min_fraction * count * _TIE_FACTOR
        )
        self.scales = is_allowed / np.sqrt(low_counts * (count - low_counts) / count * scores.var(ddof=1))
        self.statistics = np.abs(scores[order].cumsum()[:-1]) * self.scales

    @cached_property
    def statistic(self) -> float:
        return float(self.statistics.max())

    @property
    def cutpoint(self) -> float:
        """The largest value in the low group."""
        return float(self.values[np.where(self.scales > 0, self.statistics, -1).argmax()])

    def count_exceedances(
        self, resampler: StratifiedResampler, count: int, shuffles: NDArray[np.int32] | None = None
    ) -> IndexArray:
        permutations = resampler.draw_permutations(count)
        copies = [self.scores] if shuffles is None else self.scores[shuffles]
        return np.array(
            [
                (_compute_maxima(copy, permutations, self.scales) >= self.statistic * _TIE_FACTOR).sum()
                for copy in copies
            ]
        )


def _search_cutpoints(
    values: Float64Array, outcome: Outcome, min_fraction: float, config: AssociationConfig
) -> pl.DataFrame:
    """Find each feature's cutpoint. Features with the same missing values and ties share one null distribution."""
    builder = ResultTableBuilder(values.shape[1:], _SEARCH_SCHEMA)
    for rows, columns in iter_missingness_patterns(values):
        observed_outcome = outcome.select_rows(rows)
        if not observed_outcome.is_scorable or not (scores := compute_log_rank_scores(observed_outcome)).any():
            builder.set_values(
                columns, status=(EstimateStatus.few_events if rows.any() else EstimateStatus.few_patients).value
            )
            continue
        permutations = StratifiedResampler(np.zeros(len(scores), np.intp), config.seed).draw_permutations(
            config.permutations
        )
        null_by_scales: dict[bytes, Float64Array] = {}
        for column in columns[:, None]:
            search = CutpointSearch(values[rows, column], scores, min_fraction)
            if not search.scales.any():
                builder.set_values(column, status=EstimateStatus.constant_feature.value)
                continue
            key = search.scales.tobytes()
            if key not in null_by_scales:
                null_by_scales[key] = np.sort(_compute_maxima(scores, permutations, search.scales))
            null = null_by_scales[key]
            builder.set_values(
                column,
                status=EstimateStatus.ok.value,
                cutpoint=search.cutpoint,
                p_uncorrected=2 * ndtr(-search.statistic),
                critical=null[int((1 - config.alpha) * len(null))],
                exceedances=len(null) - null.searchsorted(search.statistic * _TIE_FACTOR),
                permutations=len(null),
            )
    return builder.build_table().select("status", *_SEARCH_SCHEMA).drop("p_analytic")


def run_cutpoint_tests(
    dataset: PrognosisDataset, min_fraction: float, config: AssociationConfig
) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Return the hazard ratio above the training cutpoint for each split and feature, and both groups' curves.

    In the training split, the p-value is a permutation p-value of the whole search, and the interval is widened to
    match.
    """
    values = dataset.features.to_numpy()
    train = dataset.split == "train"
    names = pl.Series(dataset.features.columns)
    status = dataset.get_sample_size_status(config)
    training_outcome = dataset.outcome.select_rows(train)
    searches = _search_cutpoints(values[train], training_outcome, min_fraction, config)
    if status is not EstimateStatus.ok:
        searches = searches.clear(searches.height).with_columns(status=pl.lit(status.value))
    cutpoints = searches["cutpoint"].to_numpy()
    is_high = np.where(np.isnan(values + cutpoints), np.nan, values > cutpoints)
    split_config = config.model_copy(update={"min_patients": 2 * config.min_group_patients, "min_events": 2})

    def build_single_test(column: int) -> CutpointSearch:
        rows = np.isfinite(values[train, column])
        return CutpointSearch(
            values[train, column][rows], compute_log_rank_scores(training_outcome.select_rows(rows)), min_fraction
        )

    tests, curves = [], []
    for split, rows in dataset.iter_split_masks():
        events = dataset.outcome.events[rows]
        times = np.asarray(dataset.outcome.time_days)[rows]
        one_stratum = np.zeros(len(events), np.intp)
        design = Design((), np.arange(len(events)), one_stratum, one_stratum, {})
        table = run_cox_tests(
            is_high[rows], times, events.astype(float), design, split_config, per_sd=False
        ).with_columns(
            pl.when(searches["status"] == EstimateStatus.ok.value)
            .then("status")
            .otherwise(searches["status"])
            .alias("status"),
            cutpoint=searches["cutpoint"],
        )
        if split == "train":
            table = compute_permutation_p_values(
                _adjust_intervals_for_search(table, searches, config), pl.lit(""), build_single_test, config
            )
        tests.append(table.with_columns(feature=names, split=pl.lit(split)))
        for code, group in enumerate(("low", "high")):
            table = build_curve_table(times, events, is_high[rows] == code)
            table = table.with_columns(feature=names.gather(table["index"]), split=pl.lit(split), group=pl.lit(group))
            curves.append(table.select(*_CURVE_KEYS, pl.exclude("index", *_CURVE_KEYS)))
    return pl.concat(tests, how="diagonal"), pl.concat(curves)


def _adjust_intervals_for_search(
    tests: pl.DataFrame, searches: pl.DataFrame, config: AssociationConfig
) -> pl.DataFrame:
    """Recompute the intervals with the critical value of the maximum statistic instead of the normal one."""
    has_estimate = pl.col("status") == EstimateStatus.ok.value
    effect = pl.col("effect")
    interval_factor = (pl.col("ci_high") / effect) ** (searches["critical"] / compute_critical_z(config))
    return tests.with_columns(
        *(
            pl.when(has_estimate).then(searches[name]).alias(name)
            for name in ("p_uncorrected", "exceedances", "permutations")
        ),
        ci_low=effect / interval_factor,
        ci_high=effect * interval_factor,
        mdes=pl.lit(None, pl.Float64),
    )
