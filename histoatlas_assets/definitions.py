"""The Dagster entry point, which ``workspace.yaml`` loads. It serves the study named by ``HISTOATLAS_STUDY``."""

import dagster as dg

from histoatlas_assets.errors import InputError
from histoatlas_assets.execution.update_job import update_study
from histoatlas_assets.orchestration.jobs import build_definitions
from histoatlas_assets.orchestration.resources import ResultStoreResource, StudyResource
from histoatlas_assets.orchestration.schedules import build_nightly_schedule
from histoatlas_assets.orchestration.sensors import build_new_slides_sensor
from histoatlas_assets.study.settings.automation import AutomationSettings


def _load_automation_settings(study: StudyResource) -> AutomationSettings:
    """Use the defaults if the settings are invalid, so that the graph loads. Each tick and run reports the error."""
    try:
        return study.open_study().settings.automation
    except InputError:
        return AutomationSettings()


_study = StudyResource()
_automation = _load_automation_settings(_study)
_run_study = StudyResource.configure_at_launch()  # a run's config can name another directory; ticks use the default

defs = dg.Definitions.merge(
    build_definitions({"study": _run_study, "store": ResultStoreResource(study=_run_study)}),
    dg.Definitions(
        jobs=[update_study],
        sensors=[build_new_slides_sensor(_study, _automation)],
        schedules=[build_nightly_schedule(_study, _automation)],
    ),
)
