"""A cached, read-only view of one version of a study's result files."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import polars as pl

from histoatlas_assets.errors import InputError
from histoatlas_assets.hashing import compute_fingerprint
from histoatlas_assets.queries.caching import cache_result
from histoatlas_assets.study.study import Study

_IGNORED_DIRECTORIES = ("slides", "records", "outdated", ".work")


def compute_results_version(directory: Path) -> str:
    """Hash the metadata of the study-level result files. Per-slide files do not affect the version."""
    file_states = []
    for parent, subdirectories, names in os.walk(directory):
        subdirectories[:] = [name for name in subdirectories if name not in _IGNORED_DIRECTORIES]
        for name in names:
            path = f"{parent}/{name}"
            with suppress(FileNotFoundError):
                stat = os.stat(path)  # noqa: PTH116 (constructing a Path takes longer than the call)
                file_states.append((path, stat.st_ino, stat.st_size, stat.st_mtime_ns))
    return compute_fingerprint(sorted(file_states))


@contextmanager
def wrap_read_errors(path: Path) -> Iterator[None]:
    """Convert an error from reading ``path`` to an ``InputError`` that names it."""
    try:
        yield
    except (OSError, json.JSONDecodeError, pl.exceptions.PolarsError) as error:
        raise InputError(f"Cannot read {path}: {error}. Run the study again to recompute a damaged file.") from error


class ResultsSnapshot:
    """Read result files and cache them. Create a new snapshot when ``compute_results_version`` changes."""

    def __init__(self, study: Study) -> None:
        self.root = study.root
        self.dry_run = study.dry_run
        self.store = study.store
        self.directory = study.store.directory
        self.paths = study.store.paths
        self.version = compute_results_version(self.directory)

    @cache_result
    def read_table(self, path: Path) -> pl.DataFrame | None:
        """Read a Parquet file, or return None if it does not exist."""
        with wrap_read_errors(path), suppress(FileNotFoundError):
            return pl.read_parquet(path, glob=False)
        return None

    def read_partitioned_table(self, directory: Path) -> pl.DataFrame | None:
        """Read a directory's Parquet files as one table, or return None if it has none."""
        tables = (self.read_table(path) for path in sorted(directory.glob("*.parquet")))
        partitions = [table for table in tables if table is not None]
        return pl.concat(partitions, how="diagonal_relaxed") if partitions else None

    def read_json(self, path: Path) -> dict[str, Any]:
        """Read a JSON object, or return an empty dict if the file does not exist."""
        with wrap_read_errors(path), suppress(FileNotFoundError):
            return dict(json.loads(path.read_bytes()))
        return {}

    def get_measures(self, asset_name: str, key: str = "") -> dict[str, Any]:
        """Return the measures in the record of an asset partition, or an empty dict if there is no record."""
        record = self.store.read_record(asset_name, key)
        return record.measures if record else {}

    @cached_property
    def slide_keys(self) -> dict[str, str]:
        """The partition key of each slide, by slide name."""
        slides = self.read_table(self.paths.slide_table)
        return {} if slides is None else dict(slides["slide", "key"].iter_rows())

    def build_slide_key_expression(self) -> pl.Expr:
        """Map the ``slide`` column to partition keys. The key is null for a slide that is not in the slide table."""
        return pl.col("slide").replace_strict(self.slide_keys, default=None, return_dtype=pl.String)
