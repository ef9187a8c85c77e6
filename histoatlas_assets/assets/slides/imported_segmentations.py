"""Read a slide's imported cells and tissue mask."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import polars as pl

from histoatlas_assets.assets.slides.slide_qc import get_imported_tissue_inputs, get_pixel_frame, load_qc_mask
from histoatlas_assets.incremental.definition import AssetContext
from histoatlas_assets.sources.segmentations import hash_imported_file
from histoatlas_assets.sources.segmentations.documents import detect_syntax
from histoatlas_core.imaging.tiles import sample_lattice
from histoatlas_core.labels import Surface

if TYPE_CHECKING:
    from histoatlas_assets.sources.segmentations.masks import TissueMask


def get_imported_cells_inputs(context: AssetContext) -> dict[str, Any]:
    """Return the fingerprint inputs of imported cells. Without an image, the mask gives the slide's size."""
    slide = context.slide
    assert slide.cells
    inputs = {
        "cells": hash_imported_file(slide.cells),
        "types": context.settings.imports.cells,
        "cells_mpp": slide.cells_mpp,
        "frame": get_pixel_frame(context),
    }
    return inputs if slide.has_image else inputs | get_imported_tissue_inputs(context)


def read_imported_cells(context: AssetContext) -> Iterator[pl.DataFrame]:
    """Yield batches of the cells that are inside the slide's region."""
    from histoatlas_assets.sources.segmentations.cells import read_cells
    from histoatlas_assets.sources.segmentations.masks import infer_slide_size_px

    slide, frame = context.slide, get_pixel_frame(context)
    assert slide.cells
    mpp = slide.mpp or frame.fallback_mpp
    if not slide.has_image and slide.tissue and slide.tissue_mpp and mpp and detect_syntax(slide.cells):
        frame = frame._replace(mask_size_px=infer_slide_size_px(slide.tissue, slide.tissue_mpp, mpp))
    surface = load_qc_mask(context) if slide.region else None
    in_region = None if surface is None else surface != Surface.outside_region
    for batch in read_cells(slide.cells, frame, context.settings.imports.cells, slide.cells_mpp):
        if in_region is None:
            yield batch
        else:
            yield batch.filter(sample_lattice(in_region, *batch["x_um", "y_um"].to_numpy().T))


def read_imported_tissue(context: AssetContext, shape: tuple[int, int] | None) -> TissueMask:
    from histoatlas_assets.sources.segmentations.masks import read_tissue

    slide = context.slide
    assert slide.tissue
    return read_tissue(slide.tissue, slide.tissue_mpp, get_pixel_frame(context), context.settings.imports.tissue, shape)
