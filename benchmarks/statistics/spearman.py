"""Time Spearman's tests through the command line, beside SciPy's vectorised bootstrap and permutation test.

    python -m benchmarks.statistics.spearman --patients 400 --features 40 --targets 600

Each test has 5,000 permutations and 1,000 bootstrap samples that are each re-ranked, under three models. HistoAtlas is
timed as a whole command, including imports and Dagster, after a small run that compiles the kernels. SciPy is timed on
a few unadjusted tests and extrapolated, so its time excludes covariate adjustment.
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import polars as pl
from scipy import stats

from benchmarks.support.simulated_tables import add_missing_values, simulate_columns, simulate_patients, write_columns
from benchmarks.support.timing import time_run


def compute_pearson(x: np.ndarray, y: np.ndarray, axis: int = -1) -> np.ndarray:
    x = x - x.mean(axis, keepdims=True)
    y = y - y.mean(axis, keepdims=True)
    return (x * y).sum(axis) / np.sqrt((x * x).sum(axis) * (y * y).sum(axis))


def run_scipy_test(x: np.ndarray, y: np.ndarray) -> None:
    stats.bootstrap(
        (x, y),
        lambda x, y, axis: compute_pearson(stats.rankdata(x, axis=axis), stats.rankdata(y, axis=axis), axis),
        paired=True,
        vectorized=True,
        n_resamples=1000,
        method="percentile",
    )
    ranks = stats.rankdata(y)
    stats.permutation_test(
        (stats.rankdata(x),),
        lambda x, axis: compute_pearson(x, ranks, axis),
        permutation_type="pairings",
        vectorized=True,
        n_resamples=5000,
    )


def time_command(patients: pl.DataFrame, features: np.ndarray, targets: np.ndarray) -> tuple[float, int]:
    """Return the command's wall time in seconds, and the number of tests with an estimate."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        study = Path(temporary_directory)
        patients.write_csv(study / "clinical.csv")
        write_columns(study / "features.csv", patients, features)
        write_columns(study / "continuous.csv", patients, targets)
        tables = "".join(f'{kind} = "{kind}.csv"\n' for kind in ("clinical", "features", "continuous"))
        (study / "histoatlas.toml").write_text(f"[tables]\n{tables}")
        seconds = time_run(study, "--only", "spearman").seconds
        return seconds, pl.read_parquet(study / "results" / "associations" / "spearman").filter(status="ok").height


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name, default in {"patients": 400, "features": 40, "targets": 600, "baseline-tests": 30}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    sizes = parser.parse_args()
    rng = np.random.default_rng(0)
    patients, factors = simulate_patients(rng, [sizes.patients])
    features, targets = (simulate_columns(rng, factors, count) for count in (sizes.features, sizes.targets))
    time_command(patients, features[:, :3], targets[:, :2])
    seconds, test_count = time_command(patients, features, targets)
    missing_seconds, _ = time_command(patients, add_missing_values(rng, features, 10), targets)
    run_scipy_test(features[:, 0], targets[:, 0])
    started = time.perf_counter()
    for test in range(sizes.baseline_tests):
        run_scipy_test(features[:, test % sizes.features], targets[:, test % sizes.targets])
    scipy_seconds = (time.perf_counter() - started) / sizes.baseline_tests
    print(f"HistoAtlas: {test_count:,} tests in {seconds:.1f} s, or {1000 * seconds / test_count:.3f} ms a test")
    print(f"SciPy: {1000 * scipy_seconds:.1f} ms a test. Ratio: {scipy_seconds * test_count / seconds:,.0f}x")
    print(
        f"With ten patterns of missing features: {missing_seconds:.1f} s, "
        f"or {missing_seconds / seconds:.2f} times as long"
    )


if __name__ == "__main__":
    main()
