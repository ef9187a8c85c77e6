"""Crash isolation between worker processes. The integration tests cover the pool that uses them."""

import os
import signal
import time
from concurrent.futures.process import BrokenProcessPool

import pytest

from histoatlas_assets.execution.worker_process import WorkerProcess


@pytest.fixture
def start_worker():
    workers = []

    def start_process():
        workers.append(WorkerProcess())
        return workers[-1]

    yield start_process
    for worker in workers:
        worker.kill()


@pytest.mark.parametrize(
    ("crash", "expected"), [((signal.raise_signal, signal.SIGKILL), "signal 9"), ((os._exit, 3), "exit status 3")]
)
def test_crash_is_described_and_leaves_other_worker_running(start_worker, crash, expected):
    crashing_worker, other_worker = start_worker(), start_worker()
    other_pid = other_worker.submit(os.getpid).result()
    assert isinstance(crashing_worker.submit(*crash).exception(), BrokenProcessPool)
    assert isinstance(crashing_worker.submit(os.getpid).exception(), BrokenProcessPool)
    crashing_worker.kill()
    assert crashing_worker.describe_exit().startswith(expected)
    assert other_worker.submit(os.getpid).result() == other_pid


def test_worker_ignores_sigint_and_kill_ends_running_call(start_worker):
    worker = start_worker()
    assert worker.submit(signal.raise_signal, signal.SIGINT).exception() is None
    future = worker.submit(time.sleep, 3600)
    worker.kill()
    assert future.done()
    assert worker.describe_exit().startswith("signal 9")
