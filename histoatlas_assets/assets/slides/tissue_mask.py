"""The tissue mask of a slide, from a model or imported."""

from pathlib import Path
from typing import Any

import numpy as np

from histoatlas_assets.assets.external_inputs import IMPORTED_SEGMENTATIONS, SLIDE_FILES, TISSUE_WEIGHTS
from histoatlas_assets.assets.slides.imported_segmentations import read_imported_tissue
from histoatlas_assets.assets.slides.model_provenance import get_model_inputs, get_model_measures, save_unreadable_mask
from histoatlas_assets.assets.slides.slide_qc import (
    build_qc_check,
    get_imported_tissue_inputs,
    get_qc_exclusion,
    load_qc_mask,
    open_image,
    slide_qc,
)
from histoatlas_assets.incremental.definition import SLIDES, AssetContext, AssetOutput, incremental_asset
from histoatlas_assets.results.images import load_image, save_image
from histoatlas_assets.results.paths import SlidePaths
from histoatlas_core.array_types import BoolArray, UInt8Array
from histoatlas_core.imaging.overlay import draw_mask_overlay
from histoatlas_core.labels import DOMAIN_COLORS, TISSUE_COLORS, TISSUE_OVERLAY_COLORS, OverlayCode, Surface, Tissue
from histoatlas_core.spatial.compartments import measure_tissue_areas


def load_overview(context: AssetContext, shape: tuple[int, ...]) -> UInt8Array:
    """Load the slide's overview, or return a white image of ``shape`` if the slide has no image."""
    if not context.slide.has_image:
        return np.full((*shape, 3), 255, np.uint8)
    return load_image(context.slide_paths.overview)


def _get_fingerprint_inputs(context: AssetContext) -> dict[str, Any]:
    if context.slide.tissue:
        return get_imported_tissue_inputs(context)
    return get_model_inputs(context, context.study.tissue_model)


def _write_masks(
    context: AssetContext, outputs: SlidePaths, codes: UInt8Array, out_of_domain: BoolArray | None
) -> None:
    """Write the overview, the label images and the preview, in which out-of-domain tissue has its own colour."""
    from histoatlas_assets.results.ome_zarr import write_labels, write_overview

    overview, preview_codes = load_overview(context, codes.shape), codes
    write_overview(outputs.masks, overview)
    write_labels(outputs.masks, "tissue", codes, TISSUE_COLORS, label_names=["tissue"])
    if out_of_domain is not None:
        label_names = ["tissue", "out_of_domain"]
        write_labels(outputs.masks, "out_of_domain", out_of_domain.view(np.uint8), DOMAIN_COLORS, label_names)
        preview_codes = np.where(out_of_domain, np.uint8(OverlayCode.out_of_domain), codes)
    preview = draw_mask_overlay(overview, preview_codes, TISSUE_OVERLAY_COLORS)
    save_image(outputs.get_preview_path(context.asset.name), preview)


@incremental_asset(
    partitions=SLIDES,
    deps=[slide_qc],
    external_inputs=[SLIDE_FILES, TISSUE_WEIGHTS, IMPORTED_SEGMENTATIONS],
    group_name="slides",
    kinds={"pytorch", "zarr"},
    code_version=2,
    fingerprint_inputs=_get_fingerprint_inputs,
    skip_if=get_qc_exclusion,
    checks=[
        build_qc_check("out_of_domain", "Most of the tissue resembles the model's training data."),
        build_qc_check("tissue_area", "The mask holds enough viable tissue."),
    ],
)
def tissue_mask(context: AssetContext, output_directory: Path) -> AssetOutput:
    """One pixel is 8 µm of a slide, with its tissue class."""
    outputs = SlidePaths.create_directory(output_directory, context.key)
    surface = load_qc_mask(context)
    out_of_domain, out_of_domain_fraction = None, None
    if context.slide.tissue:
        codes, classes = read_imported_tissue(context, None if surface is None else surface.shape)
        provenance: dict[str, Any] = {"model": "imported", "classes": classes}
    else:
        from histoatlas_core.segmentation.stitching import segment_tissue

        assert surface is not None
        model, usable = context.study.tissue_model, surface == Surface.tissue
        context.log.info("Segmenting tissue with the model %s.", model.name)
        with open_image(context) as slide:
            mask = segment_tissue(slide, usable, model.load_segmenter(), context.study.threads)
        (codes, out_of_domain), out_of_domain_fraction = mask, mask.out_of_domain_fraction
        surface[slide.unreadable_mask] = Surface.unreadable
        save_unreadable_mask(context, outputs, slide)
        provenance = get_model_measures(model)
    if surface is not None:
        codes[np.isin(surface, (Surface.pen, Surface.blur, Surface.unreadable))] = Tissue.junk
        codes[surface == Surface.outside_region] = Tissue.whitespace

    _write_masks(context, outputs, codes, out_of_domain)
    measures = {**provenance, **measure_tissue_areas(codes), "out_of_domain_fraction": out_of_domain_fraction}
    return AssetOutput(outputs.list_outputs(), measures)
