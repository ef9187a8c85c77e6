"""Content hashes of files and JSON values, with a cache keyed by file metadata."""

import hashlib
import json
import os
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from histoatlas_assets.atomic_io import write_json

_SAMPLE_COUNT, _SAMPLE_BYTES = 16, 1 << 14
_MIN_SAMPLED_FILE_BYTES = 1 << 22
_CLOCK_TICK_S = 2  # a second write within one tick of the file system's clock leaves the timestamps unchanged
_CANONICAL_JSON = json.JSONEncoder(sort_keys=True, check_circular=False)

_loaded_entries: dict[str, Any] = {}
_used_entries: dict[str, Any] = {}


def hash_file(path: Path) -> str:
    """Hash every byte of a file. Use it for tables and weights, where one changed digit matters."""
    return _get_cached_hash(path, sampled=False)


def hash_file_samples(path: Path) -> str:
    """Hash a large file's size and evenly spaced samples, which identifies a slide after a move or a copy."""
    return _get_cached_hash(path, sampled=True)


def _format_stat(stat: os.stat_result) -> str:
    """Return a string that every write changes. Unlike the modification time, the change time cannot be reset."""
    return f"{stat.st_ino}:{stat.st_size}:{stat.st_mtime_ns}:{stat.st_ctime_ns}"


def _get_cached_value[T](cache_key: str, changed_at: float, compute: Callable[[], T]) -> T:
    is_cacheable = time.time() - changed_at > _CLOCK_TICK_S
    value: T | None = _used_entries.get(cache_key, _loaded_entries.get(cache_key))
    if value is None:
        value = compute()
    if is_cacheable:
        _used_entries[cache_key] = value
    return value


def _get_cached_hash(path: Path, sampled: bool) -> str:
    stat = path.stat()
    sampled = sampled and stat.st_size >= _MIN_SAMPLED_FILE_BYTES
    cache_key = f"{path.name}:{sampled:d}:{_format_stat(stat)}"
    return _get_cached_value(cache_key, stat.st_ctime, lambda: _compute_hash(path, stat.st_size, sampled))


def get_cached_for_files(paths: Sequence[Path], predicate: Callable[[], bool]) -> bool:
    """Return ``predicate()``, evaluating it again only if one of ``paths`` has been written to."""
    stats = [path.stat() for path in paths]
    cache_key = compute_fingerprint(sorted(map(_format_stat, stats)))
    return _get_cached_value(cache_key, max(stat.st_ctime for stat in stats), predicate)


def _compute_hash(path: Path, size: int, sampled: bool) -> str:
    with path.open("rb", buffering=0) as file:
        if not sampled:
            return hashlib.file_digest(file, "sha256").hexdigest()[:20]
        digest = hashlib.sha256(str(size).encode())
        for sample_index in range(_SAMPLE_COUNT):
            file.seek((size - _SAMPLE_BYTES) * sample_index // (_SAMPLE_COUNT - 1))
            digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()[:20]


def load_hash_cache(cache_path: Path) -> None:
    """Load the hashes that another process saved. The cache only saves time, so a damaged one is ignored."""
    global _loaded_entries, _used_entries
    _loaded_entries, _used_entries = {}, {}
    with suppress(OSError, ValueError, TypeError):
        _loaded_entries = dict(json.loads(cache_path.read_bytes()))


def save_hash_cache(cache_path: Path) -> None:
    """Save the hashes that were requested since ``load_hash_cache``, if any of them is new."""
    global _loaded_entries
    if _used_entries.keys() - _loaded_entries.keys():
        _loaded_entries = dict(_used_entries)
        with suppress(OSError):
            write_json(cache_path, _loaded_entries)


def compute_fingerprint(*values: Any) -> str:
    """Hash JSON values."""
    return hashlib.sha256(_CANONICAL_JSON.encode(values).encode()).hexdigest()[:20]
