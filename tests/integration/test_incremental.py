"""An edit recomputes only what it affects, and the final tables equal those of a fresh run."""

import shutil

import polars as pl
import pytest

from histoatlas_assets.assets.cohort import patients
from histoatlas_assets.orchestration.instance import open_instance
from tests.support.operations import (
    assert_same_tables,
    create_survival_study,
    get_slide_key,
    open_study_instance,
    read_result_tables,
    replace_in_file,
)
from tests.support.studies import create_imported_study, get_recomputed_tasks, get_record_times, read_result, run_cli

SLIDE_ASSET_NAMES = {"slide_qc", "tissue_mask", "cells", "bands", "slide_features"}


@pytest.fixture(scope="module")
def finished_study(tmp_path_factory):
    study = create_survival_study(tmp_path_factory.mktemp("finished") / "study", slides=3)
    run_cli("run", study, "--only", "cox")
    return study


@pytest.fixture
def study(finished_study, tmp_path):
    return shutil.copytree(finished_study, tmp_path / "study")


def run_and_list_recomputed(study, *options, status=0):
    """Run, and return the recomputed assets by slide key, and those among the cohort tables and Cox."""
    before = get_record_times(study)
    run_cli("run", study, "--only", "cox", *options, status=status)
    slides, cohort_assets = {}, set()
    for asset_name, key in get_recomputed_tasks(study, before):
        (slides.setdefault(key, set()) if asset_name in SLIDE_ASSET_NAMES else cohort_assets).add(asset_name)
    return slides, cohort_assets & {"slide_table", "features", "cohort", "cox"}


def get_file_times(directory):
    return {path: path.stat().st_mtime_ns for path in directory.rglob("*") if path.is_file()}


def add_slide(study):
    pl.read_csv(study / "imports" / "s0.csv").head(1500).write_csv(study / "imports" / "s3.csv")
    with (study / "slides.csv").open("a") as manifest:
        manifest.write("s3.svs,imports/s3.csv,imports/mask.png,8\n")
    replace_in_file(study / "clinical.csv", "s2,", "s3,B,77,1\ns2,")


def edit_cells(study):
    pl.read_csv(study / "imports" / "s1.csv").head(1000).write_csv(study / "imports" / "s1.csv")


def remove_slide(study):
    replace_in_file(study / "slides.csv", "s0.svs,imports/s0.csv,imports/mask.png,8\n", "")


def edit_band_setting(study):
    replace_in_file(study / "histoatlas.toml", "[tables]", "[bands]\nfront_um = 80\n[tables]")


def edit_clinical_table(study):
    replace_in_file(study / "clinical.csv", ",77,", ",78,")


@pytest.fixture(scope="module")
def edited_study(finished_study, tmp_path_factory):
    """A study that was run after each of several edits, and what each run recomputed."""
    study = shutil.copytree(finished_study, tmp_path_factory.mktemp("edited") / "study", copy_function=shutil.copyfile)
    recomputed = {"copy": run_and_list_recomputed(study)}
    for edit in (add_slide, edit_cells, remove_slide, edit_band_setting, edit_clinical_table):
        edit(study)
        recomputed[edit.__name__] = run_and_list_recomputed(study)
    return study, recomputed


@pytest.mark.parametrize(
    ("edit", "expected_slide_assets", "expected_cohort_assets"),
    [
        ("add_slide", {"s3": SLIDE_ASSET_NAMES}, {"cohort", "cox"}),
        ("edit_cells", {"s1": {"cells", "bands", "slide_features"}}, {"cohort", "cox"}),
        ("remove_slide", {}, {"cox"}),
        ("edit_band_setting", {name: {"bands", "slide_features"} for name in ("s1", "s2", "s3")}, {"features"}),
    ],
)
def test_slide_edit_recomputes_only_affected_slides(edited_study, edit, expected_slide_assets, expected_cohort_assets):
    slide_assets, cohort_assets = edited_study[1][edit]
    assert slide_assets == {get_slide_key(name): assets for name, assets in expected_slide_assets.items()}
    assert cohort_assets >= expected_cohort_assets


def test_copy_with_new_timestamps_recomputes_nothing(edited_study):
    assert edited_study[1]["copy"] == ({}, set())


def test_clinical_edit_recomputes_only_cohort_and_statistics(edited_study):
    assert edited_study[1]["edit_clinical_table"] == ({}, {"cohort", "cox"})


def test_removed_slide_leaves_the_tables_but_keeps_its_results(edited_study):
    study, _ = edited_study
    assert read_result(study, "features.parquet")["slide"].to_list() == ["s1.svs", "s2.svs", "s3.svs"]
    assert (study / "results" / "slides" / get_slide_key("s0") / "cells.parquet").exists()


def test_moved_study_is_up_to_date(study, tmp_path):
    study = study.rename(tmp_path / "moved")
    before = get_file_times(study / "results")
    assert "Nothing to do" in run_cli("run", study, "--only", "cox")
    assert get_file_times(study / "results") == before


def test_incremental_results_equal_those_of_a_fresh_run(edited_study, tmp_path):
    study, _ = edited_study
    fresh = shutil.copytree(study, tmp_path / "fresh", ignore=shutil.ignore_patterns("results", ".dagster"))
    inputs = get_file_times(fresh)
    run_cli("run", fresh, "--only", "cox")
    assert inputs.items() <= get_file_times(fresh).items()
    assert_same_tables(study, fresh)
    assert any(name.startswith("associations/cox") for name in read_result_tables(study))


def test_removed_cancer_type_loses_statistics_and_partition(study):
    replace_in_file(study / "clinical.csv", ",B,", ",A,")
    run_and_list_recomputed(study)
    cox = pl.read_parquet(study / "results" / "associations" / "cox" / "**" / "*.parquet")
    assert set(cox["cancer_type"]) == {"A"}
    with open_study_instance(study) as instance:
        assert [name.split("-")[0] for name in instance.get_dynamic_partitions("cancer_types")] == ["A"]


def test_statistics_are_archived_when_recomputation_fails(study, monkeypatch):
    replace_in_file(study / "clinical.csv", "s1,B,", "s1,B,1")
    with monkeypatch.context() as patch:
        patch.setitem(vars(patients.cohort), "compute", lambda *_: 1 / 0)
        output = run_cli("run", study, "--only", "cox", status=1)
    assert output.count("Failed:") == 1
    assert "cohort stopped with ZeroDivisionError" in output
    results = study / "results"
    assert not [*results.glob("associations/**/*.parquet"), *results.glob("cohort/*")]
    assert list(results.glob("outdated/cox/*/associations/**/*.parquet"))
    with open_study_instance(study) as instance:
        assert len(instance.get_dynamic_partitions("cancer_types")) == 3
        assert instance.get_runs(limit=1)[0].job_name == "refresh_cohort"

    assert run_and_list_recomputed(study) == ({}, {"cohort", "cox"})
    assert not (results / "outdated").exists()


def test_failing_slide_is_retried_until_max_attempts_then_on_request(study):
    replace_in_file(study / "histoatlas.toml", "[tables]", "[automation]\nmax_attempts = 2\n[tables]")
    cells, failure = study / "imports" / "s2.csv", {get_slide_key("s2") + ".failed": {"cells"}}
    replace_in_file(cells, "fibroblast", "fibroblst")
    assert run_and_list_recomputed(study, status=1)[0] == failure
    assert read_result(study, "slides.parquet")["status"].to_list() == ["ok", "ok", "failed"]
    assert read_result(study, "cohort/patients.parquet")["patient"].to_list() == ["s0", "s1"]
    assert run_and_list_recomputed(study, status=1) == (failure, set())
    assert run_and_list_recomputed(study, status=1) == ({}, set())
    output = run_cli("run", study, "--only", "cox", status=1)
    assert "fibroblst" in output
    assert "--retry-failed" in output
    assert "1 given up" in run_cli("status", study)
    assert run_and_list_recomputed(study, "--retry-failed", status=1)[0] == failure

    replace_in_file(cells, "fibroblst", "fibroblast")
    assert run_and_list_recomputed(study)[0] == {}  # its previous results were kept, and are current again
    assert read_result(study, "features.parquet").height == 3


def test_renamed_slide_reuses_results_and_prune_deletes_old_key(study, finished_study, monkeypatch):
    replace_in_file(study / "slides.csv", "s2.svs", "A/s2.svs")
    monkeypatch.setattr("histoatlas_assets.assets.slides.cells.read_imported_cells", None)
    assert run_and_list_recomputed(study)[0] == {get_slide_key("A/s2.svs"): SLIDE_ASSET_NAMES}
    assert "histoatlas prune" in run_cli("status", study)

    before = get_file_times(study / "results")
    assert get_slide_key("s2") in run_cli("prune", study, "--dry-run")
    assert get_file_times(study / "results") == before
    run_cli("prune", study)
    deleted = before.keys() - get_file_times(study / "results").keys()
    assert deleted == {
        path for path in before if f"/{get_slide_key('s2')}" in path.as_posix() and path.suffix != ".lock"
    }
    assert run_and_list_recomputed(study) == ({}, set())
    renamed, old = (
        read_result(directory, "features.parquet").sort("patient").drop("slide")
        for directory in (study, finished_study)
    )
    assert renamed.equals(old)

    (study / "slides.csv").write_text("slide,cells,tissue,tissue_mpp\n")
    run_cli("prune", study, status=2)
    assert len(list((study / "results" / "slides").iterdir())) == 3


def test_dry_run_reuses_slides_and_leaves_results_unchanged(study, monkeypatch):
    monkeypatch.setattr("histoatlas_core.cohort.subsample.MAX_CANCER_TYPES", 1)
    monkeypatch.setattr("histoatlas_assets.assets.slides.cells.read_imported_cells", None)
    before = get_file_times(study / "results") | get_file_times(study / ".dagster" / "history")
    run_cli("run", study, "--only", "cox", "--dry-run")
    assert get_file_times(study / "results") | get_file_times(study / ".dagster" / "history") == before
    assert pl.read_parquet(study / "results-dry-run" / "slides.parquet")["slide"].to_list() == ["s0.svs", "s2.svs"]
    assert list(study.glob("results-dry-run/associations/cox/**/*.parquet"))


def test_slides_segmented_by_different_models_are_named(study):
    assert "mixed_models" not in run_cli("status", study)
    replace_in_file(study / "results" / "records" / "cells" / f"{get_slide_key('s1')}.json", '"imported"', '"compact"')
    (line,) = [line for line in run_cli("status", study).splitlines() if "mixed_models" in line]
    assert "cells: compact for s1.svs; imported for s0.svs, s2.svs." in line


@pytest.mark.parametrize("has_user_settings", [False, True])
def test_telemetry_stays_disabled_under_path_with_glob_characters(tmp_path, monkeypatch, has_user_settings):
    (home := tmp_path / "user").mkdir()
    monkeypatch.setenv("HOME", str(home))
    study = create_imported_study(tmp_path / "why? [2]", slides=1)
    if has_user_settings:
        (study / ".dagster").mkdir()
        (study / ".dagster" / "dagster.yaml").write_text("nux:\n  enabled: false\n")
    assert "Telemetry" not in run_cli("run", study, "--only", "tissue", "--dry-run")
    assert "Telemetry" not in run_cli("run", study, "--only", "tissue")
    assert not (home / ".dagster").exists()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["user", study.name]
    with open_instance(study / ".dagster") as instance:
        assert (instance.get_runs_count(), instance.get_settings("nux")) == (2, {"enabled": False})
