"""Clean up runs whose process died. Dagster would show them as running for ever, and they would block its queue."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from filelock import FileLock, Timeout

from histoatlas_assets.assets.registry import ASSETS
from histoatlas_assets.incremental.definition import AssetDefinition
from histoatlas_assets.incremental.executor import record_task_crash
from histoatlas_assets.incremental.planner import Plan
from histoatlas_assets.orchestration.home import get_state_directory
from histoatlas_assets.study.study import Study

if TYPE_CHECKING:
    import dagster as dg

KILLED_TAG = "histoatlas/killed"
PARTITION_TAG = "dagster/partition"
CRASH_HINT = "It may have run out of memory, or read a file that crashes a decoder."


@contextmanager
def mark_run_active(home: Path, run_id: str) -> Iterator[None]:
    """Hold a locked marker file while a run executes. A marker that is not locked belongs to an orphaned run."""
    marker = get_state_directory(home) / "running" / f"{run_id}.run"
    with FileLock(marker.with_suffix(".lock")):
        marker.touch()
        yield
        marker.unlink()
    marker.with_suffix(".lock").unlink(missing_ok=True)


def _find_orphaned_markers(home: Path) -> list[Path]:
    orphaned_markers = []
    for marker in (get_state_directory(home) / "running").glob("*.run"):
        with suppress(Timeout), FileLock(marker.with_suffix(".lock")).acquire(blocking=False):
            if marker.exists():  # otherwise the run has just finished
                orphaned_markers.append(marker)
    return orphaned_markers


def record_worker_crash(study: Study, key: str, assets: Iterable[AssetDefinition], message: str) -> None:
    """Record a failure for the asset that was being computed, or else for the first of ``assets`` that is runnable."""
    plan = Plan(study)
    candidates = [
        task
        for asset in assets
        for task in plan.list_tasks(asset)
        if task.key == key and task.is_runnable and not task.blockers
    ]
    if candidates:
        crashed_task = max(candidates, key=lambda task: study.store.has_staging_directory(task.asset.name, key))
        record_task_crash(crashed_task, message)


def clean_up_orphaned_runs(study: Study, home: Path) -> None:
    """Mark orphaned runs as failed, and delete their staging directories."""
    if markers := _find_orphaned_markers(home):
        from histoatlas_assets.orchestration.instance import open_instance
        from histoatlas_assets.orchestration.storage_errors import wrap_storage_errors

        with wrap_storage_errors(home), open_instance(home) as instance:
            for marker in markers:
                if run := instance.get_run_by_id(marker.stem):
                    _finalize_orphaned_run(study, instance, run)
                marker.unlink(missing_ok=True)
                marker.with_suffix(".lock").unlink(missing_ok=True)
    study.store.remove_orphaned_staging()


def _finalize_orphaned_run(study: Study, instance: dg.DagsterInstance, run: dg.DagsterRun) -> None:
    key = run.tags.get(PARTITION_TAG, "")
    if key in study.slides:
        study.slides[key].delete_download()
    if not run.is_finished:
        instance.add_run_tags(run.run_id, {KILLED_TAG: "true"})
        instance.report_run_failed(run, "The run's process was killed. The next run resumes its unfinished work.")
    elif run.is_failure and run.remote_job_origin:
        # Dagster's code server survived to report the failure, so only this run's process crashed.
        assets = [asset for asset in ASSETS if study.store.has_staging_directory(asset.name, key)]
        record_worker_crash(study, key, assets, f"its process died. {CRASH_HINT}")
