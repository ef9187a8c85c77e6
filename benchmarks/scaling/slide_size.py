"""Time and peak memory of one slide's assets, as its area and its number of nuclei grow.

python -m benchmarks.scaling.slide_size [--area-mm2 20] [--cells 2000000] [--only area|cells]
"""

import argparse
import math
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

TYPICAL_CELLS_PER_MM2 = 5000
FIELD_UM, MPP = 1024, 0.5
SETTINGS = "[qc]\nmin_tissue_mm2 = 0.01\n"


def write_slide(study, area_mm2):
    """Write a slide that repeats one synthetic field. Its tiles are encoded once, so any size is fast."""
    import cv2
    import imagecodecs
    import numpy as np
    import tifffile

    from histoatlas_core.imaging.synthetic import Morphology, generate_section

    field = generate_section(FIELD_UM, Morphology(), np.random.default_rng(0)).rgb
    side_px = round(math.sqrt(area_mm2) * 1000 / MPP)
    (study / "slides").mkdir()
    (study / "histoatlas.toml").write_text(SETTINGS)
    with tifffile.TiffWriter(study / "slides" / "slide.tiff", bigtiff=True) as tiff:
        for downsample, tile in ((1, 256), (4, 256), (16, 128)):
            level = cv2.resize(field, None, fx=1 / downsample, fy=1 / downsample, interpolation=cv2.INTER_AREA)
            period, count = len(level) // tile, math.ceil(side_px // downsample / tile)
            rows = [np.hsplit(row, period) for row in np.vsplit(level, period)]
            encoded = [[imagecodecs.jpeg8_encode(part.copy(), level=85) for part in row] for row in rows]
            tiff.write(
                (encoded[y % period][x % period] for y in range(count) for x in range(count)),
                shape=(side_px // downsample, side_px // downsample, 3),
                dtype=np.uint8,
                tile=(tile, tile),
                compression="jpeg",
                resolution=(1e4 / (MPP * downsample),) * 2,
                resolutionunit="CENTIMETER",
                metadata=None,
            )


def write_imports(study, area_mm2, cells):
    """Write a mask of tumour nests in stroma, and uniformly distributed nuclei of every type."""
    import numpy as np
    import polars as pl
    from PIL import Image

    from histoatlas_core.labels import CELL_TYPES, LATTICE_UM, Tissue

    side_um, rng = math.sqrt(area_mm2) * 1000, np.random.default_rng(0)
    wave = np.sin(np.arange(0, side_um, LATTICE_UM) / 200)
    mask = np.where(np.outer(wave, wave) > 0.1, Tissue.tumor, Tissue.stroma)
    Image.fromarray(mask.astype(np.uint8)).save(study / "mask.png")
    ranges = {"x_um": (0, side_um), "y_um": (0, side_um), "area_um2": (15, 90)}
    ranges |= {"eccentricity": (0, 0.9), "irregularity": (1, 1.3)}
    table = pl.DataFrame({name: rng.uniform(*bounds, cells) for name, bounds in ranges.items()})
    types = pl.Series(CELL_TYPES).gather(rng.choice(len(CELL_TYPES), cells, p=[0.4, 0.25, 0.21] + [0.02] * 7))
    table.with_columns(cell_type=types).write_csv(study / "cells.csv", float_precision=2)
    (study / "slides.csv").write_text("slide,cells,tissue,tissue_mpp\nslide.svs,cells.csv,mask.png,8\n")
    (study / "histoatlas.toml").write_text(SETTINGS + '[slides]\nmanifest = "slides.csv"\n')


def process_slide(warm_up, study):
    """Return the wall seconds, CPU seconds and peak MB of a slide's assets, after a tiny study loads the libraries."""
    from histoatlas_assets.assets.cohort.slide_table import SLIDE_ASSETS
    from histoatlas_assets.incremental.executor import execute_task
    from histoatlas_assets.incremental.planner import Plan
    from histoatlas_assets.study.study import Study

    for directory in (warm_up, study):
        plan, wall_s, cpu_s = Plan(Study(directory)), time.monotonic(), time.process_time()
        for asset in (asset for asset in SLIDE_ASSETS if not asset.get_disabled_reason(plan.study)):
            (task,) = plan.list_tasks(asset)
            assert task.is_pending, task.reason
            execute_task(task)
    peak_mb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    return time.monotonic() - wall_s, time.process_time() - cpu_s, peak_mb


def run_in_subprocess(function, *arguments):
    with ProcessPoolExecutor(1, mp_context=get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def measure_study(label, write_study, warm_up_size, size):
    with tempfile.TemporaryDirectory() as warm_up, tempfile.TemporaryDirectory() as study:
        run_in_subprocess(write_study, Path(warm_up), *warm_up_size)
        run_in_subprocess(write_study, Path(study), *size)
        wall_s, cpu_s, peak_mb = run_in_subprocess(process_slide, Path(warm_up), Path(study))
    print(f"  {label:<32}{wall_s:7.1f} s {cpu_s:7.1f} CPU s {peak_mb:7.0f} MB", flush=True)
    return cpu_s, peak_mb


def print_ratios(factor, baseline, large):
    print(
        f"  {factor} times as much: {large[0] / baseline[0]:.1f} times the CPU, "
        f"{large[1] / baseline[1]:.1f} times the memory"
    )


def measure_imported_cells(cells, density=1):
    area_mm2 = cells / density / TYPICAL_CELLS_PER_MM2
    return measure_study(f"{cells:,} nuclei on {area_mm2:.3g} mm²", write_imports, (1, 1000), (area_mm2, cells))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--area-mm2", type=float, default=20, help="the smaller slide; a resection has about 200")
    parser.add_argument("--cells", type=int, default=2_000_000, help="the larger number of nuclei")
    parser.add_argument("--only", choices=("area", "cells"))
    arguments = parser.parse_args()
    if arguments.only != "cells":
        print("Slide area, from pixels to features")
        areas = arguments.area_mm2, 10 * arguments.area_mm2
        print_ratios(10, *(measure_study(f"{area:g} mm²", write_slide, (0.25,), (area,)) for area in areas))
    if arguments.only != "area":
        print("Imported nuclei, at the usual density")
        print_ratios(10, measure_imported_cells(arguments.cells // 10), measure_imported_cells(arguments.cells))
        print("Imported nuclei, at 16 times the usual density")
        print_ratios(
            16, measure_imported_cells(arguments.cells // 16), measure_imported_cells(arguments.cells, density=16)
        )


if __name__ == "__main__":
    main()
