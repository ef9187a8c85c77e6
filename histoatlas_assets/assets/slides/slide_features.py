"""The histomic features of a slide. They are stored in its record, from which the ``features`` asset collects them."""

from pathlib import Path
from typing import Any

import polars as pl

from histoatlas_assets.assets.slides.bands import bands, load_geometry
from histoatlas_assets.assets.slides.cells import cells
from histoatlas_assets.assets.slides.slide_qc import get_qc_exclusion
from histoatlas_assets.assets.slides.tissue_mask import tissue_mask
from histoatlas_assets.incremental.definition import (
    SLIDES,
    AssetCheck,
    AssetContext,
    AssetOutput,
    CheckResult,
    incremental_asset,
)
from histoatlas_core.features import HISTOMICS, compute_histomics
from histoatlas_core.features.catalogue import MIN_FRACTION_ON_TISSUE
from histoatlas_core.features.context import COUNTED_TYPES

_HEADLINE_FEATURES = ("tumor_area_fraction", "intratumoral_cancer_cell_density", "intratumoral_lymphocyte_density")
_MIN_CELLS_PER_MM2, _MAX_CELLS_PER_MM2 = 200, 25_000


def _get_fingerprint_inputs(context: AssetContext) -> dict[str, Any]:
    return {
        "parameters": context.settings.features.model_dump(exclude={"families"}),
        "cell_types": context.settings.models.cell_types if context.slide.cells else None,
    }


def _check_cells_on_tissue(context: AssetContext) -> CheckResult:
    fraction = context.measures["share_of_cells_on_tissue"]
    if fraction is None:
        return CheckResult(False, "The slide has no nuclei.")
    passed = fraction >= MIN_FRACTION_ON_TISSUE
    advice = "" if passed else " If they were imported, check that positions are in µm, and the mask's tissue_mpp."
    return CheckResult(passed, f"{fraction:.0%} of the nuclei lie on tissue.{advice}")


def _check_cell_density(context: AssetContext) -> CheckResult:
    tissue = context.measures["regions"]["tissue"]
    density = sum(tissue[name] for name in COUNTED_TYPES) / tissue["area_mm2"]
    message = f"{density:,.0f} nuclei per mm² of tissue."
    if _MIN_CELLS_PER_MM2 <= density <= _MAX_CELLS_PER_MM2:
        return CheckResult(True, message)
    advice = f"Expected {_MIN_CELLS_PER_MM2} to {_MAX_CELLS_PER_MM2:,}: check the slide's µm/px and its overlay."
    return CheckResult(False, f"{message} {advice}")


def _check_tumor_agreement(context: AssetContext) -> CheckResult:
    tumor, stroma = (context.measures["regions"][name] for name in ("tumor", "stroma"))
    if not (tumor["area_mm2"] and stroma["area_mm2"] and tumor["tumor"] + stroma["tumor"]):
        return CheckResult(True, "There is no tumour, no stroma or no tumour cell to compare.")
    tumor_density, stroma_density = (region["tumor"] / region["area_mm2"] for region in (tumor, stroma))
    message = f"Tumour cells per mm²: {tumor_density:,.0f} in tumour and {stroma_density:,.0f} in stroma."
    return CheckResult(tumor_density > stroma_density, message)


@incremental_asset(
    partitions=SLIDES,
    deps=[cells, bands],
    group_name="slides",
    kinds={"numpy"},
    code_version=1,
    fingerprint_inputs=_get_fingerprint_inputs,
    skip_if=get_qc_exclusion,
    checks=[
        AssetCheck("cells_on_tissue", "The nuclei and the tissue mask are aligned.", _check_cells_on_tissue),
        AssetCheck("cell_density", "The density of nuclei is plausible for tissue.", _check_cell_density),
        AssetCheck(
            "tumor_agreement", "Tumour cells are denser in the tumour mask than in stroma.", _check_tumor_agreement
        ),
    ],
    columns={feature.name: f"{feature.description} ({feature.unit})" for feature in HISTOMICS},
)
def slide_features(context: AssetContext, output_directory: Path) -> AssetOutput:
    """One value is a feature of a slide."""
    nuclei = pl.scan_parquet(context.slide_paths.cells, glob=False).drop("outline", "score").collect()
    declared_types = context.inputs["cell_types"]
    measures = compute_histomics(load_geometry(context), nuclei, context.settings.features, declared_types)

    # The possible types of imported cells can depend on the whole study, so display only what this slide supports.
    cell_measures = context.get_upstream(cells).measures
    cell_types = cell_measures["classes"] or declared_types or cell_measures["seen"]
    tissue_classes = context.get_upstream(tissue_mask).measures["classes"]
    headline = {
        feature.name: measures["values"][feature.name]
        for feature in HISTOMICS
        if feature.name in _HEADLINE_FEATURES and not feature.get_unsupported_reason(cell_types, tissue_classes)
    }
    return AssetOutput([], {**headline, **measures})
