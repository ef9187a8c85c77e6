"""A content-addressed cache of parsed tables, so that a large table is parsed by only one process."""

import json
import shutil
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

import numpy as np
import polars as pl
from filelock import FileLock

from histoatlas_assets.atomic_io import write_atomically
from histoatlas_assets.sources.tables.parsing.matrix import ParsedTables, PatientMatrix
from histoatlas_assets.sources.tables.parsing.table import ParseReport

MIN_CACHED_BYTES = 100_000
CACHE_VERSION = 2
"""Part of each cache key. Increment it when the parser or the entry format changes. It does not invalidate results."""


class TableCache:
    """Entries may be deleted at any time. If the directory is not writable, tables are parsed on every read."""

    def __init__(self, directory: Path, read_only: bool = False) -> None:
        self.directory, self.read_only = directory, read_only

    def get_or_parse(self, key: str, parse: Callable[[], ParsedTables]) -> ParsedTables:
        """Return the entry for ``key``, calling ``parse`` on a miss. Writers lock the key's prefix, the table kind."""
        entry_directory = self.directory / key
        if cached := _load_entry(entry_directory):
            return cached
        if self.read_only:
            return parse()
        parsed = None
        with suppress(OSError):
            entry_directory.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(entry_directory.parent / f".{key.partition('-')[0]}.lock"):
                if cached := _load_entry(entry_directory):
                    return cached
                parsed = parse()
                _save_entry(entry_directory, parsed)
        return _load_entry(entry_directory) or parsed or parse()

    def prune_entries(self, keys: Collection[str]) -> None:
        """Delete every entry whose key is not in ``keys``."""
        for entry_directory in self.directory.glob("[!.]*"):
            if entry_directory.name not in keys and not self.read_only:
                shutil.rmtree(entry_directory, ignore_errors=True)


def _save_entry(entry_directory: Path, parsed: ParsedTables) -> None:
    with write_atomically(entry_directory) as staging_directory:
        staging_directory.mkdir()
        for index, matrix in enumerate(parsed.matrices):
            np.save(staging_directory / f"{index}.npy", matrix.values)
        for index, frame in enumerate(parsed.frames.values()):
            frame.write_parquet(staging_directory / f"{index}.parquet")
        contents = {
            "reports": [asdict(report) for report in parsed.reports],
            "matrices": [[matrix.target_set, matrix.patients, matrix.names] for matrix in parsed.matrices],
            "frames": list(parsed.frames),
        }
        (staging_directory / "contents.json").write_text(json.dumps(contents), encoding="utf-8")


def _load_entry(entry_directory: Path) -> ParsedTables | None:
    """Return the entry with memory-mapped matrices, or None if it is missing or corrupt."""
    try:
        contents = json.loads((entry_directory / "contents.json").read_bytes())
        return ParsedTables(
            [ParseReport(**report) for report in contents["reports"]],
            [
                PatientMatrix(target_set, patients, names, np.load(entry_directory / f"{index}.npy", mmap_mode="r"))
                for index, (target_set, patients, names) in enumerate(contents["matrices"])
            ],
            {
                name: pl.read_parquet(entry_directory / f"{index}.parquet", glob=False)
                for index, name in enumerate(contents["frames"])
            },
        )
    except OSError, ValueError, EOFError, LookupError, TypeError, pl.exceptions.PolarsError:
        return None
