"""Atomic file writes."""

import json
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path for a file or directory, which replaces ``path`` if the block succeeds."""
    staging_directory = path.parent / f".partial-{uuid.uuid4().hex}"
    staging_directory.mkdir(parents=True)
    try:
        yield staging_directory / path.name
        sync_directory(staging_directory)
        if path.is_dir():
            path.rename(staging_directory / "replaced")
        (staging_directory / path.name).replace(path)
    finally:
        shutil.rmtree(staging_directory)


def sync_directory(directory: Path) -> None:
    """Flush a directory's files to disk. Without this, a power failure after a rename could leave them empty."""
    for parent, _, names in os.walk(directory):
        for name in names:
            with Path(parent, name).open("r+b" if os.name == "nt" else "rb", buffering=0) as file:
                os.fsync(file.fileno())


def write_json(path: Path, value: Any) -> None:
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(json.dumps(value, indent=1, allow_nan=False) + "\n", encoding="utf-8")
