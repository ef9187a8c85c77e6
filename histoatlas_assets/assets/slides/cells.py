"""The nuclei of a slide, from a model or imported."""

from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import polars as pl

from histoatlas_assets.assets.external_inputs import CELL_WEIGHTS, IMPORTED_SEGMENTATIONS, SLIDE_FILES
from histoatlas_assets.assets.slides.imported_segmentations import get_imported_cells_inputs, read_imported_cells
from histoatlas_assets.assets.slides.model_provenance import get_model_inputs, get_model_measures, save_unreadable_mask
from histoatlas_assets.assets.slides.slide_qc import get_qc_exclusion, open_image, slide_qc
from histoatlas_assets.errors import SlideError
from histoatlas_assets.incremental.definition import SLIDES, AssetContext, AssetOutput, incremental_asset
from histoatlas_assets.results.checkpoints import TileCheckpoints
from histoatlas_assets.results.images import load_image, save_image
from histoatlas_assets.results.paths import SlidePaths
from histoatlas_assets.sources.limits import MAX_CELLS
from histoatlas_assets.sources.slides.reader import SlideReader
from histoatlas_core.array_types import UInt8Array
from histoatlas_core.imaging.overlay import draw_outline_overlay
from histoatlas_core.imaging.tiles import Box
from histoatlas_core.labels import CELL_COLORS, Surface
from histoatlas_core.segmentation.nuclei.cell_table import CELL_SCHEMA, extract_outlines

_ROW_GROUP_CELLS = 16_384  # small enough for the explorer to read the outlines of one field quickly
_FIELD_PX, _FIELD_MPP = 512, 0.5  # the preview field; inference tiles are whole multiples of it
_DIVERSITY_SCORE = pl.col("len").log1p().sum().round(6)
"""Over the counts of the cell types. It is high when there are many nuclei of several types."""


def _get_fingerprint_inputs(context: AssetContext) -> dict[str, Any]:
    if context.slide.cells:
        return get_imported_cells_inputs(context)
    return get_model_inputs(context, context.study.cell_model)


def _write_cells(path: Path, batches: Iterable[pl.DataFrame]) -> tuple[Counter[str], pl.DataFrame]:
    """Stream ``batches`` to Parquet, so that memory use does not grow with the slide.

    Return the count of each cell type, and the batch with the highest diversity score for the preview.
    """
    from pyarrow.parquet import ParquetWriter

    counts: Counter[str] = Counter()
    buffer = preview_batch = pl.DataFrame(schema=CELL_SCHEMA)
    best_score = 0.0
    with ParquetWriter(path, buffer.to_arrow().schema, compression="zstd") as writer:
        for batch in batches:
            batch_counts = batch["cell_type"].value_counts(name="len")
            counts.update(dict(batch_counts.iter_rows()))
            score = batch_counts.select(_DIVERSITY_SCORE).item()
            if score > best_score:
                best_score, preview_batch = score, batch
            if counts.total() > MAX_CELLS:
                raise SlideError(
                    f"The slide has over {MAX_CELLS:,} nuclei, which is the limit. "
                    "Check its µm/px, or bound it with `region` in the manifest."
                )
            buffer = buffer.vstack(batch)
            if buffer.height >= _ROW_GROUP_CELLS:
                writer.write_table(buffer.to_arrow(), row_group_size=2 * _ROW_GROUP_CELLS)
                buffer = buffer.clear()
        writer.write_table(buffer.to_arrow())
    return counts, preview_batch


def _draw_preview_field(slide: SlideReader, nuclei: pl.DataFrame) -> UInt8Array:
    """Draw the outlines of ``nuclei`` on the field with the highest diversity score."""
    field_um = _FIELD_PX * _FIELD_MPP
    field_indices = [(pl.col(f"{axis}_um") // field_um).cast(pl.Int64).alias(axis) for axis in "xy"]
    scores = nuclei.group_by(*field_indices, "cell_type").len().group_by("x", "y").agg(_DIVERSITY_SCORE)
    x, y, _ = scores.sort("len", "x", "y").row(-1)
    box = Box(x, y, x + 1, y + 1).scale_by(_FIELD_PX).clip_to(slide.get_shape(_FIELD_MPP))
    left, top, right, bottom = (edge * _FIELD_MPP for edge in box)
    visible = nuclei.filter(pl.col("x_um").is_between(left, right), pl.col("y_um").is_between(top, bottom))
    polygons = [polygon / _FIELD_MPP - box[:2] for polygon in extract_outlines(visible)]
    return draw_outline_overlay(slide.read(box, _FIELD_MPP), polygons, visible["cell_type"].to_list(), CELL_COLORS)


def _run_cell_model(context: AssetContext, outputs: SlidePaths) -> Counter[str]:
    """Detect and save the nuclei, resuming from any checkpoint. Return the count of each cell type."""
    from histoatlas_core.segmentation.stitching import detect_cells

    model = context.study.cell_model
    usable = load_image(context.slide_paths.qc_mask) == Surface.tissue
    checkpoints = TileCheckpoints(context.checkpoint_directory, context.settings.automation.checkpoint_seconds)
    finished_count = checkpoints.finished_tile_count
    context.log.info("Detecting nuclei with the model %s, starting at tile %d.", model.name, finished_count)
    with open_image(context) as slide:
        tiles = detect_cells(slide, usable, model.load_segmenter(), context.study.threads, skip=finished_count)
        counts, preview_batch = _write_cells(outputs.cells, checkpoints.resume_tiles(tiles, slide.unreadable_mask))
        save_unreadable_mask(context, outputs, slide)
        if counts:
            save_image(outputs.get_preview_path(context.asset.name), _draw_preview_field(slide, preview_batch))
    return counts


@incremental_asset(
    partitions=SLIDES,
    deps=[slide_qc],
    external_inputs=[SLIDE_FILES, CELL_WEIGHTS, IMPORTED_SEGMENTATIONS],
    group_name="slides",
    kinds={"pytorch", "parquet"},
    code_version=2,
    fingerprint_inputs=_get_fingerprint_inputs,
    skip_if=get_qc_exclusion,
    columns={
        "x_um": "Centroid, from the left of the slide's level 0",
        "y_um": "Centroid, from the top",
        "cell_type": "One of the cell types that the model classifies",
        "area_um2": "Area inside the outline",
        "eccentricity": "Of the best-fit ellipse; 0 is a circle",
        "irregularity": "Perimeter divided by that of the best-fit ellipse",
        "score": "The model's confidence in the centre, from 0 to 1",
        "outline": "Vertices, as dx_um and dy_um from the centroid",
    },
)
def cells(context: AssetContext, output_directory: Path) -> AssetOutput:
    """One row is a nucleus."""
    outputs = SlidePaths.create_directory(output_directory, context.key)
    if context.slide.cells:
        counts, _ = _write_cells(outputs.cells, read_imported_cells(context))
        provenance: dict[str, Any] = {"model": "imported", "classes": None}
    else:
        counts = _run_cell_model(context, outputs)
        provenance = get_model_measures(context.study.cell_model)
    counts_by_type = {f"n_{name}": count for name, count in sorted(counts.items())}
    measures = {**provenance, "seen": sorted(counts), "n_cells": counts.total(), **counts_by_type}
    return AssetOutput(outputs.list_outputs(), measures)
