"""Worker pools on the local machine."""

import gc
import os
import traceback
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from concurrent.futures.process import BrokenProcessPool
from importlib import import_module

from histoatlas_assets.errors import InputError, StorageError
from histoatlas_assets.execution.messages import PartitionRunRequest, RunOutcome, StageContext
from histoatlas_assets.execution.worker import close_launcher, execute_run
from histoatlas_assets.execution.worker_process import WorkerProcess

_SHUTDOWN_TIMEOUT_S = 10
_WAIT_TIMEOUT_S = 0.5
"""Polars installs a SIGINT handler that restarts a wait without a timeout, so Ctrl-C would not interrupt one."""
_ALLOCATOR_SETTINGS = {
    "MALLOC_MMAP_THRESHOLD_": 32 << 20,
    "MALLOC_TRIM_THRESHOLD_": 256 << 20,
    "MALLOC_TOP_PAD_": 64 << 20,
    "MALLOC_ARENA_MAX": 1,  # otherwise each thread retains its own free memory, up to the thresholds above
}


def configure_allocator() -> None:
    """Tune glibc's malloc for child processes. By default it unmaps the networks' activations after every tile."""
    for name, value in _ALLOCATOR_SETTINGS.items():
        os.environ.setdefault(name, str(value))


def _preload_modules(compile_kernels: bool) -> None:
    """Import Dagster and the assets. With ``compile_kernels``, first fill the Numba cache that all workers share."""
    gc.disable()  # imported objects stay alive, and scanning them takes a third of the import time
    try:
        if compile_kernels:
            import_module("histoatlas_core.statistics.warm_up").compile_kernels()
        import_module("histoatlas_assets.execution.launcher")
    finally:
        gc.freeze()
        gc.set_threshold(20_000)
        gc.enable()


def _execute_in_worker(stage: StageContext, request: PartitionRunRequest, thread_count: int) -> str | None:
    """Call ``execute_run``, and raise only exceptions that the parent process can unpickle."""
    try:
        return execute_run(stage, request, thread_count)
    except InputError, StorageError:
        raise
    except Exception:
        raise RuntimeError(f"A worker could not launch a run.\n{traceback.format_exc()}") from None
    except BaseException:  # a Rust panic or sys.exit() in a library is a crash of this run, and must stop no other
        traceback.print_exc()
        os._exit(1)
    finally:
        gc.collect(1)


def _start_worker(compile_kernels: bool = False) -> WorkerProcess:
    worker = WorkerProcess()
    worker.submit(_preload_modules, compile_kernels)  # a run that needs a failing module reports the error
    return worker


class LocalPool:
    """Worker processes that each execute one run at a time, so that a crash is attributed to its run.

    ``worker_count`` is the value of ``--workers``. If it is None, the runner's suggestion is used for each stage.
    """

    def __init__(self, worker_count: int | None) -> None:
        configure_allocator()
        self._requested_worker_count = worker_count
        self._idle_workers: deque[WorkerProcess] = deque()
        self._used_workers: set[WorkerProcess] = set()
        self._active_runs: dict[Future[str | None], tuple[WorkerProcess, PartitionRunRequest]] = {}

    def start_workers(self, worker_count: int) -> None:
        """Start workers early. All but the first compile the statistics kernels while the first builds the cohort."""
        while len(self._idle_workers) < min(self._requested_worker_count or worker_count, worker_count):
            self._idle_workers.appendleft(_start_worker(compile_kernels=bool(self._idle_workers)))

    def execute_runs(
        self, stage: StageContext, requests: Sequence[PartitionRunRequest], worker_count: int, core_count: int
    ) -> Iterator[RunOutcome]:
        """Execute the runs. A run whose worker dies is retried once, because the cause may lie outside the run."""
        worker_count = min(self._requested_worker_count or worker_count, len(requests))
        queue, retried_requests = deque(requests), set[PartitionRunRequest]()
        while queue or self._active_runs:
            while queue and len(self._active_runs) < worker_count:
                self._submit_run(stage, queue.popleft(), thread_count=max(core_count // worker_count, 1))
            for future in wait(self._active_runs, _WAIT_TIMEOUT_S, FIRST_COMPLETED).done:
                worker, request = self._active_runs.pop(future)
                if not isinstance(future.exception(), BrokenProcessPool):
                    self._idle_workers.append(worker)
                    yield RunOutcome(request, future.result())
                    continue
                worker.kill()
                self._used_workers.remove(worker)
                if request in retried_requests:
                    yield RunOutcome(request, worker.describe_exit(), worker_crashed=True)
                else:
                    retried_requests.add(request)
                    queue.append(request)

    def _submit_run(self, stage: StageContext, request: PartitionRunRequest, thread_count: int) -> None:
        worker = self._idle_workers.pop() if self._idle_workers else _start_worker()
        self._used_workers.add(worker)
        self._active_runs[worker.submit(_execute_in_worker, stage, request, thread_count)] = worker, request

    def close(self) -> None:
        """Kill the workers. A normal interpreter exit would spend a second unloading torch."""
        while self._active_runs:
            _, (worker, _) = self._active_runs.popitem()
            worker.kill()
        try:
            workers_with_instance = self._used_workers.intersection(self._idle_workers)
            wait([worker.submit(close_launcher) for worker in workers_with_instance], _SHUTDOWN_TIMEOUT_S)
        finally:
            self._used_workers.clear()
            while self._idle_workers:
                self._idle_workers.pop().kill()


class InProcessPool:
    """Execute runs in the calling process, for debuggers, profilers and tests. A crash ends the whole command."""

    def start_workers(self, worker_count: int) -> None:
        pass

    def execute_runs(
        self, stage: StageContext, requests: Sequence[PartitionRunRequest], worker_count: int, core_count: int
    ) -> Iterator[RunOutcome]:
        return (RunOutcome(request, execute_run(stage, request, core_count)) for request in requests)

    def close(self) -> None:
        close_launcher()
