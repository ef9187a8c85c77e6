"""Checkpoints of the finished tiles of a slide, so that a killed run resumes instead of restarting."""

import shutil
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import polars as pl

from histoatlas_assets.atomic_io import write_atomically
from histoatlas_core.array_types import BoolArray

_ROWS_FILE, _UNREADABLE_FILE = "rows.parquet", "unreadable.npy"


class TileCheckpoints:
    """Each checkpoint is a directory named after the number of finished tiles.

    It holds the rows of the tiles since the previous checkpoint, and the indices of the unreadable pixels so far.
    """

    def __init__(self, directory: Path, interval_s: float) -> None:
        """Open ``directory``, and delete its siblings, which belong to other fingerprints."""
        self._directory, self._interval_s = directory, interval_s
        for sibling in directory.parent.glob("*"):
            if sibling != directory:
                shutil.rmtree(sibling)
        self._checkpoints = sorted(directory.glob("[0-9]*"))
        if not all(map(_is_readable, self._checkpoints)):
            shutil.rmtree(directory)
            self._checkpoints = []
        self.finished_tile_count = int(self._checkpoints[-1].name) if self._checkpoints else 0

    def resume_tiles(self, remaining: Iterable[pl.DataFrame], unreadable: BoolArray) -> Iterator[pl.DataFrame]:
        """Yield the saved rows, then ``remaining``, which has one table for each tile after the finished ones."""
        for checkpoint in self._checkpoints:
            unreadable.flat[np.load(checkpoint / _UNREADABLE_FILE)] = True
            yield pl.read_parquet(checkpoint / _ROWS_FILE, glob=False)
        unsaved_tables, saved_at = [], time.monotonic()
        for tile_count, table in enumerate(remaining, start=self.finished_tile_count + 1):
            unsaved_tables.append(table)
            if time.monotonic() - saved_at >= self._interval_s:
                with write_atomically(self._directory / f"{tile_count:09d}") as checkpoint:
                    checkpoint.mkdir()
                    pl.concat(unsaved_tables).write_parquet(checkpoint / _ROWS_FILE, compression="lz4")
                    np.save(checkpoint / _UNREADABLE_FILE, np.flatnonzero(unreadable.copy()))
                unsaved_tables, saved_at = [], time.monotonic()
            yield table


def _is_readable(checkpoint: Path) -> bool:
    try:
        np.load(checkpoint / _UNREADABLE_FILE)
        pl.scan_parquet(checkpoint / _ROWS_FILE, glob=False).collect_schema()
    except OSError, EOFError, ValueError, pl.exceptions.PolarsError:
        return False
    return True
