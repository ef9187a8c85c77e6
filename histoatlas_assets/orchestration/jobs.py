"""One job for each stage, and the definitions that hold them with the assets."""

from collections.abc import Mapping

import dagster as dg

from histoatlas_assets.assets.registry import ASSETS, group_assets_by_stage
from histoatlas_assets.orchestration.asset_factory import build_asset
from histoatlas_assets.orchestration.source_assets import SOURCE_ASSETS

QUIET_RUN_CONFIG = {"loggers": {"console": {"config": {"log_level": "CRITICAL"}}}}
"""Silences the console logger. Events and log messages still reach the event log, which the UI shows."""

_JOB_DESCRIPTIONS = {
    "process_slide": "Compute the QC, masks, cells and features of one slide.",
    "refresh_cohort": "Build the cohort from the slides that are up to date, and cluster it.",
    "analyse_cancer_type": "Compute the statistics of one cancer type.",
    "write_report": "Write the report from the results that are up to date.",
}

STAGE_JOBS = [
    dg.define_asset_job(name, [asset.name for asset in assets], description=description, config=QUIET_RUN_CONFIG)
    for assets, (name, description) in zip(group_assets_by_stage(), _JOB_DESCRIPTIONS.items(), strict=True)
]
"""Indexed by stage."""


def build_definitions(resources: Mapping[str, object]) -> dg.Definitions:
    """Build the assets and the stage jobs. ``resources["store"]`` must provide a ``ResultStoreResource``."""
    return dg.Definitions(
        assets=[*SOURCE_ASSETS, *map(build_asset, ASSETS)],
        jobs=STAGE_JOBS,
        resources=resources,
        executor=dg.in_process_executor,  # a process for each step would cost 20 s per slide
    )
