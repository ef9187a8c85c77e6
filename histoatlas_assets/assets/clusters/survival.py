"""Test the survival of each cluster against the other patients."""

from pathlib import Path

import polars as pl

from histoatlas_assets.assets.associations.common import (
    COX_SETTINGS,
    build_model_designs,
    get_statistics_settings,
    save_results,
)
from histoatlas_assets.assets.associations.survival import get_survival_skip_reason, iter_survival_outcomes
from histoatlas_assets.assets.clusters.clusters import clusters
from histoatlas_assets.assets.clusters.levels import (
    CLUSTER_CHECKS,
    CLUSTER_COLUMNS,
    get_cluster_skip_reason,
    load_cluster_levels,
    load_clustered_patients,
)
from histoatlas_assets.assets.cohort.patients import cohort, load_cohort
from histoatlas_assets.incremental.definition import CANCER_TYPES, AssetContext, AssetOutput, incremental_asset
from histoatlas_core.statistics.inference.results import adjust_benjamini_hochberg, build_results_table

_CORRECTION_FAMILY = ("level", "cancer_type", "target", "model")


@incremental_asset(
    partitions=CANCER_TYPES,
    deps=[cohort, clusters],
    group_name="clusters",
    kinds={"numpy", "parquet"},
    code_version=2,
    fingerprint_inputs=lambda context: get_statistics_settings(context, *COX_SETTINGS, "min_group_patients"),
    skip_if=lambda context: get_survival_skip_reason(context) or get_cluster_skip_reason(context),
    checks=CLUSTER_CHECKS,
    columns=CLUSTER_COLUMNS | {"logrank_p_value": "In the unadjusted rows; `logrank_q_value` corrects it separately"},
)
def cluster_survival(context: AssetContext, output_directory: Path) -> AssetOutput:
    """One row is the hazard ratio of a cluster's members against the rest, for one endpoint and model."""
    from histoatlas_core.statistics.clustering.survival import run_cluster_survival_tests

    config, clustered = context.settings.statistics, load_clustered_patients(context)
    patients = load_cohort(context, context.cancer_type).patients
    patients = patients.join(clustered, on="patient", how="semi").sort("patient")
    models, tables = list(build_model_designs(context, patients)), []
    for level in load_cluster_levels(context, clustered):
        labels = level.get_patient_labels(patients)
        for endpoint, time_days, events in iter_survival_outcomes(context, patients):
            for model, design in models:
                rows = run_cluster_survival_tests(labels, level.cluster_ids, time_days, events, design, config)
                tables.append(level.attach_descriptors(rows).with_columns(target=pl.lit(endpoint), model=pl.lit(model)))
    tests = (
        pl.concat(tables)
        .with_columns(pl.when(model="unadjusted").then("logrank_p_value"), target_set=pl.lit("survival"))
        .with_columns(logrank_q_value=adjust_benjamini_hochberg(pl.col("logrank_p_value")).over(_CORRECTION_FAMILY))
    )
    table = build_results_table(tests, context.asset.name, _CORRECTION_FAMILY, config)
    return save_results(context, output_directory, table)
