"""Build the Dagster events that describe a task's result."""

from typing import Any

import dagster as dg

from histoatlas_assets.incremental.definition import AssetCheck, AssetDefinition
from histoatlas_assets.incremental.planner import Task
from histoatlas_assets.orchestration.contracts import CONTRACT_CHECKS
from histoatlas_assets.orchestration.dagster_internals import build_version_tags
from histoatlas_assets.orchestration.metadata import escape_markdown


def list_checks(asset: AssetDefinition) -> tuple[AssetCheck, ...]:
    """Return the asset's own checks, and the contract checks that only the Dagster graph evaluates."""
    return asset.checks + CONTRACT_CHECKS.get(asset, ())


def evaluate_check(check: AssetCheck, task: Task) -> dg.AssetCheckEvaluation:
    """Evaluate ``check`` on a task that is done."""
    passed, message = check.evaluate(task)
    return dg.AssetCheckEvaluation(
        dg.AssetKey(task.asset.name),
        check.name,
        passed,
        severity=dg.AssetCheckSeverity[check.severity.name],
        description=escape_markdown(message),
        partition=task.key or None,
    )


def build_materialization(task: Task, description: str, metadata: dict[str, Any]) -> dg.AssetMaterialization:
    """Build the materialization of a task that is done, for a result that has no Dagster step of its own."""
    assert task.record
    return dg.AssetMaterialization(
        task.asset.name,
        description,
        metadata,
        partition=task.key or None,
        tags=build_version_tags(str(task.record.code_version), task.record.data_version),
    )
