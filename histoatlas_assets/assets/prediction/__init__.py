"""Assets that fit and evaluate predictive models of the features."""

from histoatlas_assets.assets.prediction import classifier, prognosis, transport, transport_samples
from histoatlas_assets.incremental.definition import AssetDefinition

RESULTS: dict[str, tuple[AssetDefinition, ...]] = {
    "prognosis": (prognosis.prognosis,),
    "classifier": (classifier.classifier,),
    "transport": (transport_samples.patch_features, transport.transport),
}
ASSETS = tuple(asset for assets in RESULTS.values() for asset in assets)
