"""The report's findings section: the counts and the strongest findings of each analysis."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import polars as pl

from histoatlas_assets.assets.report.context import ReportContext
from histoatlas_assets.assets.report.forest_table import ForestTable
from histoatlas_assets.reporting import formatting
from histoatlas_assets.reporting.chart_builders import label_quantile_curves, plot_survival_curves
from histoatlas_assets.reporting.chart_data import Chart
from histoatlas_assets.reporting.findings import scan_tests, select_diverse_findings
from histoatlas_core.cohort.selection import POOLED_COHORT
from histoatlas_core.statistics.inference.findings import HYPOTHESIS_COLUMNS, select_most_adjusted, sort_by_evidence

_MAX_FEATURE_FINDINGS, _MAX_CLUSTER_FINDINGS, _MAX_SURVIVAL_CHARTS = 8, 4, 3
_SURVIVAL_HEIGHT_PX = 140


@dataclass(frozen=True)
class AnalysisSummary:
    q_threshold: float
    test_count: int
    estimate_count: int
    hypothesis_count: int
    """The number of hypotheses that have an estimate under at least one model."""
    finding_count: int
    strong_count: int
    forests: list[ForestTable]
    detectable_effect: tuple[str, float] | None
    """The most common effect measure, and the median of its minimum detectable size."""
    missing_estimate_reason: str | None
    """The most common status of the tests that have no estimate."""

    @property
    def displayed_rows(self) -> list[Mapping[str, Any]]:
        return [row for forest in self.forests for row in forest.rows]


def _build_forest_row(test: dict[str, Any]) -> dict[str, Any]:
    cohort = "pooled" if test["cancer_type"] == POOLED_COHORT else formatting.format_cohort_name(test["cancer_type"])
    target_and_cohort = f"{formatting.format_target(test)} · {cohort}"
    details = [target_and_cohort]
    if direction := formatting.format_direction(test):
        details.append(direction)
    if test.get("horizon_days"):
        details.append(f"to day {test['horizon_days']:,.0f}")
    if test["model"] != "full" or not test["covariates"]:
        details.append(f"{test['model']} model" if test["covariates"] else "unadjusted")
    if "cluster" in test:
        title = f"{test['feature']}: {test['cluster_name']}"
    else:
        title = formatting.format_feature_name(test["feature"])
    return test | {"title": title, "target_and_cohort": target_and_cohort, "subtitle": " · ".join(details)}


def _build_forest_tables(tests: pl.LazyFrame, findings: pl.DataFrame) -> list[ForestTable]:
    """Build one table per effect measure. A row includes its unadjusted estimate if that has the same measure."""
    keys = [*HYPOTHESIS_COLUMNS, "effect_name"]
    unadjusted = (
        tests.filter(pl.col("feature").is_in(findings["feature"].implode()), model="unadjusted")
        .select(*keys, unadjusted="effect")
        .unique(keys, keep="none")
        .collect()
    )
    joined = findings.join(unadjusted, on=keys, how="left", validate="m:1", maintain_order="left").with_columns(
        pl.when(pl.col("unadjusted") != pl.col("effect")).then("unadjusted")
    )
    tables = []
    for (effect_name,), group in joined.group_by("effect_name", maintain_order=True):
        is_ratio = effect_name in formatting.RATIO_EFFECTS
        rows = [_build_forest_row(test) for test in group.to_dicts()]
        tables.append(ForestTable(formatting.get_effect_label(effect_name), rows, 1 if is_ratio else 0, is_ratio))
    return tables


def _summarize_analysis(report: ReportContext, analysis: str) -> AnalysisSummary:
    tests = scan_tests(report.get_output_paths(analysis).values())
    partition_measures = [partition.measures for partition in report.list_completed_tasks(analysis)]
    most_adjusted = select_most_adjusted(tests).collect()
    q_threshold = report.settings.gsea.fdr if analysis == "gsea" else report.settings.statistics.alpha
    findings = sort_by_evidence(most_adjusted.lazy().filter(pl.col("q_value") < q_threshold)).collect()
    max_rows = _MAX_FEATURE_FINDINGS if analysis in formatting.FEATURE_ANALYSES else _MAX_CLUSTER_FINDINGS
    powered = most_adjusted.filter(pl.col("effect_name") == pl.col("effect_name").mode().min()).drop_nulls("mdes")
    reasons = pl.DataFrame([measures["no_estimate"] for measures in partition_measures], infer_schema_length=None).sum()
    return AnalysisSummary(
        q_threshold=q_threshold,
        test_count=sum(measures["tests"] for measures in partition_measures),
        estimate_count=sum(measures["estimates"] for measures in partition_measures),
        hypothesis_count=most_adjusted.height,
        finding_count=findings.height,
        strong_count=findings.filter(evidence="strong").height,
        forests=_build_forest_tables(tests, select_diverse_findings(findings).head(max_rows)),
        detectable_effect=powered.select(pl.first("effect_name"), pl.median("mdes")).row(0) if powered.height else None,
        missing_estimate_reason=max(sorted(reasons.columns), key=lambda reason: reasons[reason].item(), default=None),
    )


def summarize_analyses(report: ReportContext) -> dict[str, AnalysisSummary]:
    """Summarize each analysis that has a current result."""
    return {
        analysis: _summarize_analysis(report, analysis)
        for analysis in formatting.ANALYSIS_LABELS
        if report.list_completed_tasks(analysis)
    }


def format_headlines(summaries: dict[str, AnalysisSummary]) -> list[str]:
    """Format one line per feature analysis, which ``histoatlas run`` prints when it finishes."""
    lines = []
    for analysis, summary in summaries.items():
        if analysis in formatting.FEATURE_ANALYSES and summary.hypothesis_count:
            counts = f"{summary.finding_count:,} of {formatting.format_count(summary.hypothesis_count, 'question')}"
            line = f"{formatting.ANALYSIS_LABELS[analysis]}: q < {summary.q_threshold:g} in {counts}."
            if summary.forests:
                strongest = summary.displayed_rows[0]
                effect = f"{formatting.format_effect(strongest)}, q {formatting.format_p_value(strongest['q_value'])}"
                line += f" Strongest: {strongest['title']} · {strongest['target_and_cohort']} ({effect})."
            lines.append(" ".join(line.split()))
    return lines


def build_survival_charts(
    report: ReportContext, summaries: dict[str, AnalysisSummary]
) -> list[tuple[Mapping[str, Any], Chart]]:
    """Return ``(finding, Kaplan-Meier chart)`` for the first few features that are associated with survival."""
    rows = [row for analysis in ("cox", "rmst") if analysis in summaries for row in summaries[analysis].displayed_rows]
    curve_paths = report.get_output_paths("kaplan_meier")
    rows_by_feature: dict[str, Mapping[str, Any]] = {}
    for row in rows:
        if row["cancer_type"] in curve_paths:
            rows_by_feature.setdefault(row["feature"], row)
    charts = []
    for row in list(rows_by_feature.values())[:_MAX_SURVIVAL_CHARTS]:
        all_curves = pl.scan_parquet(curve_paths[row["cancer_type"]], glob=False)
        table = all_curves.filter(split="median", feature=row["feature"], target=row["target"]).collect()
        if curves := label_quantile_curves(table.to_dicts()):
            charts.append((row, plot_survival_curves(curves, "", _SURVIVAL_HEIGHT_PX, compact=True)))
    return charts
