"""The structural family: 42 axes, averaged over fields that are spread across a slide's tissue."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import polars as pl

from histoatlas_assets.assets.external_inputs import SLIDE_FILES
from histoatlas_assets.assets.slides.families.family import FeatureFamily, build_disabled_reason_getter
from histoatlas_assets.assets.slides.model_provenance import save_unreadable_mask
from histoatlas_assets.assets.slides.slide_qc import get_qc_exclusion, open_image, slide_qc
from histoatlas_assets.incremental.definition import (
    SLIDES,
    AssetCheck,
    AssetContext,
    AssetOutput,
    CheckResult,
    incremental_asset,
)
from histoatlas_assets.results.images import load_image
from histoatlas_assets.results.paths import SlidePaths
from histoatlas_core.features.structural.definitions import AXES, FIELD_COLUMNS, STRUCTURAL
from histoatlas_core.imaging.scan import map_tiles
from histoatlas_core.labels import LATTICE_UM


def build_field_table(rows: Iterable[Mapping[str, Any]], **id_columns: Any) -> pl.DataFrame:
    """Build a table from rows of ``measure_field``. ``id_columns`` gives the names and types of its first columns."""
    schema = id_columns | {"dropped": pl.String} | dict.fromkeys(FIELD_COLUMNS, pl.Float64)
    return pl.DataFrame(list(rows), schema).fill_nan(None)


def _measure_fields(context: AssetContext, outputs: SlidePaths) -> tuple[list[dict[str, Any]], int]:
    """Return a row for each field, and the number of usable fields. A slide with too few fields is not read."""
    from histoatlas_core.features.structural.fields import FIELD_MPP, choose_fields, measure_field

    settings, threads = context.settings.structural, context.study.threads
    boxes = choose_fields(load_image(context.slide_paths.qc_mask), settings.min_tissue_share, settings.max_fields)
    if len(boxes) < settings.min_fields:
        return [], len(boxes)
    with open_image(context) as slide:
        field_values = list(map_tiles(slide, boxes, FIELD_MPP, 0, lambda rgb, *_: measure_field(rgb), threads))
    save_unreadable_mask(context, outputs, slide)
    unreadable = slide.unreadable_mask
    rows = [
        {"x_um": (box.left + box.right) / 2 * LATTICE_UM, "y_um": (box.top + box.bottom) / 2 * LATTICE_UM}
        | ({"dropped": "unreadable"} if unreadable[box.slices].any() else values)
        for box, values in zip(boxes, field_values, strict=True)
    ]
    return rows, sum(not row["dropped"] for row in rows)


def _get_null_reason(context: AssetContext, usable_count: int) -> str | None:
    min_fields = context.settings.structural.min_fields
    if not context.slide.has_image:
        return "the slide has no image"
    if usable_count < min_fields:
        return f"{usable_count} usable fields, under [structural] min_fields = {min_fields}"
    return None


def _check_field_count(context: AssetContext) -> CheckResult:
    if null_reason := context.measures["fault"]:
        return CheckResult(False, f"No structural features: {null_reason}.")
    return CheckResult(True, f"{context.measures['fields']} fields.")


@incremental_asset(
    partitions=SLIDES,
    deps=[slide_qc],
    external_inputs=[SLIDE_FILES],
    group_name="slides",
    kinds={"numpy", "parquet"},
    code_version=3,
    fingerprint_inputs=lambda context: context.settings.structural.model_dump(),
    get_disabled_reason=build_disabled_reason_getter("structural"),
    skip_if=get_qc_exclusion,
    checks=[AssetCheck("enough_fields", "The slide has at least [structural] min_fields fields.", _check_field_count)],
    columns={axis.name: f"{axis.description} ({axis.unit})" for axis in STRUCTURAL},
)
def structural(context: AssetContext, output_directory: Path) -> AssetOutput:
    """One row is a field of 256 µm, with its structural axes and its colour, texture and edge baselines."""
    outputs = SlidePaths.create_directory(output_directory, context.key)
    rows, usable_count = _measure_fields(context, outputs) if context.slide.has_image else ([], 0)
    fields = build_field_table(rows, x_um=pl.Float64, y_um=pl.Float64)
    fields.write_parquet(outputs.fields)
    null_reason = _get_null_reason(context, usable_count)
    values = dict.fromkeys(AXES) if null_reason else fields.select(AXES).mean().row(0, named=True)
    null_reasons = {name: null_reason or "undefined in every field" for name, value in values.items() if value is None}
    measures = {"fields": usable_count, "fault": null_reason, "values": values, "null_reasons": null_reasons}
    return AssetOutput(outputs.list_outputs(), measures)


FAMILY = FeatureFamily("structural", STRUCTURAL, structural)
