"""Decide which runs a tick of the sensor or of the schedule requests."""

import time
from collections.abc import Callable, Iterable
from datetime import UTC, datetime, timedelta
from pathlib import Path

import dagster as dg
from filelock import Timeout

from histoatlas_assets.assets.cleanup import remove_obsolete_results
from histoatlas_assets.assets.registry import group_assets_by_stage
from histoatlas_assets.errors import InputError, StorageError
from histoatlas_assets.hashing import compute_fingerprint
from histoatlas_assets.incremental.definition import Scope, TaskState
from histoatlas_assets.incremental.planner import Plan, Task
from histoatlas_assets.orchestration.home import get_dagster_home, use_hash_cache
from histoatlas_assets.orchestration.jobs import STAGE_JOBS
from histoatlas_assets.orchestration.orphaned_runs import KILLED_TAG, PARTITION_TAG, clean_up_orphaned_runs
from histoatlas_assets.orchestration.partitions import sync_cancer_type_partitions, sync_partitions
from histoatlas_assets.orchestration.resources import StudyResource
from histoatlas_assets.sources.slides.discovery import list_slide_files
from histoatlas_assets.study.slides import Slide
from histoatlas_assets.study.study import Study
from histoatlas_assets.study.validation import validate_study

type TickResult = list[dg.RunRequest] | dg.SkipReason

_WORK_TAG = "histoatlas/work"
_RETRY_DELAY = timedelta(hours=1)
_IN_PROGRESS_STATUSES = [dg.DagsterRunStatus[name] for name in ("QUEUED", "STARTING", "STARTED", "CANCELING")]
_UNSUCCESSFUL_STATUSES = [dg.DagsterRunStatus.FAILURE, dg.DagsterRunStatus.CANCELED]
_JOB_NAME_PREFIXES = (*(job.name for job in STAGE_JOBS), "__ASSET_JOB")


class TickSkippedError(Exception):
    """The tick requests no run. The message becomes its skip reason."""


def evaluate_tick(
    study_resource: StudyResource,
    instance: dg.DagsterInstance,
    build_requests: Callable[[TickEvaluator], list[dg.RunRequest]],
) -> TickResult:
    """Read the study again and call ``build_requests``. An error that the user can fix becomes the skip reason."""
    try:
        study = study_resource.open_study()
        home = get_dagster_home(study.root)
        with use_hash_cache(home):
            return build_requests(TickEvaluator(study, home, instance)) or dg.SkipReason("Nothing to launch.")
    except (TickSkippedError, InputError, StorageError) as error:
        return dg.SkipReason(str(error))


def _is_settled(slide: Slide, settle_seconds: float) -> bool:
    """Return whether no file of the slide has changed for ``settle_seconds``.

    The inode change time is tested too, because a copy can preserve the modification time.
    """
    try:
        paths = (*list_slide_files(slide.path), slide.cells, slide.tissue, slide.region)
        stats = [path.stat() for path in paths if path]
    except OSError:
        return True  # the run reports the missing file
    now = time.time()
    return all(abs(now - changed) >= settle_seconds for stat in stats for changed in (stat.st_mtime, stat.st_ctime))


def _build_run_request(tasks: list[Task], run_key: str | None = None) -> dg.RunRequest:
    key = tasks[0].key
    return dg.RunRequest(
        run_key,
        job_name=STAGE_JOBS[tasks[0].asset.stage].name,
        partition_key=key or None,
        asset_selection=[dg.AssetKey(task.asset.name) for task in tasks],
        # Given the partition tag, Dagster does not look up a partition that this tick has only just added.
        tags={_WORK_TAG: _compute_work_tag(tasks)} | ({PARTITION_TAG: key} if key else {}),
    )


def _compute_work_tag(tasks: list[Task]) -> str:
    return f"{tasks[0].key}:{compute_fingerprint(tasks[0].fingerprint, tasks[0].compute_stat_signature())}"


class TickEvaluator:
    """The state of the study and of its runs at one tick."""

    def __init__(self, study: Study, home: Path, instance: dg.DagsterInstance) -> None:
        self._study, self._instance, self._settings = study, instance, study.settings.automation
        study.validate_slides()
        try:
            with study.store.get_run_lock().acquire(blocking=False):
                clean_up_orphaned_runs(study, home)
        except Timeout:
            raise TickSkippedError("`histoatlas run` holds the study lock.") from None
        # List the runs before planning, so that a run that ends in between is not requested again.
        active_runs = self._list_runs(dg.RunsFilter(statuses=_IN_PROGRESS_STATUSES))
        self._active_keys = {run.tags.get(PARTITION_TAG, "") for run in active_runs}
        self._plan = Plan(study)
        tasks_by_key = self._plan.get_runnable_tasks(group_assets_by_stage()[0])
        self._unsettled_keys = {
            key for key in tasks_by_key if not _is_settled(study.slides[key], self._settings.settle_seconds)
        }
        unavailable_keys = self._unsettled_keys | self._active_keys
        self._ready_slides = [tasks for key, tasks in tasks_by_key.items() if key not in unavailable_keys]
        sync_partitions(instance, study.root, Scope.slide, study.slides, deferred_keys=self._unsettled_keys)

    def _list_runs(self, runs_filter: dg.RunsFilter) -> list[dg.DagsterRun]:
        return [run for run in self._instance.get_runs(runs_filter) if run.job_name.startswith(_JOB_NAME_PREFIXES)]

    def _exclude_recent_failures(self, task_groups: Iterable[list[Task]]) -> list[list[Task]]:
        """Drop work whose run recently failed or was cancelled, which would otherwise be requested at every tick."""
        cutoff = datetime.now(UTC) - _RETRY_DELAY
        runs = self._list_runs(dg.RunsFilter(statuses=_UNSUCCESSFUL_STATUSES, updated_after=cutoff))
        failed_work_tags = {run.tags.get(_WORK_TAG) for run in runs if KILLED_TAG not in run.tags}
        return [tasks for tasks in task_groups if _compute_work_tag(tasks) not in failed_work_tags]

    def build_backfill_requests(self) -> list[dg.RunRequest]:
        """Request every slide that has a runnable task, including slides that failed."""
        return [_build_run_request(tasks, run_key=tasks[0].key) for tasks in self._ready_slides]

    def build_batch_requests(self) -> list[dg.RunRequest]:
        """Request a batch of stale slides, or else the first stage that has work. The schedule retries failures."""
        stale_slides = self._exclude_recent_failures(
            tasks for tasks in self._ready_slides if any(task.state is TaskState.stale for task in tasks)
        )
        if batch := stale_slides[: max(self._settings.batch_size - len(self._active_keys), 0)]:
            return [_build_run_request(tasks) for tasks in batch]
        if stale_slides or self._unsettled_keys or self._active_keys:
            raise TickSkippedError(
                f"Runs in progress: {len(self._active_keys)}. Slides waiting: {len(stale_slides)}. "
                f"Slides being copied: {len(self._unsettled_keys)}."
            )
        remove_obsolete_results(self._plan)
        sync_cancer_type_partitions(self._instance, self._plan)
        for assets in group_assets_by_stage()[1:]:
            if task_groups := self._exclude_recent_failures(self._plan.get_runnable_tasks(assets).values()):
                validate_study(self._study)
                return [_build_run_request(tasks) for tasks in task_groups]
        return []
