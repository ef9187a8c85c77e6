"""Tests of classifier training and of prediction from the stored arrays."""

import numpy as np
import pytest
from sklearn.ensemble import RandomForestRegressor
from sklearn.svm import SVC

from histoatlas_core.prediction.classifier.training import ClassifierConfig, NoUsableFeaturesError, fit_classifier
from histoatlas_core.prediction.roc import compute_auc, find_youden_threshold


@pytest.fixture(scope="module")
def trained_classifier():
    rng = np.random.default_rng(0)
    positive = rng.random(600) < 0.2
    values = rng.normal(size=(600, 12))
    values[:, :3] += 1.3 * positive[:, None]
    values = values * np.geomspace(1e-9, 1e6, 12)
    return (
        values,
        positive,
        fit_classifier(
            values[:150], positive[:150], ClassifierConfig(selected_feature_count=5, tree_count=40), threads=3
        ),
    )


def test_stored_arrays_match_scikit_learn_predictions(trained_classifier):
    values, positive, model = trained_classifier
    z = (values - values[:150].mean(axis=0)) / values[:150].std(axis=0, ddof=1)
    selected_values = z[:, model.margins.selected]
    scores = model.predict_scores(values)
    assert sorted(model.margins.selected[:3]) == [0, 1, 2]
    for row, svm in ((1, SVC(kernel="linear")), (2, SVC(gamma=1 / 5))):
        assert scores[row] == pytest.approx(
            svm.fit(selected_values[:150], positive[:150]).decision_function(selected_values), abs=1e-6
        )
    forest = RandomForestRegressor(40, max_features="sqrt", oob_score=True, random_state=0).fit(z[:150], positive[:150])
    assert scores[3] == pytest.approx(forest.predict(z))
    assert model.decision_thresholds[3] == pytest.approx(find_youden_threshold(forest.oob_prediction_, positive[:150]))
    assert (1 / (1 + np.exp(-scores[0, :150]))).mean() == pytest.approx(positive[:150].mean(), abs=0.01)


def test_thresholds_detect_rare_class_in_new_patients(trained_classifier):
    values, positive, model = trained_classifier
    scores = model.predict_scores(values[150:])
    truth = positive[150:]
    predicted = scores >= model.decision_thresholds[:, None]
    assert min(compute_auc(model_scores, truth) for model_scores in scores) > 0.85
    assert (predicted[:, truth].mean(axis=1) > 0.6).all()
    assert (predicted[:, ~truth].mean(axis=1) < 0.35).all()


def test_missing_values_are_imputed_up_to_limit(trained_classifier):
    values, _, model = trained_classifier
    rows = values[[200, 200, 200]]
    rows[0, 0] = np.nan
    rows[1, 0] = np.median(values[:150, 0])
    rows[2, :7] = np.nan
    scores = model.predict_scores(rows)
    assert scores[:, 0] == pytest.approx(scores[:, 1])
    assert np.isnan(scores[:, 2]).all()


def test_training_without_usable_features_raises():
    with pytest.raises(NoUsableFeaturesError):
        fit_classifier(np.full((40, 2), [1.0, np.nan]), np.arange(40) < 10, ClassifierConfig())


def test_single_tree_and_two_positive_cases_train_without_warnings():
    positive = np.arange(12) < 2
    values = np.random.default_rng(0).normal(size=(12, 20)) + 3 * positive[:, None]
    model = fit_classifier(values, positive, ClassifierConfig(tree_count=1))
    assert np.isfinite(model.predict_scores(values)).all()
    assert np.isfinite(model.decision_thresholds).all()
