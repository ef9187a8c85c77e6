"""Cross-validated and external predictions, and their performance metrics."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from histoatlas_core.array_types import BoolArray, Float64Array
from histoatlas_core.prediction.classifier.fitted import CLASSIFIER_MODELS, FittedClassifier
from histoatlas_core.prediction.roc import compute_auc, compute_delong_interval, compute_roc_curve

SPLITS = ("cv", "external")
_KEY_SCHEMA = {"model": pl.String(), "split": pl.String()}
METRICS_SCHEMA = pl.Schema(
    _KEY_SCHEMA
    | dict.fromkeys(("n", "n_positive"), pl.Int64())
    | dict.fromkeys(("auc", "ci_low", "ci_high", "fold_auc_mean", "fold_auc_sd"), pl.Float64())
    | dict.fromkeys(("sensitivity", "specificity", "youden"), pl.Float64())
)
ROC_SCHEMA = pl.Schema(_KEY_SCHEMA | dict.fromkeys(("threshold", "sensitivity", "specificity"), pl.Float64()))


def build_training_masks(cases: pl.DataFrame) -> list[BoolArray]:
    """Return the mask of training rows for each fold's model, followed by that of the final model.

    In ``cases``, ``split`` is ``cv`` on the one row that represents each training patient, and ``fold`` is that
    patient's one-based fold on all of their rows.
    """
    training = (cases["split"] == "cv").to_numpy()
    folds = cases["fold"].fill_null(0).to_numpy()
    return [*(training & (folds != fold) for fold in range(1, folds.max() + 1)), training]


def predict_cases(
    cases: pl.DataFrame, models: Sequence[FittedClassifier], values: Sequence[Float64Array]
) -> pl.DataFrame:
    """Return ``cases`` once per entry of ``CLASSIFIER_MODELS``, with its ``score`` and predicted class (``called``).

    ``models`` is in the order of ``build_training_masks``, and ``values`` has each model's feature matrix for all rows.
    Each row is scored by a model that was not trained on its patient.
    """
    model_indices = cases["fold"].fill_null(len(models)).to_numpy() - 1
    scores, thresholds = np.empty((2, len(CLASSIFIER_MODELS), cases.height))
    for index, (model, model_values) in enumerate(zip(models, values, strict=True)):
        rows = model_indices == index
        scores[:, rows] = model.predict_scores(model_values[rows])
        thresholds[:, rows] = model.decision_thresholds[:, None]
    return pl.concat(
        cases.with_columns(model=pl.lit(name), score=pl.Series(model_scores, nan_to_null=True)).with_columns(
            called=pl.col("score") >= pl.Series(model_thresholds)
        )
        for name, model_scores, model_thresholds in zip(CLASSIFIER_MODELS, scores, thresholds, strict=True)
    )


def evaluate_predictions(predictions: pl.DataFrame) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Return the metrics and ROC curves of each model on each split, with the column ``positive`` as ground truth."""
    scored = predictions.filter(pl.col("split").is_in(SPLITS)).drop_nulls(["positive", "score"])
    rows = []
    curves = [pl.DataFrame(schema=ROC_SCHEMA)]
    for (split, model), part in scored.sort("split", maintain_order=True).group_by(
        "split", "model", maintain_order=True
    ):
        scores = part["score"].to_numpy()
        positive = part["positive"].to_numpy()
        fold_aucs = [
            compute_auc(fold_part["score"].to_numpy(), fold_part["positive"].to_numpy())
            for fold_part in part.partition_by("fold")
        ]
        auc = compute_delong_interval(scores, positive, folds=len(fold_aucs))
        sensitivity, specificity = part.select(
            sensitivity=pl.col("called").filter("positive").mean(),
            specificity=(~pl.col("called")).filter(~pl.col("positive")).mean(),
        ).row(0)
        rows.append(
            [model, split, part.height, int(positive.sum()), *auc]
            + ([np.mean(fold_aucs), np.std(fold_aucs, ddof=1)] if split == "cv" else [None, None])
            + [sensitivity, specificity, None]
        )
        if positive.any() and not positive.all():
            curves.append(compute_roc_curve(scores, positive).with_columns(model=pl.lit(model), split=pl.lit(split)))
    metrics = pl.DataFrame(rows, METRICS_SCHEMA, orient="row").fill_nan(None)
    curve = pl.concat(curves, how="diagonal")
    return metrics.with_columns(youden=pl.col("sensitivity") + pl.col("specificity") - 1), curve
