"""Resolve the ``[classifier]`` settings against the tables before any computation."""

from typing import TYPE_CHECKING, NamedTuple

import polars as pl

from histoatlas_assets.errors import InputError
from histoatlas_assets.sources.tables.parsing.column_names import format_names
from histoatlas_assets.study.labels import (
    BinaryClasses,
    is_in_external_cohort,
    is_same_value,
    resolve_clinical_classes,
    validate_external_cohort,
)
from histoatlas_assets.study.settings import SETTINGS_FILE
from histoatlas_assets.study.settings.classifier import ClassifierSettings

if TYPE_CHECKING:
    from histoatlas_assets.results.classifier_file import SavedClassifier
    from histoatlas_assets.study.study import Study

_SECTION = "[classifier]"
_MIN_PER_CLASS = 4
"""Guarantees at least two training samples of each class in every fold."""


class ClassifierRequest(NamedTuple):
    settings: ClassifierSettings
    classes: BinaryClasses | None
    """None if a saved classifier is applied with no labels to score it against."""
    saved: SavedClassifier | None

    def describe_insufficient_labels(self, positive: pl.Series) -> str | None:
        """Describe the class counts if either class has too few training labels, else return None."""
        assert self.classes
        min_count = max(self.settings.folds, _MIN_PER_CLASS)
        counts = {True: positive.sum(), False: (~positive).sum()}
        if min(counts.values()) >= min_count:
            return None
        summary = " and ".join(
            f"{count} {self.classes.format_class_name(is_positive)!r}" for is_positive, count in counts.items()
        )
        return (
            f"{summary} patients to train on, and [classifier] folds = {self.settings.folds} needs {min_count} of each"
        )


def build_classifier_request(study: Study) -> ClassifierRequest:
    """Resolve the classes and load any saved classifier. Raise InputError for an invalid column, value or file."""
    settings = study.settings.classifier
    assert settings
    saved = _load_saved_classifier(study, settings.saved) if settings.saved else None
    positive = settings.positive or (saved.card.positive if saved else ())
    classes = (
        resolve_clinical_classes(study, settings.label, positive, settings.negative, _SECTION)
        if settings.label
        else None
    )
    request = ClassifierRequest(settings, classes, saved)
    if settings.external:
        validate_external_cohort(study, settings.external, _SECTION)
    if saved and classes:
        swapped = [
            name for name in classes.positive if any(is_same_value(name, other) for other in saved.card.negative)
        ]
        if swapped:
            raise InputError(
                f"{SETTINGS_FILE}: [classifier] positive has {format_names(swapped)}, which is the negative class of "
                f"{settings.saved}. Set it to the values that correspond to {format_names(saved.card.positive)}."
            )
    elif classes:
        clinical = study.tables.clinical
        training_patients = clinical.filter(~is_in_external_cohort(study, settings.external, clinical))["patient"]
        if shortage := request.describe_insufficient_labels(classes.get_patient_labels(study, training_patients)):
            raise InputError(
                f"{SETTINGS_FILE}: [classifier] label = {settings.label!r} leaves {shortage}. "
                f"Label more patients in {study.settings.tables.clinical[0].path}, or change `external` or `folds`."
            )
    if missing := [family for family in settings.families if family not in _list_available_families(study)]:
        raise InputError(
            f"{SETTINGS_FILE}: [classifier] families has {missing[0]!r}, but the study has only "
            f"{format_names(_list_available_families(study))}. Remove it, or add it under [features] or [tables]."
        )
    return request


def _list_available_families(study: Study) -> list[str]:
    families: list[str] = list(study.settings.features.families) if study.slides else []
    return [*families, "ready_made"] if study.tables.specs.features else families


def _load_saved_classifier(study: Study, name: str) -> SavedClassifier:
    from histoatlas_assets.results.classifier_file import CLASSIFIER_FILE_NAME, read_classifier
    from histoatlas_core.features.nuclear.distributions import BINNED_FEATURES

    path = (study.root / name).resolve()
    if any(path.is_relative_to(study.get_results_directory(dry_run).resolve()) for dry_run in (False, True)):
        raise InputError(
            f"{SETTINGS_FILE}: [classifier] saved refers to {path}, one of this study's results, which a run replaces. "
            f'Copy it next to {SETTINGS_FILE} and set saved = "{CLASSIFIER_FILE_NAME}".'
        )
    saved, precomputed = read_classifier(path), study.tables.load_features()
    imported_names = set(precomputed.values.columns if precomputed else ())
    families = saved.card.features
    if missing := [
        column for column, family in families.items() if family == "ready_made" and column not in imported_names
    ]:
        raise InputError(
            f"{path} needs the feature {format_names(missing)} from a table. Add the table under [tables] features."
        )
    imported_names -= set(BINNED_FEATURES)  # A table's histograms do not use the classifier's bin edges.
    required_families = {
        family for feature, family in families.items() if feature not in imported_names and family != "ready_made"
    }
    if missing := sorted(required_families - set(_list_available_families(study))):
        raise InputError(
            f"{path} needs features that are measured on slides. Add {format_names(missing)} to [features] families."
        )
    return saved
