"""Execute Dagster runs in this process, without a daemon."""

import pickle
import socket
import uuid
from collections.abc import Iterator
from contextlib import contextmanager

import dagster as dg

from histoatlas_assets import get_version
from histoatlas_assets.assets.registry import ASSETS_BY_NAME
from histoatlas_assets.errors import InputError, StorageError
from histoatlas_assets.execution.messages import PartitionRunRequest, StageContext
from histoatlas_assets.hashing import load_hash_cache
from histoatlas_assets.incremental.definition import Scope
from histoatlas_assets.incremental.planner import Plan
from histoatlas_assets.orchestration.dagster_internals import is_sqlite
from histoatlas_assets.orchestration.home import get_hash_cache_path
from histoatlas_assets.orchestration.instance import open_instance
from histoatlas_assets.orchestration.jobs import QUIET_RUN_CONFIG, STAGE_JOBS, build_definitions
from histoatlas_assets.orchestration.orphaned_runs import mark_run_active
from histoatlas_assets.orchestration.partitions import PARTITIONS, sync_study_partitions
from histoatlas_assets.orchestration.resources import ResultStoreResource
from histoatlas_assets.orchestration.storage_errors import wrap_storage_errors


class RunLauncher:
    """Execute the runs of one command, and keep the Dagster instance open between them.

    A dry run uses an ephemeral instance, so that the UI shows only the partitions and history of the real results.
    """

    def __init__(self, command_id: uuid.UUID) -> None:
        self.command_id = command_id
        self._stage: StageContext | None = None
        self._plan: Plan
        self._instance: dg.DagsterInstance | None = None
        self._definitions = build_definitions({"store": dg.ResourceDefinition(self._create_store_resource)})

    def launch_run(self, stage: StageContext, request: PartitionRunRequest, thread_count: int) -> str | None:
        """Execute one run. Return its error message, or None if it succeeded."""
        if stage != self._stage:
            self._initialize_stage(stage, thread_count)
        first_asset, run_id = ASSETS_BY_NAME[request.asset_names[0]], str(uuid.uuid4())
        job = self._definitions.resolve_job_def(STAGE_JOBS[first_asset.stage].name)
        try:
            with (
                wrap_storage_errors(stage.home),
                self._open_run_instance(stage, first_asset.scope, request.key, run_id) as instance,
            ):
                result = job.execute_in_process(
                    run_config=QUIET_RUN_CONFIG,
                    instance=instance,
                    partition_key=request.key or None,
                    asset_selection=[dg.AssetKey(name) for name in request.asset_names],
                    run_id=run_id,
                    raise_on_error=False,
                )
        finally:
            if first_asset.scope is Scope.slide:
                self._plan.study.slides[request.key].delete_download()
        return _get_error_message(result)

    def close(self) -> None:
        if self._instance:
            self._instance.dispose()

    def _initialize_stage(self, stage: StageContext, thread_count: int) -> None:
        host = socket.gethostname()
        if get_version() != stage.release:
            raise InputError(f"The worker on {host} has HistoAtlas {get_version()}. Install {stage.release} there.")
        study = pickle.loads(stage.pickled_study)
        if not study.root.is_dir():
            raise InputError(f"The worker on {host} cannot access {study.root}. Mount it there, at the same path.")
        study.threads = thread_count
        previous_plan = self._plan if self._stage and not self._plan.has_concurrent_update() else None
        self._plan = Plan(study, previous_plan)
        load_hash_cache(get_hash_cache_path(stage.home))
        if not study.dry_run:
            with wrap_storage_errors(stage.home):
                self._instance = self._instance or open_instance(stage.home)
                if host != stage.host and is_sqlite(self._instance):
                    raise InputError(
                        f"The worker on {host} cannot share the SQLite files in {stage.home}. Use a DAGSTER_HOME that "
                        "every host can access, with Postgres as the `storage` in its dagster.yaml."
                    )
                sync_study_partitions(self._instance, self._plan)
        self._stage = stage

    def _create_store_resource(self, context: dg.InitResourceContext) -> ResultStoreResource:
        """Give a slide's run a new plan. Later stages share one, so that each run need not read every slide record."""
        assert context.run
        is_slide_run = context.run.job_name == STAGE_JOBS[0].name
        return ResultStoreResource.from_plan(Plan(self._plan.study) if is_slide_run else self._plan)

    @contextmanager
    def _open_run_instance(
        self, stage: StageContext, scope: Scope, key: str, run_id: str
    ) -> Iterator[dg.DagsterInstance]:
        if self._instance:
            with mark_run_active(stage.home, run_id):
                yield self._instance
        else:
            with dg.DagsterInstance.ephemeral() as instance:
                if key:
                    instance.add_dynamic_partitions(str(PARTITIONS[scope].name), [key])
                yield instance


def _get_error_message(result: dg.ExecuteInProcessResult) -> str | None:
    """Return the first step error of a run. Raise a StorageError again, because it must stop the whole command."""
    failures = [(event.step_key, event.step_failure_data.error) for event in result.get_step_failure_events()]
    errors = [(step_key, error.cause or error) for step_key, error in failures if error]
    for _, error in errors:
        if error.cls_name == StorageError.__name__:
            raise StorageError(error.message.partition(": ")[2].strip())
    if errors:
        step_key, error = errors[0]
        return f"{step_key}: {error.message.strip()}"
    return None if result.success else "the run was stopped"
