"""The schedule that processes every remaining slide, including those that failed."""

import dagster as dg

from histoatlas_assets.orchestration.jobs import STAGE_JOBS
from histoatlas_assets.orchestration.resources import StudyResource
from histoatlas_assets.orchestration.ticks import TickEvaluator, TickResult, evaluate_tick
from histoatlas_assets.study.settings.automation import AutomationSettings


def build_nightly_schedule(study: StudyResource, settings: AutomationSettings) -> dg.ScheduleDefinition:
    """Build the schedule. ``settings`` sets only the tick times: each tick reads the other settings again."""

    @dg.schedule(
        job=STAGE_JOBS[0],
        cron_schedule=settings.nightly_cron,
        execution_timezone=settings.timezone,
        default_status=dg.DefaultScheduleStatus.RUNNING,
        description="Launches every slide that is missing, out of date, or failed fewer than max_attempts times. The "
        "sensor then refreshes the cohort.",
    )
    def nightly_backfill(context: dg.ScheduleEvaluationContext) -> TickResult:
        return evaluate_tick(study, context.instance, TickEvaluator.build_backfill_requests)

    return nightly_backfill
