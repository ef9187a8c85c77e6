"""Stratified fold assignment, and feature scaling that is fitted on training rows only."""

from typing import NamedTuple

import numpy as np

from histoatlas_core.array_types import BoolArray, Float64Array, IndexArray


def draw_stratified_ranks(strata: IndexArray | BoolArray, seed: int | np.random.Generator) -> IndexArray:
    """Return each case's rank in an order that is sorted by stratum and random within each stratum."""
    return np.lexsort((np.random.default_rng(seed).random(len(strata)), strata)).argsort()


def assign_stratified_folds(
    strata: IndexArray | BoolArray, fold_count: int, seed: int | np.random.Generator
) -> IndexArray:
    """Return each case's zero-based fold. Each stratum is shuffled and assigned to the folds round-robin."""
    return draw_stratified_ranks(strata, seed) % fold_count


class FeatureScaler(NamedTuple):
    """Median imputation followed by standardisation. The field names are tensor names in a saved classifier."""

    columns: IndexArray
    """Indices of the features that vary in the training rows and are not missing there too often."""
    medians: Float64Array
    """Training medians of those features, which replace missing values."""
    means: Float64Array
    deviations: Float64Array
    """Training standard deviations (ddof=1)."""

    def compute_z_scores(self, values: Float64Array) -> Float64Array:
        """Return imputed z-scores of shape (cases, len(columns))."""
        values = values[:, self.columns]
        return np.asarray((np.where(np.isfinite(values), values, self.medians) - self.means) / self.deviations)


def fit_feature_scaler(train: Float64Array, max_missing: float) -> FeatureScaler:
    """Fit a scaler to ``train`` (cases, features), dropping features with a NaN fraction above ``max_missing``."""
    is_complete_enough = np.isnan(train).mean(axis=0) <= max_missing
    columns = np.flatnonzero(is_complete_enough & (np.fmax.reduce(train) > np.fmin.reduce(train)))
    train = train[:, columns]
    column_indices = np.arange(len(columns))
    ordered = np.sort(train, axis=0)
    is_observed = np.isfinite(train)  # several times as fast as nanmedian
    counts = is_observed.sum(axis=0)
    medians = (ordered[(counts - 1) // 2, column_indices] + ordered[counts // 2, column_indices]) / 2
    imputed = np.where(is_observed, train, medians)
    return FeatureScaler(columns, medians, imputed.mean(axis=0), imputed.std(axis=0, ddof=1))
