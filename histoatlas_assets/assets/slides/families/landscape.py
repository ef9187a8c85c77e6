"""The landscape family: the spatial distribution of tumour, stroma and immune cells across the tumour."""

from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from histoatlas_assets.assets.external_inputs import MINI_PATCH_WEIGHTS, SLIDE_FILES
from histoatlas_assets.assets.slides.bands import bands, load_tissue_codes
from histoatlas_assets.assets.slides.cells import cells
from histoatlas_assets.assets.slides.families.family import FeatureFamily, build_disabled_reason_getter
from histoatlas_assets.assets.slides.model_provenance import save_unreadable_mask
from histoatlas_assets.assets.slides.slide_qc import get_qc_exclusion, open_image
from histoatlas_assets.assets.slides.tissue_mask import tissue_mask
from histoatlas_assets.incremental.definition import (
    SLIDES,
    AssetCheck,
    AssetContext,
    AssetOutput,
    CheckResult,
    incremental_asset,
)
from histoatlas_assets.results.paths import SlidePaths
from histoatlas_assets.sources.models.mini_patches import MiniPatchModel, load_mini_patch_classifier
from histoatlas_core.array_types import BoolArray, UInt8Array
from histoatlas_core.features.landscape import COMPONENTS, LANDSCAPE
from histoatlas_core.features.landscape.maps import (
    UNCOUNTED,
    classify_from_masks,
    classify_from_pixels,
    count_patch_classes,
    select_mini_patches,
)
from histoatlas_core.imaging.morphology import close_mask
from histoatlas_core.labels import CELL_TYPES, TISSUE_COLORS, Tissue
from histoatlas_core.spatial.compartments import compute_compartments, is_tissue

_COLORS = {
    name: TISSUE_COLORS[code] for name, code in zip(COMPONENTS, (Tissue.tumor, Tissue.stroma, Tissue.tils), strict=True)
}


def _get_fingerprint_inputs(context: AssetContext) -> dict[str, Any]:
    settings, model = context.settings, context.study.mini_patch_model
    inputs = {"parameters": settings.landscape.model_dump(exclude={"model"})}
    if model:
        return inputs | {"weights": model.identity}
    return inputs | {"cell_types": settings.models.cell_types if context.slide.cells else None}


def _get_null_reason(context: AssetContext) -> str | None:
    """Return why the slide has no landscape. ``features`` later decides which types imported cells can have."""
    if context.study.mini_patch_model:
        return None if context.slide.has_image else "[landscape] model needs the slide's image"
    cell_types = context.get_upstream(cells).measures["classes"] or context.inputs["cell_types"] or CELL_TYPES
    return LANDSCAPE[0].get_unsupported_reason(cell_types, context.get_upstream(tissue_mask).measures["classes"])


def _classify_with_model(
    context: AssetContext, model: MiniPatchModel, outputs: SlidePaths, patch_mask: BoolArray
) -> UInt8Array:
    with open_image(context) as slide:
        classes = classify_from_pixels(slide, load_mini_patch_classifier(model), patch_mask)
    save_unreadable_mask(context, outputs, slide)
    if slide.unreadable_mask.any():
        classes[select_mini_patches(slide.unreadable_mask, context.settings.landscape)] = UNCOUNTED
    return classes


def _classify_mini_patches(context: AssetContext, outputs: SlidePaths, null_reason: str | None) -> UInt8Array:
    """Return the class of each mini-patch. With a ``null_reason``, all are ``UNCOUNTED``."""
    settings, codes = context.settings, load_tissue_codes(context)
    compartments = compute_compartments(codes, settings.bands.min_island_um2)
    region = is_tissue(compartments)
    if not context.slide.region:  # with a region in the manifest, the mask is already blank outside it
        region &= close_mask(compartments == Tissue.tumor, settings.bands.macro_closing_um)
    patch_mask = select_mini_patches(np.zeros_like(region) if null_reason else region, settings.landscape)
    model = context.study.mini_patch_model
    if model and not null_reason:
        return _classify_with_model(context, model, outputs, patch_mask)
    compartments[(codes == Tissue.tils) & region] = Tissue.tils
    nuclei = pl.scan_parquet(context.slide_paths.cells, glob=False).select("x_um", "y_um", "cell_type").collect()
    return np.where(patch_mask, classify_from_masks(compartments, nuclei, settings.landscape), UNCOUNTED)


def _check_patch_count(context: AssetContext) -> CheckResult:
    from histoatlas_core.features.landscape.summary import MIN_PATCHES

    passed = context.measures["patches"] >= MIN_PATCHES
    advice = "" if passed else f" Most parameters need {MIN_PATCHES}. For small samples, lower [landscape] patch_side."
    return CheckResult(passed, f"{context.measures['patches']} patches are on the maps.{advice}")


@incremental_asset(
    partitions=SLIDES,
    deps=[cells, bands],
    external_inputs=[SLIDE_FILES, MINI_PATCH_WEIGHTS],
    group_name="slides",
    kinds={"numpy", "zarr"},
    code_version=1,
    fingerprint_inputs=_get_fingerprint_inputs,
    get_disabled_reason=build_disabled_reason_getter("landscape"),
    skip_if=get_qc_exclusion,
    checks=[AssetCheck("patches", "The tumour region has enough patches for the features.", _check_patch_count)],
    columns={feature.name: f"{feature.description} ({feature.unit})" for feature in LANDSCAPE},
)
def landscape(context: AssetContext, output_directory: Path) -> AssetOutput:
    """One pixel is a patch of the tumour region, with its fractions of tumour, stroma and immune cells."""
    from histoatlas_assets.results.ome_zarr import write_fraction_maps
    from histoatlas_core.features.landscape.summary import summarize_landscape

    parameters, null_reason = context.settings.landscape, _get_null_reason(context)
    outputs = SlidePaths.create_directory(output_directory, context.key)
    counts = count_patch_classes(_classify_mini_patches(context, outputs, null_reason), parameters)
    maps, values, null_reasons, neighbor_fraction = summarize_landscape(counts, parameters)
    attributes = {"gini_neighbour_share": neighbor_fraction}
    write_fraction_maps(outputs.landscape, maps, _COLORS, parameters.patch_um, attributes)
    measures = {
        "patches": int(np.isfinite(maps[0]).sum()),
        "values": values,
        "null_reasons": dict.fromkeys(values, null_reason) if null_reason else null_reasons,
    }
    return AssetOutput(outputs.list_outputs(), measures | attributes)


FAMILY = FeatureFamily(
    "landscape", LANDSCAPE, landscape, has_own_model=lambda study: study.mini_patch_model is not None
)
