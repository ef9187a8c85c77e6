"""A plan for readers, which accepts stored results whose inputs are absent or whose embedded model was upgraded.

``export``, ``view`` and the API use it. It is never executed, and changes nothing on disk.
"""

from functools import cached_property
from typing import Any

import polars as pl

from histoatlas_assets.assets.cohort.slide_table import slide_table
from histoatlas_assets.assets.slides.slide_qc import slide_qc
from histoatlas_assets.errors import InputError
from histoatlas_assets.incremental.corruption import has_corruption_record
from histoatlas_assets.incremental.definition import AssetDefinition, Scope
from histoatlas_assets.incremental.planner import Plan, Task
from histoatlas_assets.incremental.stale_reasons import get_upgraded_model_name
from histoatlas_assets.results.records import Record
from histoatlas_assets.sources.gdc.remote import get_receipt_path
from histoatlas_assets.study.slides import Slide
from histoatlas_assets.study.study import Study


class ReadingPlan(Plan):
    """Its attributes list the results that it has accepted so far and that ``run`` would not."""

    def __init__(self, study: Study) -> None:
        super().__init__(study)
        self.absent_slides: dict[str, bool] = {}
        """By key, whether a file of the slide is absent."""
        self.upgraded_models: dict[str, set[str]] = {}
        """By model name, the keys of the slides that earlier weights segmented."""
        self.input_errors: dict[str, None] = {}
        """The messages of the inputs that could not be read, in order."""

    def create_task(self, asset: AssetDefinition, key: str) -> Task:
        return _ReadingTask(self, asset, key)

    def is_slide_absent(self, key: str) -> bool:
        """Return whether a file from which the slide's results were computed is absent."""
        if key not in self.absent_slides:
            slide, qc_record = self.study.slides[key], self.get_stored_record(slide_qc.name, key)
            needs_image = slide.has_image or (qc_record is not None and "slide" in qc_record.inputs)
            lacks_image = needs_image and not (slide.path.exists() or get_receipt_path(slide.path).exists())
            lacks_import = any(path and not path.exists() for path in (slide.region, slide.cells, slide.tissue))
            self.absent_slides[key] = lacks_image or lacks_import
        return self.absent_slides[key]

    @cached_property
    def stored_slides(self) -> pl.DataFrame | None:
        """The stored slide table, or None if it is absent or damaged."""
        task = Task(self, slide_table, "")
        if not task.stored_record or not task.stored_record.fingerprint or task.damage:
            return None
        return pl.read_parquet(task.paths.slide_table, glob=False)

    @cached_property
    def failed_slide_keys(self) -> set[str]:
        return set() if self.stored_slides is None else set(self.stored_slides.filter(status="failed")["key"])


class _ReadingTask(Task):
    plan: ReadingPlan

    @cached_property
    def _accepted_record(self) -> Record | None:
        """The stored record whose inputs replace the current ones, which cannot be read or are an upgrade's."""
        if self._is_slide_absent:
            return self._stored_failure or self.stored_record
        if not self.stored_record or self._current_inputs is None:
            return self.stored_record
        if model_name := get_upgraded_model_name(self, self._current_inputs, self.stored_record):
            self.plan.upgraded_models.setdefault(model_name, set()).add(self.key)
            return self.stored_record
        return None

    @property
    def _is_slide_absent(self) -> bool:
        return self.asset.scope is Scope.slide and self.plan.is_slide_absent(self.key)

    @cached_property
    def _current_inputs(self) -> dict[str, Any] | None:
        try:
            return self.asset.fingerprint_inputs(self)
        except InputError as error:
            self.plan.input_errors[str(error)] = None
            return None

    @cached_property
    def _stored_failure(self) -> Record | None:
        """The failure of a slide that the stored slide table lists as failed."""
        if self.asset.scope is not Scope.slide or self.key not in self.plan.failed_slide_keys:
            return None
        return self.study.store.read_record(self.asset.name, self.key, failure=True)

    @cached_property
    def inputs(self) -> dict[str, Any]:
        return self._accepted_record.inputs if self._accepted_record else self._current_inputs or {}

    @cached_property
    def fingerprint(self) -> str:
        record = self._accepted_record
        if not record:
            return self.compute_fingerprint(self.asset.code_version, self.inputs)
        if self._is_slide_absent and record.fingerprint and has_corruption_record(self.study.store, self.key):
            return record.fingerprint  # it can include the full hash of the absent file
        return self.compute_fingerprint(record.code_version, record.inputs)

    @cached_property
    def failure(self) -> Record | None:
        """Until a run retries it, a slide's failure stands, as it does in the stored tables."""
        return self._stored_failure or super().failure

    def get_skip_reason(self) -> str | None:
        try:
            return super().get_skip_reason()
        except InputError as error:
            self.plan.input_errors[str(error)] = None
            return None if self.stored_record else "its input table is absent"


def _restore_slides(study: Study, stored_slides: pl.DataFrame) -> dict[str, Slide]:
    directory = study.root / study.settings.slides.folder
    return {
        row["key"]: Slide(
            name=row["slide"],
            key=row["key"],
            path=directory / row["slide"],
            patient=row["patient"],
            site=row["site"],
            cancer_type=row["cancer_type"],
            subdirectory=None,
            mpp=None,
            region=None,
            cells=None,
            cells_mpp=None,
            tissue=None,
            tissue_mpp=None,
        )
        for row in stored_slides.iter_rows(named=True)
    }


def build_reading_plan(study: Study) -> ReadingPlan:
    """Return a plan for reading the results. If no slides can be listed, fill ``study.slides`` from the results."""
    plan = ReadingPlan(study)
    try:
        if study.slides:
            return plan
    except InputError as error:
        if plan.stored_slides is None:
            damage = Task(plan, slide_table, "").damage
            if damage:
                raise InputError(f"{error} The stored list of slides is damaged too: {damage}.") from error
            raise
        plan.input_errors[str(error)] = None
    if plan.stored_slides is not None:
        study.slides = _restore_slides(study, plan.stored_slides)
        plan.absent_slides = dict.fromkeys(study.slides, True)
    return plan
