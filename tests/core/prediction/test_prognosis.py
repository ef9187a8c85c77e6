"""Tests of the prognostic models and cutpoints, against reference implementations and for data leakage."""

from dataclasses import replace

import numpy as np
import pandas as pd
import polars as pl
import pytest
from polars.testing import assert_frame_equal
from scipy import stats

from histoatlas_core.prediction.prognosis import elastic_net, refit
from histoatlas_core.prediction.prognosis.analysis import PrognosisCohort, compute_prognosis_tables
from histoatlas_core.prediction.prognosis.associations import run_clinical_tests, run_roc_tests
from histoatlas_core.prediction.prognosis.config import PrognosisConfig
from histoatlas_core.prediction.prognosis.cutpoints import CutpointSearch, compute_log_rank_scores, run_cutpoint_tests
from histoatlas_core.prediction.prognosis.elastic_net import ElasticNetProblem
from histoatlas_core.prediction.prognosis.metrics import compare_risk_scores
from histoatlas_core.prediction.prognosis.models import fit_prognostic_model
from histoatlas_core.prediction.prognosis.outcomes import Outcome, build_clinical_terms, split_dataset
from histoatlas_core.prediction.prognosis.refit import fit_unpenalized_model
from histoatlas_core.statistics.inference.config import AssociationConfig
from histoatlas_core.statistics.survival.cox import run_cox_tests
from tests.support.prognosis_cohorts import simulate_cohort
from tests.support.statistics_cohorts import build_test_design, simulate_patients

CONFIG = AssociationConfig(bootstraps=200, permutations=1000, max_permutations=4000)
FAST_PROGNOSIS_CONFIG = PrognosisConfig(l1_ratios=(0.0, 1.0), folds=3)


def build_dataset(patients, features, target, external=0):
    return split_dataset(patients, features, np.arange(patients.height) < external, target, 0.3, CONFIG.seed)


def fit_model(dataset, prognosis_config=FAST_PROGNOSIS_CONFIG):
    return fit_prognostic_model(dataset, 0.5, 700, prognosis_config, CONFIG)


def simulate_terms_and_outcome(target):
    dataset = build_dataset(*simulate_cohort(150, 5, seed=0, effect=0.7), target)
    terms = dataset.features.to_numpy().T + dataset.features["f1"].to_numpy()
    return (terms - terms.mean(axis=1)[:, None]) / terms.std(axis=1, ddof=1)[:, None], dataset.outcome


def fit_lifelines_cox(terms, outcome, **options):
    from lifelines import CoxPHFitter

    frame = pd.DataFrame(terms.T).assign(time=outcome.time_days, event=outcome.events)
    return CoxPHFitter(**options).fit(frame, "time", "event")


@pytest.mark.parametrize("ratio", [0.0, 0.5])
def test_penalized_cox_matches_lifelines(ratio):
    terms, outcome = simulate_terms_and_outcome("os")
    problem = ElasticNetProblem(np.vstack([np.ones(150), terms]), outcome, clinical_count=0)
    actual = problem.fit_coefficients(0.08, ratio).coefficients[1:]
    np.testing.assert_allclose(
        actual, fit_lifelines_cox(terms, outcome, penalizer=0.08, l1_ratio=ratio).params_, atol=2e-3
    )
    assert (actual == 0).any() == (ratio > 0)


@pytest.mark.parametrize("ratio", [0.3, 1.0])
def test_penalized_logistic_matches_scikit_learn(ratio):
    from sklearn.linear_model import LogisticRegression

    terms, outcome = simulate_terms_and_outcome("n_stage")
    problem = ElasticNetProblem(np.vstack([np.ones(150), terms]), outcome, clinical_count=0)
    actual = problem.fit_coefficients(0.02, ratio).coefficients
    expected = LogisticRegression(alpha=0.02 * 150, l1_ratio=ratio, solver="saga", tol=1e-8, max_iter=5000)
    expected.fit(terms.T, outcome.events)
    np.testing.assert_allclose(actual, [*expected.intercept_, *expected.coef_[0]], atol=2e-4)


@pytest.mark.parametrize("target", ["os", "n_stage"])
def test_metrics_report_whether_elastic_net_converged(target, monkeypatch):
    patients, features = simulate_cohort(100, 3, seed=0, effect=1.0)
    dataset = build_dataset(patients, features, target)
    assert fit_model(dataset).metrics["converged"].to_list() == [True, True]
    assert fit_model(build_dataset(patients[:20], features[:20], target)).metrics["converged"].to_list() == [None, None]
    monkeypatch.setattr(elastic_net, "_MAX_ITERATIONS", 1)
    assert fit_model(dataset).metrics["converged"].to_list() == [False, False]


@pytest.mark.parametrize("target", ["os", "n_stage"])
def test_refit_reports_iteration_limit(target, monkeypatch):
    monkeypatch.setattr(refit, "_MAX_ITERATIONS", 2)
    table = fit_unpenalized_model(*simulate_terms_and_outcome(target), CONFIG)
    assert set(table["status", "effect"].rows()) == {("no convergence", None)}


@pytest.mark.parametrize("seed", [0, 5, 10])
def test_cox_refit_matches_batched_solver_on_rare_term_with_large_effect(seed):
    """With its default options, lifelines diverges on each of these data sets."""
    is_carrier, events = (np.arange(60) < 3).astype(float), np.ones(60)
    time_days = np.random.default_rng(seed).exponential(np.exp(-3 * is_carrier))
    design = build_test_design(simulate_patients(60), "unadjusted")
    expected = run_cox_tests(is_carrier[:, None], time_days, events, design, CONFIG, per_sd=False)
    actual = fit_unpenalized_model(is_carrier[None], Outcome(events == 1, time_days), CONFIG)
    assert actual["status"].item() == "ok"
    np.testing.assert_allclose(actual[:, :4], expected[actual.columns[:4]], rtol=1e-3)


def test_refit_table_matches_library_summaries():
    from statsmodels.discrete.discrete_model import Logit

    terms, outcome = simulate_terms_and_outcome("os")
    expected = fit_lifelines_cox(terms, outcome).summary[
        ["exp(coef)", "exp(coef) lower 95%", "exp(coef) upper 95%", "p"]
    ]
    np.testing.assert_allclose(fit_unpenalized_model(terms, outcome, CONFIG)[:, :4], expected, rtol=1e-3)
    terms, outcome = simulate_terms_and_outcome("n_stage")
    fit = Logit(outcome.events, np.vstack([np.ones(150), terms]).T).fit(disp=False)
    expected = np.column_stack([np.exp(fit.params), np.exp(fit.conf_int()), fit.pvalues])[1:]
    np.testing.assert_allclose(fit_unpenalized_model(terms, outcome, CONFIG)[:, :4], expected, rtol=1e-4)


@pytest.mark.parametrize("target", ["os", "n_stage"])
def test_refit_reports_collinear_and_separated_terms(target):
    terms, outcome = simulate_terms_and_outcome(target)
    event_free_group = ~outcome.events & (np.arange(150) % 4 == 0)
    table = fit_unpenalized_model(np.vstack([terms[:2], terms[0] - terms[1], event_free_group]), outcome, CONFIG)
    assert table["status"].to_list() == ["ok", "ok", "determined by the covariates", "separation"]
    assert table["effect"].is_null().to_list() == [False, False, True, True]


def test_refit_with_too_few_events_per_term_has_no_estimate():
    terms, outcome = simulate_terms_and_outcome("os")
    rows = outcome.events.cumsum() < 2 * len(terms)
    assert outcome.select_rows(rows).is_scorable
    table = fit_unpenalized_model(terms[:, rows], outcome.select_rows(rows), CONFIG)
    assert set(table["status", "effect"].rows()) == {("too few events", None)}


def test_survival_metrics_match_concordance_index_and_auc():
    from lifelines.utils import concordance_index
    from sklearn.metrics import roc_auc_score

    terms, outcome = simulate_terms_and_outcome("os")
    scores = terms[[2, 0]].round(1)
    times = outcome.time_days
    c_index, _ = compare_risk_scores(scores, outcome, 700, CONFIG)
    expected = [concordance_index(times, -score, outcome.events) for score in scores]
    assert [c_index[name] for name in ("clinical", "combined", "gain")] == pytest.approx(
        [*expected, np.diff(expected)[0]]
    )
    assert 0 < c_index["gain_low"] < c_index["gain"] < c_index["gain_high"]
    _, uncensored = compare_risk_scores(scores, Outcome(np.ones(150, bool), times), 700, CONFIG)
    assert uncensored["combined"] == pytest.approx(roc_auc_score(times <= 700, scores[1]))
    assert list(compare_risk_scores(scores, outcome, 1e6, CONFIG))[1]["status"] == "too few events"


def test_horizon_auc_is_unbiased_by_censoring():
    rng = np.random.default_rng(0)
    risk = rng.normal(size=2500)
    death = rng.weibull(2, 2500) * 1000 * np.exp(-risk)
    censoring = rng.exponential(700, 2500)
    aucs = [
        list(compare_risk_scores(np.array([risk, risk]), outcome, 1000, AssociationConfig(bootstraps=40)))[1][
            "combined"
        ]
        for outcome in (Outcome(np.ones(2500, bool), death), Outcome(death < censoring, np.minimum(death, censoring)))
    ]
    assert aucs[1] == pytest.approx(aucs[0], abs=0.012)


@pytest.mark.parametrize("target", ["os", "n_stage"])
def test_true_feature_is_selected_and_improves_held_out_scores(target):
    tables = fit_model(
        build_dataset(*simulate_cohort(600, 15, 1, effect=1.2, age_effect=0.4), target, external=200), PrognosisConfig()
    )
    primary_metrics = tables.metrics.unique("split", keep="first", maintain_order=True)
    assert primary_metrics["split", "n"].rows() == [("test", 120), ("external", 200)]
    assert (primary_metrics["gain_low"] > 0).all()
    for _, part in tables.coefficients.filter(clinical=False).group_by("split"):
        term, effect, low = part["term", "effect", "ci_low"].row(0)
        assert term == "f0"
        assert low > 1
        assert np.log(effect) == pytest.approx(1.2, abs=0.6)


@pytest.mark.parametrize("target", ["os", "n_stage"])
def test_shuffled_labels_score_at_chance(target):
    """There are more features than training patients, so any leakage would raise the scores."""
    patients, features = simulate_cohort(130, 80, seed=2, effect=1.2, age_effect=0.4)
    outcomes = ["os_days", "os_event"] if target == "os" else ["n_stage", "stage"]
    tables = []
    for seed in range(40):
        shuffled = patients.with_columns(patients[outcomes].sample(fraction=1, shuffle=True, seed=seed))
        tables.append(fit_model(build_dataset(shuffled, features, target, external=40)).metrics)
    metrics = pl.concat(tables).filter(status="ok")
    means = metrics.group_by("metric").agg(pl.col("clinical", "combined").mean(), pl.len())
    assert means["len"].to_list() == [80, 80]
    np.testing.assert_allclose(means["clinical", "combined"], 0.5, atol=0.04)
    assert (metrics["gain_low"] > 0).mean() < 0.06


@pytest.mark.parametrize("target", ["os", "n_stage"])
def test_held_out_data_does_not_affect_training(target):
    patients, features = simulate_cohort(160, 8, seed=3, effect=1.0)
    is_missing = pl.Series(np.arange(160) % 7 == 0)
    features = features.with_columns(pl.when(~is_missing).then("f0").alias("f0"))
    dataset = build_dataset(patients, features, target, external=30)
    train = dataset.split == "train"
    times = dataset.outcome.time_days
    changed = replace(
        dataset,
        patients=dataset.patients.with_columns(age=pl.when(pl.Series(train)).then("age").otherwise(99)),
        features=dataset.features.select(pl.when(pl.Series(train)).then(pl.all()).otherwise(pl.all() * 50 + 9)),
        outcome=Outcome(dataset.outcome.events ^ ~train, times if times is None else np.where(train, times, 1 + times)),
    )
    before = fit_model(dataset)
    after = fit_model(changed)
    assert before.metrics["n_chosen"][0] > 0
    assert not before.scores.equals(after.scores)
    for name in ("scores", "coefficients"):
        assert_frame_equal(*(getattr(item, name).filter(split="train") for item in (before, after)), check_exact=True)
    if target == "os":
        assert_frame_equal(
            *(run_cutpoint_tests(item, 0.1, CONFIG)[0].filter(split="train") for item in (dataset, changed))
        )


def test_clinical_terms_exclude_target_and_fall_back_to_overall_stage():
    patients, features = simulate_cohort(60, 1, seed=4)
    without_t = patients.with_columns(t_stage=pl.lit(None, pl.String))
    assert build_clinical_terms(build_dataset(patients, features, "os"), 0.5)[0] == [
        "age",
        "sex",
        "t_stage",
        "n_stage",
        "m_stage",
    ]
    assert build_clinical_terms(build_dataset(without_t, features, "os"), 0.5)[0] == [
        "age",
        "sex",
        "n_stage",
        "m_stage",
        "stage",
    ]
    assert build_clinical_terms(build_dataset(without_t, features, "n_stage"), 0.5)[0] == ["age", "sex", "m_stage"]


@pytest.mark.parametrize("target", ["os", "n_stage"])
def test_insufficient_data_gives_status_or_reduced_model(target):
    patients, features = simulate_cohort(80, 2, seed=5, effect=1.5)
    small_cohort = fit_model(build_dataset(patients[:20], features[:20], target))
    assert set(small_cohort.metrics["status", "combined"].rows()) == {("too few patients", None)}
    uninformative = features.select(f0=pl.lit(1.0), f1=pl.when(pl.int_range(pl.len()) < 5).then("f1"))
    assert fit_model(build_dataset(patients, uninformative, target)).metrics["n_chosen", "gain"].row(0) == (0, 0)
    without_covariates = patients.with_columns(patients.drop("patient", "^os.*$", target, strict=False).clear(80))
    row = fit_model(build_dataset(without_covariates, features, target)).metrics.row(0, named=True)
    assert (row["covariates"], row["clinical"]) == ("", 0.5)
    assert row["combined"] > 0.65
    if target == "os":
        assert (
            run_cutpoint_tests(build_dataset(patients, uninformative, target), 0.1, CONFIG)[0]["effect"].is_null().all()
        )


def test_cutpoint_search_maximizes_log_rank_statistic():
    from lifelines.statistics import logrank_test

    terms, outcome = simulate_terms_and_outcome("os")
    values = terms[0].round(1)
    times = outcome.time_days
    events = outcome.events
    search = CutpointSearch(values, compute_log_rank_scores(outcome), 0.1)
    cutpoints = [cutpoint for cutpoint in np.unique(values) if 0.1 <= (values <= cutpoint).mean() <= 0.9]
    assert search.values[:-1][search.scales > 0].tolist() == cutpoints
    high = values > search.cutpoint
    expected = logrank_test(times[high], times[~high], events[high], events[~high]).test_statistic
    assert search.statistic == pytest.approx(np.sqrt(expected), rel=0.1)  # the search uses the permutation variance


def test_cutpoint_p_value_is_corrected_for_search():
    tests, _ = run_cutpoint_tests(build_dataset(*simulate_cohort(150, 500, seed=6), "os"), 0.1, CONFIG)
    train, test = (tests.filter(split=split, status="ok") for split in ("train", "test"))
    assert (train["p_uncorrected"] < 0.05).mean() > 0.3
    assert stats.kstest(train["p_value"], "uniform").pvalue > 0.01
    assert 0.02 < ((train["ci_low"] > 1) | (train["ci_high"] < 1)).mean() < 0.08
    assert (test["p_value"] < 0.05).mean() < 0.08


def test_true_cutpoint_is_found_and_validates_on_held_out_splits():
    patients, features = simulate_cohort(400, 2, seed=7)
    above = features["f0"] > 0.5
    dataset = build_dataset(
        patients.with_columns(os_days=patients["os_days"] / (1 + 3 * above.cast(int))), features, "os", 100
    )
    tests, curves = (table.filter(feature="f0") for table in run_cutpoint_tests(dataset, 0.1, CONFIG))
    assert tests["split"].to_list() == ["train", "test", "external"]
    np.testing.assert_allclose(tests["cutpoint"], 0.5, atol=0.1)
    assert tests.select(((pl.col("ci_low") < 4) & (pl.col("ci_high") > 4) & (pl.col("p_value") < 0.002)).all()).item()
    assert curves.filter(group="high")["n"].sum() == (features["f0"] > tests["cutpoint"][0]).sum()


def test_clinical_associations_match_scipy():
    patients, features = simulate_cohort(90, 1, seed=8, effect=1.0)
    tests = {row["target"]: row for row in run_clinical_tests(patients, features, CONFIG).to_dicts()}
    values = features["f0"].to_numpy()
    for name in ("age", "t_stage", "n_stage", "stage"):
        assert tests[name]["effect"] == pytest.approx(stats.spearmanr(values, patients[name].rank())[0], abs=1e-5)
    for name, test in (("sex", stats.mannwhitneyu), ("m_stage", stats.mannwhitneyu), ("msi", stats.kruskal)):
        groups = [values[patients[name] == level] for level in patients[name].unique()]
        assert tests[name]["p_value"] == pytest.approx(test(*groups).pvalue, rel=1e-4)
    roc = run_roc_tests(build_dataset(patients, features, "n_stage"), CONFIG).row(0, named=True)
    is_node_positive = (patients["n_stage"] != "N0").to_numpy()
    auc = (
        stats.mannwhitneyu(values[is_node_positive], values[~is_node_positive]).statistic
        / is_node_positive.sum()
        / (~is_node_positive).sum()
    )
    assert [roc["auc"], np.trapezoid(roc["tpr"], roc["fpr"]), (roc["effect"] + 1) / 2] == pytest.approx([auc] * 3)


def test_cohort_dependent_features_are_recomputed_from_training_split():
    patients, features = simulate_cohort(90, 1, seed=9, effect=2.0)
    patients = patients.with_columns(os_days=pl.when(pl.int_range(90) % 9 > 0).then("os_days"))
    requested_masks = []

    def recompute_features(masks):
        requested_masks.extend(masks)
        return [features + 100] * len(masks)

    definitions = pl.DataFrame({"feature": ["f0"], "family": "nuclear", "logged": False})
    cohort = PrognosisCohort("COAD", patients, features * 0, definitions, np.arange(90) < 20, recompute_features)
    tables = compute_prognosis_tables(
        cohort, FAST_PROGNOSIS_CONFIG.model_copy(update={"targets": ("os",)}), CONFIG, 0.5
    )
    (training_mask,) = requested_masks
    assert patients["patient"].filter(training_mask).equals(tables["scores"].filter(split="train")["patient"])
    assert tables["metrics"]["gain"].min() > 0
    assert tables["cutpoints"]["cutpoint"].min() > 90
