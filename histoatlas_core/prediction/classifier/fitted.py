"""The four fitted models as plain arrays, which can be saved and applied without scikit-learn."""

from typing import NamedTuple

import numpy as np

from histoatlas_core.array_types import Float64Array, IndexArray
from histoatlas_core.prediction.classifier.forest import Forest
from histoatlas_core.prediction.folds import FeatureScaler

CLASSIFIER_MODELS = ("logistic", "svm_linear", "svm_rbf", "forest")
MAX_MISSING_FRACTION = 0.5
"""Limit on the missing fraction of training patients for a feature, and of features for a scored case."""


class MarginClassifiers(NamedTuple):
    """The first three of ``CLASSIFIER_MODELS``. The field names are tensor names in a saved classifier."""

    selected: IndexArray
    """Indices of the z-scores that these models use, in mRMR order."""
    weights: Float64Array
    """Shape (2, selected): coefficients of the logistic model and the linear SVM."""
    support_vectors: Float64Array
    support_weights: Float64Array
    intercepts: Float64Array

    def predict_scores(self, z_scores: Float64Array) -> Float64Array:
        from scipy.spatial.distance import cdist

        selected_values = z_scores[:, self.selected]
        kernel = np.exp(-cdist(self.support_vectors, selected_values, "sqeuclidean") / len(self.selected))
        return np.vstack([self.weights @ selected_values.T, self.support_weights @ kernel]) + self.intercepts[:, None]


class FittedClassifier(NamedTuple):
    scaling: FeatureScaler
    margins: MarginClassifiers
    forest: Forest
    decision_thresholds: Float64Array
    """For each of ``CLASSIFIER_MODELS``, the lowest score that is classified as positive."""

    def predict_scores(self, values: Float64Array) -> Float64Array:
        """Return scores of shape (models, cases): log odds, two SVM decision values and the forest's vote fraction.

        The scores of a case are NaN if more than ``MAX_MISSING_FRACTION`` of its features are missing.
        """
        z_scores = self.scaling.compute_z_scores(values)
        missing_fraction = np.isnan(values[:, self.scaling.columns]).mean(axis=1)
        scores = np.vstack([self.margins.predict_scores(z_scores), self.forest.predict_scores(z_scores)])
        return np.where(missing_fraction <= MAX_MISSING_FRACTION, scores, np.nan)
