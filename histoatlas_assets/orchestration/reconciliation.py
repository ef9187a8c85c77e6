"""Report stored results that Dagster's event log lacks, as after ``.dagster`` was deleted or results were copied in."""

from collections.abc import Sequence
from itertools import batched

import dagster as dg

from histoatlas_assets.assets.registry import ASSETS
from histoatlas_assets.incremental.definition import AssetDefinition, Scope
from histoatlas_assets.incremental.planner import Plan, Task
from histoatlas_assets.orchestration.dagster_internals import get_logged_data_versions, store_materializations
from histoatlas_assets.orchestration.events import build_materialization, evaluate_check, list_checks
from histoatlas_assets.orchestration.metadata import build_materialization_metadata, build_record_metadata

MAX_DETAILED_PARTITIONS = 100
"""With more unreported partitions of an asset, previews and passed checks are omitted: they are most of the cost."""

_BATCH_SIZE = 1000
_DESCRIPTION = "Found in the result store."


def reconcile_event_log(instance: dg.DagsterInstance, plan: Plan) -> int:
    """Report each up-to-date result whose data version is not the latest in the event log, and return their count.

    Nothing is computed. The comparison is one query per asset, and events are written in batches.
    """
    reported_count = 0
    for asset in ASSETS:
        tasks = _list_unreported_tasks(instance, plan, asset)
        for batch in batched(tasks, _BATCH_SIZE, strict=False):
            _report_tasks(instance, batch, is_detailed=len(tasks) <= MAX_DETAILED_PARTITIONS)
        reported_count += len(tasks)
    return reported_count


def _list_unreported_tasks(instance: dg.DagsterInstance, plan: Plan, asset: AssetDefinition) -> list[Task]:
    logged_versions = get_logged_data_versions(instance, asset.name, is_partitioned=asset.scope is not Scope.study)
    return [
        task
        for task in plan.list_tasks(asset)
        if task.record and task.record.data_version != logged_versions.get(task.key)
    ]


def _report_tasks(instance: dg.DagsterInstance, tasks: Sequence[Task], is_detailed: bool) -> None:
    build_metadata = build_materialization_metadata if is_detailed else build_record_metadata
    store_materializations(
        instance, [build_materialization(task, _DESCRIPTION, build_metadata(task)) for task in tasks]
    )
    for task in tasks:
        for check in list_checks(task.asset):
            evaluation = evaluate_check(check, task)
            if is_detailed or not evaluation.passed:
                instance.report_runless_asset_event(evaluation)
