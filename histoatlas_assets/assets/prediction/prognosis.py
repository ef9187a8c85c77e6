"""Prognostic models of each feature family, and tests of each feature against the clinical variables."""

from functools import partial
from pathlib import Path
from typing import Any

import polars as pl
from threadpoolctl import threadpool_limits

from histoatlas_assets.assets.associations.common import RESAMPLING_SETTINGS, get_statistics_settings
from histoatlas_assets.assets.cohort.features import load_feature_definitions
from histoatlas_assets.assets.cohort.patients import cohort
from histoatlas_assets.assets.external_inputs import CLINICAL_TABLE
from histoatlas_assets.assets.slides.families.nuclear import compute_rebinned_features, fit_nuclear_bins
from histoatlas_assets.incremental.definition import (
    CANCER_TYPES,
    AssetCheck,
    AssetContext,
    AssetOutput,
    CheckResult,
    incremental_asset,
)
from histoatlas_assets.results.paths import ResultPaths
from histoatlas_assets.study.labels import is_in_external_cohort
from histoatlas_assets.study.settings.prognosis import PrognosisSettings
from histoatlas_assets.study.study import Study
from histoatlas_core.array_types import BoolArray
from histoatlas_core.cohort.selection import POOLED_COHORT
from histoatlas_core.prediction.prognosis.outcomes import has_outcome

_STATISTICS_SETTINGS = (
    *RESAMPLING_SETTINGS,
    *("min_patients", "min_events", "min_group_patients", "max_groups"),
    *("permutations", "power_simulations", "ph_warn_p", "ph_fail_p"),
)
_HEADLINE_COLUMNS = (
    *("target", "family", "split", "metric", "n"),
    *("clinical", "combined", "gain", "gain_low", "gain_high", "converged"),
)


def _get_prognosis_settings(study: Study) -> PrognosisSettings:
    return study.settings.prognosis or PrognosisSettings()


def _get_disabled_reason(study: Study) -> str | None:
    """Enable the asset on request. Once it has a stored result, it stays enabled like any other asset."""
    if not _get_prognosis_settings(study).enabled:
        return "[prognosis] enabled is false"
    settings, name = study.settings, prognosis.name
    is_requested = settings.prognosis or "landscape" in settings.features.families or name in study.requested
    return None if is_requested or study.store.list_partition_keys(name) else "not asked for: add a [prognosis] section"


def _get_external_mask(context: AssetContext, patients: pl.DataFrame) -> pl.Series:
    return is_in_external_cohort(context.study, _get_prognosis_settings(context.study).external, patients)


def _get_skip_reason(context: AssetContext) -> str | None:
    if context.cancer_type == POOLED_COHORT:
        return "stages and prognostic models are each cancer type's own"
    patients = pl.read_parquet(context.paths.cohort_patients, glob=False).filter(cancer_type=context.cancer_type)
    internal_patients = patients.filter(~_get_external_mask(context, patients))
    if internal_patients.is_empty():
        return "all its patients are in the second cohort, under [prognosis] external"
    targets = _get_prognosis_settings(context.study).targets
    if not any(has_outcome(internal_patients, target).any() for target in targets):
        return f"no patient has any of {', '.join(targets)} in [tables] clinical"
    return None


def _get_fingerprint_inputs(context: AssetContext) -> dict[str, Any]:
    settings = _get_prognosis_settings(context.study)
    inputs = {
        **settings.model_dump(mode="json", exclude={"enabled"}),
        **get_statistics_settings(context, *_STATISTICS_SETTINGS),
        "horizon_days": context.settings.statistics.get_horizon_days(context.cancer_type),
        "winsorize_percent": context.settings.cohort.winsorize_percent,
    }
    if settings.external:
        inputs["clinical"] = context.study.tables.get_fingerprint_inputs("clinical")
    return inputs


def _rebin_features(
    context: AssetContext, patients: pl.DataFrame, features: pl.DataFrame, training_masks: BoolArray
) -> list[pl.DataFrame]:
    """Return ``features`` for each training mask, with the nuclear bins fitted to that mask's patients only."""
    slides = pl.read_parquet(context.paths.slide_table, glob=False).select("slide", "key")
    keys = patients.select("slide").join(slides, "slide", "left", validate="m:1", maintain_order="left")["key"]
    matrices = compute_rebinned_features(context, keys, features, fit_nuclear_bins(context, keys, training_masks))
    return [pl.DataFrame(matrix, features.columns, orient="row", nan_to_null=True) for matrix in matrices]


def _check_models_scored(context: AssetContext) -> CheckResult:
    measures = context.measures
    message = f"{measures['scored']} of {measures['models']} models have a score on held-out patients"
    if not measures["scored"]:
        return CheckResult(False, f"{message}: there are too few patients or events.")
    message += f"; {measures['gains']} beat the clinical variables alone."
    if unconverged_count := sum(row.get("converged") is False for row in measures["headline"]):
        message += f" {unconverged_count} reached the iteration limit without converging."
    return CheckResult(True, message)


def _check_second_cohort(context: AssetContext) -> CheckResult:
    patient_count = context.measures["external_patients"]
    if patient_count is None:
        return CheckResult(True, "No second cohort was named.")
    advice = "" if patient_count else " cohort/left_out.parquet lists the excluded patients, with the reasons."
    message = f"The second cohort has {patient_count} patients for this cancer type.{advice}"
    return CheckResult(patient_count > 0, message)


@incremental_asset(
    partitions=CANCER_TYPES,
    deps=[cohort],
    external_inputs=[CLINICAL_TABLE],
    group_name="prediction",
    kinds={"numpy", "parquet"},
    code_version=3,
    fingerprint_inputs=_get_fingerprint_inputs,
    get_disabled_reason=_get_disabled_reason,
    skip_if=_get_skip_reason,
    checks=[
        AssetCheck("models_scored", "At least one model could be fitted and tested.", _check_models_scored),
        AssetCheck("second_cohort", "The cohort named by [prognosis] external has patients.", _check_second_cohort),
    ],
    columns={
        "target": "A survival endpoint, or spread to the nodes (n_stage) or beyond (m_stage)",
        "family": "The features that are added to the clinical variables",
        "split": "test, or external for the second cohort",
        "metric": "c_index, auc or accuracy",
        "clinical": "The metric of the clinical variables alone",
        "combined": "The metric with the features added",
        "gain": "combined minus clinical; gain_low and gain_high are its confidence interval",
        "converged": "False if the elastic net reached its iteration limit; null if no model was fitted",
    },
)
def prognosis(context: AssetContext, output_directory: Path) -> AssetOutput:
    """One row is how well a feature family predicts an outcome, compared with the clinical variables alone."""
    from histoatlas_core.prediction.prognosis.analysis import PrognosisCohort, compute_prognosis_tables

    settings = _get_prognosis_settings(context.study)
    patients = pl.read_parquet(context.paths.cohort_patients, glob=False)
    is_member, is_external = patients["cancer_type"] == context.cancer_type, _get_external_mask(context, patients)
    if settings.external and settings.external.column == "cancer_type":
        is_member |= is_external  # the external cancer type validates the models of every other one
    patients, is_external = patients.filter(is_member), is_external.filter(is_member)
    features = pl.read_parquet(context.paths.cohort_raw_features, glob=False).drop("patient").filter(is_member)
    definitions = load_feature_definitions(context).filter(pl.col("feature").is_in(features.columns))
    rebin = partial(_rebin_features, context, patients, features) if "nuclear" in definitions["family"] else None
    cases = PrognosisCohort(context.cancer_type, patients, features, definitions, is_external.to_numpy(), rebin)
    config, winsorize_percent = context.settings.statistics, context.inputs["winsorize_percent"]
    with threadpool_limits(1, "blas"):
        tables = compute_prognosis_tables(cases, settings, config, winsorize_percent, context.study.threads)

    outputs = ResultPaths(output_directory)
    paths = [outputs.get_prognosis_table(name, context.key) for name in tables]
    for path, table in zip(paths, tables.values(), strict=True):
        path.parent.mkdir(parents=True)
        table.write_parquet(path)
    models = tables["metrics"].unique(("target", "family", "split"), keep="first", maintain_order=True)
    scored_models = models.filter(status="ok")
    measures = {
        "models": models.height,
        "scored": scored_models.height,
        "gains": scored_models.filter(pl.col("gain_low") > 0).height,
        "external_patients": is_external.sum() if settings.external else None,
        "headline": scored_models.select(_HEADLINE_COLUMNS).to_dicts(),
    }
    return AssetOutput(outputs.to_relative_paths(*paths), measures)
