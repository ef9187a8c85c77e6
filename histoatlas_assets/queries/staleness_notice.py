"""The explorer's notice about results that are stale, damaged, missing or unverified."""

from pathlib import Path

from histoatlas_assets.assets.registry import ASSETS
from histoatlas_assets.errors import InputError, SlideError, format_truncated_list
from histoatlas_assets.incremental.definition import Scope, TaskState
from histoatlas_assets.queries.staleness import describe_damaged_results, describe_reading_caveats
from histoatlas_assets.queries.stored_results import build_reading_plan
from histoatlas_assets.study.study import Study


def _list_notices(study: Study) -> list[str]:
    study.tables.set_cache_read_only()
    plan = build_reading_plan(study)
    tasks = [task for asset in ASSETS if asset.scope is not Scope.slide for task in plan.list_tasks(asset)]
    stale = [task for task in tasks if task.state is not TaskState.done and task.stored_record and not task.damage]
    failed = [task.label for task in tasks if task.state is TaskState.failed and not task.blockers]
    damaged = describe_damaged_results(plan)
    notices = [f"{format_truncated_list(damaged)}."] if damaged else []
    if stale:
        names = format_truncated_list(dict.fromkeys(task.asset.name for task in stale))
        notices.append(f"Some results are out of date: {names} ({stale[0].reason}).")
    if notices:
        notices.append(f"“histoatlas run{' --dry-run' if study.dry_run else ''}” recomputes them.")
    if failed:
        notices.append(f"These results failed: {format_truncated_list(failed)}. “histoatlas status” gives the reason.")
    return notices + describe_reading_caveats(plan)


def build_staleness_notice(root: Path, dry_run: bool = False) -> str:
    """Describe the problems of a study's stored results, or return an empty string. This writes no file.

    A result that was never computed is not a problem.
    """
    try:
        study = Study(root, dry_run=dry_run)
        return " ".join(_list_notices(study)) if study.store.directory.is_dir() else ""
    except (InputError, SlideError, OSError) as error:
        return f"These results may be out of date: the study cannot be checked. {error}"
