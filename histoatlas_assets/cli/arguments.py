"""Arguments and options that several commands share."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer


class NetworkTask(StrEnum):
    tissue = "tissue"
    cells = "cells"


StudyDirectoryArgument = Annotated[Path, typer.Argument(help="The study directory.")]
DataDirectoryArgument = Annotated[Path, typer.Argument(help="The directory that contains the labelled datasets.")]
NetworkOption = Annotated[NetworkTask | None, typer.Option(help="Use only this one of the two networks.")]
RecipeOption = Annotated[Path | None, typer.Option(help="A recipe to use instead of the compact model's.")]
