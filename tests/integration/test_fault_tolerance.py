"""Real processes that are killed, crash, run out of disk space or run concurrently."""

import os
import resource
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from histoatlas_assets.assets.slides.bands import bands
from histoatlas_assets.definitions import defs
from histoatlas_assets.orchestration.home import STUDY_VARIABLE
from histoatlas_core.segmentation import stitching
from tests.support.operations import (
    ProcessBarrier,
    assert_same_tables,
    build_command,
    build_staging_pattern,
    get_slide_key,
    open_study_instance,
    start_process,
    wait_until,
)
from tests.support.studies import (
    create_imported_study,
    create_synthetic_study,
    get_recomputed_tasks,
    get_record_times,
    read_result,
    run_cli,
)

ONLY = ("--only", "features")


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    study = create_imported_study(tmp_path_factory.mktemp("expected") / "study")
    run_cli("run", study, *ONLY)
    return study


@pytest.fixture
def study(tmp_path):
    return create_imported_study(tmp_path / "study")


def list_run_statuses(study):
    with open_study_instance(study) as instance:
        return [run.status.value for run in reversed(instance.get_runs())]


def has_exited(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE and psutil.Process(pid).num_threads() == 1
    except psutil.NoSuchProcess:
        return True


def test_killed_run_stops_its_worker_and_resumes_from_checkpoint(tmp_path, monkeypatch):
    study = create_synthetic_study(tmp_path / "study", 1, side_um=960, settings="[automation]\ncheckpoint_seconds = 0")
    fresh = shutil.copytree(study, tmp_path / "fresh")
    barrier = ProcessBarrier(tmp_path / "blocked", "checkpoints/cells/.*/0+3$")
    with start_process(build_command("run", study, "--only", "cells"), tmp_path / "log", barrier.environment) as run:
        worker = barrier.wait_until_blocked(run)
        run.kill()
        wait_until(lambda: has_exited(worker))
    assert not list(study.glob("results/slides/*/cells.parquet"))
    assert list_run_statuses(study) == ["STARTED"]

    tiles, map_tiles = [], stitching.map_tiles
    monkeypatch.setattr(
        stitching,
        "map_tiles",
        lambda slide, boxes, *arguments: tiles.append(boxes) or map_tiles(slide, boxes, *arguments),
    )
    run_cli("run", study, "--only", "cells")
    run_cli("run", fresh, "--only", "cells")
    resumed_tiles, all_tiles = tiles
    assert resumed_tiles == all_tiles[2:]
    assert_same_tables(study, fresh)
    assert read_result(study, "slides.parquet")["status", "n_cells"].row(0) > ("ok", 100)
    assert list_run_statuses(study) == ["FAILURE", "SUCCESS", "SUCCESS"]
    assert not [*study.glob("results/.work/scratch/*"), *study.glob("results/.work/checkpoints/*/*")]


def test_worker_crash_fails_only_its_slide(study, expected, tmp_path):
    arguments = build_command("run", study, *ONLY, "--workers", 1)
    with start_process(arguments, tmp_path / "log", {"CRASH_AT": build_staging_pattern("tissue_mask", "s0")}) as run:
        assert "tissue_mask of s0.svs: its worker died (signal 11" in run.assert_exit_status(1)
    assert read_result(study, "slides.parquet")["status"].to_list() == ["failed", "ok"]
    assert read_result(study, "features.parquet")["slide"].to_list() == ["s1.svs"]
    assert sorted(list_run_statuses(study)) == ["FAILURE", "FAILURE", "SUCCESS", "SUCCESS"]
    run_cli("run", study, *ONLY)
    assert_same_tables(study, expected)


def test_concurrent_runs_wait_for_lock_and_recompute_nothing(study, expected, tmp_path, monkeypatch):
    monkeypatch.setenv(STUDY_VARIABLE, str(study))
    monkeypatch.setitem(vars(bands), "compute", None)  # in this process, which stands for the UI's
    barrier = ProcessBarrier(tmp_path / "blocked", build_staging_pattern("bands", "s1"))
    with (
        ThreadPoolExecutor() as ui,
        start_process(build_command("run", study, *ONLY), tmp_path / "first", barrier.environment) as first,
    ):
        barrier.wait_until_blocked(first)
        job, instance = defs.resolve_job_def("process_slide"), open_study_instance(study)
        ui_run = ui.submit(job.execute_in_process, instance=instance, partition_key=get_slide_key("s1"))
        wait_until(lambda: ui_run.done() or len(list(study.glob(".dagster/histoatlas/running/*.run"))) == 2)
        with start_process(build_command("run", study, *ONLY), tmp_path / "second") as second:
            wait_until(lambda: "Waiting" in second.read_output(), second)
            assert list_run_statuses(study) == ["SUCCESS", "STARTED", "STARTED"]
            barrier.release_process()
            first.assert_exit_status(0)
            assert "Nothing to do" in second.assert_exit_status(0)
    assert ui_run.result().success
    assert list_run_statuses(study) == ["SUCCESS"] * 4
    assert_same_tables(study, expected)


def test_ctrl_c_stops_workers_and_records_no_failure(study, tmp_path):
    barrier = ProcessBarrier(tmp_path / "blocked", build_staging_pattern("cells", "s0"))
    restore_sigint = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # noqa: E731 (a background job ignores it)
    with start_process(
        build_command("run", study, *ONLY), tmp_path / "log", barrier.environment, preexec_fn=restore_sigint
    ) as run:
        worker = barrier.wait_until_blocked(run)
        os.killpg(run.pid, signal.SIGINT)
        run.assert_exit_status(130)
        assert has_exited(worker)
    assert list_run_statuses(study) == ["FAILURE"]
    assert not [*study.glob("results/records/*/*.failed.json"), *study.glob("results/.work/scratch/*")]


def test_full_disk_is_reported_and_next_run_finishes(expected, tmp_path):
    study = shutil.copytree(expected, tmp_path / "study")
    shutil.rmtree(study / "results" / "slides" / get_slide_key("s1"))
    before = get_record_times(study)
    limit_file_size = lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (8192, 8192))  # noqa: E731
    environment = {"PYTHONDONTWRITEBYTECODE": 1}
    with start_process(
        build_command("run", study, *ONLY), tmp_path / "log", environment, preexec_fn=limit_file_size
    ) as run:
        assert "finished work is kept" in run.assert_exit_status(1)
    assert not get_recomputed_tasks(study, before)
    run_cli("run", study, *ONLY)
    assert {partition for _, partition in get_recomputed_tasks(study, before)} == {get_slide_key("s1")}
    assert_same_tables(study, expected)
