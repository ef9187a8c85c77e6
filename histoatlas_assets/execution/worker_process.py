"""A single worker process behind a ``concurrent.futures`` executor."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable
from concurrent.futures import Future
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
from multiprocessing.context import SpawnContext, SpawnProcess
from typing import Any


class _RecordingContext(SpawnContext):
    """Keep the process that an executor creates, because the executor does not expose its exit code."""

    process: SpawnProcess | None = None

    def Process(self, *args: Any, **kwargs: Any) -> SpawnProcess:  # type: ignore[override]
        self.process = SpawnProcess(*args, **kwargs)
        return self.process


def _initialize_process() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent handles Ctrl-C and kills its workers
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


class WorkerProcess:
    """One spawned process that ignores Ctrl-C and exits when its parent dies. It starts on the first ``submit``.

    When a process dies, ``ProcessPoolExecutor`` terminates all its other processes and fails all their calls. With
    one executor per process, a crash affects only the call that caused it.
    """

    def __init__(self) -> None:
        self._context = _RecordingContext()
        self._executor = ProcessPoolExecutor(1, self._context, initializer=_initialize_process)

    def submit[Result](self, function: Callable[..., Result], *arguments: Any) -> Future[Result]:
        """Queue a call. If the process has died or dies, the future raises ``BrokenProcessPool``."""
        try:
            return self._executor.submit(function, *arguments)
        except BrokenProcessPool as error:
            future = Future[Result]()
            future.set_exception(error)
            return future

    def kill(self) -> None:
        """Kill the process, if it is alive, and wait for it to exit."""
        if (process := self._context.process) and process.pid:
            process.kill()
        self._executor.shutdown(cancel_futures=True)

    def describe_exit(self) -> str:
        """Return the signal or the exit status that ended the process. Call ``kill`` first."""
        assert self._context.process
        exit_code = self._context.process.exitcode or 0
        return f"signal {-exit_code}, {signal.strsignal(-exit_code)}" if exit_code < 0 else f"exit status {exit_code}"
