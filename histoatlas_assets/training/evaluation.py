"""Score a model on a recipe's held-out patients, and on the recipe's sets that are never trained on."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from histoatlas_assets.sources.models.registry import ModelSpec, read_card
from histoatlas_assets.training.label_mapping import LabelTarget
from histoatlas_assets.training.labelled_sets import has_inferred_tissue_labels, hash_patient_id, read_set
from histoatlas_assets.training.recipe import LabelledSet, NetworkRecipe
from histoatlas_core.segmentation.interface import Segmenter
from histoatlas_core.training.examples import Example
from histoatlas_core.training.metrics import score_class_shares, score_nuclei, score_tissue


def score_sets(model: Segmenter[Any], task: str, sets: Iterable[tuple[LabelledSet, list[Example]]]) -> dict[str, float]:
    """Return scores keyed by ``<set>/<metric>``. Tissue of a class that the model does not predict is not scored."""
    scores: dict[str, float] = {}
    for spec, examples in sets:
        labelled = [example for example in examples if example.is_labelled]
        if not labelled:
            continue
        if task == "cells":
            set_scores = score_nuclei(model, labelled, spec.complete)
        else:
            set_scores = score_class_shares(model, labelled) if spec.minimum_shares else score_tissue(model, labelled)
        scores |= {f"{spec.name}/{metric}": value for metric, value in set_scores.items()}
    return scores


def evaluate_model(model: ModelSpec, recipe: NetworkRecipe, data_directory: Path) -> dict[str, float]:
    """Score ``model`` on the recipe's held-out examples, excluding the patients in its card's ``trained_on``."""
    segmenter = model.load_segmenter()
    target = LabelTarget(model.task, segmenter.classes, segmenter.mpp)
    trained_on = set(read_card(model.path).get("trained_on", ()) if model.is_native else ())

    def iter_held_out_sets() -> Iterator[tuple[LabelledSet, list[Example]]]:
        for spec in [*recipe.sets, *recipe.unseen]:
            if not has_inferred_tissue_labels(data_directory / spec.folder, model.task):
                held_out = read_set(data_directory, spec, target)[1]
                yield spec, [example for example in held_out if hash_patient_id(example.patient) not in trained_on]

    return score_sets(segmenter, model.task, iter_held_out_sets())
