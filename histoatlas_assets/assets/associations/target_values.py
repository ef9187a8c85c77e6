"""The values of the tested targets, stored so that a test can be plotted from the results alone."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import polars as pl

from histoatlas_assets.assets.associations import targets
from histoatlas_assets.assets.cohort.patients import cohort, load_cohort
from histoatlas_assets.incremental.definition import AssetContext, AssetOutput, incremental_asset
from histoatlas_assets.results.paths import ResultPaths
from histoatlas_core.array_types import FloatArray

_ROW_GROUP_SIZE = 64  # reading one target reads its whole row group


def build_target_rows(
    analysis: str,
    target_set: str,
    names: Sequence[str],
    values: FloatArray,
    levels: Sequence[Sequence[str]] | None = None,
) -> pl.DataFrame:
    """Build a row for each target. ``values`` has shape (patients, targets)."""
    return pl.DataFrame({"target": names}, {"target": pl.String}).select(
        pl.lit(analysis).alias("analysis"),
        pl.lit(target_set).alias("target_set"),
        "target",
        levels=pl.Series(levels or [None] * len(names), dtype=pl.List(pl.String)),
        values=pl.Series(np.ascontiguousarray(values.T, np.float32), dtype=pl.Array(pl.Float32, len(values))),
    )


def save_targets(results_directory: Path, patients: pl.DataFrame, tables: list[pl.DataFrame]) -> None:
    paths = ResultPaths(results_directory)
    paths.targets_directory.mkdir()
    patients.select("patient").write_parquet(paths.target_patients)
    pl.concat(tables).write_parquet(paths.target_values, row_group_size=_ROW_GROUP_SIZE)


def _get_skip_reason(context: AssetContext) -> str | None:
    if targets.get_numeric_skip_reason(context) and targets.get_categorical_skip_reason(context):
        return "there is no table of molecular data"
    return None if context.get_upstream(cohort).measures["patients"] else "the cohort has no patients"


@incremental_asset(
    deps=[cohort],
    external_inputs=[*targets.NUMERIC_TARGET_TABLES, *targets.CATEGORICAL_TARGET_TABLES],
    group_name="associations",
    kinds={"polars", "parquet"},
    code_version=1,
    fingerprint_inputs=lambda context: (
        targets.get_numeric_target_inputs(context) | targets.get_categorical_target_inputs(context)
    ),
    skip_if=_get_skip_reason,
    columns={
        "analysis": "spearman or categorical",
        "values": "One for each row of `patients.parquet`, and NaN where unknown",
        "levels": "For a categorical target, the names of the values 0, 1 and so on",
    },
)
def target_values(context: AssetContext, output_directory: Path) -> AssetOutput:
    """One row is a gene, a pathway or a column that the features are tested against, with its values."""
    patients, outputs = load_cohort(context).patients, ResultPaths(output_directory)
    tables = [
        build_target_rows("spearman", *target_set) for target_set in targets.iter_numeric_targets(context, patients)
    ]
    tables += [
        build_target_rows("categorical", set_name, *variables)
        for set_name, variables in targets.iter_categorical_targets(context, patients)
    ]
    save_targets(output_directory, patients, tables)
    target_count = sum(table.height for table in tables)
    return AssetOutput(outputs.to_relative_paths(outputs.targets_directory), {"targets": target_count})
