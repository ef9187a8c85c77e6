"""Training of the four classifiers. Scaling, feature selection and tuning use only the given rows."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
from sklearn import clone, config_context
from sklearn.linear_model import LogisticRegression
from sklearn.svm import SVC

from histoatlas_core.array_types import BoolArray, Float64Array, IndexArray
from histoatlas_core.prediction.classifier.feature_selection import select_mrmr_features
from histoatlas_core.prediction.classifier.fitted import MAX_MISSING_FRACTION, FittedClassifier, MarginClassifiers
from histoatlas_core.prediction.classifier.forest import fit_forest
from histoatlas_core.prediction.folds import assign_stratified_folds, fit_feature_scaler
from histoatlas_core.prediction.roc import find_youden_threshold

_INNER_FOLDS = 5
_PENALTY_DIVISORS = np.geomspace(1.2, 60, 8)
"""Divisors that give the candidate L1 penalties from the smallest penalty at which every coefficient is 0."""


class ClassifierConfig(NamedTuple):
    selected_feature_count: int = 30
    tree_count: int = 500
    seed: int = 0


class NoUsableFeaturesError(Exception):
    """No feature both varies and is non-missing for enough training patients."""

    pass


@config_context(assume_finite=True, skip_parameter_validation=True)  # type: ignore[untyped-decorator]
def fit_classifier(
    values: Float64Array, positive: BoolArray, config: ClassifierConfig, threads: int = 1
) -> FittedClassifier:
    """Fit an L1 logistic model, two SVMs and a random forest, and choose their decision thresholds.

    Parameters
    ----------
    values : ndarray of shape (cases, features)
        Feature values, NaN where missing.
    positive : ndarray of shape (cases,)
        Boolean labels. Each class needs at least two cases.
    config : ClassifierConfig
        Number of selected features, number of trees and seed.
    threads : int
        Number of threads. It does not affect the results.

    Returns
    -------
    FittedClassifier
        The models. Each threshold maximises Youden's J on out-of-fold scores, or out-of-bag scores for the forest.

    Raises
    ------
    NoUsableFeaturesError
        If every feature is constant or mostly missing.
    """
    scaling = fit_feature_scaler(values, MAX_MISSING_FRACTION)
    if not len(scaling.columns):
        raise NoUsableFeaturesError("no feature both varies and is non-missing for half of the training patients")
    z_scores = scaling.compute_z_scores(values)
    selected = select_mrmr_features(z_scores, positive, config.selected_feature_count)
    selected_values = z_scores[:, selected]

    folds = assign_stratified_folds(
        positive, min(_INNER_FOLDS, int(positive.sum()), int((~positive).sum())), config.seed
    )
    lasso, lasso_scores = _select_lasso_penalty(selected_values, positive, folds)
    linear_svm = SVC(kernel="linear")
    rbf_svm = SVC(gamma=1 / len(selected))
    lasso.fit(selected_values, positive)
    with ThreadPoolExecutor(threads) as pool:
        fits = pool.map(lambda model: model.fit(selected_values, positive), (clone(linear_svm), clone(rbf_svm)))
        out_of_fold_scores = [
            lasso_scores,
            *(
                _predict_out_of_fold(model, selected_values, positive, folds, pool.map)
                for model in (linear_svm, rbf_svm)
            ),
        ]
        linear_svm, rbf_svm = fits
    margins = MarginClassifiers(
        selected,
        np.vstack([lasso.coef_, linear_svm.coef_]),
        rbf_svm.support_vectors_,
        rbf_svm.dual_coef_[0],
        np.concatenate([lasso.intercept_, linear_svm.intercept_, rbf_svm.intercept_]),
    )
    forest, out_of_bag = fit_forest(z_scores, positive, config.tree_count, config.seed, threads)
    thresholds = np.array([find_youden_threshold(scores, positive) for scores in (*out_of_fold_scores, out_of_bag)])
    return FittedClassifier(scaling, margins, forest, thresholds)


def _predict_out_of_fold(
    model: Any,
    values: Float64Array,
    positive: BoolArray,
    folds: IndexArray,
    map_function: Callable[..., Iterable[None]] = map,
) -> Float64Array:
    scores = np.empty(len(values))

    def score_fold(is_test: BoolArray) -> None:
        scores[is_test] = clone(model).fit(values[~is_test], positive[~is_test]).decision_function(values[is_test])

    list(map_function(score_fold, folds == np.arange(folds.max() + 1)[:, None]))
    return scores


def _select_lasso_penalty(values: Float64Array, positive: BoolArray, folds: IndexArray) -> tuple[Any, Float64Array]:
    """Return the unfitted logistic model with the lowest out-of-fold deviance, and its out-of-fold log odds."""
    max_penalty = max(np.abs(values.T @ (positive - positive.mean())).max(), 1e-9)
    models = [
        LogisticRegression(alpha=max_penalty / divisor, l1_ratio=1, solver="newton-cd-gram", tol=1e-6)
        for divisor in _PENALTY_DIVISORS
    ]
    log_odds = np.array([_predict_out_of_fold(model, values, positive, folds) for model in models])
    best = np.logaddexp(0, np.where(positive, -log_odds, log_odds)).sum(axis=1).argmin()
    return models[best], log_odds[best]
