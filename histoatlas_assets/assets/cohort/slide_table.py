"""``slides.parquet``: the processing status of every slide."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import polars as pl

from histoatlas_assets.assets.external_inputs import CLINICAL_TABLE
from histoatlas_assets.assets.slides.bands import bands
from histoatlas_assets.assets.slides.cells import cells
from histoatlas_assets.assets.slides.families import FEATURE_FAMILIES
from histoatlas_assets.assets.slides.slide_qc import find_qc_failures, slide_qc
from histoatlas_assets.assets.slides.tissue_mask import tissue_mask
from histoatlas_assets.errors import format_truncated_list
from histoatlas_assets.hashing import compute_fingerprint
from histoatlas_assets.incremental.definition import (
    AssetCheck,
    AssetContext,
    AssetDefinition,
    AssetOutput,
    CheckResult,
    TaskState,
    incremental_asset,
)
from histoatlas_assets.incremental.planner import Plan
from histoatlas_assets.results.paths import ResultPaths
from histoatlas_assets.study.study import Study

SLIDE_ASSETS = (slide_qc, tissue_mask, cells, bands, *(family.asset for family in FEATURE_FAMILIES))

_MAX_LISTED_SLIDES = 20

SLIDES_SCHEMA = pl.Schema(
    [
        *((name, pl.String()) for name in ("slide", "key", "patient", "cancer_type", "site", "status", "reason")),
        *((name, pl.Float64()) for name in ("mpp", "tissue_area_mm2", "pen_fraction", "blur_fraction")),
        ("unreadable_area_mm2", pl.Float64()),
        ("growth_pattern", pl.String()),
        ("micro_interface_ratio", pl.Float64()),
        ("n_cells", pl.Int64()),
        ("out_of_domain_fraction", pl.Float64()),
    ]
)


class SlideOutcome(NamedTuple):
    status: str
    """``ok``, ``excluded``, ``failed``, or ``waiting`` while a requested asset is stale."""
    reason: str | None = None


def _list_slide_results(
    study: Study, key: str, get_result: Callable[[AssetDefinition, str], AssetContext]
) -> list[AssetContext]:
    return [get_result(asset, key) for asset in SLIDE_ASSETS if not asset.get_disabled_reason(study)]


def _classify_outcome(study: Study, results: Sequence[AssetContext]) -> SlideOutcome:
    for result in results:
        if qc_failures := find_qc_failures(result, result.measures):
            return SlideOutcome("excluded", next(iter(qc_failures.values())))
    for result in results:
        if result.state is TaskState.failed:
            return SlideOutcome("failed", result.reason)
    for result in results:
        if result.state is TaskState.stale and (study.only is None or result.asset.name in study.only):
            return SlideOutcome("waiting", f"not processed yet: {result.asset.name} is out of date")
    return SlideOutcome("ok")


def get_slide_outcome(plan: Plan, key: str) -> SlideOutcome:
    return _classify_outcome(plan.study, _list_slide_results(plan.study, key, plan.get_task))


def _build_rows(context: AssetContext) -> list[list[Any]]:
    """Build a row for each slide from its current results. A slide that is still waiting is listed as failed."""
    study, rows, columns = context.study, [], list(SLIDES_SCHEMA)
    cancer_types = study.get_cancer_types(study.slides.values())
    for (key, slide), cancer_type in zip(study.slides.items(), cancer_types, strict=True):
        results = _list_slide_results(study, key, context.get_upstream)
        row: dict[str, Any] = {}
        for result in results:
            row |= result.measures
        status, reason = _classify_outcome(study, results)
        row |= {"slide": slide.name, "key": key, "patient": slide.patient, "site": slide.site, "reason": reason}
        row |= {"cancer_type": cancer_type, "status": "failed" if status == "waiting" else status}
        rows.append([row.get(name) for name in columns])
    return rows


def _get_fingerprint_inputs(context: AssetContext) -> dict[str, Any]:
    """Hash the rows without ``out_of_domain_fraction``, which format 1 lacks and the upstream versions cover."""
    return {"slides": compute_fingerprint([row[:-1] for row in _build_rows(context)])}


def _describe_model_mixture(context: AssetContext, asset: AssetDefinition, slides: pl.DataFrame) -> str | None:
    """List the slides by the model that computed ``asset``, if there are several. The largest group may be counted."""
    slides_by_model: dict[str, list[str]] = {}
    for key, name in slides["key", "slide"].iter_rows():
        if model := context.get_upstream(asset, key).measures.get("model"):
            slides_by_model.setdefault(model, []).append(name)
    if len(slides_by_model) < 2:
        return None
    (main_model, main_slides), *other_groups = sorted(slides_by_model.items(), key=lambda group: -len(group[1]))
    parts = [f"{model} for {format_truncated_list(names, _MAX_LISTED_SLIDES)}" for model, names in other_groups]
    main_text = ", ".join(main_slides) if len(main_slides) <= _MAX_LISTED_SLIDES else f"{len(main_slides)} slides"
    return f"{asset.name}: {'; '.join(parts)}; {main_model} for {main_text}."


def _check_mixed_models(context: AssetContext) -> CheckResult:
    slides = pl.read_parquet(context.paths.slide_table, glob=False).filter(status="ok")
    descriptions = [_describe_model_mixture(context, asset, slides) for asset in (tissue_mask, cells)]
    if any(descriptions):
        advice = "Differences between models can be mistaken for differences between patients: use one for all slides."
        return CheckResult(False, " ".join([*filter(None, descriptions), advice]))
    return CheckResult(True, "All slides were segmented by the same models.")


@incremental_asset(
    fan_in_deps=SLIDE_ASSETS,
    external_inputs=[CLINICAL_TABLE],
    group_name="cohort",
    kinds={"polars", "parquet"},
    code_version=1,
    fingerprint_inputs=_get_fingerprint_inputs,
    checks=[AssetCheck("mixed_models", "Every slide was segmented by the same models.", _check_mixed_models)],
    columns={
        "slide": "The path under the slides directory",
        "key": "Its partition key, and its directory under results/slides",
        "patient": "From the manifest, a TCGA barcode, or the file name",
        "cancer_type": "From the manifest, else the clinical table, else the subdirectory",
        "site": "From the manifest or a TCGA barcode",
        "status": "ok, excluded or failed",
        "reason": "Why it was excluded or failed",
        "mpp": "µm per pixel of level 0",
        "tissue_area_mm2": "Usable tissue, which excludes ink, blur, fat and glass",
        "pen_fraction": "The fraction of the tissue that is under ink",
        "blur_fraction": "The fraction of the tissue that is out of focus",
        "unreadable_area_mm2": "The area that could not be decoded, and is excluded from every measure",
        "n_cells": "Nuclei detected or imported",
        "out_of_domain_fraction": "The fraction of the tissue that is unlike the model's training data, and excluded",
    },
)
def slide_table(context: AssetContext, output_directory: Path) -> AssetOutput:
    """One row is a slide, with its status and the reason for it."""
    slides, outputs = pl.DataFrame(_build_rows(context), SLIDES_SCHEMA, orient="row"), ResultPaths(output_directory)
    slides.write_parquet(outputs.slide_table)
    counts = {status: int((slides["status"] == status).sum()) for status in ("ok", "excluded", "failed")}
    return AssetOutput(outputs.to_relative_paths(outputs.slide_table), counts)
