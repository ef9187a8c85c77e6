"""Measure the CPU time of each slide asset with all four feature families, and the sampling error of nuclear colour.

    python -m benchmarks.slides.families IMAGES --mm2 20

IMAGES and the slide are the same as for slide_to_features.py. With MoNuSeg, adjacent parts of the slide come from
different laboratories, which is a hard case for sampling. A small slide runs first, to exclude import and compile time.
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import polars as pl
from joblib import cpu_count

from benchmarks.slides.slide_to_features import write_slide
from benchmarks.support.timing import measure_resources
from histoatlas_assets.assets.cohort.slide_table import SLIDE_ASSETS
from histoatlas_assets.incremental.executor import execute_task
from histoatlas_assets.incremental.planner import Plan
from histoatlas_assets.results.images import load_image
from histoatlas_assets.study.study import Study
from histoatlas_core.features.landscape.maps import LandscapeParameters
from histoatlas_core.features.landscape.summary import summarize_landscape
from histoatlas_core.features.nuclear.color import COLORS, sample_fields
from histoatlas_core.features.nuclear.distributions import compute_moments
from histoatlas_core.features.nuclear.spacing import measure_spacing

SETTINGS = """[features]
families = ["histomics", "landscape", "nuclear", "structural"]
[qc]
min_tissue_mm2 = 0.1
[structural]
min_fields = 1
[nuclear]
"""


def measure_cpu_seconds(study: Path, settings: str = SETTINGS) -> dict[str, float]:
    """Run the pending slide tasks under ``settings``, and return the CPU seconds of each asset."""
    (study / "histoatlas.toml").write_text(settings)
    plan, seconds_by_asset = Plan(Study(study)), {}
    for asset in SLIDE_ASSETS:
        started = time.process_time()
        for task in plan.list_tasks(asset):
            execute_task(task)
        seconds_by_asset[asset.name] = time.process_time() - started
    return seconds_by_asset


def compute_sampling_errors(directory: Path) -> dict[str, float]:
    """Return the RMS error of sampled colour moments, from the results of a slide with ``color_share = 1``."""
    nuclei = pl.read_parquet(directory / "nuclear.parquet")
    points = pl.read_parquet(directory / "cells.parquet", columns=["x_um", "y_um"])[nuclei["row"]].to_numpy()
    shape = load_image(directory / "qc_mask.png").shape
    samples = [nuclei.filter(sample_fields(points, shape, 0.1, seed).field_indices >= 0) for seed in range(20)]
    exact, *sampled = np.array(
        [[[*compute_moments(part[name]).values()] for name in COLORS] for part in (nuclei, *samples)]
    )
    errors = np.sqrt(((sampled - exact) ** 2).mean(axis=(0, 1))).round(2).tolist()
    return dict(zip(("mean", "std", "skewness", "kurtosis"), errors, strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("images", type=Path)
    parser.add_argument("--mm2", type=float, default=20, help="tissue area")
    parser.add_argument("--nuclei", type=int, default=2_000_000, help="number of nuclei to triangulate")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        for name, mm2 in (("small", 1), ("timed", arguments.mm2)):
            study = Path(directory, name)
            slides = study / "slides"
            slides.mkdir(parents=True)
            write_slide(slides / "mosaic.tiff", arguments.images, mm2, 2 * mm2, 0.2527)
            with measure_resources(label=f"A slide of {mm2:g} mm²"):
                seconds_by_asset = measure_cpu_seconds(study)
        seconds_by_asset["nuclear, every colour"] = measure_cpu_seconds(study, f"{SETTINGS}color_share = 1")["nuclear"]
        errors = compute_sampling_errors(next((study / "results" / "slides").iterdir()))
    for asset_name, seconds in seconds_by_asset.items():
        print(f"  {asset_name:<24}{seconds:8.2f} core-seconds")
    print(f"Root-mean-square error of 20 samples in the three colours' statistics: {errors}")

    rng = np.random.default_rng(0)
    for side in (16, 64, 180):
        with measure_resources(label=f"Landscape parameters of {side**2 * 0.224**2:,.0f} mm² of tumour"):
            summarize_landscape(rng.integers(10, 34, (3, side, side)), LandscapeParameters())
    with measure_resources(label=f"Delaunay distances of {arguments.nuclei:,} nuclei"):
        measure_spacing(
            rng.uniform(0, 1000 * np.sqrt(arguments.nuclei / 7000), (arguments.nuclei, 2)), 250, cpu_count()
        )


if __name__ == "__main__":
    main()
