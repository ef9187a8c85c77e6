"""The ``histoatlas evaluate`` command."""

from pathlib import Path
from typing import Annotated

import typer

from histoatlas_assets.cli.arguments import DataDirectoryArgument, NetworkOption, RecipeOption
from histoatlas_assets.cli.exit_handling import handle_user_errors
from histoatlas_assets.errors import InputError


def evaluate(
    data: DataDirectoryArgument,
    model: Annotated[str, typer.Option(help="A model name or a model directory.")] = "compact",
    only: NetworkOption = None,
    recipe: RecipeOption = None,
) -> None:
    """Score a model on the labelled patients that it was not trained on."""
    from histoatlas_assets.cli.terminal import print_table
    from histoatlas_assets.sources.models.registry import find_models
    from histoatlas_assets.training.evaluation import evaluate_model
    from histoatlas_assets.training.recipe import NetworkRecipe
    from histoatlas_assets.training.recipe_options import resolve_recipe

    with handle_user_errors():
        networks: dict[str, NetworkRecipe] = dict(resolve_recipe(data, recipe, training=False).select_networks(only))
        rows = [
            [spec.task, *key.split("/"), f"{score:.3f}"]
            for spec in find_models(model, list(networks), Path(), "--model")
            for key, score in evaluate_model(spec.fetch_weights(), networks[spec.task], data).items()
        ]
        if not rows:
            raise InputError(
                f"{data} has no labels for {model} in patients that it was not trained on. Label other patients."
            )
    print_table(["network", "set", "measure", "score"], rows)
