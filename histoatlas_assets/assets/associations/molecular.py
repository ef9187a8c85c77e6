"""Test each feature against expression, pathways, mutations and the user's own targets."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import polars as pl

from histoatlas_assets.assets.associations import targets
from histoatlas_assets.assets.associations.common import (
    ASSOCIATION_CHECKS,
    FEATURE_COLUMNS,
    RESAMPLING_SETTINGS,
    TargetSet,
    get_statistics_settings,
    run_tests_for_each_model,
    save_results,
)
from histoatlas_assets.assets.cohort.patients import cohort
from histoatlas_assets.incremental.definition import CANCER_TYPES, AssetContext, AssetOutput, incremental_asset
from histoatlas_core.statistics.inference.results import build_results_table

_GROUP_SETTINGS = ("min_patients", "min_group_patients", "max_groups", "ancova_permutations", "power_simulations")


def _iter_numeric_target_sets(context: AssetContext, patients: pl.DataFrame) -> Iterator[TargetSet]:
    for set_name, names, values in targets.iter_numeric_targets(context, patients):
        yield set_name, names, (values, names)


def _iter_categorical_target_sets(context: AssetContext, patients: pl.DataFrame) -> Iterator[TargetSet]:
    for set_name, variables in targets.iter_categorical_targets(context, patients):
        yield set_name, variables.names, (variables,)


@incremental_asset(
    partitions=CANCER_TYPES,
    deps=[cohort],
    external_inputs=targets.NUMERIC_TARGET_TABLES,
    group_name="associations",
    kinds={"numpy", "parquet"},
    code_version=2,
    fingerprint_inputs=lambda context: (
        targets.get_numeric_target_inputs(context)
        | get_statistics_settings(context, *RESAMPLING_SETTINGS, "min_patients", "permutations")
    ),
    skip_if=targets.get_numeric_skip_reason,
    checks=ASSOCIATION_CHECKS,
    columns=FEATURE_COLUMNS,
)
def spearman(context: AssetContext, output_directory: Path) -> AssetOutput:
    """One row is a feature's rank correlation with a gene, a pathway or a numeric column, under one model."""
    from histoatlas_core.statistics.association.correlation import run_spearman_tests

    config = context.settings.statistics
    run_tests = partial(run_spearman_tests, config=config, threads=context.study.threads)
    tests = run_tests_for_each_model(context, run_tests, _iter_numeric_target_sets)
    correction_family = ("cancer_type", "target_set", "model", "feature_family")
    return save_results(context, output_directory, build_results_table(tests, "spearman", correction_family, config))


@incremental_asset(
    partitions=CANCER_TYPES,
    deps=[cohort],
    external_inputs=targets.CATEGORICAL_TARGET_TABLES,
    group_name="associations",
    kinds={"numpy", "parquet"},
    code_version=2,
    fingerprint_inputs=lambda context: (
        targets.get_categorical_target_inputs(context)
        | get_statistics_settings(context, *RESAMPLING_SETTINGS, *_GROUP_SETTINGS)
    ),
    skip_if=targets.get_categorical_skip_reason,
    checks=ASSOCIATION_CHECKS,
    columns=FEATURE_COLUMNS | {"group": "Of two groups, the one in which the feature is higher if `direction` is 1"},
)
def categorical(context: AssetContext, output_directory: Path) -> AssetOutput:
    """One row is how a feature differs between the groups of a mutation or a column, under one model."""
    from histoatlas_core.statistics.association.categorical import run_categorical_tests

    config = context.settings.statistics
    run_tests = partial(run_categorical_tests, config=config, threads=context.study.threads)
    tests = run_tests_for_each_model(context, run_tests, _iter_categorical_target_sets)
    correction_family = ("cancer_type", "target_set", "target", "test", "model", "feature_family")
    return save_results(context, output_directory, build_results_table(tests, "categorical", correction_family, config))
