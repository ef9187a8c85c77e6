"""Test each feature against each survival endpoint."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import polars as pl

from histoatlas_assets.assets.associations.common import (
    ASSOCIATION_CHECKS,
    COX_SETTINGS,
    FEATURE_COLUMNS,
    RESAMPLING_SETTINGS,
    TargetSet,
    get_statistics_settings,
    run_tests_for_each_model,
    save_results,
)
from histoatlas_assets.assets.cohort.patients import cohort, load_cohort
from histoatlas_assets.incremental.definition import CANCER_TYPES, AssetContext, AssetOutput, incremental_asset
from histoatlas_assets.results.paths import ResultPaths
from histoatlas_core.array_types import Float64Array
from histoatlas_core.cohort.covariates import build_design
from histoatlas_core.cohort.selection import get_available_endpoints
from histoatlas_core.statistics.inference.power import compute_detectable_hazard_ratio
from histoatlas_core.statistics.inference.results import build_results_table
from histoatlas_core.statistics.survival.quantile_groups import build_quantile_curves

_CORRECTION_FAMILY = ("cancer_type", "target", "model", "feature_family")


def get_study_endpoints(context: AssetContext) -> list[str]:
    """Return the endpoints that any patient has. A cancer type that lacks one still gets rows, with a ``status``."""
    return get_available_endpoints(pl.read_parquet(context.paths.cohort_patients, glob=False))


def get_survival_skip_reason(context: AssetContext) -> str | None:
    return None if get_study_endpoints(context) else "no patient has survival data in [tables] clinical"


def iter_survival_outcomes(
    context: AssetContext, patients: pl.DataFrame
) -> Iterator[tuple[str, Float64Array, Float64Array]]:
    """Yield the name, the follow-up times in days and the event indicators of each endpoint."""
    for endpoint in get_study_endpoints(context):
        time_days, events = patients[f"{endpoint}_days", f"{endpoint}_event"].cast(pl.Float64).to_numpy().T
        yield endpoint, time_days, events


def _iter_survival_target_sets(context: AssetContext, patients: pl.DataFrame) -> Iterator[TargetSet]:
    return (("survival", [endpoint], outcome) for endpoint, *outcome in iter_survival_outcomes(context, patients))


@incremental_asset(
    partitions=CANCER_TYPES,
    deps=[cohort],
    group_name="associations",
    kinds={"numpy", "parquet"},
    code_version=2,
    fingerprint_inputs=lambda context: get_statistics_settings(context, *COX_SETTINGS),
    skip_if=get_survival_skip_reason,
    checks=ASSOCIATION_CHECKS,
    columns=FEATURE_COLUMNS
    | {
        "ph_flag": "pass, warn or fail: whether the hazards are proportional",
        "error_factor": "The factor applied to the Wald standard error: 1, except for adjusted models of few patients",
    },
)
def cox(context: AssetContext, output_directory: Path) -> AssetOutput:
    """One row is a feature's hazard ratio per standard deviation, for one endpoint and model."""
    from histoatlas_core.statistics.survival.cox import run_cox_tests

    config = context.settings.statistics
    tests = run_tests_for_each_model(context, partial(run_cox_tests, config=config), _iter_survival_target_sets)
    tests = tests.with_columns(
        mdes_median_split=pl.when(status="ok").then(compute_detectable_hazard_ratio(pl.col("n_events"), config, 0.5)),
        primary_effect=pl.when(ph_flag="fail").then(pl.lit("rmst")).when(status="ok").then(pl.lit("hazard_ratio")),
    )
    return save_results(context, output_directory, build_results_table(tests, "cox", _CORRECTION_FAMILY, config))


def _get_rmst_inputs(context: AssetContext) -> dict[str, Any]:
    names = (*RESAMPLING_SETTINGS, "permutations", "rmst_min_patients", "min_group_patients")
    horizon_days = context.settings.statistics.get_horizon_days(context.cancer_type)
    return get_statistics_settings(context, *names) | {"horizon_days": horizon_days}


@incremental_asset(
    partitions=CANCER_TYPES,
    deps=[cohort],
    group_name="associations",
    kinds={"numpy", "parquet"},
    code_version=2,
    fingerprint_inputs=_get_rmst_inputs,
    skip_if=get_survival_skip_reason,
    checks=ASSOCIATION_CHECKS,
    columns=FEATURE_COLUMNS | {"horizon_days": "The time up to which survival is averaged"},
)
def rmst(context: AssetContext, output_directory: Path) -> AssetOutput:
    """One row is the days of life gained above a feature's median, for one endpoint and model."""
    from histoatlas_core.statistics.survival.rmst import run_rmst_tests

    config, horizon_days = context.settings.statistics, context.inputs["horizon_days"]
    run_tests = partial(run_rmst_tests, horizon_days=horizon_days, config=config, threads=context.study.threads)
    tests = run_tests_for_each_model(context, run_tests, _iter_survival_target_sets)
    return save_results(context, output_directory, build_results_table(tests, "rmst", _CORRECTION_FAMILY, config))


@incremental_asset(
    partitions=CANCER_TYPES,
    deps=[cohort],
    group_name="associations",
    kinds={"numpy", "parquet"},
    code_version=1,
    skip_if=get_survival_skip_reason,
    columns={
        "split": "median (groups low and high) or quartile (Q1 to Q4), within cancer type",
        "survival": "A list, as are `at_risk`, `events` and `censored`: one entry for each of `time_days`",
    },
)
def kaplan_meier(context: AssetContext, output_directory: Path) -> AssetOutput:
    """One row is the survival curve of a half or a quarter of the patients, split by a feature."""
    patients, features = load_cohort(context, context.cancer_type)
    values, design = features.cast(pl.Float64).to_numpy(), build_design(patients, ())
    table = pl.concat(
        build_quantile_curves(values, time_days, events, design).select(
            pl.lit(context.cancer_type).alias("cancer_type"),
            pl.lit(pl.Series("feature", features.columns)).gather(pl.col("column")),
            pl.lit(endpoint).alias("target"),
            pl.exclude("column"),
        )
        for endpoint, time_days, events in iter_survival_outcomes(context, patients)
    )
    outputs = ResultPaths(output_directory)
    path = outputs.get_kaplan_meier_table(context.key)
    path.parent.mkdir()
    table.write_parquet(path)
    return AssetOutput(outputs.to_relative_paths(path), {"curves": table.height})
