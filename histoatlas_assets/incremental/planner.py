"""Determine which results are current by comparing fingerprints, since Dagster itself never skips work."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from histoatlas_assets import get_version
from histoatlas_assets.hashing import compute_fingerprint
from histoatlas_assets.incremental import corruption
from histoatlas_assets.incremental.definition import AssetDefinition, Scope, TaskState
from histoatlas_assets.incremental.stale_reasons import describe_stale_reason
from histoatlas_assets.results.paths import ResultPaths, SlidePaths
from histoatlas_assets.results.records import Record
from histoatlas_assets.study.settings import Settings
from histoatlas_assets.study.slides import Slide
from histoatlas_assets.study.study import Study

DEFAULT_LOGGER = logging.getLogger("histoatlas")

_BLOCKER_PRIORITY = (TaskState.skipped, TaskState.failed, TaskState.stale)
"""A blocked task inherits the first of these states that any of its blockers has."""


class Plan:
    """The state of every task of a study. It caches what it reads, so create a new one after another process writes."""

    def __init__(self, study: Study, slides_from: Plan | None = None) -> None:
        """Create a plan. ``slides_from`` donates its slide tasks, whose evaluation is most of the cost of planning."""
        self.study = study
        self._slide_tasks: dict[str, dict[AssetDefinition, Task]] = slides_from._slide_tasks if slides_from else {}
        self._cohort_tasks: dict[str, dict[AssetDefinition, Task]] = {}
        self._study_records: dict[str, Record | None] = {}
        self._repaired_hashes: dict[str, str | None] = {}
        for tasks in self._slide_tasks.values():
            for task in tasks.values():
                task.plan = self

    def create_task(self, asset: AssetDefinition, key: str) -> Task:
        return Task(self, asset, key)

    def get_task(self, asset: AssetDefinition, key: str = "") -> Task:
        tasks = (self._slide_tasks if asset.scope is Scope.slide else self._cohort_tasks).setdefault(key, {})
        if asset not in tasks:
            tasks[asset] = self.create_task(asset, key)
        return tasks[asset]

    def list_tasks(self, asset: AssetDefinition) -> list[Task]:
        """Return a task for each partition. A disabled asset that is partitioned has none."""
        if asset.scope is Scope.study:
            return [self.get_task(asset)]
        if asset.get_disabled_reason(self.study):
            return []
        keys = self.study.slides if asset.scope is Scope.slide else self.get_cancer_types()
        return [self.get_task(asset, key) for key in keys]

    def get_cancer_types(self) -> dict[str, str]:
        """Return the cancer types of the last stored cohort, by partition key."""
        record = self.get_stored_record("cohort", "")
        return dict(record.measures["cancer_types"]) if record else {}

    def get_runnable_tasks(self, assets: Iterable[AssetDefinition]) -> dict[str, list[Task]]:
        """Return the runnable tasks of the assets of one stage, by partition key."""
        tasks_by_key: dict[str, list[Task]] = {}
        for asset in assets:
            for task in self.list_tasks(asset):
                if task.is_runnable:
                    tasks_by_key.setdefault(task.key, []).append(task)
        return tasks_by_key

    def get_stored_record(self, asset_name: str, key: str) -> Record | None:
        """Return the record of the last success, even if it is stale."""
        if key:
            return self.study.store.read_record(asset_name, key)
        if asset_name not in self._study_records:
            self._study_records[asset_name] = self.study.store.read_record(asset_name, key)
        return self._study_records[asset_name]

    def get_repaired_hash(self, key: str) -> str | None:
        if key not in self._repaired_hashes:
            self._repaired_hashes[key] = corruption.get_repaired_hash(self.study.store, self.study.slides[key])
        return self._repaired_hashes[key]

    def has_concurrent_update(self) -> bool:
        """Return whether the record of an unpartitioned asset has changed since this plan read it."""
        return any(record != self.study.store.read_record(name, "") for name, record in self._study_records.items())

    def refresh_task(self, task: Task) -> Task:
        """Return the task as it is on disk now. Other slides are read again only after a concurrent update."""
        if self.has_concurrent_update():
            self._slide_tasks, self._cohort_tasks, self._study_records, self._repaired_hashes = {}, {}, {}, {}
        elif task.key:
            self.invalidate_task(task)
        return self.get_task(task.asset, task.key)

    def invalidate_task(self, changed: Task) -> None:
        """Discard the cached state of a task and of every task that may depend on it."""
        self._study_records.pop(changed.asset.name, None)
        self._repaired_hashes.pop(changed.key, None)
        self._slide_tasks.pop(changed.key, None)
        self._cohort_tasks = {
            key: {asset: task for asset, task in tasks.items() if asset.stage < changed.asset.stage}
            for key, tasks in self._cohort_tasks.items()
        }


class _Status(NamedTuple):
    state: TaskState
    reason: str | None = None


@dataclass
class Task:
    """One partition of one asset. It implements ``AssetContext``, which documents the members that they share."""

    plan: Plan
    asset: AssetDefinition
    key: str
    log: logging.Logger = field(default=DEFAULT_LOGGER, repr=False, compare=False)

    @property
    def study(self) -> Study:
        return self.plan.study

    @property
    def settings(self) -> Settings:
        return self.plan.study.settings

    @property
    def paths(self) -> ResultPaths:
        return self.study.store.paths

    @property
    def slide_paths(self) -> SlidePaths:
        return self.paths.get_slide_paths(self.key)

    @property
    def slide(self) -> Slide:
        return self.study.slides[self.key]

    @property
    def cancer_type(self) -> str:
        return self.plan.get_cancer_types()[self.key]

    @property
    def name(self) -> str:
        """The name of the partition's slide or cancer type."""
        return self.slide.name if self.asset.scope is Scope.slide else self.cancer_type

    @property
    def label(self) -> str:
        return f"{self.asset.name} of {self.name}" if self.key else self.asset.name

    def get_sibling_task(self, asset: AssetDefinition) -> Task:
        """Return another asset's task for the same partition, or its only task if it is unpartitioned."""
        return self.plan.get_task(asset, "" if asset.scope is Scope.study else self.key)

    def get_upstream(self, asset: AssetDefinition, key: str | None = None) -> Task:
        self._check_dependency(asset)
        return self.get_sibling_task(asset) if key is None else self.plan.get_task(asset, key)

    def list_upstream(self, asset: AssetDefinition) -> list[Task]:
        self._check_dependency(asset)
        return self.plan.list_tasks(asset)

    def _check_dependency(self, asset: AssetDefinition) -> None:
        if asset not in self.asset.ancestors:
            raise LookupError(f"{self.asset.name} reads {asset.name}, which is not upstream of it. Add it to deps.")

    @cached_property
    def upstream_tasks(self) -> list[Task]:
        """The tasks of the enabled direct dependencies, except the fan-in ones."""
        return [
            self.get_sibling_task(dep)
            for dep in self.asset.deps
            if not (dep in self.asset.fan_in_deps or dep.get_disabled_reason(self.study))
        ]

    @cached_property
    def blockers(self) -> list[Task]:
        """The upstream tasks that prevent this one from running."""
        if self.asset.allow_missing_dependencies:
            return [task for task in self.upstream_tasks if task.state is TaskState.stale]
        return [task for task in self.upstream_tasks if task.state is not TaskState.done]

    @cached_property
    def inputs(self) -> dict[str, Any]:
        return self.asset.fingerprint_inputs(self)

    @cached_property
    def fingerprint(self) -> str:
        return self.compute_fingerprint(self.asset.code_version, self.inputs)

    def compute_fingerprint(self, code_version: int, inputs: dict[str, Any]) -> str:
        """Hash everything that determines the output.

        A slide's key is omitted, so that its results can be reused after the slide is renamed.
        """
        upstream_versions = [task.record.data_version for task in self.upstream_tasks if task.record]
        fan_in_versions = [
            (task.key, task.record.data_version)
            for dep in self.asset.fan_in_deps
            for task in self.plan.list_tasks(dep)
            if task.record
        ]
        partition = self.plan.get_repaired_hash(self.key) if self.asset.scope is Scope.slide else self.key
        return compute_fingerprint(self.asset.name, code_version, inputs, upstream_versions, fan_in_versions, partition)

    @cached_property
    def stored_record(self) -> Record | None:
        return self.plan.get_stored_record(self.asset.name, self.key)

    @cached_property
    def damage(self) -> str | None:
        """A description of the first damaged file of the stored result, including its record, or None."""
        if self.stored_record:
            return self.study.store.find_output_damage(self.stored_record)
        return self.study.store.find_record_damage(self.asset.name, self.key)

    @cached_property
    def failure(self) -> Record | None:
        """The last failure record, or None if the fingerprint, package version or slide modification time changed."""
        failure = self.study.store.read_record(self.asset.name, self.key, failure=True)
        if failure and (failure.fingerprint, failure.release) == (self.fingerprint, get_version()):
            return failure if failure.stamp == self.compute_stat_signature() else None
        return None

    def compute_stat_signature(self) -> str | None:
        return corruption.compute_stat_signature(self.slide) if self.asset.scope is Scope.slide else None

    def get_skip_reason(self) -> str | None:
        return self.asset.skip_if(self)

    @cached_property
    def _status(self) -> _Status:
        if reason := self.asset.get_disabled_reason(self.study):
            return _Status(TaskState.skipped, reason)
        if self.blockers:
            cause = min(self.blockers, key=lambda task: _BLOCKER_PRIORITY.index(task.state))
            reason = f"waits for {cause.asset.name}" if cause.state is TaskState.stale else cause.reason
            return _Status(cause.state, reason)
        if reason := self.get_skip_reason():
            return _Status(TaskState.skipped, reason)
        has_same_fingerprint = self.stored_record is not None and self.stored_record.fingerprint == self.fingerprint
        if has_same_fingerprint and not self.damage:
            return _Status(TaskState.done)
        if self.failure:
            return _Status(TaskState.failed, self.failure.error)
        if has_same_fingerprint or not self.stored_record:
            return _Status(TaskState.stale, f"damaged: {self.damage}" if self.damage else "not run yet")
        return _Status(TaskState.stale, describe_stale_reason(self, self.stored_record))

    @property
    def state(self) -> TaskState:
        return self._status.state

    @property
    def reason(self) -> str | None:
        return self._status.reason

    @property
    def record(self) -> Record | None:
        return self.stored_record if self._status.state is TaskState.done else None

    @property
    def measures(self) -> dict[str, Any]:
        record = self.record
        return record.measures if record else {}

    @property
    def is_pending(self) -> bool:
        return self._status.state in (TaskState.stale, TaskState.failed)

    @property
    def retries_exhausted(self) -> bool:
        """Whether the task has failed ``[automation] max_attempts`` times, and is retried only on request."""
        max_attempts = self.settings.automation.max_attempts
        is_ready = self.is_pending and not self.blockers
        return is_ready and self.failure is not None and self.failure.attempts >= max_attempts

    @property
    def is_runnable(self) -> bool:
        """Whether a run of the task's stage should attempt it: every blocker can be computed in the same run."""
        return (
            self.is_pending
            and not self.retries_exhausted
            and all(task.asset.stage == self.asset.stage and task.is_runnable for task in self.blockers)
        )

    @property
    def checkpoint_directory(self) -> Path:
        attempt_id = compute_fingerprint(self.fingerprint, get_version(), self.compute_stat_signature())
        return self.study.store.get_checkpoint_directory(self.asset.name, self.key) / attempt_id
