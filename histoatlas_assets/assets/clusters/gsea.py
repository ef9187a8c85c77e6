"""Gene set enrichment analysis of each cluster's expression."""

from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from histoatlas_assets.assets.associations.common import get_statistics_settings, save_results
from histoatlas_assets.assets.clusters.clusters import clusters
from histoatlas_assets.assets.clusters.levels import (
    CLUSTER_CHECKS,
    CLUSTER_COLUMNS,
    get_cluster_skip_reason,
    load_cluster_levels,
    load_clustered_patients,
)
from histoatlas_assets.assets.external_inputs import EXPRESSION_TABLE, GENE_SETS_TABLE
from histoatlas_assets.incremental.definition import CANCER_TYPES, AssetContext, AssetOutput, incremental_asset
from histoatlas_core.statistics.enrichment.gene_sets import SIGNATURES
from histoatlas_core.statistics.inference.results import build_results_table

_CORRECTION_FAMILY = ("cancer_type", "feature")


def _get_fingerprint_inputs(context: AssetContext) -> dict[str, Any]:
    tables = {kind: context.study.tables.get_fingerprint_inputs(kind) for kind in ("expression", "gene_sets")}
    return tables | context.settings.gsea.model_dump() | get_statistics_settings(context, "seed", "min_group_patients")


def _get_skip_reason(context: AssetContext) -> str | None:
    return get_cluster_skip_reason(context) if context.settings.tables.expression else "there is no [tables] expression"


@incremental_asset(
    partitions=CANCER_TYPES,
    deps=[clusters],
    external_inputs=[EXPRESSION_TABLE, GENE_SETS_TABLE],
    group_name="clusters",
    kinds={"numpy", "parquet"},
    code_version=2,
    fingerprint_inputs=_get_fingerprint_inputs,
    skip_if=_get_skip_reason,
    checks=CLUSTER_CHECKS,
    columns=CLUSTER_COLUMNS
    | {
        "target": "The gene set",
        "effect": "The NES; positive when the set's genes are higher in the members",
        "q_value": "The FDR, from the pooled null NES of this cluster",
        "leading_edge": "The genes that contribute to the score, the most extreme first",
    },
)
def gsea(context: AssetContext, output_directory: Path) -> AssetOutput:
    """One row is a gene set's normalised enrichment score in a cluster's members against the rest."""
    from histoatlas_core.statistics.enrichment.gsea import run_gsea_tests
    from histoatlas_core.statistics.enrichment.gsea_ranking import CenteredExpression

    study, config, clustered = context.study, context.settings.statistics, load_clustered_patients(context)
    matrix, user_sets = study.tables.load_expression(), study.tables.load_gene_sets()
    assert matrix
    values = matrix.align_to_patients(clustered["patient"].to_list())
    measured_rows = np.flatnonzero(np.isfinite(values).any(axis=1))
    patients, values = clustered[measured_rows], values[measured_rows]
    expression = CenteredExpression(values, matrix.names, patients["stratum"].to_numpy())
    del values  # free the matrix before the permutations
    gene_sets, tables = user_sets or SIGNATURES, []
    for level in load_cluster_levels(context, clustered):
        labels, cluster_ids = level.get_patient_labels(patients), level.cluster_ids
        tests = run_gsea_tests(expression, gene_sets, labels, cluster_ids, context.settings.gsea, config, study.threads)
        tables.append(level.attach_descriptors(tests))
    tests = pl.concat(tables).with_columns(
        target_set=pl.lit("gene_sets" if user_sets else "signatures"), model=pl.lit("unadjusted"), covariates=pl.lit("")
    )
    return save_results(context, output_directory, build_results_table(tests, "gsea", _CORRECTION_FAMILY, config))
