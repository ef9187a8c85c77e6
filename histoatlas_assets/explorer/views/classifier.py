"""The classifier page: the performance of each model, and the selected features."""

import polars as pl
from starlette.requests import Request
from starlette.responses import Response

from histoatlas_assets.explorer.pages import get_results, render_page
from histoatlas_assets.reporting.chart_builders import build_estimate_row, plot_intervals, plot_roc_curves
from histoatlas_assets.reporting.chart_data import ACCENT, GREY, AxisOptions, Chart
from histoatlas_assets.reporting.formatting import CLASSIFIER_LABELS, SPLIT_LABELS

_SPLIT_COLOURS = {"cv": GREY, "external": ACCENT}
_MAX_FEATURES = 8


def _plot_model_roc_curves(roc_points: pl.DataFrame, metrics: pl.DataFrame) -> Chart:
    curves = {}
    for model, auc in metrics.drop_nulls("auc")["model", "auc"].iter_rows():
        points = roc_points.filter(model=model)
        curves[f"{CLASSIFIER_LABELS[model]}, AUC {auc:.2f}"] = (1 - points["specificity"], points["sensitivity"])
    return plot_roc_curves(curves)


def render_classifier_page(request: Request) -> Response:
    results = get_results(request)
    metrics, roc_points, features = (
        results.read_table(results.paths.get_classifier_table(name)) for name in ("metrics", "roc", "features")
    )
    if metrics is None or roc_points is None or features is None or metrics.is_empty():
        return render_page(request, "classifier.html", tab="Models", metrics=None, has_predictions=metrics is not None)
    splits = [split for split in _SPLIT_COLOURS if split in metrics["split"]]
    auc_rows = [
        build_estimate_row(CLASSIFIER_LABELS[model], estimate, _SPLIT_COLOURS[split])
        for model, split, *estimate in metrics["model", "split", "auc", "ci_low", "ci_high"].iter_rows()
    ]
    legend = {SPLIT_LABELS[split]: _SPLIT_COLOURS[split] for split in splits}
    labelled = metrics.with_columns(pl.col("model").replace(CLASSIFIER_LABELS), pl.col("split").replace(SPLIT_LABELS))
    return render_page(
        request,
        "classifier.html",
        tab="Models",
        measures=results.get_measures("classifier"),
        metrics=labelled.to_dicts(),
        roc_charts={
            SPLIT_LABELS[split]: _plot_model_roc_curves(roc_points.filter(split=split), metrics.filter(split=split))
            for split in splits
        },
        auc_chart=plot_intervals(auc_rows, AxisOptions("Area under the ROC curve"), 0.5, legend),
        features=features.drop_nulls("mrmr_rank").sort("mrmr_rank").head(_MAX_FEATURES).to_dicts(),
    )
