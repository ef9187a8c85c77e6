"""Univariate feature tests, and minimum-redundancy maximum-relevance (mRMR) feature selection."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from histoatlas_core.array_types import BoolArray, Float64Array, IndexArray
from histoatlas_core.prediction.classifier.fitted import FittedClassifier
from histoatlas_core.statistics.inference.results import MIN_P_VALUE, adjust_benjamini_hochberg

FEATURE_SCHEMA = pl.Schema(
    {"feature": pl.String(), "n": pl.Int64()}
    | dict.fromkeys(("median_positive", "median_negative", "auc", "p_value", "q_value"), pl.Float64())
    | dict.fromkeys(("mrmr_rank", "folds_selected"), pl.Int64())
)


def select_mrmr_features(z_scores: Float64Array, positive: BoolArray, count: int) -> IndexArray:
    """Greedily select ``count`` columns, and return their indices in order of selection.

    Each maximises its Gaussian mutual information with the label minus its mean mutual information with the columns
    already selected.
    """

    def compute_mutual_information(other: Float64Array) -> Float64Array:
        r = z_scores.T @ (other - other.mean()) / (other.std(ddof=1) * (len(other) - 1))
        return np.asarray(-0.5 * np.log(np.maximum(1 - r**2, 1e-15)))

    relevance = compute_mutual_information(positive.astype(float))
    redundancy = np.zeros(z_scores.shape[1])
    selected: list[int] = []
    while len(selected) < min(count, len(relevance)):
        scores = relevance - redundancy / max(len(selected), 1)
        scores[selected] = -np.inf
        selected.append(int(scores.argmax()))
        redundancy += compute_mutual_information(z_scores[:, selected[-1]])
    return np.array(selected, np.intp)


def describe_features(
    names: Sequence[str], values: Float64Array, positive: BoolArray, models: Sequence[FittedClassifier]
) -> pl.DataFrame:
    """Return each feature's Mann-Whitney test on its non-missing values, and its selection by each model.

    ``models`` has the model of each fold, then the final model.
    """
    from scipy.stats import mannwhitneyu

    *fold_selections, final_selection = (model.scaling.columns[model.margins.selected].tolist() for model in models)
    rows = []
    for index, (name, feature) in enumerate(zip(names, values.T, strict=True)):
        cases, controls = (feature[mask & np.isfinite(feature)] for mask in (positive, ~positive))
        row: dict[str, object] = {
            "feature": name,
            "n": len(cases) + len(controls),
            "mrmr_rank": final_selection.index(index) + 1 if index in final_selection else None,
            "folds_selected": sum(index in selection for selection in fold_selections),
        }
        if len(cases) and len(controls):
            row |= {"median_positive": np.median(cases), "median_negative": np.median(controls)}
            if np.nanmin(feature) < np.nanmax(feature):
                u, p_value = mannwhitneyu(cases, controls)
                row |= {"auc": u / (len(cases) * len(controls)), "p_value": max(p_value, MIN_P_VALUE)}
        rows.append(row)
    return pl.DataFrame(rows, FEATURE_SCHEMA).with_columns(q_value=adjust_benjamini_hochberg(pl.col("p_value")))
