"""Delete or archive obsolete results."""

import shutil
from collections.abc import Collection

from histoatlas_assets.assets.cohort.patients import cohort
from histoatlas_assets.assets.cohort.slide_table import SLIDE_ASSETS
from histoatlas_assets.assets.registry import ASSETS
from histoatlas_assets.errors import InputError
from histoatlas_assets.incremental.corruption import CORRUPTION_RECORD
from histoatlas_assets.incremental.definition import AssetDefinition, Scope, TaskState
from histoatlas_assets.incremental.planner import Plan
from histoatlas_assets.study.study import Study

_SLIDE_RECORD_NAMES = (*(asset.name for asset in SLIDE_ASSETS), CORRUPTION_RECORD)


def remove_obsolete_results(plan: Plan) -> None:
    """Delete the statistics of removed cancer types and tables, and archive those that failed to be recomputed.

    Slide outputs are never touched, and nothing is deleted on the evidence of a stale cohort. Each decision is
    repeated under the partition lock, because another process may have recomputed the result meanwhile.
    """
    store = plan.study.store
    candidates = [
        (asset, key)
        for asset in ASSETS
        if asset.scope is not Scope.slide
        for key in store.list_partition_keys(asset.name)
        if _get_obsolete_state(plan, asset, key)
    ]
    for asset, key in reversed(candidates):  # the cohort is last, since its record lists the cancer types
        with store.wrap_disk_full_errors(), store.get_partition_lock(key):
            if _has_new_settings(plan.study):
                return
            task = plan.refresh_task(plan.get_task(asset, key))
            state = _get_obsolete_state(plan, asset, key)
            if state is TaskState.skipped:
                store.delete_result(asset.name, key)
            elif state is TaskState.failed:
                store.archive_stale_result(asset.name, key)
            plan.invalidate_task(task)


def _get_obsolete_state(plan: Plan, asset: AssetDefinition, key: str) -> TaskState | None:
    """Return ``skipped`` for a result to delete, ``failed`` for one to archive, and None for one to keep."""
    if asset.scope is Scope.study:
        state = plan.get_task(asset).state
    elif plan.get_task(cohort).state is not TaskState.done:
        state = plan.get_task(cohort).state
    elif key in plan.get_cancer_types():
        state = plan.get_task(asset, key).state
    else:
        state = TaskState.skipped
    if state is TaskState.skipped or (state is TaskState.failed and plan.study.store.read_record(asset.name, key)):
        return state
    return None


def _has_new_settings(study: Study) -> bool:
    """Return whether the settings file was edited after ``study`` was opened."""
    try:
        return Study(study.root, threads=study.threads).settings != study.settings
    except InputError:
        return True


def list_removed_slide_keys(study: Study) -> list[str]:
    """Return the keys of the slides that were removed from the study and still have results."""
    directories = study.store.paths.slides_directory.glob("*/")
    keys = {directory.name for directory in directories if not directory.name.startswith(".")}
    return sorted(keys.union(*map(study.store.list_partition_keys, _SLIDE_RECORD_NAMES)) - study.slides.keys())


def delete_slide_results(study: Study, keys: Collection[str]) -> None:
    store = study.store
    for key in keys:
        with store.wrap_disk_full_errors(), store.get_partition_lock(key):
            for name in reversed(_SLIDE_RECORD_NAMES):
                store.delete_result(name, key)
            directory = store.paths.get_slide_paths(key).path
            if directory.exists():
                shutil.rmtree(directory)
