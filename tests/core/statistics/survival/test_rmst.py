"""Tests of Kaplan-Meier curves and restricted means against lifelines, statsmodels and reference loops."""

import numpy as np
import pytest
import statsmodels.api as sm
from lifelines import KaplanMeierFitter
from lifelines.datasets import load_waltons
from lifelines.utils import restricted_mean_survival_time
from polars.testing import assert_frame_equal

from histoatlas_core.statistics.inference.config import AssociationConfig
from histoatlas_core.statistics.inference.resampling import StratifiedResampler
from histoatlas_core.statistics.survival.kaplan_meier import compute_pseudo_values, compute_restricted_means
from histoatlas_core.statistics.survival.quantile_groups import build_quantile_curves
from histoatlas_core.statistics.survival.rmst import run_rmst_tests
from tests.support.statistics_cohorts import (
    FAST_CONFIG,
    add_missing_values,
    build_nuisance_matrix,
    build_test_design,
    compute_residuals,
    compute_two_group_interval,
    get_bootstrap_rows,
    simulate_patients,
    simulate_survival,
)


def compute_reference_rmst(time, events, horizon):
    """Compute the restricted mean and Irwin's variance directly from their definitions."""
    times = np.unique(time[(events == 1) & (time < horizon)])
    at_risk = (time >= times[:, None]).sum(axis=1)
    deaths = ((time == times[:, None]) * events).sum(axis=1)
    pieces = np.append(1, np.cumprod(1 - deaths / at_risk)) * np.diff([0, *times, horizon])
    terms = (
        d / (n * (n - d)) * pieces[j + 1 :].sum() ** 2
        for j, (n, d) in enumerate(zip(at_risk, deaths, strict=True))
        if n > d
    )
    return pieces.sum(), sum(terms)


def test_restricted_mean_matches_waltons_reference_values():
    table = load_waltons()
    members = (table["group"] == "miR-137").to_numpy()[:, None]
    mean, variance = compute_restricted_means(
        table["T"].to_numpy(), table["E"].to_numpy() == 1, members, np.array([10.0])
    )
    assert (mean[0], np.sqrt(variance[0])) == pytest.approx((9.794, 0.123), abs=5e-4)


@pytest.mark.parametrize("horizon", [700, 5000])
def test_unadjusted_rmst_matches_lifelines_and_reference_loop(horizon):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(70, 2)).round(1)
    time, events = simulate_survival(rng, 0.3 * x[:, 0], step_days=50)
    time[:2] = 0
    x[:, 1] = add_missing_values(rng, x[:, 1])
    actual = run_rmst_tests(
        x, time, events, build_test_design(simulate_patients(70), "unadjusted"), horizon, FAST_CONFIG
    )
    for row, values in zip(actual.iter_rows(named=True), x.T, strict=True):
        order = [index for index in np.lexsort((events, -time)) if np.isfinite(values[index])]
        t = time[order]
        e = events[order]
        high = values[order] > np.nanmedian(values)
        limit = min(horizon, t[high].max(), t[~high].max())
        strata = np.zeros(len(t), int)

        def compute_contrast(t, e, high, limit=limit):
            (high_mean, variance), (low_mean, other_variance) = (
                compute_reference_rmst(t[arm], e[arm], limit) for arm in (high, ~high)
            )
            return high_mean - low_mean, np.sqrt(variance + other_variance)

        means = [restricted_mean_survival_time(KaplanMeierFitter().fit(t[arm], e[arm]), limit) for arm in (high, ~high)]
        assert (row["n"], row["n_group"], row["horizon_days"]) == (len(t), high.sum(), limit)
        assert row["effect"] == pytest.approx(means[0] - means[1])
        assert row["standard_error_days"] == pytest.approx(compute_contrast(t, e, high)[1])
        null = np.array(
            [
                np.divide(*compute_contrast(t, e, high[p]))
                for p in StratifiedResampler(strata, FAST_CONFIG.seed).draw_permutations(203)
            ]
        )
        assert row["p_value"] == pytest.approx(
            ((abs(null) >= abs(np.divide(*compute_contrast(t, e, high)))).sum() + 1) / 204
        )
        samples = [
            compute_contrast(t[rows], e[rows], high[rows])[0] for rows in get_bootstrap_rows(strata, FAST_CONFIG)
        ]
        assert [row["ci_low"], row["ci_high"]] == pytest.approx(compute_two_group_interval(samples, high), abs=0.01)


@pytest.mark.parametrize("last_event", [0, 1])
@pytest.mark.parametrize("horizon", [600, 9000])
def test_pseudo_values_match_jackknife(horizon, last_event):
    time, events = simulate_survival(np.random.default_rng(1), np.zeros(40), step_days=100)
    time[:3], events[:3] = (0, 0, 4000), (0, 1, last_event)
    leave_one_out = [
        compute_reference_rmst(np.delete(time, index), np.delete(events, index), horizon)[0] for index in range(40)
    ]
    expected = 40 * compute_reference_rmst(time, events, horizon)[0] - 39 * np.array(leave_one_out)
    np.testing.assert_allclose(compute_pseudo_values(time, events == 1, horizon), expected, atol=1e-8)


@pytest.mark.parametrize(("model", "types"), [("unadjusted", 2), ("minimal", 1), ("full", 2)])
def test_adjusted_and_pooled_rmst_match_statsmodels_and_reference_loop(model, types):
    rng = np.random.default_rng(2)
    patients = simulate_patients(160, types)
    design = build_test_design(patients, model)
    x = rng.normal(size=160) + 4 * (patients["cancer_type"] == "A").to_numpy()
    time, events = simulate_survival(rng, 0.2 * x, step_days=20)
    row = run_rmst_tests(x[:, None], time, events, design, 1095, FAST_CONFIG).row(0, named=True)
    x = x[design.row_indices]
    time = time[design.row_indices]
    events = events[design.row_indices]
    type_masks = [design.cancer_type_codes == code for code in range(types)]
    high = np.concatenate([x[rows] > np.median(x[rows]) for rows in type_masks]) * 1.0
    values = np.concatenate([compute_pseudo_values(time[rows], events[rows] == 1, 1095) for rows in type_masks])
    covariates = build_nuisance_matrix(design, ranked=False)
    fit = sm.OLS(values, np.c_[high, covariates]).fit(cov_type="HC1")
    assert (row["effect"], row["standard_error_days"], row["p_analytic"]) == pytest.approx(
        (fit.params[0], fit.bse[0], fit.pvalues[0])
    )
    permutations = np.vstack(
        [np.arange(160), StratifiedResampler(design.strata, FAST_CONFIG.seed).draw_permutations(203)]
    )
    terms = compute_residuals(high, covariates) * compute_residuals(values, covariates)[permutations]
    scores = abs(terms.sum(axis=1)) / np.sqrt((terms**2).sum(axis=1))
    scores[0] *= np.sqrt(fit.df_resid + 1) / np.sqrt(160 - len(set(design.strata)))
    assert row["p_value"] == pytest.approx((scores >= scores[0]).mean())
    slopes = [
        np.linalg.lstsq(np.c_[high, covariates][rows], values[rows])[0][0]
        for rows in get_bootstrap_rows(design.cancer_type_codes, FAST_CONFIG)
    ]
    assert [row["ci_low"], row["ci_high"]] == pytest.approx(compute_two_group_interval(slopes, high), abs=0.01)


@pytest.mark.parametrize("model", ["unadjusted", "full"])
def test_additional_permutations_are_independent_of_threads_and_row_order(model):
    rng = np.random.default_rng(3)
    patients = simulate_patients(200)
    x = rng.normal(size=(200, 40))
    order = rng.permutation(200)
    time, events = simulate_survival(rng, 1.5 * x[:, 20], step_days=30)
    config = AssociationConfig(permutations=600, bootstraps=300)
    actual = run_rmst_tests(x, time, events, build_test_design(patients, model), 1095, config)
    assert actual["p_value"][20] * 40 < 0.01
    assert actual["effect"][20] < -400
    shuffled = run_rmst_tests(
        x[order], time[order], events[order], build_test_design(patients[order], model), 1095, config, threads=2
    )
    assert_frame_equal(shuffled, actual, check_exact=True)


def test_pooled_estimate_does_not_extrapolate_short_follow_up():
    rng = np.random.default_rng(6)
    patients = simulate_patients(340).with_columns(cancer_type=np.array(["long"] * 300 + ["short"] * 40))
    x = rng.normal(size=(340, 1))
    time, events = simulate_survival(rng, np.zeros(340), np.r_[[3000] * 300, [200] * 40])
    time[-1], effects = 201, []
    for last_event in (0, 1):
        events[-1] = last_event
        effects.append(
            run_rmst_tests(x, time, events, build_test_design(patients, "unadjusted"), 1095, FAST_CONFIG)["effect"][0]
        )
    assert effects[0] == pytest.approx(effects[1])


def test_untestable_inputs_get_status():
    rng = np.random.default_rng(4)
    index = np.arange(60)
    time, events = simulate_survival(rng, np.zeros(60))
    x = np.c_[np.ones(60), index < 4, np.where(index < 19, index, np.nan), index]
    design = build_test_design(simulate_patients(60), "minimal")
    actual = run_rmst_tests(x, time, events, design, 1095, FAST_CONFIG)
    assert actual["status"].to_list() == ["constant feature", "too few patients in a group", "too few patients", "ok"]
    assert actual["effect"].is_null().to_list() == [True, True, True, False]
    assert run_rmst_tests(x, time, events * (time > 1095), design, 1095, FAST_CONFIG)["status"][3] == "too few events"
    assert run_rmst_tests(x, time * np.nan, events, design, 1095, FAST_CONFIG)["n"].to_list() == [0] * 4


def test_curves_match_lifelines_and_split_within_cancer_type():
    rng = np.random.default_rng(5)
    patients = simulate_patients(120, 2)
    in_a = (patients["cancer_type"] == "A").to_numpy()
    x = add_missing_values(rng, rng.normal(size=120) + 10 * in_a)
    time, events = simulate_survival(rng, np.zeros(120), step_days=100)
    curves = build_quantile_curves(np.c_[x * np.nan, x], time, events, build_test_design(patients, "unadjusted"))
    assert curves["column", "group"].rows() == [(1, group) for group in ("low", "high", "Q1", "Q2", "Q3", "Q4")]
    top = x > np.where(in_a, np.nanquantile(x[in_a], 0.75), np.nanquantile(x[~in_a], 0.75))
    fit = KaplanMeierFitter().fit(time[top], events[top])
    curve = curves.row(-1, named=True)
    assert curve["n"] == top.sum()
    np.testing.assert_allclose(curve["survival"], fit.predict(curve["time_days"]), atol=1e-6)
    actual = np.array([curve[name] for name in ("at_risk", "events", "censored")]).T
    np.testing.assert_array_equal(actual, fit.event_table[["at_risk", "observed", "censored"]].iloc[1:])
