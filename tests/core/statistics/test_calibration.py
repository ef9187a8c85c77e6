"""Seeded simulations that check for a 5% type I error rate and 95% interval coverage."""

import numpy as np
import polars as pl
import pytest
from scipy.special import ndtr

from histoatlas_core.statistics.association.categorical import run_categorical_tests
from histoatlas_core.statistics.association.correlation import run_spearman_tests
from histoatlas_core.statistics.association.variables import encode_categorical_variables
from histoatlas_core.statistics.inference.config import AssociationConfig
from histoatlas_core.statistics.survival.cox import run_cox_tests
from histoatlas_core.statistics.survival.rmst import run_rmst_tests
from tests.support.statistics_cohorts import build_test_design, simulate_patients, simulate_survival

CONFIG = AssociationConfig(permutations=399, ancova_permutations=399, bootstraps=400, max_permutations=1)
PATIENT_COUNT, FEATURE_COUNT = 300, 1500
COHORTS = pytest.mark.parametrize(
    ("model", "type_count"), [("unadjusted", 1), ("full", 1), ("unadjusted", 3), ("full", 3)]
)


def assert_calibrated(tests, null=None):
    """Allow three Monte Carlo standard errors, plus one percentage point for interval coverage."""
    assert (tests["status"] == "ok").all()
    margin = 3 * np.sqrt(0.05 * 0.95 / tests.height)
    assert (tests["p_value"] <= 0.05).mean() == pytest.approx(0.05, abs=margin)
    if null is not None:
        assert compute_coverage(tests, null) == pytest.approx(0.95, abs=margin + 0.01)


def compute_coverage(tests, truth):
    return ((tests["ci_low"] <= truth) & (tests["ci_high"] >= truth)).mean()


def simulate_confounded_features(model, type_count):
    """Simulate features and a confounder built from what the model adjusts for: cancer type, sex and site."""
    rng = np.random.default_rng(type_count)
    patients = simulate_patients(PATIENT_COUNT, type_count)
    confounder = patients["cancer_type"].rank("dense").to_numpy() - 2.0
    if model == "full":
        confounder += 0.5 * (patients["sex"] == "male").to_numpy() + 0.5 * (patients["site"] == "west").to_numpy()
    return (
        rng,
        build_test_design(patients, model),
        confounder,
        rng.normal(size=(PATIENT_COUNT, FEATURE_COUNT)) + confounder[:, None],
    )


@COHORTS
def test_cox_and_proportional_hazards_test_are_calibrated(model, type_count):
    rng, design, confounder, x = simulate_confounded_features(model, type_count)
    tests = pl.concat(
        run_cox_tests(part, *simulate_survival(rng, 0.5 * confounder), design, CONFIG) for part in np.hsplit(x, 5)
    )
    assert_calibrated(tests, null=1)
    assert_calibrated(tests.with_columns(p_value="ph_p_value"))


@pytest.mark.parametrize(
    ("model", "n", "type_count"), [("minimal", 30, 1), ("full", 40, 1), ("full", 60, 1), ("full", 80, 2)]
)
def test_adjusted_cox_is_calibrated_in_small_cohort(model, n, type_count):
    rng = np.random.default_rng(n)
    patients = simulate_patients(1000, type_count)
    trials = (
        (
            rng.normal(size=(n, 300)),
            *simulate_survival(rng, np.zeros(n)),
            build_test_design(patients[n * trial_index :][:n], model),
        )
        for trial_index in range(12)
    )
    tests = pl.concat(run_cox_tests(*trial, CONFIG) for trial in trials).filter(status="ok")
    assert tests.height > 3000
    assert_calibrated(tests, null=1)


@COHORTS
def test_rmst_is_calibrated(model, type_count):
    rng, design, confounder, x = simulate_confounded_features(model, type_count)
    assert_calibrated(run_rmst_tests(x, *simulate_survival(rng, 0.5 * confounder), design, 1095, CONFIG), null=0)


@pytest.mark.parametrize("model", ["unadjusted", "minimal"])
def test_rmst_is_calibrated_under_unequal_censoring(model):
    rng = np.random.default_rng(0)
    has_short_follow_up = np.arange(200) % 2.0
    design = build_test_design(simulate_patients(200), model)
    config = CONFIG.model_copy(update={"bootstraps": 40})
    trials = (simulate_survival(rng, np.zeros(200), np.where(has_short_follow_up, 600, 3000)) for _ in range(300))
    tests = pl.concat(run_rmst_tests(has_short_follow_up[:, None], *trial, design, 1095, config) for trial in trials)
    assert tests["horizon_days"].max() <= 600
    assert_calibrated(tests)


@COHORTS
def test_spearman_is_calibrated(model, type_count):
    rng, design, confounder, x = simulate_confounded_features(model, type_count)
    y = np.exp(rng.normal(size=(PATIENT_COUNT, 50)) + confounder[:, None]).round(1)
    assert_calibrated(run_spearman_tests(x[:, :40], y, [""] * 50, design, CONFIG), null=0)


@COHORTS
@pytest.mark.parametrize("boundaries", [(0.7,), (-0.5, 0.3, 1)])
def test_group_comparisons_are_calibrated(model, type_count, boundaries):
    rng, design, confounder, x = simulate_confounded_features(model, type_count)
    groups = np.digitize(
        rng.normal(size=(PATIENT_COUNT, 20)) + 0.3 * (confounder - confounder.mean())[:, None], boundaries
    )
    tests = run_categorical_tests(
        x[:, :100], encode_categorical_variables(pl.DataFrame(groups).cast(pl.String)), design, CONFIG
    )
    assert_calibrated(tests, null=0 if len(boundaries) == 1 else None)
    assert compute_coverage(tests, 0) > 0.93  # the interval of a variance fraction can miss 0 on one side only


def test_small_group_comparison_is_calibrated():
    rng = np.random.default_rng(2)
    variables = encode_categorical_variables(
        pl.DataFrame({str(gene): rng.permutation(PATIENT_COUNT) < 6 for gene in range(30)}).cast(pl.String)
    )
    tests = run_categorical_tests(
        rng.normal(size=(PATIENT_COUNT, 100)),
        variables,
        build_test_design(simulate_patients(PATIENT_COUNT), "unadjusted"),
        AssociationConfig(),
    )
    assert_calibrated(tests, null=0)


@pytest.mark.parametrize(("groups", "step"), [(2, 0.15), (4, 0.05), (10, 0.03), (10, 0.15)])
def test_variance_explained_interval_covers_weak_effect(groups, step):
    codes = np.arange(PATIENT_COUNT)[:, None] % groups
    steps = step * np.arange(groups)
    x = np.random.default_rng(3).normal(size=(PATIENT_COUNT, 400)) + step * codes
    variables = encode_categorical_variables(pl.DataFrame(codes).cast(str))
    variance_fraction = 12 * np.mean((ndtr(np.subtract.outer(steps, steps) / np.sqrt(2)).mean(axis=1) - 0.5) ** 2)
    tests = run_categorical_tests(x, variables, build_test_design(simulate_patients(PATIENT_COUNT), "minimal"), CONFIG)
    assert 0.92 < compute_coverage(tests, variance_fraction) < 0.995
    assert tests.select(pl.col("effect").is_between("ci_low", "ci_high").all()).item()


def test_intervals_cover_nonzero_effects():
    rng = np.random.default_rng(1)
    design = build_test_design(simulate_patients(PATIENT_COUNT), "unadjusted")
    noise = rng.normal(size=(PATIENT_COUNT, 600))
    groups = np.arange(PATIENT_COUNT)[:, None] % [2, 3]
    variables = encode_categorical_variables(pl.DataFrame(groups).cast(pl.String))
    two_group_tests = run_categorical_tests(noise + 0.8 * groups[:, :1], variables, design, CONFIG)[::2]
    assert compute_coverage(two_group_tests, 2 * ndtr(0.8 / np.sqrt(2)) - 1) == pytest.approx(0.95, abs=0.03)
    variance_fraction = 12 * np.mean(
        (ndtr(0.5 * np.subtract.outer(range(3), range(3)) / np.sqrt(2)).mean(axis=1) - 0.5) ** 2
    )
    for model in ("unadjusted", "minimal"):
        three_group_tests = run_categorical_tests(
            noise + 0.5 * groups[:, 1:], variables, build_test_design(simulate_patients(PATIENT_COUNT), model), CONFIG
        )
        assert compute_coverage(three_group_tests[1::2], variance_fraction) == pytest.approx(0.95, abs=0.03)
    y = 0.6 * noise[:, :400] + 0.8 * rng.normal(size=(PATIENT_COUNT, 400))
    pairs = zip(np.hsplit(noise[:, :400], 20), np.hsplit(y, 20), strict=True)
    correlations = pl.concat(run_spearman_tests(*pair, [""] * 20, design, CONFIG)[::21] for pair in pairs)
    assert compute_coverage(correlations, 6 / np.pi * np.arcsin(0.3)) == pytest.approx(0.95, abs=0.03)
