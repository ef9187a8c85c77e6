"""``report.html``: one self-contained page about the whole study."""

from pathlib import Path
from typing import Any

from histoatlas_assets import get_version
from histoatlas_assets.assets.report.context import REPORTED_ASSETS, ReportContext
from histoatlas_assets.assets.report.findings import format_headlines, summarize_analyses
from histoatlas_assets.hashing import compute_fingerprint
from histoatlas_assets.incremental.definition import AssetContext, AssetOutput, Scope, incremental_asset
from histoatlas_assets.results.paths import ResultPaths
from histoatlas_assets.study.settings.tables import TableSettings

_UNREPORTED_SETTINGS = {"slides", "models", "tables", "automation"}  # their effects are in the upstream results


def _get_fingerprint_inputs(context: AssetContext) -> dict[str, Any]:
    """Use the fingerprint of each result, since its data version may omit values that only the report shows."""
    reporting, tables = ReportContext(context), context.study.tables
    states = [
        (asset.name, result.key, result.record.fingerprint if result.record else reporting.get_missing_reason(result))
        for asset in REPORTED_ASSETS
        for result in context.list_upstream(asset)
    ]
    return {
        "results": compute_fingerprint(states),
        "tables": compute_fingerprint([tables.get_fingerprint_inputs(kind) for kind in TableSettings.model_fields]),
        "settings": compute_fingerprint(context.settings.model_dump(mode="json", exclude=_UNREPORTED_SETTINGS)),
        "synthetic": reporting.is_synthetic,
        "release": get_version(),
    }


@incremental_asset(
    deps=[asset for asset in REPORTED_ASSETS if asset.scope is Scope.study],
    fan_in_deps=[asset for asset in REPORTED_ASSETS if asset.scope is not Scope.study],
    group_name="report",
    kinds={"html"},
    code_version=3,
    fingerprint_inputs=_get_fingerprint_inputs,
    allow_missing_dependencies=True,
)
def report(context: AssetContext, output_directory: Path) -> AssetOutput:
    """One page to send to a colleague: who was included, what was found, and how."""
    from histoatlas_assets.assets.report.page import render_report

    reporting, outputs = ReportContext(context), ResultPaths(output_directory)
    analyses = summarize_analyses(reporting)
    outputs.report.write_bytes(render_report(reporting, analyses).encode())
    return AssetOutput(outputs.to_relative_paths(outputs.report), {"findings": format_headlines(analyses)})
