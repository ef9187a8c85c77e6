"""Tests of cluster survival and enrichment against lifelines, SciPy and statsmodels."""

import numpy as np
import polars as pl
import pytest
from lifelines import CoxPHFitter
from lifelines.statistics import logrank_test
from scipy import stats
from statsmodels.duration.survfunc import survdiff
from statsmodels.stats.contingency_tables import StratifiedTable, Table2x2

from histoatlas_core.cohort.covariates import build_design
from histoatlas_core.statistics.association.variables import CategoricalVariables, encode_categorical_variables
from histoatlas_core.statistics.clustering.survival import compute_log_rank_p_values, run_cluster_survival_tests
from histoatlas_core.statistics.enrichment.contrasts import NO_CONTRAST_STATUS
from histoatlas_core.statistics.enrichment.odds_ratios import run_categorical_enrichment_tests, run_enrichment_tests
from histoatlas_core.statistics.inference.config import AssociationConfig

CONFIG = AssociationConfig()


def build_cohort_design(types, **covariates):
    patients = pl.DataFrame({"patient": np.arange(len(types)), "cancer_type": types, **covariates})
    return build_design(patients, covariates)


def build_contingency_table(member, trait):
    return [[np.sum(group & (trait == value)) for value in (1, 0)] for group in (member, ~member)]


def test_survival_matches_lifelines_and_statsmodels():
    rng = np.random.default_rng(0)
    labels = rng.integers(1, 4, 200)
    types = rng.integers(2, size=200)
    age = rng.normal(60, 10, 200)
    time = np.ceil(rng.exponential(20 / np.exp(0.7 * (labels == 2) + types)))
    events = (rng.random(200) < 0.7).astype(float)
    time[0] = np.nan
    data = pl.DataFrame({"t": time, "e": events, "member": labels == 2, "type": types, "age": age})[1:].to_pandas()

    row = run_cluster_survival_tests(labels, [1, 2, 3], time, events, build_cohort_design(types, age=age), CONFIG).row(
        1, named=True
    )
    fit = CoxPHFitter().fit(data, "t", "e", strata="type", fit_options={"precision": 1e-12, "r_precision": 1e-14})
    expected = fit.summary.loc["member", ["exp(coef)", "exp(coef) lower 95%", "exp(coef) upper 95%", "p"]]
    assert [row[name] for name in ("effect", "ci_low", "ci_high", "p_value")] == pytest.approx(list(expected), rel=1e-5)
    assert (row["n"], row["n_members"]) == (199, data["member"].sum())
    assert row["logrank_p_value"] == pytest.approx(
        survdiff(data["t"], data["e"], data["member"], strata=data["type"])[1]
    )

    unstratified = run_cluster_survival_tests(labels, [2], time, events, build_cohort_design(types * 0), CONFIG)
    members, non_members = data[data["member"]], data[~data["member"]]
    expected = logrank_test(members["t"], non_members["t"], members["e"], non_members["e"]).p_value
    assert unstratified["logrank_p_value"].item() == pytest.approx(expected)


def test_untestable_clusters_get_survival_status():
    rng = np.random.default_rng(0)
    labels = np.repeat([1, 2, 3, 4], [60, 20, 2, 40])
    time = rng.exponential(size=122)
    events = (labels != 2).astype(float)
    table = run_cluster_survival_tests(
        labels, [1, 2, 3, 4], time, events, build_cohort_design((labels == 4).astype(int)), CONFIG
    )
    assert table["status"].to_list() == ["ok", "separation", "too few patients in a group", NO_CONTRAST_STATUS]
    assert table["n"].to_list() == [82, 82, 82, 0]
    assert table["logrank_p_value"].is_null().to_list() == [False, False, True, True]
    assert table["logrank_p_value"][1] < 1e-3


def test_survival_is_calibrated_when_cancer_type_confounds():
    rng = np.random.default_rng(1)
    types = np.repeat([0, 1], 100)
    design = build_cohort_design(types)
    rejected = []
    covered = []
    for _ in range(100):
        labels = rng.integers(4, size=200) + types
        time = rng.exponential(np.where(types, 1, 6))
        events = (rng.random(200) < 0.7).astype(float)
        table = run_cluster_survival_tests(labels, range(5), time, events, design, CONFIG)
        covered += list((table["ci_low"] < 1) & (table["ci_high"] > 1))
        rejected += list(
            compute_log_rank_p_values(rng.random((200, 30)) < 0.1 + 0.5 * types[:, None], time, events == 1, types)
            < 0.05
        )
    assert np.mean(covered) == pytest.approx(0.95, abs=0.025)
    assert np.mean(rejected) == pytest.approx(0.05, abs=0.012)


def test_single_type_enrichment_matches_fisher_exact():
    rng = np.random.default_rng(0)
    labels = rng.integers(1, 4, 150)
    traits = (rng.random((150, 12)) < 0.2 + 0.3 * (labels == 2)[:, None]).astype(float)
    traits[rng.random(traits.shape) < 0.1] = np.nan
    table = run_enrichment_tests(labels, [1, 2, 3], traits, np.zeros(150, int), CONFIG)
    for index, row in enumerate(table.iter_rows(named=True)):
        counts = build_contingency_table(labels == 1 + index // 12, traits[:, index % 12])
        assert (row["effect"], row["p_value"]) == pytest.approx(tuple(stats.fisher_exact(counts)))
        assert (row["ci_low"], row["ci_high"]) == pytest.approx(Table2x2(counts).oddsratio_confint())
        assert (row["n"], row["n_members_with_target"], row["test"]) == (np.sum(counts), counts[0][0], "fisher")


def test_pooled_enrichment_matches_cochran_mantel_haenszel():
    rng = np.random.default_rng(0)
    strata = np.repeat([0, 1, 2, 3], 100)
    labels = ((rng.random(400) < 0.2 + 0.2 * strata) & (strata < 3)).astype(int)
    traits = (rng.random((400, 6)) < (0.15 + 0.15 * strata + 0.15 * labels)[:, None]).astype(float)
    traits[rng.random(traits.shape) < 0.1] = np.nan
    for trait, row in zip(
        traits.T, run_enrichment_tests(labels, [1], traits, strata, CONFIG).iter_rows(named=True), strict=True
    ):
        expected = StratifiedTable(
            [build_contingency_table(labels[strata == s] == 1, trait[strata == s]) for s in range(3)]
        )
        assert (row["effect"], row["p_value"]) == pytest.approx(
            (expected.oddsratio_pooled, expected.test_null_odds().pvalue)
        )
        assert (row["ci_low"], row["ci_high"]) == pytest.approx(expected.oddsratio_pooled_confint())
        assert (row["n"], row["test"]) == (np.isfinite(trait[:300]).sum(), "cmh")


def test_sparse_pooled_counts_use_exact_test():
    strata, position = np.divmod(np.arange(1000), 500)
    labels = (position < 5).astype(int)
    trait = np.isin(np.arange(1000), [0, 100, 101, 600, 601, 602]).astype(float)
    row = run_enrichment_tests(labels, [1], trait[:, None], strata, CONFIG).row(0, named=True)
    assert (row["test"], row["p_value"]) == ("exact_cmh", pytest.approx(1 - stats.hypergeom.pmf(0, 500, 3, 5) ** 2))
    tables = [build_contingency_table(labels[strata == s] == 1, trait[strata == s]) for s in (0, 1)]
    assert StratifiedTable(tables).test_null_odds().pvalue < 1e-3 < 0.05 < row["p_value"]


def test_empty_cell_gives_finite_odds_ratio_in_correct_direction():
    position = np.arange(2000)
    labels = np.where(position < 5, 1, np.where(position < 1000, 2, 3))
    traits = np.column_stack([labels == 3, position >= 1995, position < 2, position >= 0]).astype(float)
    table = run_enrichment_tests(labels, [1, 3], traits, np.zeros(2000, int), CONFIG)
    rare = table.row(1, named=True)
    perfect = table.row(4, named=True)
    assert perfect["effect"] == pytest.approx((1000.5 / 0.5) ** 2)
    assert perfect["p_value"] < 1e-200
    assert 0 < rare["ci_low"] < rare["effect"] < 1 < rare["ci_high"] < np.inf
    assert table["status"][2:4].to_list() == ["too few patients in a group"] * 2
    assert table["effect"][2:4].null_count() == 2
    by_type = run_enrichment_tests(labels, [3], traits[:, :1], (labels == 3).astype(int), CONFIG)
    assert by_type["status", "effect"].row(0) == (NO_CONTRAST_STATUS, None)


def test_each_level_is_tested_against_other_non_missing_levels():
    labels = np.arange(120) % 2
    strata = np.zeros(120, int)
    columns = {"grade": [*"aab", "c", None] * 24, "status": ["mutant", "wild type", "wild type"] * 40, "id": range(120)}
    groupings = pl.DataFrame(columns | {"unknown": [None] * 120}).cast(pl.String)
    table = run_categorical_enrichment_tests(labels, [0, 1], encode_categorical_variables(groupings), strata, CONFIG)
    assert table[6:]["target", "group", "n", "n_with_target", "status"].rows() == [
        ("grade", "a", 96, 48, "ok"),
        ("grade", "b", 96, 24, "ok"),
        ("grade", "c", 96, 24, "ok"),
        ("status", "mutant", 120, 40, "ok"),
        ("id", None, 120, 0, "too many groups"),
        ("unknown", None, 0, 0, "too few patients in a group"),
    ]
    empty_table = run_categorical_enrichment_tests(
        labels, [0, 1], CategoricalVariables([], np.empty((120, 0)), []), strata, CONFIG
    )
    assert (empty_table.height, empty_table.schema) == (0, table.schema)


@pytest.mark.parametrize(("types", "ratio"), [(1, 1), (3, 1), (1, 2.5), (3, 2.5)])
def test_enrichment_is_calibrated(types, ratio):
    rng = np.random.default_rng(0)
    strata = np.arange(600) % types
    labels = (rng.random(600) < 0.3 + 0.25 * strata).astype(int)
    odds = 0.3 * 3.0**strata * ratio**labels
    traits = (rng.random((600, 2000)) < (odds / (1 + odds))[:, None]).astype(float)
    table = run_enrichment_tests(labels, [1], traits, strata, CONFIG)
    assert ((table["ci_low"] < ratio) & (table["ci_high"] > ratio)).mean() == pytest.approx(0.95, abs=0.015)
    rejected = (table["p_value"] < 0.05).mean()
    assert rejected == pytest.approx(0.05, abs=0.015) if ratio == 1 else rejected > 0.9
