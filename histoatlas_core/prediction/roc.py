"""ROC curves, their areas (AUC) and DeLong's (1988) confidence intervals.

Higher scores indicate the positive class, and a tie counts as one half. The AUC is NaN if any score is NaN or a class
is empty.
"""

from typing import NamedTuple

import numpy as np
import polars as pl
from scipy.special import ndtri

from histoatlas_core.array_types import BoolArray, Float64Array


class IntervalEstimate(NamedTuple):
    value: float
    low: float
    high: float


def compute_auc(scores: Float64Array, positive: BoolArray) -> float:
    """Return the probability that a positive case has a higher score than a negative one."""
    return float(_compute_placements(scores, positive)[0].mean())


def compute_delong_interval(
    scores: Float64Array, positive: BoolArray, level: float = 0.95, folds: int = 1
) -> IntervalEstimate:
    """Return the AUC and its confidence interval, clipped to [0, 1].

    ``folds`` is the number of cross-validation folds behind the scores. Such scores are dependent, because each case
    trained the other folds' models, so their variance is inflated as in Nadeau and Bengio (2003).
    """
    inflation = 1 + folds / (folds - 1) if folds > 1 else 1
    return _compute_interval(_compute_placements(scores, positive), level, lower_limit=0, inflation=inflation)


def compute_delong_difference(
    scores: Float64Array, baseline: Float64Array, positive: BoolArray, level: float = 0.95
) -> IntervalEstimate:
    """Return the AUC of ``scores`` minus that of ``baseline`` on the same cases, with its confidence interval."""
    differences = map(
        np.subtract, _compute_placements(scores, positive), _compute_placements(baseline, positive), strict=True
    )
    return _compute_interval(list(differences), level, lower_limit=-1)


def compute_roc_curve(scores: Float64Array, positive: BoolArray) -> pl.DataFrame:
    """Return ``threshold``, ``sensitivity`` and ``specificity`` at infinity and at each distinct score, descending."""
    from sklearn.metrics import confusion_matrix_at_thresholds

    true_negatives, _, false_negatives, _, thresholds = confusion_matrix_at_thresholds(positive, scores)
    return pl.DataFrame(
        {
            "threshold": np.append(np.inf, thresholds),
            "sensitivity": np.append(0, 1 - false_negatives / positive.sum()),
            "specificity": np.append(1, true_negatives / (~positive).sum()),
        }
    )


def compute_roc_vertices(scores: Float64Array, positive: BoolArray) -> dict[str, list[float]]:
    """Return ``fpr`` and ``tpr`` without the interior points of horizontal and vertical segments."""
    points = compute_roc_curve(scores, positive)
    fpr = 1 - points["specificity"].to_numpy()
    tpr = points["sensitivity"].to_numpy()
    is_vertex = np.concatenate(([True], (fpr[2:] != fpr[:-2]) & (tpr[2:] != tpr[:-2]), [True]))
    return {"fpr": fpr[is_vertex].tolist(), "tpr": tpr[is_vertex].tolist()}


def find_youden_threshold(scores: Float64Array, positive: BoolArray) -> float:
    """Return the midpoint between the highest score that maximises Youden's J and the next lower score."""
    thresholds, sensitivity, specificity = compute_roc_curve(scores, positive)[1:].to_numpy().T
    best = (sensitivity + specificity).round(12).argmax()
    return float(thresholds[best : best + 2].mean())


def _compute_placements(scores: Float64Array, positive: BoolArray) -> list[Float64Array]:
    """Return DeLong's placement values of the positive cases and of the negative cases.

    A placement value is the fraction of the other class against which a case is ranked correctly.
    """
    if np.isnan(scores).any() or positive.all() or not positive.any():
        return [np.array([np.nan])] * 2

    def compute_fraction_below(mask: BoolArray) -> Float64Array:
        others = np.sort(scores[~mask])
        return (others.searchsorted(scores[mask]) + others.searchsorted(scores[mask], "right")) / (2 * len(others))

    return [compute_fraction_below(positive), 1 - compute_fraction_below(~positive)]


def _compute_interval(
    placements: list[Float64Array], level: float, lower_limit: float, inflation: float = 1
) -> IntervalEstimate:
    value = placements[0].mean()
    variance = sum(
        class_placements.var(ddof=1) / len(class_placements) if len(class_placements) > 1 else np.nan
        for class_placements in placements
    )
    half_width = ndtri((1 + level) / 2) * np.sqrt(inflation * variance)
    return IntervalEstimate(float(value), *np.clip([value - half_width, value + half_width], lower_limit, 1).tolist())
