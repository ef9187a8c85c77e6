"""Queries on the association tests of a results snapshot."""

import polars as pl

from histoatlas_assets.queries.caching import cache_result
from histoatlas_assets.queries.snapshot import ResultsSnapshot, wrap_read_errors
from histoatlas_assets.reporting.findings import scan_tests, select_diverse_findings
from histoatlas_assets.reporting.formatting import FEATURE_ANALYSES
from histoatlas_core.statistics.inference.config import EvidenceConfig
from histoatlas_core.statistics.inference.findings import select_most_adjusted, sort_by_evidence
from histoatlas_core.statistics.inference.results import RESULT_SCHEMA

DERIVED_COLUMNS = ("analysis", "is_most_adjusted", "is_finding")
"""The columns that ``load_tests`` adds to the stored tables."""
GENE_ANALYSES = {"mutations": "categorical", "expression": "spearman"}
"""The analysis that tests each target set of genes."""


@cache_result
def get_q_threshold(results: ResultsSnapshot, analysis: str) -> float:
    """Return the q-value below which a test is a finding, from the settings that produced the stored results."""
    record = results.store.read_record(analysis, min(results.store.list_partition_keys(analysis), default=""))
    settings = record.inputs if record else {}
    return float(settings.get("fdr", settings.get("alpha", EvidenceConfig().alpha)))


@cache_result
def load_tests(results: ResultsSnapshot, analysis: str) -> pl.DataFrame:
    """Load every planned test of an analysis, with ``DERIVED_COLUMNS``. The table is empty if it has not run.

    ``is_most_adjusted`` marks, for each hypothesis, the most adjusted model that has an estimate. ``is_finding`` marks
    those of them whose q-value is below the threshold.
    """
    tests = pl.DataFrame(schema=RESULT_SCHEMA).cast({pl.String: pl.Categorical})
    directory = results.paths.get_association_directory(analysis)
    if files := sorted(directory.glob("*.parquet")):
        with wrap_read_errors(directory):
            tests = scan_tests(files).collect()
    most_adjusted = select_most_adjusted(tests.lazy().with_row_index()).select("index").collect()["index"]
    is_significant = (pl.col("q_value") < get_q_threshold(results, analysis)).fill_null(False)
    return tests.with_columns(
        analysis=pl.lit(analysis, pl.Categorical),
        is_most_adjusted=pl.repeat(False, tests.height, eager=True).scatter(most_adjusted, True),
    ).with_columns(is_finding=pl.col("is_most_adjusted") & is_significant)


def build_model_filter(model: str) -> pl.Expr:
    """Select the tests of ``model``, or the most adjusted tests if ``model`` is empty.

    A hypothesis that has no estimate keeps its unadjusted test, whose status gives the reason.
    """
    if model:
        return pl.col("model") == model
    return pl.col("is_most_adjusted") | ((pl.col("model") == "unadjusted") & pl.col("effect").is_null())


@cache_result
def get_distinct_values(results: ResultsSnapshot, analysis: str, column: str) -> list[str]:
    tests = load_tests(results, analysis)
    return tests[column].unique().drop_nulls().to_list() if column in tests else []


@cache_result
def select_strongest_findings(results: ResultsSnapshot, analysis: str, count: int) -> pl.DataFrame:
    """Return the strongest ``count`` findings of an analysis, with at most one per feature."""
    findings = sort_by_evidence(load_tests(results, analysis).lazy().filter("is_finding")).collect()
    return select_diverse_findings(findings, max_per_name=1).head(count)


@cache_result
def count_findings_by_feature(results: ResultsSnapshot) -> dict[str, int]:
    features = pl.concat(load_tests(results, analysis).filter("is_finding")["feature"] for analysis in FEATURE_ANALYSES)
    return dict(features.value_counts().iter_rows())


@cache_result
def count_findings_by_gene(results: ResultsSnapshot) -> pl.DataFrame:
    """Count the findings of each gene (``target``) in ``mutations`` and ``expression``. Null means not tested."""
    mutations, expression = (
        load_tests(results, analysis)
        .lazy()
        .filter(target_set=target_set)
        .group_by("target")
        .agg(pl.col("is_finding").sum().alias(target_set))
        for target_set, analysis in GENE_ANALYSES.items()
    )
    genes = mutations.join(expression, on="target", how="full", coalesce=True, validate="1:1")
    genes = genes.cast({"target": pl.String})
    return genes.sort(pl.sum_horizontal(*GENE_ANALYSES), "target", descending=[True, False]).collect()
