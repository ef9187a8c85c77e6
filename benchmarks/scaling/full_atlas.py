"""Time a simulated atlas of the paper's size through the command line: every test, the clusters and GSEA.

    python -m benchmarks.scaling.full_atlas --scale 1

At scale 1 it has 9,028 patients of 24 cancer types, 40 features in four patterns of missing values, 322 continuous
targets (133 genes, 50 pathways, 139 columns), 100 categorical ones (90 mutated genes, 10 groupings) and 20,000 genes.
The scale applies to the cancer types, and with them the patients, and to the genes. Writing the tables is not timed.
"""

import argparse
import tempfile
from dataclasses import astuple
from pathlib import Path

import numpy as np
import polars as pl

from benchmarks.support.simulated_tables import (
    add_missing_values,
    print_tests,
    simulate_columns,
    simulate_patients,
    write_columns,
)
from benchmarks.support.timing import time_run
from histoatlas_core.statistics.enrichment.gene_sets import GENE_PANEL


def write_study(study: Path, scale: float) -> int:
    rng = np.random.default_rng(0)
    shares = np.geomspace(1, 16, max(round(24 * scale), 1))
    patient_count = round(9028 * len(shares) / 24)
    patients, factors = simulate_patients(
        rng, np.diff(np.rint(patient_count * shares.cumsum() / shares.sum()), prepend=0).astype(int).tolist()
    )
    patients.write_csv(study / "clinical.csv")

    def mask_unassayed_patients(values: np.ndarray) -> np.ndarray:
        return add_missing_values(rng, values, 1)

    write_columns(study / "features.csv", patients, add_missing_values(rng, simulate_columns(rng, factors, 40), 4))
    write_columns(study / "continuous.csv", patients, mask_unassayed_patients(simulate_columns(rng, factors, 139)))
    mutated = simulate_columns(rng, factors, 90) > rng.uniform(0.5, 2.2, 90)
    write_columns(study / "mutations.csv", patients, mask_unassayed_patients(mutated * 1.0), list(GENE_PANEL[:90]))
    groups = np.digitize(simulate_columns(rng, factors, 10), [-1.5, -0.5, 0.3, 1, 2.2])
    write_columns(study / "categorical.csv", patients, np.char.add("C", groups.astype(str)))

    genes = [*GENE_PANEL, *(f"G{index}" for index in range(max(round(20_000 * scale), 500) - len(GENE_PANEL)))]
    sequenced = rng.random(patient_count) > 0.05
    with (study / "expression.tsv").open("wb") as file:
        for first in range(0, len(genes), 1000):
            names = genes[first : first + 1000]
            values = (8 + simulate_columns(rng, factors[sequenced], len(names))).astype(np.float32)
            rows = pl.DataFrame(values, patients["patient"].filter(sequenced).to_list(), orient="col")
            rows.insert_column(0, pl.Series("gene", names))
            rows.write_csv(file, separator="\t", include_header=not first, float_precision=3)
    gene_sets = (
        "\t".join([f"SET_{index}", "simulated", *rng.choice(genes, 150, replace=False)]) for index in range(50)
    )
    (study / "sets.gmt").write_text("\n".join(gene_sets) + "\n")
    tables = "".join(
        f'{kind} = "{kind}.csv"\n' for kind in ("clinical", "features", "continuous", "mutations", "categorical")
    )
    (study / "histoatlas.toml").write_text(f'[tables]\n{tables}expression = "expression.tsv"\ngene_sets = "sets.gmt"\n')
    return patient_count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--scale", type=float, default=1)
    parser.add_argument("--keep", type=Path, help="a new directory in which to keep the study")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        study = arguments.keep or Path(directory) / "study"
        study.mkdir(parents=True)
        patients = write_study(study, arguments.scale)
        seconds, peak_gb = astuple(time_run(study))
        print(f"HistoAtlas: {patients:,} patients in {seconds / 60:.1f} minutes, peak {peak_gb:.2f} GB")
        print_tests(study)


if __name__ == "__main__":
    main()
