"""Code shared by the cluster tests: the clusters of a cancer type, and the columns that label their rows."""

from typing import NamedTuple

import numpy as np
import polars as pl

from histoatlas_assets.assets.associations.common import FAMILY_SIZES_CHECK, RESULT_COLUMNS, check_estimate_count
from histoatlas_assets.assets.clusters.clusters import clusters
from histoatlas_assets.incremental.definition import AssetCheck, AssetContext
from histoatlas_core.array_types import IndexArray
from histoatlas_core.cohort.selection import POOLED_COHORT

CLUSTER_COLUMNS = RESULT_COLUMNS | {
    "feature": "The cluster, such as L1-3; `cluster_name` gives its distinguishing features",
    "n_members": "How many of the `n` patients are in the cluster",
}

# One estimate is enough, because most L1 clusters have only a few members in any one cancer type.
CLUSTER_CHECKS = (
    AssetCheck(
        "sample_sizes",
        "At least one cluster has enough patients to be tested.",
        lambda context: check_estimate_count(context, 0),
    ),
    FAMILY_SIZES_CHECK,
)


class ClusterLevel(NamedTuple):
    descriptors: pl.DataFrame
    """A row for each cluster that has members in this partition, with the columns that label its results."""
    members: pl.DataFrame
    """The columns ``patient`` and ``cluster``."""

    @property
    def cluster_ids(self) -> list[int]:
        return self.descriptors["cluster"].to_list()

    def get_patient_labels(self, patients: pl.DataFrame) -> IndexArray:
        joined = patients.select("patient").join(self.members, on="patient", validate="1:1", maintain_order="left")
        return joined["cluster"].to_numpy()

    def attach_descriptors(self, tests: pl.DataFrame) -> pl.DataFrame:
        """Label ``tests``, which has the same number of rows for each cluster, in the order of ``cluster_ids``."""
        row_indices = np.repeat(np.arange(self.descriptors.height), tests.height // self.descriptors.height)
        return self.descriptors[row_indices].hstack(tests.drop("cluster", strict=False))


def load_clustered_patients(context: AssetContext) -> pl.DataFrame:
    """Load the partition's patients who have a cluster, sorted by cancer type, whose code is ``stratum``."""
    is_pooled = context.cancer_type == POOLED_COHORT
    in_partition = (pl.col("cancer_type") == context.cancer_type) | is_pooled
    has_cluster = pl.col("l1").is_not_null() | (pl.col("l2").is_not_null() & (not is_pooled))
    patients = pl.read_parquet(context.paths.clusters, glob=False).filter(in_partition, has_cluster)
    return patients.sort("cancer_type", "patient").with_columns(stratum=pl.col("cancer_type").rle_id().cast(pl.Int64))


def load_cluster_levels(context: AssetContext, patients: pl.DataFrame) -> list[ClusterLevel]:
    """Load the levels to test: L1 in the pooled cohort and in each cancer type, and L2 in its own cancer type."""
    summary, levels = pl.read_parquet(context.paths.cluster_summary, glob=False), []
    for level in ("L1",) if context.cancer_type == POOLED_COHORT else ("L1", "L2"):
        members = patients.select("patient", cluster=level.lower()).drop_nulls()
        descriptors = summary.filter(
            (pl.col("cancer_type") == context.cancer_type) | (level == "L1"),
            pl.col("cluster").is_in(members["cluster"].implode()),
            level=level,
        ).select(
            "level",
            "cluster",
            cancer_type=pl.lit(context.cancer_type),
            feature=pl.format("{}-{}", "level", "cluster"),
            cluster_name="name",
            cluster_jaccard="jaccard",
        )
        if descriptors.height:
            levels.append(ClusterLevel(descriptors, members))
    return levels


def get_cluster_skip_reason(context: AssetContext) -> str | None:
    if load_clustered_patients(context).height:
        return None
    unclustered = context.get_upstream(clusters).measures["not_clustered"]
    reasons = [reason for _, cancer_type, reason in unclustered if cancer_type == context.cancer_type]
    return f"there are no clusters: {reasons[-1]}"
