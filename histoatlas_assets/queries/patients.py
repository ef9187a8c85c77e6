"""Queries on the patients, slides and feature values of a results snapshot."""

from typing import Any

import polars as pl

from histoatlas_assets.queries.caching import cache_result
from histoatlas_assets.queries.snapshot import ResultsSnapshot, wrap_read_errors
from histoatlas_assets.reporting.formatting import UNUSABLE_STATUS_LABELS
from histoatlas_core.cohort.selection import POOLED_COHORT

_EXTREME_PATIENT_COUNT = 4


@cache_result
def load_patients(results: ResultsSnapshot) -> pl.DataFrame | None:
    """Load the cohort's clinical table, with the slide's ``key`` and, if they exist, the cluster columns."""
    patients = results.read_table(results.paths.cohort_patients)
    if patients is None:
        return None
    if (clusters := results.read_table(results.paths.clusters)) is not None:
        clusters = clusters.drop("cancer_type")
        patients = patients.join(clusters, on="patient", how="left", validate="1:1", maintain_order="left")
    return patients.with_columns(key=results.build_slide_key_expression())


@cache_result
def count_patients_by_feature(results: ResultsSnapshot) -> dict[str, int]:
    """Count the patients who have a value, for each feature of the cohort."""
    features = results.read_table(results.paths.cohort_raw_features)
    return {} if features is None else {column.name: column.count() for column in features.get_columns()[1:]}


def get_feature_definition(results: ResultsSnapshot, name: str) -> dict[str, Any] | None:
    definitions = results.read_table(results.paths.feature_definitions)
    return None if definitions is None else next(definitions.filter(feature=name).iter_rows(named=True), None)


@cache_result
def load_slides(results: ResultsSnapshot) -> pl.DataFrame | None:
    """Load the slide table. A slide that passed QC but is not in the cohort has the status ``unused`` and a reason."""
    slides = results.read_table(results.paths.slide_table)
    exclusions = results.read_table(results.paths.cohort_left_out)
    if slides is None or exclusions is None:
        return slides
    reasons = dict(exclusions.drop_nulls("slide")["slide", "reason"].iter_rows())
    reason = pl.col("slide").replace_strict(reasons, default=None, return_dtype=pl.String)
    status = pl.when(reason.is_not_null(), status="ok").then(pl.lit("unused")).otherwise("status")
    return slides.with_columns(status=status, reason=pl.coalesce("reason", reason))


def list_exclusions(results: ResultsSnapshot) -> pl.DataFrame:
    """List the slides that failed or that QC excluded, then the cohort's exclusions. ``stage`` groups the rows."""
    schema = dict.fromkeys(("stage", "slide", "patient", "cancer_type", "reason"), pl.String)
    tables = [pl.DataFrame(schema=schema)]
    if (slides := results.read_table(results.paths.slide_table)) is not None:
        stage = pl.col("status").replace(UNUSABLE_STATUS_LABELS)
        tables.append(slides.filter(pl.col("status") != "ok").with_columns(stage=stage).sort("stage", "slide"))
    if (exclusions := results.read_table(results.paths.cohort_left_out)) is not None:
        tables.append(exclusions.with_columns(stage="reason"))
    return pl.concat(table.select(*schema) for table in tables)


def build_cancer_type_filter(cancer_type: str) -> pl.Expr:
    """Select the rows of ``cancer_type``, or all rows for the pooled cohort."""
    return (pl.col("cancer_type") == cancer_type) | (cancer_type == POOLED_COHORT)


def load_patients_with_feature(results: ResultsSnapshot, name: str, raw: bool = True) -> pl.DataFrame | None:
    """Load the patients with the feature's raw or transformed ``value``. Return None if the cohort lacks it."""
    patients = load_patients(results)
    features = results.read_table(results.paths.cohort_raw_features if raw else results.paths.cohort_features)
    if patients is None or features is None or name not in features.columns[1:]:
        return None
    value = features.get_column(name).cast(pl.Float64).fill_nan(None)
    values = pl.DataFrame({"patient": features["patient"], "value": value})
    return patients.join(values, on="patient", how="left", validate="1:1", maintain_order="left")


def load_target_values(
    results: ResultsSnapshot, analysis: str, target_set: str, target: str
) -> tuple[pl.DataFrame, list[str] | None] | None:
    """Load one target's ``patient`` and ``target`` columns without missing values, and its levels if it has any."""
    patients = results.read_table(results.paths.target_patients)
    if patients is None:
        return None
    with wrap_read_errors(results.paths.target_values):
        targets = pl.scan_parquet(results.paths.target_values, glob=False)
        names = targets.select("analysis", "target_set", "target").collect().with_row_index()
        matches = names.filter(analysis=analysis, target_set=target_set, target=target)
        if matches.is_empty():
            return None
        row = targets.slice(matches["index"][0], 1).collect()
    values = patients.with_columns(target=row["values"][0]).filter(pl.col("target").is_finite())
    return values, row["levels"].to_list()[0]


def find_extreme_patients(patients: pl.DataFrame) -> dict[str, list[dict[str, Any]]]:
    """Find the patients with the lowest and highest ``value``. If any patient has a slide, consider only those."""
    measured = patients.drop_nulls("value")
    ranked = (measured.drop_nulls("key") if measured["key"].count() else measured).sort("value", "patient")
    low_count = min(_EXTREME_PATIENT_COUNT, ranked.height // 2)
    high_count = min(_EXTREME_PATIENT_COUNT, ranked.height - low_count)
    extremes = {"Lowest": ranked.head(low_count), "Highest": ranked.tail(high_count).reverse()}
    return {label: rows.to_dicts() for label, rows in extremes.items() if rows.height}
