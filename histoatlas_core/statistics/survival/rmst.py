"""Difference in restricted mean survival time (RMST) between patients above a feature's median and the rest."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable

import numpy as np
import polars as pl
from scipy.special import chdtrc

from histoatlas_core import simd
from histoatlas_core.array_types import BoolArray, Float32Array, Float64Array, IndexArray, Int32Array
from histoatlas_core.cohort.covariates import Design
from histoatlas_core.simd import LANE_COUNT
from histoatlas_core.statistics.inference.batches import (
    ResultTableBuilder,
    find_run_boundaries,
    has_within_group_variation,
    iter_test_batches,
)
from histoatlas_core.statistics.inference.config import AssociationConfig
from histoatlas_core.statistics.inference.evidence import EffectMeasure
from histoatlas_core.statistics.inference.power import compute_detectable_z
from histoatlas_core.statistics.inference.resampling import (
    PERMUTATION_SCHEMA,
    StratifiedResampler,
    compute_expanded_alpha,
    compute_percentile_interval,
    compute_permutation_p_values,
    map_in_threads,
)
from histoatlas_core.statistics.inference.status import EstimateStatus
from histoatlas_core.statistics.linear.kernels import EFFECT_SLOPE
from histoatlas_core.statistics.linear.model import LinearModel
from histoatlas_core.statistics.survival.kaplan_meier import compute_pseudo_values, compute_restricted_means
from histoatlas_core.statistics.survival.quantile_groups import assign_quantile_groups
from histoatlas_core.statistics.survival.rmst_kernels import compute_bootstrap_differences, compute_permuted_differences

_SCHEMA = {"n_events": int, "n_group": int, "horizon_days": float, "standard_error_days": float} | PERMUTATION_SCHEMA
_RESAMPLES_PER_BLOCK = 250
_MIN_SIZE_FOR_THREADS = 5000
"""Rows × features below which threads cost more than they save."""
_TIE_TOLERANCE = 1e-5
"""A permuted statistic within this distance of the observed one counts as equal to it."""


def run_rmst_tests(
    features: Float64Array,
    time_days: Float64Array,
    events: Float64Array,
    design: Design,
    horizon_days: float,
    config: AssociationConfig,
    threads: int = 1,
) -> pl.DataFrame:
    """Compare the RMST of the patients above each feature's median with that of the others.

    An unadjusted model of one cancer type compares Kaplan-Meier curves. Other models regress pseudo-values.

    Parameters
    ----------
    features : ndarray of shape (patients, features)
        Feature values, NaN where missing.
    time_days, events : ndarray of shape (patients,)
        Follow-up time in days, and 1 for an event or 0 for censoring. NaN where missing.
    design : Design
        The patients, covariates and strata of the model.
    horizon_days : float
        Upper limit of integration. It is shortened per feature to the follow-up time that both arms reach.
    config : AssociationConfig
        Significance level, minimum sample sizes, resample counts and seed.
    threads : int
        Number of threads. It does not affect the results.

    Returns
    -------
    DataFrame
        One correction family: a row per feature, with the difference in days as ``effect``, a bootstrap interval and a
        permutation p-value. Estimates are null unless ``status`` is ``ok``.
    """
    design = design.select_rows(np.isfinite(time_days + events)[design.row_indices])

    def split_arms(cases: Design, columns: IndexArray) -> tuple[BoolArray, Float64Array]:
        is_high = assign_quantile_groups(features[np.ix_(cases.row_indices, columns)], cases.cancer_type_codes, 2) == 1
        follow_up_days = [
            np.where(arm, time_days[cases.row_indices, None], 0).max(axis=0) for arm in (is_high, ~is_high)
        ]
        return is_high, np.minimum(np.minimum(*follow_up_days), horizon_days)

    def build_comparison(cases: Design, is_high: BoolArray, horizons: Float64Array) -> _Comparison:
        comparison_class = _PseudoValueComparison if cases.covariates or cases.is_pooled else _KaplanMeierComparison
        return comparison_class(
            is_high, time_days[cases.row_indices], events[cases.row_indices] == 1, horizons, cases, threads
        )

    builder = ResultTableBuilder(features.shape[1:], _SCHEMA)
    for cases, columns in iter_test_batches(features, design):
        n = len(cases.row_indices)
        has_event = events[cases.row_indices] == 1
        builder.initialize_cells(cases, columns, status=EstimateStatus.few_patients)
        builder.set_values(columns, n_events=has_event.sum())
        if n < config.rmst_min_patients:
            continue
        is_high, horizons = split_arms(cases, columns)
        failures = {
            EstimateStatus.constant_feature.value: ~has_within_group_variation(
                features[np.ix_(cases.row_indices, columns)], cases.cancer_type_codes
            ),
            EstimateStatus.small_group.value: np.minimum(is_high.sum(axis=0), n - is_high.sum(axis=0))
            < config.min_group_patients,
            EstimateStatus.few_events.value: horizons
            <= time_days[cases.row_indices].min(initial=np.inf, where=has_event),
        }
        status = np.select(list(failures.values()), list(failures), EstimateStatus.ok.value)
        builder.set_values(columns, status=status, n_group=is_high.sum(axis=0))
        is_ok = status == EstimateStatus.ok.value
        if not is_ok.any():
            continue
        comparison = build_comparison(cases, is_high[:, is_ok], horizons[is_ok])
        lower, upper = comparison.compute_bootstrap_interval(config)
        with np.errstate(divide="ignore", invalid="ignore"):
            p_analytic = chdtrc(1, (comparison.difference / comparison.standard_error) ** 2)
        builder.set_values(
            columns[is_ok],
            status=np.where(np.isnan(comparison.difference), EstimateStatus.collinear.value, EstimateStatus.ok.value),
            horizon_days=horizons[is_ok],
            effect=comparison.difference,
            standard_error_days=comparison.standard_error,
            ci_low=lower,
            ci_high=upper,
            mdes=compute_detectable_z(config) * comparison.standard_error,
            p_analytic=p_analytic,
            exceedances=comparison.count_exceedances(
                StratifiedResampler(cases.strata, config.seed), config.permutations
            ),
            permutations=config.permutations,
        )

    def build_single_test(column: int) -> _Comparison:
        ((cases, _),) = iter_test_batches(features[:, [column]], design)
        return build_comparison(cases, *split_arms(cases, np.array([column])))

    tests = builder.build_table().with_columns(effect_name=pl.lit(EffectMeasure.rmst_difference.value))
    return compute_permutation_p_values(tests, pl.lit(""), build_single_test, config, threads)


def _pack_vectors(values: Float64Array | BoolArray) -> Float32Array:
    """Pad and rearrange (rows, features) into SIMD vectors of shape (blocks, rows, LANE_COUNT)."""
    row_count, feature_count = values.shape
    out = simd.allocate_vectors(math.ceil(feature_count / LANE_COUNT), row_count)
    out[:] = (
        np.pad(values, ((0, 0), (0, -feature_count % LANE_COUNT))).reshape(row_count, -1, LANE_COUNT).swapaxes(0, 1)
    )
    return out


_Statistic = Callable[[Int32Array], Float32Array]
"""A function from resamples to statistics of shape (features, resamples)."""


def _build_simd_statistic(
    kernel: Callable[..., None], is_high: BoolArray, widths: Float64Array, events: IndexArray
) -> _Statistic:
    arrays = _pack_vectors(is_high), _pack_vectors(np.broadcast_to(widths, (len(events), is_high.shape[1])))

    def compute_statistic(resamples: Int32Array) -> Float32Array:
        out = np.empty((len(arrays[0]), len(resamples), LANE_COUNT), np.float32)
        kernel(*arrays, events, resamples, out)
        return out.swapaxes(1, 2).reshape(-1, len(resamples))[: is_high.shape[1]]

    return compute_statistic


class _Comparison(ABC):
    """A two-arm comparison for each feature.

    The permutation statistic is studentised, so that arms which differ only in censoring, and hence in variance, do not
    inflate the type I error.
    """

    difference: Float64Array
    standard_error: Float64Array
    shrinkage = 1.0
    """Factor that puts the observed statistic on the scale of the permuted ones."""

    def __init__(self, is_high: BoolArray, design: Design, threads: int) -> None:
        self.is_high = is_high
        self.strata = design.strata
        self.threads = threads if is_high.size >= _MIN_SIZE_FOR_THREADS else 1

    @abstractmethod
    def compute_bootstrap_interval(self, config: AssociationConfig) -> Float64Array: ...

    @abstractmethod
    def _build_studentized_statistic(self, shuffles: Int32Array | None) -> _Statistic:
        """Build the statistic of all features or, given ``shuffles``, of shuffled copies of the single feature."""

    def _map_resample_blocks[T](
        self, function: Callable[[Int32Array], T], draw_resamples: Callable[[int, int], Int32Array], count: int
    ) -> list[T]:
        def process_blocks(block_starts: range) -> list[T]:
            return [function(draw_resamples(min(_RESAMPLES_PER_BLOCK, count - first), first)) for first in block_starts]

        return [
            block
            for part in map_in_threads(process_blocks, count, _RESAMPLES_PER_BLOCK, self.threads)
            for block in part
        ]

    def count_exceedances(
        self, resampler: StratifiedResampler, count: int, shuffles: Int32Array | None = None
    ) -> IndexArray:
        statistic = self._build_studentized_statistic(None)
        observed = (
            np.abs(statistic(np.arange(len(self.is_high), dtype=np.int32)[None])) * (self.shrinkage - _TIE_TOLERANCE)
            - _TIE_TOLERANCE
        )
        null_statistic = statistic if shuffles is None else self._build_studentized_statistic(shuffles)
        below_counts = self._map_resample_blocks(
            lambda permutations: (np.abs(null_statistic(permutations)) < observed).sum(axis=1),
            resampler.draw_permutations,
            count,
        )
        return np.asarray(count - sum(below_counts))


class _KaplanMeierComparison(_Comparison):
    """Difference of the areas under two Kaplan-Meier curves. A resampled curve that ends early is extended flat."""

    def __init__(
        self,
        is_high: BoolArray,
        time_days: Float64Array,
        events: BoolArray,
        horizons: Float64Array,
        design: Design,
        threads: int,
    ) -> None:
        order = np.lexsort((events, -time_days))
        is_high = is_high[order]
        time_days = time_days[order]
        events = events[order]
        super().__init__(is_high, design, threads)
        means, variances = zip(
            *(compute_restricted_means(time_days, events, arm, horizons) for arm in (is_high, ~is_high)), strict=True
        )
        self.difference = means[0] - means[1]
        self.standard_error = np.sqrt(variances[0] + variances[1])
        self.events = np.flatnonzero(events & (time_days < horizons.max()))
        self.widths = -np.diff(np.minimum(np.append(np.inf, time_days[self.events])[:, None], horizons), axis=0)

    def _build_studentized_statistic(self, shuffles: Int32Array | None) -> _Statistic:
        members = self.is_high if shuffles is None else self.is_high[shuffles.T, 0]
        return _build_simd_statistic(compute_permuted_differences, members, self.widths, self.events)

    def compute_bootstrap_interval(self, config: AssociationConfig) -> Float64Array:
        difference = _build_simd_statistic(compute_bootstrap_differences, self.is_high, self.widths, self.events)
        samples = np.hstack(
            self._map_resample_blocks(
                difference, StratifiedResampler(self.strata, config.seed).draw_bootstrap_counts, config.bootstraps
            )
        )
        return compute_percentile_interval(samples, compute_expanded_alpha(self.is_high.astype(float), config.alpha))


class _PseudoValueComparison(_Comparison):
    """Regression of pseudo-values, computed within cancer type, on the arm and the covariates.

    A curve is not extrapolated past its last patient, whose outcome alone would determine the remaining area.
    """

    def __init__(
        self,
        is_high: BoolArray,
        time_days: Float64Array,
        events: BoolArray,
        horizons: Float64Array,
        design: Design,
        threads: int,
    ) -> None:
        super().__init__(is_high, design, threads)
        type_starts = find_run_boundaries(design.cancer_type_codes)[1:-1]
        by_type = list(zip(np.split(time_days, type_starts), np.split(events, type_starts), strict=True))
        self.difference, self.standard_error = np.empty((2, len(horizons)))
        self.models: list[tuple[BoolArray, LinearModel]] = []
        for horizon in np.unique(horizons):
            has_horizon = horizons == horizon
            values = np.concatenate(
                [compute_pseudo_values(times, type_events, min(horizon, times.max())) for times, type_events in by_type]
            )
            model = LinearModel(values[:, None], is_high[:, has_horizon] * 1.0, design, ranked=False, threads=threads)
            self.models.append((has_horizon, model))
            self.shrinkage = math.sqrt(model.retained_variance_fraction)  # permutations do not refit the covariates
            terms = model.regressors * (model.responses - model.correlation.T * model.regressors)
            variance = (terms**2).sum(axis=1) * len(values) / np.maximum(model.residual_degrees, 1)  # HC1
            self.difference[has_horizon] = model.slope[0]
            self.standard_error[has_horizon] = model.slope_scale[0] * np.sqrt(variance)

    def _build_studentized_statistic(self, shuffles: Int32Array | None) -> _Statistic:
        """Build each arm's score on the permuted residuals, divided by its sandwich standard error."""
        parts = []
        for has_horizon, model in self.models:
            arms = (model.regressors if shuffles is None else model.regressors[0, shuffles]).astype(np.float32)
            selection = has_horizon if shuffles is None else slice(None)
            parts.append((selection, model.responses[0].astype(np.float32), arms, arms**2))

        def compute_statistic(permutations: Int32Array) -> Float32Array:
            out = np.empty((len(self.difference if shuffles is None else shuffles), len(permutations)), np.float32)
            for selection, residuals, arms, squares in parts:
                permuted = residuals.take(permutations, mode="wrap").T
                with np.errstate(divide="ignore", invalid="ignore"):
                    out[selection] = arms @ permuted / np.sqrt(squares @ permuted**2)
            return out

        return compute_statistic

    def compute_bootstrap_interval(self, config: AssociationConfig) -> Float64Array:
        bounds = np.empty((2, len(self.difference)))
        alpha = compute_expanded_alpha(self.is_high.astype(float), config.alpha)
        for has_horizon, model in self.models:
            bounds[:, has_horizon] = model.compute_bootstrap_interval(EFFECT_SLOPE, config, alpha[has_horizon])[:, 0]
        return bounds
