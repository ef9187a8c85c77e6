"""Tests of the batched Cox model against lifelines."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from lifelines import CoxPHFitter
from lifelines.statistics import proportional_hazard_test

from histoatlas_core.cohort.covariates import MODEL_COVARIATES
from histoatlas_core.statistics.inference.config import AssociationConfig
from histoatlas_core.statistics.survival.cox import run_cox_tests
from tests.support.statistics_cohorts import add_missing_values, build_test_design, simulate_patients, simulate_survival


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("model", "types"), [("unadjusted", 1), ("minimal", 2), ("full", 1), ("full", 2)])
def test_cox_matches_lifelines_with_ties_strata_and_missing_values(model, types):
    rng = np.random.default_rng(1)
    patients = simulate_patients(240, types).with_columns(age=pl.when(pl.int_range(240) % 17 > 0).then("age"))
    features = rng.normal(size=(240, 2)) * np.where(patients["cancer_type"] == "A", 1, 5)[:, None]
    time, events = simulate_survival(rng, 0.3 * features[:, 0], step_days=60)
    features = add_missing_values(rng, features)
    time = add_missing_values(rng, time)
    actual = run_cox_tests(features, time, events, build_test_design(patients, model), AssociationConfig())
    for row, values in zip(actual.iter_rows(named=True), features.T, strict=True):
        table = (
            patients.select("cancer_type", *MODEL_COVARIATES[model])
            .to_pandas()
            .assign(x=values, t=time, e=events)
            .dropna()
        )
        table["x"] = table.groupby("cancer_type")["x"].transform(lambda x: (x - x.mean()) / x.std())
        table = pd.get_dummies(table, columns=[c for c in ("sex", "stage") if c in table], drop_first=True, dtype=float)
        strata = [name for name in ("cancer_type", "site") if name in table]
        fit = CoxPHFitter().fit(table, "t", "e", strata=strata, fit_options={"precision": 1e-12, "r_precision": 1e-16})
        expected = fit.summary.loc["x", ["exp(coef)", "exp(coef) lower 95%", "exp(coef) upper 95%", "p"]]
        assert (row["n"], row["n_events"]) == (len(table), table["e"].sum())
        assert [row[name] for name in ("effect", "ci_low", "ci_high", "p_value")] == pytest.approx(list(expected), 1e-5)
        assert row["ph_p_value"] == pytest.approx(
            proportional_hazard_test(fit, table, "km").summary.loc["x", "p"], 1e-5
        )


def test_failed_fit_has_status_and_no_estimate():
    rng = np.random.default_rng(2)
    patients = simulate_patients(120)
    time, events = simulate_survival(rng, np.zeros(120))
    time += rng.random(120)
    mostly_missing = np.where(np.arange(120) < 29, rng.normal(size=120), np.nan)
    by_site = (patients["site"] == "west").to_numpy()
    columns = [np.full(120, 0.1), -time, events, by_site, mostly_missing, rng.normal(size=120)]
    actual = run_cox_tests(
        np.column_stack(columns), time, events, build_test_design(patients, "full"), AssociationConfig()
    )
    assert actual["status"].to_list() == [
        "constant feature",
        "separation",
        "separation",
        "determined by the covariates",
        "too few patients",
        "ok",
    ]
    assert actual["effect"].is_null().to_list() == [True] * 5 + [False]

    noise = columns[-1][:, None]
    for stage in ("I", "IV"):
        censored_events = np.where(patients["stage"] == stage, 0.0, events)
        row = run_cox_tests(noise, time, censored_events, build_test_design(patients, "full"), AssociationConfig()).row(
            0, named=True
        )
        assert (row["status"], row["effect"], row["ph_flag"]) == ("separation by a covariate", None, None)
    few_events = events * (events.cumsum() < 10)
    assert (
        run_cox_tests(noise, time, few_events, build_test_design(patients, "full"), AssociationConfig())["status"][0]
        == "too few events"
    )


def test_standard_error_is_inflated_only_in_small_adjusted_models():
    rng = np.random.default_rng(5)
    for model, n, factor in [("unadjusted", 30, 1), ("minimal", 36, 1), ("full", 84, 1), ("full", 42, 1.25**0.5)]:
        arguments = (
            rng.normal(size=(n, 1)),
            *simulate_survival(rng, np.zeros(n)),
            build_test_design(simulate_patients(n), model),
        )
        actual, wald = (
            run_cox_tests(*arguments, config)
            for config in (AssociationConfig(), AssociationConfig(wald_patients_per_term=0))
        )
        assert (actual["effect"][0], actual["error_factor"][0]) == (wald["effect"][0], pytest.approx(factor))
        assert (actual["ci_high"] / actual["ci_low"])[0] == pytest.approx(
            (wald["ci_high"] / wald["ci_low"])[0] ** factor
        )


def test_crossing_hazards_fail_proportional_hazards_test():
    rng = np.random.default_rng(3)
    group = np.arange(300) % 2.0
    time = 500 * rng.weibull(np.where(group, 0.6, 3))
    actual = run_cox_tests(
        group[:, None], time, np.ones(300), build_test_design(simulate_patients(300), "unadjusted"), AssociationConfig()
    )
    assert actual["ph_flag"][0] == "fail"


def test_per_unit_hazard_ratio_is_consistent_with_per_sd():
    rng = np.random.default_rng(4)
    group = (np.arange(200) % 4 == 0) * 1.0
    arguments = (
        group[:, None],
        *simulate_survival(rng, group),
        build_test_design(simulate_patients(200), "minimal"),
        AssociationConfig(),
    )
    per_sd = run_cox_tests(*arguments)
    per_unit = run_cox_tests(*arguments, per_sd=False)
    assert per_unit["effect"][0] ** group.std(ddof=1) == pytest.approx(per_sd["effect"][0])
    assert per_unit["mdes"][0] == pytest.approx(np.exp(2.8016 / np.sqrt(per_unit["n_events"][0] * 3 / 16)), 1e-4)
