"""Compute a task under its partition lock, and store the result or the failure."""

from collections.abc import Callable
from dataclasses import replace
from logging import Logger
from pathlib import Path

from histoatlas_assets import get_version
from histoatlas_assets.errors import InputError, SlideError, get_disk_full_message
from histoatlas_assets.incremental import corruption
from histoatlas_assets.incremental.definition import AssetOutput, Scope
from histoatlas_assets.incremental.planner import DEFAULT_LOGGER, Task
from histoatlas_assets.incremental.reuse import reuse_output
from histoatlas_assets.results.records import Record
from histoatlas_assets.timestamps import get_timestamp


def execute_task(
    requested_task: Task, *, log: Logger | None = None, on_computed: Callable[[Task], None] | None = None
) -> Task:
    """Compute and store a task if it is pending and has no blockers. On failure, store a failure record and raise.

    If another process holds the partition lock, wait for it and then evaluate the task again.

    Parameters
    ----------
    requested_task
        The task to bring up to date. Its dependencies are never executed.
    log
        The logger that the asset function receives as ``context.log``.
    on_computed
        Called with the finished task after the lock is released, only if this call stored a new result.

    Returns
    -------
    Task
        The task in its new state.
    """
    store, plan = requested_task.study.store, requested_task.plan
    is_computed = False
    with store.wrap_disk_full_errors(), store.get_partition_lock(requested_task.key):
        while not is_computed:
            task = plan.refresh_task(requested_task)
            if not task.is_pending or task.blockers:
                break
            task.log = log or DEFAULT_LOGGER
            is_computed = _try_execute(task)
        finished_task = plan.get_task(requested_task.asset, requested_task.key)
        is_computed = is_computed and finished_task.record is not None
    if is_computed and on_computed:
        on_computed(finished_task)
    return finished_task


def record_task_crash(crashed_task: Task, message: str) -> None:
    """Store a failure record for a task whose worker process died before it could do so."""
    with crashed_task.study.store.get_partition_lock(crashed_task.key):
        task = crashed_task.plan.refresh_task(crashed_task)
        if task.is_pending and not task.blockers:
            _record_failure(task, _build_failure_record(task), message)


def _try_execute(task: Task) -> bool:
    """Compute and commit the task. Return False, and store nothing, if another process replaced one of its inputs."""
    store, name, key = task.study.store, task.asset.name, task.key
    failure = _build_failure_record(task)
    try:
        with store.create_staging_directory(name, key) as staging_directory:
            output = _compute_or_reuse(task, staging_directory)
            corruption_record = None
            if task.asset.scope is Scope.slide:
                corruption_record = corruption.build_corruption_record(output, store, task.slide)
            if task.compute_stat_signature() != failure.stamp:
                raise SlideError(f"{task.slide.name} changed while it was read. Run again once it is fully written.")
            if task.plan.has_concurrent_update():
                return False
            if corruption_record:
                store.write_record(corruption.CORRUPTION_RECORD, key, corruption_record, staging_directory)
            record = replace(
                _build_initial_record(task),
                data_version=output.digest or task.fingerprint,
                outputs=output.outputs,
                measures=output.measures,
                finished_at=get_timestamp(),
            )
            store.commit_outputs(name, key, record, staging_directory)
    except Exception as error:
        if get_disk_full_message(error):
            raise
        if task.plan.has_concurrent_update():
            return False
        is_user_error = isinstance(error, SlideError | InputError)
        message = str(error) if is_user_error else f"{name} stopped with {type(error).__name__}: {error}"
        _record_failure(task, failure, message)
        raise
    task.plan.invalidate_task(task)
    return True


def _compute_or_reuse(task: Task, staging_directory: Path) -> AssetOutput:
    if task.asset.scope is Scope.slide:
        output = reuse_output(task.study, task.asset.name, task.key, task.fingerprint, staging_directory)
        if output:
            task.log.info("Reusing a stored result with the same fingerprint for %s.", task.label)
            return output
    task.log.info("Computing %s (%s).", task.label, task.reason)
    return task.asset.compute(task, staging_directory)


def _build_initial_record(task: Task) -> Record:
    return Record(task.fingerprint, task.fingerprint, task.asset.code_version, get_version(), task.inputs)


def _build_failure_record(task: Task) -> Record:
    previous_attempts = task.failure.attempts if task.failure else 0
    return replace(_build_initial_record(task), attempts=previous_attempts + 1, stamp=task.compute_stat_signature())


def _record_failure(task: Task, failure: Record, message: str) -> None:
    store, name = task.study.store, task.asset.name
    failure = replace(failure, error=message, finished_at=get_timestamp())
    with store.create_staging_directory(name, task.key) as staging_directory:
        store.write_record(name, task.key, failure, staging_directory)
    task.plan.invalidate_task(task)
