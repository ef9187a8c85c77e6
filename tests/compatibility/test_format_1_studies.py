"""Studies written in format 1 open whole and stay up to date, and new results keep the stored names."""

import json
import shutil

import numpy as np
import polars as pl
import pytest
import zarr
from polars.testing import assert_frame_equal

from histoatlas_assets import api
from histoatlas_assets.assets.registry import ASSETS
from histoatlas_assets.incremental.planner import Plan
from histoatlas_assets.study.study import Study
from tests.support.studies import run_cli

STUDIES = ["table_study", "slide_study"]


def read_records(study):
    """Return the stored records by (asset name, partition key)."""
    return {
        (path.parent.name, "" if path.stem == "study" else path.stem): json.loads(path.read_bytes())
        for path in study.glob("results/records/*/*.json")
    }


def find_upgraded_assets(study):
    """Return the assets whose code version has been raised since the study ran, and those downstream of them."""
    stored_versions = {name: record["code_version"] for (name, _), record in read_records(study).items()}
    upgraded = set()
    for asset in ASSETS:
        has_new_version = asset.code_version > stored_versions.get(asset.name, asset.code_version)
        if has_new_version or any(dependency.name in upgraded for dependency in asset.deps):
            upgraded.add(asset.name)
    return upgraded


def plan_stored_tasks(study):
    """Return today's task for each stored record."""
    plan = Plan(Study(study))
    assets = {asset.name: asset for asset in ASSETS}
    return {(name, key): plan.get_task(assets[name], key) for name, key in read_records(study)}


def read_tissue_codes(slide_directory):
    return zarr.open_array(slide_directory / "masks.ome.zarr/labels/tissue/0", mode="r")[:]


@pytest.mark.parametrize(("name", "record_count"), [("table_study", 18), ("slide_study", 25)])
def test_stored_results_stay_up_to_date(format_1_copy, name, record_count):
    study = format_1_copy / name
    records, upgraded = read_records(study), find_upgraded_assets(study)
    assert len(records) == record_count
    assert not upgraded & {"slide_qc", "tissue_mask", "cells"}, "an upgrade must not repeat inference"
    for (asset_name, key), task in plan_stored_tasks(study).items():
        if asset_name not in upgraded:
            assert task.state == "done", (asset_name, key, task.reason)
            assert task.fingerprint == records[asset_name, key]["fingerprint"]


@pytest.mark.parametrize("name", STUDIES)
def test_api_returns_every_stored_table(format_1_copy, name):
    study = format_1_copy / name
    results, upgraded = api.open_study(study), find_upgraded_assets(study)
    for table_name, table in json.loads((format_1_copy / "expected/tables.json").read_bytes())[name].items():
        if table["asset"] in upgraded:
            assert table_name not in results.tables
        else:
            stored = pl.concat(pl.read_parquet(study / "results" / file) for file in table["files"])
            assert_frame_equal(results.table(table_name).select(stored.columns), stored)


@pytest.mark.parametrize("slide", ["trained.tiff", "imported"])
def test_api_returns_stored_segmentation(format_1_copy, slide):
    study = format_1_copy / "slide_study"
    (slide_directory,) = study.glob(f"results/slides/{slide.replace('.', '-')}-*")
    results = api.open_study(study)
    assert_frame_equal(results.cells(slide), pl.read_parquet(slide_directory / "cells.parquet"))
    np.testing.assert_array_equal(results.tissue(slide).codes, read_tissue_codes(slide_directory))


def test_run_keeps_stored_results(format_1_copy):
    study = format_1_copy / "slide_study"
    before, upgraded = read_records(study), find_upgraded_assets(study)
    run_cli("run", study)
    after = read_records(study)
    for (name, key), record in before.items():
        if name not in upgraded:
            assert after[name, key]["finished_at"] == record["finished_at"], (name, key)
    assert "Slides: 2 ok, 1 excluded" in run_cli("status", study)


@pytest.mark.parametrize("name", STUDIES)
def test_new_results_keep_stored_paths_columns_and_record_keys(format_1, format_1_copy, name):
    stored_study, new_study = format_1 / name, format_1_copy / name
    shutil.rmtree(new_study / "results")
    run_cli("run", new_study)

    new_records = read_records(new_study)
    for task_id, stored in read_records(stored_study).items():
        new = new_records[task_id]
        assert stored.keys() <= new.keys()
        assert set(stored["outputs"]) <= set(new["outputs"]), task_id
        if new["code_version"] == stored["code_version"]:
            assert stored["measures"].keys() <= new["measures"].keys(), task_id
    for path in stored_study.glob("results/**/*.parquet"):
        new_schema = pl.read_parquet_schema(new_study / path.relative_to(stored_study))
        assert dict(pl.read_parquet_schema(path)).items() <= dict(new_schema).items(), path


def test_default_model_results_are_stale_only_if_its_weights_changed(format_1_copy):
    study = format_1_copy / "default_model_study"
    records = read_records(study)
    tasks = {name: (task, records[name, key]) for (name, key), task in plan_stored_tasks(study).items()}
    assert tasks["slide_qc"][0].state == "done"
    for name in ("tissue_mask", "cells"):
        task, record = tasks[name]
        assert task.inputs | {"weights": record["inputs"]["weights"]} == record["inputs"]
        assert task.state == ("done" if task.inputs == record["inputs"] else "stale")


def test_status_leaves_default_model_results_readable(format_1_copy):
    study = format_1_copy / "default_model_study"
    run_cli("status", study)
    (slide_directory,) = study.glob("results/slides/*")
    cells = api.read_cells(slide_directory / "cells.parquet")
    assert dict(cells["cell_type"].value_counts().iter_rows()) == {"tumor": 183, "lymphocyte": 39, "fibroblast": 37}
    assert np.bincount(read_tissue_codes(slide_directory).ravel()).tolist() == [289, 665, 646]
