"""The Dagster instance: corrupt databases, a shared ``DAGSTER_HOME``, and paths with glob characters."""

import os
import shutil
import socket
import tempfile

import pytest

from histoatlas_assets.incremental.definition import Scope
from histoatlas_assets.orchestration.home import get_state_directory
from histoatlas_assets.orchestration.instance import open_instance
from histoatlas_assets.orchestration.partitions import sync_partitions
from tests.support.dagster_runs import write_manifest
from tests.support.operations import get_slide_key
from tests.support.studies import run_cli


def sync_slides(instance, study, *keys):
    sync_partitions(instance, study, Scope.slide, keys)
    return sorted(instance.get_dynamic_partitions("slides"))


@pytest.mark.parametrize(
    ("command", "database"),
    [
        ("run", "history/runs.db"),
        ("run", "history/runs/index.db"),
        ("run", "schedules/schedules.db"),
        ("ui", "history/runs.db"),
    ],
)
def test_truncated_database_gives_one_line_with_remedy(study, command, database, monkeypatch):
    monkeypatch.setattr(os, "execve", None)  # `ui` must never replace the test process
    path = study / ".dagster" / database
    os.truncate(path, path.stat().st_size // 2)
    write_manifest(study, 2)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        options = ["--port", listener.getsockname()[1]] if command == "ui" else []
    (error,) = [line for line in run_cli(command, study, *options, status=1).splitlines() if line.startswith("Error")]
    assert "is corrupt" in error
    assert f"Delete {study / '.dagster' / 'history'} and {study / '.dagster' / 'schedules'}" in error


def test_run_succeeds_after_remedy_for_corrupt_database(study):
    (study / ".dagster" / "history" / "runs.db").write_bytes(b"not a database" * 100)
    write_manifest(study, 2)
    assert "is corrupt" in run_cli("run", study, "--only", "tissue", status=1)
    for name in ("history", "schedules"):
        shutil.rmtree(study / ".dagster" / name)
    assert "Slides: 2 ok" in run_cli("run", study, "--only", "tissue")


def test_run_keeps_partitions_of_other_projects(study, tmp_path, monkeypatch):
    home = shutil.copytree(study / ".dagster", tmp_path / "shared")
    shutil.rmtree(get_state_directory(home))
    monkeypatch.setenv("DAGSTER_HOME", str(home))
    with open_instance(home) as instance:
        instance.add_dynamic_partitions("slides", ["foreign"])
        instance.add_dynamic_partitions("cancer_types", ["foreign"])
        write_manifest(study, 2)
        run_cli("run", study, "--only", "tissue")
        assert set(instance.get_dynamic_partitions("slides")) == {"foreign", get_slide_key("s0"), get_slide_key("s1")}
        write_manifest(study, 1)
        run_cli("run", study, "--only", "tissue")
        assert set(instance.get_dynamic_partitions("slides")) == {"foreign", get_slide_key("s0")}
        assert "foreign" in instance.get_dynamic_partitions("cancer_types")


def test_key_is_deleted_only_when_no_study_uses_it(instance, tmp_path):
    first, second, existing_key = tmp_path / "first", tmp_path / "second", get_slide_key("s0")
    sync_slides(instance, first, "a", "b")
    assert sync_slides(instance, second, "b", "c") == ["a", "b", "c", existing_key]
    assert sync_slides(instance, first) == ["b", "c", existing_key]
    assert sync_slides(instance, second) == ["b", existing_key]
    assert sync_slides(instance, first) == [existing_key]


def test_moved_study_deletes_only_its_own_keys_from_its_instance(study, instance):
    instance.add_dynamic_partitions("slides", ["foreign"])
    assert sync_slides(instance, study, "a") == ["a", "foreign"]


def test_study_adopts_keys_of_its_instance_without_ownership_files(study, instance):
    shutil.rmtree(get_state_directory(study / ".dagster") / "partitions")
    assert sync_slides(instance, study, "a") == ["a"]


def test_home_with_brackets_keeps_settings_and_reuses_one_link(study, tmp_path, monkeypatch):
    home = (study / ".dagster").rename(tmp_path / "home [2]")
    temporary_directory = tmp_path / "tmp"
    temporary_directory.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary_directory))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    for _ in range(2):
        with open_instance(home) as instance:
            assert instance.run_monitoring_enabled
    assert not list(temporary_directory.iterdir())
    assert [link.resolve() for link in tmp_path.glob("cache/histoatlas/dagster-homes/*")] == [home]
