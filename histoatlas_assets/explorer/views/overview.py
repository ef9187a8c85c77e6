"""The overview page: the cohort, the slide quality, the strongest findings and the UMAP embedding."""

from typing import Any

import polars as pl
from starlette.requests import Request
from starlette.responses import Response

from histoatlas_assets.explorer.association_charts import to_linked_rows
from histoatlas_assets.explorer.pages import (
    RUN_COMMAND,
    build_csv_response,
    build_url,
    get_query_choice,
    get_results,
    render_empty_page,
    render_page,
)
from histoatlas_assets.explorer.patient_charts import plot_embedding_by_group, plot_embedding_by_value
from histoatlas_assets.queries.associations import get_q_threshold, load_tests, select_strongest_findings
from histoatlas_assets.queries.patients import (
    count_patients_by_feature,
    list_exclusions,
    load_patients,
    load_patients_with_feature,
)
from histoatlas_assets.queries.snapshot import ResultsSnapshot
from histoatlas_assets.reporting import formatting
from histoatlas_assets.reporting.chart_builders import PlotRow, count_cancer_types, plot_bars, plot_histogram
from histoatlas_assets.reporting.chart_data import AxisOptions, Chart

_TAB = "Overview"
_GROUPINGS = {"cancer_type": "Cancer type", "cluster": "Cluster", "site": "Site"}
_FEATURE_PREFIX = "feature:"
_EMBEDDING_HEIGHT_PX = 520
_MAX_FINDINGS = {"cox": 3, "categorical": 2, "spearman": 2}
_MAX_LISTED_EXCLUSIONS = 25
_QC_LABELS = {
    "tissue_area_mm2": ("Tissue", "Area, mm²"),
    "pen_fraction": ("Pen", "Share of the tissue under ink"),
    "blur_fraction": ("Blur", "Share of the tissue out of focus"),
    "out_of_domain_fraction": ("Unfamiliar tissue", "Share of the tissue unfamiliar to the model"),
}


def _summarize_findings(results: ResultsSnapshot) -> dict[str, dict[str, Any]]:
    return {
        analysis: {
            "finding_count": tests["is_finding"].sum(),
            "hypothesis_count": tests["is_most_adjusted"].sum(),
            "strongest": to_linked_rows(select_strongest_findings(results, analysis, max_count)),
        }
        for analysis, max_count in _MAX_FINDINGS.items()
        if (tests := load_tests(results, analysis)).height
    }


def export_exclusions_csv(request: Request) -> Response:
    return build_csv_response(list_exclusions(get_results(request)), "left-out")


def _build_embedding_panel(request: Request, patients: pl.DataFrame | None) -> dict[str, Any] | None:
    """Build the UMAP chart, with the options of its colour select and its highlight select."""
    if patients is None or "umap_x" not in patients or not patients["umap_x"].count():
        return None
    results = get_results(request)
    features = count_patients_by_feature(results)
    options = _GROUPINGS | {_FEATURE_PREFIX + name: formatting.format_feature_name(name) for name in features}
    default = "cancer_type" if patients["cancer_type"].n_unique() > 1 else "cluster"
    colour = get_query_choice(request, "colour", options, default)
    panel: dict[str, Any] = {"options": options, "colour": colour, "groups": None}
    if colour not in _GROUPINGS:
        measured = load_patients_with_feature(results, colour.removeprefix(_FEATURE_PREFIX))
        assert measured is not None
        return panel | {"chart": plot_embedding_by_value(measured, options[colour], _EMBEDDING_HEIGHT_PX)}
    patients = patients.with_columns(group=pl.format("L1-{}", "l1") if colour == "cluster" else pl.col(colour))
    sort_keys = ("l1",) if colour == "cluster" else (-pl.len().over("group").cast(pl.Int64), "group")
    groups = patients.drop_nulls("group").sort(*sort_keys)["group"].unique(maintain_order=True).to_list()
    highlighted = get_query_choice(request, "only", ["", *groups])
    coloured_groups = [highlighted] if highlighted else groups
    return panel | {
        "chart": plot_embedding_by_group(patients, coloured_groups, _EMBEDDING_HEIGHT_PX, "Other or unknown"),
        "highlighted": highlighted,
        "groups": {"": "Show all"} | {name: name for name in groups},
    }


def _plot_cancer_type_counts(patients: pl.DataFrame) -> Chart:
    rows = [
        PlotRow(
            formatting.format_cohort_name(name),
            count,
            note=formatting.format_count(count),
            href=build_url("/associations", cancer_type=name),
        )
        for name, count in count_cancer_types(patients)
    ]
    return plot_bars(rows, AxisOptions("Patients", integer=True))


def _plot_qc_histograms(slides: pl.DataFrame) -> dict[str, Chart]:
    charts = {}
    for column, (title, label) in _QC_LABELS.items():
        if column in slides and (values := slides[column].drop_nulls()).len():
            is_fraction = column.endswith("fraction")
            x = AxisOptions(label, percent=is_fraction, limits=(0, max(*values, 0.1)) if is_fraction else None)
            charts[title] = plot_histogram(values, x, "Slides", 120)
    return charts


def _render_no_results_page(request: Request) -> Response:
    study = request.app.state.study
    if not study.dry_run and study.get_results_directory(dry_run=True).is_dir():
        message = "A dry run has results. To see them, stop the explorer and run:"
        command = "histoatlas view STUDY --dry-run"
    else:
        message, command = "Run the study. This page updates automatically as the results arrive.", RUN_COMMAND
    return render_empty_page(request, _TAB, "There are no results yet", message, command)


def render_overview_page(request: Request) -> Response:
    results = get_results(request)
    patients, slides = load_patients(results), results.read_table(results.paths.slide_table)
    if patients is None and slides is None:
        return _render_no_results_page(request)
    definitions = results.read_table(results.paths.feature_definitions)
    site_effects = results.read_table(results.paths.site_effects)
    tables = [load_tests(results, analysis) for analysis in formatting.ANALYSIS_LABELS]
    cancer_type_count = 0 if patients is None else patients["cancer_type"].n_unique()
    return render_page(
        request,
        "overview.html",
        tab=_TAB,
        patient_count=None if patients is None else patients.height,
        cancer_type_count=cancer_type_count,
        death_count=patients["os_event"].sum() if patients is not None and patients["os_event"].count() else None,
        slide_count=0 if slides is None else slides.height,
        passed_count=0 if slides is None else (slides["status"] == "ok").sum(),
        feature_count=None if definitions is None else definitions.height,
        measured_count=None if patients is None else sum(map(bool, count_patients_by_feature(results).values())),
        site_dependent_count=None if site_effects is None else site_effects.filter("flagged")["feature"].n_unique(),
        test_count=sum(tests.height for tests in tables),
        estimate_count=sum(tests["effect"].count() for tests in tables),
        finding_count=sum(tests["is_finding"].sum() for tests in tables),
        strong_count=sum((tests["is_finding"] & (tests["evidence"] == "strong")).sum() for tests in tables),
        findings=_summarize_findings(results),
        q_threshold=get_q_threshold(results, "cox"),
        embedding=_build_embedding_panel(request, patients),
        exclusions=[
            (str(stage), rows.height, rows.head(_MAX_LISTED_EXCLUSIONS).to_dicts())
            for (stage,), rows in list_exclusions(results).group_by("stage", maintain_order=True)
        ],
        slide_keys=results.slide_keys,
        cancer_type_chart=_plot_cancer_type_counts(patients)
        if patients is not None and cancer_type_count > 1
        else None,
        qc_charts={} if slides is None else _plot_qc_histograms(slides),
    )
