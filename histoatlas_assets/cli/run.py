"""``histoatlas run``."""

import os
import time
from contextlib import closing
from pathlib import Path

from histoatlas_assets.cli.exit_handling import reduce_gc_frequency
from histoatlas_assets.cli.terminal import console
from histoatlas_assets.errors import InputError
from histoatlas_assets.execution.dask_pool import DaskPool
from histoatlas_assets.execution.local_pool import InProcessPool, LocalPool
from histoatlas_assets.execution.pool import WorkerPool
from histoatlas_assets.orchestration.home import get_dagster_home, use_hash_cache

IN_PROCESS_VARIABLE = "HISTOATLAS_IN_PROCESS"


def run_study(
    root: Path,
    only: str | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    dry_run: bool = False,
    retry_failed: bool = False,
) -> bool:
    """Update the study in ``root``, print a summary, and return whether every requested result is up to date."""
    start_time = time.monotonic()
    reduce_gc_frequency()
    with closing(_open_pool(workers, scheduler)) as pool:
        if not (root / "results" / "records").exists():
            pool.start_workers(1)  # a first run always has work, so overlap the worker's imports with those below

        from histoatlas_assets.assets.model_validation import validate_models
        from histoatlas_assets.assets.registry import select_assets, validate_requested_results
        from histoatlas_assets.cli.progress import StageProgress
        from histoatlas_assets.cli.summary import print_run_summary
        from histoatlas_assets.execution.runner import Runner
        from histoatlas_assets.incremental.planner import Plan
        from histoatlas_assets.queries.staleness import describe_stale_results
        from histoatlas_assets.study.study import Study
        from histoatlas_assets.study.validation import validate_study

        requested = None if only is None else [name.strip() for name in only.split(",")]
        assets = select_assets(requested)
        study = Study(root, dry_run=dry_run, only=[asset.name for asset in assets], requested=requested or ())
        study.store.check_writable()
        home = get_dagster_home(study.root)
        with use_hash_cache(home):
            validate_requested_results(study)
            validate_study(study)
            validate_models(study)
            if retry_failed:
                study.store.clear_failure_records()
            plan = Plan(study)
            for line in describe_stale_results(plan, assets):
                console.print(line)
            with StageProgress(study.store.list_running_steps) as progress:
                runner = Runner(study, home, pool, progress.update_stage, console.print)
                plan = runner.run(assets, plan)
            return print_run_summary(runner, plan, assets, root, time.monotonic() - start_time)


def _open_pool(workers: int | None, scheduler: str | None) -> WorkerPool:
    if workers and scheduler:
        raise InputError("Pass --workers or --scheduler, not both: a Dask cluster has its own workers.")
    if scheduler:
        return DaskPool(scheduler, console.print)
    return InProcessPool() if os.environ.get(IN_PROCESS_VARIABLE) and not workers else LocalPool(workers)
