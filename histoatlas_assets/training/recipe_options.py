"""Build recipes from the command-line options of ``train`` and ``evaluate``."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from histoatlas_assets.errors import InputError
from histoatlas_assets.sources.models.encoders import PHIKON
from histoatlas_assets.strict_toml import read_toml
from histoatlas_assets.training.label_mapping import CLASSES_BY_TASK
from histoatlas_assets.training.labelled_sets import has_builtin_layout
from histoatlas_assets.training.recipe import LabelledSet, NetworkRecipe, PatchRecipe, Recipe, read_recipe
from histoatlas_assets.training.run_planning import find_source_model
from histoatlas_assets.training.user_labels import LABELS_FILE_NAME
from histoatlas_core.segmentation.networks.model_card import ModelCard, Task
from histoatlas_core.segmentation.networks.vit import WINDOW_PX

# These replace the values that only suit the embedded model's own training.
_SINGLE_NETWORK: dict[str, Any] = {
    "steps": 3000,
    "validation_steps": 1000,
    "teacher": None,
    "class_weights": {},
    "synthetic_weight": 0,
    "min_type_f1": 0,
    "out_of_domain_quantile": None,
}
_FINE_TUNING: dict[str, Any] = _SINGLE_NETWORK | {
    "crop_px": 128,
    "batch_size": 12,
    "learning_rate": 1e-3,
    "start_from": "compact",
    "unseen": [],
}
_VIT = _SINGLE_NETWORK | {
    "mpp": 0.5,
    "widths": (16, 32, 64),
    "depths": (),
    "output_level": 1,
    "crop_px": WINDOW_PX,
    "batch_size": 8,
    "learning_rate": 3e-3,
    "start_from": None,
}


def _build_user_sets(data_directory: Path, weight: float) -> list[LabelledSet]:
    return [LabelledSet(folder=str(data_directory.resolve()), weight=weight)]


def _is_single_set(data_directory: Path, public_sets: list[LabelledSet]) -> bool:
    """Return True if ``data_directory`` is itself a dataset, and False if it contains any of ``public_sets``."""
    if has_builtin_layout(data_directory):
        return True
    if any((data_directory / spec.folder).is_dir() for spec in public_sets):
        return False
    raise InputError(
        f"There is no {data_directory / LABELS_FILE_NAME}, and {data_directory} does not contain PanopTILs. Name the "
        "directory of your labels, or pass --recipe. The layouts are in docs/models/training.md."
    )


def _get_shape_overrides(parent: ModelCard) -> dict[str, Any]:
    """Return the recipe keys that a network must share with the model that it starts from."""
    return {**asdict(parent.architecture), "mpp": parent.mpp}


def resolve_recipe(data_directory: Path, recipe_path: Path | None, training: bool = True) -> Recipe:
    """Read the recipe at ``recipe_path``, or choose a default for ``data_directory``.

    The default for the public datasets is the compact model's recipe. For a single dataset, it fine-tunes the compact
    model on every class. If ``training`` is False, all patients of a single dataset are held out.
    """
    recipe = read_recipe(recipe_path)
    if recipe_path:
        return recipe
    networks = recipe.select_networks(None)
    if not _is_single_set(data_directory, [spec for _, network in networks for spec in network.sets]):
        return recipe
    overrides = _FINE_TUNING | {"sets": _build_user_sets(data_directory, weight=1.0 if training else 0.0)}
    fine_tuned: dict[str, NetworkRecipe] = {}
    for task, network in networks:
        parent = find_source_model(_FINE_TUNING["start_from"], task, "--from").card
        task_overrides = _get_shape_overrides(parent) | {"classes": CLASSES_BY_TASK[task]}
        fine_tuned[task] = network.model_copy(update=overrides | task_overrides)
    return recipe.model_copy(update=fine_tuned)


def apply_options(task: Task, network: NetworkRecipe, vit: bool, distil: bool | None, **options: Any) -> NetworkRecipe:
    """Override the recipe with the options that are not None. A parent model determines the architecture and scale.

    The recipe's teacher is trained if ``distil`` is true, or if it is None and there is a CUDA device.
    """
    overrides = _VIT | {"encoder": PHIKON} if vit and not network.encoder else {}
    if not (torch.cuda.is_available() if distil is None else distil):
        overrides["teacher"] = None
    elif network.teacher and options["steps"] and "teacher" not in overrides:
        teacher_steps = min(network.teacher.steps, options["steps"])
        overrides["teacher"] = network.teacher.model_copy(update={"steps": teacher_steps})
    if options["start_from"]:
        parent = find_source_model(options["start_from"], task, "--from").card
        if parent.encoder:
            overrides |= {**({} if network.encoder else _VIT), "encoder": parent.encoder.name}
        overrides |= _get_shape_overrides(parent)
    return network.model_copy(update=overrides | {name: value for name, value in options.items() if value is not None})


def resolve_patch_recipe(data_directory: Path, recipe_path: Path | None, **options: int | None) -> PatchRecipe:
    """Read the mini-patch recipe at ``recipe_path`` or choose a default, then apply the options that are set."""
    recipe = read_toml(recipe_path or Path(__file__).with_name("mini_patches.toml"), PatchRecipe)
    if not recipe_path and _is_single_set(data_directory, recipe.sets):
        recipe = PatchRecipe(sets=_build_user_sets(data_directory, weight=1))
    return recipe.model_copy(update={name: value for name, value in options.items() if value})
