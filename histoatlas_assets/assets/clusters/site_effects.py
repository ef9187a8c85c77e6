"""The fraction of each feature's variance that the tissue source site explains."""

from pathlib import Path

import polars as pl

from histoatlas_assets.assets.cohort.patients import cohort, load_cohort
from histoatlas_assets.incremental.definition import (
    AssetCheck,
    AssetContext,
    AssetOutput,
    CheckResult,
    incremental_asset,
)
from histoatlas_assets.results.paths import ResultPaths
from histoatlas_core.cohort.selection import POOLED_COHORT
from histoatlas_core.statistics.clustering.site_effects import compute_site_variance_explained
from histoatlas_core.statistics.inference.results import adjust_benjamini_hochberg


def _get_skip_reason(context: AssetContext) -> str | None:
    patients, features = load_cohort(context)
    site_counts = patients.drop_nulls("site").group_by("cancer_type").agg(pl.n_unique("site"))["site"]
    return None if (site_counts > 1).any() and features.width else "no cancer type has patients from two sites"


def _check_site_effects(context: AssetContext) -> CheckResult:
    measures, max_share = context.measures, context.settings.clusters.max_site_share
    if measures["median_share"] is None:
        file_name = context.paths.site_effects.name
        return CheckResult(False, f"No feature's share by site could be estimated: `status` in {file_name} says why.")
    message = (
        f"Site explains a median {measures['median_share']:.0%} of a feature's variance within cancer type, "
        f"{max(measures['median_share_beyond_chance'], 0):.0%} beyond chance."
    )
    if not measures["flagged_features"]:
        return CheckResult(True, message)
    worst = "; ".join(f"{feature} in {name}, {share:.0%}" for feature, name, share in measures["worst"])
    details = f"Features over {max_share:.0%}: {measures['flagged_features']}, led by {worst}."
    return CheckResult(False, f"{message} {details} Use the `full` model for these, which adjusts for site.")


@incremental_asset(
    deps=[cohort],
    group_name="clusters",
    kinds={"polars", "parquet"},
    code_version=1,
    fingerprint_inputs=lambda context: {
        "max_site_share": context.settings.clusters.max_site_share,
        "alpha": context.settings.statistics.alpha,
    },
    skip_if=_get_skip_reason,
    checks=[
        AssetCheck("site_effects", "The source site explains little of each feature's variance.", _check_site_effects)
    ],
    columns={"share": "η² of site", "share_beyond_chance": "ε²: η² less what this many sites explain by chance"},
)
def site_effects(context: AssetContext, output_directory: Path) -> AssetOutput:
    """One row is the share of a feature's variance that lies between tissue source sites, in a cancer type."""
    settings, (patients, features) = context.settings, load_cohort(context)
    share = pl.col("share_beyond_chance")
    is_flagged = (share > settings.clusters.max_site_share) & (pl.col("q_value") < settings.statistics.alpha)
    table = (
        compute_site_variance_explained(features, patients["cancer_type"], patients["site"])
        .with_columns(q_value=adjust_benjamini_hochberg(pl.col("p_value")).over("cancer_type"))
        .with_columns(flagged=is_flagged)
    )
    outputs = ResultPaths(output_directory)
    table.write_parquet(outputs.site_effects)
    overall = table.filter(cancer_type=POOLED_COHORT) if POOLED_COHORT in table["cancer_type"] else table
    flagged = table.filter("flagged").sort(share, descending=True, maintain_order=True)
    worst = flagged.unique("feature", keep="first", maintain_order=True).head(3)
    measures = {
        "median_share": overall["share"].median(),
        "median_share_beyond_chance": overall["share_beyond_chance"].median(),
        "flagged_features": flagged["feature"].n_unique(),
        "worst": worst.select("feature", "cancer_type", share).rows(),
    }
    return AssetOutput(outputs.to_relative_paths(outputs.site_effects), measures)
