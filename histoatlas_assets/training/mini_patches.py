"""Compare encoders for mini-patch classification by cross-validation over patients, and save the best classifier."""

import hashlib
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch

from histoatlas_assets.atomic_io import write_atomically, write_json
from histoatlas_assets.errors import InputError
from histoatlas_assets.hashing import compute_fingerprint
from histoatlas_assets.sources.models.encoders import load_encoder, save_encoder
from histoatlas_assets.sources.models.mini_patches import MINI_PATCH_MODEL_FILE
from histoatlas_assets.sources.models.weights import save_network
from histoatlas_assets.training.label_mapping import LabelTarget
from histoatlas_assets.training.labelled_sets import read_examples
from histoatlas_assets.training.recipe import PatchRecipe
from histoatlas_core.array_types import UInt8Array
from histoatlas_core.segmentation.mini_patches import MINI_PATCH_CLASSES, MINI_PATCH_MPP
from histoatlas_core.segmentation.networks.encoder import Encoder
from histoatlas_core.segmentation.networks.patch_classifier import PatchCard, embed_patches
from histoatlas_core.training.patch_heads import (
    LabelledPatches,
    assign_folds,
    evaluate_with_cross_validation,
    fit_head,
    sample_pure_patches,
    shuffle_labels,
)

_PATCHES_PER_CHECKPOINT = 512


def _embed_with_checkpoints(
    encoder_name: str, encoder: Encoder, patches: UInt8Array, input_px: int, checkpoint_directory: Path
) -> torch.Tensor:
    """Embed the mini-patches in chunks, and reuse the chunks that an interrupted run saved."""
    embeddings = []
    for chunk in np.split(patches, range(_PATCHES_PER_CHECKPOINT, len(patches), _PATCHES_PER_CHECKPOINT)):
        fingerprint = compute_fingerprint(encoder_name, input_px, hashlib.sha256(chunk.tobytes()).hexdigest())
        path = checkpoint_directory / f"{fingerprint}.npy"
        if not path.exists():
            with write_atomically(path) as temporary_path:
                np.save(temporary_path, embed_patches(encoder, chunk, input_px).numpy())
        embeddings.append(np.load(path))
    return torch.from_numpy(np.concatenate(embeddings))


def _load_patches(recipe: PatchRecipe, data_directory: Path, rng: np.random.Generator) -> LabelledPatches:
    """Sample mini-patches from the recipe's sets. Raise InputError if there are too few to cross-validate."""
    target = LabelTarget("mini_patches", MINI_PATCH_CLASSES, MINI_PATCH_MPP)
    examples = [example for spec in recipe.sets for example in read_examples(data_directory, spec, target)]
    patches = sample_pure_patches([example for example in examples if example.is_labelled], recipe.per_class, rng)
    label_patient_pairs = np.unique(np.stack([patches.label, patches.patient]), axis=1)
    patients_per_class = np.bincount(label_patient_pairs[0])
    if (patients_per_class > 1).sum() < 2:
        raise InputError(
            f"{data_directory} must have at least two of the classes {', '.join(MINI_PATCH_CLASSES)}, each in at least "
            "two patients and in regions that fill a mini-patch. Label more images."
        )
    return patches


def compare_encoders(
    encoder_names: Sequence[str],
    recipe: PatchRecipe,
    data_directory: Path,
    output_directory: Path,
    log_message: Callable[[str], None],
) -> dict[str, dict[str, float]]:
    """Cross-validate a classifier on each encoder, refit the best on all mini-patches, and save it.

    Return each encoder's scores, in descending order of mean AUC.
    """
    model_path = output_directory / MINI_PATCH_MODEL_FILE
    if model_path.exists():
        raise InputError(
            f"{output_directory} already contains a mini-patch classifier. Choose another directory for --out."
        )
    encoders = {name: load_encoder(name) for name in encoder_names}
    for name, encoder in encoders.items():
        if recipe.input_px % (encoder.patch_px or 1):
            raise InputError(
                f"--input-px {recipe.input_px} must be a multiple of {encoder.patch_px}, the patch size of {name}. "
                "Otherwise the encoder ignores the edge of each image."
            )
    rng = np.random.default_rng(recipe.seed)
    patches = _load_patches(recipe, data_directory, rng)
    class_counts = zip(patches.classes, np.bincount(patches.label), strict=True)
    summary = ", ".join(f"{count} {name}" for name, count in class_counts)
    log_message(f"mini-patches of {patches.patient.max() + 1} patients: {summary}")

    folds, shuffled_patches = assign_folds(patches), shuffle_labels(patches, rng)
    checkpoint_directory = output_directory / "mini_patches.checkpoint"
    embeddings, scores = {}, {}
    for name, encoder in encoders.items():
        log_message(f"embedding the mini-patches with {name}")
        embeddings[name] = _embed_with_checkpoints(name, encoder, patches.rgb, recipe.input_px, checkpoint_directory)
        scores[name] = evaluate_with_cross_validation(embeddings[name], patches, folds, recipe.seed)
        shuffled_scores = evaluate_with_cross_validation(embeddings[name], shuffled_patches, folds, recipe.seed)
        if "mean_auc" in shuffled_scores:
            scores[name]["shuffled_auc"] = shuffled_scores["mean_auc"]
    scores = dict(sorted(scores.items(), key=lambda item: -item[1].get("mean_auc", 0)))
    best_name = next(iter(scores))
    head = fit_head(embeddings[best_name], patches.label, len(patches.classes), recipe.seed)
    write_json(output_directory / "mini_patches_comparison.json", scores)
    encoder_card = save_encoder(model_path, best_name, encoders[best_name])
    card = PatchCard(patches.classes, recipe.input_px, embeddings[best_name].shape[1], encoder_card, scores[best_name])
    save_network(model_path, card, head)
    shutil.rmtree(checkpoint_directory)
    log_message(f"saved the classifier with the encoder {best_name}")
    return scores
