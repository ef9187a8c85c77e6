"""Open the Dagster instance that ``run`` and ``ui`` share."""

import shutil
from pathlib import Path
from typing import Any

import dagster as dg
import yaml
from filelock import BaseFileLock, FileLock

from histoatlas_assets.atomic_io import write_atomically
from histoatlas_assets.errors import InputError
from histoatlas_assets.orchestration.dagster_internals import (
    NO_COMPUTE_LOGS,
    PooledSqliteEventLogStorage,
    PooledSqliteRunStorage,
    create_instance,
    enable_connection_pooling,
)
from histoatlas_assets.orchestration.home import get_glob_safe_path, get_state_directory
from histoatlas_assets.orchestration.storage_errors import is_file_error, wrap_storage_errors

_NO_TELEMETRY = {"telemetry": {"enabled": False}}
_STORAGE_SETTINGS = {"storage", "run_storage", "event_log_storage", "schedule_storage"}


def get_setup_lock(home: Path) -> BaseFileLock:
    """Return the lock for creating tables and adding partitions. Dagster crashes if two processes do so at once."""
    return FileLock(get_state_directory(home) / "setup.lock")


def open_instance(home: Path) -> dg.DagsterInstance:
    """Open or create the instance in ``home``, tuned for launching runs in this process.

    An existing ``dagster.yaml`` is never modified.
    """
    settings_path = home / "dagster.yaml"
    with wrap_storage_errors(home), get_setup_lock(home):
        if not settings_path.exists():
            with write_atomically(settings_path) as staging_path:
                shutil.copyfile(Path(__file__).with_name("dagster.yaml"), staging_path)
        try:
            return _create_tuned_instance(get_glob_safe_path(home), yaml.safe_load(settings_path.read_bytes()) or {})
        except Exception as error:
            if is_file_error(error):
                raise
            cause = str(error.__cause__ or error).strip()
            raise InputError(f"Cannot open the Dagster instance configured by {settings_path}: {cause}") from error


def _create_tuned_instance(home: Path, settings: dict[str, Any]) -> dg.DagsterInstance:
    # Capturing a run's output starts four processes, and redirects the terminal that the progress bars use.
    overrides: dict[str, Any] = {"compute_logs": NO_COMPUTE_LOGS, **_NO_TELEMETRY}
    if _STORAGE_SETTINGS.isdisjoint(settings):
        _create_databases(home)
        overrides["run_storage"] = _build_storage_setting(PooledSqliteRunStorage, home / "history")
        overrides["event_log_storage"] = _build_storage_setting(PooledSqliteEventLogStorage, home / "history" / "runs")
    instance = create_instance(home, overrides)
    enable_connection_pooling(instance)
    return instance


def _build_storage_setting(storage_class: type, directory: Path) -> dict[str, Any]:
    return {"module": storage_class.__module__, "class": storage_class.__name__, "config": {"base_dir": str(directory)}}


def _create_databases(home: Path) -> None:
    """Create the SQLite databases atomically. Dagster never completes a database whose creation was interrupted."""
    if (home / "history").exists():
        return
    for orphaned_directory in home.glob(".partial-*"):
        shutil.rmtree(orphaned_directory)
    with write_atomically(home / "history") as staging_path:
        create_instance(staging_path.parent, _NO_TELEMETRY).dispose()
        if not (home / "schedules").exists():
            (staging_path.parent / "schedules").rename(home / "schedules")
