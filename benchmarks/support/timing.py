"""Time a `histoatlas` command, or a block of code, with the peak resident memory of a process and its children."""

import contextlib
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil

CLI_COMMAND = [sys.executable, "-m", "histoatlas_assets"]


@dataclass
class Measurement:
    seconds: float = 0
    peak_gb: float = 0

    def print_summary(self, label: str) -> None:
        print(f"{label:<44}{self.seconds:9.2f} s{self.peak_gb:7.2f} GB", flush=True)


@contextlib.contextmanager
def measure_resources(pid: int | None = None, label: str = "") -> Iterator[Measurement]:
    """Time the block, sampling the memory of a process (by default this one). With ``label``, print both."""
    process, measurement, finished = psutil.Process(pid), Measurement(), threading.Event()

    def sample_memory() -> None:
        while True:
            with contextlib.suppress(psutil.Error):
                members = [process, *process.children(recursive=True)]
                measurement.peak_gb = max(
                    measurement.peak_gb, sum(member.memory_info().rss for member in members) / 1e9
                )
            if finished.wait(0.1):
                return

    sampler = threading.Thread(target=sample_memory)
    started = time.perf_counter()
    sampler.start()
    try:
        yield measurement
    finally:
        measurement.seconds = time.perf_counter() - started
        finished.set()
        sampler.join()
    if label:
        measurement.print_summary(label)


def time_command(*arguments: str | Path) -> Measurement:
    process = subprocess.Popen([*CLI_COMMAND, *arguments], stdout=subprocess.DEVNULL)
    with measure_resources(process.pid) as measurement:
        if process.wait():
            sys.exit(f"histoatlas {arguments[0]} failed")
    return measurement


def time_run(study: Path, *options: str) -> Measurement:
    return time_command("run", study, *options)
