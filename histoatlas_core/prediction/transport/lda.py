"""The classifier used for every representation: shrinkage LDA with equal priors, on standardised features."""

from collections.abc import Iterable

import numpy as np
from scipy.linalg import solve

from histoatlas_core.array_types import BoolArray, Float64Array, IndexArray
from histoatlas_core.prediction.transport.splits import Fold

_RIDGE = 1e-9
"""Keeps the covariance invertible if a feature is constant within both classes."""
_CONSTANT_TOLERANCE = 1e-10
"""A feature whose standard deviation is a smaller fraction of its magnitude counts as constant."""


def predict_held_out_scores(
    values: Float64Array, labels: BoolArray, folds: Iterable[Fold], slides: IndexArray
) -> tuple[Float64Array, Float64Array]:
    """Return each row's log odds from the fold that tests it, and that fold's mean log odds over the row's slide.

    Both are 0 if there are no columns. They are NaN for an all-missing row, and if a class has under two training rows.
    """
    scores, means = np.full((2, len(labels)), np.nan)
    has_values = ~np.isnan(values).all(axis=1) | (values.shape[1] == 0)
    for fold in folds:
        train, test = fold.train & has_values, fold.test & has_values
        if np.bincount(labels[train], minlength=2).min() >= 2:
            on_test_slide = has_values & (np.bincount(slides, test) > 0)[slides]
            log_odds = predict_log_odds(values[train], labels[train], values[on_test_slide])
            row_slides = slides[on_test_slide]
            scores[test] = log_odds[test[on_test_slide]]
            means[test] = np.bincount(row_slides, log_odds)[slides[test]] / np.bincount(row_slides)[slides[test]]
    return scores, means


def predict_log_odds(train: Float64Array, labels: BoolArray, test: Float64Array) -> Float64Array:
    """Fit LDA with Ledoit-Wolf shrinkage to ``train``, and return the log odds of ``test``.

    The result equals scikit-learn's, at lower cost, which matters because one test runs hundreds of fits. Missing
    values are replaced by the training mean, and columns that are constant in ``train`` are ignored.
    """
    centre = train.mean(axis=0)
    incomplete_columns = np.flatnonzero(np.isnan(centre))
    centre[incomplete_columns] = np.nansum(train[:, incomplete_columns], axis=0) / np.isfinite(
        train[:, incomplete_columns]
    ).sum(axis=0).clip(1)
    classes = train[~labels], train[labels]
    for members in classes:
        members[:, incomplete_columns] = np.where(
            np.isnan(members[:, incomplete_columns]), centre[incomplete_columns], members[:, incomplete_columns]
        )
    negative_mean, positive_mean = means = [members.mean(axis=0) for members in classes]
    for members, mean in zip(classes, means, strict=True):
        members -= mean
    within_variance = sum(np.einsum("ij,ij->j", members, members) for members in classes) / len(train)
    deviations = np.sqrt(within_variance + labels.var() * (positive_mean - negative_mean) ** 2)
    used = deviations > _CONSTANT_TOLERANCE * np.abs(centre)
    if not used.any():
        return np.zeros(len(test))
    covariance = sum(_compute_shrunk_covariance(members, used, deviations[used]) for members in classes) / 2
    weights = np.zeros(len(centre))
    difference = (positive_mean - negative_mean)[used] / deviations[used]
    weights[used] = solve(covariance + _RIDGE * np.eye(used.sum()), difference, assume_a="pos") / deviations[used]
    return np.asarray((np.where(np.isnan(test), centre, test) - (negative_mean + positive_mean) / 2) @ weights)


def _compute_shrunk_covariance(centred: Float64Array, used: BoolArray, scales: Float64Array) -> Float64Array:
    """Return the covariance of the ``used`` columns divided by ``scales``, with shrunk correlations.

    ``centred`` is overwritten.
    """
    covariance = (centred.T @ centred)[np.ix_(used, used)] / len(centred)
    deviations = np.sqrt(covariance.diagonal())
    deviations = np.where(deviations < _CONSTANT_TOLERANCE * scales, scales, deviations)
    precisions = np.zeros(len(used))
    precisions[used] = deviations**-2
    correlation = covariance / np.outer(deviations, deviations)
    squares = np.square(centred, out=centred) @ precisions
    target = np.eye(len(deviations)) * squares.mean() / len(deviations)
    noise = ((squares**2).mean() - (correlation**2).sum()) / len(centred)
    distance = ((correlation - target) ** 2).sum()
    shrinkage = min(max(noise, 0) / distance, 1) if distance else 0
    return np.asarray(
        (correlation + shrinkage * (target - correlation)) * np.outer(deviations / scales, deviations / scales)
    )
