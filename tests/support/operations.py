"""Helpers for tests that start real processes, and for comparing their results."""

import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import dagster as dg
import numpy as np
import polars as pl
from polars.testing import assert_frame_equal

from histoatlas_assets.study.slides import make_partition_key
from tests.support.studies import create_imported_study

REPOSITORY = Path(__file__).resolve().parents[2]
TIMEOUT_SECONDS = 300


def get_slide_key(name):
    return make_partition_key(name if "." in name else f"{name}.svs")


def wait_until(condition, *processes):
    """Poll ``condition`` and return its first true value. Fail at once if one of ``processes`` exits."""
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not (value := condition()):
        for process in processes:
            assert process.poll() is None, process.read_output()
        assert time.monotonic() < deadline, "".join(process.read_output() for process in processes)
        time.sleep(0.2)
    return value


class LoggedProcess(subprocess.Popen):
    def __init__(self, command, log, environment, **options):
        paths = os.pathsep.join(
            [str(Path(__file__).parent / "fault_injection"), str(REPOSITORY), os.environ.get("PYTHONPATH", "")]
        )
        environment = (
            os.environ
            | {"PYTHONPATH": paths.rstrip(os.pathsep)}
            | {name: str(value) for name, value in environment.items()}
        )
        self.log = log
        with log.open("w") as file:
            super().__init__(
                list(map(str, command)), stdout=file, stderr=file, env=environment, start_new_session=True, **options
            )

    def read_output(self):
        return self.log.read_text()

    def assert_exit_status(self, status):
        assert self.wait(TIMEOUT_SECONDS) == status, self.read_output()
        assert "Traceback" not in self.read_output(), self.read_output()
        return self.read_output()


@contextmanager
def start_process(command, log, environment=None, **options):
    """Start a process, and kill it and its children when the block ends."""
    process = LoggedProcess(command, log, environment or {}, **options)
    try:
        yield process
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def build_command(*arguments):
    return [sys.executable, "-m", "histoatlas_assets", *arguments]


def build_staging_pattern(asset_name, slide):
    """Build a pattern for the first directory that an asset creates while it computes a slide."""
    return f"scratch/{get_slide_key(slide)}/{asset_name}/slides$"


class ProcessBarrier:
    """Block the first process that creates a directory matching ``pattern``, until it is released."""

    def __init__(self, signal_path, pattern):
        self.signal_path, self.environment = signal_path, {"BLOCK_AT": pattern, "BLOCK_SIGNAL_PATH": signal_path}

    def wait_until_blocked(self, *processes):
        return int(wait_until(lambda: self.signal_path.exists() and self.signal_path.read_text(), *processes))

    def release_process(self):
        self.signal_path.write_text("")


def create_survival_study(directory, slides, settings=""):
    """Create a study of imported slides in two cancer types, A and B, with survival data."""
    study = create_imported_study(directory, slides, settings=f'[tables]\nclinical = "clinical.csv"\n{settings}')
    days = np.random.default_rng(0).integers(100, 2000, slides)
    rows = [f"s{index},{'AB'[index % 2]},{days[index]},1" for index in range(slides)]
    (study / "clinical.csv").write_text("\n".join(["patient,cancer_type,os_days,os_event", *rows, ""]))
    return study


def replace_in_file(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def read_result_tables(study):
    """Read every result table, except those of slides that were removed from the study."""
    results = study / "results"
    present = set(pl.read_parquet(results / "slides.parquet")["key"])
    paths = [path.relative_to(results) for path in results.rglob("*.parquet")]
    return {
        path.as_posix(): pl.read_parquet(results / path, glob=False)
        for path in paths
        if path.parts[0] != "slides" or path.parts[1] in present
    }


def assert_same_tables(study, expected):
    actual_tables, expected = read_result_tables(study), read_result_tables(expected)
    assert sorted(actual_tables) == sorted(expected)
    for name in actual_tables:
        assert_frame_equal(actual_tables[name], expected[name], check_exact=True)


def open_study_instance(study):
    """Open the study's instance with Dagster's own storage classes, as any other Dagster program would."""
    return dg.DagsterInstance.from_config(str(study / ".dagster"))
