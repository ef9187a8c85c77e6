"""Distance bands around the tumour boundary."""

from pathlib import Path

import numpy as np

from histoatlas_assets.assets.slides.cells import cells
from histoatlas_assets.assets.slides.slide_qc import get_qc_exclusion
from histoatlas_assets.assets.slides.tissue_mask import load_overview, tissue_mask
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
from histoatlas_core.array_types import BoolArray, UInt8Array
from histoatlas_core.imaging.overlay import draw_mask_overlay
from histoatlas_core.labels import BAND_COLORS, LATTICE_PIXEL_MM2, Surface, Tissue
from histoatlas_core.spatial.bands import (
    BandGeometry,
    classify_growth_pattern,
    compute_micro_interface_ratio,
    measure_geometry,
)
from histoatlas_core.spatial.compartments import measure_tissue_areas

_MAX_MICRO_INTERFACE_RATIO = 100


def _load_unreadable_mask(context: AssetContext) -> BoolArray | None:
    """Return the union of the areas that QC and the two models could not decode, or None without an image."""
    if not context.slide.has_image:
        return None
    paths = context.slide_paths
    unreadable: BoolArray = load_image(paths.qc_mask) == Surface.unreadable
    for asset in (tissue_mask, cells):
        mask_path = paths.get_unreadable_mask_path(asset.name)
        if mask_path.exists():
            unreadable |= load_image(mask_path) > 0
    return unreadable


def load_tissue_codes(context: AssetContext) -> UInt8Array:
    """Load the slide's tissue mask, with every unreadable area set to junk."""
    from histoatlas_assets.results.ome_zarr import read_labels

    codes, unreadable = read_labels(context.slide_paths.masks, "tissue"), _load_unreadable_mask(context)
    if unreadable is not None:
        codes[unreadable] = Tissue.junk
    return codes


def load_geometry(context: AssetContext) -> BandGeometry:
    return measure_geometry(load_tissue_codes(context), context.settings.bands)


def _check_tiles_readable(context: AssetContext) -> CheckResult:
    if area_mm2 := context.measures["unreadable_area_mm2"]:
        return CheckResult(False, f"{area_mm2:.3g} mm² could not be decoded and is excluded. Copy the slide again.")
    return CheckResult(True, "Every tile was decoded.")


def _check_interface_ratio(context: AssetContext) -> CheckResult:
    ratio = context.measures["micro_interface_ratio"]
    if ratio is None:
        return CheckResult(True, "The tumour has no outer boundary to compare with.")
    passed = ratio <= _MAX_MICRO_INTERFACE_RATIO
    advice = "" if passed else " The mask may be speckled: inspect its overlay."
    return CheckResult(passed, f"The tumour's boundary is {ratio:.1f} times as long as its outer boundary.{advice}")


@incremental_asset(
    partitions=SLIDES,
    deps=[tissue_mask, cells],
    group_name="slides",
    kinds={"numpy", "zarr"},
    code_version=1,
    fingerprint_inputs=lambda context: context.settings.bands.model_dump(),
    skip_if=get_qc_exclusion,
    checks=[
        AssetCheck("readable", "Every tile that was needed could be decoded.", _check_tiles_readable),
        AssetCheck("micro_interface_ratio", "The tumour mask is not speckled.", _check_interface_ratio),
    ],
)
def bands(context: AssetContext, output_directory: Path) -> AssetOutput:
    """One pixel is 8 µm of tissue: tumour core or front, or near or far outside the tumour."""
    from histoatlas_assets.results.ome_zarr import write_labels

    geometry, unreadable = load_geometry(context), _load_unreadable_mask(context)
    outputs = SlidePaths.create_directory(output_directory, context.key)
    has_out_of_domain_mask = context.get_upstream(tissue_mask).measures.get("out_of_domain_fraction") is not None
    label_names = ["tissue", "bands", *(["out_of_domain"] if has_out_of_domain_mask else [])]
    write_labels(outputs.masks, "bands", geometry.bands, BAND_COLORS, label_names)
    overview, preview_path = load_overview(context, geometry.bands.shape), outputs.get_preview_path(context.asset.name)
    save_image(preview_path, draw_mask_overlay(overview, geometry.bands, BAND_COLORS))
    measures = {
        **measure_tissue_areas(geometry.compartments),
        "unreadable_area_mm2": None if unreadable is None else int(np.sum(unreadable)) * LATTICE_PIXEL_MM2,
        "growth_pattern": classify_growth_pattern(geometry, context.settings.bands),
        "micro_interface_ratio": compute_micro_interface_ratio(geometry, context.settings.bands),
    }
    return AssetOutput(outputs.to_relative_paths(*outputs.band_outputs, preview_path), measures)
