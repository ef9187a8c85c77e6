"""``histoatlas status``."""

import shlex
from collections import Counter
from pathlib import Path

from histoatlas_assets.assets.cleanup import list_removed_slide_keys
from histoatlas_assets.assets.registry import ASSETS
from histoatlas_assets.cli.exit_handling import reduce_gc_frequency
from histoatlas_assets.cli.summary import print_cohort_summary, print_failed_checks, print_slide_summary
from histoatlas_assets.cli.terminal import console, print_table
from histoatlas_assets.incremental.definition import AssetDefinition, Scope, TaskState
from histoatlas_assets.incremental.planner import Plan, Task
from histoatlas_assets.orchestration.home import get_dagster_home, use_hash_cache
from histoatlas_assets.queries.staleness import describe_stale_results
from histoatlas_assets.study.study import Study
from histoatlas_assets.study.validation import validate_study

_MAX_REASONS = 3


def _summarize_reasons(asset: AssetDefinition, tasks: list[Task]) -> str:
    """Return the commonest reasons. Slide exclusions, slide failures and damaged files are detailed elsewhere."""
    if not tasks:
        return "waits for a cohort"
    reason_counts = Counter(
        "damaged" if task.state is TaskState.stale and task.damage else task.reason
        for task in tasks
        if task.reason and (asset.scope is not Scope.slide or task.state is TaskState.stale)
    )
    reasons = [reason for reason, _ in reason_counts.most_common(_MAX_REASONS)]
    if exhausted_count := sum(task.retries_exhausted for task in tasks if task.state is TaskState.failed):
        reasons.append(f"{exhausted_count} given up: run with --retry-failed")
    return "; ".join(reasons)


def _print_asset_states(plan: Plan) -> None:
    rows = []
    for asset in ASSETS:
        if asset.get_disabled_reason(plan.study) or (asset.scope is Scope.slide and not plan.study.slides):
            continue
        tasks = plan.list_tasks(asset)
        state_counts = Counter(task.state for task in tasks)
        rows.append([asset.name, *(state_counts[state] or "" for state in TaskState), _summarize_reasons(asset, tasks)])
    print_table(["step", *TaskState, "why"], rows)


def print_status(root: Path) -> None:
    reduce_gc_frequency()
    study, quoted_root = Study(root), shlex.quote(str(root))
    with use_hash_cache(get_dagster_home(study.root)):
        validate_study(study)
        plan = Plan(study)
        print_slide_summary(plan, statuses=["failed", "excluded"])
        _print_asset_states(plan)
        for line in describe_stale_results(plan):
            console.print(line)
        print_cohort_summary(plan)
        for line in study.tables.describe_coverage({slide.patient for slide in study.slides.values()}):
            console.print(line)
        print_failed_checks(plan, ASSETS)
        if removed_keys := list_removed_slide_keys(study):
            console.print(
                f"Slides removed from the study: {len(removed_keys)}. "
                f"`histoatlas prune {quoted_root}` deletes their results."
            )
        pending_tasks = [task for asset in ASSETS for task in plan.list_tasks(asset) if task.is_pending]
        if any(task.is_runnable for task in pending_tasks):
            console.print(f"There is work to do: histoatlas run {quoted_root}")
        elif pending_tasks:
            console.print("Everything is up to date, except for the failed tasks that have used all their attempts.")
        else:
            console.print("Everything is up to date.")
