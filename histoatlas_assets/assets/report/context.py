"""The report's view of the results: only current ones, and no directory names of this machine."""

import re
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path, PurePath
from typing import Any

import polars as pl

from histoatlas_assets.assets import associations, clusters, prediction
from histoatlas_assets.assets.cohort.features import features
from histoatlas_assets.assets.cohort.patients import cohort
from histoatlas_assets.assets.cohort.slide_table import slide_table
from histoatlas_assets.incremental.definition import AssetContext, TaskState
from histoatlas_assets.reporting.formatting import SYNTHETIC_MARKER

REPORTED_ASSETS = (slide_table, features, cohort, *associations.ASSETS, *clusters.ASSETS, *prediction.ASSETS)

_DIRECTORY_PATTERN = re.compile(r"(?<![^\s'\"(=])(?:[A-Za-z]:|~|\.\.|\\)?[/\\](?:[^\s/\\]+[/\\])+")


class ReportContext:
    def __init__(self, context: AssetContext) -> None:
        self.context = context
        self.study = context.study
        self.settings = context.settings
        self.paths = context.paths
        self.assets = {asset.name: asset for asset in REPORTED_ASSETS}

    @property
    def is_synthetic(self) -> bool:
        return (self.study.root / SYNTHETIC_MARKER).exists()

    @property
    def cancer_types(self) -> list[str]:
        """The cancer types of the cohort, including the pooled one. It is empty without a current cohort."""
        return list(self.get_measures("cohort").get("cancer_types", {}).values())

    def list_tasks(self, asset_name: str) -> Sequence[AssetContext]:
        return self.context.list_upstream(self.assets[asset_name])

    def list_completed_tasks(self, asset_name: str) -> list[AssetContext]:
        return [task for task in self.list_tasks(asset_name) if task.record]

    def get_measures(self, asset_name: str) -> dict[str, Any]:
        """Return the measures of an unpartitioned asset, or an empty dict if it has no current result."""
        return self.context.get_upstream(self.assets[asset_name]).measures

    def read_table(self, asset_name: str, path: str | Path) -> pl.DataFrame | None:
        """Read one file of an unpartitioned asset, or return None if the asset has no current result."""
        if not self.list_completed_tasks(asset_name):
            return None
        return pl.read_parquet(self.paths.results_directory / path, glob=False)

    def get_output_paths(self, asset_name: str) -> dict[str, Path]:
        """Return the first output of each current partition of an asset, by cancer type."""
        return {
            task.cancer_type: self.paths.results_directory / task.record.outputs[0]
            for task in self.list_tasks(asset_name)
            if task.record
        }

    def get_missing_reason(self, task: AssetContext) -> str:
        if task.state is TaskState.stale:
            return "it has not been brought up to date"
        return self.strip_directories(task.reason or "")

    @cached_property
    def _known_directories(self) -> list[str]:
        """The directories of the inputs, longest first. The pattern alone cannot delimit a name with a space."""
        root, settings = self.study.root, self.settings
        slides = self.study.slides.values()
        paths = [path for slide in slides for path in (slide.path, slide.region, slide.cells, slide.tissue) if path]
        paths += [root / spec.path for _, specs in settings.tables for spec in specs]
        paths += [root / settings.models.tissue, root / settings.models.cells]
        external = {path.parent for path in paths if ".." in path.parts or not path.is_relative_to(root)}
        directories = [directory for directory in (root, Path.home(), *external) if directory != directory.parent]
        with_trailing_separator = {str(directory / "_")[:-1] for directory in directories}
        return sorted(with_trailing_separator, key=len, reverse=True)

    def strip_directories(self, message: str) -> str:
        """Remove directory names from ``message``, so that a file outside the study keeps only its name."""
        if "/" in message or "\\" in message:
            for directory in self._known_directories:
                message = message.replace(directory, "")
        return _DIRECTORY_PATTERN.sub("", message)


def get_display_name(name: str) -> str:
    """Return the name of a slide or a model, without its directories if it is a path outside the study."""
    path = PurePath(name.replace("\\", "/"))
    return path.name if path.anchor or ".." in path.parts else name
