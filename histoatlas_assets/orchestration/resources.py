"""The Dagster resources: the study, and its result store."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Self

import dagster as dg
from pydantic import Field, PrivateAttr

from histoatlas_assets.assets.model_validation import fetch_weights
from histoatlas_assets.errors import InputError
from histoatlas_assets.hashing import load_hash_cache
from histoatlas_assets.incremental.planner import Plan
from histoatlas_assets.orchestration.home import STUDY_VARIABLE, get_dagster_home, get_hash_cache_path
from histoatlas_assets.orchestration.orphaned_runs import PARTITION_TAG, mark_run_active
from histoatlas_assets.study.study import Study
from histoatlas_assets.study.validation import validate_study


class StudyResource(dg.ConfigurableResource):  # type: ignore[type-arg]
    """A study directory, with its settings, slides, tables and models."""

    directory: str | None = Field(default=None, description=f"The study directory. The default is ${STUDY_VARIABLE}.")

    def open_study(self) -> Study:
        """Open the study with its present settings. Raise InputError if there is none, or the settings are invalid."""
        directory = self.directory or os.environ.get(STUDY_VARIABLE)
        if not directory:
            raise InputError(
                f"{STUDY_VARIABLE} is not set. Set it to a study directory, or start with `histoatlas ui STUDY`."
            )
        return Study(Path(directory).expanduser())


class ResultStoreResource(dg.ConfigurableResource):  # type: ignore[type-arg]
    """The study's stored results, and which of them are up to date. They are read again for each run."""

    study: StudyResource
    _plan: Plan = PrivateAttr()

    @classmethod
    def from_plan(cls, plan: Plan) -> Self:
        """Create an initialized resource, for a worker whose runner has already validated the study."""
        resource = cls(study=StudyResource(directory=str(plan.study.root)))
        resource._plan = plan
        return resource

    def get_plan(self) -> Plan:
        return self._plan

    @contextmanager
    def yield_for_execution(self, context: dg.InitResourceContext) -> Iterator[Self]:
        """Validate the inputs that the run reads, and mark the run as active until it ends."""
        assert context.run
        try:
            study = self.study.open_study()
            home = get_dagster_home(study.root)
            load_hash_cache(get_hash_cache_path(home))
            slide = study.slides.get(context.run.tags.get(PARTITION_TAG, ""))
            if slide:
                study.validate_slides()
                fetch_weights(study)
            else:
                validate_study(study)
        except InputError as error:
            raise dg.Failure(str(error)) from None
        with mark_run_active(home, context.run.run_id):
            self._plan = Plan(study)
            yield self
            if slide:
                slide.delete_download()
