"""Run the transport test on simulated hospitals, real patches or real feature tables.

    python -m benchmarks.accuracy.structural_transport hospitals [--repeats 50]
    python -m benchmarks.accuracy.structural_transport kather DATA STUDY [--per-class N]
    python -m benchmarks.accuracy.structural_transport tcga DATA STUDY

For kather, DATA contains the tiles of Kather et al. (2016) and an index.csv with file, class and patient_id. For tcga,
it contains PathAI's features (Diao et al. 2021) and LUSC read counts. STUDY is run twice: with shuffled labels, then
with the real labels.
"""

import argparse
import hashlib
import json
from collections import Counter
from functools import partial
from pathlib import Path

import polars as pl

from benchmarks.support.timing import time_run
from histoatlas_assets.study.settings.tables import TableSettings
from histoatlas_assets.study.tables import StudyTables
from tests.support.simulated_sites import run_transport_analysis, simulate_patches, simulate_patients

KATHER_SETTINGS = """[transport]
patches = "index.csv"
label = "{label}"
positive = "tumour_epithelium"
negative = "*"
"""

TCGA_SETTINGS = """[tables]
features = {{ path = "data/features/lusc.hifs.csv.gz", id = "bcr_patient_barcode" }}
clinical = "clinical.csv"

[transport]
label = "{label}"
positive = "inflamed"
block = "densities"
blocks = {{ densities = "^DENSITY \\\\[" }}
"""


def run_hospitals(repeats):
    scenarios = {
        "patches, the block is noise": simulate_patches,
        "patches, it is predictive at every site": partial(simulate_patches, real=1),
        "patches, its effect differs between sites": partial(simulate_patches, local=2),
        "patients, the block is noise": simulate_patients,
        "patients, it is predictive at every site": partial(simulate_patients, real=1.5),
        "patients, it only encodes the site": partial(simulate_patients, confounded=True),
    }
    for name, simulate in scenarios.items():
        met = Counter()
        for seed in range(repeats):
            conditions = run_transport_analysis(*simulate(seed)).tables["conditions"]
            met.update(dict(conditions["condition", "met"].iter_rows()))
        print(f"{name}, of {repeats}: " + ", ".join(f"{condition} {count:d}" for condition, count in met.items()))


def run_kather(data, study, per_class):
    """Run on Kather's tiles, which come from annotated regions with unknown positions on the slide.

    The regions are arranged in a row, ordered by a hash of their names, so that the region split holds out whole
    regions.
    """
    tiles = pl.read_csv(data / "index.csv").select("file", "class", "patient_id")
    parts = tiles["file"].str.extract_groups(r"(CRC-.*)_Row_(\d+)_Col_(\d+)").struct.unnest()
    region_hashes = pl.Series([hashlib.sha256(name.encode()).hexdigest() for name in parts["1"]])
    tiles.with_columns(region_hash=region_hashes).select(
        "file",
        "class",
        "patient_id",
        x=100_000 * pl.col("region_hash").rank("dense").over("patient_id") + parts["3"].cast(int),
        y=parts["2"].cast(int),
        shuffled=pl.col("class").shuffle(seed=0),
    ).write_csv(study / "index.csv")
    replace_symlink(study / "images", data / "images")
    report_transport(study, KATHER_SETTINGS + (f"patches_per_class = {per_class}\n" if per_class else ""), "class")


def run_tcga(data, study):
    """Test whether cell densities predict above-median CD3E expression in lung tumours from a held-out site."""
    replace_symlink(study / "data", data)
    counts = StudyTables(
        study, TableSettings(expression="data/expression/lusc_htseq_counts.subset.tsv.gz")
    ).load_expression()
    level = pl.Series(counts.values[:, counts.names.index("CD3E")])
    state = pl.when(level > level.median()).then(pl.lit("inflamed")).otherwise(pl.lit("cold"))
    clinical = pl.DataFrame({"patient": counts.patients}).with_columns(state=state)
    clinical.with_columns(shuffled=pl.col("state").shuffle(seed=0)).write_csv(study / "clinical.csv")
    report_transport(study, TCGA_SETTINGS, "state")


def replace_symlink(name, target):
    name.unlink(missing_ok=True)
    name.symlink_to(target.resolve())


def report_transport(study, settings, label):
    for column in ("shuffled", label):
        (study / "histoatlas.toml").write_text(settings.format(label=column))
        time_run(study, "--only", "transport")
        results = study / "results" / "transport"
        summary = json.loads((results / "verdict.json").read_text())
        print(f"\nLabel {column!r}: {summary['samples']} samples, {summary['dropped']} dropped. {summary['summary']}")
        print(pl.read_parquet(results / "metrics.parquet").pivot("split", index="representation", values="auc"))
        print(pl.read_parquet(results / "contrasts.parquet").drop("description", "threshold"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(required=True)
    for command in (run_hospitals, run_kather, run_tcga):
        subparser = commands.add_parser(command.__name__.removeprefix("run_"))
        subparser.set_defaults(command=command)
        if command is run_hospitals:
            subparser.add_argument("--repeats", type=int, default=50)
        else:
            subparser.add_argument("data", type=Path)
            subparser.add_argument("study", type=Path)
        if command is run_kather:
            subparser.add_argument("--per-class", type=int)
    arguments = vars(parser.parse_args())
    if "study" in arguments:
        arguments["study"].mkdir(parents=True, exist_ok=True)
    with pl.Config(tbl_rows=-1, tbl_formatting="NOTHING", tbl_hide_column_data_types=True, float_precision=3):
        pl.Config.set_fmt_str_lengths(60)
        arguments.pop("command")(**arguments)


if __name__ == "__main__":
    main()
