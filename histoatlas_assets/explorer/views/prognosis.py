"""The prognosis page: the gain of a feature family over the clinical variables, on held-out patients."""

from typing import Any

import polars as pl
from starlette.requests import Request
from starlette.responses import Response

from histoatlas_assets.explorer.pages import build_url, get_cohort_labels, get_query_choice, get_results, render_page
from histoatlas_assets.queries.snapshot import ResultsSnapshot
from histoatlas_assets.reporting import formatting
from histoatlas_assets.reporting.chart_builders import (
    PlotRow,
    build_estimate_row,
    label_quantile_curves,
    plot_intervals,
    plot_roc_curves,
    plot_survival_curves,
)
from histoatlas_assets.reporting.chart_data import ACCENT, GREY, AxisOptions, Chart
from histoatlas_core.statistics.inference.findings import sort_by_evidence

_SPLITS = {name: formatting.SPLIT_LABELS[name] for name in ("test", "external")}
_MAX_ROC_CURVES = 4


def _read_table(results: ResultsSnapshot, name: str) -> pl.DataFrame | None:
    return results.read_partitioned_table(results.paths.get_prognosis_directory(name))


def _read_rows(results: ResultsSnapshot, table_name: str, **filters: str) -> list[dict[str, Any]]:
    table = _read_table(results, table_name)
    return [] if table is None else table.filter(**filters).to_dicts()


def _build_metric_row(label: str, metric: dict[str, Any], column: str, colour: str = ACCENT) -> PlotRow:
    estimate = [metric[column], metric[f"{column}_low"], metric[f"{column}_high"]]
    return build_estimate_row(label, estimate, colour, missing_note=metric["status"])


def _plot_gains(metrics: pl.DataFrame) -> Chart:
    rows = []
    for metric in metrics.to_dicts():
        label = f"{formatting.OUTCOME_LABELS[metric['target']]} · {formatting.METRIC_LABELS[metric['metric']]}"
        row = _build_metric_row(label, metric, "gain")
        note = "no feature was selected" if metric["n_chosen"] == 0 else row.note
        rows.append(row._replace(note=formatting.append_convergence_warning(note, metric)))
    return plot_intervals(rows, AxisOptions("Gain over the clinical variables alone"), 0)


def _plot_scores(metrics: list[dict[str, Any]]) -> Chart:
    rows = [
        _build_metric_row(f"{formatting.METRIC_LABELS[metric['metric']]}, {label}", metric, column, colour)
        for metric in metrics
        for column, label, colour in (("clinical", "clinical", GREY), ("combined", "with the features", ACCENT))
    ]
    return plot_intervals(rows, AxisOptions("Score", limits=(0, 1)), 0.5)


def _build_coefficient_row(term: dict[str, Any]) -> PlotRow:
    label, estimate = formatting.format_feature_name(term["term"]), [term["effect"], term["ci_low"], term["ci_high"]]
    if term["clinical"]:
        return build_estimate_row(formatting.to_sentence_case(label), estimate, GREY, None, term["status"])
    return build_estimate_row(label, estimate, ACCENT, build_url("/feature", name=term["term"]), term["status"])


def _plot_coefficients(terms: list[dict[str, Any]]) -> Chart | None:
    if not terms:
        return None
    x = AxisOptions(formatting.get_effect_label(terms[0]["effect_name"]), log=True)
    return plot_intervals([_build_coefficient_row(term) for term in terms], x, 1, {"Feature": ACCENT, "Clinical": GREY})


def _build_cutpoint_panel(request: Request, filters: dict[str, str], split: str) -> dict[str, Any] | None:
    """Order the features by their p-value in training, so that the held-out data do not influence the selection."""
    results = get_results(request)
    training_rows = _read_rows(results, "cutpoints", **filters, split="train", status="ok")
    training_rows.sort(key=lambda row: row["p_value"])
    features = {row["feature"]: formatting.format_feature_name(row["feature"]) for row in training_rows}
    if not features:
        return None
    filters = filters | {"feature": get_query_choice(request, "feature", features), "split": split}
    curves = label_quantile_curves(_read_rows(results, "curves", **filters))
    return {
        "features": features,
        "feature": filters["feature"],
        "test": next(iter(_read_rows(results, "cutpoints", **filters)), None),
        "chart": plot_survival_curves(curves, formatting.OUTCOME_LABELS[filters["target"]]) if curves else None,
    }


def _plot_single_feature_roc(results: ResultsSnapshot, filters: dict[str, str], split: str) -> Chart | None:
    development_rows = _read_rows(results, "roc", **filters, split="development", status="ok")
    rows = sorted(development_rows, key=lambda row: row["p_value"])[:_MAX_ROC_CURVES]
    if split == "external":
        external = {row["feature"]: row for row in _read_rows(results, "roc", **filters, split=split, status="ok")}
        rows = [external[row["feature"]] for row in rows if row["feature"] in external]
    curves = {
        f"{formatting.format_feature_name(row['feature'])}, AUC {row['auc']:.2f}": (row["fpr"], row["tpr"])
        for row in rows
    }
    return plot_roc_curves(curves) if curves else None


def _list_clinical_associations(results: ResultsSnapshot, cancer_type: str) -> list[dict[str, Any]]:
    """List the strongest feature association of each clinical variable."""
    if (tests := _read_table(results, "clinical")) is None:
        return []
    ranked = sort_by_evidence(tests.lazy().filter(cancer_type=cancer_type, status="ok"))
    return ranked.unique("target", keep="first", maintain_order=True).collect().to_dicts()


def render_prognosis_page(request: Request) -> Response:
    results = get_results(request)
    metrics = _read_table(results, "metrics")
    if metrics is None or metrics.is_empty():
        return render_page(request, "prognosis.html", tab="Models", metrics=None)
    cancer_types = get_cohort_labels(metrics["cancer_type"])
    cancer_type = get_query_choice(request, "cancer_type", cancer_types)
    metrics = metrics.filter(cancer_type=cancer_type)
    splits = {name: label for name, label in _SPLITS.items() if name in metrics["split"]}
    split = get_query_choice(request, "split", splits)
    metrics = metrics.filter(split=split)
    targets = {name: label for name, label in formatting.OUTCOME_LABELS.items() if name in metrics["target"]}
    target = get_query_choice(request, "target", targets)
    families = {name: formatting.format_family_name(name) for name in metrics["family"]}
    family = get_query_choice(request, "family", families)
    filters = {"cancer_type": cancer_type, "target": target}
    model_metrics = metrics.filter(**filters, family=family).to_dicts()
    roc_curves = {
        f"{label}, AUC {row[column]:.2f}": (row[f"{column}_fpr"], row[f"{column}_tpr"])
        for row in model_metrics
        for column, label in (("clinical", "Clinical"), ("combined", "With the features"))
        if row[f"{column}_fpr"]
    }
    return render_page(
        request,
        "prognosis.html",
        tab="Models",
        metrics=model_metrics,
        select_fields=[
            ("cancer_type", "Cancer type", cancer_types, cancer_type),
            ("target", "Outcome", targets, target),
            ("family", "Features", families, family),
            ("split", "Scored on", splits, split),
        ],
        outcome=targets[target],
        split=split,
        gains=_plot_gains(metrics.filter(family=family)),
        scores=_plot_scores(model_metrics),
        roc=plot_roc_curves(roc_curves) if roc_curves else None,
        coefficients=_plot_coefficients(_read_rows(results, "coefficients", **filters, family=family, split=split)),
        cutpoint=_build_cutpoint_panel(request, filters, split),
        clinical_tests=_list_clinical_associations(results, cancer_type),
        single_feature_roc=_plot_single_feature_roc(results, filters, split),
    )
