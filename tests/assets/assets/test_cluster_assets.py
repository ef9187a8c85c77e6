"""Clusters and their tests, through the command line."""

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

from histoatlas_assets.assets.registry import ASSETS_BY_NAME
from histoatlas_assets.incremental.definition import TaskState
from histoatlas_assets.incremental.planner import Plan
from histoatlas_assets.study.study import Study
from histoatlas_core.statistics.enrichment.gene_sets import GENE_PANEL, SIGNATURES
from histoatlas_core.statistics.inference.results import RESULT_SCHEMA
from tests.support.studies import get_recomputed_tasks, get_record_times, read_result, run_cli

ANALYSES = ("cluster_survival", "cluster_enrichment", "gsea")
FAST_SETTINGS = "subsamples = 3\nstarts = 3\numap_epochs = 20\n"


def write_study(directory, n=240, types=("A", "B"), clusters="l1_k = 3", shuffle=False, flat=False):
    """Three morphologies in each cancer type. The inflamed one lives longer, is cytotoxic and has mutant TP53."""
    rng = np.random.default_rng(0)
    morphology, cancer = np.arange(n) // len(types) % 3, np.resize(types, n)
    inflamed, other = morphology == 0, cancer != "A"
    site = rng.integers(3, size=n)
    features = dict(
        zip(("lymphocytes", "stroma", "mitoses"), (rng.normal(size=(n, 3)) + 9 * np.eye(3)[morphology]).T, strict=True)
    )
    features |= {f"{name}_too": values + rng.normal(size=n) for name, values in features.items()}
    features |= {"hue": rng.normal(size=n) + 2 * site, "unmeasured": np.full(n, np.nan), "flat": np.ones(n)}
    genes = rng.normal(size=(n, 133)) + 3 * np.outer(other, rng.normal(size=133))
    genes += 2 * np.outer(inflamed, np.isin(GENE_PANEL, SIGNATURES["CYTOTOXICITY"]))
    tables = {
        "clinical": {
            "cancer_type": cancer,
            "site": site,
            "age": rng.integers(40, 80, n),
            "os_days": np.ceil(rng.exponential(np.where(inflamed, 3000, 1000) / (1 + other))),
            "os_event": (rng.random(n) < 0.8).astype(int),
        },
        "features": {name: features[name] for name in ("unmeasured", "flat")} if flat else features,
        "expression": dict(zip(GENE_PANEL, genes.T, strict=True)),
        "mutations": {
            "TP53": (rng.random(n) < 0.15 + 0.6 * inflamed) * 1,
            "KRAS": (rng.random(n) < 0.1 + 0.7 * other) * 1,
        },
        "categorical": {
            "subtype": np.array(["hot", "cold", "mixed"])[morphology],
            "smoker": rng.choice(["yes", "no"], n),
        },
    }
    directory.mkdir(exist_ok=True)
    for name, columns in tables.items():
        table = pl.DataFrame({"patient": [f"p{index:03}" for index in range(n)]} | columns).fill_nan(None)
        table.sample(fraction=1, shuffle=shuffle, seed=len(name)).write_csv(directory / f"{name}.csv")
    table_settings = "".join(f'{name} = "{name}.csv"\n' for name in tables)
    (directory / "histoatlas.toml").write_text(
        f"[tables]\n{table_settings}[gsea]\npermutations = 500\n[clusters]\n{FAST_SETTINGS}{clusters}\n"
    )
    return directory


def read_analysis(study, name):
    return read_result(study, f"associations/{name}/*.parquet")


@pytest.fixture(scope="module")
def finished_study(tmp_path_factory):
    study = write_study(tmp_path_factory.mktemp("clusters"))
    return study, run_cli("run", study, "--only", "clusters,gsea")


def read_inflamed_rows(study, name):
    return read_analysis(study, name).filter(pl.col("cluster_name").str.starts_with("High lymphocytes"))


def assert_significant_at_every_level(table):
    expected = [("A", "L1"), ("A", "L2"), ("B", "L1"), ("B", "L2"), ("PANCAN", "L1")]
    assert sorted(table["cancer_type", "level"].rows()) == expected
    assert (table["q_value"] < 0.02).all()


def test_planted_cluster_is_recovered(finished_study):
    study, _ = finished_study
    clusters = read_result(study, "clusters.parquet")
    assert clusters.columns == ["patient", "cancer_type", "umap_x", "umap_y", "l1", "l2"]
    assert clusters.drop_nulls().height == 240
    assert (clusters["l1"] == clusters["l1"][0]).to_list() == list(np.arange(240) // 2 % 3 == 0)


def test_planted_cluster_has_better_survival(finished_study):
    survival = read_inflamed_rows(finished_study[0], "cluster_survival")
    assert_significant_at_every_level(survival.filter(model="unadjusted"))
    assert ((survival["ci_low"] < 1 / 3) & (survival["ci_high"] < 1)).all()
    assert (survival["logrank_q_value"].is_not_null() == (survival["model"] == "unadjusted")).all()


def test_planted_cluster_is_enriched_for_its_gene_set(finished_study):
    cytotoxic = read_inflamed_rows(finished_study[0], "gsea").filter(target="CYTOTOXICITY")
    assert_significant_at_every_level(cytotoxic)
    assert (cytotoxic["effect"] > 1.3).all()


def test_planted_cluster_is_enriched_for_its_mutation_and_subtype(finished_study):
    enrichment = read_inflamed_rows(finished_study[0], "cluster_enrichment")
    tp53 = enrichment.filter(target="TP53", group="mutated")
    assert_significant_at_every_level(tp53)
    assert (tp53["ci_low"] > 2).all()
    assert enrichment.filter(target="KRAS", cancer_type="PANCAN")["p_value"].item() > 0.05
    groups = enrichment.filter(cancer_type="PANCAN", target_set="categorical")
    assert groups["group"].to_list() == ["cold", "hot", "mixed", "yes"]
    assert (groups["effect"][:3] > 1).to_list() == [False, True, False]


@pytest.mark.parametrize(("name", "families"), list(zip(ANALYSES, (15, 10, 15), strict=True)))
def test_result_schema_and_correction_families(finished_study, name, families):
    table = read_analysis(finished_study[0], name)
    assert list(table.schema.items())[: len(RESULT_SCHEMA)] == list(RESULT_SCHEMA.items())
    assert table["correction_family_id"].n_unique() == families
    assert (table["status"] == "ok").all()
    assert (table["q_value"] > 0).all()


def test_site_check_names_confounded_feature(finished_study):
    study, output = finished_study
    assert "hue in" in " ".join(output.split())
    assert set(read_result(study, "site_effects.parquet").filter("flagged")["feature"]) == {"hue"}


def test_row_order_and_umap_settings_do_not_affect_cluster_tests(finished_study, tmp_path):
    study = write_study(tmp_path, shuffle=True)
    run_cli("run", study, "--only", "clusters,gsea")
    for name in ("clusters.parquet", *(f"associations/{name}/*.parquet" for name in ANALYSES)):
        assert_frame_equal(read_result(study, name), read_result(finished_study[0], name), check_exact=True)
    before = get_record_times(study)
    with (study / "histoatlas.toml").open("a") as file:
        file.write("umap_min_dist = 0.5\n")
    run_cli("run", study, "--only", "clusters,gsea")
    assert get_recomputed_tasks(study, before) == {("clusters", "study")}


@pytest.mark.parametrize(
    ("n", "flat", "reason"),
    [
        (1, False, "no feature varies"),
        (2, False, "too few patients"),
        (5, False, "too few patients"),
        (20, True, "no feature varies"),
    ],
)
def test_cluster_tests_are_skipped_without_clusters(tmp_path, n, flat, reason):
    study = write_study(tmp_path, n, flat=flat)
    assert "clusters_found" in run_cli("run", study, "--only", "clusters,gsea")
    assert read_result(study, "clusters.parquet")["l1"].null_count() == n
    for task in Plan(Study(study)).list_tasks(ASSETS_BY_NAME["gsea"]):
        assert task.state is TaskState.skipped
        assert reason in task.reason


def test_small_cohort_has_unstable_clusters_and_test_statuses(tmp_path):
    study = write_study(tmp_path, 20, types=("A",), clusters="stable_jaccard = 0.99\nl1_patients_per_cluster = 2")
    output = run_cli("run", study, "--only", "clusters,gsea")
    assert read_result(study, "clusters.parquet")["l1"].n_unique() == 10
    for name in ANALYSES:
        statuses = read_analysis(study, name).filter(level="L1")["status"]
        assert statuses.str.starts_with("too few").all()
        assert len(statuses) >= 10
    assert "sample_sizes failed for cluster_survival" in output
    task = Plan(Study(study)).get_task(ASSETS_BY_NAME["clusters"])
    passed, message = task.asset.checks[0].evaluate(task)
    stable = read_result(study, "cluster_summary.parquet")["stable"]
    assert (passed, stable.all()) == (True, False)
    assert message.startswith(f"{stable.sum()} of {len(stable)} clusters recur")


def test_invalid_setting_is_named(tmp_path):
    study = write_study(tmp_path, 5, clusters="l2_min_k = 9")
    assert "l2_min_k must not be more than l2_max_k" in " ".join(run_cli("run", study, status=2).split())


def test_lymphocyte_rich_lusc_cluster_has_immune_gene_sets(shared_data, tmp_path):
    tcga = shared_data / "tcga"
    (tmp_path / "histoatlas.toml").write_text(
        f"""[tables]
        features = {{ path = "{tcga}/features/lusc.hifs.csv.gz", columns = '^DENSITY \\[' }}
        expression = "{tcga}/expression/lusc_htseq_counts.subset.tsv.gz"
        gene_sets = "{tcga}/molecular/h.all.v7.0.symbols.gmt"
        [gsea]
        permutations = 200
        [clusters]
        {FAST_SETTINGS}"""
    )
    run_cli("run", tmp_path, "--only", "gsea")
    lymphocytes = pl.col("feature").str.starts_with("DENSITY [LYMPHOCYTE CELLS] IN [TUMOR]")
    richest = read_result(tmp_path, "cluster_profiles.parquet").filter(lymphocytes, level="L2").top_k(1, by="z")
    rows = read_analysis(tmp_path, "gsea").filter(feature=f"L2-{richest['cluster'].item()}")
    assert rows.height == 50
    top = rows.filter("significant").top_k(3, by="effect")["target"]
    assert "HALLMARK_ALLOGRAFT_REJECTION" in top
