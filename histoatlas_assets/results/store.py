"""The results directory. A task commits its files first, and last a record of how they were computed."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from functools import cached_property
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout

from histoatlas_assets.atomic_io import sync_directory, write_json
from histoatlas_assets.errors import InputError, StorageError, get_disk_full_message, is_read_only_error
from histoatlas_assets.results.format_1 import find_format_1_damage
from histoatlas_assets.results.integrity import build_file_manifest, find_manifest_mismatch
from histoatlas_assets.results.paths import ResultPaths
from histoatlas_assets.results.records import Record, parse_record
from histoatlas_assets.timestamps import parse_timestamp

FORMAT_VERSION = 2
"""Format 2 adds ``Record.files``. Format 1 records remain valid in a format 2 directory, so there is no migration."""

_UNPARTITIONED_KEY = "study"


class ResultStore:
    """Reads and writes records and outputs. A writer must hold the partition lock; a reader needs no lock."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._work_directory = directory / ".work"
        self._staging_root = self._work_directory / "scratch"
        self._format_path = directory / "format.json"
        self._read_format_version()

    @cached_property
    def paths(self) -> ResultPaths:
        return ResultPaths(self.directory)

    def _read_format_version(self) -> int | None:
        """Return the stored format version, or None if there are no results. Raise InputError if it is unsupported."""
        try:
            version = json.loads(self._format_path.read_bytes())["version"]
        except FileNotFoundError, NotADirectoryError:
            return None
        except ValueError, KeyError, TypeError:
            version = None
        if not isinstance(version, int) or version < 1:
            raise InputError(
                f"{self._format_path} does not hold a valid results format version. "
                f"Restore it, or move {self.directory} away to recompute everything."
            )
        if version > FORMAT_VERSION:
            raise InputError(
                f"{self.directory} is in results format {version}, from a newer HistoAtlas. Upgrade to open it."
            )
        return version

    def _get_record_path(self, asset_name: str, key: str, failure: bool = False) -> str:
        """Return a string, because joining a Path costs more than reading a record."""
        suffix = ".failed.json" if failure else ".json"
        return f"{self.directory}/records/{asset_name}/{key or _UNPARTITIONED_KEY}{suffix}"

    def read_record(self, asset_name: str, key: str, failure: bool = False) -> Record | None:
        """Return the last success, or with ``failure`` the last failure since. A damaged record counts as absent.

        A failure leaves the previous success and its files in place.
        """
        try:
            with open(self._get_record_path(asset_name, key, failure), "rb", buffering=0) as file:  # noqa: PTH123
                return parse_record(file.readall())
        except FileNotFoundError, ValueError:
            return None

    def find_record_damage(self, asset_name: str, key: str) -> str | None:
        """Describe a success record that exists but cannot be parsed."""
        path = self._get_record_path(asset_name, key)
        if not os.access(path, os.F_OK) or self.read_record(asset_name, key):
            return None
        return f"{Path(path).relative_to(self.directory.parent).as_posix()} is not a valid record"

    def find_output_damage(self, record: Record) -> str | None:
        """Describe the first output file of ``record`` that is missing or damaged."""
        if not record.fingerprint or not record.outputs:
            return None  # an interrupted commit lists files that need not exist
        written_at = parse_timestamp(record.finished_at)
        if record.files is None:
            problem = find_format_1_damage(self.paths, record, written_at)
        else:
            problem = find_manifest_mismatch(self.directory, record.files, written_at)
        return problem and f"{self.directory.name}/{problem}"

    def list_partition_keys(self, asset_name: str) -> set[str]:
        """Return the keys that have a success or failure record."""
        directory = self.directory / "records" / asset_name
        if not directory.is_dir():
            return set()
        stems = {entry.name.partition(".")[0] for entry in os.scandir(directory)} - {""}
        return {"" if stem == _UNPARTITIONED_KEY else stem for stem in stems}

    def get_partition_lock(self, key: str) -> BaseFileLock:
        """Return the lock of a partition. The operating system releases it when its holder dies."""
        return FileLock(self._work_directory / "locks" / f"{key or _UNPARTITIONED_KEY}.lock")

    def get_run_lock(self) -> BaseFileLock:
        """Return the lock that a command holds for as long as it computes results of the study."""
        return FileLock(self._work_directory / "run.lock")

    def check_writable(self) -> None:
        """Raise StorageError if the results directory cannot be written or created."""
        directory = self.directory if self.directory.exists() else self.directory.parent
        if not os.access(directory, os.W_OK):
            raise _build_read_only_error(directory)

    @contextmanager
    def wrap_disk_full_errors(self) -> Iterator[None]:
        """Convert the errors of a full disk or a read-only results directory to StorageError."""
        try:
            yield
        except StorageError:
            raise
        except Exception as error:
            if message := get_disk_full_message(error):
                raise StorageError(
                    f"{self.directory} cannot be written: {message}. Make room and run again: finished work is kept."
                ) from error
            if is_read_only_error(error):
                path = Path(str(error.filename2 or error.filename))
                if path.is_relative_to(self.directory):
                    raise _build_read_only_error(path) from error
            raise

    @contextmanager
    def create_staging_directory(self, asset_name: str, key: str) -> Iterator[Path]:
        """Yield an empty directory in which to write outputs with the layout of the results directory."""
        partition_directory = self._staging_root / (key or _UNPARTITIONED_KEY)
        _remove_path(partition_directory)
        (partition_directory / asset_name).mkdir(parents=True)
        try:
            if self._read_format_version() != FORMAT_VERSION:
                write_json(partition_directory / self._format_path.name, {"version": FORMAT_VERSION})
                _move_path(partition_directory / self._format_path.name, self._format_path)
            yield partition_directory / asset_name
        finally:
            _remove_path(partition_directory)

    def has_staging_directory(self, asset_name: str, key: str) -> bool:
        """Return whether a process is computing this task, or died while it did and has not been cleaned up."""
        return (self._staging_root / (key or _UNPARTITIONED_KEY) / asset_name).exists()

    def list_running_steps(self) -> list[str]:
        """Return the names of the assets that are being computed."""
        with suppress(OSError):  # a staging directory was removed during the listing
            names = {path.name for path in self._staging_root.glob("*/*/")}
            return sorted(name for name in names if not name.startswith((".", "replaced-")))
        return []

    def remove_orphaned_staging(self) -> None:
        """Delete the staging directories of processes that have died."""
        for partition_directory in self._staging_root.glob("*"):
            with suppress(Timeout), self.get_partition_lock(partition_directory.name).acquire(blocking=False):
                _remove_path(partition_directory)

    def get_checkpoint_directory(self, asset_name: str, key: str) -> Path:
        """Return a directory that survives a killed run, and is deleted when the task succeeds."""
        return self._work_directory / "checkpoints" / asset_name / (key or _UNPARTITIONED_KEY)

    def _get_archive_directory(self, asset_name: str, key: str) -> Path:
        return self.directory / "outdated" / asset_name / (key or _UNPARTITIONED_KEY)

    def commit_outputs(self, asset_name: str, key: str, record: Record, staging_directory: Path) -> None:
        """Move the outputs of a success into the results directory, and store its record with their sizes and hashes.

        During the move, the stored record has an empty fingerprint and lists both the old and the new outputs, so
        that the next commit replaces whatever a killed process leaves. Only renames follow the write of that record,
        so a full disk cannot interrupt the move.
        """
        previous = self.read_record(asset_name, key) or record
        all_outputs = list(dict.fromkeys([*previous.outputs, *record.outputs]))
        final_record_path = staging_directory.parent / "final.json"
        sync_directory(staging_directory)
        files = build_file_manifest(staging_directory, record.outputs)
        write_json(final_record_path, asdict(replace(record, files=files)))
        self.write_record(asset_name, key, replace(previous, fingerprint="", outputs=all_outputs), staging_directory)
        for index, output in enumerate(all_outputs):
            path = self.directory / output
            if path.is_dir() or output not in record.outputs or (staging_directory / output).is_dir():
                with suppress(FileNotFoundError):
                    path.rename(staging_directory.parent / f"replaced-{index}")
        for output in record.outputs:
            _move_path(staging_directory / output, self.directory / output)
        self._clear_failure_state(asset_name, key)
        _move_path(final_record_path, Path(self._get_record_path(asset_name, key)))

    def write_record(self, asset_name: str, key: str, record: Record, staging_directory: Path) -> None:
        """Write a record without moving any outputs. A record with an ``error`` is stored as a failure."""
        staged_path = staging_directory.parent / "record.json"
        write_json(staged_path, asdict(record))
        _move_path(staged_path, Path(self._get_record_path(asset_name, key, failure=record.error is not None)))

    def clear_failure_records(self) -> None:
        for path in self.directory.glob("records/*/*.failed.json"):
            path.unlink(missing_ok=True)

    def archive_stale_result(self, asset_name: str, key: str) -> None:
        """Move a result that could not be recomputed to ``outdated/``, so that it is not mistaken for a current one."""
        record = self.read_record(asset_name, key)
        if not record:
            return
        archive_directory = self._get_archive_directory(asset_name, key)
        for output in record.outputs:
            if (self.directory / output).exists():
                _remove_path(archive_directory / output)
                _move_path(self.directory / output, archive_directory / output)
        Path(self._get_record_path(asset_name, key)).unlink()

    def delete_result(self, asset_name: str, key: str) -> None:
        if record := self.read_record(asset_name, key):
            with self.create_staging_directory(asset_name, key) as staging_directory:
                self.commit_outputs(asset_name, key, replace(record, fingerprint="", outputs=[]), staging_directory)
        self._clear_failure_state(asset_name, key)
        Path(self._get_record_path(asset_name, key)).unlink(missing_ok=True)

    def _clear_failure_state(self, asset_name: str, key: str) -> None:
        Path(self._get_record_path(asset_name, key, failure=True)).unlink(missing_ok=True)
        _remove_path(self.get_checkpoint_directory(asset_name, key))
        archive_directory = self._get_archive_directory(asset_name, key)
        if archive_directory.exists():
            _remove_path(archive_directory)
            with suppress(OSError):  # other partitions are still archived
                os.removedirs(archive_directory.parent)


def _build_read_only_error(path: Path) -> StorageError:
    return StorageError(
        f"{path} is read-only. Make the study writable, or copy it; `status`, `view` and `export --out DIRECTORY` "
        "work on a read-only study."
    )


def _move_path(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    source.replace(target)


def _remove_path(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
