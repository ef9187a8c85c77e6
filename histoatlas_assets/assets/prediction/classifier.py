"""Train four models of a binary label and score them on held-out patients, or apply a saved classifier."""

from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import polars as pl

from histoatlas_assets.assets.cohort.features import features, load_feature_definitions
from histoatlas_assets.assets.external_inputs import CLINICAL_TABLE, SAVED_CLASSIFIER
from histoatlas_assets.assets.prediction.cases import find_label_leaking_features
from histoatlas_assets.assets.prediction.classifier_cases import (
    compute_case_digests,
    get_measurement_settings,
    load_cases,
)
from histoatlas_assets.assets.slides.families.nuclear import compute_rebinned_features, fit_nuclear_bins
from histoatlas_assets.errors import InputError
from histoatlas_assets.hashing import hash_file
from histoatlas_assets.incremental.definition import (
    AssetCheck,
    AssetContext,
    AssetOutput,
    CheckResult,
    incremental_asset,
)
from histoatlas_assets.results.paths import ResultPaths
from histoatlas_assets.sources.tables.parsing.column_names import format_names
from histoatlas_assets.study.classifier_request import ClassifierRequest, build_classifier_request
from histoatlas_assets.study.labels import BinaryClasses
from histoatlas_core.prediction.folds import assign_stratified_folds

if TYPE_CHECKING:
    from histoatlas_assets.results.classifier_file import SavedClassifier

_SIGNIFICANT_Q = 0.05


class _ClassifierResult(NamedTuple):
    saved: SavedClassifier
    predictions: pl.DataFrame
    feature_statistics: pl.DataFrame
    warnings: list[str]


def _get_fingerprint_inputs(context: AssetContext) -> dict[str, Any]:
    study, settings = context.study, context.settings.classifier
    assert settings
    inputs = settings.model_dump(mode="json") | {"clinical": study.tables.get_fingerprint_inputs("clinical")}
    if settings.saved and (study.root / settings.saved).is_file():
        inputs["saved"] = hash_file(study.root / settings.saved)
    return inputs | {"seed": study.settings.statistics.seed}


def _assign_splits(cases: pl.DataFrame, request: ClassifierRequest, seed: int) -> pl.DataFrame:
    """Add ``split`` and ``fold``. All slides of a training patient share a fold, which prevents leakage."""
    split = pl.when(~pl.col("scored")).then(pl.lit("new")).when("external").then(pl.lit("external"))
    cases = cases.with_columns(split=split.otherwise(pl.lit("cv")))
    training = cases.filter(split="cv").sort("patient")
    if shortage := request.describe_insufficient_labels(training["positive"]):
        raise InputError(f"The patients with features give {shortage}. Add slides or labels, or lower `folds`.")
    folds = assign_stratified_folds(training["positive"].to_numpy(), request.settings.folds, seed) + 1
    return cases.join(training.select("patient", fold=folds), "patient", "left", validate="m:1", maintain_order="left")


def _train_classifier(context: AssetContext, request: ClassifierRequest) -> _ClassifierResult:
    from histoatlas_assets.results.classifier_file import ClassifierCard, SavedClassifier
    from histoatlas_core.prediction.classifier.feature_selection import describe_features
    from histoatlas_core.prediction.classifier.training import ClassifierConfig, NoUsableFeaturesError, fit_classifier
    from histoatlas_core.prediction.classifier.validation import build_training_masks, predict_cases

    settings, classes, seed = request.settings, request.classes, context.inputs["seed"]
    assert classes
    definitions = load_feature_definitions(context)["feature", "family"].iter_rows()
    families = {name: family for name, family in definitions if not settings.families or family in settings.families}
    cases, values = load_cases(context, request, list(families))
    cases = _assign_splits(cases, request, seed)
    leaking_names = find_label_leaking_features(values, cases["positive"])
    values = values.drop(leaking_names)

    # There is one training mask for each fold, and a last one for the final model.
    training_masks = build_training_masks(cases)
    bins, matrices = [], [values.to_numpy()] * len(training_masks)
    if "nuclear" in families.values():
        bins = fit_nuclear_bins(context, cases["key"], np.array(training_masks))
        matrices = compute_rebinned_features(context, cases["key"], values, bins)
    labels = cases["positive"].fill_null(False).to_numpy()
    config = ClassifierConfig(settings.selected, settings.trees, seed)
    context.log.info("Training on %d patients and %d features.", training_masks[-1].sum(), values.width)
    try:
        models = [
            fit_classifier(matrix[mask], labels[mask], config, context.study.threads)
            for matrix, mask in zip(matrices, training_masks, strict=True)
        ]
    except NoUsableFeaturesError as error:
        raise InputError(f"No classifier can be trained: {error}. See features.parquet.") from error

    final_model, training_mask = models[-1], training_masks[-1]
    training_matrix, used_columns = matrices[-1][training_mask], final_model.scaling.columns
    used_families = {values.columns[index]: families[values.columns[index]] for index in used_columns}
    card = ClassifierCard(
        label=classes.column,
        positive=classes.positive,
        negative=classes.negative,
        features=used_families,
        measured_with=get_measurement_settings(context, set(used_families.values())),
        trained_on=sorted(compute_case_digests(cases.filter(training_mask), training_matrix[:, used_columns])),
    )
    scaling = final_model.scaling._replace(columns=np.arange(len(used_families)))
    return _ClassifierResult(
        SavedClassifier(card, final_model._replace(scaling=scaling), bins[-1] if bins else None),
        predict_cases(cases, models, matrices),
        describe_features(values.columns, training_matrix, labels[training_mask], models),
        [f"Left out, as they only restate the label: {format_names(leaking_names)}."] if leaking_names else [],
    )


def _apply_classifier(context: AssetContext, request: ClassifierRequest, saved: SavedClassifier) -> _ClassifierResult:
    from histoatlas_core.prediction.classifier.feature_selection import FEATURE_SCHEMA
    from histoatlas_core.prediction.classifier.validation import predict_cases

    card, feature_names = saved.card, list(saved.card.features)
    cases, values = load_cases(context, request, feature_names)
    families = set(load_feature_definitions(context).filter(pl.col("feature").is_in(feature_names))["family"])
    matrices = [values.to_numpy()]
    if saved.bins is not None and "nuclear" in families:
        matrices = compute_rebinned_features(context, cases["key"], values, [saved.bins])
    training_patients = cases["patient"].filter(compute_case_digests(cases, matrices[0]).is_in(card.trained_on))
    is_test_case = pl.col("scored") & pl.col("external") & ~pl.col("patient").is_in(training_patients.implode())
    cases = cases.with_columns(
        split=pl.when(is_test_case).then(pl.lit("external")).otherwise(pl.lit("new")), fold=pl.lit(None, pl.Int64)
    )
    warnings = [
        f"It was trained with {name} = {card.measured_with[name]}, and this study has {value}."
        for name, value in get_measurement_settings(context, families).items()
        if card.measured_with.get(name, value) != value
    ]
    if len(training_patients):
        warnings.append(f"It was trained on {format_names(training_patients.unique().sort())}, who count in no metric.")
    predictions = predict_cases(cases, [saved.fitted], matrices)
    return _ClassifierResult(saved, predictions, pl.DataFrame(schema=FEATURE_SCHEMA), warnings)


def _map_class_names(column: str, classes: BinaryClasses) -> pl.Expr:
    return pl.col(column).replace_strict({label: classes.format_class_name(label) for label in (True, False)})


def _list_scoring_warnings(request: ClassifierRequest, predictions: pl.DataFrame, metrics: pl.DataFrame) -> list[str]:
    warnings = []
    unscored_patients = predictions.filter(pl.col("score").is_null(), model="forest")["patient"].unique().sort()
    if len(unscored_patients):
        warnings.append(f"No score, as over half of the features are missing: {format_names(unscored_patients)}.")
    if request.settings.external and metrics.filter(split="external")["auc"].is_null().all():
        warnings.append("The external set has no AUC: it needs patients of both classes who have features.")
    return warnings


def _check_classifier_cases(context: AssetContext) -> CheckResult:
    warnings = context.measures["doubts"]
    return CheckResult(not warnings, " ".join(warnings) or "Every row was scored, with the training's settings.")


@incremental_asset(
    deps=[features],
    external_inputs=[CLINICAL_TABLE, SAVED_CLASSIFIER],
    group_name="prediction",
    kinds={"scikitlearn", "parquet"},
    code_version=2,
    fingerprint_inputs=_get_fingerprint_inputs,
    get_disabled_reason=lambda study: None if study.settings.classifier else "there is no [classifier] in the settings",
    checks=[AssetCheck("classifier_cases", "Every row can be scored without leakage.", _check_classifier_cases)],
    columns={
        "model": "logistic, svm_linear, svm_rbf or forest",
        "split": "cv or external",
        "auc": "From the scores of models that were not trained on the patient",
        "ci_low": "With ci_high, DeLong's 95% interval; for cv, widened for the overlap of the training sets",
        "youden": "Sensitivity + specificity - 1, at a threshold that was learned in training",
    },
)
def classifier(context: AssetContext, output_directory: Path) -> AssetOutput:
    """One row is a model of a two-class label, scored by cross-validation or on an external set."""
    from histoatlas_assets.results.classifier_file import write_classifier
    from histoatlas_core.prediction.classifier.validation import evaluate_predictions

    request = build_classifier_request(context.study)
    saved, predictions, feature_statistics, warnings = (
        _apply_classifier(context, request, request.saved) if request.saved else _train_classifier(context, request)
    )
    card, (metrics, roc_curves) = saved.card, evaluate_predictions(predictions)
    trained_classes = BinaryClasses(card.label, card.positive, card.negative)
    named_predictions = predictions.select(
        "slide",
        "patient",
        _map_class_names("positive", request.classes or trained_classes).alias("label"),
        "split",
        "fold",
        "model",
        "score",
        predicted=_map_class_names("called", trained_classes),
    )

    outputs = ResultPaths(output_directory)
    outputs.classifier_directory.mkdir()
    tables = {"predictions": named_predictions, "metrics": metrics, "roc": roc_curves, "features": feature_statistics}
    for name, table in tables.items():
        table.write_parquet(outputs.get_classifier_table(name))
    write_classifier(outputs.classifier_model, saved)
    measures = {
        "label": card.label,
        "positive": trained_classes.format_class_name(True),
        "negative": trained_classes.format_class_name(False),
        "n_training": len(card.trained_on),
        "n_external": predictions.filter(model="forest", split="external").height,
        "n_features": len(card.features),
        "n_significant": None if request.saved else int((feature_statistics["q_value"] < _SIGNIFICANT_Q).sum()),
        "doubts": warnings + _list_scoring_warnings(request, predictions, metrics),
        **{f"auc_{model}_{split}": auc for model, split, auc in metrics["model", "split", "auc"].iter_rows()},
    }
    return AssetOutput(outputs.to_relative_paths(outputs.classifier_directory), measures)
