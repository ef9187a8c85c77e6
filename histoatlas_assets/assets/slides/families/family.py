"""A feature family: the features that one asset measures on each slide, corrected for multiple testing together."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from histoatlas_assets.incremental.definition import AssetContext, AssetDefinition
from histoatlas_assets.study.study import Study
from histoatlas_core.features.registry import FeatureDefinition


@dataclass(frozen=True)
class FeatureFamily:
    name: str
    features: Sequence[FeatureDefinition]
    asset: AssetDefinition
    """The slide asset that measures the features."""
    cohort_assets: tuple[AssetDefinition, ...] = ()
    """The unpartitioned assets that ``read_values`` depends on."""
    read_values: Callable[[AssetContext, AssetContext], Mapping[str, Any]] = lambda context, slide: slide.measures
    """Takes the context of ``features`` and a current partition of ``asset``. Returns ``values`` by feature name, and
    ``null_reasons`` for the features that have none."""
    has_own_model: Callable[[Study], bool] = lambda study: False
    """Whether the family classifies pixels itself, so that the classes and scores of the two models do not apply."""

    def get_declarations(self, study: Study) -> Sequence[FeatureDefinition]:
        if self.has_own_model(study):
            return [replace(feature, cells=(), tissue=()) for feature in self.features]
        return self.features


def build_disabled_reason_getter(family_name: str) -> Callable[[Study], str | None]:
    """Return the ``get_disabled_reason`` function for the assets of a family."""
    return lambda study: None if family_name in study.settings.features.families else "not in [features] families"
