"""The sensor that processes new slides, and then updates the results that depend on them."""

import dagster as dg

from histoatlas_assets.orchestration.jobs import STAGE_JOBS
from histoatlas_assets.orchestration.resources import StudyResource
from histoatlas_assets.orchestration.ticks import TickEvaluator, TickResult, evaluate_tick
from histoatlas_assets.study.settings.automation import AutomationSettings


def build_new_slides_sensor(study: StudyResource, settings: AutomationSettings) -> dg.SensorDefinition:
    """Build the sensor. ``settings`` sets only the tick interval: each tick reads the other settings again."""

    @dg.sensor(
        jobs=STAGE_JOBS,
        minimum_interval_seconds=settings.poll_seconds,
        default_status=dg.DefaultSensorStatus.RUNNING,
        description="Launches new and changed slides in batches, once they have finished copying. Then refreshes the "
        "cohort, each cancer type and the report.",
    )
    def new_slides(context: dg.SensorEvaluationContext) -> TickResult:
        return evaluate_tick(study, context.instance, TickEvaluator.build_batch_requests)

    return new_slides
