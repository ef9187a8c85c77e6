"""Compare batched Cox, RMST and rank ANCOVA with loops over single tests, in single-thread CPU time.

Run as ``python -m benchmarks.statistics.estimators --patients 400 --features 40 --variables 20``.

HistoAtlas is timed on whole families with all resamples. A baseline is timed on a few tests, or on some of one test's
resamples, and extrapolated. Each resampling test has two baselines: a loop over the usual library, and a loop in NumPy.
"""

import argparse
import warnings
from collections.abc import Callable

import numpy as np
import polars as pl
import statsmodels.api as sm
from lifelines import CoxPHFitter, KaplanMeierFitter
from lifelines.statistics import proportional_hazard_test
from lifelines.utils import restricted_mean_survival_time
from scipy.stats import rankdata
from threadpoolctl import threadpool_limits

from benchmarks.statistics.cpu_time import measure_cpu_seconds
from benchmarks.support.simulated_tables import add_missing_values, simulate_columns, simulate_patients
from histoatlas_core.cohort.covariates import MODEL_COVARIATES, Design, build_design
from histoatlas_core.statistics.association.categorical import run_categorical_tests
from histoatlas_core.statistics.association.variables import encode_categorical_variables
from histoatlas_core.statistics.inference.config import AssociationConfig
from histoatlas_core.statistics.survival.cox import run_cox_tests
from histoatlas_core.statistics.survival.kaplan_meier import compute_pseudo_values
from histoatlas_core.statistics.survival.rmst import run_rmst_tests

CONFIG, RNG = AssociationConfig(), np.random.default_rng(0)


def estimate_loop_seconds(
    compute_statistic: Callable[[np.ndarray, np.ndarray], object], n: int, permutations: int
) -> float:
    """Estimate the CPU time of one test whose ``statistic`` takes bootstrap rows and a permutation."""
    rows = np.arange(n)
    permuted = measure_cpu_seconds(lambda: compute_statistic(rows, RNG.permutation(n)), 200)
    return permutations * permuted + CONFIG.bootstraps * measure_cpu_seconds(
        lambda: compute_statistic(*[RNG.integers(n, size=n)] * 2), 200
    )


def fit_lifelines_cox(x: np.ndarray, days: np.ndarray, events: np.ndarray, design: Design) -> None:
    table = pl.DataFrame(np.c_[x[design.row_indices], design.matrix]).to_pandas()
    table = table.assign(days=days[design.row_indices], events=events[design.row_indices])
    strata = "site" if "site" in design.covariates else None
    table = table.assign(site=design.strata) if strata else table
    proportional_hazard_test(CoxPHFitter().fit(table, "days", "events", strata=strata), table, "km")


def compute_lifelines_rmst(days: np.ndarray, events: np.ndarray) -> float:
    return restricted_mean_survival_time(KaplanMeierFitter().fit(days, events), CONFIG.horizon_days)


def compute_numpy_rmst(days: np.ndarray, events: np.ndarray) -> tuple[float, float]:
    """Return the restricted mean and Irwin's variance."""
    times, deaths = np.unique(days[(events == 1) & (days < CONFIG.horizon_days)], return_counts=True)
    at_risk = len(days) - np.searchsorted(np.sort(days), times)
    pieces = np.append(1, np.cumprod(1 - deaths / at_risk)) * np.diff(times, prepend=0, append=CONFIG.horizon_days)
    remaining = pieces[::-1].cumsum()[::-1]
    return remaining[0], (deaths / np.maximum(at_risk * (at_risk - deaths), 1) * remaining[1:] ** 2).sum()


def compute_statsmodels_ssr(y: np.ndarray, regressors: np.ndarray) -> float:
    return sm.OLS(y, regressors).fit().ssr


def compute_numpy_ssr(y: np.ndarray, regressors: np.ndarray) -> float:
    return ((y - regressors @ np.linalg.lstsq(regressors, y)[0]) ** 2).sum()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name, default in {"patients": 400, "features": 40, "variables": 20}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    sizes = parser.parse_args()
    n = sizes.patients
    patients, factors = simulate_patients(RNG, [n])
    features = simulate_columns(RNG, factors, sizes.features)
    with_missing = add_missing_values(RNG, features, 10)
    x = features[:, 0]
    days, events = patients["os_days", "os_event"].cast(float).to_numpy().T
    mutated = simulate_columns(RNG, factors, sizes.variables) > 1
    variables = encode_categorical_variables(pl.DataFrame(mutated).cast(str))
    high = x > np.median(x)
    unadjusted, full = (build_design(patients, MODEL_COVARIATES[model]) for model in ("unadjusted", "full"))
    covariates = np.c_[full.matrix, full.strata[:, None] == np.unique(full.strata)][full.row_indices.argsort()]
    pseudo = compute_pseudo_values(days, events == 1, CONFIG.horizon_days)
    ranks = rankdata(x)
    ranked = rankdata(covariates, axis=0)

    def report_timing(name: str, run_family: Callable[[np.ndarray], pl.DataFrame], **baselines: float) -> None:
        family_seconds = measure_cpu_seconds(lambda: run_family(features), 10)
        slowdown = measure_cpu_seconds(lambda: run_family(with_missing), 3) / family_seconds
        seconds_per_test = family_seconds / run_family(features).height
        print(
            f"{name}: {1000 * seconds_per_test:.3f} ms a test; "
            f"{slowdown:.1f} times that with ten patterns of missing features"
        )
        for baseline, baseline_seconds in baselines.items():
            print(
                f"  loop over {baseline}: {1000 * baseline_seconds:,.0f} ms a test. "
                f"Ratio: {baseline_seconds / seconds_per_test:,.0f}x"
            )

    def time_rmst_loop(compute_rmst: Callable[[np.ndarray, np.ndarray], object]) -> float:
        def compute_statistic(rows: np.ndarray, order: np.ndarray) -> object:
            return [compute_rmst(days[rows][arm], events[rows][arm]) for arm in (high[order], ~high[order])]

        return estimate_loop_seconds(compute_statistic, n, CONFIG.permutations)

    def time_pseudo_value_loop(compute_ssr: Callable[[np.ndarray, np.ndarray], float]) -> float:
        regressors = np.c_[high, covariates]
        return estimate_loop_seconds(
            lambda rows, order: compute_ssr(pseudo[order], regressors[rows]), n, CONFIG.permutations
        )

    def time_ancova_loop(compute_ssr: Callable[[np.ndarray, np.ndarray], float]) -> float:
        def compute_statistic(rows: np.ndarray, order: np.ndarray) -> float:
            is_bootstrap = rows is order  # only a bootstrap sample has to be re-ranked
            y, reduced = (
                (rankdata(x[rows]), rankdata(covariates[rows], axis=0)) if is_bootstrap else (ranks[order], ranked)
            )
            return compute_ssr(y, np.c_[mutated[rows, 0], reduced]) / compute_ssr(y, reduced)

        return estimate_loop_seconds(compute_statistic, n, CONFIG.ancova_permutations)

    for model, design in {"unadjusted": unadjusted, "full": full}.items():
        report_timing(
            f"Cox with its diagnostic, {model}",
            lambda values, design=design: run_cox_tests(values, days, events, design, CONFIG),
            lifelines=measure_cpu_seconds(lambda design=design: fit_lifelines_cox(x, days, events, design), 5),
        )
    report_timing(
        "RMST, unadjusted",
        lambda values: run_rmst_tests(values, days, events, unadjusted, CONFIG.horizon_days, CONFIG),
        lifelines=time_rmst_loop(compute_lifelines_rmst),
        NumPy=time_rmst_loop(compute_numpy_rmst),
    )
    report_timing(
        "RMST, full",
        lambda values: run_rmst_tests(values, days, events, full, CONFIG.horizon_days, CONFIG),
        statsmodels=time_pseudo_value_loop(compute_statsmodels_ssr),
        NumPy=time_pseudo_value_loop(compute_numpy_ssr),
    )
    report_timing(
        "Rank ANCOVA, full",
        lambda values: run_categorical_tests(values, variables, full, CONFIG),
        statsmodels=time_ancova_loop(compute_statsmodels_ssr),
        NumPy=time_ancova_loop(compute_numpy_ssr),
    )


if __name__ == "__main__":
    with threadpool_limits(1), warnings.catch_warnings(action="ignore"):
        main()
