"""The transport page: the gain of a feature block over its baseline, on increasingly strict held-out splits."""

from collections.abc import Iterable
from dataclasses import replace

import polars as pl
from starlette.requests import Request
from starlette.responses import Response

from histoatlas_assets.explorer.pages import get_query_choice, get_results, render_page
from histoatlas_assets.reporting.chart_builders import build_estimate_row, plot_intervals, plot_roc_curves
from histoatlas_assets.reporting.chart_data import (
    ACCENT,
    VERMILION,
    AxisOptions,
    Chart,
    build_mark,
    get_categorical_colour,
)
from histoatlas_assets.reporting.formatting import SPLIT_LABELS, to_sentence_case


def _plot_contrasts(contrasts: pl.DataFrame, labels: Iterable[str], axis_label: str) -> Chart:
    estimates = contrasts["effect", "ci_low", "ci_high"].iter_rows()
    rows = [build_estimate_row(label, estimate) for label, estimate in zip(labels, estimates, strict=True)]
    thresholds = build_mark("ticks", VERMILION, contrasts["threshold"], range(contrasts.height), size_px=18)
    legend = {"Estimate": ACCENT, "Threshold": VERMILION}
    chart = plot_intervals(rows, AxisOptions(axis_label), 0, legend, [thresholds])
    return replace(chart, height_px=max(chart.height_px, 260))


def render_transport_page(request: Request) -> Response:
    results = get_results(request)
    decision = results.read_json(results.paths.transport_verdict)
    metrics, contrasts, conditions, roc_points = (
        results.read_table(results.paths.get_transport_table(name))
        for name in ("metrics", "contrasts", "conditions", "roc")
    )
    if not decision or metrics is None or contrasts is None or conditions is None or roc_points is None:
        return render_page(request, "transport.html", tab="Models", decision=None)
    splits = {name: SPLIT_LABELS[name] for name in metrics["split"]}
    split = get_query_choice(request, "split", splits, next(reversed(splits), None))
    curves, auc_rows = {}, []
    scored = metrics.filter(split=split).drop_nulls("auc")["representation", "auc", "ci_low", "ci_high"]
    for index, (representation, *estimate) in enumerate(scored.iter_rows()):
        label, points = to_sentence_case(representation), roc_points.filter(split=split, representation=representation)
        curves[label] = (points["fpr"], points["tpr"])
        auc_rows.append(build_estimate_row(label, estimate, get_categorical_colour(index)))
    gains, others = contrasts.filter(contrast="gain"), contrasts.filter(pl.col("contrast") != "gain")
    other_labels = [f"{SPLIT_LABELS[name]}: {text}" for name, text in others["split", "description"].iter_rows()]
    return render_page(
        request,
        "transport.html",
        tab="Models",
        decision=decision,
        conditions=conditions.to_dicts(),
        gains=_plot_contrasts(gains, (SPLIT_LABELS[name] for name in gains["split"]), "Gain in AUC over the baseline"),
        other_contrasts=_plot_contrasts(others, other_labels, "Difference in AUC") if others.height else None,
        auc_chart=plot_intervals(auc_rows, AxisOptions("Area under the ROC curve"), 0.5),
        splits=splits,
        split=split,
        roc=plot_roc_curves(curves),
    )
