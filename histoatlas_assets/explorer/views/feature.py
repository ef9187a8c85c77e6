"""The feature list, and the page of one feature: its definition, distribution, associations and extreme slides."""

from typing import Any

import polars as pl
from starlette.requests import Request
from starlette.responses import Response

from histoatlas_assets.explorer.association_charts import MODEL_CHOICES, plot_forest, to_linked_rows
from histoatlas_assets.explorer.pages import (
    RUN_COMMAND,
    build_search_filter,
    get_cohort_labels,
    get_pagination,
    get_query_choice,
    get_results,
    render_empty_page,
    render_page,
)
from histoatlas_assets.explorer.patient_charts import format_axis_label
from histoatlas_assets.queries.associations import (
    build_model_filter,
    count_findings_by_feature,
    get_q_threshold,
    load_tests,
)
from histoatlas_assets.queries.patients import (
    build_cancer_type_filter,
    count_patients_by_feature,
    find_extreme_patients,
    get_feature_definition,
    load_patients_with_feature,
)
from histoatlas_assets.queries.snapshot import ResultsSnapshot
from histoatlas_assets.reporting import formatting
from histoatlas_assets.reporting.chart_builders import plot_histogram
from histoatlas_assets.reporting.chart_data import AxisOptions
from histoatlas_core.cohort.selection import POOLED_COHORT
from histoatlas_core.statistics.inference.findings import sort_by_evidence

_TAB = "Features"
_MAX_FINDINGS, _MAX_NULL_REASONS = 8, 3


def render_feature_list(request: Request) -> Response:
    results = get_results(request)
    if (definitions := results.read_table(results.paths.feature_definitions)) is None:
        message = "Measure them on the slides, or set a feature table in [tables] in histoatlas.toml, and run:"
        return render_empty_page(request, _TAB, "There are no features yet", message, f"{RUN_COMMAND} --only features")
    families = {"": "Any"} | {name: formatting.format_family_name(name) for name in definitions["family"]}
    family = get_query_choice(request, "family", families)
    matches = definitions.filter(build_search_filter(request, ["feature", "description"]))
    if family:
        matches = matches.filter(family=family)
    pagination = get_pagination(request, matches.height)
    rows = pagination.get_rows(matches)
    patient_counts, finding_counts = count_patients_by_feature(results), count_findings_by_feature(results)
    for row in rows:
        if row["feature"] in patient_counts:
            row |= {"patients": patient_counts[row["feature"]], "findings": finding_counts.get(row["feature"], 0)}
    return render_page(
        request, "features.html", tab=_TAB, features=rows, families=families, family=family, pagination=pagination
    )


def _build_forest_panel(request: Request, tests: pl.DataFrame) -> dict[str, Any] | None:
    """Build the forest plot of one target and model across cancer types, with the options of its two selects."""
    distinct_targets = tests.select("analysis", "target_set", "target").unique(maintain_order=True).to_dicts()
    targets = {"/".join(row.values()): row for row in distinct_targets}
    if not targets:
        return None
    target = get_query_choice(request, "against", targets)
    model = get_query_choice(request, "model", MODEL_CHOICES)
    selected = tests.filter(build_model_filter(model), **targets[target])
    tests_by_type = {test["cancer_type"]: test for test in selected.to_dicts()}
    labels = get_cohort_labels(tests_by_type)
    return {
        "chart": plot_forest([tests_by_type[name] for name in labels], labels.values()),
        "targets": {
            key: formatting.format_target(row) + (", RMST" if row["analysis"] == "rmst" else "")
            for key, row in targets.items()
        },
        "target": target,
        "models": MODEL_CHOICES,
        "model": model,
    }


def _count_null_reasons(results: ResultsSnapshot, feature: str) -> list[tuple[Any, ...]]:
    if (nulls := results.read_table(results.paths.null_features)) is None:
        return []
    return nulls.filter(feature=feature)["reason"].value_counts(sort=True).head(_MAX_NULL_REASONS).rows()


def _get_site_effect(results: ResultsSnapshot, feature: str, cancer_type: str) -> dict[str, Any] | None:
    if (site_effects := results.read_table(results.paths.site_effects)) is None:
        return None
    return next(site_effects.filter(feature=feature, cancer_type=cancer_type).iter_rows(named=True), None)


def render_feature_page(request: Request) -> Response:
    results, name = get_results(request), request.query_params.get("name", "")
    if (definition := get_feature_definition(results, name)) is None:
        message = f"“{name}” is not among this study's features. Search for it under Features."
        return render_empty_page(request, _TAB, "This study has no such feature", message, status=404)
    if (patients := load_patients_with_feature(results, name)) is None:
        message = "The cohort does not have this feature: the cohort has not been built yet, or a dry run omitted it."
        return render_empty_page(request, _TAB, formatting.format_feature_name(name), message, RUN_COMMAND)
    cohorts = patients["cancer_type"].unique().to_list()
    cancer_types = get_cohort_labels(cohorts if len(cohorts) == 1 else [*cohorts, POOLED_COHORT])
    cancer_type = get_query_choice(request, "cancer_type", cancer_types)
    patients = patients.filter(build_cancer_type_filter(cancer_type))
    values = patients["value"].drop_nulls()
    tests = pl.concat(
        (load_tests(results, analysis).filter(feature=name) for analysis in formatting.FEATURE_ANALYSES),
        how="diagonal_relaxed",
    )
    findings = tests.filter("is_finding", pl.col("analysis") != "rmst", cancer_type=cancer_type)
    x = AxisOptions(format_axis_label(results, name))
    return render_page(
        request,
        "feature.html",
        tab=_TAB,
        feature=definition,
        cancer_types=cancer_types,
        cancer_type=cancer_type,
        patient_count=patients.height,
        measured_count=values.len(),
        quartiles=[values.quantile(quantile, "linear") for quantile in (0.25, 0.5, 0.75)],
        null_reasons=_count_null_reasons(results, name),
        site_effect=_get_site_effect(results, name, cancer_type),
        distribution=plot_histogram(values, x, "Patients") if values.len() else None,
        forest=_build_forest_panel(request, tests),
        findings=to_linked_rows(sort_by_evidence(findings.lazy()).head(_MAX_FINDINGS).collect()),
        q_threshold=get_q_threshold(results, "cox"),
        extremes=find_extreme_patients(patients),
    )
