"""Load a network's training and validation examples, and determine which classes it can declare."""

import zlib
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from histoatlas_assets.errors import InputError
from histoatlas_assets.training.labelled_sets import has_inferred_tissue_labels, hash_patient_id, read_set
from histoatlas_assets.training.recipe import LabelledSet, NetworkRecipe
from histoatlas_core.segmentation.networks.model_card import ModelCard, Task
from histoatlas_core.training.batches import Pools
from histoatlas_core.training.examples import Example, add_whitespace_labels
from histoatlas_core.training.heads import MIN_AREA_UM2, MIN_NUCLEI, get_labelled_classes, relabel_examples
from histoatlas_core.training.synthetic_examples import generate_synthetic_examples


class NoLabelsError(InputError):
    """The data hold no labels at all for a network."""


class TrainingData(NamedTuple):
    task: Task
    seed: int
    classes: tuple[str, ...]
    patient_hashes: tuple[str, ...]
    pools: Pools
    validation: list[tuple[LabelledSet, list[Example]]]
    label_checksum: int

    @property
    def examples(self) -> list[Example]:
        return [example for _, pool in self.pools for example in pool]

    def select_pools(self, include_unlabelled: bool) -> Pools:
        """Return the non-empty pools. Unlabelled examples are useful only with a teacher."""
        pools = [(w, [each for each in pool if include_unlabelled or each.is_labelled]) for w, pool in self.pools]
        return [(weight, pool) for weight, pool in pools if pool]


def _build_sampling_pools(spec: LabelledSet, examples: list[Example]) -> Pools:
    strata = defaultdict(list)
    for example in examples:
        strata[example.stratum].append(example)
    total = sum(spec.strata.get(name, 1) for name in strata)
    return [(spec.weight * spec.strata.get(name, 1) / total, pool) for name, pool in strata.items()]


def _compute_label_checksum(examples: list[Example]) -> int:
    checksum = 0
    for example in examples:
        for labels in (example.tissue, example.types, example.centres_px):
            checksum = checksum if labels is None else zlib.crc32(labels.tobytes(), checksum)
    return checksum


def load_training_data(
    card: ModelCard, recipe: NetworkRecipe, seed: int, data_directory: Path, log_message: Callable[[str], None]
) -> TrainingData:
    """Read the recipe's sets. A patient is never validated on if any set, or ``card.trained_on``, trains on them."""
    sets = [(spec, *read_set(data_directory, spec, card)) for spec in recipe.sets]
    if not any(example.is_labelled for _, training, held_out in sets for example in (*training, *held_out)):
        raise NoLabelsError(f"{data_directory} has no labels for the {card.task} network.")
    examples = [example for _, training, _ in sets for example in training]
    for example in examples if card.task == "tissue" else ():
        example.tissue = add_whitespace_labels(example, card.mpp, card.classes)
    patient_hashes = {*card.trained_on, *map(hash_patient_id, {example.patient for example in examples})}
    pools: list[tuple[float, list[Example]]] = []
    validation = []
    for spec, training, held_out in sets:
        scored = [each for each in held_out if each.is_labelled and hash_patient_id(each.patient) not in patient_hashes]
        if has_inferred_tissue_labels(data_directory / spec.folder, card.task):
            scored = []
        pools += _build_sampling_pools(spec, training)
        validation += [(spec, scored)] if scored else []
        counts = f"{len(training)} images to train on and {len(scored)} to validate on"
        log_message(f"{card.task}: {spec.name} gives {counts}")
    if not pools or not validation:
        raise InputError(
            f"The {card.task} labels in {data_directory} need patients both to train and to validate on. Label another "
            "patient, one that the starting model was not trained on, or set `hold_out` in a recipe."
        )
    if len(classes := get_labelled_classes(examples, card)) < 2:
        raise InputError(
            f"The {card.task} labels in {data_directory} include only {list(classes)}, so every prediction would be "
            f"that class. Label two classes or more, each with {MIN_NUCLEI} nuclei or {MIN_AREA_UM2:,} µm² outside the "
            "held-out patients."
        )
    log_message(f"{card.task}: the labelled classes are {', '.join(classes)}")
    checksum = _compute_label_checksum(examples)
    if classes != card.classes:
        relabel_examples([*examples, *(example for _, scored in validation for example in scored)], card, classes)
    if recipe.synthetic_weight:
        pools.append((recipe.synthetic_weight, list(generate_synthetic_examples(replace(card, classes=classes), seed))))
    return TrainingData(card.task, seed, classes, tuple(sorted(patient_hashes)), pools, validation, checksum)
