"""Match the classes, external cohorts and cancer types in the settings with the values in the study's tables.

The parameters ``section`` (such as ``[classifier]``) and ``setting`` are used only in error messages.
"""

import unicodedata
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import polars as pl

from histoatlas_assets.errors import InputError, format_truncated_list
from histoatlas_assets.sources.tables.parsing.column_names import format_names, split_words
from histoatlas_assets.study.settings import SETTINGS_FILE
from histoatlas_assets.study.settings.labels import ExternalCohortSettings
from histoatlas_core.cohort.selection import DEFAULT_CANCER_TYPE, is_in_cancer_types

if TYPE_CHECKING:
    from histoatlas_assets.study.study import Study


class BinaryClasses(NamedTuple):
    column: str
    positive: list[str]
    negative: list[str]

    def encode_labels(self, values: pl.Series) -> pl.Series:
        """Return True for positive values, False for negative values and null for all others."""
        classes = dict.fromkeys(self.positive, True) | dict.fromkeys(self.negative, False)
        return values.replace_strict(classes, default=None, return_dtype=pl.Boolean)

    def get_patient_labels(self, study: Study, patients: pl.Series) -> pl.Series:
        """Return each patient's encoded label, with null for redacted patients."""
        tables, names = study.tables, patients.to_list()
        labels = self.encode_labels(tables.get_clinical_column(self.column, names, "label"))
        return labels.set(tables.get_clinical_rows(names)["redacted"].fill_null(False), None)

    def format_class_name(self, positive: bool) -> str:
        return format_truncated_list(self.positive if positive else self.negative, separator=" or ")


def resolve_clinical_classes(
    study: Study, column: str, positive: Sequence[str], negative: Sequence[str], section: str
) -> BinaryClasses:
    values = study.tables.get_clinical_column(column, None, f"{section} label")
    return resolve_binary_classes(values, _format_clinical_paths(study), positive, negative, section)


def resolve_binary_classes(
    values: pl.Series, file: str, positive: Sequence[str], negative: Sequence[str], section: str
) -> BinaryClasses:
    """Resolve ``positive`` and ``negative`` to values of the column.

    If ``negative`` is empty, exactly one other value must exist. ``["*"]`` selects all other values.
    """

    def resolve_values(key: str, requested_values: Sequence[str]) -> list[str]:
        setting = f"{section} {key}"
        return sorted(
            {
                value
                for name in requested_values
                for value in _find_matching_values(values, file, name, setting, allow_prefix=True)
            }
        )

    positive_values, error_prefix = resolve_values("positive", positive), f"{SETTINGS_FILE}: {section}"
    negative_values = [value for value in values.drop_nulls().unique().sort() if value not in positive_values]
    if not negative_values:
        raise InputError(
            f"{error_prefix} has no negative class: every value in the column {values.name!r} of {file} is positive. "
            "Label the other class too: a blank cell is a missing value."
        )
    if not negative and len(set(map(_normalize_text, negative_values))) > 1:
        raise InputError(
            f"{error_prefix} needs two classes, but besides {format_names(positive_values)}, the column "
            f"{values.name!r} of {file} has {format_names(negative_values, 12)}. "
            'List the values in `negative`, or select all with negative = "*".'
        )
    if list(negative) not in ([], ["*"]):
        negative_values = resolve_values("negative", negative)
    if overlap := [value for value in negative_values if value in positive_values]:
        raise InputError(f"{error_prefix} has {format_names(overlap)} as both positive and negative. Change one.")
    return BinaryClasses(values.name, positive_values, negative_values)


def is_same_value(first: str, second: str) -> bool:
    return _normalize_text(first) == _normalize_text(second)


def _normalize_text(text: str) -> str:
    return " ".join(unicodedata.normalize("NFC", text).casefold().split())


def _find_matching_values(
    values: pl.Series, file: str, requested_value: str, setting: str, allow_prefix: bool = False
) -> list[str]:
    """Return the spellings of ``requested_value``. With ``allow_prefix``, the leading words of one value match too."""
    distinct = values.drop_nulls().unique().sort().to_list()
    matches = [value for value in distinct if is_same_value(value, requested_value)]
    if not matches and allow_prefix and requested_value[-1].isalnum() and not requested_value.lstrip("+-").isdecimal():
        prefix_words = split_words(requested_value)
        matches = [
            value
            for value in distinct
            if split_words(value)[: len(prefix_words)] == prefix_words and len(split_words(value)) > len(prefix_words)
        ]
    if len(set(map(_normalize_text, matches))) != 1:
        advice = f"Choose from {format_names(distinct, 12)}." if distinct else "The column is empty."
        raise InputError(
            f"{SETTINGS_FILE}: {setting} has {requested_value!r}, which is not a value in the column {values.name!r} "
            f"of {file}. {advice}"
        )
    return matches


def _format_clinical_paths(study: Study) -> str:
    return ", ".join(str(study.root / spec.path) for spec in study.settings.tables.clinical)


def validate_cancer_type(study: Study, name: str, setting: str) -> None:
    """Raise InputError if no slide and no row of precomputed features has the cancer type ``name``."""
    cancer_types = set(study.get_cancer_types(study.slides.values()))
    if precomputed := study.tables.load_features():
        clinical = study.tables.get_clinical_rows(precomputed.values["patient"].to_list())
        cancer_types |= set(precomputed.cancer_types.fill_null(clinical["cancer_type"]).fill_null(DEFAULT_CANCER_TYPE))
    frame = pl.DataFrame({"cancer_type": list(cancer_types)}, {"cancer_type": pl.String})
    if frame.filter(is_in_cancer_types([name])).is_empty():
        raise InputError(
            f"{SETTINGS_FILE}: {setting} has {name!r}, but no patient has that cancer type. "
            f"Choose from {format_names(sorted(cancer_types), 40)}."
        )


def validate_external_cohort(study: Study, external: ExternalCohortSettings, section: str) -> None:
    if external.column == "cancer_type":
        validate_cancer_type(study, external.value, f"{section} external value")
    else:
        values = study.tables.get_clinical_column(external.column, None, f"{section} external column")
        _find_matching_values(values, _format_clinical_paths(study), external.value, f"{section} external value")


def is_in_external_cohort(study: Study, external: ExternalCohortSettings | None, patients: pl.DataFrame) -> pl.Series:
    """Return a mask over the rows of ``patients``, a frame with the columns ``patient`` and ``cancer_type``."""
    if not external:
        return pl.repeat(False, patients.height, eager=True)
    if external.column == "cancer_type":
        return patients.select(is_in_cancer_types([external.value])).to_series().fill_null(False)
    values = study.tables.get_clinical_column(external.column, patients["patient"].to_list(), "external column")
    members = [value for value in values.drop_nulls().unique() if is_same_value(value, external.value)]
    return values.is_in(members).fill_null(False)
