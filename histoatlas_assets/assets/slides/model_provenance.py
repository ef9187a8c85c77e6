"""The fingerprint inputs and measures that identify the model behind a tissue mask or a cell table."""

from typing import Any

import numpy as np

from histoatlas_assets.incremental.definition import AssetContext
from histoatlas_assets.results.images import save_image
from histoatlas_assets.results.paths import SlidePaths
from histoatlas_assets.sources.models.registry import ModelSpec
from histoatlas_assets.sources.slides.reader import SlideReader


def get_model_inputs(context: AssetContext, model: ModelSpec) -> dict[str, Any]:
    """Return the fingerprint inputs of a model. Published weights that are not downloaded are assumed unchanged."""
    stored = context.stored_record if model.pending_download else None
    return stored.inputs if stored and stored.measures.get("model") == model.name else {"weights": model.identity}


def get_model_measures(model: ModelSpec) -> dict[str, Any]:
    return {"model": model.name, "classes": list(model.classes)}


def save_unreadable_mask(context: AssetContext, outputs: SlidePaths, slide: SlideReader) -> None:
    """Save the mask of the areas that could not be decoded while ``slide`` was read, if there are any."""
    if slide.unreadable_mask.any():
        save_image(outputs.get_unreadable_mask_path(context.asset.name), slide.unreadable_mask.view(np.uint8))
