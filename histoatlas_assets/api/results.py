"""Read a study's current results."""

from pathlib import Path

import polars as pl

from histoatlas_assets.assets.registry import ASSETS_BY_NAME
from histoatlas_assets.errors import InputError
from histoatlas_assets.incremental.planner import Task
from histoatlas_assets.orchestration.home import get_dagster_home, use_hash_cache
from histoatlas_assets.queries import current_results
from histoatlas_assets.queries.staleness import describe_reading_caveats
from histoatlas_assets.queries.stored_results import build_reading_plan
from histoatlas_assets.sources.segmentations.masks import TissueMask
from histoatlas_assets.study.study import Study


class Results:
    """The results that were current when the study was opened.

    Attributes
    ----------
    tables : list of str
        The names of the current tables.
    slides : list of str
        The names of the slides.
    outdated : list of str
        A message for each result that is omitted until the next run, because it is stale, damaged or failed.
    notes : list of str
        Caveats about the results that are included: their inputs are absent, or earlier weights of the embedded
        model computed them.
    """

    def __init__(self, directory: Path) -> None:
        study = Study(directory)
        with use_hash_cache(get_dagster_home(study.root)):
            self._plan = build_reading_plan(study)
            self._tables = current_results.scan_current_tables(self._plan)
            self.outdated: list[str] = current_results.list_outdated_results(self._plan)
            self.notes: list[str] = describe_reading_caveats(self._plan)
        self.tables: list[str] = list(self._tables)
        self.slides: list[str] = [slide.name for slide in study.slides.values()]

    def __repr__(self) -> str:
        lines = [
            f"Study {self._plan.study.root}",
            f"Slides: {len(self.slides):,}",
            f"Tables: {', '.join(self.tables) or 'none'}",
            *(f"Note: {note}" for note in self.notes),
        ]
        if self.outdated:
            lines.append(f"Left out: {len(self.outdated):,}, listed in .outdated. The first: {self.outdated[0]}")
        return "\n".join(lines)

    def scan(self, name: str) -> pl.LazyFrame:
        """Return the table ``name``, one of ``tables``, as a lazy frame that can be filtered before it is read."""
        return current_results.select_table(self._plan, self._tables, name)

    def table(self, name: str) -> pl.DataFrame:
        """Read the table ``name``, one of ``tables``."""
        return self.scan(name).collect()

    def _get_current_task(self, asset_name: str, slide: str) -> Task:
        key = current_results.find_slide(self._plan.study, slide).key
        task = self._plan.get_task(ASSETS_BY_NAME[asset_name], key)
        if not task.record:
            raise InputError(f"{current_results.describe_missing_result(task)}. See `histoatlas status`.")
        return task

    def cells(self, slide: str) -> pl.DataFrame:
        """Read the nuclei of ``slide``, which is a name, a partition key, or a unique file name or stem."""
        return current_results.scan_parquet(self._get_current_task("cells", slide).slide_paths.cells).collect()

    def tissue(self, slide: str) -> TissueMask:
        """Read the tissue mask of ``slide``, at 8 µm per pixel."""
        from histoatlas_assets.results.ome_zarr import read_labels

        task = self._get_current_task("tissue_mask", slide)
        return TissueMask(read_labels(task.slide_paths.masks, "tissue"), task.measures["classes"])
