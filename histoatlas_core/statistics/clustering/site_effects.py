"""Fraction of each feature's variance that lies between tissue source sites within a cancer type."""

import numpy as np
import polars as pl

from histoatlas_core.cohort.selection import POOLED_COHORT
from histoatlas_core.statistics.clustering.profiles import to_long_format
from histoatlas_core.statistics.inference.results import MIN_P_VALUE


def compute_site_variance_explained(features: pl.DataFrame, cancer_types: pl.Series, sites: pl.Series) -> pl.DataFrame:
    """Run a one-way ANOVA on site for each cancer type and feature, over the patients with a value and a site.

    ``share`` is η². With s sites and n patients its null expectation is (s − 1)/(n − 1), which ``share_beyond_chance``
    (ε²) corrects for. With several cancer types, the pooled rows sum the within-type sums of squares of z-scores.
    """
    from scipy.special import fdtrc

    keys = pl.DataFrame({"cancer_type": cancer_types, "site": sites.cast(pl.String)})
    long_table = pl.concat([keys] * features.width).hstack(to_long_format(features))
    value = pl.when(pl.col("site").is_not_null()).then(pl.col("value"))
    group_columns = ("cancer_type", "feature")
    z = pl.when(value.max() > value.min()).then((value - value.mean()) / value.std()).over(group_columns)
    by_site = (
        long_table.with_columns(z=z, known=value.is_not_null())
        .group_by(*group_columns, "site", maintain_order=True)
        .agg(n=pl.sum("known"), between=pl.mean("z") ** 2 * pl.col("z").count(), total=(pl.col("z") ** 2).sum())
    )
    by_type = (
        by_site.group_by(group_columns, maintain_order=True)
        .agg(
            pl.sum("n").cast(pl.Int64),
            (pl.col("n") > 0).sum().cast(pl.Int64).alias("sites"),
            pl.sum("between", "total"),
        )
        .with_columns(types=pl.lit(1, pl.Int64), status=_build_status_expression())
    )
    if cancer_types.n_unique() > 1:
        usable = pl.col("n", "sites", "between", "total", "types").filter(pl.col("status") == "ok")
        pooled = by_type.group_by("feature", maintain_order=True).agg(usable.sum())
        status = pl.when(pl.col("types") > 0).then(pl.lit("ok")).otherwise(pl.lit("no cancer type has an estimate"))
        by_type = pl.concat(
            [by_type, pooled.with_columns(cancer_type=pl.lit(POOLED_COHORT), status=status)], how="diagonal"
        )

    estimate = pl.when(pl.col("status") == "ok").then((pl.col("between") / pl.col("total")).clip(0, 1))
    table = by_type.with_columns(
        share=estimate, among=pl.col("sites") - pl.col("types"), within=pl.col("n") - pl.col("sites")
    )
    share = pl.col("share")
    between_degrees = pl.col("among")
    within_degrees = pl.col("within")
    f_statistics = table.select(share / (1 - share) * within_degrees / between_degrees).to_series().to_numpy()
    p_values = np.maximum(fdtrc(table["among"].to_numpy(), table["within"].to_numpy(), f_statistics), MIN_P_VALUE)
    return table.select(
        *group_columns,
        "n",
        "sites",
        "share",
        (1 - (1 - share) * (between_degrees + within_degrees) / within_degrees).alias("share_beyond_chance"),
        pl.Series("p_value", p_values).fill_nan(None),
        "status",
    ).sort("cancer_type", maintain_order=True)


def _build_status_expression() -> pl.Expr:
    return (
        pl.when(pl.col("sites") < 2)
        .then(pl.lit("fewer than two sites"))
        .when(pl.col("n") == pl.col("sites"))
        .then(pl.lit("no site has two patients"))
        .when(pl.col("total") == 0)
        .then(pl.lit("constant feature"))
        .otherwise(pl.lit("ok"))
    )
