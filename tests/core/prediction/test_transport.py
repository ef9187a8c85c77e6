"""Tests of the transport test's classifier, splits, scoring and pass rule."""

import numpy as np
import polars as pl
import pytest
from scipy.special import expit
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.metrics import balanced_accuracy_score, roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from histoatlas_core.prediction.transport import splits
from histoatlas_core.prediction.transport.analysis import BlockComparison, InsufficientSamplesError
from histoatlas_core.prediction.transport.conditions import compute_contrasts, evaluate_conditions
from histoatlas_core.prediction.transport.config import PassRuleConfig
from histoatlas_core.prediction.transport.lda import predict_log_odds
from histoatlas_core.prediction.transport.scoring import BootstrapEstimate, PatientScorer, SlideScorer
from histoatlas_core.statistics.inference.resampling import StratifiedResampler
from tests.support.simulated_sites import BLOCKS, run_transport_analysis, simulate_patches, simulate_patients


def get_met_conditions(result):
    return set(result.tables["conditions"].filter("met")["condition"])


def get_gain_contrasts(result):
    return result.tables["contrasts"].filter(contrast="gain")


def test_lda_matches_scikit_learn():
    rng = np.random.default_rng(0)
    labels = rng.random(60) < 0.3
    values = (rng.normal(size=(60, 30)) + labels[:, None]) @ rng.normal(size=(30, 30)) * rng.uniform(1, 1e4, 30)
    oracle = make_pipeline(StandardScaler(), LinearDiscriminantAnalysis("lsqr", "auto", [0.5, 0.5]))
    expected = oracle.fit(values[:45], labels[:45]).decision_function(values[45:])
    with_constant_columns = np.column_stack([values, np.full(60, 0.1), np.full(60, np.nan), np.zeros(60)])
    assert predict_log_odds(with_constant_columns[:45], labels[:45], with_constant_columns[45:]) == pytest.approx(
        expected, rel=1e-6
    )
    with_missing = np.where(rng.random(values.shape) < 0.1, np.nan, values)
    imputed = np.where(np.isnan(with_missing), np.nanmean(with_missing[:45], axis=0), with_missing)
    expected = oracle.fit(imputed[:45], labels[:45]).decision_function(imputed[45:])
    assert predict_log_odds(with_missing[:45], labels[:45], with_missing[45:]) == pytest.approx(expected, rel=1e-6)


def test_splits_are_60_20_20_with_disjoint_groups():
    samples = simulate_patches(0)[0]
    rng = np.random.default_rng(0)
    folds_by_column = {
        "sample": splits.split_randomly(samples, rng),
        "x": splits.split_by_region(samples),
        "slide": splits.split_by_patient(samples, splits.encode_groups(samples, "site"), rng, buffer=True),
        "site": splits.split_by_site(samples),
    }
    for column, folds in folds_by_column.items():
        assert (sum(fold.test for fold in folds) == 1).all()
        for fold in folds:
            assert (fold.train.mean(), fold.test.mean()) == (0.6, 0.2)
            assert not set(samples[column].filter(fold.train)) & set(samples[column].filter(fold.test))
    first = samples["slide"].to_numpy() == "0"
    x = samples["x"].to_numpy()
    assert min(np.abs(x[fold.train & first, None] - x[fold.test & first]).min() for fold in folds_by_column["x"]) > 100


def test_slides_have_equal_weight_and_are_resampled_within_site():
    samples, features = simulate_patches(1, slides=10, each=40)
    scores = features["b0"].to_numpy() - 0.5
    labels = samples["label"].to_numpy()
    slides = np.arange(400) // 40
    scorer = SlideScorer(samples, 0.01, 50, seed=3)
    auc, accuracy = scorer.estimate_metrics(scorer.group_scores(scores))
    slide_aucs = np.array([roc_auc_score(labels[slides == slide], scores[slides == slide]) for slide in range(10)])
    accuracies = [balanced_accuracy_score(labels[slides == slide], scores[slides == slide] > 0) for slide in range(10)]
    assert (auc.value, accuracy.value) == pytest.approx((slide_aucs.mean(), np.mean(accuracies)))
    counts = StratifiedResampler(np.arange(10) // 2, 3).draw_bootstrap_counts(50)
    assert auc.resamples == pytest.approx(counts @ slide_aucs[[0, 5, 1, 6, 2, 7, 3, 8, 4, 9]] / 10)


def test_single_slide_sites_give_nondegenerate_interval():
    samples, features = simulate_patches(1, slides=10, each=40)
    scorer = SlideScorer(samples.with_columns(site="slide"), 0.01, 500, seed=0)
    low, high = scorer.estimate_metrics(scorer.group_scores(features["b0"].to_numpy()))[0].interval
    assert high - low > 0.05


def test_patient_scorer_averages_hierarchically_and_resamples_by_class():
    samples, features = simulate_patients(2, count=40, fields=2)
    is_kept = np.arange(160) % 4 > 0  # one field on a patient's first slide, and two on the second
    samples = samples.filter(is_kept)
    scores = features["b0"].round(0).to_numpy()[is_kept]
    slides = samples.with_columns(p=expit(scores)).group_by("label", "patient", "slide").agg(pl.col("p").mean())
    labels, probabilities = (
        slides.group_by("label", "patient").agg(pl.col("p").mean()).sort("label", "patient")["label", "p"]
    )
    scorer = PatientScorer(samples, 0.05, 5, seed=3)
    scored = scorer.group_scores(scores, "patient")
    assert expit(scored.scores) == pytest.approx(probabilities.to_numpy())
    expected = [
        roc_auc_score(labels, scored.scores, sample_weight=counts)
        for counts in StratifiedResampler(labels.to_numpy().astype(int), 3).draw_bootstrap_counts(5)
    ]
    auc, accuracy = scorer.estimate_metrics(scored)
    assert [auc.value, *auc.resamples] == pytest.approx([roc_auc_score(labels, scored.scores), *expected])
    assert accuracy.value == pytest.approx(balanced_accuracy_score(labels, probabilities > 0.5), abs=0.03)


def test_informative_block_passes_and_beats_permutation_controls():
    result = run_transport_analysis(*simulate_patches(0, real=1), shuffles=5)
    assert get_met_conditions(result) == {"gain", "survives_site"}
    assert get_gain_contrasts(result)["control_p_value"].to_list() == [1 / 6] * 4
    assert result.tables["controls"]["effect"].abs().max() < 0.015
    curve = result.tables["roc"].filter(split="site", representation="new")
    auc = result.tables["metrics"].filter(split="site", representation="new")["auc"].item()
    assert np.trapezoid(curve["tpr"], curve["fpr"]) == pytest.approx(auc, abs=0.003)
    assert result.tables["sites"].filter(representation="new")["auc"].mean() == pytest.approx(auc)


def test_site_specific_signal_fails_site_condition():
    assert get_met_conditions(run_transport_analysis(*simulate_patches(0, local=2))) == {"gain", "unequal_degradation"}


def test_noise_block_fails():
    assert run_transport_analysis(*simulate_patches(0)).summary["passed"] is False


def test_site_confounded_block_passes_patient_split_only():
    result = run_transport_analysis(*simulate_patients(0, confounded=True), BlockComparison(BLOCKS, (), ("new",)))
    assert get_met_conditions(result) == {"gain"}
    assert abs(get_gain_contrasts(result).filter(split="site")["effect"].item()) < 0.1
    assert get_met_conditions(run_transport_analysis(*simulate_patients(0, real=1.5))) == {"gain", "survives_site"}


@pytest.mark.parametrize(("simulate", "unit"), [(simulate_patches, "sample"), (simulate_patients, "patient")])
def test_shuffled_labels_score_at_chance(simulate, unit):
    """Forty extra columns identify each patient, so leakage across folds would reveal the labels."""
    aucs, passes = [], 0
    for seed in range(4):
        samples, features = simulate(seed, real=2)
        units = splits.encode_groups(samples, unit)
        rng = np.random.default_rng(seed)
        labels = rng.permutation(samples["label"].to_numpy()[np.unique(units, return_index=True)[1]])[units]
        signature = pl.DataFrame(rng.normal(size=(200, 40))[splits.encode_groups(samples, "patient")])
        comparison = BlockComparison(BLOCKS | {"new": BLOCKS["new"] + signature.columns}, ("base",), ("new",))
        result = run_transport_analysis(
            samples.with_columns(label=labels), features.hstack(signature), comparison, bootstraps=500
        )
        aucs.append(result.tables["metrics"]["auc"].to_numpy())
        passes += result.summary["passed"]
    assert np.abs(np.mean(aucs, axis=0) - 0.5).max() < (0.03 if unit == "sample" else 0.07)
    assert passes == 0


def test_skipped_splits_are_null_with_reason():
    samples, features = simulate_patches(0, real=1)
    result = run_transport_analysis(samples.with_columns(x=pl.lit(None, pl.Float64), site=pl.lit("one")), features)
    assert set(result.summary["splits_not_run"]) == {"region", "site"}
    assert (result.summary["passed"], result.summary["survives_site"]) == (None, None)
    samples, features = simulate_patients(0, real=1.5)
    result = run_transport_analysis(
        samples.with_columns(site=pl.col("label").cast(pl.String) + pl.col("site")), features
    )
    assert "within a site" in result.summary["splits_not_run"]["site"]
    with pytest.raises(InsufficientSamplesError, match="under 5 patients"):
        run_transport_analysis(*simulate_patients(0, count=8))


def test_sample_missing_a_block_is_dropped_from_all_representations():
    samples, features = simulate_patients(0, count=60)
    is_missing = pl.int_range(pl.len()) < 12
    result = run_transport_analysis(samples, features.with_columns(pl.when(~is_missing).then(pl.col(BLOCKS["new"]))))
    assert (result.summary["dropped"], set(result.tables["metrics"]["n"])) == (12, {58})


@pytest.mark.parametrize(
    ("block", "baseline", "expected"),
    [
        ([0.90, 0.88, 0.86, 0.86], [0.80, 0.78, 0.76, 0.76], {"ladder"}),
        ([0.90, 0.86, 0.88, 0.88], [0.80, 0.76, 0.78, 0.78], set()),
        ([0.90, 0.90, 0.90, 0.70], [0.80] * 4, {"unequal_degradation", "rank_swap"}),
        ([0.75] * 4, [0.80, 0.80, 0.80, 0.70], {"unequal_degradation", "rank_swap"}),
        ([0.90, 0.90, 0.90, 0.85], [0.80] * 4, {"unequal_degradation"}),
    ],
)
def test_auc_patterns_meet_expected_conditions(block, baseline, expected):
    rng = np.random.default_rng(0)
    names = ["random", "region", "slide", "site"]
    aucs = {
        (split, role): BootstrapEstimate(value, rng.normal(value, 0.002, 500), 0.01)
        for role, values in (("block", block), ("baseline", baseline), ("both", baseline))
        for split, value in zip(names, values, strict=True)
    }
    contrasts = compute_contrasts(aucs, {role: role for _, role in aucs}, names, PassRuleConfig())
    assert {
        name
        for name, condition in evaluate_conditions(contrasts, "slide", False, PassRuleConfig()).items()
        if condition.met
    } == expected


@pytest.mark.parametrize(("gain", "strong", "expected"), [(0, 0.025, True), (-0.02, 0.025, False), (0, 0.015, False)])
def test_strong_gain_requires_bounded_baseline_loss(gain, strong, expected):
    values = {"baseline": 0.7, "block": 0.7, "both": 0.7 + gain, "strong_baseline": 0.7, "strong_both": 0.7 + strong}
    aucs = {("patient", role): BootstrapEstimate(value, np.full(100, value), 0.05) for role, value in values.items()}
    contrasts = compute_contrasts(aucs, {role: role for role in values}, ["patient"], PassRuleConfig())
    assert evaluate_conditions(contrasts, "patient", True, PassRuleConfig())["strong_gain"].met is expected
