"""Results stay readable when their inputs are absent, the embedded model is upgraded, or the study is read-only."""

import errno
import os
import shutil
from pathlib import Path

import polars as pl
import pytest

from histoatlas_assets import api
from histoatlas_assets.assets.registry import ASSETS_BY_NAME
from histoatlas_assets.errors import StorageError
from histoatlas_assets.incremental.executor import execute_task
from histoatlas_assets.incremental.planner import Plan
from histoatlas_assets.queries.staleness import describe_stale_results
from histoatlas_assets.sources.models.registry import EMBEDDED_MODELS
from histoatlas_assets.study.study import Study
from tests.support.in_process_runner import update_results
from tests.support.operations import create_survival_study, get_slide_key, replace_in_file
from tests.support.studies import read_result, run_cli

FORMAT_1_FIXTURES = Path(__file__).parents[2] / "fixtures" / "format_1"


def list_result_files(study):
    return {path: path.stat().st_mtime_ns for path in (study / "results").rglob("*")}


def read_tables(study):
    results = api.open_study(study)
    assert results.outdated == []
    return {name: results.table(name).write_csv() for name in ("slides", "features", "cohort_patients")}


@pytest.fixture
def fixtures(tmp_path):
    return shutil.copytree(FORMAT_1_FIXTURES, tmp_path / "format_1")


@pytest.fixture(scope="module")
def finished_imported_study(tmp_path_factory):
    study = create_survival_study(tmp_path_factory.mktemp("stored") / "study", slides=2)
    replace_in_file(study / "imports" / "s1.csv", "fibroblast", "fibroblst")
    run_cli("run", study, "--only", "cox", status=1)
    return study


@pytest.fixture
def imported_study(finished_imported_study, tmp_path):
    """A study with one finished slide and one failed slide."""
    return shutil.copytree(finished_imported_study, tmp_path / "study")


@pytest.mark.parametrize("keeps_mount_point", [False, True])
def test_study_directory_alone_is_readable(fixtures, tmp_path, keeps_mount_point):
    expected_tables = read_tables(fixtures / "slide_study")
    study = (fixtures / "slide_study").rename(tmp_path / "shared")  # its models are left behind
    shutil.rmtree(study / "slides")
    if keeps_mount_point:
        (study / "slides").mkdir()
    files = list_result_files(study)

    assert read_tables(study) == expected_tables
    assert api.open_study(study).cells("trained").height > 0
    output = run_cli("export", study, "--format", "csv,geojson", "--slide", "trained")
    assert "are absent, so their results are read as stored" in output
    assert len(list(study.glob("exports/slides/*/*.geojson"))) == 3
    assert list_result_files(study) == files


@pytest.mark.parametrize("keeps_mount_point", [False, True])
@pytest.mark.parametrize("name", ["slide_study", "default_model_study"])
def test_run_without_the_slides_changes_nothing(fixtures, name, keeps_mount_point):
    study = fixtures / name
    shutil.rmtree(study / "slides")
    if keeps_mount_point:
        (study / "slides").mkdir()
    files = list_result_files(study)
    for command in ("run", "prune"):
        assert "slides" in run_cli(command, study, status=2)
    assert list_result_files(study) == files
    assert api.open_study(study).tissue(api.open_study(study).slides[-1]).codes.any()


def test_table_study_is_readable_without_its_tables_or_slides_directory(fixtures):
    study = fixtures / "table_study"
    expected_names = api.open_study(study).tables
    with (study / "histoatlas.toml").open("a") as file:
        file.write('\n[slides]\nfolder = "unmounted"\n')
    for path in study.glob("*.csv"):
        path.unlink()
    results = api.open_study(study)
    assert (results.tables, results.outdated) == (expected_names, [])
    assert any("clinical.csv" in note for note in results.notes)


def test_failed_slide_stays_failed_when_the_imports_are_absent(imported_study):
    expected_tables = read_tables(imported_study)
    shutil.rmtree(imported_study / "imports")
    assert read_tables(imported_study) == expected_tables
    assert read_result(imported_study, "slides.parquet")["status"].to_list() == ["ok", "failed"]


def test_changed_setting_is_named_and_its_results_are_withheld(imported_study):
    replace_in_file(imported_study / "histoatlas.toml", "[tables]", "[bands]\nfront_um = 80\n[tables]")
    assert "bands of s0.svs is stale (changed: front_um (50.0 to 80.0))." in run_cli("status", imported_study)
    assert api.open_study(imported_study).tables == []


def test_changed_table_and_upstream_result_are_named(imported_study):
    replace_in_file(imported_study / "clinical.csv", "s0,A,", "s0,A,1")
    assert describe_stale_results(Plan(Study(imported_study))) == ["cohort is stale (changed: [tables] clinical)."]
    plan = Plan(Study(imported_study))
    execute_task(plan.get_task(ASSETS_BY_NAME["cohort"]))
    assert "cox of A is stale (changed: the result of cohort)." in describe_stale_results(plan)


@pytest.fixture
def upgraded_study(fixtures, monkeypatch):
    """A finished study whose embedded model was then replaced, as by an upgrade."""
    study = fixtures / "slide_study"
    shutil.rmtree(study / "results")
    (study / "manifest.csv").write_text("slide\ntrained.tiff\n")
    (study / "histoatlas.toml").write_text('[slides]\nmanifest = "manifest.csv"\n[qc]\nmin_tissue_mm2 = 0.01\n')
    with monkeypatch.context() as patch:
        patch.setitem(EMBEDDED_MODELS, "compact", fixtures / "unet_model")
        update_results(study, ["features"])
    return study


def test_results_of_earlier_embedded_weights_are_stale_but_readable(upgraded_study):
    expected = "is stale (changed: the weights of the embedded model 'compact'"
    status = run_cli("status", upgraded_study)
    assert f"tissue_mask of trained.tiff {expected}" in status
    assert f"cells of trained.tiff {expected}" in status

    assert "earlier weights" in run_cli("export", upgraded_study, "--format", "csv,geoparquet")
    exported = pl.read_csv(upgraded_study / "exports" / "tables" / "features.csv")
    assert exported["slide"].to_list() == ["trained.tiff"]
    assert api.open_study(upgraded_study).cells("trained").height > 0

    replace_in_file(upgraded_study / "histoatlas.toml", "[qc]", '[models]\ncells = "threshold"\n[qc]')
    with pytest.raises(api.InputError, match="changed: the model's weights"):
        api.open_study(upgraded_study).cells("trained")


def test_released_default_model_results_are_readable(fixtures):
    results = api.open_study(fixtures / "default_model_study")
    assert results.outdated == []
    assert results.cells(results.slides[0]).height == 259


@pytest.mark.parametrize("command", ["run", "prune"])
def test_read_only_study_gets_one_line(imported_study, monkeypatch, command):
    """Permission bits do not bind root, so the test replaces the system call."""
    access = os.access
    monkeypatch.setattr(os, "access", lambda path, mode, **options: mode != os.W_OK and access(path, mode, **options))
    (line,) = run_cli(command, imported_study, status=1).splitlines()
    assert "is read-only. Make the study writable" in line


def test_write_to_a_read_only_file_system_is_a_storage_error(imported_study, monkeypatch):
    def refuse_directory(path, *arguments, **options):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS), str(path))

    (imported_study / "results" / "slides" / get_slide_key("s0") / "cells.parquet").unlink()
    task = Plan(Study(imported_study)).get_task(ASSETS_BY_NAME["cells"], get_slide_key("s0"))
    monkeypatch.setattr(Path, "mkdir", refuse_directory)
    with pytest.raises(StorageError, match="is read-only"):
        execute_task(task)
    assert "is read-only. Choose another directory with --out" in run_cli(
        "export", imported_study, "--format", "geoparquet", status=2
    )
