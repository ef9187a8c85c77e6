"""Bring a study up to date, stage by stage, with one Dagster run for each partition that has runnable tasks."""

import copy
import pickle
import uuid
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path

from filelock import Timeout

from histoatlas_assets.assets.cleanup import remove_obsolete_results
from histoatlas_assets.assets.cohort.patients import cohort
from histoatlas_assets.assets.registry import group_assets_by_stage
from histoatlas_assets.execution.messages import PartitionRunRequest, StageContext
from histoatlas_assets.execution.pool import WorkerPool
from histoatlas_assets.incremental.definition import AssetDefinition, Scope, TaskState
from histoatlas_assets.incremental.planner import Plan, Task
from histoatlas_assets.orchestration.orphaned_runs import CRASH_HINT, clean_up_orphaned_runs, record_worker_crash
from histoatlas_assets.study.study import Study
from histoatlas_core.cohort.selection import POOLED_COHORT

type ProgressCallback = Callable[[str, int, int], None]
"""Receives the stage's title, the number of its finished runs, and the total number of its runs."""

_STAGE_TITLES = ("Slides", "Cohort", "Cancer types", "Report")
_SLIDES_PER_WORKER = 6  # a worker takes seconds to start, so for fewer slides threads in one process are faster
_MAX_SLIDE_WORKERS = 4
_MAX_CANCER_TYPE_WORKERS = 2  # the pooled cohort is half of the work, so a third worker would gain nothing
_SMALL_COHORT_SIZE = 1000  # up to this size, tests are too short to use threads, and a second worker is cheap


@dataclass
class Runner:
    """Plan the work, and submit it to ``pool``. The runner computes nothing, so it survives a crash in an asset."""

    study: Study
    home: Path
    pool: WorkerPool
    report_progress: ProgressCallback
    log_message: Callable[[str], None]
    launched_run_count: int = 0
    _run_errors: dict[tuple[Scope, str], str] = field(default_factory=dict)
    _command_id: uuid.UUID = field(default_factory=uuid.uuid4)

    def run(self, assets: Sequence[AssetDefinition], initial_plan: Plan | None = None) -> Plan:
        """Update ``assets``, and return a plan of the final state. The study lock is taken only if there is work.

        A caller that has just planned the study passes ``initial_plan``, so that its records are not read twice.
        """
        plan = initial_plan or Plan(self.study)
        with self.study.store.wrap_disk_full_errors(), ExitStack() as exit_stack:
            clean_up_orphaned_runs(self.study, self.home)
            has_lock = False
            for stage_assets in group_assets_by_stage(assets):
                tasks_by_key = plan.get_runnable_tasks(stage_assets)
                if tasks_by_key and not has_lock:
                    has_lock, has_waited = True, self._acquire_run_lock(exit_stack)
                    exit_stack.callback(self._stop_workers)
                    if has_waited:
                        plan = self._create_plan()
                        tasks_by_key = plan.get_runnable_tasks(stage_assets)
                if not tasks_by_key:
                    continue
                if cohort in stage_assets and any(asset.scope is Scope.cancer_type for asset in assets):
                    self.pool.start_workers(min(self.study.threads, _MAX_CANCER_TYPE_WORKERS))
                self._launch_stage(plan, stage_assets[0], tasks_by_key)
                plan = self._refresh_plan(plan, stage_assets)
            remove_obsolete_results(plan)
        return plan

    def describe_failures(self, pending_tasks: Sequence[Task]) -> list[str]:
        """Return a line for each pending task that is a root cause. Tasks that wait for another are omitted."""
        failed_keys = {task.key for task in pending_tasks if task.state is TaskState.failed}
        lines = []
        for task in pending_tasks:
            if task.blockers:
                continue
            if task.state is TaskState.failed:
                reason_names_slide = task.asset.scope is Scope.slide and task.slide.name in str(task.reason)
                lines.append(f"Failed: {task.reason}" if reason_names_slide else f"Failed: {task.label}: {task.reason}")
            elif task.key not in failed_keys:
                cause = self._run_errors.get((task.asset.scope, task.key), "its inputs changed meanwhile. Run again.")
                lines.append(f"Not finished: {task.label}: {cause}")
        return lines

    def _stop_workers(self) -> None:
        """Stop the workers, and clean up their runs. If that fails, as on a full disk, the next command does it."""
        self.pool.close()
        with suppress(Exception):
            clean_up_orphaned_runs(self.study, self.home)

    def _create_plan(self, previous_plan: Plan | None = None) -> Plan:
        """Create a plan that reads the tables again, because the last stage may have taken days."""
        return Plan(copy.copy(self.study), previous_plan)

    def _refresh_plan(self, plan: Plan, finished_assets: Sequence[AssetDefinition]) -> Plan:
        """Create the plan that follows a stage, reusing the slide tasks of ``plan`` if they are still valid."""
        if finished_assets[0].scope is Scope.slide:
            return self._create_plan()
        plan = self._create_plan(plan)
        # A task of the finished stage can appear runnable because its worker read newer slide results.
        return self._create_plan() if plan.get_runnable_tasks(finished_assets) else plan

    def _acquire_run_lock(self, exit_stack: ExitStack) -> bool:
        """Hold the study lock until ``exit_stack`` closes. Return whether another process held it first."""
        lock = self.study.store.get_run_lock()
        try:
            exit_stack.enter_context(lock.acquire(blocking=False))
        except Timeout:
            self.log_message(f"Waiting for the study lock {lock.lock_file}, which another process holds.")
            exit_stack.enter_context(lock)
            clean_up_orphaned_runs(self.study, self.home)
            return True
        return False

    def _choose_worker_count(self, plan: Plan, scope: Scope, run_count: int) -> int:
        if scope is Scope.study:
            return 1
        if scope is Scope.slide:
            return max(min(run_count // _SLIDES_PER_WORKER, self.study.threads, _MAX_SLIDE_WORKERS), 1)
        is_small_cohort = plan.get_task(cohort).measures.get("patients", 0) <= _SMALL_COHORT_SIZE
        return min(self.study.threads, _MAX_CANCER_TYPE_WORKERS) if is_small_cohort else 1

    def _launch_stage(self, plan: Plan, first_asset: AssetDefinition, tasks_by_key: dict[str, list[Task]]) -> None:
        scope, title = first_asset.scope, _STAGE_TITLES[first_asset.stage]
        requests = [
            PartitionRunRequest(key, tuple(task.asset.name for task in tasks)) for key, tasks in tasks_by_key.items()
        ]
        if scope is Scope.cancer_type:  # the longest run goes first
            requests.sort(key=lambda request: plan.get_cancer_types()[request.key] != POOLED_COHORT)
        self.report_progress(title, 0, len(requests))
        stage = StageContext(pickle.dumps(self.study), self.home, self._command_id)
        worker_count = self._choose_worker_count(plan, scope, len(requests))
        outcomes = self.pool.execute_runs(stage, requests, worker_count, self.study.threads)
        for finished_count, (request, error, worker_crashed) in enumerate(outcomes, start=1):
            if worker_crashed:
                assets = [task.asset for task in tasks_by_key[request.key]]
                record_worker_crash(self.study, request.key, assets, f"its worker died ({error}). {CRASH_HINT}")
            elif error:
                self._run_errors[scope, request.key] = error
            self.launched_run_count += 1
            self.report_progress(title, finished_count, len(requests))
