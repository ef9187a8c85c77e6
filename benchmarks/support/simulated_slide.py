"""A study of one large slide, for timing the explorer.

The slide is a JPEG pyramid at 0.2527 µm/px, tiled from one synthetic field, with 5,000 nuclei per mm².
"""

import cv2
import imagecodecs
import numpy as np
import polars as pl
import tifffile

from histoatlas_assets.assets.cohort.slide_table import slide_table
from histoatlas_assets.assets.slides import cells, slide_qc
from histoatlas_assets.incremental.definition import AssetOutput
from histoatlas_assets.incremental.executor import execute_task
from histoatlas_assets.incremental.planner import Plan
from histoatlas_assets.results.ome_zarr import write_labels, write_overview
from histoatlas_assets.results.paths import SlidePaths
from histoatlas_assets.study.study import Study
from histoatlas_core.imaging.synthetic import Morphology, generate_section
from histoatlas_core.labels import LATTICE_UM, TISSUE_COLORS
from histoatlas_core.segmentation.nuclei.cell_table import build_cell_table
from histoatlas_core.segmentation.nuclei.outlines import RAYS

MPP, BLOCK_PX, NUCLEI_PER_MM2 = 0.2527, 4096, 5000


def write_slide(path, blocks):
    """Write the slide. Each distinct tile is encoded once, but a reader has to decode every copy."""
    field = generate_section(640, Morphology(), np.random.default_rng(0)).rgb[256:-256, 256:-256]
    path.parent.mkdir(parents=True)
    with tifffile.TiffWriter(path, bigtiff=True) as tiff:
        for downsample in (1, 4, 16):
            tiles_per_side = BLOCK_PX // downsample // 256
            block = cv2.resize(np.tile(field, (3, 3, 1)), (tiles_per_side * 256,) * 2, interpolation=cv2.INTER_AREA)
            tiles = [
                [imagecodecs.jpeg8_encode(t.copy(), 80) for t in np.hsplit(row, tiles_per_side)]
                for row in np.vsplit(block, tiles_per_side)
            ]
            tiff.write(
                (
                    tiles[y % tiles_per_side][x % tiles_per_side]
                    for y in range(blocks * tiles_per_side)
                    for x in range(blocks * tiles_per_side)
                ),
                shape=(blocks * tiles_per_side * 256, blocks * tiles_per_side * 256, 3),
                dtype=np.uint8,
                tile=(256, 256),
                compression="jpeg",
                resolution=(1e4 / MPP / downsample,) * 2,
                resolutionunit="CENTIMETER",
                subfiletype=int(downsample > 1),
                metadata=None,
            )


def generate_nuclei(count, side_um, shuffled):
    """Yield nuclei in a model's order: by fields of 512 µm, in row-major order."""
    rng, fields_per_side = np.random.default_rng(0), int(side_um // 512)
    nuclei_per_field = -(-count // fields_per_side**2)
    angles = np.linspace(0, 2 * np.pi, RAYS, endpoint=False)
    outlines = rng.uniform(3, 5, (8 * nuclei_per_field, RAYS, 1)) * np.column_stack([np.cos(angles), np.sin(angles)])
    pool = build_cell_table(
        rng.uniform(0, 512, (8 * nuclei_per_field, 2)),
        outlines,
        rng.integers(0, 3, 8 * nuclei_per_field),
        np.ones(8 * nuclei_per_field),
    )
    for row, column in np.ndindex(fields_per_side, fields_per_side):
        field = pool.slice(rng.integers(7 * nuclei_per_field), nuclei_per_field)
        if shuffled:
            row, column = (pl.Series(rng.integers(0, fields_per_side, nuclei_per_field)) for _ in "yx")
        yield field.with_columns(pl.col("x_um") + 512 * column, pl.col("y_um") + 512 * row)


def write_study(root, count, shuffled):
    """Write the study. QC is computed; the masks and nuclei are simulated, and saved by the assets' writers."""
    blocks = max(round((count / NUCLEI_PER_MM2) ** 0.5 * 1000 / (BLOCK_PX * MPP)), 1)
    write_slide(root / "slides" / "large.tiff", blocks)
    (root / "histoatlas.toml").write_text("[qc]\nartefacts = false\nmin_tissue_mm2 = 0\n")
    side_um, plan = blocks * BLOCK_PX * MPP, Plan(Study(root))
    (key,) = plan.study.slides

    def write_synthetic_outputs(context, output_directory):
        paths = SlidePaths.create_directory(output_directory, key)
        counts, _ = cells._write_cells(paths.cells, generate_nuclei(count, side_um, shuffled))
        side = int(np.ceil(side_um / LATTICE_UM))
        noise = cv2.resize(np.random.default_rng(0).uniform(1, 4, (side // 20,) * 2), (side, side))
        write_overview(paths.masks, np.zeros((side, side, 3), np.uint8))
        write_labels(paths.masks, "tissue", noise.astype(np.uint8), TISSUE_COLORS, ["tissue"])
        return AssetOutput(
            paths.list_outputs(),
            {"n_cells": counts.total(), **{f"n_{k}": tiles_per_side for k, tiles_per_side in counts.items()}},
        )

    vars(cells.cells)["compute"] = write_synthetic_outputs
    for asset in (slide_qc.slide_qc, cells.cells):
        execute_task(plan.get_task(asset, key))
    execute_task(plan.get_task(slide_table))
