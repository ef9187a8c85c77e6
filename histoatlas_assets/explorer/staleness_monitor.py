"""Refresh the notice about stale results in the background, without delaying a request."""

import math
import os
import time
from concurrent.futures import Future
from pathlib import Path

from histoatlas_assets.execution.worker_process import WorkerProcess
from histoatlas_assets.hashing import load_hash_cache
from histoatlas_assets.orchestration.home import get_dagster_home, get_hash_cache_path

_CHECK_INTERVAL_FACTOR = 5
"""The interval between two checks, as a multiple of the duration of the last check."""
_RETRY_INTERVAL_SECONDS = 5


def _initialize_worker(root: Path) -> None:
    if hasattr(os, "nice"):
        os.nice(10)  # requests have priority
    load_hash_cache(get_hash_cache_path(get_dagster_home(root)))


def _run_timed_check(root: Path, dry_run: bool) -> tuple[str, float]:
    # This import is slow, so it runs after the priority is lowered.
    from histoatlas_assets.queries.staleness_notice import build_staleness_notice

    start_time = time.monotonic()
    return build_staleness_notice(root, dry_run), time.monotonic() - start_time


class StalenessMonitor:
    """Check for stale results in a separate process, because a study of thousands of slides takes seconds.

    Only ``poll_notice`` starts a check, so none runs while no page is open.
    """

    def __init__(self, root: Path, dry_run: bool) -> None:
        self.last_notice = ""
        self._root = root
        self._dry_run = dry_run
        self._checked_version = ""
        self._next_check_time = 0.0  # infinite while a check is running
        self._worker: WorkerProcess | None = None
        self._last_check_failed = False

    def poll_notice(self, results_version: str) -> str:
        """Return the last notice immediately, and start a check if one is due. This method is not thread-safe."""
        is_running = self._next_check_time == math.inf
        if not is_running and (time.monotonic() >= self._next_check_time or results_version != self._checked_version):
            self._checked_version, self._next_check_time = results_version, math.inf
            if self._worker is None or self._last_check_failed:
                self.close()
                self._worker = WorkerProcess()
                self._worker.submit(_initialize_worker, self._root)
            check = self._worker.submit(_run_timed_check, self._root, self._dry_run)
            check.add_done_callback(self._handle_check_result)
        return self.last_notice

    def _handle_check_result(self, check: Future[tuple[str, float]]) -> None:
        if check.cancelled():
            return
        error = check.exception()
        self._last_check_failed = error is not None
        if error is None:
            self.last_notice, duration_seconds = check.result()
            self._next_check_time = time.monotonic() + _CHECK_INTERVAL_FACTOR * duration_seconds
        else:
            self.last_notice = f"These results may be out of date: the check failed with {error!r}."
            self._next_check_time = time.monotonic() + _RETRY_INTERVAL_SECONDS

    def close(self) -> None:
        if self._worker:
            self._worker.kill()
