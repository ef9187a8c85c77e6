"""Unpenalised multivariable Cox (lifelines) and logistic (statsmodels) models, with Wald intervals."""

import warnings

import numpy as np
import polars as pl
from scipy.special import chdtrc

from histoatlas_core.array_types import BoolArray, Float64Array
from histoatlas_core.prediction.prognosis.elastic_net import ElasticNetProblem
from histoatlas_core.prediction.prognosis.outcomes import Outcome
from histoatlas_core.statistics.inference.config import EvidenceConfig
from histoatlas_core.statistics.inference.evidence import EffectMeasure
from histoatlas_core.statistics.inference.power import compute_critical_z
from histoatlas_core.statistics.inference.status import EstimateStatus

_MIN_EVENTS_PER_TERM = 2
"""With fewer events the data are nearly separated, and the fit converges to ratios in the thousands."""
_MAX_ITERATIONS = 200
_START_RIDGE = 0.05
"""Precision of the normal prior on each coefficient in the fit that gives lifelines its starting point."""
_COLLINEARITY_TOLERANCE = 1e-6
"""A term is collinear if the preceding terms leave less than this fraction of its sum of squares."""
_SEPARATION_STANDARD_ERROR = 100.0
"""Under separation a coefficient diverges, and its standard error diverges faster."""

type _Estimates = tuple[Float64Array, Float64Array]
"""Coefficients and their standard errors."""


def fit_unpenalized_model(terms: Float64Array, outcome: Outcome, config: EvidenceConfig) -> pl.DataFrame:
    """Fit a Cox model to a survival outcome, or a logistic model to a binary one.

    Parameters
    ----------
    terms : ndarray of shape (terms, patients)
        Predictors, without an intercept. A term that is collinear with the preceding ones is left out of the model.
    outcome : Outcome
        Events, with times in days for a survival outcome.
    config : EvidenceConfig
        Its ``alpha`` sets the level of the intervals.

    Returns
    -------
    DataFrame
        One row per term: ``effect`` (hazard or odds ratio), ``ci_low``, ``ci_high``, ``p_value``, ``status`` and
        ``effect_name``. The estimates are null unless ``status`` is ``ok``.
    """
    coefficients, errors = np.full((2, len(terms)), np.nan)
    status = np.full(len(terms), EstimateStatus.few_events.value, object)
    if outcome.is_scorable and outcome.effective_event_count >= _MIN_EVENTS_PER_TERM * len(terms):
        status[:] = EstimateStatus.collinear.value
        if independent := _find_independent_terms(terms, outcome):
            if outcome.time_days is None:
                estimates = _fit_logistic_model(terms[independent], outcome.events)
            else:
                estimates = _fit_cox_model(terms[independent], outcome.time_days, outcome.events)
            if estimates is None:
                status[independent] = EstimateStatus.no_convergence.value
            else:
                coefficients[independent], errors[independent] = estimates
                is_bounded = errors[independent] < _SEPARATION_STANDARD_ERROR
                status[independent] = np.where(is_bounded, EstimateStatus.ok.value, EstimateStatus.separation.value)
    coefficients[status != EstimateStatus.ok.value] = np.nan

    low, effect, high = np.exp(coefficients + np.outer([-1, 0, 1], compute_critical_z(config) * errors))
    columns = {"effect": effect, "ci_low": low, "ci_high": high, "p_value": chdtrc(1, (coefficients / errors) ** 2)}
    effect_measure = EffectMeasure.odds_ratio if outcome.time_days is None else EffectMeasure.hazard_ratio
    return pl.DataFrame(columns, nan_to_null=True).with_columns(
        pl.Series("status", status.tolist(), pl.String), effect_name=pl.lit(effect_measure.value)
    )


def _find_independent_terms(terms: Float64Array, outcome: Outcome) -> list[int]:
    """Return the indices of the terms that are not a linear function of a constant and the preceding terms."""
    if outcome.time_days is not None:  # patients censored before the first event are in no risk set
        terms = terms[:, outcome.time_days >= outcome.time_days[outcome.events].min()]
    centered = terms - terms.mean(axis=1, keepdims=True)
    gram = centered @ centered.T
    independent: list[int] = []
    for index, sum_of_squares in enumerate(gram.diagonal()):
        products = gram[index, independent]
        explained = products @ np.linalg.solve(gram[np.ix_(independent, independent)], products)
        if sum_of_squares - explained > _COLLINEARITY_TOLERANCE * max(sum_of_squares, 1):
            independent.append(index)
    return independent


def _fit_cox_model(terms: Float64Array, time_days: Float64Array, events: BoolArray) -> _Estimates | None:
    """Fit with Efron's method for ties. Return None if the solver does not converge."""
    import pandas as pd
    from lifelines import CoxPHFitter
    from lifelines.exceptions import ConvergenceError

    table = pd.DataFrame(terms.T).assign(time_days=time_days, event=events)
    # From zero, or with its default step of 0.95, lifelines overshoots and diverges on a rare term with a large effect.
    # It starts from a weak ridge estimate instead, which it expects per standard deviation of each term.
    ridge = ElasticNetProblem(np.vstack([np.ones(len(events)), terms]), Outcome(events, time_days), 0)
    start = ridge.fit_coefficients(_START_RIDGE / len(events), 0).coefficients[1:] * terms.std(axis=1, ddof=1)
    options = {"step_size": 0.5, "precision": 1e-11, "r_precision": 1e-15, "max_steps": _MAX_ITERATIONS}
    # lifelines also warns of separation, which the caller reports as a status of the affected terms.
    with warnings.catch_warnings(record=True, action="always") as caught:
        try:
            model = CoxPHFitter().fit(table, "time_days", "event", initial_point=start, fit_options=options)
        except ConvergenceError:
            return None
    if any("failed to converge" in str(warning.message) for warning in caught):
        return None
    return model.params_.to_numpy(), model.standard_errors_.to_numpy()


def _fit_logistic_model(terms: Float64Array, events: BoolArray) -> _Estimates | None:
    """Fit with an intercept, which is not returned. Return None if the solver does not converge."""
    from statsmodels.genmod.families import Binomial
    from statsmodels.genmod.generalized_linear_model import GLM

    design = np.column_stack([np.ones(len(events)), terms.T])
    # statsmodels warns of separation, which the caller reports as a status of the affected terms.
    with warnings.catch_warnings(action="ignore"):
        fit = GLM(events.astype(float), design, Binomial()).fit(maxiter=_MAX_ITERATIONS, tol=1e-10)
    return (fit.params[1:], fit.bse[1:]) if fit.converged else None
