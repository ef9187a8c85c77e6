"""A study with every analysis, whose user-defined names contain HTML, URL and spreadsheet metacharacters."""

import numpy as np
import polars as pl

from tests.support.segmentation_files import materialize_in_process
from tests.support.statistics_cohorts import simulate_patients, simulate_survival
from tests.support.studies import create_imported_study

SIGNAL = "=1+1 <b id=\"bold\">a/../b</b> 50% & 'c' #?"
FEATURES = [SIGNAL, "</script><i>", "a.*|(b", "value"]
TYPES = ["A <u>&=", "B/50%"]
GENE, GROUPING, LEVELS = "G<u>1</u>/%41", 'grade "x"=<u>', ["<u>low", "mid/", "=top"]
SITE, SLIDE = "<u>St 'A'/1%", '=<u>a%20"b"&.svs'
FAST_SETTINGS = """
[statistics]
permutations = 200
ancova_permutations = 200
bootstraps = 100
max_permutations = 1
power_simulations = 100
genes = "all"
[clusters]
l1_k = 3
l1_compared_k = [3]
l2_max_k = 3
starts = 1
subsamples = 3
umap_epochs = 20
[gsea]
permutations = 100
"""
MODEL_SETTINGS = """
[prognosis]
[classifier]
label = "kind"
positive = "<u>yes"
families = ["ready_made"]
trees = 20
folds = 2
[transport]
label = "kind"
positive = "<u>yes"
block = "ready_made"
bootstraps = 100
shuffles = 2
"""
ATLAS = ("cox", "rmst", "spearman", "categorical", "clusters", "gsea")
METHODS = ("prognosis", "classifier", "transport")


def write_study(directory):
    """The last two patients have slides, and the first has no survival. All outcomes depend on SIGNAL."""
    rng, n = np.random.default_rng(0), 160
    signal = np.sort(rng.normal(size=n))
    days, events = simulate_survival(rng, signal)
    clinical = simulate_patients(n).with_columns(
        pl.col("site").replace("north", SITE),
        cancer_type=rng.choice(TYPES, n),
        os_days=pl.Series(days).scatter(0, None),
        os_event=events.astype(int),
        kind=np.where(signal + rng.normal(size=n) > 0, "<u>yes", "no"),
    )
    patient_ids = clinical.select("patient")
    genes = [GENE, *(f"G{index}" for index in range(11))]
    tables = {
        "clinical": clinical,
        "features": patient_ids.hstack(
            pl.DataFrame({name: rng.normal(size=n) for name in FEATURES} | {SIGNAL: signal})
        ),
        "expression": patient_ids.hstack(
            pl.DataFrame({gene: 9 + signal * (index < 6) + rng.normal(size=n) for index, gene in enumerate(genes)})
        ),
        "mutations": patient_ids.hstack(pl.DataFrame({GENE: (signal + rng.normal(size=n) > 0.3) * 1})),
        "categorical": patient_ids.hstack(
            pl.DataFrame({GROUPING: np.array(LEVELS)[np.digitize(signal + rng.normal(size=n), [-0.5, 0.5])]})
        ),
    }
    table_settings = "".join(f'{kind} = "{kind}.csv"\n' for kind in tables)
    create_imported_study(
        directory, settings=f'[tables]\n{table_settings}gene_sets = "sets.gmt"\n{FAST_SETTINGS}{MODEL_SETTINGS}'
    )
    for kind, table in tables.items():
        table.write_csv(directory / f"{kind}.csv")
    (directory / "sets.gmt").write_text("".join(f"<u>{i}\t\t" + "\t".join(genes[i : i + 6]) + "\n" for i in (0, 6)))
    manifest = pl.read_csv(directory / "slides.csv")
    manifest.with_columns(patient_ids[-2:]["patient"], slide=pl.Series(["plain.svs", SLIDE])).write_csv(
        directory / "slides.csv"
    )
    return directory


def build_materialized_study(directory):
    materialize_in_process(write_study(directory), *ATLAS, *METHODS)
    return directory
