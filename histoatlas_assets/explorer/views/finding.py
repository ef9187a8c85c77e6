"""The page of one hypothesis: its patient-level data, its three models and the slides with extreme values."""

from dataclasses import replace
from typing import NamedTuple

import polars as pl
from starlette.requests import Request
from starlette.responses import Response

from histoatlas_assets.explorer.association_charts import (
    AssociationRow,
    build_finding_url,
    plot_enrichment_scores,
    to_linked_rows,
)
from histoatlas_assets.explorer.pages import build_url, get_query_choice, get_results, render_empty_page, render_page
from histoatlas_assets.explorer.patient_charts import (
    PATIENT_TOOLTIP,
    SLIDE_LINK,
    format_axis_label,
    plot_cluster_survival,
)
from histoatlas_assets.explorer.views.cluster import build_cluster_url
from histoatlas_assets.queries.associations import load_tests
from histoatlas_assets.queries.patients import (
    build_cancer_type_filter,
    find_extreme_patients,
    load_patients_with_feature,
    load_target_values,
)
from histoatlas_assets.queries.snapshot import ResultsSnapshot
from histoatlas_assets.reporting import chart_builders, formatting
from histoatlas_assets.reporting.chart_data import ACCENT, BLUE, GREY, AxisOptions, Chart, build_chart
from histoatlas_core.cohort.covariates import build_design
from histoatlas_core.cohort.selection import POOLED_COHORT
from histoatlas_core.statistics.inference.findings import HYPOTHESIS_COLUMNS
from histoatlas_core.statistics.survival.quantile_groups import build_quantile_curves

_SPLITS = {"median": "Median", "quartile": "Quartiles"}
_ALTERNATIVE_ANALYSES = {"cox": "rmst", "rmst": "cox"}
_POOLED_NOTE = " The chart mixes the cancer types; the test compares patients only within their own type."


class CaptionedChart(NamedTuple):
    title: str
    chart: Chart | None
    caption: str


def _describe_effect(test: AssociationRow) -> str:
    sentences = [f"{test['cluster_name']}."] if "cluster_name" in test else []
    if direction := formatting.format_direction(test):
        sentences.append(f"As estimated, the feature is {direction}.")
    if test.get("horizon_days"):
        sentences.append(f"Survival is counted to day {test['horizon_days']:,.0f}.")
    return " ".join([*sentences, formatting.EFFECT_INTERPRETATIONS[test["analysis"]]])


def _load_tested_patients(results: ResultsSnapshot, test: AssociationRow, raw: bool = True) -> pl.DataFrame | None:
    """Load the test's cohort with the feature's ``value``, or return None if the feature is not in the cohort."""
    patients = load_patients_with_feature(results, test["feature"], raw)
    return None if patients is None else patients.filter(build_cancer_type_filter(test["cancer_type"]))


def _plot_split_survival(results: ResultsSnapshot, test: AssociationRow, split: str) -> Chart | None:
    """Recompute one feature's Kaplan-Meier curves, to avoid reading the stored table of all features."""
    patients = _load_tested_patients(results, test, raw=False)
    if patients is None or patients.is_empty():
        return None
    time_days, events = patients[f"{test['target']}_days", f"{test['target']}_event"].cast(pl.Float64).to_numpy().T
    table = build_quantile_curves(patients.select("value").to_numpy(), time_days, events, build_design(patients, ()))
    curves = chart_builders.label_quantile_curves(table.filter(split=split).to_dicts())
    return chart_builders.plot_survival_curves(curves, formatting.format_target(test)) if curves else None


def _plot_feature_against_target(results: ResultsSnapshot, test: AssociationRow) -> Chart | None:
    """Build a box plot for a categorical target, or a scatter plot for a numeric target."""
    patients = _load_tested_patients(results, test)
    target = load_target_values(results, test["analysis"], test["target_set"], test["target"])
    if patients is None or target is None:
        return None
    values, levels = target
    points = patients.drop_nulls("value").join(values, on="patient", validate="1:1", maintain_order="left")
    if points.is_empty():
        return None
    points = points.select(x="value", y="target", tooltip=PATIENT_TOOLTIP, link=SLIDE_LINK)
    label = format_axis_label(results, test["feature"])
    if levels is not None:
        group = pl.lit(pl.Series(levels)).gather(pl.col("y").cast(pl.Int64))
        return chart_builders.plot_boxes(points.with_columns(group=group), levels, label)
    mark = chart_builders.build_scatter_mark(points, ACCENT, points.height, 0.5)
    x = chart_builders.choose_axis_scale(points["x"], label)
    return build_chart([mark], x, AxisOptions(formatting.format_target(test)), 340)


def _plot_target_proportions(test: AssociationRow) -> Chart | None:
    members_with_target, member_count = test["n_members_with_target"], test["n_members"]
    if members_with_target is None:
        return None
    groups = (
        (test["feature"], members_with_target, member_count, BLUE),
        ("The rest", test["n_with_target"] - members_with_target, test["n"] - member_count, GREY),
    )
    rows = [
        chart_builders.PlotRow(label, count / total if total else None, note=f"{count:,} of {total:,}", colour=colour)
        for label, count, total, colour in groups
    ]
    x = AxisOptions(f"Patients with {formatting.format_target(test)}", percent=True)
    return replace(chart_builders.plot_bars(rows, x), height_px=140)


def _plot_gene_set_by_cluster(results: ResultsSnapshot, test: AssociationRow) -> Chart | None:
    tests = load_tests(results, "gsea").filter(**{name: test[name] for name in ("cancer_type", "target", "level")})
    rows = to_linked_rows(tests.filter(status="ok").sort("cluster"))
    return plot_enrichment_scores(rows, [row["feature"] for row in rows]) if rows else None


def _build_captioned_chart(request: Request, test: AssociationRow) -> CaptionedChart:
    results, is_pooled = get_results(request), test["cancer_type"] == POOLED_COHORT
    pooled_note = _POOLED_NOTE if is_pooled else ""
    match test["analysis"]:
        case "cox" | "rmst":
            chart = _plot_split_survival(results, test, get_query_choice(request, "split", _SPLITS))
            scope = " within each cancer type" if is_pooled else ""
            caption = f"Unadjusted, by the feature{scope}. A tick is a censored patient."
            return CaptionedChart("Kaplan-Meier curves", chart, caption)
        case "spearman":
            caption = "A dot is a patient, with raw values; the test uses their ranks."
            return CaptionedChart("The patients", _plot_feature_against_target(results, test), caption + pooled_note)
        case "categorical":
            caption = "A dot is a patient, with the raw value. A box spans the quartiles, around the median."
            return CaptionedChart("The patients", _plot_feature_against_target(results, test), caption + pooled_note)
        case "cluster_survival":
            chart = plot_cluster_survival(results, test["feature"], test["cancer_type"], test["target"])
            caption = "Unadjusted. A tick is a censored patient."
            return CaptionedChart("Kaplan-Meier curves", chart, caption + pooled_note)
        case "cluster_enrichment":
            return CaptionedChart("The patients", _plot_target_proportions(test), pooled_note)
    chart = _plot_gene_set_by_cluster(results, test)
    return CaptionedChart("This gene set in each cluster", chart, formatting.EFFECT_INTERPRETATIONS["gsea"])


def render_finding_page(request: Request) -> Response:
    results, query = get_results(request), request.query_params
    analysis = get_query_choice(request, "analysis", formatting.ANALYSIS_LABELS)
    tests = load_tests(results, analysis).filter(**{name: query.get(name, "") for name in HYPOTHESIS_COLUMNS})
    if analysis == "cluster_enrichment" and tests.height:
        tests = tests.filter(pl.col("group").fill_null("") == query.get("group", ""))
    if tests.is_empty():
        message = "The results may have changed since this link was created. Search for the test under Associations."
        return render_empty_page(request, "Associations", "This study has no such test", message, status=404)
    tests_by_model = {test["model"]: test for test in to_linked_rows(tests)}
    default_model = next(iter(tests.filter("is_most_adjusted")["model"]), None)
    test = tests_by_model[get_query_choice(request, "model", tests_by_model, default_model)]
    if analysis in formatting.FEATURE_ANALYSES:
        patients, subject_url = _load_tested_patients(results, test), build_url("/feature", name=test["feature"])
    else:
        patients, subject_url = None, build_cluster_url(test["feature"], test["cancer_type"])
    alternative = _ALTERNATIVE_ANALYSES.get(analysis)
    has_alternative = alternative and load_tests(results, alternative).height
    return render_page(
        request,
        "finding.html",
        tab="Associations",
        test=test,
        models=[tests_by_model[name] for name in formatting.MODEL_LABELS if name in tests_by_model],
        interpretation="" if test["effect"] is None else _describe_effect(test),
        figure=_build_captioned_chart(request, test),
        splits=_SPLITS if alternative else None,
        alternative_url=build_finding_url({**test, "analysis": alternative}) if has_alternative else None,
        subject_url=subject_url,
        extremes={} if patients is None else find_extreme_patients(patients),
    )
