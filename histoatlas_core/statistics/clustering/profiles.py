"""Feature profiles of clusters, and names derived from them."""

import numpy as np
import polars as pl

from histoatlas_core.array_types import Float64Array, IndexArray
from histoatlas_core.statistics.clustering.config import ClusterConfig

PROFILE_SCHEMA = pl.Schema(
    {"cluster": pl.Int64, "feature": pl.String, "n": pl.Int64, "z": pl.Float64, "median": pl.Float64}
    | {"cohort_median": pl.Float64}
)


def to_long_format(features: pl.DataFrame) -> pl.DataFrame:
    """Stack the columns into ``feature`` and ``value``. Unlike ``unpivot``, this accepts columns with those names."""
    names = pl.Series(features.columns).gather(np.repeat(np.arange(features.width), features.height))
    return pl.DataFrame({"feature": names, "value": pl.concat(features.cast(pl.Float64).get_columns()).fill_nan(None)})


def compute_cluster_profiles(features: pl.DataFrame, raw: pl.DataFrame, clusters: IndexArray) -> pl.DataFrame:
    """Return one row per cluster and feature, with the members' mean z-score among these patients and raw medians.

    Missing values are ignored, so that no cluster is named after imputed values.
    """
    long_table = to_long_format(features).with_columns(
        raw=to_long_format(raw[features.columns])["value"], cluster=np.tile(clusters, features.width)
    )
    value = pl.col("value")
    return (
        long_table.with_columns(
            z=pl.when(value.max() > value.min()).then((value - value.mean()) / value.std()).over("feature"),
            cohort_median=pl.col("raw").median().over("feature"),
        )
        .group_by("cluster", "feature", maintain_order=True)
        .agg(
            value.count().alias("n"),
            pl.col("z").mean(),
            pl.col("raw").median().alias("median"),
            pl.first("cohort_median"),
        )
        .cast(PROFILE_SCHEMA)
        .sort("cluster", maintain_order=True)
    )


def generate_cluster_name(profile: pl.DataFrame, member_count: int, points: pl.DataFrame, config: ClusterConfig) -> str:
    """Name a cluster after its most extreme features, such as "High mitotic index tumor, low stroma area fraction".

    A feature must be non-missing in half of the members. It is skipped if, among ``points``, it is correlated with a
    feature already in the name in the direction that the name implies.
    """
    candidates = profile.filter(pl.col("z").abs() >= config.name_min_z, 2 * pl.col("n") >= member_count)
    ranked = candidates.sort(-pl.col("z").abs().round(9), "feature").select("feature", "z")
    selected: dict[str, Float64Array] = {}
    for feature, z in ranked.iter_rows():
        signed_values = points[feature].to_numpy() * np.sign(z)
        if all(np.corrcoef(signed_values, other)[0, 1] <= config.name_max_correlation for other in selected.values()):
            label = feature if " " in feature else feature.replace("_", " ")
            selected[f"{'high' if z > 0 else 'low'} {label}"] = signed_values
        if len(selected) == config.name_features:
            break
    name = ", ".join(selected) or "near the average"
    return name[0].upper() + name[1:]
