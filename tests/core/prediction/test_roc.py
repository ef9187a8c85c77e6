"""Tests of ROC curves, AUCs and DeLong intervals."""

import numpy as np
import pytest
from scipy.stats import norm
from sklearn.metrics import roc_auc_score, roc_curve

from histoatlas_core.prediction.roc import (
    compute_auc,
    compute_delong_difference,
    compute_delong_interval,
    compute_roc_curve,
    find_youden_threshold,
)


@pytest.fixture
def tied_scores():
    rng = np.random.default_rng(0)
    positive = rng.random(60) < 0.4
    return (rng.normal(size=(2, 60)) + positive * [[1.0], [0.3]]).round(1), positive


def test_auc_and_curve_match_scikit_learn(tied_scores):
    scores, positive = tied_scores
    assert compute_auc(scores[0], positive) == pytest.approx(roc_auc_score(positive, scores[0]))
    fpr, tpr, thresholds = roc_curve(positive, scores[0], drop_intermediate=False)
    assert compute_roc_curve(scores[0], positive).to_numpy() == pytest.approx(
        np.column_stack([thresholds, tpr, 1 - fpr])
    )
    best = (tpr - fpr).argmax()
    assert find_youden_threshold(scores[0], positive) == pytest.approx((thresholds[best] + thresholds[best + 1]) / 2)


def test_delong_matches_pairwise_definition(tied_scores):
    scores, positive = tied_scores
    wins = (np.sign(scores[:, positive, None] - scores[:, None, ~positive]) + 1) / 2
    covariance = np.cov(wins.mean(2)) / positive.sum() + np.cov(wins.mean(1)) / (~positive).sum()
    aucs = wins.mean((1, 2))
    half_width = norm.ppf(0.975) * np.sqrt(covariance[1, 1])
    assert compute_delong_interval(scores[1], positive) == pytest.approx(
        aucs[1] + np.array([0, -half_width, half_width])
    )
    assert compute_delong_interval(scores[1], positive, folds=5).low == pytest.approx(aucs[1] - 1.5 * half_width)
    gain = aucs[0] - aucs[1]
    error = np.sqrt([1, -1] @ covariance @ [1, -1])
    assert compute_delong_difference(*scores, positive, 0.99) == pytest.approx(
        (gain, *norm.interval(0.99, gain, error))
    )


def test_auc_is_nan_for_missing_scores_or_single_class():
    scores = np.arange(4.0)
    assert np.isnan(compute_auc(np.array([1, 2, np.nan, 4]), scores > 1))
    assert np.isnan(compute_delong_interval(scores, np.ones(4, bool))).all()
    assert np.isnan(compute_auc(scores, np.zeros(4, bool)))
    assert compute_delong_interval(scores, scores > 2) == pytest.approx((1, np.nan, np.nan), nan_ok=True)
