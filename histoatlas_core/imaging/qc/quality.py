"""Slide quality control: measure the usable tissue, and decide whether to exclude the slide."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from pydantic import BaseModel, ConfigDict, NonNegativeFloat

from histoatlas_core.array_types import BoolArray, UInt8Array
from histoatlas_core.imaging.morphology import dilate_mask
from histoatlas_core.imaging.qc.focus import FOCUS_HALO_PX, FOCUS_MPP, find_blur, measure_contrast
from histoatlas_core.imaging.qc.tissue_detection import detect_tissue
from histoatlas_core.imaging.scan import PixelSource, map_tiles_to_lattice
from histoatlas_core.imaging.tiles import compute_covering_tiles
from histoatlas_core.labels import LATTICE_PIXEL_MM2, LATTICE_UM, Proportion, Surface

MAX_MPP = 1.5
MIN_HE_FRACTION = 0.12


class QcLimits(BaseModel):
    """The thresholds of the ``[qc]`` settings. Field names are settings keys."""

    model_config = ConfigDict(frozen=True)

    min_tissue_mm2: NonNegativeFloat = 1.0
    max_pen_fraction: Proportion = 0.2
    max_blur_fraction: Proportion = 0.5
    max_out_of_domain_fraction: Proportion = 0.5


def read_overview(slide: PixelSource, threads: int) -> UInt8Array:
    """Read the whole slide as an RGB image with one pixel per lattice pixel."""
    all_tiles = compute_covering_tiles(np.ones(slide.get_shape(LATTICE_UM), bool), tile_um=2048)
    return map_tiles_to_lattice(slide, all_tiles, LATTICE_UM, 0, lambda rgb: rgb, threads, channels=(3,))


def inspect_slide(
    slide: PixelSource, overview: UInt8Array, artefacts: bool, threads: int, region: BoolArray | None = None
) -> tuple[UInt8Array, dict[str, float | None]]:
    """Compute the QC mask and the QC measures of a slide.

    Parameters
    ----------
    slide : PixelSource
        The slide, which is read at ``FOCUS_MPP`` to measure focus.
    overview : ndarray of shape (rows, columns, 3)
        The output of ``read_overview``.
    artefacts : bool
        Whether to detect pen marks and blur.
    threads : int
        The number of threads that read tiles.
    region : ndarray of shape (rows, columns), optional
        The lattice pixels to analyse. The default is the whole slide.

    Returns
    -------
    surface : ndarray of shape (rows, columns)
        A ``Surface`` code for each lattice pixel.
    measures : dict
        ``tissue_area_mm2``, ``pen_fraction``, ``blur_fraction`` and ``he_share``; None for a value that was not
        measured.
    """
    detection = detect_tissue(overview, find_pen=artefacts)
    in_region = np.ones_like(detection.pen) if region is None else region
    tissue, stained, blur = detection.tissue & in_region, detection.stained & in_region, np.zeros_like(detection.pen)
    if artefacts:
        contrast = map_tiles_to_lattice(
            slide, compute_covering_tiles(tissue), FOCUS_MPP, FOCUS_HALO_PX, measure_contrast, threads, channels=(2,)
        )
        blur = find_blur(contrast, tissue) & dilate_mask(stained, 16)  # focus is undefined on bare glass
    surface = tissue.astype(np.uint8)
    surface[blur], surface[detection.pen], surface[~in_region] = Surface.blur, Surface.pen, Surface.outside_region
    inked_pixels = int((detection.pen_on_tissue & in_region).sum())
    total_pixels = int(stained.sum()) + inked_pixels
    return surface, {
        "tissue_area_mm2": int((stained & ~blur).sum()) * LATTICE_PIXEL_MM2,
        "pen_fraction": inked_pixels / total_pixels if artefacts and total_pixels else None,
        "blur_fraction": int((stained & blur).sum()) / total_pixels if artefacts and total_pixels else None,
        "he_share": detection.he_share,
    }


def get_qc_failures(measures: Mapping[str, Any], limits: QcLimits) -> dict[str, str]:
    """Return the reasons to exclude a slide, keyed by check name, with the root cause first."""
    failures = {}
    if (measures.get("mpp") or 0) > MAX_MPP:
        failures["resolution"] = f"too coarse: {measures['mpp']:.3g} µm/px, and nuclei need {MAX_MPP} or finer"
    if measures.get("he_share") is not None and measures["he_share"] < MIN_HE_FRACTION:
        failures["stain"] = "not H&E: its colours are those of fluorescence, immunohistochemistry or ink alone"
    for name, limit in (("pen", limits.max_pen_fraction), ("blur", limits.max_blur_fraction)):
        if (fraction := measures.get(f"{name}_fraction") or 0) > limit:
            failures[name] = f"{name} covers {fraction:.0%} of the tissue, over [qc] max_{name}_fraction = {limit:g}"
    if (fraction := measures.get("out_of_domain_fraction") or 0) > limits.max_out_of_domain_fraction:
        failures["out_of_domain"] = (
            f"{fraction:.0%} of the tissue is unlike the tissue model's training data, over [qc] "
            f"max_out_of_domain_fraction = {limits.max_out_of_domain_fraction:g}. Fine-tune the model on a few "
            "annotated slides with `histoatlas train`, or import a tissue mask"
        )
    area_mm2 = measures.get("viable_area_mm2", measures.get("tissue_area_mm2"))
    if area_mm2 == 0:
        failures["tissue_area"] = "no viable tissue was found"
    elif area_mm2 is not None and area_mm2 < limits.min_tissue_mm2:
        failures["tissue_area"] = (
            f"{area_mm2:.3g} mm² of viable tissue, under [qc] min_tissue_mm2 = {limits.min_tissue_mm2:g}"
        )
    return failures
