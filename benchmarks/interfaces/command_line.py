"""Time every command, and each result that `run` computes, on a tiny or a large study.

    python -m benchmarks.interfaces.command_line tiny STUDY IMAGES

STUDY is a new directory. The finished study is left in it, for dagster_ui.py, python_api.py and explorer.py. Its slides
are mosaics of IMAGES (see slide_to_features.py), and its tables are simulated. Each `run --only` starts with its
dependencies up to date, so it times one result, plus the start-up time of every command.
"""

import argparse
import os
import shutil
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.slides.slide_to_features import write_slide
from benchmarks.support.simulated_tables import add_missing_values, simulate_columns, simulate_patients, write_columns
from benchmarks.support.timing import time_command
from histoatlas_core.statistics.enrichment.gene_sets import GENE_PANEL


class StudySize(NamedTuple):
    slides_mm2: list[float]
    patients: list[int]
    """The patient count of each cancer type."""
    features: int
    targets: int
    genes: int


SIZES = {
    "tiny": StudySize([2, 2], [70, 90], 24, 12, 300),
    "large": StudySize([90, 12, 12], [1300, 900, 700, 500, 350, 250], 60, 120, 12_000),
}
RESULTS = ["tissue", "cells", "features", "cox", "rmst", "spearman", "categorical", "clusters", "gsea"]
RESULTS += ["prognosis", "classifier", "transport", "report"]

TABLES = """\
[tables]
clinical = "clinical.csv"
features = "features.csv"
expression = "expression.csv"
mutations = "mutations.csv"
continuous = "continuous.csv"
categorical = "categorical.csv"
gene_sets = "sets.gmt"
"""
COMPANIONS = """\
[features]
families = ["histomics", "landscape", "nuclear", "structural"]

[prognosis]
targets = ["os"]

[classifier]
label = "grade"
positive = "high"

[transport]
label = "grade"
positive = "high"
block = "ready_made"
"""


def write_tables(study: Path, size: StudySize) -> list[str]:
    rng = np.random.default_rng(2027)
    patients, factors = simulate_patients(rng, size.patients)
    patients.with_columns(grade=np.where(rng.normal(factors[:, 1]) > 0, "high", "low")).write_csv(
        study / "clinical.csv"
    )
    genes = [*GENE_PANEL, *(f"G{index}" for index in range(size.genes - len(GENE_PANEL)))]
    mutated = simulate_columns(rng, factors, size.targets // 3) > 1
    groups = np.digitize(simulate_columns(rng, factors, 3), [-1, 0, 1])
    write_columns(
        study / "features.csv", patients, add_missing_values(rng, simulate_columns(rng, factors, size.features), 3)
    )
    write_columns(study / "expression.csv", patients, (8 + simulate_columns(rng, factors, size.genes)).round(3), genes)
    write_columns(
        study / "mutations.csv", patients, add_missing_values(rng, mutated * 1.0, 1), genes[: mutated.shape[1]]
    )
    write_columns(
        study / "continuous.csv", patients, add_missing_values(rng, simulate_columns(rng, factors, size.targets), 2)
    )
    write_columns(study / "categorical.csv", patients, np.char.add("C", groups.astype(str)))
    gene_sets = ("\t".join([f"SET_{index}", "simulated", *rng.choice(genes, 60, replace=False)]) for index in range(30))
    (study / "sets.gmt").write_text("\n".join(gene_sets) + "\n")
    return patients["patient"].to_list()


def time_table_only_study(study: Path) -> None:
    """Time a whole study without slides, with an empty Numba cache as after an install, and with a warm one."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        os.environ["NUMBA_CACHE_DIR"] = temporary_directory
        for label in ("first use", "later"):
            study_copy = shutil.copytree(study, Path(temporary_directory) / label)
            (study_copy / "histoatlas.toml").write_text(TABLES)
            time_command("run", study_copy).print_summary(f"run, tables only, {label}")
        del os.environ["NUMBA_CACHE_DIR"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("size", choices=SIZES)
    parser.add_argument("study", type=Path)
    parser.add_argument("images", type=Path)
    arguments = parser.parse_args()
    size, study = SIZES[arguments.size], arguments.study
    study.mkdir(parents=True)
    patients = write_tables(study, size)
    time_command("--help").print_summary("--help")
    if arguments.size == "tiny":
        time_table_only_study(study)

    (study / "slides").mkdir()
    for index, mm2 in enumerate(size.slides_mm2):
        # Each has its own resolution, or one slide's results would be reused for the other.
        write_slide(study / "slides" / f"{patients[index]}.tiff", arguments.images, mm2, 2 * mm2, 0.2465 + index / 1000)
    time_command("init", study).print_summary("init")
    (study / "histoatlas.toml").write_text(f"{TABLES}\n{COMPANIONS}")
    for result in RESULTS:
        time_command("run", study, "--only", result).print_summary(f"run --only {result}")
    time_command("run", study).print_summary("run, with nothing to do")
    time_command("status", study).print_summary("status")
    time_command("prune", study).print_summary("prune")
    with tempfile.TemporaryDirectory() as output_directory:
        for export_format in ("csv", "xlsx", "geojson", "geoparquet"):
            time_command(
                "export", study, "--format", export_format, "--out", Path(output_directory) / export_format
            ).print_summary(f"export --format {export_format}")


if __name__ == "__main__":
    main()
