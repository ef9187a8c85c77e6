"""Run `prognosis` on real TCGA tables, and print the gain of the features over the clinical model.

    python -m benchmarks.accuracy.tcga_prognosis DATA --cohorts lusc luad brca

DATA is the same directory as for tcga_tables.py. Each cohort is a separate study, because their files name the 607
features differently.
"""

import argparse
import tempfile
from dataclasses import astuple
from pathlib import Path

import polars as pl

from benchmarks.support.timing import time_run

CDR = "TCGA-CDR-SupplementalTableS1.xlsx"
COHORTS = {
    "lusc": ("lusc.hifs.csv.gz", [CDR, "lusc_gdc_clinical.tsv.gz"]),
    "luad": ("luad.hifs.csv.gz", [CDR]),
    "brca": ("brca.hifs.HRD_joined.csv.gz", [CDR, "brca_data_clinical_patient.txt"]),
}
SETTINGS = """[tables]
features = {{ path = "data/features/{features}", id = "bcr_patient_barcode", columns = "_(HE|FFPE)$" }}
clinical = {clinical}
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--cohorts", nargs="*", choices=list(COHORTS), default=list(COHORTS))
    arguments = parser.parse_args()
    for cohort in arguments.cohorts:
        with tempfile.TemporaryDirectory() as directory:
            study, (features, clinical) = Path(directory), COHORTS[cohort]
            (study / "data").symlink_to(arguments.data.resolve())
            paths = [f"data/clinical/{name}" for name in clinical]
            (study / "histoatlas.toml").write_text(SETTINGS.format(features=features, clinical=paths))
            seconds, peak_gb = astuple(time_run(study, "--only", "prognosis"))
            print(f"{cohort.upper()}: {seconds:.1f} s, peak {peak_gb:.2f} GB")
            print_results(study / "results" / "prognosis")


def print_results(results: Path) -> None:
    for row in pl.read_parquet(results / "metrics").unique("target", keep="first", maintain_order=True).to_dicts():
        summary = row["status"]
        if summary == "ok":
            summary = "{clinical:.3f} to {combined:.3f}, gain {gain:+.3f} ({gain_low:+.3f} to {gain_high:+.3f})".format(
                **row
            )
            summary += ", with {n_chosen} of {n_features} features".format(**row)
        print(f"  {row['target']} {row['metric']}, {row['n']} held out with {row['n_events']} events: {summary}")
    cutpoints = pl.read_parquet(results / "cutpoints").filter(split="train", status="ok")
    uncorrected, corrected, discoveries = (
        (cutpoints[name] < 0.05).sum() for name in ("p_uncorrected", "p_value", "q_value")
    )
    print(
        f"  Of {cutpoints.height} cutpoints, p < 0.05 for {uncorrected} uncorrected and {corrected} corrected; "
        f"q < 0.05 for {discoveries}"
    )


if __name__ == "__main__":
    main()
