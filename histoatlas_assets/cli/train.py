"""The ``histoatlas train`` command."""

from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from histoatlas_assets.cli.arguments import DataDirectoryArgument, NetworkOption, RecipeOption
from histoatlas_assets.cli.exit_handling import handle_user_errors
from histoatlas_assets.errors import InputError


class ModelKind(StrEnum):
    compact = "compact"
    vit = "vit"
    mini_patches = "mini-patches"


def train(
    data: DataDirectoryArgument,
    output_directory: Annotated[
        Path, typer.Option("--out", help="The model directory to write. An interrupted run resumes from it.")
    ],
    model: Annotated[
        ModelKind, typer.Option(help="The small U-Nets, a ViT for tissue, or a mini-patch classifier.")
    ] = ModelKind.compact,
    only: NetworkOption = None,
    recipe: RecipeOption = None,
    steps: Annotated[int | None, typer.Option(min=1, help="Override the recipe's number of steps.")] = None,
    start_from: Annotated[
        str | None, typer.Option("--from", help="The model to fine-tune. For your own labels, the default is compact.")
    ] = None,
    encoder: Annotated[
        list[str] | None,
        typer.Option(
            help="A Hugging Face repository or a directory; by default owkin/phikon. "
            "Repeat it to compare encoders for mini-patches."
        ),
    ] = None,
    train_encoder: Annotated[
        bool | None,
        typer.Option("--train-encoder/--freeze-encoder", help="Train a ViT's encoder. By default, only with a GPU."),
    ] = None,
    teacher: Annotated[str | None, typer.Option(help="Distil this model instead of the recipe's teacher.")] = None,
    distil: Annotated[
        bool | None,
        typer.Option("--distil/--no-distil", help="Train the recipe's teacher first. By default, only with a GPU."),
    ] = None,
    per_class: Annotated[
        int | None, typer.Option(min=8, help="The maximum number of mini-patches per class; by default 10000.")
    ] = None,
    input_px: Annotated[
        int | None, typer.Option(min=32, help="The size in pixels that a mini-patch is resized to; by default 224.")
    ] = None,
) -> None:
    """Train or fine-tune a model on your own labels, QuPath annotations, PanopTILs, or the sets of a recipe."""
    # For each option: its value, and the model kinds that support it.
    option_constraints = {
        "--only cells": (only == "cells", [ModelKind.compact]),
        "--steps": (steps, [ModelKind.compact, ModelKind.vit]),
        "--from": (start_from, [ModelKind.compact, ModelKind.vit]),
        "--encoder": (encoder, [ModelKind.vit, ModelKind.mini_patches]),
        "A second --encoder": (encoder and encoder[1:], [ModelKind.mini_patches]),
        "--train-encoder": (train_encoder, [ModelKind.vit]),
        "--teacher": (teacher, [ModelKind.compact]),
        "--distil": (distil, [ModelKind.compact]),
        "--per-class": (per_class, [ModelKind.mini_patches]),
        "--input-px": (input_px, [ModelKind.mini_patches]),
    }
    with handle_user_errors():
        for option, (value, supported_kinds) in option_constraints.items():
            if value and model not in supported_kinds:
                raise InputError(f"{option} requires --model {' or '.join(supported_kinds)}, but --model is {model}.")
        if encoder and start_from:
            raise InputError("--encoder cannot be combined with --from, whose model determines the encoder.")
        if output_directory.is_file():
            raise InputError(f"--out {output_directory} is a file. Name a directory.")
        if model is ModelKind.mini_patches:
            _compare_encoders(data, output_directory, recipe, encoder, per_class=per_class, input_px=input_px)
        else:
            is_vit = model is ModelKind.vit
            options = {
                "steps": steps,
                "start_from": start_from,
                "train_encoder": train_encoder,
                "encoder": encoder[0] if encoder else None,
                "distil": distil,
            }
            _fit_networks(data, output_directory, recipe, "tissue" if is_vit else only, is_vit, teacher, options)


def _fit_networks(
    data_directory: Path,
    output_directory: Path,
    recipe_path: Path | None,
    only_task: str | None,
    is_vit: bool,
    teacher_name: str | None,
    options: dict[str, Any],
) -> None:
    """Plan every training run before starting any, so that invalid input is reported before training begins."""
    from rich.progress import track

    from histoatlas_assets.cli.terminal import console
    from histoatlas_assets.training.datasets import NoLabelsError
    from histoatlas_assets.training.recipe_options import apply_options, resolve_recipe
    from histoatlas_assets.training.run_planning import plan_runs

    recipe = resolve_recipe(data_directory, recipe_path)
    runs = []
    for task, network in recipe.select_networks(only_task):
        try:
            network = apply_options(task, network, is_vit, **options)
            runs += plan_runs(task, network, recipe.seed, data_directory, output_directory, teacher_name, console.print)
        except NoLabelsError as error:
            console.print(error)
    if not runs:
        raise InputError("There is nothing to train. The layouts and recipes are in docs/models/training.md.")
    track_steps = partial(track, console=console, transient=True, refresh_per_second=1)
    for run in runs:
        network_name = run.path.relative_to(output_directory).with_suffix("")
        run.train_network(partial(track_steps, description=f"Training {network_name}"))


def _compare_encoders(
    data_directory: Path,
    output_directory: Path,
    recipe_path: Path | None,
    encoder_names: list[str] | None,
    **options: int | None,
) -> None:
    from histoatlas_assets.cli.terminal import print_table
    from histoatlas_assets.sources.models.encoders import PHIKON
    from histoatlas_assets.training.mini_patches import compare_encoders
    from histoatlas_assets.training.recipe_options import resolve_patch_recipe

    recipe = resolve_patch_recipe(data_directory, recipe_path, **options)
    scores_by_encoder = compare_encoders(
        encoder_names or [PHIKON], recipe, data_directory, output_directory, typer.echo
    )
    metrics = next(iter(scores_by_encoder.values()))
    rows = ([metric, *(f"{scores[metric]:.3f}" for scores in scores_by_encoder.values())] for metric in metrics)
    print_table(["measure", *scores_by_encoder], rows)
