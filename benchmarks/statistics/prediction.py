"""Time `histoatlas run --only` for prognosis, classifier and transport, on simulated ready-made features.

    python -m benchmarks.statistics.prediction --patients 3000 --features 400

The features share twelve factors, and a tenth of them are each missing for a random 2% of the patients. To include
compilation time, set NUMBA_CACHE_DIR to an empty directory.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import polars as pl

from benchmarks.support.timing import time_run
from tests.support.prognosis_cohorts import simulate_cohort

SETTINGS = """[tables]
clinical = "clinical.csv"
features = "features.csv"
[classifier]
label = "grade"
positive = "high"
external = { column = "batch", value = 2 }
[transport]
label = "grade"
positive = "high"
block = "ready_made"
"""


def write_study(study: Path, patient_count: int, feature_count: int) -> None:
    rng = np.random.default_rng(1)
    patients, features = simulate_cohort(patient_count, feature_count, seed=0, effect=0.6, age_effect=0.3)
    values = features.to_numpy() + 0.35 * rng.normal(size=(patient_count, 12)) @ rng.normal(size=(12, feature_count))
    patients.with_columns(
        pfs_days=0.7 * pl.col("os_days"),
        pfs_event="os_event",
        site=rng.integers(max(patient_count // 150, 3), size=patient_count),
        grade=np.where(values[:, 1] + values[:, 2] + rng.normal(0, 2, patient_count) > 0, "high", "low"),
        batch=rng.integers(1, 5, patient_count),
    ).write_csv(study / "clinical.csv")
    values[(rng.random(values.shape) < 0.02) & (np.arange(feature_count) >= 0.9 * feature_count)] = np.nan
    features = pl.DataFrame(values.round(5), features.columns, orient="row", nan_to_null=True)
    patients.select("patient").hstack(features).write_csv(study / "features.csv")
    (study / "histoatlas.toml").write_text(SETTINGS)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--patients", type=int, default=3000)
    parser.add_argument("--features", type=int, default=400)
    arguments = parser.parse_args()
    for name in ("prognosis", "classifier", "transport"):
        with tempfile.TemporaryDirectory() as temporary_directory:
            study = Path(temporary_directory)
            write_study(study, arguments.patients, arguments.features)
            time_run(study, "--only", name).print_summary(f"{name}, {arguments.patients:,} × {arguments.features}")


if __name__ == "__main__":
    main()
