"""Cluster-against-rest contrasts. Patients are compared only within their cancer type."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from histoatlas_core.array_types import BoolArray, IndexArray
from histoatlas_core.statistics.inference.status import EstimateStatus

NO_CONTRAST_STATUS = "no cancer type has both members and others"


def build_comparison_mask(labels: IndexArray, clusters: Sequence[int], strata: IndexArray) -> BoolArray:
    """Return a (patients, clusters) mask of the patients whose stratum has both members and non-members."""
    is_member = labels[:, None] == np.asarray(clusters)
    is_compared = np.zeros(is_member.shape, dtype=bool)
    for stratum in np.unique(strata):
        rows = strata == stratum
        is_compared[rows] = is_member[rows].any(axis=0) & ~is_member[rows].all(axis=0)
    return is_compared


def count_group_sizes(
    labels: IndexArray, clusters: Sequence[int], strata: IndexArray, min_group_patients: int
) -> pl.DataFrame:
    """Return one row per cluster: the ``n`` patients compared, ``n_members`` among them, and a ``status``."""
    is_compared = build_comparison_mask(labels, clusters, strata)
    n = is_compared.sum(axis=0)
    member_counts = (is_compared & (labels[:, None] == np.asarray(clusters))).sum(axis=0)
    status = np.select(
        [
            np.full(len(n), len(labels) < 2 * min_group_patients),
            (n == 0) & np.isin(clusters, labels) & (len(np.unique(strata)) > 1),
            np.minimum(member_counts, n - member_counts) < min_group_patients,
        ],
        [EstimateStatus.few_patients.value, NO_CONTRAST_STATUS, EstimateStatus.small_group.value],
        EstimateStatus.ok.value,
    )
    return pl.DataFrame({"n": n, "n_members": member_counts, "status": status})
