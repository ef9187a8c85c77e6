"""Every feature family, in column order."""

from histoatlas_assets.assets.slides.families import landscape, nuclear, structural
from histoatlas_assets.assets.slides.families.family import FeatureFamily
from histoatlas_assets.assets.slides.slide_features import slide_features
from histoatlas_core.features import HISTOMICS

FEATURE_FAMILIES = (
    FeatureFamily("histomics", HISTOMICS, slide_features),
    landscape.FAMILY,
    nuclear.FAMILY,
    structural.FAMILY,
)
