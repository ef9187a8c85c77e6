"""Stratified Cox models, one per feature, with a test of proportional hazards.

Ties use Efron's (1977) method. The test is that of Grambsch and Therneau (1994), on the Kaplan-Meier time scale.
"""

import numpy as np
import polars as pl
from scipy.special import chdtrc

from histoatlas_core.array_types import BoolArray, Float64Array, IndexArray
from histoatlas_core.cohort.covariates import Design
from histoatlas_core.statistics.inference.batches import (
    ResultTableBuilder,
    compute_group_means,
    find_run_boundaries,
    has_within_group_variation,
    iter_test_batches,
)
from histoatlas_core.statistics.inference.config import AssociationConfig
from histoatlas_core.statistics.inference.evidence import EffectMeasure
from histoatlas_core.statistics.inference.power import compute_critical_z, compute_detectable_z
from histoatlas_core.statistics.inference.status import EstimateStatus
from histoatlas_core.statistics.survival.cox_likelihood import CoxPartialLikelihood
from histoatlas_core.statistics.survival.kaplan_meier import fit_kaplan_meier

_SCHEMA = {"n_events": int, "error_factor": float, "ph_p_value": float, "effect_name": str, "ph_flag": str}
_MAX_ITERATIONS = 60
_STEP_TOLERANCE = 1e-7
_MIN_INFORMATION_PER_EVENT = 1e-8
"""Information per event below which a model counts as singular. Under separation it tends to 0."""


def run_cox_tests(
    features: Float64Array,
    time_days: Float64Array,
    events: Float64Array,
    design: Design,
    config: AssociationConfig,
    per_sd: bool = True,
) -> pl.DataFrame:
    """Fit one stratified Cox model per feature, adjusted for the design's covariates.

    Parameters
    ----------
    features : ndarray of shape (patients, features)
        Feature values, NaN where missing.
    time_days, events : ndarray of shape (patients,)
        Follow-up time in days, and 1 for an event or 0 for censoring. NaN where missing.
    design : Design
        The patients, covariates and strata of the model.
    config : AssociationConfig
        Significance level, minimum sample sizes and thresholds of the proportional hazards test.
    per_sd : bool
        Whether hazard ratios are per standard deviation within cancer type, or per unit, as for a 0/1 indicator.

    Returns
    -------
    DataFrame
        One row per feature, with the hazard ratio as ``effect``, its Wald interval and p-value, ``ph_p_value`` and
        ``ph_flag``. Estimates are null unless ``status`` is ``ok``.
    """
    design = design.select_rows(np.isfinite(time_days + events)[design.row_indices])
    builder = ResultTableBuilder(features.shape[1:], _SCHEMA)
    builder.set_values(np.arange(features.shape[1]), effect_name=EffectMeasure.hazard_ratio.value)
    for cases, columns in iter_test_batches(features, design):
        values = features[np.ix_(cases.row_indices, columns)]
        has_event = events[cases.row_indices] == 1
        builder.set_values(columns, n_events=has_event.sum())
        if len(has_event) < config.min_patients or has_event.sum() < config.min_events:
            builder.initialize_cells(
                cases,
                columns,
                status=EstimateStatus.few_patients
                if len(has_event) < config.min_patients
                else EstimateStatus.few_events,
            )
            continue
        builder.initialize_cells(cases, columns, status=EstimateStatus.constant_feature)
        is_varying = has_within_group_variation(values, cases.cancer_type_codes)
        values, columns = values[:, is_varying], columns[is_varying]
        values = _compute_z_scores(values, cases.cancer_type_codes) if per_sd else values
        predictor_sd = 1.0 if per_sd else (values - compute_group_means(values, cases.cancer_type_codes)).std(axis=0)
        solver = _BatchedCoxSolver(values / predictor_sd, time_days[cases.row_indices], has_event, cases)
        estimates, status = solver.fit_models()
        error_factor = _compute_error_factor(len(has_event), solver.covariate_count + 1, config)
        log_ratio = estimates[0] / predictor_sd
        standard_error = error_factor * estimates[1] / predictor_sd
        with np.errstate(over="ignore"):
            low, effect, high = np.exp(log_ratio + np.outer([-1, 0, 1], compute_critical_z(config) * standard_error))
        status = np.where(np.isinf(high) | (low == 0), EstimateStatus.separation.value, status)
        ph_p_values = chdtrc(1, estimates[2])
        has_ph_test = (status == EstimateStatus.ok) & np.isfinite(ph_p_values)
        flags = np.where(
            ph_p_values < config.ph_fail_p, "fail", np.where(ph_p_values < config.ph_warn_p, "warn", "pass")
        )
        builder.set_values(columns[has_ph_test], ph_flag=flags[has_ph_test])
        builder.set_values(
            columns,
            status=status,
            effect=effect,
            ci_low=low,
            ci_high=high,
            p_value=chdtrc(1, (log_ratio / standard_error) ** 2),
            mdes=np.exp(compute_detectable_z(config) / (np.sqrt(has_event.sum()) * predictor_sd)),
            error_factor=error_factor,
            ph_p_value=ph_p_values,
        )
    return builder.build_table()


def _compute_error_factor(n: int, term_count: int, config: AssociationConfig) -> float:
    """Return the factor by which Wald's z is too large in a model with few patients per term.

    It has the form of a Bartlett correction, with a constant fitted to simulations under the null.
    """
    return (
        (1 + 1.5 * term_count / n) ** 0.5 if term_count > 1 and n < config.wald_patients_per_term * term_count else 1.0
    )


def _compute_z_scores(values: Float64Array, type_codes: IndexArray) -> Float64Array:
    """Standardise each column within cancer type (ddof=1). It is 0 in a cancer type where it is constant."""
    edges = find_run_boundaries(type_codes)
    centred = values - compute_group_means(values, type_codes)
    starts = edges[:-1]
    sizes = np.diff(edges)
    is_varying = np.maximum.reduceat(values, starts) > np.minimum.reduceat(values, starts)
    variances = np.add.reduceat(centred**2, starts) / np.maximum(sizes - 1, 1)[:, None]
    return np.asarray(centred / np.sqrt(np.where(is_varying, variances, np.inf)).repeat(sizes, axis=0))


class _BatchedCoxSolver:
    """Newton's method with step halving, vectorised over the predictors."""

    def __init__(self, predictors: Float64Array, time_days: Float64Array, events: BoolArray, design: Design) -> None:
        order = np.lexsort((events, -time_days, design.strata))
        strata = design.strata[order]
        self.events = events[order]
        time_days = time_days[order]
        curve = fit_kaplan_meier(time_days, self.events)
        transformed_times = 1 - curve.survival[np.searchsorted(curve.time_days, time_days)]
        self.contrasts = transformed_times - transformed_times[self.events].mean()
        self.predictors = np.ascontiguousarray((predictors - compute_group_means(predictors, strata))[order].T)
        covariates = design.matrix
        if design.values:
            covariates = covariates[:, has_within_group_variation(covariates, strata)]
            covariates = (covariates - compute_group_means(covariates, strata))[order]
            covariates /= covariates.std(axis=0)
        self.likelihood = CoxPartialLikelihood(covariates, time_days, self.events, strata, self.contrasts)
        self.covariate_count = covariates.shape[1]
        independent = self._find_independent_covariates() if self.covariate_count else []
        if len(independent) < self.covariate_count:
            self.likelihood = CoxPartialLikelihood(
                covariates[:, independent], time_days, self.events, strata, self.contrasts
            )
            self.covariate_count = len(independent)

    def _find_independent_covariates(self) -> list[int]:
        """Return the indices of the identifiable covariates.

        For example, a stage that coincides with one site is constant within every risk set, and is dropped.
        """
        information = self.likelihood(
            np.zeros((1, len(self.events))), np.zeros((1, self.covariate_count + 1))
        ).information[0]
        if self._is_full_rank(information[:-1, :-1]):
            return list(range(self.covariate_count))
        independent: list[int] = []
        for column in range(self.covariate_count):
            if self._is_full_rank(information[np.ix_([*independent, column], [*independent, column])]):
                independent.append(column)
        return independent

    def _is_full_rank(self, information: Float64Array) -> BoolArray:
        return np.asarray(np.linalg.eigvalsh(information)[..., 0] > _MIN_INFORMATION_PER_EVENT * self.events.sum())

    def fit_models(self) -> tuple[Float64Array, Float64Array]:
        """Return the log hazard ratios, standard errors and proportional hazards χ² as three rows, and the statuses."""
        fit_count = len(self.predictors)
        term_count = self.covariate_count + 1
        coefficients, steps = np.zeros((2, fit_count, term_count))
        best_log_likelihoods = np.full(fit_count, -np.inf)
        estimates = np.full((3, fit_count), np.nan)
        status = np.full(fit_count, EstimateStatus.no_convergence, object)
        active = np.arange(fit_count)
        for iteration in range(_MAX_ITERATIONS):
            terms = self.likelihood(self.predictors[active], coefficients[active] + steps[active])
            is_finite = np.isfinite(terms.information).all(axis=(1, 2)) & np.isfinite(terms.log_likelihood)
            is_improved = is_finite & (terms.log_likelihood >= best_log_likelihoods[active] * (1 + 1e-12))
            overshot, accepted = active[~is_improved], active[is_improved]
            steps[overshot] /= 2
            coefficients[accepted] += steps[accepted]
            best_log_likelihoods[accepted] = terms.log_likelihood[is_improved]
            information = terms.information[is_improved]
            residuals = terms.residuals[is_improved]

            is_full_rank = self._is_full_rank(information)
            if not is_full_rank.all():
                involves_feature = np.linalg.eigh(information[~is_full_rank])[1][:, -1, 0] ** 2 > 1e-4
                separation_status = np.where(
                    involves_feature, EstimateStatus.separation, EstimateStatus.covariate_separation
                )
                status[accepted[~is_full_rank]] = separation_status if iteration else EstimateStatus.collinear
            accepted = accepted[is_full_rank]
            covariance = np.linalg.inv(information[is_full_rank])
            scaled = residuals[is_full_rank] @ covariance
            steps[accepted] = scaled[:, 0]

            is_converged = np.abs(scaled[:, 0]).max(axis=1) < _STEP_TOLERANCE
            estimates[:, accepted] = (
                coefficients[accepted, -1] + scaled[:, 0, -1],
                covariance[:, -1, -1],
                scaled[:, 1, -1],
            )
            status[accepted[is_converged]] = EstimateStatus.ok
            active = np.concatenate((overshot, accepted[~is_converged]))
            if not len(active):
                break
        status[active[np.abs(coefficients[active, -1]) > 10]] = EstimateStatus.separation  # stopped by overflow
        log_ratio, variance, slope = np.where(status == EstimateStatus.ok, estimates, np.nan)
        with np.errstate(divide="ignore", invalid="ignore"):  # all events at one time: no trend can be tested
            trend = slope**2 / (variance * np.mean(self.contrasts[self.events] ** 2))
        return np.array([log_ratio, np.sqrt(variance), trend]), status
