"""Time loading, single-tile inference, evaluation and fine-tuning of the embedded model, on one core.

    python -m benchmarks.slides.models DATA

DATA contains the public datasets of docs/models.md. Fine-tuning uses eight breast tiles, formatted as user labels.
"""

import argparse
import os
import tempfile
import time
from pathlib import Path

import numpy as np
import polars as pl
from PIL import Image

from benchmarks.support.timing import measure_resources, time_command
from histoatlas_assets.sources.models.registry import find_model
from histoatlas_core.segmentation.nuclei.cell_table import build_cell_table

STEPS = 30


def write_user_labels(source: Path, directory: Path) -> None:
    index, nuclei = pl.read_csv(source / "index.csv").head(8), pl.read_csv(source / "nuclei.csv")
    cell_type = pl.col("type").replace("tumor_or_epithelial", "tumor")
    for name in index["id"]:
        nuclei.filter(id=name).select("x", "y", cell_type=cell_type).write_csv(directory / f"{name}.csv")
    image = pl.format("{}/{}.jpg", pl.lit(str(source.resolve() / "images")), "id")
    rows = index.select(image=image, patient="id", mpp="um_per_px", nuclei=pl.format("{}.csv", "id"))
    rows.write_csv(directory / "labels.csv")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    data = parser.parse_args().data
    os.environ["OMP_NUM_THREADS"] = "1"
    with measure_resources(label="Import torch and load the tissue network"):
        find_model("compact", "tissue", Path()).load_segmenter()
    with measure_resources(label="Load the nucleus network"):
        detector = find_model("compact", "cells", Path()).load_segmenter()
    tile = np.array(Image.open(data / "tissue" / "bcss" / "images" / "TCGA-A2-A0D2-DX1.jpg"))[:1600, :1600].copy()
    started = time.process_time()
    cells = build_cell_table(*detector(tile))
    print(f"{len(cells):,} nuclei of one tile, outlined and measured: {time.process_time() - started:.2f} s")

    time_command("evaluate", data).print_summary("evaluate")
    with tempfile.TemporaryDirectory() as directory:
        write_user_labels(data / "nuclei" / "brca_m2c", Path(directory))
        single_step, multiple_steps = (
            time_command("train", directory, "--out", f"{directory}/{n}", "--steps", str(n)) for n in (1, 1 + STEPS)
        )
    single_step.print_summary("train, one step")
    print(f"Each further step: {(multiple_steps.seconds - single_step.seconds) / STEPS:.2f} s")


if __name__ == "__main__":
    main()
