"""The product's runner on a pool that calls each asset's body directly, without Dagster or worker processes."""

import pickle

from histoatlas_assets.assets.registry import ASSETS_BY_NAME, select_assets
from histoatlas_assets.execution.local_pool import InProcessPool
from histoatlas_assets.execution.messages import RunOutcome
from histoatlas_assets.execution.runner import Runner
from histoatlas_assets.incremental.planner import Plan
from histoatlas_assets.orchestration.home import get_dagster_home
from histoatlas_assets.orchestration.materialization import materialize_task
from histoatlas_assets.study.study import Study
from histoatlas_assets.study.validation import validate_study


class DirectPool(InProcessPool):
    """An exception in an asset propagates to the test."""

    def execute_runs(self, stage, requests, worker_count, core_count):
        plan = Plan(pickle.loads(stage.pickled_study))
        for request in requests:
            for name in request.asset_names:
                materialize_task(plan.get_task(ASSETS_BY_NAME[name], request.key))
            yield RunOutcome(request)


def update_results(directory, result_names, **study_options):
    """Update the results that ``--only`` would select with ``result_names``, and return the final plan."""
    study = Study(directory, threads=1, **study_options)
    validate_study(study)
    runner = Runner(study, get_dagster_home(study.root), DirectPool(), lambda *progress: None, print)
    return runner.run(select_assets(result_names))


def update_asset(directory, only, settings=None, **options):
    """Write ``settings`` if given, update the result named ``only``, and return the final plan."""
    if settings is not None:
        (directory / "histoatlas.toml").write_text(settings)
    return update_results(directory, [only], **options)
