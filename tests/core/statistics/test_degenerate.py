"""On small cohorts with ties and missing values, each test returns a complete estimate or a status, and no warning."""

import numpy as np
import polars as pl
import pytest

from histoatlas_core.statistics.association.categorical import run_categorical_tests
from histoatlas_core.statistics.association.correlation import run_spearman_tests
from histoatlas_core.statistics.association.variables import encode_categorical_variables
from histoatlas_core.statistics.inference.config import AssociationConfig
from histoatlas_core.statistics.survival.cox import run_cox_tests
from histoatlas_core.statistics.survival.rmst import run_rmst_tests
from tests.support.statistics_cohorts import add_missing_values, build_test_design, simulate_patients, simulate_survival

LENIENT_CONFIG = AssociationConfig(
    permutations=40,
    ancova_permutations=40,
    bootstraps=40,
    max_permutations=200,
    power_simulations=100,
    min_patients=4,
    rmst_min_patients=4,
    min_events=1,
    min_group_patients=2,
    min_site_patients=2,
)


def simulate_degenerate_columns(rng, n):
    noise = rng.normal(size=n)
    columns = [noise, noise.round(), noise > 1.3, np.exp(9 * noise), 1e9 + noise, 1e-12 * noise, np.arange(n) == 0]
    return np.c_[np.column_stack(columns), add_missing_values(rng, noise, 0.5), np.ones(n), np.full(n, np.nan)]


@pytest.mark.parametrize("seed", range(12))
def test_estimate_columns_are_all_set_or_all_null(seed):
    rng = np.random.default_rng(seed)
    n = (1, 6, 12, 45)[seed % 4]
    model = ("unadjusted", "minimal", "full")[seed % 3]
    design, x, y = (
        build_test_design(simulate_patients(n, rng.choice([1, 2, 8])), model),
        *(simulate_degenerate_columns(rng, n) for _ in "xy"),
    )
    time, events = simulate_survival(rng, np.zeros(n), step_days=rng.choice([1, 900, 9000]))
    variables = encode_categorical_variables(pl.DataFrame(np.digitize(y, [-0.5, 0.5, 1.5])).cast(pl.String))
    for tests in (
        run_cox_tests(x, time, events, design, LENIENT_CONFIG),
        run_rmst_tests(x, time, events, design, 1095, LENIENT_CONFIG),
        run_spearman_tests(x, y, [""] * y.shape[1], design, LENIENT_CONFIG),
        run_categorical_tests(x, variables, design, LENIENT_CONFIG),
    ):
        for column in ("effect", "ci_low", "ci_high", "p_value"):
            assert tests.filter(pl.col(column).is_finite().fill_null(False) != (pl.col("status") == "ok")).is_empty()
        assert (tests["ci_low"] <= tests["ci_high"]).all()
        assert tests["p_value"].is_between(0, 1).all()
