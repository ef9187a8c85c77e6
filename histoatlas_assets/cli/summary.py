"""The summary that ``run`` prints when it ends, and the parts of it that ``status`` also prints."""

import shlex
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

from rich.console import Console

from histoatlas_assets.assets.cohort.patients import cohort
from histoatlas_assets.assets.cohort.slide_table import get_slide_outcome
from histoatlas_assets.assets.report import report
from histoatlas_assets.cli.terminal import console, error_console
from histoatlas_assets.errors import format_truncated_list
from histoatlas_assets.execution.runner import Runner
from histoatlas_assets.incremental.definition import AssetDefinition, Scope
from histoatlas_assets.incremental.planner import Plan, Task
from histoatlas_assets.results.paths import ResultPaths
from histoatlas_assets.study.slides import describe_unused_inputs
from histoatlas_core.cohort.selection import DEFAULT_CANCER_TYPE, POOLED_COHORT

_MAX_LISTED = 25


def _print_truncated(lines: list[str], remainder_label: str, output: Console = console) -> None:
    for line in lines[:_MAX_LISTED]:
        output.print(line)
    if len(lines) > _MAX_LISTED:
        output.print(f"  and {len(lines) - _MAX_LISTED} more {remainder_label}")


def print_slide_summary(plan: Plan, statuses: Collection[str]) -> None:
    """Print the slide count of each status, and list the slides that have one of ``statuses``, with the reasons."""
    study = plan.study
    if not study.slides:
        return
    outcomes = {slide.name: get_slide_outcome(plan, key) for key, slide in study.slides.items()}
    counts = Counter(status for status, _ in outcomes.values())
    console.print("Slides: " + ", ".join(f"{count} {status}" for status, count in counts.most_common()))
    for listed_status in statuses:
        lines = [
            f"  {status}: {name}: {reason}" for name, (status, reason) in outcomes.items() if status == listed_status
        ]
        _print_truncated(lines, f"{listed_status}: see {study.store.directory.name}/slides.parquet")
    _print_truncated(describe_unused_inputs(study.root, study.settings.slides), "such notes")


def _is_excluded_slide(task: Task) -> bool:
    return task.asset.scope is Scope.slide and get_slide_outcome(task.plan, task.key).status == "excluded"


def print_failed_checks(plan: Plan, assets: Iterable[AssetDefinition], summarize: bool = False) -> None:
    """Print the failed checks, except those of excluded slides, whose reasons the slide summary lists.

    With ``summarize``, a check that fails for several partitions takes one line.
    """
    for asset in assets:
        tasks = [task for task in plan.list_tasks(asset) if task.record]
        for check in asset.checks:
            results = ((task, check.evaluate(task)) for task in tasks)
            failures = [
                (task, result.message.partition("\n")[0])
                for task, result in results
                if not result.passed and not _is_excluded_slide(task)
            ]
            lines = [f"Warning: the check {check.name} failed for {task.label}: {reason}" for task, reason in failures]
            if summarize and len(failures) > 1:
                other_names = format_truncated_list(task.name for task, _ in failures[1:])
                lines = [f"{lines[0]} It also failed for {other_names}."]
            _print_truncated(lines, f"failed the check {check.name}")


def print_cohort_summary(plan: Plan) -> None:
    """Print the size of the cohort, if it is up to date, and how many patients were left out for each reason."""
    measures = plan.get_task(cohort).measures
    if not measures:
        return
    names = [name for name in measures["cancer_types"].values() if name not in (POOLED_COHORT, DEFAULT_CANCER_TYPE)]
    patients = "1 patient" if measures["patients"] == 1 else f"{measures['patients']:,} patients"
    console.print(f"Cohort: {patients}" + (f" in {format_truncated_list(names, _MAX_LISTED)}" if names else ""))
    for reason, count in measures["left_out"].items():
        console.print(f"  left out, {reason}: {count}")
    if count := measures["without_usable_slide"]:
        console.print(f"  left out, all slides failed or were excluded: {count}")


def print_run_summary(
    runner: Runner, plan: Plan, assets: Sequence[AssetDefinition], root: Path, elapsed_seconds: float
) -> bool:
    """Print the summary, with failures last so that they are seen. Return whether all ``assets`` are up to date."""
    pending_tasks = [task for asset in assets for task in plan.list_tasks(asset) if task.is_pending]
    results_directory = root / plan.study.store.directory.name
    paths, report_task = ResultPaths(results_directory), plan.get_task(report)
    print_slide_summary(plan, statuses=["excluded"])
    if runner.launched_run_count:
        print_cohort_summary(plan)
        print_failed_checks(plan, [asset for asset in assets if asset.scope is not Scope.slide], summarize=True)
        if report in assets and (findings := report_task.measures.get("findings")):
            console.print("\n  ".join(["Findings:", *findings]))
        console.print(f"Finished in {elapsed_seconds:.1f} s. Results: {results_directory}")
    elif pending_tasks:
        console.print("Nothing to do, apart from failed work.")
    else:
        console.print(f"Nothing to do: {results_directory} is up to date.")
    if report in assets and report_task.record:
        console.print(f"  Read the report:   {paths.report}")
    view_options = " --dry-run" if plan.study.dry_run else ""
    console.print(f"  Open the explorer: histoatlas view {shlex.quote(str(root))}{view_options}")
    _print_truncated(
        runner.describe_failures(pending_tasks),
        f"failures: see `histoatlas status` and {paths.slide_table}",
        error_console,
    )
    if exhausted_count := sum(task.retries_exhausted for task in pending_tasks):
        error_console.print(
            f"Given up after {plan.study.settings.automation.max_attempts} attempts: {exhausted_count}. "
            "These tasks are retried when their inputs change, or with --retry-failed."
        )
    return not pending_tasks
