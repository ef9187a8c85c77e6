"""Turn an incremental asset into a Dagster asset, which computes only if it is out of date and always reports."""

import warnings
from collections.abc import Iterator
from typing import Any

import dagster as dg

from histoatlas_assets.assets.cohort.patients import cohort
from histoatlas_assets.errors import InputError, SlideError
from histoatlas_assets.incremental.definition import AssetDefinition, Scope
from histoatlas_assets.incremental.planner import Plan, Task
from histoatlas_assets.orchestration.events import build_materialization, evaluate_check, list_checks
from histoatlas_assets.orchestration.materialization import materialize_task
from histoatlas_assets.orchestration.metadata import build_definition_metadata, build_materialization_metadata
from histoatlas_assets.orchestration.partitions import PARTITIONS, sync_cancer_type_partitions
from histoatlas_assets.orchestration.resources import ResultStoreResource

warnings.filterwarnings("ignore", category=dg.PreviewWarning)  # partitioned asset checks


def build_asset(asset: AssetDefinition) -> dg.AssetsDefinition:
    """Build the Dagster asset, with its checks, for an incremental asset. No check blocks downstream assets."""
    partitions, checks = PARTITIONS.get(asset.scope), list_checks(asset)

    @dg.multi_asset(
        name=asset.name,
        specs=[_build_asset_spec(asset)],
        check_specs=[
            dg.AssetCheckSpec(check.name, asset=asset.name, description=check.description, partitions_def=partitions)
            for check in checks
        ],
        can_subset=True,  # also makes the checks optional, which a skipped task needs
    )
    def materialize_asset(
        context: dg.AssetExecutionContext, store: ResultStoreResource
    ) -> Iterator[dg.MaterializeResult[Any] | dg.AssetCheckResult]:
        task = _get_task(store.get_plan(), asset, context.partition_key if partitions else "")
        if context.selected_asset_keys:
            task = _update_task(context, task)
            # A skipped task is reported too. Otherwise a backfill would count it as failed, and never reach the cohort.
            data_version = dg.DataVersion(task.record.data_version if task.record else "skipped")
            yield dg.MaterializeResult(metadata=build_materialization_metadata(task), data_version=data_version)
        selected_check_names = {key.name for key in context.selected_asset_check_keys}
        for check in checks:
            if task.record and check.name in selected_check_names:
                evaluation = evaluate_check(check, task)
                yield dg.AssetCheckResult(
                    check_name=check.name,
                    passed=evaluation.passed,
                    description=evaluation.description,
                    severity=evaluation.severity,
                )

    return materialize_asset


def _build_asset_spec(asset: AssetDefinition) -> dg.AssetSpec:
    upstream_assets = [
        dg.AssetDep(
            upstream.name, partition_mapping=dg.AllPartitionMapping() if upstream in asset.fan_in_deps else None
        )
        for upstream in asset.deps
    ]
    return dg.AssetSpec(
        asset.name,
        description=asset.description,
        group_name=asset.group_name,
        kinds=set(asset.kinds),
        code_version=str(asset.code_version),
        partitions_def=PARTITIONS.get(asset.scope),
        deps=[*upstream_assets, *(dg.AssetDep(source.name) for source in asset.external_inputs)],
        metadata=build_definition_metadata(asset),
        skippable=True,
    )


def _get_task(plan: Plan, asset: AssetDefinition, key: str) -> Task:
    if key and key not in (plan.study.slides if asset.scope is Scope.slide else plan.get_cancer_types()):
        raise dg.Failure(f"The partition {key!r} is not a {asset.scope.value} of the study in {plan.study.root}.")
    return plan.get_task(asset, key)


def _update_task(context: dg.AssetExecutionContext, requested_task: Task) -> Task:
    """Materialize the task, log what happened, and report each dependency that was computed on the way."""
    computed_assets = set()

    def report_computation(task: Task) -> None:
        computed_assets.add(task.asset)
        if task.asset is not requested_task.asset:
            description = f"Recomputed because {requested_task.asset.name} depends on it."
            context.log_event(build_materialization(task, description, build_materialization_metadata(task)))
            for check in list_checks(task.asset):
                context.instance.report_runless_asset_event(evaluate_check(check, task))

    try:
        task = materialize_task(requested_task, context.log, report_computation)
    except (SlideError, InputError) as error:
        raise dg.Failure(str(error)) from None
    if task.is_pending:
        blocker = task.blockers[0]
        raise dg.Failure(
            f"{task.label} requires an up-to-date {blocker.asset.name} ({blocker.reason}). "
            f"Materialise {blocker.asset.name} first."
        )
    if not task.record:
        context.log.info(f"Skipped {task.label}: {task.reason}")
    elif task.asset not in computed_assets:
        context.log.info(f"{task.label} is up to date. The stored result is reported without recomputing it.")
    if task.asset is cohort:
        sync_cancer_type_partitions(context.instance, task.plan)
    return task
