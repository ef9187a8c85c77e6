"""Store a fitted classifier as one safetensors file: arrays and a JSON card, with no executable content."""

from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
from pydantic import BaseModel
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from histoatlas_assets.errors import InputError
from histoatlas_assets.results.paths import CLASSIFIER_FILE_NAME as CLASSIFIER_FILE_NAME
from histoatlas_core.array_types import Float64Array
from histoatlas_core.features.nuclear import BINS, MEASURES
from histoatlas_core.prediction.classifier.fitted import CLASSIFIER_MODELS, FittedClassifier, MarginClassifiers
from histoatlas_core.prediction.classifier.forest import Forest
from histoatlas_core.prediction.folds import FeatureScaler


class ClassifierCard(BaseModel):
    format: Literal[1] = 1
    label: str
    positive: list[str]
    negative: list[str]
    features: dict[str, str]
    """The family of each feature, in the order of the model inputs."""
    measured_with: dict[str, Any]
    """The models and settings that determined the features measured on slides."""
    trained_on: list[str]
    """A hash of each training patient's id and values."""


class SavedClassifier(NamedTuple):
    card: ClassifierCard
    fitted: FittedClassifier
    bins: Float64Array | None
    """The histogram bins of the nuclear features, if those were measured on slides."""


def write_classifier(path: Path, saved: SavedClassifier) -> None:
    scaling, margins, forest, thresholds = saved.fitted
    arrays = scaling._asdict() | margins._asdict() | forest._asdict() | {"cuts": thresholds, "bins": saved.bins}
    contiguous = {name: np.ascontiguousarray(array) for name, array in arrays.items() if array is not None}
    path.write_bytes(save(contiguous, {"classifier": saved.card.model_dump_json()}))


def read_classifier(path: Path) -> SavedClassifier:
    if not path.is_file():
        raise InputError(
            f"[classifier] saved names {path}, which is not a file. Give the path of a {CLASSIFIER_FILE_NAME}."
        )
    try:
        with safe_open(path, framework="numpy") as file:
            card = ClassifierCard.model_validate_json((file.metadata() or {})["classifier"])
            scaling = FeatureScaler(*map(file.get_tensor, FeatureScaler._fields))
            margins = MarginClassifiers(*map(file.get_tensor, MarginClassifiers._fields))
            forest = Forest(*map(file.get_tensor, Forest._fields))
            fitted = FittedClassifier(scaling, margins, forest, file.get_tensor("cuts"))
            bins = file.get_tensor("bins").reshape(len(MEASURES), BINS) if "bins" in file.keys() else None  # noqa: SIM118
        has_backward_edge = (forest.children < np.arange(len(forest.children))[:, None]).any()
        if has_backward_edge or fitted.decision_thresholds.shape != (len(CLASSIFIER_MODELS),):
            raise ValueError("its arrays are inconsistent")
        fitted.predict_scores(np.zeros((1, len(card.features))))
    except (SafetensorError, OSError, LookupError, ValueError, TypeError) as error:
        raise InputError(
            f"{path} is damaged, or is not a classifier that this version of HistoAtlas saved ({error!r:.200}). "
            f"Copy results/classifier/{CLASSIFIER_FILE_NAME} again from the study that trained it."
        ) from error
    return SavedClassifier(card, fitted, bins)
