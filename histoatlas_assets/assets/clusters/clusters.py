"""The UMAP embedding and the clusters of the cohort."""

from pathlib import Path

import polars as pl

from histoatlas_assets.assets.cohort.features import PRECOMPUTED_FAMILY, load_feature_definitions
from histoatlas_assets.assets.cohort.patients import cohort, load_cohort
from histoatlas_assets.hashing import compute_fingerprint
from histoatlas_assets.incremental.definition import (
    AssetCheck,
    AssetContext,
    AssetOutput,
    CheckResult,
    incremental_asset,
)
from histoatlas_assets.results.paths import ResultPaths
from histoatlas_core.statistics.clustering.levels import cluster_cohort

_CLUSTERED_FAMILIES = ("histomics", PRECOMPUTED_FAMILY)
"""Clusters are named from these families. The others have so many features that they would dominate the distances."""


def _check_clusters_found(context: AssetContext) -> CheckResult:
    """Pass if there is any cluster. Instability is a result that the tables report, and not a failure."""
    measures, min_jaccard = context.measures, context.settings.clusters.stable_jaccard
    cluster_count = measures["l1_clusters"] + measures["l2_clusters"]
    lines = [f"No {level} in {name}: {reason}." for level, name, reason in measures["not_clustered"]]
    if cluster_count:
        stable_count = measures["stable_clusters"]
        lines.insert(0, f"{stable_count} of {cluster_count} clusters recur in subsamples (Jaccard ≥ {min_jaccard}).")
    return CheckResult(cluster_count > 0, " ".join(lines))


@incremental_asset(
    deps=[cohort],
    group_name="clusters",
    kinds={"numpy", "parquet"},
    code_version=2,
    fingerprint_inputs=lambda context: (
        context.settings.clusters.model_dump(mode="json", exclude={"max_site_share"})
        | {"seed": context.settings.statistics.seed}
    ),
    skip_if=lambda context: None if context.get_upstream(cohort).measures["patients"] else "the cohort has no patients",
    checks=[AssetCheck("clusters_found", "The cohort could be clustered.", _check_clusters_found)],
    columns={
        "umap_x": "With `umap_y`, the position in the UMAP embedding",
        "l1": "The cluster among all patients; 1 is the largest",
        "l2": "The cluster within the cancer type",
    },
)
def clusters(context: AssetContext, output_directory: Path) -> AssetOutput:
    """One row is a patient, with UMAP coordinates and a cluster at each of two levels."""
    settings, (patients, features) = context.settings, load_cohort(context)
    definitions = load_feature_definitions(context).filter(pl.col("family").is_in(_CLUSTERED_FAMILIES))
    if definitions.height:
        features = features.select(pl.selectors.by_name(definitions["feature"].to_list(), require_all=False))
    raw = pl.read_parquet(context.paths.cohort_raw_features, glob=False)
    result = cluster_cohort(patients, features, raw, settings.clusters, settings.statistics.seed, context.study.threads)

    outputs = ResultPaths(output_directory)
    paths = [outputs.clusters, outputs.cluster_summary, outputs.cluster_profiles, outputs.cluster_scores]
    for table, path in zip(result, paths, strict=True):
        table.write_parquet(path)
    measures = {
        "patients": result.patients["l1"].count(),
        "l1_clusters": result.summary.filter(level="L1").height,
        "l2_clusters": result.summary.filter(level="L2").height,
        "stable_clusters": result.summary["stable"].sum(),
        "not_clustered": result.scores.filter(pl.col("status") != "ok").select("level", "cancer_type", "status").rows(),
    }
    # The digest omits the embedding and the clinical summaries, on which the cluster tests do not depend.
    assignments, summary = result.patients.drop("umap_x", "umap_y"), result.summary.select(pl.exclude("^main_.*$"))
    digest = compute_fingerprint(assignments.rows(), summary.rows())
    return AssetOutput(outputs.to_relative_paths(*paths), measures, digest)
