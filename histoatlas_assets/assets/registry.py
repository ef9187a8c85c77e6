"""Every asset, and the result names by which users select them."""

from collections.abc import Iterable
from itertools import groupby

from histoatlas_assets.assets import associations, clusters, prediction, report
from histoatlas_assets.assets.cohort.features import features
from histoatlas_assets.assets.cohort.patients import cohort
from histoatlas_assets.assets.cohort.slide_table import SLIDE_ASSETS, slide_table
from histoatlas_assets.assets.slides.cells import cells
from histoatlas_assets.assets.slides.families import FEATURE_FAMILIES
from histoatlas_assets.assets.slides.tissue_mask import tissue_mask
from histoatlas_assets.errors import InputError
from histoatlas_assets.incremental.definition import AssetDefinition
from histoatlas_assets.study.settings import SETTINGS_FILE
from histoatlas_assets.study.study import Study

_DECLARED_ASSETS = (
    *SLIDE_ASSETS,
    slide_table,
    *(asset for family in FEATURE_FAMILIES for asset in family.cohort_assets),
    features,
    cohort,
    *associations.ASSETS,
    *clusters.ASSETS,
    *prediction.ASSETS,
    report.report,
)
ASSETS = tuple(sorted(_DECLARED_ASSETS, key=lambda asset: asset.stage))
"""In topological order."""

ASSETS_BY_NAME = {asset.name: asset for asset in ASSETS}
EXTERNAL_INPUTS = tuple(dict.fromkeys(source for asset in ASSETS for source in asset.external_inputs))

ASSETS_BY_RESULT: dict[str, tuple[AssetDefinition, ...]] = {
    "tissue": (tissue_mask,),
    "cells": (cells,),
    "features": (features,),
    **associations.RESULTS,
    **clusters.RESULTS,
    **prediction.RESULTS,
    "report": (report.report,),
}
"""The assets behind each name that ``--only`` accepts."""


def select_assets(result_names: Iterable[str] | None) -> list[AssetDefinition]:
    """Return the assets of the named results and their ancestors, in topological order. None selects all.

    ``slide_table`` is always selected, and is written from whichever slide results exist.
    """
    if result_names is None:
        return list(ASSETS)
    selected = {slide_table}
    for name in result_names:
        if name not in ASSETS_BY_RESULT:
            raise InputError(f"--only does not know {name!r}. Choose from {', '.join(ASSETS_BY_RESULT)}.")
        for asset in ASSETS_BY_RESULT[name]:
            selected |= {asset, *asset.ancestors}
    return [asset for asset in ASSETS if asset in selected]


def validate_requested_results(study: Study) -> None:
    """Raise InputError if ``--only`` names a result that the settings disable."""
    for name in study.requested:
        if reason := ASSETS_BY_RESULT[name][-1].get_disabled_reason(study):
            raise InputError(f"--only {name} has nothing to do: {reason}. Add it to {study.root / SETTINGS_FILE}.")


def group_assets_by_stage(assets: Iterable[AssetDefinition] = ASSETS) -> list[list[AssetDefinition]]:
    """Group topologically ordered assets into those that can share a run, in execution order."""
    return [list(group) for _, group in groupby(assets, key=lambda asset: asset.stage)]
