"""Read a labelled dataset at a model's resolution, and split it by patient. docs/models/training.md has the layouts."""

import zlib
from pathlib import Path

import numpy as np

from histoatlas_assets.errors import InputError, SlideError
from histoatlas_assets.hashing import compute_fingerprint
from histoatlas_assets.training.indexed_sets import INDEX_FILE_NAME, NUCLEI_FILE_NAME, read_nuclei, read_tiles
from histoatlas_assets.training.label_mapping import LabelMapping, LabelTarget, select_evenly_spaced
from histoatlas_assets.training.panoptils import find_releases, read_panoptils
from histoatlas_assets.training.recipe import LabelledSet
from histoatlas_assets.training.user_labels import LABELS_FILE_NAME, read_user_labels
from histoatlas_core.segmentation.networks.model_card import ModelCard
from histoatlas_core.training.examples import Example
from histoatlas_core.training.heads import count_class_labels


def has_builtin_layout(directory: Path) -> bool:
    """Return whether ``directory`` can be read without a recipe: it contains a ``labels.csv``, or PanopTILs."""
    return (directory / LABELS_FILE_NAME).is_file() or bool(find_releases(directory))


def has_inferred_tissue_labels(directory: Path, task: str) -> bool:
    """Return whether tissue labels would be inferred from typed nuclei. Such labels are trained on but never scored."""
    return task != "cells" and (directory / NUCLEI_FILE_NAME).exists() and not has_builtin_layout(directory)


def hash_patient_id(patient: str) -> str:
    """Return the hash under which a model card's ``trained_on`` lists the patient."""
    return compute_fingerprint(patient)[:10]


def read_examples(data_directory: Path, spec: LabelledSet, target: LabelTarget) -> list[Example]:
    """Detect the layout of the dataset that ``spec`` names, and read all its examples."""
    directory = data_directory / spec.folder
    if spec.optional and not directory.exists():
        return []
    try:
        if (directory / LABELS_FILE_NAME).is_file():
            return _assign_rarest_class_strata(read_user_labels(directory, spec.labels, target), target)
        if find_releases(directory):
            return _assign_rarest_class_strata(read_panoptils(directory, spec.labels, target), target)
        if not (directory / INDEX_FILE_NAME).is_file():
            raise InputError(
                f"{directory} is not a labelled set: it contains no {LABELS_FILE_NAME}, {INDEX_FILE_NAME} or "
                "PanopTILs release. The layouts are in docs/models/training.md."
            )
        mapping = LabelMapping(spec.labels, spec.folder, "Add it to `labels` in the recipe.")
        if (directory / NUCLEI_FILE_NAME).exists():
            return read_nuclei(directory, mapping, target)
        return read_tiles(directory, spec, mapping, target)
    except SlideError as error:
        raise InputError(str(error)) from error
    except OSError as error:
        raise InputError(
            f"A file of the labelled set {directory} cannot be read: {error}. Restore it, or remove its row."
        ) from error


def _assign_rarest_class_strata(examples: list[Example], target: LabelTarget) -> list[Example]:
    """Set each example's stratum to its rarest class, so that rare classes are sampled as often as common ones."""
    counts = np.array([count_class_labels(example, target.task, target.classes) for example in examples])
    totals = counts.sum(axis=0)
    for example, example_counts in zip(examples, counts, strict=True):
        example.stratum = target.classes[int(np.where(example_counts > 0, totals, np.inf).argmin())]
    return examples


def _select_held_out_patients(patients: set[str], spec: LabelledSet) -> set[str]:
    """Return the validation patients: all if the set has no weight, else ``spec.hold_out``, else about one in six."""
    if not spec.weight:
        return patients
    if spec.hold_out is not None:
        return set(spec.hold_out)
    hashes = {patient: zlib.crc32(patient.encode()) for patient in patients}
    held_out = {patient for patient in patients if hashes[patient] % 6 == 0}
    if 0 < 2 * len(held_out) <= len(patients):
        return held_out
    # In a small set the hash can select no patient, or most of them. Hold out one, unless it is the only patient.
    return set(sorted(patients, key=hashes.__getitem__)[1:2])


def read_set(
    data_directory: Path, spec: LabelledSet, card: ModelCard | LabelTarget
) -> tuple[list[Example], list[Example]]:
    """Return a dataset's training and validation examples, which share no patient."""
    examples = read_examples(data_directory, spec, LabelTarget(card.task, card.classes, card.mpp))
    for example in () if spec.use_outlines else examples:
        example.outlines_px = None
    held_out = _select_held_out_patients({example.patient for example in examples}, spec)
    training = [example for example in examples if example.patient not in held_out]
    validation = [example for example in examples if example.patient in held_out and example.is_labelled]
    return training, select_evenly_spaced(validation, spec.most_scored) if spec.most_scored else validation
