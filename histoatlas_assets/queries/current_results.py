"""Find a study's current results. No other result is exported or returned by the API."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePosixPath

import polars as pl

from histoatlas_assets.assets.registry import ASSETS
from histoatlas_assets.assets.report import report
from histoatlas_assets.errors import InputError, format_truncated_list
from histoatlas_assets.incremental.definition import Scope, TaskState
from histoatlas_assets.incremental.planner import Plan, Task
from histoatlas_assets.queries.staleness import describe_damage, describe_damaged_results
from histoatlas_assets.study.slides import Slide
from histoatlas_assets.study.study import Study


def _iter_cohort_tasks(plan: Plan) -> Iterator[Task]:
    return (task for asset in ASSETS if asset.scope is not Scope.slide for task in plan.list_tasks(asset))


def _get_table_name(path: PurePosixPath, key: str) -> str:
    """Map ``associations/cox/<key>.parquet`` to ``cox``, and ``cohort/patients.parquet`` to ``cohort_patients``."""
    return "_".join(part for part in path.with_suffix("").parts if part not in ("associations", key or "study"))


def scan_current_tables(plan: Plan) -> dict[str, pl.LazyFrame]:
    """Return each current table by name, with the rows of all its cancer types."""
    directory, paths_by_table = plan.study.store.directory, defaultdict(list)
    for task in _iter_cohort_tasks(plan):
        for output in task.record.outputs if task.record else ():
            for path in sorted([directory / output, *(directory / output).rglob("*")]):
                if path.suffix == ".parquet":
                    relative_path = PurePosixPath(path.relative_to(directory).as_posix())
                    paths_by_table[_get_table_name(relative_path, task.key)].append(path)
    return {name: pl.concat(map(scan_parquet, paths), how="diagonal_relaxed") for name, paths in paths_by_table.items()}


def scan_parquet(path: Path) -> pl.LazyFrame:
    return pl.scan_parquet(path, glob=False, hive_partitioning=False)


def select_table(plan: Plan, tables: Mapping[str, pl.LazyFrame], name: str) -> pl.LazyFrame:
    """Return ``tables[name]``, or raise InputError with the current tables and the first damaged file."""
    if name not in tables:
        damage = "".join(f"{line}. " for line in describe_damaged_results(plan)[:1])
        raise InputError(
            f"{plan.study.root} has no current table {name!r}. {damage}Current: {', '.join(tables) or 'none'}. "
            "`histoatlas status` says what is out of date."
        )
    return tables[name]


def is_outdated(task: Task) -> bool:
    """Return whether the task was computed or attempted and is not current. One that was never run is not outdated."""
    return task.state is TaskState.failed or (task.is_pending and bool(task.stored_record or task.damage))


def list_outdated_results(plan: Plan) -> list[str]:
    """Describe every damaged result, and then every outdated table."""
    outdated_tasks = [task for task in _iter_cohort_tasks(plan) if task.asset is not report and is_outdated(task)]
    return list(dict.fromkeys([*describe_damaged_results(plan), *map(describe_missing_result, outdated_tasks)]))


def describe_missing_result(task: Task) -> str:
    """Say why a task has no current result. If a damaged upstream result blocks it, name that result's file."""
    if task.state is TaskState.stale and task.damage:
        return describe_damage(task)
    cause = task
    while cause.blockers and not cause.damage:
        cause = cause.blockers[0]
    reason = describe_damage(cause) if task.state is TaskState.stale and cause.damage else task.reason
    return f"{task.label} is {task.state} ({reason})"


def find_slide(study: Study, name: str) -> Slide:
    """Find a slide by its name or key, or else by a file name or stem that no other slide shares."""
    slides = study.slides.values()
    matches = [slide for slide in slides if name in (slide.name, slide.key)]
    matches = matches or [slide for slide in slides if name in (slide.path.name, slide.path.stem)]
    if len(matches) != 1:
        subject = f"{len(matches)} slides are" if matches else "no slide is"
        names = format_truncated_list(repr(slide.name) for slide in matches or slides) or "none"
        raise InputError(f"In {study.root}, {subject} called {name!r}. Slides: {names}.")
    return matches[0]
