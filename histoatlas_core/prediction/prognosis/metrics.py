"""Performance of two risk scores on the same held-out patients, and the gain of the second over the first."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from histoatlas_core.array_types import BoolArray, Float32Array, Float64Array
from histoatlas_core.prediction.prognosis.outcomes import Outcome
from histoatlas_core.prediction.roc import compute_delong_difference, compute_delong_interval, compute_roc_vertices
from histoatlas_core.statistics.inference.config import AssociationConfig
from histoatlas_core.statistics.inference.resampling import StratifiedResampler, compute_percentile_interval
from histoatlas_core.statistics.inference.status import EstimateStatus
from histoatlas_core.statistics.survival.kaplan_meier import fit_kaplan_meier

PROGNOSIS_MODELS = ("clinical", "combined")
ESTIMATE_COLUMNS = tuple(f"{name}{suffix}" for name in (*PROGNOSIS_MODELS, "gain") for suffix in ("", "_low", "_high"))


def get_metric_names(outcome: Outcome) -> tuple[str, str]:
    return ("auc", "accuracy") if outcome.time_days is None else ("c_index", "auc")


def compare_risk_scores(
    scores: Float64Array, outcome: Outcome, horizon_days: float, config: AssociationConfig
) -> Iterator[dict[str, Any]]:
    """Yield one result row per name in ``get_metric_names``.

    ``scores`` has shape (2, patients), and holds log odds for a binary outcome.
    """
    events, times = outcome.events, outcome.time_days
    resamples = StratifiedResampler(np.zeros(len(events), np.intp), config.seed).draw_bootstrap_counts(
        config.bootstraps
    )
    counts = np.vstack([np.ones(len(events)), resamples], dtype=np.float32)
    if times is None:
        level = 1 - config.alpha
        aucs = [
            *(compute_delong_interval(score, events, level) for score in scores),
            compute_delong_difference(scores[1], scores[0], events, level),
        ]
        vertices = {
            model: compute_roc_vertices(score, events) for model, score in zip(PROGNOSIS_MODELS, scores, strict=True)
        }
        curves = {f"{model}_{axis}": values for model in PROGNOSIS_MODELS for axis, values in vertices[model].items()}
        yield _build_metric_row([value for auc in aucs for value in auc]) | curves
        yield _summarize_bootstrap(((scores > 0) == events) @ counts.T / len(events), config)
        return
    is_comparable = (times > times[events, None]) | ((times == times[events, None]) & ~events)
    yield _summarize_bootstrap(_compute_concordance(scores, events, is_comparable.astype(np.float32), counts), config)
    # Uno et al. (2007): events by the horizon against follow-up past it, with inverse censoring weights.
    is_case = events & (times <= horizon_days)
    censoring = fit_kaplan_meier(times, ~events)
    uncensored_probability = np.append(1, censoring.survival)[np.searchsorted(censoring.time_days, times[is_case])]
    pairs = np.outer(1 / uncensored_probability, times > horizon_days).astype(np.float32)
    yield _summarize_bootstrap(_compute_concordance(scores, is_case, pairs, counts), config) | {
        "horizon_days": horizon_days
    }


def _compute_concordance(
    scores: Float64Array, is_case: BoolArray, pairs: Float32Array, counts: Float32Array
) -> Float64Array:
    """Return the weighted fraction of ``pairs`` (cases, patients) in which the case has the higher score.

    A tie counts as one half. The result has shape (models, resamples).
    """

    def sum_pair_weights(weights: Float32Array) -> Float64Array:
        return np.asarray((counts[:, is_case] @ weights * counts).sum(axis=1, dtype=float))

    wins = [sum_pair_weights(pairs * np.sign(score[is_case, None] - score).astype(np.float32)) for score in scores]
    with np.errstate(invalid="ignore"):
        return np.asarray(0.5 + 0.5 * np.array(wins) / sum_pair_weights(pairs))


def _summarize_bootstrap(values: Float64Array, config: AssociationConfig) -> dict[str, Any]:
    """Return estimates and intervals from ``values`` (models, resamples), whose first column is the observed sample."""
    values = np.vstack([values, values[1] - values[0]])
    if np.isnan(values[:, 0]).any():
        return {"status": EstimateStatus.few_events.value}
    interval = compute_percentile_interval(values[:, 1:].astype(np.float32), config.alpha)
    return _build_metric_row(np.vstack([values[:, 0], interval]).T.ravel().tolist())


def _build_metric_row(values: list[Any]) -> dict[str, Any]:
    return dict(zip(ESTIMATE_COLUMNS, map(float, values), strict=True)) | {"status": EstimateStatus.ok.value}
