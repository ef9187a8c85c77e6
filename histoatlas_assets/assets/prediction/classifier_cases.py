"""The input rows of a classifier, and the provenance of their feature values."""

from collections.abc import Collection, Sequence
from typing import Any

import polars as pl

from histoatlas_assets.assets.cohort.features import PRECOMPUTED_FAMILY
from histoatlas_assets.assets.prediction.cases import load_labelled_rows
from histoatlas_assets.assets.slides.cells import cells
from histoatlas_assets.assets.slides.tissue_mask import tissue_mask
from histoatlas_assets.hashing import compute_fingerprint
from histoatlas_assets.incremental.definition import AssetContext
from histoatlas_assets.study.classifier_request import ClassifierRequest
from histoatlas_assets.study.labels import is_in_external_cohort
from histoatlas_core.array_types import Float64Array
from histoatlas_core.cohort.selection import select_patient_slides

_SETTINGS_SECTIONS = {"histomics": ("bands", "features"), PRECOMPUTED_FAMILY: ()}
"""The settings sections of each feature family that does not have one section of its own name."""


def load_cases(
    context: AssetContext, request: ClassifierRequest, feature_names: Sequence[str]
) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Return a description of each row of ``features.parquet``, and its values of the features.

    ``scored`` marks the one row that represents a labelled patient. Its slide is selected as for the cohort, except
    that no cancer type is excluded.
    """
    rows, features = load_labelled_rows(context, request.classes, feature_names)
    rows = rows.with_columns(has_values=features.select(pl.any_horizontal(pl.all().is_not_null())).to_series())
    candidates = select_patient_slides(rows.filter("has_values").drop_nulls("slide"), ())
    selected_slides = candidates.filter(pl.col("left_out").is_null())["slide"]
    is_selected = pl.col("has_values") & (pl.col("slide").is_null() | pl.col("slide").is_in(selected_slides.implode()))
    is_external = is_in_external_cohort(context.study, request.settings.external, rows)
    is_external |= bool(request.saved and not request.settings.external)  # a saved classifier is tested on everyone
    is_scored = is_selected & pl.col("positive").is_not_null()
    return rows.select("slide", "patient", "key", "positive", external=is_external, scored=is_scored), features


def compute_case_digests(cases: pl.DataFrame, values: Float64Array) -> pl.Series:
    """Hash each patient's id and values, to recognise training patients. Ids alone can recur in other studies."""
    rows = zip(cases["patient"], values.tolist(), strict=True)
    digests = [compute_fingerprint(patient, [f"{value:.5g}" for value in row]) for patient, row in rows]
    return pl.Series(digests, dtype=pl.String)


def get_measurement_settings(context: AssetContext, family_names: Collection[str]) -> dict[str, Any]:
    """Return the models and settings that determine the feature values of the families."""
    settings = context.settings.model_dump(mode="json")
    sections = [section for family in sorted(family_names) for section in _SETTINGS_SECTIONS.get(family, (family,))]
    values = {
        f"[{section}] {key}": value
        for section in sections
        for key, value in settings[section].items()
        if key != "families"
    }
    if sections:
        for setting_name, asset in (("cells", cells), ("tissue", tissue_mask)):
            identifiers = {_get_model_identifier(slide) for slide in context.list_upstream(asset) if slide.record}
            values[f"[models] {setting_name}"] = sorted(identifiers)
    return values


def _get_model_identifier(slide: AssetContext) -> str:
    """Return the model's name and a prefix of its weights' hash, since a retrained model can keep its name."""
    return f"{slide.measures['model']} {slide.inputs.get('weights', ''):.12}".strip()
