"""Read association tests and select the findings that the report and the explorer show."""

from collections.abc import Iterable
from pathlib import Path

import polars as pl

from histoatlas_core.statistics.inference.findings import HYPOTHESIS_COLUMNS


def scan_tests(files: Iterable[Path]) -> pl.LazyFrame:
    """Scan result files as one table.

    String columns become categorical, which halves the memory of a million tests and the time to group them.
    """
    tables = (pl.scan_parquet(file, glob=False).cast({pl.String: pl.Categorical}) for file in files)
    return pl.concat(tables, how="diagonal_relaxed")


def select_diverse_findings(findings: pl.DataFrame, max_per_name: int = 3) -> pl.DataFrame:
    """Filter sorted findings so that one signal does not fill a list.

    Each feature-target pair keeps only its first cohort. Each feature, and each target other than a survival endpoint,
    keeps at most ``max_per_name`` rows.
    """
    # The same L2 label names a different cluster in each cancer type.
    is_l2_cluster = pl.col("feature").cast(pl.String).str.starts_with("L2-")
    return (
        findings.filter(pl.struct(HYPOTHESIS_COLUMNS[1:]).is_first_distinct() | is_l2_cluster)
        .filter(pl.int_range(pl.len()).over("feature") < max_per_name)
        .filter((pl.int_range(pl.len()).over("target") < max_per_name) | (pl.col("target_set") == "survival"))
    )
