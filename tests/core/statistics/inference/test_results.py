"""Tests of multiple-testing correction, evidence tiers, detectable effects, designs and resampling."""

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from scipy.special import ndtr
from statsmodels.stats.multitest import multipletests

from histoatlas_core.statistics.association.rank_power import (
    compute_detectable_delta,
    compute_detectable_variance_explained,
    simulate_detectable_variance_explained,
)
from histoatlas_core.statistics.inference.config import AssociationConfig
from histoatlas_core.statistics.inference.evidence import assign_evidence_tier
from histoatlas_core.statistics.inference.resampling import StratifiedResampler
from histoatlas_core.statistics.inference.results import RESULT_SCHEMA, build_results_table
from tests.support.statistics_cohorts import build_test_design, simulate_patients


@given(st.lists(st.tuples(st.sampled_from("ab"), st.none() | st.sampled_from([0, 0.01]) | st.floats(0, 1)), min_size=1))
def test_family_correction_matches_statsmodels(rows):
    tests = pl.DataFrame(rows, {"target": pl.String, "p_value": pl.Float64}, orient="row").with_columns(
        status=pl.when(pl.col("p_value").is_null()).then(pl.lit("separation")).otherwise(pl.lit("ok")), effect=1.0
    )
    table = build_results_table(tests, "cox", ["target"], AssociationConfig())
    assert table.schema == RESULT_SCHEMA
    assert table["q_value"].is_null().equals(table["effect"].is_null())
    for family in table.filter(status="ok").partition_by("correction_family_id"):
        assert (family["n_tests_in_family"] == family.height).all()
        assert (family["q_value"] > 0).all()
        np.testing.assert_allclose(family["q_value"], multipletests(family["p_value"], method="fdr_bh")[1])


@pytest.mark.parametrize(
    ("name", "effect", "low", "high", "p", "q", "n", "tier"),
    [
        ("hazard_ratio", 1.5, 1.2, 2.3, 0.001, 0.009, 100, "strong"),
        ("hazard_ratio", 0.6, 0.5, 0.8, 0.001, 0.009, 100, "strong"),
        ("hazard_ratio", 1.5, 1.2, 2.4, 0.001, 0.009, 100, "moderate"),
        ("hazard_ratio", 1.5, 1.2, 2.3, 0.001, 0.01, 100, "moderate"),
        ("hazard_ratio", 1.5, 1.2, 2.3, 0.001, 0.009, 99, "moderate"),
        ("hazard_ratio", 1.17, 1.1, 1.3, 0.001, 0.001, 900, "suggestive"),
        ("odds_ratio", 3, 1.5, 6, 0.001, 0.001, 900, "suggestive"),
        ("hazard_ratio", 1.3, 0.9, 1.9, 0.2, 0.5, 900, "insufficient"),
        ("spearman_rho", -0.3, -0.4, -0.2, 0.001, 0.001, 100, "strong"),
        ("spearman_rho", 0.12, 0.05, 0.2, 0.001, 0.04, 50, "moderate"),
        ("cliffs_delta", 0.12, 0.05, 0.2, 0.001, 0.04, 50, "suggestive"),
        ("spearman_rho", 0.2, 0.01, 0.4, 0.04, 0.9, 30, "suggestive"),
        ("spearman_rho", 0.2, -0.01, 0.4, 0.06, 0.09, 30, "suggestive"),
        ("spearman_rho", 0.9, 0.8, 0.95, 0.001, 0.001, 29, "insufficient"),
        ("rmst_difference_days", -300, -400, -200, 0.001, 0.001, 100, "strong"),
        ("rmst_difference_days", 99, 50, 150, 0.001, 0.001, 100, "suggestive"),
        ("partial_eta_squared", 0.06, 0.02, 0.1, 0.001, 0.001, 100, "strong"),
        ("epsilon_squared", 0.02, 0.001, 0.1, 0.04, 0.5, 100, "suggestive"),
        ("partial_eta_squared", 0.02, 0.001, 0.1, 0.3, 0.5, 100, "insufficient"),
        ("spearman_rho", None, None, None, None, None, 100, "insufficient"),
    ],
)
def test_evidence_tier_follows_thresholds(name, effect, low, high, p, q, n, tier):
    schema = dict.fromkeys(("effect", "ci_low", "ci_high", "p_value", "q_value", "n"), pl.Float64)
    row = pl.DataFrame([(effect, low, high, p, q, n)], schema, orient="row").with_columns(effect_name=pl.lit(name))
    assert row.select(assign_evidence_tier(AssociationConfig(), horizon_days=1000.0)).item() == tier


def simulate_power(sizes, step, test):
    rng = np.random.default_rng(0)
    return (
        test(*(rng.normal(step * index, 1, (2000, size)) for index, size in enumerate(sizes)), axis=1).pvalue < 0.05
    ).mean()


@pytest.mark.parametrize("sizes", [(5, 25), (15, 15), (5, 200), (20, 200), (100, 100)])
def test_detectable_delta_has_80_percent_power(sizes):
    (delta,) = compute_detectable_delta(sum(sizes), np.array([np.prod(sizes) / sum(sizes) ** 2]), AssociationConfig())
    assert simulate_power(sizes, np.sqrt(2) * stats.norm.ppf((1 + delta) / 2), stats.mannwhitneyu) == pytest.approx(
        0.8, abs=0.03
    )


@pytest.mark.parametrize("sizes", [(10, 10, 10), (5,) * 6, (5, 5, 60), (34, 34, 34), (20,) * 6, (5, 10, 200)])
def test_detectable_variance_fraction_has_80_percent_power(sizes):
    n = sum(sizes)
    k = len(sizes)
    weights = np.array(sizes) / sum(sizes)
    variance_fraction = (
        simulate_detectable_variance_explained(sizes, AssociationConfig())
        if n < 100
        else compute_detectable_variance_explained(k - 1, n - k, AssociationConfig())
    )
    steps = np.linspace(0, 2, 1000)
    mean_ranks = ndtr(steps[:, None, None] * np.subtract.outer(range(k), range(k)) / np.sqrt(2)) @ weights
    step = np.interp(variance_fraction, 12 * (mean_ranks - 0.5) ** 2 @ weights, steps)
    assert simulate_power(sizes, step, stats.kruskal) == pytest.approx(0.8, abs=0.04)


def test_resamples_are_uniform_within_strata_and_independent_of_chunking():
    resampler = StratifiedResampler(np.array([0, 0, 0, 0, 1, 2, 2]), seed=7)
    permutations = resampler.draw_permutations(24_000)
    counts = resampler.draw_bootstrap_counts(24_000)
    assert (np.sort(permutations[:, :4]) == range(4)).all()
    assert (permutations[:, 4] == 4).all()
    assert (np.add.reduceat(counts, [0, 4, 5], axis=1) == [4, 1, 2]).all()
    frequencies = np.unique(permutations, axis=0, return_counts=True)[1]
    assert len(frequencies) == 48
    assert stats.chisquare(frequencies).pvalue > 0.01
    assert stats.chisquare(np.bincount(counts[:, 0]), 24_000 * stats.binom.pmf(range(5), 4, 0.25)).pvalue > 0.01
    np.testing.assert_array_equal(resampler.draw_permutations(5, first=100), permutations[100:105])
    np.testing.assert_array_equal(resampler.draw_bootstrap_counts(5, first=100), counts[100:105])


def test_unusable_covariates_are_dropped_per_cancer_type():
    index = pl.int_range(200)
    in_a = pl.col("cancer_type") == "A"
    patients = simulate_patients(200, 2).with_columns(
        stage=pl.when(~in_a | (index % 10 == 0), index != 1).then("stage"),
        sex=pl.when(in_a).then(pl.lit("male")).otherwise("sex"),
    )
    single_type = build_test_design(patients.filter(in_a), "full")
    assert (single_type.covariates, len(single_type.row_indices)) == (
        ("age", "purity", "site"),
        patients.filter(in_a).height,
    )
    pooled = build_test_design(patients, "full")
    assert pooled.covariates == ("age", "sex", "stage", "purity", "site")
    assert set(range(200)) - set(pooled.row_indices) == {1}  # unstaged in the type that has stages
    assert pooled.matrix.shape == (199, 6)
    assert not np.ptp(pooled.matrix[pooled.cancer_type_codes == 0, 1:5], axis=0).any()


def test_small_sites_are_merged_within_cancer_type():
    sites = ["big"] * 10 + ["small"] * 9 + ["tiny", None]
    patients = simulate_patients(42).with_columns(
        site=pl.Series(sites * 2), cancer_type=pl.Series(["A"] * 21 + ["B"] * 21)
    )
    assert np.bincount(build_test_design(patients, "full").strata).tolist() == [10] * 4


def test_horizon_depends_on_cancer_type():
    assert [AssociationConfig().get_horizon_days(name) for name in ("LUSC", "tcga-paad", "PRAD", "PANCAN")] == [
        1095,
        730,
        1825,
        1095,
    ]
