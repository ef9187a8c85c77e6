"""The samples of a transport test: labelled patches, or the study's fields, slides or patients."""

from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from pathlib import Path
from typing import Any

import polars as pl

from histoatlas_assets.assets.cohort.features import PRECOMPUTED_FAMILY, load_feature_definitions
from histoatlas_assets.assets.external_inputs import PATCH_FILES
from histoatlas_assets.assets.prediction.cases import load_labelled_rows
from histoatlas_assets.assets.slides.families.structural import build_field_table, structural
from histoatlas_assets.incremental.definition import AssetContext, AssetOutput, incremental_asset
from histoatlas_assets.results.paths import ResultPaths
from histoatlas_assets.sources.patches import read_patch
from histoatlas_assets.sources.tables.clinical.reader import extract_barcode_sites
from histoatlas_assets.study.transport_plan import get_transport_plan
from histoatlas_core.cohort.barcodes import find_barcode
from histoatlas_core.cohort.selection import harmonize_cancer_types, is_in_cancer_types, select_patient_slides
from histoatlas_core.features.structural.definitions import FIELD_COLUMNS


@incremental_asset(
    external_inputs=[PATCH_FILES],
    group_name="prediction",
    kinds={"numpy", "parquet"},
    code_version=1,
    fingerprint_inputs=lambda context: {"patches": get_transport_plan(context.study).patch_fingerprint},
    get_disabled_reason=lambda study: (
        None if study.settings.transport and study.settings.transport.patches else "no [transport] patches"
    ),
    columns={"sample": "The patch's path", "dropped": "Why its stains could not be normalised; null if they could"},
)
def patch_features(context: AssetContext, output_directory: Path) -> AssetOutput:
    """One row is a labelled patch, with its structural axes and its colour, texture and edge baselines."""
    from histoatlas_core.features.structural.fields import measure_field

    plan, outputs = get_transport_plan(context.study), ResultPaths(output_directory)
    assert plan.patches
    patch_directory = plan.patches.directory

    def measure_patch(name: str) -> dict[str, Any]:
        return {"sample": name, **measure_field(read_patch(patch_directory / name))}

    with ThreadPoolExecutor(context.study.threads) as pool:
        table = build_field_table(pool.map(measure_patch, plan.selected_patches["sample"]), sample=pl.String)
    table.write_parquet(outputs.patch_features)
    measures = {"patches": table.height, "dropped": table["dropped"].count()}
    return AssetOutput(outputs.to_relative_paths(outputs.patch_features), measures)


def load_samples(context: AssetContext) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Return the labelled samples, and in the same row order, their values of the columns of every block.

    A sample is a patch; or a field, if the compared blocks have only field columns; or else a slide, or a patient who
    has no slide.
    """
    plan = get_transport_plan(context.study)
    if plan.patch_columns is not None:
        patch_values = pl.read_parquet(context.paths.patch_features, glob=False)
        values = plan.patch_columns.join(patch_values, on="sample", validate="1:1", maintain_order="left")
        values = values.select(pl.when(pl.col("dropped").is_null()).then(pl.exclude("sample", "dropped")))
        return plan.selected_patches.with_columns(stratum=pl.lit(None, pl.String)), values

    columns, definitions = list(dict.fromkeys(chain(*plan.blocks.values()))), load_feature_definitions(context)
    field_columns = [name for name in columns if name in FIELD_COLUMNS] if "structural" in definitions["family"] else []
    rows, values = _load_slide_rows(context, definitions)
    if field_columns:
        fields = _load_field_features(context, rows, field_columns)
        required_columns = [column for block in plan.settings.required_blocks for column in plan.blocks[block]]
        if not all(column in field_columns for column in required_columns):
            fields = fields.group_by("slide").mean()
        slide_indices = rows.select("slide").with_row_index()
        fields = slide_indices.join(fields, "slide", "left", validate="1:m", maintain_order="left_right")
        slide_values = [values[name].gather(fields["index"]) for name in columns if name not in field_columns]
        rows, values = rows[fields["index"]], fields[field_columns].with_columns(slide_values)
    null_coordinate = pl.lit(None, pl.Float64)
    return rows.with_columns(sample="patient", x=null_coordinate, y=null_coordinate).drop("key"), values[columns]


def _load_slide_rows(context: AssetContext, definitions: pl.DataFrame) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Return a row for each usable slide of a labelled patient, or for a patient with none; and their features."""
    plan = get_transport_plan(context.study)
    rows, values = load_labelled_rows(context, plan.classes, definitions["feature"].to_list())
    rows = rows.with_row_index("row").drop_nulls("positive")
    if plan.settings.cancer_types:
        rows = rows.filter(is_in_cancer_types(plan.settings.cancer_types))
    slides = _select_usable_slides(context, rows.drop_nulls("slide"))
    without_slides = rows.join(slides, "patient", "anti").sort("row").unique("patient", keep="first")
    rows = pl.concat([slides, without_slides.drop("slide", "key")], how="diagonal").sort("patient", "slide")

    has_slide = rows["slide"].is_not_null()
    is_in_domain = has_slide & ~rows.select(is_in_cancer_types(context.settings.cohort.out_of_domain)).to_series()
    values = values[rows["row"]].with_columns(pl.selectors.by_name(definitions.filter("logged")["feature"]).log1p())
    values = values.with_columns(
        pl.when(is_in_domain if family == "histomics" else has_slide).then(values[name])
        for name, family in definitions["feature", "family"].iter_rows()
        if family != PRECOMPUTED_FAMILY
    )
    clinical_sites = context.study.tables.get_clinical_rows(rows["patient"].to_list())["site"]
    rows = rows.with_columns(
        site=clinical_sites.fill_null(rows["site"]).fill_null(extract_barcode_sites(rows["patient"])),
        stratum=harmonize_cancer_types(rows["cancer_type"]),
    )
    rows = rows.select("slide", "key", "patient", pl.col("site", "stratum").first().over("patient"), label="positive")
    # Patients are compared within their cancer type, unless the cancer type determines the label.
    has_mixed_stratum = (pl.col("label").n_unique().over("stratum") > 1).any()
    return rows.with_columns(pl.when(has_mixed_stratum).then("stratum")), values


def _select_usable_slides(context: AssetContext, slides: pl.DataFrame) -> pl.DataFrame:
    """Keep every slide that could represent its patient. The cohort, by contrast, keeps one for each patient."""
    candidates = select_patient_slides(slides.with_columns(patient="slide"), context.settings.unused_cancer_types)
    slides = slides.join(candidates.filter(pl.col("left_out").is_null()), "slide", "semi")
    barcodes = (find_barcode(name.rsplit("/", 1)[-1]) for name in slides["slide"])
    is_primary = pl.Series([not barcode or barcode.is_primary for barcode in barcodes], dtype=pl.Boolean)
    slides = slides.with_columns(primary=is_primary)
    return slides.filter(pl.col("primary") == pl.col("primary").max().over("patient")).drop("primary")


def _load_field_features(context: AssetContext, rows: pl.DataFrame, columns: list[str]) -> pl.DataFrame:
    """Load a row for each field of the slides that have enough fields."""
    tables = [build_field_table([], slide=pl.String).select(*columns, "slide")]
    for slide_name, key in rows["slide", "key"].drop_nulls().iter_rows():
        if not context.get_upstream(structural, key).measures["fault"]:
            fields = pl.read_parquet(context.paths.get_slide_paths(key).fields, columns=columns, glob=False)
            tables.append(fields.with_columns(slide=pl.lit(slide_name)))
    return pl.concat(tables)
