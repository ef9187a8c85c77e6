"""``features.parquet``: raw feature values, with tables of null reasons, region counts and feature definitions."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import polars as pl

from histoatlas_assets.assets.cohort.slide_table import slide_table
from histoatlas_assets.assets.external_inputs import CLINICAL_TABLE, FEATURES_TABLE
from histoatlas_assets.assets.slides.cells import cells
from histoatlas_assets.assets.slides.families import FEATURE_FAMILIES
from histoatlas_assets.assets.slides.families.family import FeatureFamily
from histoatlas_assets.assets.slides.slide_features import slide_features
from histoatlas_assets.assets.slides.tissue_mask import tissue_mask
from histoatlas_assets.incremental.definition import AssetContext, AssetOutput, incremental_asset
from histoatlas_assets.results.paths import ResultPaths
from histoatlas_assets.sources.tables.parsing.matrix import find_patient_rows
from histoatlas_assets.study.tables import PrecomputedFeatures
from histoatlas_core.cohort.selection import DEFAULT_CANCER_TYPE
from histoatlas_core.features.context import COUNTED_TYPES
from histoatlas_core.features.registry import ClassScores, group_scores_by_class
from histoatlas_core.labels import CELL_TYPES, Tissue

ID_COLUMNS = dict.fromkeys(("slide", "patient", "cancer_type"), pl.String)

PRECOMPUTED_FAMILY = "ready_made"
"""The family of the features that come from ``[tables] features``."""

_NULL_SCHEMA = dict.fromkeys(("slide", "feature", "reason"), pl.String)
_REGION_SCHEMA = {
    "slide": pl.String,
    "region": pl.String,
    "area_mm2": pl.Float64,
    **dict.fromkeys(COUNTED_TYPES, pl.Int64),
}
_DEFINITION_SCHEMA = dict.fromkeys(("feature", "family", "unit", "description"), pl.String) | {
    "logged": pl.Boolean,
    "reliability": pl.Float64,
    "reliability_note": pl.String,
}


def _get_enabled_families(context: AssetContext) -> list[FeatureFamily]:
    enabled_names = context.settings.features.families if context.study.slides else ()
    return [
        replace(family, features=family.get_declarations(context.study))
        for family in FEATURE_FAMILIES
        if family.name in enabled_names
    ]


def _get_imported_cell_types(context: AssetContext) -> Collection[str]:
    """Return ``[models] cell_types``, or else every type that occurs among the imported cells of any slide."""
    all_measures = [slide.measures for slide in context.list_upstream(cells) if slide.record]
    observed_types = {name for measures in all_measures if measures["classes"] is None for name in measures["seen"]}
    return context.inputs["cell_types"] or observed_types


def _build_region_rows(
    slide_name: str, regions: Mapping[str, Any], cell_types: Collection[str], tissue_classes: Collection[str]
) -> list[list[Any]]:
    """Build a row for each region that the mask can have. The count of a type that is not classified is null."""
    return [
        [slide_name, region, counts["area_mm2"], *(counts[n] if n in cell_types else None for n in COUNTED_TYPES)]
        for region, counts in regions.items()
        if region in tissue_classes or region not in Tissue.__members__
    ]


def _collect_slide_features(context: AssetContext) -> tuple[pl.DataFrame, pl.DataFrame, pl.DataFrame]:
    """Return the feature values, the null reasons and the region counts of the slides that passed QC."""
    slides = pl.read_parquet(context.paths.slide_table, glob=False).filter(status="ok")
    families, imported_types = _get_enabled_families(context), _get_imported_cell_types(context)
    value_rows, null_rows, region_rows = [], [], []
    for key, slide_name, patient, cancer_type in slides.select("key", *ID_COLUMNS).iter_rows():
        histomics = context.get_upstream(slide_features, key)
        family_results = [context.get_upstream(family.asset, key) for family in families]
        if not all(result.record for result in (histomics, *family_results)):
            continue
        cell_types = context.get_upstream(cells, key).measures["classes"] or imported_types
        tissue_classes = context.get_upstream(tissue_mask, key).measures["classes"]
        row = [slide_name, patient, cancer_type]
        for family, result in zip(families, family_results, strict=True):
            measures = family.read_values(context, result)
            for feature in family.features:
                unsupported_reason = feature.get_unsupported_reason(cell_types, tissue_classes)
                null_reason = unsupported_reason or measures["null_reasons"].get(feature.name)
                row.append(None if null_reason else measures["values"][feature.name])
                if null_reason:
                    null_rows.append([slide_name, feature.name, null_reason])
        value_rows.append(row)
        region_rows += _build_region_rows(slide_name, histomics.measures["regions"], cell_types, tissue_classes)
    schema = ID_COLUMNS | {feature.name: pl.Float64 for family in families for feature in family.features}
    return (
        pl.DataFrame(value_rows, schema, orient="row"),
        pl.DataFrame(null_rows, _NULL_SCHEMA, orient="row"),
        pl.DataFrame(region_rows, _REGION_SCHEMA, orient="row"),
    )


def _get_model_scores(context: AssetContext) -> tuple[ClassScores, ClassScores]:
    """Return the accuracy scores of the cell model and the tissue model. An imported segmentation has none."""
    study, slides = context.study, context.study.slides.values()
    if not slides:
        return {}, {}
    if any(slide.cells for slide in slides):
        cell_scores = group_scores_by_class(CELL_TYPES, {})
    else:
        cell_scores = group_scores_by_class(study.cell_model.classes, study.cell_model.scores)
    if any(slide.tissue for slide in slides):
        tissue_scores = group_scores_by_class(Tissue.__members__, {})
    else:
        tissue_scores = group_scores_by_class(study.tissue_model.classes, study.tissue_model.scores)
    return cell_scores, tissue_scores


def _build_definitions(context: AssetContext, precomputed: PrecomputedFeatures | None) -> pl.DataFrame:
    scores = _get_model_scores(context)
    rows: list[tuple[Any, ...]] = [
        (feature.name, family.name, feature.unit, feature.description, feature.log, *feature.get_reliability(*scores))
        for family in _get_enabled_families(context)
        for feature in family.features
    ]
    if precomputed:
        rows += [
            (name, PRECOMPUTED_FAMILY, None, None, name in precomputed.log_transformed, None, None)
            for name in precomputed.values.columns[1:]
        ]
    return pl.DataFrame(rows, _DEFINITION_SCHEMA, orient="row")


def load_feature_definitions(context: AssetContext) -> pl.DataFrame:
    """Load a row for each feature column, in column order, with its ``family``."""
    return pl.read_parquet(context.paths.feature_definitions, glob=False)


def _join_precomputed_features(
    context: AssetContext, slide_values: pl.DataFrame, precomputed: PrecomputedFeatures
) -> pl.DataFrame:
    """Append the precomputed features to each slide of their patient, or else to a new row with no slide."""
    patients = precomputed.values["patient"].to_list()
    clinical_types = context.study.tables.get_clinical_rows(patients)["cancer_type"]
    imported = precomputed.values.with_columns(cancer_type=precomputed.cancer_types.fill_null(clinical_types))
    row_indices = find_patient_rows(slide_values["patient"].to_list(), patients)
    aligned = imported.select(pl.all().gather(row_indices))
    cancer_types = slide_values["cancer_type"].replace(DEFAULT_CANCER_TYPE, None).fill_null(aligned["cancer_type"])
    with_slides = slide_values.with_columns(cancer_types).hstack(aligned.drop("patient", "cancer_type"))
    without_slides = imported.filter(~pl.int_range(pl.len()).is_in(row_indices.drop_nulls().implode()))
    table = pl.concat([with_slides, without_slides], how="diagonal")
    return table.with_columns(pl.col("cancer_type").fill_null(DEFAULT_CANCER_TYPE))


def _get_fingerprint_inputs(context: AssetContext) -> dict[str, Any]:
    family_names, tables = [family.name for family in _get_enabled_families(context)], context.study.tables
    inputs: dict[str, Any] = {"cell_types": context.settings.models.cell_types, "families": family_names}
    if feature_tables := tables.get_fingerprint_inputs("features"):
        inputs |= {"features": feature_tables, "clinical": tables.get_fingerprint_inputs("clinical")}
    return inputs


@incremental_asset(
    deps=[*(asset for family in FEATURE_FAMILIES for asset in family.cohort_assets), slide_table],
    fan_in_deps=[family.asset for family in FEATURE_FAMILIES],
    external_inputs=[FEATURES_TABLE, CLINICAL_TABLE],
    group_name="cohort",
    kinds={"polars", "parquet"},
    code_version=2,
    fingerprint_inputs=_get_fingerprint_inputs,
    columns=slide_features.columns,
)
def features(context: AssetContext, output_directory: Path) -> AssetOutput:
    """One row is a slide that passed QC, or a patient of the feature tables, with its raw feature values."""
    values, null_reasons, regions = _collect_slide_features(context)
    precomputed, outputs = context.study.tables.load_features(), ResultPaths(output_directory)
    tables = {
        outputs.features: _join_precomputed_features(context, values, precomputed) if precomputed else values,
        outputs.null_features: null_reasons,
        outputs.regions: regions,
        outputs.feature_definitions: _build_definitions(context, precomputed),
    }
    for path, table in tables.items():
        table.write_parquet(path)
    measures = {"rows": tables[outputs.features].height, "null_values": null_reasons.height}
    return AssetOutput(outputs.to_relative_paths(*tables), measures)
