"""Code shared by the association analyses: covariate models, the output table and its checks."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import polars as pl
from threadpoolctl import threadpool_limits

from histoatlas_assets.assets.cohort.features import load_feature_definitions
from histoatlas_assets.assets.cohort.patients import load_cohort
from histoatlas_assets.incremental.definition import AssetCheck, AssetContext, AssetOutput, CheckResult, CheckSeverity
from histoatlas_assets.results.paths import ResultPaths
from histoatlas_core.cohort.covariates import MODEL_COVARIATES, Design, build_design
from histoatlas_core.statistics.inference.config import EvidenceConfig
from histoatlas_core.statistics.inference.status import EstimateStatus

_UNDERSIZED_STATUSES = (EstimateStatus.few_patients.value, EstimateStatus.few_events.value)
COX_SETTINGS = ("min_patients", "min_events", "wald_patients_per_term", "ph_warn_p", "ph_fail_p")
RESAMPLING_SETTINGS = ("seed", "bootstraps", "max_permutations")

RESULT_COLUMNS = {
    "cancer_type": "The cohort; PANCAN compares patients within their own cancer types, and pools the comparisons",
    "feature": "What was measured on the slide",
    "target": "The endpoint, gene or column that it is tested against",
    "target_set": "The kind of target, or the table that it came from",
    "model": "unadjusted, minimal or full",
    "covariates": "The covariates that this test was adjusted for",
    "n": "Patients with the feature, the target and the covariates",
    "n_events": "Events among them, for a survival endpoint",
    "effect_name": "What kind of estimate `effect` is",
    "effect": "The estimate",
    "ci_low": "The lower end of its confidence interval, 95% by default",
    "ci_high": "The upper end of its confidence interval",
    "p_value": "Two-sided, before correction",
    "q_value": "Benjamini-Hochberg, within `correction_family_id`",
    "correction_family_id": "The tests that were corrected together",
    "n_tests_in_family": "How many of those have an estimate",
    "mdes": "The minimum detectable effect size",
    "evidence": "strong, moderate, suggestive or insufficient",
    "status": "ok, or why there is no estimate",
}
FEATURE_COLUMNS = RESULT_COLUMNS | {"feature_family": "Each feature family is corrected separately"}

type TargetSet = tuple[str, Sequence[str], Sequence[Any]]
"""A target set's name, its target names, and the arguments of a test function between the features and the design."""


def build_model_designs(context: AssetContext, patients: pl.DataFrame) -> Iterator[tuple[str, Design]]:
    """Yield the name and the design of each covariate model."""
    config = context.settings.statistics
    for model, covariates in MODEL_COVARIATES.items():
        yield model, build_design(patients, covariates, config.max_covariate_missing, config.min_site_patients)


def run_tests_for_each_model(
    context: AssetContext,
    run_tests: Callable[..., pl.DataFrame],
    iter_target_sets: Callable[[AssetContext, pl.DataFrame], Iterable[TargetSet]],
) -> pl.DataFrame:
    """Run and label the tests of one cancer type. ``run_tests`` returns rows ordered by feature, then by target."""
    patients, features = load_cohort(context, context.cancer_type)
    values, models = features.cast(pl.Float64).to_numpy(), list(build_model_designs(context, patients))
    families = load_feature_definitions(context).select("feature", feature_family="family")
    feature_labels = pl.DataFrame({"feature": features.columns}, {"feature": pl.String})
    feature_labels = feature_labels.join(families, on="feature", validate="1:1", maintain_order="left")
    # Two models have the same design when the covariates that distinguish them were dropped.
    distinct_designs = {design.covariates: design for _, design in models}
    context.log.info("Testing %d features on %d patients.", features.width, patients.height)
    tables = []
    with threadpool_limits(1, "blas"):  # the resamples already run in parallel
        for set_name, target_names, arguments in iter_target_sets(context, patients):
            target_labels = pl.DataFrame({"target": target_names}, {"target": pl.String})
            labels = feature_labels.join(target_labels, how="cross", maintain_order="left_right").with_columns(
                cancer_type=pl.lit(context.cancer_type), target_set=pl.lit(set_name)
            )
            results = {
                covariates: run_tests(values, *arguments, design).hstack(labels)
                for covariates, design in distinct_designs.items()
            }
            tables += [results[design.covariates].with_columns(model=pl.lit(model)) for model, design in models]
    return pl.concat(tables)


def get_statistics_settings(context: AssetContext, *names: str) -> dict[str, Any]:
    """Return fingerprint inputs: the named ``[statistics]`` settings, and those of the covariates and tiers."""
    shared_names = {*EvidenceConfig.model_fields, "max_covariate_missing", "min_site_patients"}
    return context.settings.statistics.model_dump(mode="json", include=shared_names | set(names))


def save_results(context: AssetContext, output_directory: Path, table: pl.DataFrame) -> AssetOutput:
    """Write a table from ``build_results_table`` as this partition's file of the asset, and summarise it."""
    outputs = ResultPaths(output_directory)
    path = outputs.get_association_table(context.asset.name, context.key)
    path.parent.mkdir(parents=True, exist_ok=True)
    table.write_parquet(path)
    estimates = table.filter(status="ok")
    measures = {
        "tests": table.height,
        "estimates": estimates.height,
        "without_patients": table.filter(n=0).height,
        "families": table["correction_family_id"].n_unique(),
        "smallest_n": estimates["n"].min(),
        "largest_n": estimates["n"].max(),
        "undersized": table.filter(pl.col("status").is_in(_UNDERSIZED_STATUSES), pl.col("n") > 0).height,
        "no_estimate": dict(table.filter(pl.col("status") != "ok")["status"].value_counts().sort("status").iter_rows()),
        **{tier: estimates.filter(evidence=tier).height for tier in ("strong", "moderate", "suggestive")},
    }
    return AssetOutput(outputs.to_relative_paths(path), measures)


def check_estimate_count(context: AssetContext, exclusive_minimum: int) -> CheckResult:
    """Check the number of estimates. A cancer type that the target tables do not cover at all passes."""
    measures = context.measures
    sizes = f", on {measures['smallest_n']} to {measures['largest_n']} patients" if measures["estimates"] else ""
    reasons = "".join(f" {status.capitalize()}: {count}." for status, count in measures["no_estimate"].items())
    message = f"{measures['estimates']} of {measures['tests']} tests have an estimate{sizes}.{reasons}"
    is_uncovered = measures["without_patients"] == measures["tests"] > 0
    return CheckResult(measures["estimates"] > exclusive_minimum or is_uncovered, message)


def _check_sample_sizes(context: AssetContext) -> CheckResult:
    """Compare with the undersized tests only. Absent features or targets and rare mutations are normal."""
    return check_estimate_count(context, context.measures["undersized"])


def _check_family_sizes(context: AssetContext) -> CheckResult:
    size = pl.col("n_tests_in_family")
    is_complete = ((size == pl.col("q_value").count()) & (size == pl.col("effect").count())).all()
    families = (
        pl.scan_parquet(context.paths.get_association_table(context.asset.name, context.key), glob=False)
        .group_by("correction_family_id")
        .agg(size.first(), is_complete=is_complete)
        .collect()
    )
    if incomplete := sorted(families.filter(~pl.col("is_complete"))["correction_family_id"]):
        message = f"The file does not hold the tests that were corrected together in {', '.join(incomplete)}."
        return CheckResult(False, message)
    max_size = families["n_tests_in_family"].max() or 0
    return CheckResult(True, f"{families.height} families, of up to {max_size!s} tests.")


FAMILY_SIZES_CHECK = AssetCheck(
    "family_sizes",
    "The file holds exactly the tests that were corrected together in each family.",
    _check_family_sizes,
    CheckSeverity.ERROR,
)
ASSOCIATION_CHECKS = (
    AssetCheck("sample_sizes", "More tests have an estimate than lack patients or events.", _check_sample_sizes),
    FAMILY_SIZES_CHECK,
)
