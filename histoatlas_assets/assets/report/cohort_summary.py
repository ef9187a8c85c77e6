"""The report's cohort section: the included and excluded patients, and the coverage of the input tables."""

from typing import Any

import polars as pl

from histoatlas_assets.assets.report.context import ReportContext
from histoatlas_core.cohort.selection import get_available_endpoints

_MAX_CANCER_TYPES = 40


def summarize_cohort(report: ReportContext) -> dict[str, Any] | None:
    patients = report.read_table("cohort", report.paths.cohort_patients)
    exclusions = report.read_table("cohort", report.paths.cohort_left_out)
    if patients is None or exclusions is None or not (patients.height or exclusions.height or report.study.slides):
        return None
    endpoint = next(iter(get_available_endpoints(patients)), None)
    statistics = {
        "n": pl.len(),
        "median_age": pl.median("age"),
        "female_fraction": (pl.col("sex") == "female").mean(),
        "late_stage_fraction": pl.col("stage").is_in(["III", "IV"]).mean(),
        "site_count": pl.col("site").drop_nulls().n_unique().replace(0, None),
    }
    if endpoint:
        event = pl.col(f"{endpoint}_event")
        statistics["event_count"] = pl.when(event.count() > 0).then(event.sum())
        statistics["median_days"] = pl.median(f"{endpoint}_days")
    by_type = patients.group_by("cancer_type").agg(**statistics).sort("n", "cancer_type", descending=[True, False])
    return {
        "patient_count": patients.height,
        "table_only_count": patients["slide"].null_count() + exclusions["slide"].null_count(),
        "endpoint": endpoint,
        "cancer_types": by_type.head(_MAX_CANCER_TYPES).to_dicts(),
        "cancer_type_count": by_type.height,
        "overall": patients.select(**statistics).row(0, named=True),
        "exclusion_counts": report.get_measures("cohort")["left_out"],
        "table_coverage": _compute_table_coverage(report),
    }


def _compute_table_coverage(report: ReportContext) -> list[tuple[str, int, int]]:
    """Return ``(table_kind, matched_patient_count, total_patient_count)`` for each kind of input table."""
    joins = report.study.tables.list_joins({slide.patient for slide in report.study.slides.values()})
    matched: dict[str, set[str]] = {}
    for join in joins:
        matched.setdefault(join.kind, set()).update(join.matched)
    totals = {join.kind: len(join.matched) + len(join.missing) for join in joins}
    return [(kind, len(matched[kind]), total) for kind, total in totals.items() if total]
