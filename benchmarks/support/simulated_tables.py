"""Simulated patient tables, shared by the statistics benchmarks."""

from pathlib import Path

import numpy as np
import polars as pl

from histoatlas_core.cohort.selection import ENDPOINTS

FACTORS = 8


def simulate_patients(rng: np.random.Generator, sizes: list[int]) -> tuple[pl.DataFrame, np.ndarray]:
    """Return a clinical table with cancer types of these ``sizes``, and the latent factors of all other columns."""
    n = sum(sizes)
    factors, types = rng.normal(size=(n, FACTORS)), np.arange(len(sizes)).repeat(sizes)
    columns = {
        "patient": [f"p{index:05}" for index in range(n)],
        "cancer_type": [f"T{code:02}" for code in types],
        "age": rng.normal(62, 11, n).round(),
        "sex": rng.choice(["female", "male"], n),
        "stage": rng.choice(["I", "II", "III", "IV"], n),
        "purity": rng.uniform(0.2, 1, n).round(2),
        "site": [f"S{code}-{site}" for code, site in zip(types, rng.geometric(0.1, n), strict=True)],
    }
    for endpoint in ENDPOINTS:
        death, censoring = rng.exponential(1800 * np.exp(-0.4 * factors[:, 0])), rng.uniform(0, 3000, n)
        columns[f"{endpoint}_days"] = np.minimum(death, censoring).round()
        columns[f"{endpoint}_event"] = (death <= censoring) * 1
    return pl.DataFrame(columns), factors


def simulate_columns(rng: np.random.Generator, factors: np.ndarray, count: int) -> np.ndarray:
    """Simulate ``count`` columns of Gaussian noise. Half of them also load on one latent factor."""
    loadings = rng.uniform(-1, 1, count) * (rng.random(count) < 0.5)
    return factors[:, rng.integers(FACTORS, size=count)] * loadings + rng.normal(size=(len(factors), count))


def add_missing_values(rng: np.random.Generator, values: np.ndarray, patterns: int) -> np.ndarray:
    """Assign the columns to ``patterns`` missingness patterns, each of which sets 5% of the rows to NaN."""
    missing = rng.random((len(values), patterns)) < 0.05
    return np.where(missing[:, np.arange(values.shape[1]) % patterns], np.nan, values)


def write_columns(path: Path, patients: pl.DataFrame, values: np.ndarray, names: list[str] | None = None) -> None:
    names = names or [f"{path.stem}_{index}" for index in range(values.shape[1])]
    patients.select("patient").hstack(pl.DataFrame(values, names, orient="row").fill_nan(None)).write_csv(path)


def print_tests(study: Path) -> None:
    for directory in sorted((study / "results" / "associations").iterdir()):
        tests = pl.scan_parquet(directory / "**" / "*.parquet").select("status", "evidence").collect()
        estimates, strong = tests.filter(status="ok").height, tests.filter(evidence="strong").height
        print(f"  {directory.name}: {tests.height:,} tests, {estimates:,} with an estimate, {strong:,} strong")
