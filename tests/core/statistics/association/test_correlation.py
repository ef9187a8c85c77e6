"""Tests of Spearman and partial Spearman correlation against SciPy, statsmodels and reference loops."""

import numpy as np
import polars as pl
import pytest
import statsmodels.api as sm
from polars.testing import assert_frame_equal
from scipy import stats

from histoatlas_core.statistics.association.correlation import run_spearman_tests
from histoatlas_core.statistics.inference import batches
from histoatlas_core.statistics.inference.config import AssociationConfig
from histoatlas_core.statistics.inference.resampling import StratifiedResampler
from histoatlas_core.statistics.inference.results import build_results_table
from histoatlas_core.statistics.linear import model as linear
from tests.support.statistics_cohorts import (
    FAST_CONFIG,
    add_missing_values,
    build_nuisance_matrix,
    build_test_design,
    compute_residuals,
    get_bootstrap_rows,
    rank_within_types,
    simulate_patients,
)


def run_correlation_tests(x, y, design, config=FAST_CONFIG, threads=1):
    return run_spearman_tests(x, y, [f"t{index}" for index in range(y.shape[1])], design, config, threads)


def simulate_tied_columns(rng, n, count):
    return (rng.normal(size=(n, count)) + np.linspace(0, 1, n)[:, None]).round(1)


def test_spearman_matches_scipy_with_ties_and_missing_values():
    rng = np.random.default_rng(0)
    x = add_missing_values(rng, simulate_tied_columns(rng, 90, 3))
    y = add_missing_values(rng, simulate_tied_columns(rng, 90, 4))
    actual = run_correlation_tests(x, y, build_test_design(simulate_patients(90), "unadjusted"))
    for row, (feature, target) in zip(actual.iter_rows(named=True), np.ndindex(3, 4), strict=True):
        is_complete = np.isfinite(x[:, feature] + y[:, target])
        expected = stats.spearmanr(x[is_complete, feature], y[is_complete, target])
        assert (row["n"], row["effect"], row["p_analytic"]) == pytest.approx((is_complete.sum(), *expected), rel=1e-9)
        assert row["mdes"] == pytest.approx(np.tanh(2.8016 / np.sqrt(is_complete.sum() - 3)), rel=1e-4)


@pytest.mark.parametrize(
    ("model", "types", "features", "targets"), [("unadjusted", 1, 2, 3), ("minimal", 2, 5, 1), ("full", 3, 1, 2)]
)
def test_estimates_and_resamples_match_reference_loop(model, types, features, targets):
    rng = np.random.default_rng(1)
    design = build_test_design(simulate_patients(150, types), model)
    x = simulate_tied_columns(rng, 150, features)
    y = simulate_tied_columns(rng, 150, targets)
    actual = run_correlation_tests(x, y, design)
    x = x[design.row_indices]
    y = y[design.row_indices]
    covariates = build_nuisance_matrix(design)

    def compute_rank_residuals(rows):
        return [
            compute_residuals(
                rank_within_types(matrix[rows], design.cancer_type_codes[rows]), build_nuisance_matrix(design, rows)
            )
            for matrix in (x, y)
        ]

    def compute_correlations(left, right):
        return np.corrcoef(left.T, right.T)[:features, features:].ravel()

    left, right = compute_rank_residuals(slice(None))
    observed = compute_correlations(left, right)
    shuffles = StratifiedResampler(design.strata, FAST_CONFIG.seed).draw_permutations(203)
    null = np.array([compute_correlations(compute_residuals(left[order], covariates), right) for order in shuffles])
    samples = [
        compute_correlations(*compute_rank_residuals(rows))
        for rows in get_bootstrap_rows(design.cancer_type_codes, FAST_CONFIG)
    ]
    np.testing.assert_allclose(actual["effect"], observed, atol=1e-10)
    np.testing.assert_allclose(actual["p_value"], ((abs(null) >= abs(observed) - 2e-6).sum(axis=0) + 1) / 204)
    np.testing.assert_allclose(actual["ci_low", "ci_high"], np.percentile(samples, [2.5, 97.5], axis=0).T, atol=2e-5)
    fit = sm.OLS(
        rank_within_types(x, design.cancer_type_codes)[:, 0],
        np.c_[rank_within_types(y, design.cancer_type_codes)[:, 0], covariates],
    ).fit()
    assert actual["p_analytic"][0] == pytest.approx(fit.pvalues[0], rel=1e-8)


def test_results_are_independent_of_row_order_threads_and_tiling(monkeypatch):
    rng = np.random.default_rng(2)
    patients = simulate_patients(120, 2)
    x = simulate_tied_columns(rng, 120, 9)
    y = simulate_tied_columns(rng, 120, 40)
    design = build_test_design(patients, "full")
    order = rng.permutation(120)
    expected = run_correlation_tests(x, y, design)
    assert_frame_equal(
        run_correlation_tests(x[order], y[order], build_test_design(patients[order], "full")),
        expected,
        check_exact=True,
    )
    assert_frame_equal(run_correlation_tests(x[:, :1], y[:, :7], design), expected[:7], rel_tol=1e-6)
    other = run_correlation_tests(x, y, design, FAST_CONFIG.model_copy(update={"seed": 1}))
    assert other["effect"].equals(expected["effect"])
    assert not other["p_value"].equals(expected["p_value"])
    monkeypatch.setattr(linear, "_MIN_SIZE_FOR_THREADS", 0)
    assert_frame_equal(run_correlation_tests(x, y, design, threads=3), expected, check_exact=True)
    monkeypatch.setattr(batches, "_TILE_TESTS", 30)
    assert_frame_equal(run_correlation_tests(x, y, design), expected, rel_tol=1e-6)


def test_single_effect_among_5000_tests_gets_additional_permutations():
    rng = np.random.default_rng(3)
    x = rng.normal(size=(200, 20))
    y = rng.normal(size=(200, 250))
    y[:, 0] += x[:, 0]
    tests = run_correlation_tests(x, y, build_test_design(simulate_patients(200), "minimal"), AssociationConfig())
    table = build_results_table(tests, "spearman", [], AssociationConfig())
    assert table["evidence"][0] == "strong"
    assert 0 < table["p_value"][0] < table["q_value"][0] < 0.01
    assert table["p_analytic"][0] < 1e-20
    assert (table["q_value"][1:] > 0.05).all()
    assert (table["permutations"] > 5000).sum() < 20


def test_composed_permutations_match_analytic_p_value():
    rng = np.random.default_rng(4)
    x, noise = rng.normal(size=(2, 300, 1))
    design = build_test_design(simulate_patients(300), "full")
    model = linear.LinearModel(x, noise + 0.17 * x, design)
    exceedances = model.count_exceedances(
        StratifiedResampler(design.strata, 0, 1), 700, StratifiedResampler(design.strata, 0, 2).draw_permutations(700)
    ).sum()
    assert 1e-4 < model.compute_analytic_p_values()[0, 0] < 0.05
    assert exceedances / 700**2 == pytest.approx(model.compute_analytic_p_values()[0, 0], rel=0.15)


def test_untestable_inputs_get_status():
    rng = np.random.default_rng(5)
    patients = simulate_patients(80)
    noise = rng.normal(size=(80, 2))
    x = np.c_[noise[:, 0], np.ones(80), np.where(np.arange(80) < 29, noise[:, 0], np.nan), np.full(80, np.nan)]
    y = np.c_[noise[:, 1], np.zeros(80), (patients["site"] == "west").to_numpy()]
    actual = run_correlation_tests(x, y, build_test_design(patients, "full"))
    expected = ["ok", "constant target", "determined by the covariates", *["constant feature"] * 3]
    assert actual["status"].to_list() == expected + ["too few patients"] * 6
    assert actual["n"].to_list() == [80] * 6 + [29] * 3 + [0] * 3
    assert actual[1:].select(pl.all_horizontal(pl.col("effect", "ci_low", "p_value").is_null()).all()).item()


def test_covariate_is_not_adjusted_for_itself():
    rng = np.random.default_rng(6)
    patients = simulate_patients(100)
    purity = patients["purity"].to_numpy()
    x = purity[:, None] + rng.normal(0, 0.1, (100, 1))
    y = np.c_[100 * (1 - purity), rng.normal(size=(100, 2))]
    actual = run_spearman_tests(
        x, y, ["stroma_percent", "Age", "other"], build_test_design(patients, "full"), FAST_CONFIG
    )
    expected = ["age, sex, stage, site", "sex, stage, purity, site", "age, sex, stage, purity, site"]
    assert actual["covariates"].to_list() == expected
    assert actual["effect"][0] < -0.8
