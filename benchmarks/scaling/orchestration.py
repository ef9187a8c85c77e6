"""Time the orchestration of a large study, and the speed-up from a second worker.

    python -m benchmarks.scaling.orchestration [scale|workers] [--slides 9028] [--worker-slides 24]

The large study is one synthetic slide, processed once. Its file and its results are then linked under thousands of
names, as the results of identical slides would be stored. Dagster's history holds only the runs made here.
"""

import argparse
import os
import pickle
import shutil
import subprocess
import tempfile
import time
from contextlib import closing
from pathlib import Path

import numpy as np
import polars as pl

from benchmarks.support.timing import CLI_COMMAND, measure_resources
from histoatlas_assets.assets.cohort.slide_table import SLIDE_ASSETS
from histoatlas_assets.assets.slides.slide_features import slide_features
from histoatlas_assets.demo.pyramid import write_pyramid
from histoatlas_assets.execution.local_pool import LocalPool
from histoatlas_assets.execution.messages import PartitionRunRequest, StageContext
from histoatlas_assets.incremental.definition import TaskState
from histoatlas_assets.incremental.planner import Plan
from histoatlas_assets.orchestration.home import STUDY_VARIABLE, use_hash_cache
from histoatlas_assets.study.study import Study
from histoatlas_core.imaging.synthetic import MPP, Morphology, generate_section

SETTINGS = "[qc]\nmin_tissue_mm2 = 0.01\n[automation]\nsettle_seconds = 0\n"
CANCER_TYPES = 24
TIMED_RUNS = 30
DEFAULT_ASSETS = SLIDE_ASSETS[: SLIDE_ASSETS.index(slide_features) + 1]
ONE_THREAD = dict.fromkeys(
    ("LOKY_MAX_CPU_COUNT", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "POLARS_MAX_THREADS", "OPENCV_FOR_THREADS_NUM"),
    "1",
)


def run_command(*arguments):
    process = subprocess.run([*CLI_COMMAND, *arguments], capture_output=True, text=True)
    if process.returncode:
        raise SystemExit(process.stdout + process.stderr)
    return process.stdout


def create_one_slide_study(root, side_um, repeats=1):
    rgb = generate_section(side_um, Morphology(), np.random.default_rng(0)).rgb
    write_pyramid(slide := root / "slides" / "s00000.tiff", np.tile(rgb, (repeats, repeats, 1)), MPP)
    (root / "histoatlas.toml").write_text(SETTINGS)
    return slide


def create_slide_links(first, count):
    for number in range(1, count):
        os.link(first, first.with_stem(f"s{number:05d}"))


def create_large_study(root, slides):
    slide = create_one_slide_study(root, 384)
    os.truncate(slide, 1 << 23)  # large enough to be sampled, as real slides are
    run_command("run", root, "--only", "features")
    create_slide_links(slide, slides)
    first, *others = Study(root).slides
    results = root / "results"
    for asset in DEFAULT_ASSETS:
        record = (results / "records" / asset.name / f"{first}.json").read_text()
        for key in others:
            (results / "records" / asset.name / f"{key}.json").write_text(record.replace(first, key))
    for key in others:
        shutil.copytree(results / "slides" / first, results / "slides" / key, copy_function=os.link)
    rng = np.random.default_rng(0)
    clinical = {
        "patient": [f"s{number:05d}" for number in range(slides)],
        "cancer_type": [f"T{number % CANCER_TYPES}" for number in range(slides)],
        "os_days": rng.exponential(1000, slides).round(),
        "os_event": rng.integers(0, 2, slides),
    }
    pl.DataFrame(clinical).write_csv(root / "clinical.csv")
    (root / "histoatlas.toml").write_text(SETTINGS + '[tables]\nclinical = "clinical.csv"\n')


def time_sensor(root):
    os.environ[STUDY_VARIABLE] = str(root)
    import dagster as dg

    from histoatlas_assets.definitions import defs

    sensor = defs.resolve_sensor_def("new_slides")
    with dg.DagsterInstance.from_config(str(root / ".dagster")) as instance:
        context = dg.build_sensor_context(instance=instance, definitions=defs)
        with measure_resources(label="sensor tick, nothing new"):
            assert not sensor.evaluate_tick(context).run_requests
        new_slide = shutil.copy(root / "slides" / "s00000.tiff", root / "slides" / "new.tiff")
        with measure_resources(label="sensor tick, one new slide"):
            assert len(sensor.evaluate_tick(context).run_requests) == 1
        Path(new_slide).unlink()


def time_reconciliation(root):
    """Time what `ui` does before it starts: for the linked results, which the event log lacks, and then for none."""
    from histoatlas_assets.orchestration.instance import open_instance
    from histoatlas_assets.orchestration.reconciliation import reconcile_event_log

    with use_hash_cache(root / ".dagster"), open_instance(root / ".dagster") as instance:
        for _ in range(2):
            with measure_resources() as measured:
                reported_count = reconcile_event_log(instance, Plan(Study(root)))
            measured.print_summary(f"reconciliation, {reported_count:,} events")


def time_runs(root):
    """Time the runs of renamed slides, which take locks and commit as usual, but only link the existing results."""
    first = next(iter(Study(root).slides.values()))
    for number in range(TIMED_RUNS + 1):
        os.link(first.path, first.path.with_stem(f"renamed{number}"))
    first.path.unlink()
    study = Study(root)
    keys = [key for key in study.slides if key.startswith("renamed")]
    requests = [PartitionRunRequest(key, tuple(asset.name for asset in DEFAULT_ASSETS)) for key in keys]
    with closing(LocalPool(1)) as pool:
        end_times = [
            time.perf_counter()
            for _ in pool.execute_runs(StageContext(pickle.dumps(study), root / ".dagster"), requests, 1, 1)
        ]
    assert all(Plan(study).get_task(DEFAULT_ASSETS[-1], key).state is TaskState.done for key in keys)
    print(f"{'orchestration, a slide':<44}{(end_times[-1] - end_times[0]) / TIMED_RUNS:9.2f} s")


def time_scale(root, slides):
    with measure_resources(label=f"building {slides} slides"):
        create_large_study(root, slides)
    with measure_resources(label="first run: hashes, cohort and statistics"):
        run_command("run", root)
    with measure_resources(label="status"):
        assert f"Slides: {slides} ok" in run_command("status", root)
    with measure_resources(label="run with nothing to do"):
        assert "Nothing to do" in run_command("run", root)
    time_sensor(root)
    time_reconciliation(root)
    time_runs(root)


def time_workers(root, slides):
    slide = create_one_slide_study(root, 640, repeats=3)
    run_command("run", root, "--only", "features")  # so that neither timed run compiles or reads libraries from disk
    create_slide_links(slide, slides)
    os.environ |= ONE_THREAD
    seconds = {}
    for count in (1, 2):
        for name in ("results", ".dagster"):
            shutil.rmtree(root / name)
        with measure_resources(label=f"{slides} slides, one-thread workers: {count}") as measured:
            run_command("run", root, "--only", "features", "--workers", str(count))
        seconds[count] = measured.seconds
    print(f"{'two workers against one':<44}{seconds[1] / seconds[2]:9.2f} x")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", nargs="?", choices=["scale", "workers"], help="both by default")
    parser.add_argument("--slides", type=int, default=9028)
    parser.add_argument("--worker-slides", type=int, default=24)
    arguments = parser.parse_args()
    for name in ("DAGSTER_HOME", "HISTOATLAS_IN_PROCESS"):
        os.environ.pop(name, None)
    parts = {"scale": (time_scale, arguments.slides), "workers": (time_workers, arguments.worker_slides)}
    for name, (time_part, size) in parts.items():
        if arguments.part in (None, name):
            with tempfile.TemporaryDirectory() as directory:
                time_part(Path(directory), size)


if __name__ == "__main__":
    main()
