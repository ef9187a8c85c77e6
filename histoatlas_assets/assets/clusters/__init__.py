"""Assets that cluster the patients and test the clusters."""

from histoatlas_assets.assets.clusters import clusters, enrichment, gsea, site_effects, survival
from histoatlas_assets.incremental.definition import AssetDefinition

RESULTS: dict[str, tuple[AssetDefinition, ...]] = {
    "clusters": (
        site_effects.site_effects,
        clusters.clusters,
        survival.cluster_survival,
        enrichment.cluster_enrichment,
    ),
    "gsea": (gsea.gsea,),
}
ASSETS = tuple(asset for assets in RESULTS.values() for asset in assets)
