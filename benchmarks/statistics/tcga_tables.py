"""Time the atlas of real TCGA tables through the command line, and print two associations that are known.

    python -m benchmarks.statistics.tcga_tables DATA_DIRECTORY --cohorts lusc

DATA_DIRECTORY holds the files named below: PathAI's 607 features (Diao et al. 2021), TCGA-CDR, ABSOLUTE purity,
cBioPortal's mutations, the immune landscape of Thorsson et al. (2018), LUSC's read counts and the Hallmark gene sets.
"""

import argparse
import tempfile
from dataclasses import astuple
from pathlib import Path

import polars as pl

from benchmarks.support.simulated_tables import print_tests
from benchmarks.support.timing import time_run

SETTINGS = """[tables]
features = [{features}]
clinical = "data/clinical/TCGA-CDR-SupplementalTableS1.xlsx"
purity = "data/molecular/TCGA_mastercalls.abs_tables_JSedit.fixed.txt.gz"
expression = "data/expression/lusc_htseq_counts.subset.tsv.gz"
mutations = ["data/molecular/tcga-mutations-part1.txt.gz", "data/molecular/tcga-mutations-part2.txt.gz"]
continuous = "data/molecular/thorsson_2018_table_S1.csv.gz"
categorical = "data/molecular/Subtype_Immune_Model_Based.txt.gz"
gene_sets = "data/molecular/h.all.v7.0.symbols.gmt"
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data_directory", type=Path)
    parser.add_argument("--cohorts", nargs="*", choices=["lusc", "skcm"], default=["lusc"])
    parser.add_argument("--only", default="cox,rmst,spearman,categorical")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        study = Path(temporary_directory)
        (study / "data").symlink_to(arguments.data_directory.resolve())
        features = (
            f'{{ path = "data/features/{name}.hifs.csv.gz", id = "bcr_patient_barcode" }}' for name in arguments.cohorts
        )
        (study / "histoatlas.toml").write_text(SETTINGS.format(features=", ".join(features)))
        seconds, peak_gb = astuple(time_run(study, "--only", arguments.only))
        print(f"HistoAtlas: {seconds:.1f} s, peak {peak_gb:.2f} GB")
        print_tests(study)
        for path in (study / "results" / "associations").glob("spearman/LUSC*.parquet"):
            known_associations = pl.read_parquet(path).filter(
                pl.col("feature").str.starts_with("DENSITY [LYMPHOCYTE CELLS] IN [TUMOR]"),
                pl.col("target").is_in(["CD3E", "TIL Regional Fraction"]),
                model="unadjusted",
            )
            for target, effect, n in known_associations["target", "effect", "n"].iter_rows():
                print(f"LUSC, lymphocyte density in tumour with {target}: ρ = {effect:.3f}, n = {n}")


if __name__ == "__main__":
    main()
