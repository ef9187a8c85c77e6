"""Slide quality control, and the exclusion rule that every later slide asset applies."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import numpy as np

from histoatlas_assets.assets.external_inputs import IMPORTED_SEGMENTATIONS, SLIDE_FILES
from histoatlas_assets.hashing import compute_fingerprint, hash_file
from histoatlas_assets.incremental.definition import (
    SLIDES,
    AssetCheck,
    AssetContext,
    AssetOutput,
    CheckResult,
    incremental_asset,
)
from histoatlas_assets.results.images import load_image, save_image
from histoatlas_assets.results.paths import SlidePaths
from histoatlas_assets.sources.gdc.streaming import ensure_local_copy
from histoatlas_assets.sources.segmentations import hash_imported_file
from histoatlas_assets.sources.segmentations.coordinates import CoordinateFrame
from histoatlas_assets.sources.slides.discovery import hash_slide
from histoatlas_assets.sources.slides.reader import SlideReader, open_slide
from histoatlas_core.array_types import UInt8Array
from histoatlas_core.imaging.overlay import draw_mask_overlay
from histoatlas_core.imaging.qc.quality import MAX_MPP, get_qc_failures, inspect_slide, read_overview
from histoatlas_core.labels import LATTICE_PIXEL_MM2, LATTICE_UM, SURFACE_COLORS, Surface

_MAX_UNREADABLE_FRACTION = 0.5


def open_image(context: AssetContext) -> AbstractContextManager[SlideReader]:
    return open_slide(ensure_local_copy(context.slide.path), context.slide.mpp, context.settings.slides.mpp)


def find_qc_failures(context: AssetContext, measures: Mapping[str, Any]) -> dict[str, str]:
    """Apply the current ``[qc]`` limits to stored measures, so that changing a limit recomputes nothing."""
    return get_qc_failures(measures, context.settings.qc)


def get_qc_exclusion(context: AssetContext) -> str | None:
    """Return why the slide is excluded, given the measures of the asset's direct dependencies, or None."""
    measures: dict[str, Any] = {}
    for dep in context.asset.deps:
        measures |= context.get_upstream(dep).measures
    return next(iter(find_qc_failures(context, measures).values()), None)


def build_qc_check(name: str, description: str) -> AssetCheck:
    def evaluate_check(context: AssetContext) -> CheckResult:
        failure = find_qc_failures(context, context.measures).get(name)
        return CheckResult(failure is None, f"Excluded: {failure}" if failure else "The slide is within the limit.")

    return AssetCheck(name, description, evaluate_check)


def load_qc_mask(context: AssetContext) -> UInt8Array | None:
    """Load the QC mask. Without an image it marks only the region; without a region either, return None."""
    if not (context.slide.has_image or context.slide.region):
        return None
    return load_image(context.slide_paths.qc_mask)


def get_measured_frame(qc_measures: Mapping[str, Any]) -> CoordinateFrame:
    """Return the coordinate frame that ``slide_qc`` read from a slide's image."""
    mpp_xy, corner_px, size_px = map(tuple, qc_measures["frame"])
    return CoordinateFrame(mpp_xy, corner_px, size_px)


def get_declared_frame(context: AssetContext) -> CoordinateFrame:
    """Return the coordinate frame of a slide without an image, from the manifest and the settings."""
    mpp = context.slide.mpp
    return CoordinateFrame((mpp, mpp)) if mpp else CoordinateFrame(fallback_mpp=context.settings.slides.mpp)


def get_pixel_frame(context: AssetContext) -> CoordinateFrame:
    """Return the mapping between the slide's pixels and µm."""
    if context.slide.has_image:
        return get_measured_frame(context.get_upstream(slide_qc).measures)
    return get_declared_frame(context)


def get_imported_tissue_inputs(context: AssetContext) -> dict[str, Any]:
    """Return the fingerprint inputs of an imported tissue mask."""
    slide = context.slide
    assert slide.tissue
    scale = {"tissue_mpp": slide.tissue_mpp} if slide.tissue_mpp else {"frame": get_pixel_frame(context)}
    return {"mask": hash_imported_file(slide.tissue), "classes": context.settings.imports.tissue, **scale}


def _get_fingerprint_inputs(context: AssetContext) -> dict[str, Any]:
    slide, settings = context.slide, context.settings
    inputs: dict[str, Any] = {"mpp": slide.mpp, "fallback_mpp": None if slide.mpp else settings.slides.mpp}
    if slide.region:
        inputs["region"] = hash_imported_file(slide.region)
    if not slide.has_image:
        return inputs | get_imported_tissue_inputs(context) if slide.region else {}
    inputs |= {"slide": hash_slide(slide.path), "artefacts": settings.qc.artefacts}
    stored = context.stored_record
    if stored and stored.inputs.get("slide") == inputs["slide"] and stored.measures.get("states_mpp"):
        # This slide states its own µm/px, so setting [slides] mpp for another slide must not invalidate it.
        inputs["fallback_mpp"] = stored.inputs["fallback_mpp"]
    return inputs


def _save_region_mask(context: AssetContext, outputs: SlidePaths) -> None:
    """Save the QC mask of a slide that has no image, if it has a region."""
    from histoatlas_assets.sources.segmentations.masks import read_tissue
    from histoatlas_assets.sources.segmentations.regions import read_region

    slide = context.slide
    if slide.region and slide.tissue:
        region, frame = read_region(slide.region), get_declared_frame(context)
        shape = read_tissue(slide.tissue, slide.tissue_mpp, frame, context.settings.imports.tissue).codes.shape
        surface = np.where(region.to_lattice_mask(shape, frame), Surface.tissue, Surface.outside_region)
        save_image(outputs.qc_mask, surface.astype(np.uint8))


@incremental_asset(
    partitions=SLIDES,
    external_inputs=[SLIDE_FILES, IMPORTED_SEGMENTATIONS],
    group_name="slides",
    kinds={"numpy"},
    code_version=3,
    fingerprint_inputs=_get_fingerprint_inputs,
    checks=[
        build_qc_check("resolution", "The resolution is fine enough to show nuclei."),
        build_qc_check("stain", "The slide is stained with H&E."),
        build_qc_check("tissue_area", "There is enough usable tissue."),
        build_qc_check("pen", "Little of the tissue is under ink."),
        build_qc_check("blur", "Most of the tissue is in focus."),
    ],
)
def slide_qc(context: AssetContext, output_directory: Path) -> AssetOutput:
    """One pixel is 8 µm of a slide: glass, usable tissue, pen, blur or unreadable."""
    from histoatlas_assets.sources.segmentations.regions import read_region
    from histoatlas_assets.sources.slides.formats import build_unreadable_error

    outputs = SlidePaths.create_directory(output_directory, context.key)
    if not context.slide.has_image:
        _save_region_mask(context, outputs)
        return AssetOutput(outputs.list_outputs())

    region, threads = read_region(context.slide.region) if context.slide.region else None, context.study.threads
    with open_image(context) as slide:
        frame = CoordinateFrame.from_slide(slide)
        scale = {"mpp": slide.mpp, "states_mpp": slide.mpp_xy is slide.pyramid.stated_mpp, "frame": frame[:3]}
        if slide.mpp > MAX_MPP:
            return AssetOutput([], scale)
        if not slide.pyramid.is_color:
            return AssetOutput([], {**scale, "he_share": 0.0})
        region_mask = region.to_lattice_mask(slide.get_shape(LATTICE_UM), frame) if region else None
        overview = read_overview(slide, threads)
        surface, measures = inspect_slide(slide, overview, context.settings.qc.artefacts, threads, region_mask)

    in_region = surface != Surface.outside_region
    unreadable = slide.unreadable_mask & in_region
    if unreadable.sum() > _MAX_UNREADABLE_FRACTION * in_region.sum():
        raise build_unreadable_error(context.slide.path, "most of its tiles cannot be decoded")
    surface[unreadable] = Surface.unreadable
    measures["unreadable_area_mm2"] = int(unreadable.sum()) * LATTICE_PIXEL_MM2
    save_image(outputs.overview, overview)
    save_image(outputs.qc_mask, surface)
    save_image(outputs.get_preview_path(context.asset.name), draw_mask_overlay(overview, surface, SURFACE_COLORS))
    digest = compute_fingerprint(context.inputs["slide"], slide.mpp_xy, hash_file(outputs.qc_mask))
    return AssetOutput(outputs.list_outputs(), {**scale, **measures}, digest)
