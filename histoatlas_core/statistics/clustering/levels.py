"""The cohort's UMAP embedding and two levels of clusters: L1 over all patients, and L2 within each cancer type."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from histoatlas_core.cohort.selection import POOLED_COHORT
from histoatlas_core.statistics.clustering.config import ClusterConfig
from histoatlas_core.statistics.clustering.embedding import compute_umap, standardize_features
from histoatlas_core.statistics.clustering.model_selection import (
    ClusterValidityScores,
    KMeansClusterer,
    choose_k,
    compute_validity_scores,
    get_max_cluster_count,
)
from histoatlas_core.statistics.clustering.profiles import (
    PROFILE_SCHEMA,
    compute_cluster_profiles,
    generate_cluster_name,
)
from histoatlas_core.statistics.inference.status import EstimateStatus

_KEY_SCHEMA = {"level": pl.String, "cancer_type": pl.String}
_SCORE_SCHEMA = (
    _KEY_SCHEMA
    | {"n": pl.Int64, "k": pl.Int64, "chosen": pl.Boolean}
    | dict.fromkeys(("inertia", *ClusterValidityScores._fields, "ari"), pl.Float64)
    | {"status": pl.String}
)
_SUMMARY_SCHEMA = (
    _KEY_SCHEMA
    | {"cluster": pl.Int64, "name": pl.String, "n": pl.Int64, "jaccard": pl.Float64, "stable": pl.Boolean}
    | {"main_cancer_type": pl.String, "main_cancer_type_share": pl.Float64}
    | {"main_site": pl.String, "main_site_share": pl.Float64}
)


class ClusteringResult(NamedTuple):
    patients: pl.DataFrame
    """One row per patient: UMAP coordinates and both cluster labels, numbered from 1 by descending size."""
    summary: pl.DataFrame
    """One row per cluster."""
    profiles: pl.DataFrame
    """One row per cluster and feature."""
    scores: pl.DataFrame
    """One row per candidate k, or one row whose status says why there were no candidates."""


def cluster_cohort(
    patients: pl.DataFrame,
    features: pl.DataFrame,
    raw: pl.DataFrame,
    config: ClusterConfig,
    seed: int,
    threads: int = 1,
) -> ClusteringResult:
    """Embed the patients with UMAP, and cluster them with k-means at both levels.

    Parameters
    ----------
    patients : DataFrame
        Columns ``patient``, ``cancer_type`` and ``site``.
    features : DataFrame
        Preprocessed features, with the same rows as ``patients``.
    raw : DataFrame
        The same features before preprocessing, for the medians in the profiles.
    config : ClusterConfig
        Parameters of UMAP, k-means, the stability estimate and the cluster names.
    seed : int
        Random seed.
    threads : int
        Number of threads. It does not affect the results.

    Returns
    -------
    ClusteringResult
        The four result tables.
    """
    points, has_features = standardize_features(features)
    clusterer = KMeansClusterer(config, seed, threads)
    cancer_types = patients["cancer_type"]
    type_names = sorted(cancer_types.unique())
    groups = [("L1", POOLED_COHORT if len(type_names) > 1 else type_names[0]), *(("L2", name) for name in type_names)]
    labels = {"L1": np.zeros(len(cancer_types), int), "L2": np.zeros(len(cancer_types), int)}
    summary: list[dict[str, Any]] = []
    scores: list[dict[str, Any]] = []
    profiles = [pl.DataFrame(schema=_KEY_SCHEMA | PROFILE_SCHEMA)]
    for level, cancer_type in groups:
        rows = has_features & ((cancer_types == cancer_type).to_numpy() | (level == "L1"))
        keys = {"level": level, "cancer_type": cancer_type}
        group_points = points.filter(rows[has_features])
        values = group_points.to_numpy(order="c")
        n = int(rows.sum())
        ks, reason = _get_candidate_ks(level, n, get_max_cluster_count(values), bool(points.width), config)
        if reason:
            scores.append(keys | {"n": n, "chosen": False, "status": reason})
            continue
        fits = clusterer.fit(values, ks)
        validity_scores = {k: compute_validity_scores(values, fit.labels) for k, fit in fits.items()}
        chosen_k = _choose_l1_k(n, config) if level == "L1" else choose_k(values, fits, validity_scores)
        stability = clusterer.estimate_stability(values, fits[chosen_k].labels)
        scores += [
            keys
            | {"n": n, "k": k, "chosen": k == chosen_k, "inertia": fit.inertia, **validity_scores[k]._asdict()}
            | {"ari": stability.ari if k == chosen_k else None, "status": EstimateStatus.ok.value}
            for k, fit in fits.items()
        ]
        labels[level][rows] = fits[chosen_k].labels + 1
        profile = compute_cluster_profiles(features[points.columns].filter(rows), raw.filter(rows), labels[level][rows])
        profiles.append(profile.select(*(pl.lit(value).alias(key) for key, value in keys.items()), pl.all()))
        for cluster, jaccard in enumerate(stability.jaccard, start=1):
            members = patients.filter(rows & (labels[level] == cluster))
            name = generate_cluster_name(profile.filter(cluster=cluster), members.height, group_points, config)
            summary.append(
                keys
                | {"cluster": cluster, "name": name, "n": members.height}
                | {"jaccard": float(jaccard), "stable": bool(jaccard >= config.stable_jaccard)}
                | _summarize_mode(members["cancer_type"])
                | _summarize_mode(members["site"])
            )

    layout = np.full((len(cancer_types), 2), np.nan)
    if points.height >= config.min_patients:
        layout[has_features] = compute_umap(
            points.to_numpy(order="c"), config.umap_neighbors, config.umap_min_dist, config.umap_epochs, seed
        )
    assignments = patients.select("patient", "cancer_type").with_columns(
        umap_x=layout[:, 0], umap_y=layout[:, 1], l1=labels["L1"], l2=labels["L2"]
    )
    return ClusteringResult(
        assignments.fill_nan(None).with_columns(pl.col("l1", "l2").replace(0, None)),
        pl.DataFrame(summary, schema=_SUMMARY_SCHEMA).fill_nan(None),
        pl.concat(profiles),
        pl.DataFrame(scores, schema=_SCORE_SCHEMA),
    )


def _choose_l1_k(n: int, config: ClusterConfig) -> int:
    return min(config.l1_k, max(n // config.l1_patients_per_cluster, 2))


def _get_candidate_ks(
    level: str, n: int, max_k: int, has_varying_feature: bool, config: ClusterConfig
) -> tuple[Sequence[int], str | None]:
    """Return the values of k to try and None, or no values and the reason."""
    if not has_varying_feature:
        return [], "no feature varies between patients"
    if n < config.min_patients:
        return [], f"too few patients: {n} with features, under min_patients = {config.min_patients}"
    setting, min_k = ("l1_k", _choose_l1_k(n, config)) if level == "L1" else ("l2_min_k", config.l2_min_k)
    if max_k < min_k:
        return [], f"too few patients: {max_k + 1} with distinct features, for {setting} = {min_k}"
    candidates = sorted({min_k, *config.l1_compared_k}) if level == "L1" else range(min_k, config.l2_max_k + 1)
    return [k for k in candidates if k <= max_k], None


def _summarize_mode(values: pl.Series) -> dict[str, Any]:
    """Return the most frequent non-null value and its frequency, keyed by their summary column names."""
    non_null = values.drop_nulls()
    if non_null.is_empty():
        return {}
    mode = non_null.mode().min()
    return {f"main_{values.name}": mode, f"main_{values.name}_share": (non_null == mode).mean()}
