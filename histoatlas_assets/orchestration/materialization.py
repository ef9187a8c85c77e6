"""Bring one task up to date: the part of every asset's body that needs no Dagster."""

import logging
from collections.abc import Callable

from histoatlas_assets.assets.cleanup import remove_obsolete_results
from histoatlas_assets.assets.cohort.patients import cohort
from histoatlas_assets.incremental.definition import Scope, TaskState
from histoatlas_assets.incremental.executor import execute_task
from histoatlas_assets.incremental.planner import Task


def materialize_task(
    task: Task, log: logging.Logger | None = None, on_computed: Callable[[Task], None] | None = None
) -> Task:
    """Execute ``task`` if it is out of date, and return it in its new state.

    Outdated cohort-level dependencies are executed first. Slide assets and ``cohort`` never are: they must be
    requested, so ``task`` stays pending while it lacks one. ``on_computed`` receives each task that was computed.
    """
    try:
        return _execute_with_dependencies(task, log, on_computed)
    finally:
        if task.asset.scope is not Scope.slide:
            state = task.plan.get_task(task.asset, task.key).state
            if task.asset is cohort or state is not TaskState.done:
                remove_obsolete_results(task.plan)


def _execute_with_dependencies(
    task: Task, log: logging.Logger | None, on_computed: Callable[[Task], None] | None
) -> Task:
    for asset in task.asset.deps:
        if asset.scope is Scope.slide or asset is cohort or asset in task.asset.fan_in_deps:
            continue
        dependency = task.plan.get_task(asset, "" if asset.scope is Scope.study else task.key)
        if dependency.is_pending and dependency in task.blockers:
            _execute_with_dependencies(dependency, log, on_computed)
    return execute_task(task.plan.get_task(task.asset, task.key), log=log, on_computed=on_computed)
