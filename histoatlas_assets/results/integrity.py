"""Detect missing, truncated and overwritten output files.

Checking an intact file costs one ``stat`` call. A file is hashed only if it has the recorded size and was modified
after its record was written.
"""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from histoatlas_assets.hashing import hash_file
from histoatlas_assets.results.paths import NESTED_OUTPUTS


def _iter_output_files(path: Path) -> Iterator[Path]:
    if not path.is_dir():
        yield path
        return
    for child in sorted(path.iterdir()):
        if not child.as_posix().endswith(NESTED_OUTPUTS):
            yield from _iter_output_files(child)


def build_file_manifest(directory: Path, outputs: Iterable[str]) -> dict[str, tuple[int, str]]:
    """Return the size and hash of every file of ``outputs``, by its path relative to ``directory``."""
    return {
        path.relative_to(directory).as_posix(): (path.stat().st_size, hash_file(path))
        for output in outputs
        for path in _iter_output_files(directory / output)
    }


def describe_os_error(error: OSError) -> str:
    """Return a predicate that follows a file name in a message."""
    if isinstance(error, FileNotFoundError | NotADirectoryError):
        return "is missing"
    return f"cannot be read ({error.strerror})"


def find_manifest_mismatch(directory: Path, files: dict[str, tuple[int, str]], written_at: float) -> str | None:
    """Describe the first file that differs from the manifest ``files``. ``written_at`` is a POSIX timestamp."""
    for name, (expected_size, expected_hash) in files.items():
        path = f"{directory}/{name}"
        try:
            stat = os.stat(path)  # noqa: PTH116 (constructing a Path costs more than the call)
            if stat.st_size != expected_size:
                return f"{name} has {stat.st_size:,} bytes, expected {expected_size:,}"
            if stat.st_mtime > written_at and hash_file(Path(path)) != expected_hash:
                return f"{name} does not match its recorded hash"
        except OSError as error:
            return f"{name} {describe_os_error(error)}"
    return None
