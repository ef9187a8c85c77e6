"""A cross-validated elastic net over the features, with clinical terms that are always included."""

from typing import NamedTuple

import numpy as np
import polars as pl

from histoatlas_core.array_types import BoolArray, Float64Array
from histoatlas_core.prediction.folds import assign_stratified_folds, fit_feature_scaler
from histoatlas_core.prediction.prognosis.config import PrognosisConfig
from histoatlas_core.prediction.prognosis.coordinate_descent import compute_log_likelihood, run_coordinate_descent
from histoatlas_core.prediction.prognosis.outcomes import Outcome
from histoatlas_core.statistics.inference.batches import find_run_boundaries

_CLINICAL_RIDGE = 1.0
"""A standard normal prior on each clinical coefficient, which keeps that of a stage without events finite."""
_PENALTY_PATH = 0.7 ** np.arange(1, 21)
"""The penalty path, as fractions of the smallest penalty at which every feature coefficient is 0."""
_MIN_PATH_L1_RATIO = 0.01
"""A pure ridge penalty sets no coefficient to 0, so its path starts where that of this L1 ratio would."""
_MAX_CONSECUTIVE_DECREASES = 2
_MAX_ITERATIONS = 500
_TUNING_TOLERANCE, _FINAL_TOLERANCE = 1e-3, 1e-8


class Predictors(NamedTuple):
    clinical: pl.DataFrame
    features: pl.DataFrame
    winsorize_percent: float
    max_missing: float

    def select_rows(self, mask: BoolArray) -> Predictors:
        return self._replace(clinical=self.clinical[mask.nonzero()[0]], features=self.features.filter(mask))

    def build_design_matrix(self, train: BoolArray) -> Float64Array:
        """Return the (terms, patients) matrix of an intercept, the clinical terms and the standardised features.

        Winsorising limits, imputed medians, means and standard deviations come from the ``train`` rows. A column that
        is constant or mostly missing in those rows becomes 0.
        """
        training_features = self.features.filter(train)
        tail = self.winsorize_percent / 100
        limits = (training_features.quantile(quantile, "linear").to_numpy() for quantile in (tail, 1 - tail))
        values = np.column_stack([*self.clinical, self.features.to_numpy().clip(*limits)])
        scaling = fit_feature_scaler(values[train], self.max_missing)
        scaling.deviations[scaling.columns < self.clinical.width] = 1
        terms = np.zeros((1 + values.shape[1], len(train)))
        terms[0] = 1
        terms[1 + scaling.columns] = scaling.compute_z_scores(values).T
        return terms


class Solution(NamedTuple):
    coefficients: Float64Array
    converged: bool
    """False if the solver stopped at the iteration limit."""


class ElasticNetProblem:
    """A design matrix (terms, rows) and its outcome.

    The first term is the intercept, and the next ``clinical_count`` terms are exempt from the elastic net penalty.
    """

    def __init__(self, terms: Float64Array, outcome: Outcome, clinical_count: int) -> None:
        times = outcome.time_days
        order = np.arange(terms.shape[1]) if times is None else times.argsort(kind="stable")
        self.terms = np.ascontiguousarray(terms[:, order])
        self.events = outcome.events[order].astype(float)
        self.tie_edges = (
            np.zeros(0, np.intp)
            if times is None
            else find_run_boundaries(np.unique(times[order], return_inverse=True)[1])
        )
        self.fixed_term_count = 1 + clinical_count

    def compute_log_likelihood(self, coefficients: Float64Array) -> float:
        return self._evaluate_likelihood(coefficients)[0]

    def compute_gradient(self, coefficients: Float64Array) -> Float64Array:
        return self.terms @ self._evaluate_likelihood(coefficients)[1]

    def _evaluate_likelihood(self, coefficients: Float64Array) -> tuple[float, Float64Array]:
        residuals, weights = np.zeros((2, len(self.events)))
        value = compute_log_likelihood(coefficients @ self.terms, self.events, self.tie_edges, residuals, weights)
        return value, residuals

    def fit_coefficients(
        self, penalty: float, l1_ratio: float, start: Float64Array | None = None, tolerance: float = _FINAL_TOLERANCE
    ) -> Solution:
        """Fit at one ``penalty`` on the mean log-likelihood, as in glmnet.

        An infinite penalty gives the clinical model.
        """
        coefficients = np.zeros(len(self.terms)) if start is None else start.copy()
        count = self.fixed_term_count if np.isinf(penalty) else len(self.terms)
        lasso, ridge = np.zeros((2, count))
        ridge[1 : self.fixed_term_count] = _CLINICAL_RIDGE
        lasso[self.fixed_term_count :] = penalty * len(self.events) * l1_ratio
        ridge[self.fixed_term_count :] = penalty * len(self.events) * (1 - l1_ratio)
        converged = run_coordinate_descent(
            self.terms[:count],
            self.events,
            self.tie_edges,
            lasso,
            ridge,
            coefficients[:count],
            tolerance,
            _MAX_ITERATIONS,
        )
        return Solution(coefficients, converged)


class ElasticNetFit(NamedTuple):
    terms: Float64Array
    """The design matrix of all patients, with preprocessing fitted on the training rows."""
    clinical: Float64Array
    """Coefficients of ``terms`` in the clinical model."""
    combined: Float64Array
    """Coefficients of ``terms`` in the model with features."""
    l1_ratio: float | None
    penalty: float | None
    """None, as is ``l1_ratio``, if no penalty beat the clinical model in cross-validation."""
    converged: bool
    """False if the fit of ``clinical`` or of ``combined`` stopped at the iteration limit."""


class _TuningFold:
    def __init__(self, predictors: Predictors, outcome: Outcome, is_train: BoolArray) -> None:
        terms = predictors.build_design_matrix(is_train)
        clinical_count = predictors.clinical.width
        self.training_problem = ElasticNetProblem(terms[:, is_train], outcome.select_rows(is_train), clinical_count)
        self.full_problem = ElasticNetProblem(terms, outcome, clinical_count)
        self.baseline = self.training_problem.fit_coefficients(np.inf, 1).coefficients

    def score_held_out(self, coefficients: Float64Array) -> float:
        """Return the held-out rows' contribution to the log-likelihood (Verweij and van Houwelingen 1993)."""
        total = self.full_problem.compute_log_likelihood(coefficients)
        return total - self.training_problem.compute_log_likelihood(coefficients)


def fit_elastic_net(
    predictors: Predictors, outcome: Outcome, train: BoolArray, config: PrognosisConfig, seed: int
) -> ElasticNetFit:
    """Tune the L1 ratio and penalty by cross-validation, and fit the clinical and combined models.

    Parameters
    ----------
    predictors : Predictors
        Clinical terms and features of all patients.
    outcome : Outcome
        Outcomes of all patients.
    train : ndarray of shape (patients,)
        Only rows where this is True are used. Preprocessing is refitted in each fold to prevent leakage.
    config : PrognosisConfig
        Fold count and candidate L1 ratios.
    seed : int
        Seed of the fold assignment.

    Returns
    -------
    ElasticNetFit
        Both models, the chosen penalty and the convergence flag.
    """
    terms = predictors.build_design_matrix(train)
    outcome = outcome.select_rows(train)
    training_predictors = predictors.select_rows(train)
    problem = ElasticNetProblem(terms[:, train], outcome, predictors.clinical.width)
    baseline, baseline_converged = problem.fit_coefficients(np.inf, 1)
    max_gradient = np.abs(problem.compute_gradient(baseline)[problem.fixed_term_count :]).max() / train.sum()
    fold_indices = assign_stratified_folds(outcome.events, config.folds, seed + 1)
    folds = [_TuningFold(training_predictors, outcome, fold_indices != index) for index in np.unique(fold_indices)]
    baseline_score = sum(fold.score_held_out(fold.baseline) for fold in folds)
    best_score, best_parameters = baseline_score, None
    for ratio in config.l1_ratios if max_gradient else ():
        starts = [fold.baseline for fold in folds]
        previous_score = baseline_score
        decrease_count = 0
        for penalty in max_gradient / max(ratio, _MIN_PATH_L1_RATIO) * _PENALTY_PATH:
            starts = [
                fold.training_problem.fit_coefficients(penalty, ratio, start, _TUNING_TOLERANCE).coefficients
                for fold, start in zip(folds, starts, strict=True)
            ]
            score = sum(fold.score_held_out(start) for fold, start in zip(folds, starts, strict=True))
            if score > best_score:
                best_score = score
                best_parameters = (ratio, float(penalty))
            decrease_count = 0 if score >= previous_score else decrease_count + 1
            previous_score = score
            if decrease_count > _MAX_CONSECUTIVE_DECREASES:
                break
    if best_parameters is None:
        return ElasticNetFit(terms, baseline, baseline, None, None, baseline_converged)
    l1_ratio, penalty = best_parameters
    combined, combined_converged = problem.fit_coefficients(penalty, l1_ratio, baseline)
    return ElasticNetFit(terms, baseline, combined, l1_ratio, penalty, baseline_converged and combined_converged)
