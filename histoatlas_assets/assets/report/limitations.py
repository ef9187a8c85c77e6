"""The report's limitations section: missing results, failed checks and the reliability of the features."""

from typing import Any

import polars as pl

from histoatlas_assets.assets.report.context import ReportContext
from histoatlas_assets.assets.report.findings import AnalysisSummary
from histoatlas_assets.errors import format_truncated_list
from histoatlas_assets.incremental.definition import Scope, TaskState
from histoatlas_assets.reporting.formatting import ANALYSIS_LABELS

_REPORTED_IF_SKIPPED = (*ANALYSIS_LABELS, "clusters", "site_effects", "prognosis", "classifier", "transport")


def list_missing_results(report: ReportContext) -> list[dict[str, Any]]:
    """Group the assets that have no result by the reason. Assets that the settings disable are omitted."""
    labels_by_cause: dict[tuple[bool, str], list[str]] = {}
    for name, asset in report.assets.items():
        partitions = [] if asset.get_disabled_reason(report.study) else report.list_tasks(name)
        cancer_types_by_cause: dict[tuple[bool, str], list[str]] = {}
        for partition in partitions:
            if partition.is_pending or (partition.state is TaskState.skipped and name in _REPORTED_IF_SKIPPED):
                cause = partition.is_pending, report.get_missing_reason(partition).rstrip(".")
                cancer_types_by_cause.setdefault(cause, []).append(partition.cancer_type if partition.key else "")
        label = ANALYSIS_LABELS.get(name, name.replace("_", " ").capitalize())
        for cause, cancer_types in cancer_types_by_cause.items():
            suffix = f" in {format_truncated_list(cancer_types)}" if len(cancer_types) < len(partitions) else ""
            labels_by_cause.setdefault(cause, []).append(label + suffix)
    return [
        {"failed": failed, "reason": reason, "labels": labels} for (failed, reason), labels in labels_by_cause.items()
    ]


def list_failed_checks(report: ReportContext) -> list[str]:
    """Return the first line of the message of each failed study-level check."""
    results = (
        check.evaluate(partition)
        for name, asset in report.assets.items()
        if asset.scope is Scope.study
        for partition in report.list_completed_tasks(name)
        for check in asset.checks
    )
    return [report.strip_directories(result.message.splitlines()[0]) for result in results if not result.passed]


def summarize_features(report: ReportContext, summaries: dict[str, AnalysisSummary]) -> dict[str, Any] | None:
    """Count the measured features by family, and describe the features of the displayed findings."""
    definitions = report.read_table("features", report.paths.feature_definitions)
    values = report.read_table("cohort", report.paths.cohort_raw_features)
    if definitions is None or values is None:
        return None
    patient_counts = {column.name: column.count() for column in values.get_columns()}
    measured = definitions.filter(pl.col("feature").is_in([name for name, count in patient_counts.items() if count]))
    names = [row["feature"] for summary in summaries.values() for row in summary.displayed_rows if "cluster" not in row]
    displayed = pl.DataFrame({"feature": names}, {"feature": pl.String}).unique(maintain_order=True)
    site_effects = report.read_table("site_effects", report.paths.site_effects)
    site_dependent = set() if site_effects is None else set(site_effects.filter("flagged")["feature"])
    return {
        "measured_count": measured.height,
        "unmeasured_count": 0 if report.study.dry_run else definitions.height - measured.height,
        "family_counts": dict(measured.group_by("family", maintain_order=True).len().iter_rows()),
        "log_transformed_count": measured["logged"].sum(),
        "displayed": [
            row
            | {
                "measured_fraction": patient_counts[row["feature"]] / values.height,
                "varies_by_site": row["feature"] in site_dependent,
            }
            for row in displayed.join(definitions, on="feature", validate="1:1", maintain_order="left").to_dicts()
        ],
    }
