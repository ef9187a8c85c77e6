"""The sensor and the schedule."""

import sys
import time
from datetime import UTC, datetime, timedelta
from pathlib import Path

import dagster as dg
import pytest
from dagster._core.scheduler.instigation import ScheduleInstigatorData

from histoatlas_assets.assets.slides.cells import cells
from histoatlas_assets.definitions import defs
from histoatlas_assets.orchestration.home import STUDY_VARIABLE
from histoatlas_assets.orchestration.orphaned_runs import mark_run_active
from histoatlas_assets.study.study import Study
from tests.support.dagster_runs import evaluate_sensor, execute_job, write_manifest
from tests.support.operations import REPOSITORY, get_slide_key, replace_in_file, start_process, wait_until
from tests.support.studies import read_result, run_cli


def list_partition_keys(tick):
    return [request.partition_key for request in tick.run_requests]


def execute_requests(instance, tick):
    return [
        execute_job(
            instance, request.job_name, request.partition_key, request.asset_selection, tags=request.tags
        ).success
        for request in tick.run_requests
    ]


def create_started_run(instance, request):
    job = defs.resolve_job_def(request.job_name)
    return instance.create_run_for_job(job, status=dg.DagsterRunStatus.STARTED, tags=request.tags)


def test_sensor_waits_for_files_to_settle(study, instance):
    assert not evaluate_sensor(instance).run_requests
    write_manifest(study, 4)
    replace_in_file(study / "histoatlas.toml", "settle_seconds = 0", "settle_seconds = 3000")
    assert "being copied: 3" in evaluate_sensor(instance).skip_message
    assert instance.get_dynamic_partitions("slides") == [get_slide_key("s0")]


def test_sensor_skips_tick_while_study_is_locked(study, instance):
    write_manifest(study, 4)
    with Study(study).store.get_run_lock():
        assert "`histoatlas run` holds the study lock" in evaluate_sensor(instance).skip_message


def test_sensor_counts_active_runs_towards_batch_size(study, instance):
    write_manifest(study, 4)
    tick = evaluate_sensor(instance)
    assert list_partition_keys(tick) == [get_slide_key("s1"), get_slide_key("s2")]
    assert len(instance.get_dynamic_partitions("slides")) == 4
    create_started_run(instance, tick.run_requests[0])
    assert list_partition_keys(evaluate_sensor(instance)) == [get_slide_key("s2")]


def test_sensor_refreshes_cohort_and_leaves_cancelled_and_failed_slides_to_schedule(study, instance):
    write_manifest(study, 4)
    replace_in_file(study / "imports" / "s3.csv", "fibroblast", "fibroblst")
    instance.report_run_canceled(create_started_run(instance, evaluate_sensor(instance).run_requests[0]))
    slide_tick = evaluate_sensor(instance)
    assert list_partition_keys(slide_tick) == [get_slide_key("s2"), get_slide_key("s3")]
    assert execute_requests(instance, slide_tick) == [True, False]

    cohort_tick = evaluate_sensor(instance)
    assert [request.job_name for request in cohort_tick.run_requests] == ["refresh_cohort"]
    assert execute_requests(instance, cohort_tick) == [True]
    assert read_result(study, "slides.parquet")["status"].to_list() == ["ok", "failed", "ok", "failed"]
    assert read_result(study, "features.parquet")["slide"].to_list() == ["s0.svs", "s2.svs"]

    context = dg.build_schedule_context(instance=instance, repository_def=defs.get_repository_def())
    nightly_tick = defs.resolve_schedule_def("nightly_backfill").evaluate_tick(context)
    assert list_partition_keys(nightly_tick) == [get_slide_key("s1"), get_slide_key("s3")]


def test_sensor_fails_orphaned_run_and_requests_its_slide_again(study, instance):
    write_manifest(study, 2)
    run = create_started_run(instance, evaluate_sensor(instance).run_requests[0])
    with pytest.raises(SystemExit), mark_run_active(study / ".dagster", run.run_id):  # noqa: PT012
        assert "Runs in progress: 1" in evaluate_sensor(instance).skip_message
        raise SystemExit
    assert list_partition_keys(evaluate_sensor(instance)) == [get_slide_key("s1")]
    assert instance.get_run_by_id(run.run_id).is_failure


def test_empty_study_and_invalid_settings_skip_tick_with_reason(study, instance):
    write_manifest(study, 0)
    assert evaluate_sensor(instance).skip_message
    assert not execute_job(instance, "refresh_cohort").success
    replace_in_file(study / "histoatlas.toml", "batch_size", "batchsize")
    assert "Did you mean 'batch_size'" in evaluate_sensor(instance).skip_message
    assert instance.get_dynamic_partitions("slides") == [get_slide_key("s0")]
    assert read_result(study, "features.parquet").height == 1


def test_unset_study_variable_skips_tick_with_reason(instance, monkeypatch):
    monkeypatch.delenv(STUDY_VARIABLE)
    assert f"{STUDY_VARIABLE} is not set" in evaluate_sensor(instance).skip_message


def test_daemon_runs_new_slide_by_sensor_and_failed_slide_by_schedule(study, instance, tmp_path, monkeypatch):
    write_manifest(study, 2)
    with monkeypatch.context() as patch:
        patch.setitem(vars(cells), "compute", lambda context, output_directory: 1 / 0)
        run_cli("run", study, status=1)
    write_manifest(study, 3)
    cron = f"0 {(datetime.now(UTC) - timedelta(hours=12)).hour} * * *"
    replace_in_file(study / "histoatlas.toml", "[automation]", f'[automation]\nnightly_cron = "{cron}"')
    command = [Path(sys.executable).with_name("dagster-daemon"), "run", "-w", REPOSITORY / "workspace.yaml"]
    environment = {"DAGSTER_HOME": study / ".dagster"}

    def list_successful_runs(**tags):
        tags = {f"dagster/{name}": value for name, value in tags.items()}
        runs = instance.get_runs(dg.RunsFilter(tags=tags, statuses=[dg.DagsterRunStatus.SUCCESS]), ascending=True)
        return [(run.job_name, run.tags.get("dagster/partition")) for run in runs]

    def list_schedule_states():
        return [state for state in instance.all_instigator_state() if state.instigator_name == "nightly_backfill"]

    with start_process(command, tmp_path / "sensor.log", environment, cwd=tmp_path) as daemon:
        wait_until(lambda: len(list_successful_runs(sensor_name="new_slides")) >= 2, daemon)
        (state,) = wait_until(list_schedule_states, daemon)
    sensor_runs = list_successful_runs(sensor_name="new_slides")
    assert sensor_runs[:2] == [("process_slide", get_slide_key("s2")), ("refresh_cohort", None)]
    assert read_result(study, "features.parquet")["slide"].to_list() == ["s0.svs", "s2.svs"]

    # Backdate the schedule's start by a day, so that the daemon catches up on the missed tick.
    instance.update_instigator_state(state.with_data(ScheduleInstigatorData(cron, time.time() - 86_400)))
    with start_process(command, tmp_path / "schedule.log", environment, cwd=tmp_path) as daemon:
        scheduled_runs = wait_until(lambda: list_successful_runs(schedule_name="nightly_backfill"), daemon)
    assert scheduled_runs == [("process_slide", get_slide_key("s1"))]
    assert "Slides: 3 ok" in run_cli("status", study)
