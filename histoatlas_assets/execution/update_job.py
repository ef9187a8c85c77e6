"""``histoatlas run`` as a Dagster job, for the UI.

It is faster than a backfill: Dagster starts a process for each run and polls backfills twice a minute, whereas the
runner's workers execute many runs each.
"""

from contextlib import closing

import dagster as dg

from histoatlas_assets.assets.model_validation import validate_models
from histoatlas_assets.assets.registry import ASSETS
from histoatlas_assets.errors import InputError, StorageError, format_truncated_list
from histoatlas_assets.execution.local_pool import LocalPool
from histoatlas_assets.execution.runner import Runner
from histoatlas_assets.incremental.planner import Plan
from histoatlas_assets.orchestration.home import get_dagster_home, use_hash_cache
from histoatlas_assets.orchestration.jobs import QUIET_RUN_CONFIG
from histoatlas_assets.orchestration.resources import ResultStoreResource
from histoatlas_assets.queries.staleness import describe_stale_results


@dg.op
def run_every_stage(context: dg.OpExecutionContext, store: ResultStoreResource) -> None:
    """Update every asset on a pool of local workers, and fail if any task is left unfinished."""

    def log_progress(title: str, finished_count: int, total_count: int) -> None:
        context.log.info(f"{title}: {finished_count} of {total_count}")

    study = store.get_plan().study
    home = get_dagster_home(study.root)
    try:
        with use_hash_cache(home), closing(LocalPool(None)) as pool:
            validate_models(study)
            plan = Plan(study)
            for line in describe_stale_results(plan, ASSETS):
                context.log.info(line)
            runner = Runner(study, home, pool, log_progress, context.log.info)
            plan = runner.run(ASSETS, plan)
    except (InputError, StorageError) as error:
        raise dg.Failure(str(error)) from None
    if pending_tasks := [task for asset in ASSETS for task in plan.list_tasks(asset) if task.is_pending]:
        raise dg.Failure(format_truncated_list(runner.describe_failures(pending_tasks), max_count=25, separator="\n"))


@dg.job(
    config=QUIET_RUN_CONFIG,
    description="Bring everything up to date, as `histoatlas run` does. Its work appears as runs of the other jobs.",
)
def update_study() -> None:
    run_every_stage()
