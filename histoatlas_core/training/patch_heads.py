"""Fit and cross-validate the head of a mini-patch classifier on the embeddings of a frozen encoder."""

import math
from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

import numpy as np
import torch
from sklearn.metrics import roc_auc_score
from torch import Tensor, nn

from histoatlas_core.array_types import IndexArray, UInt8Array
from histoatlas_core.segmentation.mini_patches import MINI_PATCH_CLASSES, split_into_mini_patches
from histoatlas_core.segmentation.networks.patch_classifier import build_head
from histoatlas_core.training.examples import Example

_FOLD_COUNT, _EPOCH_COUNT, _BATCH_SIZE = 5, 15, 128
_PAPER_LEARNING_RATE, _PAPER_PATCH_COUNT, _MAX_LEARNING_RATE = 1e-5, 40_000, 3e-3
_MIN_PURITY = 0.9


class LabelledPatches(NamedTuple):
    """Mini-patches, with the index of each one's class, patient and source image."""

    rgb: UInt8Array
    label: IndexArray
    """Indices into ``classes``."""
    patient: IndexArray
    image: IndexArray
    classes: tuple[str, ...]


def sample_pure_patches(examples: Sequence[Example], max_per_class: int, rng: np.random.Generator) -> LabelledPatches:
    """Sample up to ``max_per_class`` mini-patches of each class, among those that the class covers at least 90% of.

    The examples' labels must be bit masks over ``MINI_PATCH_CLASSES``.
    """
    locations_by_class: dict[str, list[tuple[int, ...]]] = defaultdict(list)  # (image index, row, column)
    for image_index, example in enumerate(examples):
        assert example.tissue is not None
        for bit, name in enumerate(MINI_PATCH_CLASSES):
            class_mask = example.tissue == 1 << bit
            if class_mask.any():
                is_pure = split_into_mini_patches(class_mask).mean(axis=(2, 3)) >= _MIN_PURITY
                locations_by_class[name] += [(image_index, *position) for position in np.argwhere(is_pure)]
    classes = tuple(name for name in MINI_PATCH_CLASSES if locations_by_class[name])
    samples = [
        (label, *location)
        for label, name in enumerate(classes)
        for location in rng.permutation(locations_by_class[name])[:max_per_class]
    ]
    labels, image_indices, _, _ = np.array(samples, np.intp).reshape(-1, 4).T
    patient_indices = np.unique([examples[index].patient for index in image_indices], return_inverse=True)[1]
    rgb = np.array([split_into_mini_patches(examples[index].rgb)[row, column] for _, index, row, column in samples])
    return LabelledPatches(rgb, labels, patient_indices, image_indices, classes)


def assign_folds(patches: LabelledPatches) -> IndexArray:
    """Return the fold index of each mini-patch, grouped by patient and stratified by class.

    Patients are assigned greedily, largest first, each to the fold that has the smallest share of their classes.
    """
    counts = np.zeros((patches.patient.max() + 1, len(patches.classes)))
    np.add.at(counts, (patches.patient, patches.label), 1)
    patient_shares = counts / counts.sum(axis=0)
    patient_count, class_count = counts.shape
    fold_shares = np.zeros((min(_FOLD_COUNT, patient_count), class_count))
    patient_folds = np.zeros(patient_count, np.intp)
    for patient in np.argsort(-patient_shares.sum(axis=1), kind="stable"):
        patient_folds[patient] = np.lexsort((fold_shares.sum(axis=1), fold_shares @ patient_shares[patient]))[0]
        fold_shares[patient_folds[patient]] += patient_shares[patient]
    return patient_folds[patches.patient]


def shuffle_labels(patches: LabelledPatches, rng: np.random.Generator) -> LabelledPatches:
    """Permute the labels among groups of mini-patches that share an image and a class, as a negative control.

    Each group keeps a common label, so the control scores above chance if an image leaks between folds.
    """
    groups, group_indices = np.unique(np.stack([patches.image, patches.label]), axis=1, return_inverse=True)
    return patches._replace(label=rng.permutation(groups[1])[group_indices.ravel()])


def fit_head(embeddings: Tensor, labels: IndexArray, class_count: int, seed: int) -> nn.Module:
    """Train a classification head on (n, width) ``embeddings``, and return it in evaluation mode.

    With fewer mini-patches than the TIMEL paper used, an epoch has fewer steps, so the learning rate is raised in
    proportion.
    """
    torch.manual_seed(seed)
    head, targets = build_head(embeddings.shape[1], class_count), torch.from_numpy(labels)
    learning_rate = min(_PAPER_LEARNING_RATE * max(_PAPER_PATCH_COUNT / len(labels), 1), _MAX_LEARNING_RATE)
    optimiser = torch.optim.Adam(head.parameters(), learning_rate, fused=True)
    for _ in range(_EPOCH_COUNT):
        for batch in torch.randperm(len(labels)).tensor_split(math.ceil(len(labels) / _BATCH_SIZE)):
            optimiser.zero_grad()
            loss = nn.functional.cross_entropy(head(embeddings[batch]), targets[batch])
            loss.backward()  # type: ignore[no-untyped-call]
            optimiser.step()
    return head.eval()


def evaluate_with_cross_validation(
    embeddings: Tensor, patches: LabelledPatches, folds: IndexArray, seed: int
) -> dict[str, float]:
    """Cross-validate a classification head.

    Parameters
    ----------
    embeddings
        (n, width) embeddings of the mini-patches.
    patches
        The labels of the mini-patches, and the class names.
    folds
        (n,) fold indices, from ``assign_folds``.
    seed
        The seed of the head's initial weights and batch order.

    Returns
    -------
    dict
        ``accuracy``, the one-versus-rest ``<class>_auc`` of each class, and their ``mean_auc``. A class's AUC is the
        mean over the folds that have the class in both training and test data, so a class of one patient has none.
    """
    fold_aucs, correct_count = defaultdict(list), 0
    for fold in np.unique(folds):
        is_test, is_train = folds == fold, folds != fold
        head = fit_head(embeddings[is_train], patches.label[is_train], len(patches.classes), seed)
        probabilities = head(embeddings[is_test]).detach().softmax(dim=1).numpy()
        correct_count += int((probabilities.argmax(axis=1) == patches.label[is_test]).sum())
        for label, name in enumerate(patches.classes):
            is_positive = patches.label[is_test] == label
            if 0 < is_positive.mean() < 1 and label in patches.label[is_train]:
                fold_aucs[name].append(float(roc_auc_score(is_positive, probabilities[:, label])))
    class_aucs = {f"{name}_auc": fmean(fold_aucs[name]) for name in patches.classes if name in fold_aucs}
    mean_auc = {"mean_auc": fmean(class_aucs.values())} if class_aucs else {}
    return mean_auc | {"accuracy": correct_count / len(folds)} | class_aucs
