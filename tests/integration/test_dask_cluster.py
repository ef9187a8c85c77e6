"""A Dask scheduler, two workers and Postgres, all on loopback."""

import os
import shutil
import signal
import socket
import sys
import uuid
from contextlib import ExitStack, closing

import dagster as dg
import psycopg2
import pytest
from distributed import LocalCluster

from tests.support.operations import (
    ProcessBarrier,
    assert_same_tables,
    build_command,
    build_staging_pattern,
    create_survival_study,
    get_slide_key,
    start_process,
    wait_until,
)
from tests.support.studies import create_imported_study, run_cli

POSTGRES_VARIABLE = "HISTOATLAS_TEST_POSTGRES"
LOOPBACK = "127.0.0.1"


@pytest.fixture
def postgres():
    """The URL of an empty database."""
    if not (server := os.environ.get(POSTGRES_VARIABLE)):
        pytest.skip(f"needs Postgres: set {POSTGRES_VARIABLE} to postgresql://USER@HOST:PORT, as .ci/run does")
    name = f"histoatlas_{uuid.uuid4().hex}"
    with closing(psycopg2.connect(f"{server}/postgres")) as connection:
        connection.autocommit = True
        connection.cursor().execute(f"CREATE DATABASE {name}")
        yield f"{server}/{name}"
        connection.cursor().execute(f"DROP DATABASE {name} WITH (FORCE)")


def test_cluster_results_match_local_run_after_worker_is_killed(postgres, tmp_path):
    study = create_survival_study(tmp_path / "study", slides=4)
    local = shutil.copytree(study, tmp_path / "local")
    run_cli("run", local, "--only", "cox")
    (home := tmp_path / "home").mkdir()
    (home / "dagster.yaml").write_text(
        f"telemetry:\n  enabled: false\nstorage:\n  postgres:\n    postgres_url: {postgres}\n"
    )
    barrier = ProcessBarrier(tmp_path / "blocked", build_staging_pattern("bands", "s2"))
    with ExitStack() as stack:
        options = {"dashboard_address": f"{LOOPBACK}:0", "scheduler_kwargs": {"dashboard": False}}
        cluster = stack.enter_context(LocalCluster(n_workers=0, host=LOOPBACK, protocol="tcp://", **options))
        worker = [sys.executable, "-m", "dask", "worker", cluster.scheduler_address, "--nthreads", 1, "--no-nanny"]
        worker += ["--host", LOOPBACK, "--dashboard-address", f"{LOOPBACK}:0", "--no-dashboard"]
        workers = [stack.enter_context(start_process(worker, tmp_path / name, barrier.environment)) for name in "ab"]
        wait_until(lambda: len(cluster.scheduler.workers) == 2, *workers)
        arguments = build_command("run", study, "--only", "cox", "--scheduler", cluster.scheduler_address)
        run = stack.enter_context(start_process(arguments, tmp_path / "log", {"DAGSTER_HOME": home}))
        blocked_pid = barrier.wait_until_blocked(run, *workers)
        assert blocked_pid in [worker.pid for worker in workers]
        os.kill(blocked_pid, signal.SIGKILL)
        run.assert_exit_status(0)

    assert_same_tables(study, local)
    assert not [*(home.glob("**/*.db")), *study.glob(".dagster")]
    with dg.DagsterInstance.from_config(str(home)) as instance:
        runs = instance.get_runs()
    assert [run.tags["dagster/partition"] for run in runs if not run.is_success] == [get_slide_key("s2")]
    assert all(run.is_finished for run in runs)
    assert {run.job_name for run in runs} == {"process_slide", "refresh_cohort", "analyse_cancer_type"}


def test_unreachable_scheduler_is_input_error(tmp_path, monkeypatch):
    monkeypatch.setattr("histoatlas_assets.execution.dask_pool._CONNECT_TIMEOUT_S", 0.2)
    study = create_imported_study(tmp_path, slides=1)
    with socket.socket() as unlistening_socket:
        unlistening_socket.bind((LOOPBACK, 0))
        address = f"tcp://{LOOPBACK}:{unlistening_socket.getsockname()[1]}"
        assert f"Cannot connect to a Dask scheduler at {address}" in run_cli(
            "run", study, "--scheduler", address, status=2
        )
    assert not (study / "results").exists()


def test_worker_on_another_host_rejects_sqlite(tmp_path, monkeypatch):
    monkeypatch.setattr(socket, "gethostname", lambda: "elsewhere")
    output = run_cli("run", create_imported_study(tmp_path, slides=1), status=2)
    assert "elsewhere cannot share the SQLite files" in output
    assert "Postgres" in output
