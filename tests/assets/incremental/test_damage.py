"""Damaged outputs and records are named by every reader, recomputed by ``run``, and never passed downstream."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

from histoatlas_assets import api, hashing
from histoatlas_assets.assets.registry import ASSETS, ASSETS_BY_NAME
from histoatlas_assets.incremental.executor import execute_task
from histoatlas_assets.incremental.planner import Plan
from histoatlas_assets.queries.staleness import describe_damaged_results
from histoatlas_assets.results.checkpoints import TileCheckpoints
from histoatlas_assets.results.images import save_image
from histoatlas_assets.results.ome_zarr import write_labels, write_overview
from histoatlas_assets.results.records import Record
from histoatlas_assets.results.store import ResultStore
from histoatlas_assets.study.study import Study
from histoatlas_core.labels import TISSUE_COLORS
from tests.support.in_process_runner import update_results
from tests.support.operations import assert_same_tables, create_survival_study, get_slide_key, replace_in_file
from tests.support.studies import get_recomputed_tasks, get_record_times, read_result, run_cli

FORMAT_1_FIXTURES = Path(__file__).parents[2] / "fixtures" / "format_1"
SLIDE_KEY = get_slide_key("s0")
TISSUE_CHUNK = f"slides/{SLIDE_KEY}/masks.ome.zarr/labels/tissue/0/c/0/0"
RESULT_NAMES = ["cox", "report"]


def delete_file(path):
    path.unlink()


def halve_file(path):
    os.truncate(path, path.stat().st_size // 2)


def empty_file(path):
    os.truncate(path, 0)


def zero_file(path):
    path.write_bytes(bytes(path.stat().st_size))


def write_empty_object(path):
    path.write_text("{}")


def remove_manifests(study):
    """Convert the records to format 1."""
    for path in study.glob("results/records/*/*.json"):
        record = json.loads(path.read_bytes())
        del record["files"]
        path.write_text(json.dumps(record))
    (study / "results" / "format.json").write_text('{"version": 1}')


@pytest.fixture(scope="module")
def finished_study(tmp_path_factory):
    study = create_survival_study(tmp_path_factory.mktemp("damage") / "study", slides=1)
    update_results(study, RESULT_NAMES)
    return study


@pytest.fixture(params=["format 2", "format 1"])
def study(finished_study, tmp_path, request):
    study = shutil.copytree(finished_study, tmp_path / "study")
    if request.param == "format 1":
        remove_manifests(study)
    return study


@pytest.mark.parametrize(
    ("pattern", "damage", "expected_assets"),
    [
        (TISSUE_CHUNK, delete_file, {"tissue_mask", "bands"}),
        (TISSUE_CHUNK, halve_file, {"tissue_mask", "bands"}),
        (TISSUE_CHUNK.replace("tissue", "bands"), delete_file, {"bands"}),
        ("slides/*/masks.ome.zarr/labels/zarr.json", write_empty_object, {"bands"}),
        ("slides/*/cells.parquet", halve_file, {"cells"}),
        ("slides/*/cells.parquet", zero_file, {"cells"}),
        ("features.parquet", empty_file, {"features"}),
        ("cohort/patients.parquet", delete_file, {"cohort"}),
        ("associations/cox/*", halve_file, {"cox"}),
        ("report.html", halve_file, {"report"}),
        ("records/cells/*", write_empty_object, {"cells"}),
        ("records/cohort/*", write_empty_object, {"cohort"}),
    ],
)
def test_damage_is_named_and_only_the_damaged_result_is_recomputed(
    study, finished_study, pattern, damage, expected_assets
):
    (path,) = (study / "results").glob(pattern)
    damage(path)
    expected_path = path.relative_to(study).as_posix().partition("/labels")[0]
    assert expected_path in api.open_study(study).outdated[0]

    record_times = get_record_times(study)
    update_results(study, RESULT_NAMES)
    assert {name for name, _ in get_recomputed_tasks(study, record_times)} == expected_assets
    assert api.open_study(study).outdated == []
    assert_same_tables(study, finished_study)


def test_intact_copy_with_new_modification_times_is_current(study, tmp_path):
    copy = shutil.copytree(study, tmp_path / "copy", copy_function=shutil.copyfile)
    record_times = get_record_times(copy)
    update_results(copy, RESULT_NAMES)
    assert not get_recomputed_tasks(copy, record_times)


def test_unmodified_outputs_are_not_read(study, monkeypatch):
    monkeypatch.setattr("histoatlas_assets.results.integrity.hash_file", None)
    monkeypatch.setattr("histoatlas_assets.results.format_1._is_image_intact", None)
    assert describe_damaged_results(Plan(Study(study))) == []


def test_lost_chunk_is_not_read_as_glass_after_a_setting_changes(study, finished_study):
    delete_file(study / "results" / TISSUE_CHUNK)
    replace_in_file(study / "histoatlas.toml", "[tables]", "[bands]\nfront_um = 80\n[tables]")
    bands_task = execute_task(Plan(Study(study)).get_task(ASSETS_BY_NAME["bands"], SLIDE_KEY))
    assert (bands_task.state, bands_task.reason) == ("stale", "waits for tissue_mask")

    assert "tissue_mask of s0.svs is damaged" in run_cli("run", study, "--only", "features")
    actual, expected = (read_result(root, "features.parquet") for root in (study, finished_study))
    assert actual["tumor_area_fraction"].item() == expected["tumor_area_fraction"].item() > 0


def test_status_export_and_api_name_the_damaged_file(study):
    halve_file(study / "results" / "slides" / SLIDE_KEY / "cells.parquet")
    expected = f"cells of s0.svs is damaged: results/slides/{SLIDE_KEY}/cells.parquet"
    assert expected in run_cli("status", study)
    assert expected in run_cli("export", study, "--format", "csv", status=2)
    assert expected in run_cli("export", study, "--format", "geoparquet", status=1)
    results = api.open_study(study)
    for read in (lambda: results.cells("s0"), lambda: results.table("features")):
        with pytest.raises(api.InputError, match=expected):
            read()


def test_renamed_slide_does_not_reuse_a_damaged_output(study):
    halve_file(study / "results" / "slides" / SLIDE_KEY / "cells.parquet")
    replace_in_file(study / "slides.csv", "s0.svs", "A/s0.svs")
    update_results(study, ["features"])
    assert api.open_study(study).cells("s0").height == 2000


def test_reused_tissue_mask_does_not_depend_on_the_bands_inside_it(study):
    replace_in_file(study / "slides.csv", "s0.svs", "A/s0.svs")
    replace_in_file(study / "histoatlas.toml", "[tables]", "[bands]\nfront_um = 200\n[tables]")
    assert describe_damaged_results(update_results(study, ["features"])) == []


@pytest.mark.parametrize("text", ["", "[]", "null", '{"fingerprint": 1}', '{"fingerprint": "a", "data_v'])
def test_malformed_record_is_damage(tmp_path, text):
    path = tmp_path / "results" / "records" / "cohort" / "study.json"
    path.parent.mkdir(parents=True)
    path.write_text(text)
    store = ResultStore(tmp_path / "results")
    assert store.read_record("cohort", "") is None
    assert store.find_record_damage("cohort", "") == "results/records/cohort/study.json is not a valid record"


@pytest.mark.parametrize("name", ["table_study", "slide_study"])
def test_loss_or_truncation_of_any_released_format_1_file_is_detected(tmp_path, name):
    study = Study(shutil.copytree(FORMAT_1_FIXTURES / name, tmp_path / name))
    store = study.store
    records = [store.read_record(asset.name, key) for asset in ASSETS for key in store.list_partition_keys(asset.name)]
    paths = [path for path in store.directory.rglob("*.*") if path.is_file() and "records" not in path.parts]
    paths += [path for path in store.directory.glob("slides/**/c/**/*") if path.is_file()]
    paths.remove(store.directory / "format.json")
    assert len(paths) > 40
    assert not any(map(store.find_output_damage, records))
    for path in paths:
        content = path.read_bytes()
        owners = [
            record for record in records if any(map(path.is_relative_to, map(store.directory.joinpath, record.outputs)))
        ]
        for damage in (halve_file, delete_file):
            damage(path)
            assert any(map(store.find_output_damage, owners)), (path, damage.__name__)
        path.write_bytes(content)


@pytest.fixture
def sparse_mask(tmp_path):
    """A format 1 mask of three chunks: tissue, glass (which Zarr does not write) and tissue. One is black."""
    codes, overview = np.zeros((16, 3000), np.uint8), np.full((16, 3000, 3), 240, np.uint8)
    codes[:, :900], codes[4:8, 2500:2504], overview[:, 1024:2048] = 1, 2, 0
    store = ResultStore(tmp_path / "results")
    paths = store.paths.get_slide_paths("s")
    write_overview(paths.masks, overview)
    write_labels(paths.masks, "tissue", codes, TISSUE_COLORS, label_names=["tissue"])
    save_image(paths.overview, overview)
    return store, Record("a", "a", 1, "0.1.0", {}, paths.to_relative_paths(paths.masks)), paths.masks


def test_unwritten_fill_value_chunk_is_not_damage(sparse_mask):
    store, record, masks = sparse_mask
    assert not (masks / "labels/tissue/0/c/0/1").exists()
    assert not (masks / "0/c/0/0/1").exists()
    assert store.find_output_damage(record) is None


@pytest.mark.parametrize("chunk", ["labels/tissue/0/c/0/2", "labels/tissue/1/c/0/1", "0/c/0/0/2", "1/c/0/0/0"])
def test_deleted_chunk_of_a_sparse_format_1_mask_is_damage(sparse_mask, chunk):
    store, record, masks = sparse_mask
    delete_file(masks / chunk)
    assert "has a missing or corrupt chunk" in store.find_output_damage(record)


def test_format_1_mask_is_decoded_once_while_unchanged(sparse_mask, monkeypatch):
    store, record, _ = sparse_mask
    monkeypatch.setattr(hashing, "_CLOCK_TICK_S", -1)
    assert store.find_output_damage(record) is None
    monkeypatch.setattr("zarr.open_array", None)
    assert store.find_output_damage(record) is None


def test_damaged_checkpoint_is_discarded(finished_study, tmp_path):
    nuclei, directory = api.open_study(finished_study).cells("s0"), tmp_path / "checkpoints" / "attempt"
    list(TileCheckpoints(directory, 0).resume_tiles([nuclei, nuclei], np.zeros((2, 2), bool)))
    assert TileCheckpoints(directory, 0).finished_tile_count == 2
    halve_file(min(directory.glob("*/rows.parquet")))
    assert TileCheckpoints(directory, 0).finished_tile_count == 0
