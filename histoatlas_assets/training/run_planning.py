"""Resolve one network's recipe into its training runs: the teacher's, if it has one to train, and then its own."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from histoatlas_assets.errors import InputError
from histoatlas_assets.sources.models.registry import find_models
from histoatlas_assets.sources.models.weights import load_card
from histoatlas_assets.training.datasets import load_training_data
from histoatlas_assets.training.recipe import NetworkRecipe
from histoatlas_assets.training.training_run import SourceModel, TrainingRun
from histoatlas_core.segmentation.networks.model_card import ModelCard, Task

TEACHER_DIRECTORY = "teacher"


def find_source_model(name: str, task: str, option: str) -> SourceModel:
    """Find a model that ``histoatlas train`` wrote. ``option`` names where the user gave ``name``."""
    (model,) = find_models(name, [task], Path(), option)
    if not model.is_native:
        raise InputError(f"{option}: {name} cannot be trained from. Name compact, or an output of `histoatlas train`.")
    return SourceModel(load_card(model.path), model.path, model.identity)


def _validate_parent(parent: SourceModel, card: ModelCard) -> None:
    if (parent.card.kind, parent.card.architecture, parent.card.mpp) != (card.kind, card.architecture, card.mpp):
        raise InputError(
            f"{parent.path} is a {parent.card.kind} with {parent.card.architecture} at {parent.card.mpp:g} µm/px. "
            "Give the recipe the same values, or start from another model."
        )


def _validate_teacher(teacher: SourceModel, card: ModelCard, recipe: NetworkRecipe) -> None:
    required = {"mpp": (teacher.card.mpp, card.mpp)}
    if card.task == "cells":
        required["output_level"] = (teacher.card.architecture.output_level, card.architecture.output_level)
    for key, (actual, expected) in required.items():
        if actual != expected:
            raise InputError(f"The teacher {teacher.path} has {key} = {actual:g}, but the recipe has {expected:g}.")
    if missing := [name for name in card.classes if name not in teacher.card.classes]:
        raise InputError(f"The teacher {teacher.path} does not classify {', '.join(missing)}. Name another.")
    if not teacher.card.encoder and recipe.crop_px % (alignment_px := teacher.card.architecture.alignment_px):
        raise InputError(f"crop_px = {recipe.crop_px} must be a multiple of {alignment_px} for {teacher.path}.")


def plan_runs(
    task: Task,
    recipe: NetworkRecipe,
    seed: int,
    data_directory: Path,
    output_directory: Path,
    teacher_name: str | None,
    log_message: Callable[[str], None],
) -> list[TrainingRun]:
    """Read and validate all inputs. A trained model named by ``teacher_name`` replaces the recipe's teacher."""
    card = recipe.build_model_card(task)
    parent = find_source_model(recipe.start_from, task, "--from") if recipe.start_from else None
    teacher = find_source_model(teacher_name, task, "--teacher") if teacher_name else None
    if parent:
        _validate_parent(parent, card)
        if recipe.adapter_rank:
            raise InputError("adapter_rank applies to a published encoder, so it cannot be combined with --from.")
    # A patient whom a parent or teacher was trained on is not held out from this network either.
    inherited = tuple(patient for source in (parent, teacher) if source for patient in source.card.trained_on)
    data = load_training_data(replace(card, trained_on=inherited), recipe, seed, data_directory, log_message)
    if parent and (dropped := [name for name in parent.card.classes if name not in data.classes]):
        log_message(f"{task}: {', '.join(dropped)} of {recipe.start_from} will be dropped, for lack of labels")
    runs = []
    if not teacher and (teacher_recipe := recipe.build_teacher_recipe()):
        runs.append(TrainingRun(teacher_recipe, data, output_directory / TEACHER_DIRECTORY, log_message))
        teacher = SourceModel(runs[0].card, runs[0].path, runs[0].identity)
    elif teacher:
        _validate_teacher(teacher, replace(card, classes=data.classes), recipe)
    return [*runs, TrainingRun(recipe, data, output_directory, log_message, parent, teacher)]
