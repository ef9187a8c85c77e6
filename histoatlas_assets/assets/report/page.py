"""Render the report's sections into one self-contained HTML page."""

from itertools import count

from histoatlas_assets import get_version
from histoatlas_assets.assets.report import limitations
from histoatlas_assets.assets.report.cluster_summary import summarize_clusters
from histoatlas_assets.assets.report.cohort_summary import summarize_cohort
from histoatlas_assets.assets.report.context import ReportContext
from histoatlas_assets.assets.report.findings import AnalysisSummary, build_survival_charts
from histoatlas_assets.assets.report.methods import describe_methods, join_names
from histoatlas_assets.assets.report.prediction_summary import summarize_predictions
from histoatlas_assets.assets.report.quality_summary import summarize_slide_quality
from histoatlas_assets.reporting.chart_data import get_categorical_colour
from histoatlas_assets.reporting.inline_svg import render_inline_svg, render_row_strips
from histoatlas_assets.reporting.templates import create_template_environment
from histoatlas_core.cohort.selection import DEFAULT_CANCER_TYPE

_TEMPLATES = create_template_environment(__package__)
_TEMPLATES.filters["join_names"] = join_names
_TEMPLATES.globals.update(
    DEFAULT_CANCER_TYPE=DEFAULT_CANCER_TYPE,
    get_categorical_colour=get_categorical_colour,
    render_inline_svg=render_inline_svg,
    render_row_strips=render_row_strips,
)


def render_report(report: ReportContext, summaries: dict[str, AnalysisSummary]) -> str:
    features = limitations.summarize_features(report, summaries)
    estimated_analyses = [analysis for analysis, summary in summaries.items() if summary.estimate_count]
    chart_numbers = count(1)
    return _TEMPLATES.get_template("report.html").render(
        create_chart_id=lambda: f"chart-{next(chart_numbers)}",
        release=get_version(),
        synthetic=report.is_synthetic,
        dry_run=report.study.dry_run,
        settings=report.settings,
        cohort=summarize_cohort(report),
        quality=summarize_slide_quality(report),
        analyses=summaries,
        survival_charts=build_survival_charts(report, summaries),
        clusters=summarize_clusters(report),
        predictions=summarize_predictions(report),
        features=features,
        missing_results=limitations.list_missing_results(report),
        warnings=limitations.list_failed_checks(report),
        methods=describe_methods(report, features, estimated_analyses),
    )
