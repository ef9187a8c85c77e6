"""The association assets, run from precomputed tables through the command line."""

import shutil

import numpy as np
import polars as pl
import pytest

from histoatlas_assets.assets.associations import RESULTS
from histoatlas_assets.incremental.planner import Plan
from histoatlas_assets.study.study import Study
from histoatlas_core.statistics.enrichment.gene_sets import GENE_PANEL
from histoatlas_core.statistics.inference.results import RESULT_SCHEMA
from tests.support.statistics_cohorts import simulate_patients, simulate_survival
from tests.support.studies import get_recomputed_tasks, get_record_times, read_result, run_cli

ONLY = ("--only", ",".join(RESULTS))


def write_study(directory, settings="", **tables):
    for kind, table in tables.items():
        table.write_csv(directory / f"{kind}.csv")
    lines = "".join(f'{kind} = "{kind}.csv"\n' for kind in tables)
    (directory / "histoatlas.toml").write_text(f"[tables]\n{lines}[statistics]\n{settings}\n")
    return directory


def evaluate_checks(study, analysis, cancer_type, *names):
    (task,) = (task for task in Plan(Study(study)).list_tasks(RESULTS[analysis][0]) if task.cancer_type == cancer_type)
    return {check.name: check.evaluate(task) for check in task.asset.checks if not names or check.name in names}


@pytest.fixture(scope="module")
def atlas(tmp_path_factory):
    """PAAD and PRAD differ in `by_type` and in every target. `signal` drives survival and TP53 within each of them.
    PRAD has no stage and one sex, and TINY is too small for anything."""
    rng, types = np.random.default_rng(0), np.array(["PAAD"] * 200 + ["PRAD"] * 200 + ["TINY"] * 12)
    n, prostate = len(types), pl.col("cancer_type") == "PRAD"
    shift, signal = 2.0 * (types == "PAAD"), rng.normal(size=n)
    days, events = simulate_survival(rng, signal + 0.5 * shift)
    patients = simulate_patients(n).with_columns(cancer_type=types, os_days=days, os_event=events.astype(int))
    patient_ids = patients.select("patient")
    expression = {gene: 9 + shift + rng.normal(size=n) for gene in (*GENE_PANEL[::3], "UNLISTED")}
    study = write_study(
        tmp_path_factory.mktemp("atlas"),
        clinical=patients.with_columns(
            stage=pl.when(~prostate).then("stage"), sex=pl.when(prostate).then(pl.lit("male")).otherwise("sex")
        ),
        features=patient_ids.with_columns(signal=signal, by_type=shift + rng.normal(size=n), flat=1.0),
        expression=patient_ids.with_columns(**expression | {"TP53": 9 + shift + signal}),
        continuous=patient_ids.with_columns(score=shift + rng.normal(size=n), purity=patients["purity"]),
        mutations=patient_ids.with_columns(
            TP53=(signal + shift + rng.normal(size=n) > 1.2) * 1, KMT2D=(np.arange(n) < 2) * 1
        ),
        categorical=patient_ids.with_columns(
            subtype=np.array(list("abc"))[np.digitize(shift + rng.normal(size=n), [0, 2])]
        ),
    )
    run_cli("run", study, *ONLY)
    return study


@pytest.mark.parametrize("analysis", RESULTS)
def test_every_planned_test_has_a_row_in_the_result_schema(atlas, analysis):
    table = read_result(atlas, f"associations/{analysis}")
    assert list(table.schema.items())[: len(RESULT_SCHEMA)] == list(RESULT_SCHEMA.items())
    targets = table.select("target_set", "target").n_unique()
    assert table.height == table.select("cancer_type", "feature", "target_set", "target", "model").n_unique()
    assert table.height == 4 * 3 * 3 * targets
    for column in ("effect", "ci_low", "ci_high", "p_value", "q_value", "mdes"):
        assert table[column].is_finite().fill_null(False).equals(table["status"] == "ok")
    assert table["p_value"].min() > 0
    assert set(table.filter(cancer_type="TINY")["status"]) == {"too few patients"}
    assert "ok" not in table.filter(feature="flat")["status"]
    used = table.filter(pl.col("target") != "purity", cancer_type="PRAD", feature="signal")["model", "covariates"]
    assert set(used.rows()) == {("unadjusted", ""), ("minimal", "age"), ("full", "age, purity, site")}


@pytest.mark.parametrize("analysis", RESULTS)
def test_pooled_cohort_is_stratified_by_cancer_type(atlas, analysis):
    pooled = read_result(atlas, f"associations/{analysis}").filter(cancer_type="PANCAN", status="ok")
    assert pooled.filter(feature="by_type")["q_value"].min() > 0.05
    planted = pooled.filter(pl.col("target").is_in(["os", "TP53"]), feature="signal")
    assert planted["evidence"].to_list() == ["strong"] * 3
    assert planted["n"].to_list() == [412] * 3


def test_target_sets_and_correction_families(atlas):
    spearman, groups = (
        read_result(atlas, f"associations/{name}").filter(cancer_type="PAAD") for name in ("spearman", "categorical")
    )
    assert set(spearman.filter(target_set="expression")["target"]) == {*GENE_PANEL[::3], "TP53"}
    assert set(spearman["target_set"]) == {"expression", "pathways", "continuous"}
    assert spearman["correction_family_id"].n_unique() == 9
    assert set(spearman.filter(target="purity", model="full")["covariates"]) == {"age, sex, stage, site"}
    assert set(groups["target_set", "target"].rows()) == {
        ("mutations", "TP53"),
        ("mutations", "KMT2D"),
        ("categorical", "subtype"),
    }
    assert groups["correction_family_id"].n_unique() == 9
    assert groups.filter(target="TP53", feature="signal")["group", "direction"].rows() == [("mutated", 1)] * 3


def test_rmst_horizons_detectable_effects_and_curves(atlas):
    rmst = read_result(atlas, "associations/rmst").filter(status="ok")
    assert set(rmst["cancer_type", "horizon_days"].rows()) >= {("PAAD", 730), ("PRAD", 1825), ("PANCAN", 1095)}
    cox = read_result(atlas, "associations/cox").filter(status="ok")
    np.testing.assert_allclose(cox["mdes"], np.exp(2.8016 / np.sqrt(cox["n_events"])), rtol=1e-4)
    np.testing.assert_allclose(cox["mdes_median_split"], cox["mdes"] ** 2)
    curves = read_result(atlas, "kaplan_meier").filter(
        cancer_type="PRAD", feature="signal", target="os", split="median"
    )
    assert curves["group", "n"].rows() == [("low", 100), ("high", 100)]
    assert curves["events"].list.sum().sum() == cox.filter(cancer_type="PRAD")["n_events"][0]


def test_sample_size_check_fails_only_for_small_cohort(atlas):
    assert all(result.passed for name in RESULTS for result in evaluate_checks(atlas, name, "PAAD").values())
    assert evaluate_checks(atlas, "cox", "TINY")["sample_sizes"] == (
        False,
        "0 of 9 tests have an estimate. Too few patients: 9.",
    )


def test_family_size_check_detects_missing_row(atlas, tmp_path):
    study = shutil.copytree(atlas, tmp_path / "copy")
    (path,) = study.glob("results/associations/cox/PAAD*")
    pl.read_parquet(path)[1:].write_parquet(path)
    passed, message = evaluate_checks(study, "cox", "PAAD", "family_sizes")["family_sizes"]
    assert not passed
    assert "cox/PAAD/os/unadjusted" in message


def test_setting_recomputes_only_dependent_assets(atlas, tmp_path):
    study = shutil.copytree(atlas, tmp_path / "copy")
    before = get_record_times(study)
    with (study / "histoatlas.toml").open("a") as file:
        file.write("ph_fail_p = 0.999\nhorizon_days_by_type = { PAAD = 365, PRAD = 1825 }\n")
    run_cli("run", study, *ONLY)
    assert sorted(asset_name for asset_name, _ in get_recomputed_tasks(study, before)) == ["cox"] * 4 + ["rmst"]
    assert set(read_result(study, "associations/cox").filter(status="ok")["ph_flag", "primary_effect"].rows()) == {
        ("fail", "rmst")
    }
    with (study / "histoatlas.toml").open("a") as file:
        file.write("permutation = 10\n")
    assert "Did you mean 'permutations'" in " ".join(run_cli("run", study, status=2).split())


def test_study_without_clinical_table_or_panel_genes(tmp_path):
    patient_ids, values = simulate_patients(40).select("patient"), np.random.default_rng(1).normal(9, 1, (3, 40))
    tables = {
        "features": patient_ids.with_columns(x=values[0]),
        "expression": patient_ids.with_columns(ONE=values[1], TWO=values[2]),
    }
    run_cli("run", write_study(tmp_path, **tables), *ONLY)
    assert [path.name for path in (tmp_path / "results" / "associations").iterdir()] == ["spearman"]
    table = read_result(tmp_path, "associations/spearman")
    assert table["target", "covariates", "status"].rows() == [("ONE", "", "ok"), ("TWO", "", "ok")] * 3
    run_cli("run", write_study(tmp_path, 'genes = ["TP53"]', **tables), *ONLY)
    assert read_result(tmp_path, "associations/spearman").is_empty()


def test_cancer_type_absent_from_target_table_passes_checks(tmp_path):
    patients, values = simulate_patients(90, 2), np.random.default_rng(2).normal(size=(2, 90))
    scores = patients.select("patient", score=values[1]).filter(patients["cancer_type"] == "A")
    write_study(tmp_path, clinical=patients, features=patients.select("patient", x=values[0]), continuous=scores)
    assert "sample_sizes" not in run_cli("run", tmp_path, "--only", "spearman")
    assert read_result(tmp_path, "associations/spearman").filter(cancer_type="B")["n"].to_list() == [0] * 3


def test_lusc_lymphocyte_density_correlates_with_cd3e_and_til_fraction(shared_data, tmp_path):
    (tmp_path / "tcga").symlink_to(shared_data / "tcga")
    (tmp_path / "histoatlas.toml").write_text(r"""[tables]
features = { path = "tcga/features/lusc.hifs.csv.gz", columns = '^DENSITY \[LYMPHOCYTE CELLS\] IN \[TUMOR\]' }
expression = "tcga/expression/lusc_htseq_counts.subset.tsv.gz"
continuous = { path = "tcga/molecular/thorsson_2018_table_S1.csv.gz", columns = "^TIL" }
""")
    run_cli("run", tmp_path, "--only", "spearman")
    table = read_result(tmp_path, "associations/spearman").filter(model="unadjusted")
    for target, rho, n in [("CD3E", 0.46, 410), ("TIL Regional Fraction", 0.64, 325)]:
        assert table.filter(target=target)["effect", "n", "evidence"].row(0) == (
            pytest.approx(rho, abs=0.01),
            n,
            "strong",
        )
