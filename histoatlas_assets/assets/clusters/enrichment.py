"""Test each cluster for enrichment of mutations and categorical targets."""

from pathlib import Path

import polars as pl

from histoatlas_assets.assets.associations.common import get_statistics_settings, save_results
from histoatlas_assets.assets.associations.targets import (
    CATEGORICAL_TARGET_TABLES,
    get_categorical_skip_reason,
    get_categorical_target_inputs,
    iter_categorical_targets,
)
from histoatlas_assets.assets.clusters.clusters import clusters
from histoatlas_assets.assets.clusters.levels import (
    CLUSTER_CHECKS,
    CLUSTER_COLUMNS,
    get_cluster_skip_reason,
    load_cluster_levels,
    load_clustered_patients,
)
from histoatlas_assets.incremental.definition import CANCER_TYPES, AssetContext, AssetOutput, incremental_asset
from histoatlas_core.statistics.inference.results import build_results_table

_CORRECTION_FAMILY = ("level", "cancer_type", "target_set")


@incremental_asset(
    partitions=CANCER_TYPES,
    deps=[clusters],
    external_inputs=CATEGORICAL_TARGET_TABLES,
    group_name="clusters",
    kinds={"scipy", "parquet"},
    code_version=2,
    fingerprint_inputs=lambda context: (
        get_categorical_target_inputs(context) | get_statistics_settings(context, "min_group_patients", "max_groups")
    ),
    skip_if=lambda context: get_categorical_skip_reason(context) or get_cluster_skip_reason(context),
    checks=CLUSTER_CHECKS,
    columns=CLUSTER_COLUMNS | {"group": "The value of `target` that is counted, such as mutated"},
)
def cluster_enrichment(context: AssetContext, output_directory: Path) -> AssetOutput:
    """One row is the odds ratio of a mutation or a group, in a cluster's members against the rest."""
    from histoatlas_core.statistics.enrichment.odds_ratios import run_categorical_enrichment_tests

    config, patients = context.settings.statistics, load_clustered_patients(context)
    strata, target_sets = patients["stratum"].to_numpy(), list(iter_categorical_targets(context, patients))
    tables = []
    for level in load_cluster_levels(context, patients):
        labels = level.get_patient_labels(patients)
        for set_name, variables in target_sets:
            tests = run_categorical_enrichment_tests(labels, level.cluster_ids, variables, strata, config)
            tables.append(level.attach_descriptors(tests).with_columns(target_set=pl.lit(set_name)))
    tests = pl.concat(tables).with_columns(model=pl.lit("unadjusted"), covariates=pl.lit(""))
    table = build_results_table(tests, context.asset.name, _CORRECTION_FAMILY, config)
    return save_results(context, output_directory, table)
