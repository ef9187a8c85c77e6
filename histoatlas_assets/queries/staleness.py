"""Messages that explain why stored results are stale, damaged or unverified."""

from collections.abc import Iterable

from histoatlas_assets.assets.registry import ASSETS
from histoatlas_assets.errors import format_truncated_list
from histoatlas_assets.incremental.definition import AssetDefinition, Scope, TaskState
from histoatlas_assets.incremental.planner import Plan, Task
from histoatlas_assets.queries.stored_results import ReadingPlan

_MAX_LISTED_LINES = 25


def _format_slide_count(count: int) -> str:
    return "1 slide" if count == 1 else f"{count:,} slides"


def truncate_lines(lines: list[str]) -> list[str]:
    hidden_count = len(lines) - _MAX_LISTED_LINES
    return [*lines[:_MAX_LISTED_LINES], f"  and {hidden_count:,} more"] if hidden_count > 0 else lines


def describe_damage(task: Task) -> str:
    return f"{task.label} is damaged: {task.damage}"


def describe_damaged_results(plan: Plan, assets: Iterable[AssetDefinition] = ASSETS) -> list[str]:
    """Return a line for each result that has a damaged file or record, naming the file."""
    return [
        describe_damage(task)
        for asset in assets
        for task in plan.list_tasks(asset)
        if task.damage and task.state is not TaskState.skipped
    ]


def describe_stale_results(plan: Plan, assets: Iterable[AssetDefinition] = ASSETS) -> list[str]:
    """Return lines that say why a run will recompute stored results.

    Only root causes are listed: not results that were never computed, nor those that wait for an upstream result.
    """
    assets = list(assets)
    lines = truncate_lines([f"{line}." for line in describe_damaged_results(plan, assets)])
    for asset in assets:
        if any(task.state is TaskState.stale for dep in asset.fan_in_deps for task in plan.list_tasks(dep)):
            continue
        tasks_by_reason: dict[str | None, list[Task]] = {}
        for task in plan.list_tasks(asset):
            if task.state is TaskState.stale and not task.blockers and not task.damage and task.stored_record:
                tasks_by_reason.setdefault(task.reason, []).append(task)
        for reason, tasks in tasks_by_reason.items():
            if len(tasks) == 1:
                subject = tasks[0].label
            elif asset.scope is Scope.slide:
                subject = f"{asset.name} of {_format_slide_count(len(tasks))}"
            else:
                subject = f"{asset.name} of {format_truncated_list(task.name for task in tasks)}"
            lines.append(f"{subject} is stale ({reason}).")
    return lines


def describe_reading_caveats(plan: ReadingPlan) -> list[str]:
    """Return a line for each reason why the results that ``plan`` accepts may differ from those of a new run."""
    for asset in ASSETS:  # the plan collects its caveats while it evaluates tasks
        for task in plan.list_tasks(asset):
            _ = task.state
    lines = [
        f"{_format_slide_count(len(keys))} {'was' if len(keys) == 1 else 'were'} segmented with earlier weights of the "
        f"embedded model {name!r}. `histoatlas run` repeats that inference with the new weights."
        for name, keys in plan.upgraded_models.items()
    ]
    absent_keys = [key for key, is_absent in plan.absent_slides.items() if is_absent]
    if absent_count := sum(key not in plan.failed_slide_keys for key in absent_keys):
        lines.append(
            f"The files of {_format_slide_count(absent_count)} are absent, so their results are read as stored, "
            "without comparing them with the settings."
        )
    lines += [f"An input cannot be read, so its results are read as stored: {error}" for error in plan.input_errors]
    return lines
