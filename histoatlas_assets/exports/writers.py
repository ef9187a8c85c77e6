"""Build the writer of each export file, so that every file name is known before any file is written."""

from collections.abc import Callable, Collection, Mapping
from functools import partial
from pathlib import Path
from typing import NamedTuple

import polars as pl
import shapely
from shapely.geometry.base import BaseGeometry

from histoatlas_assets.assets.slides.bands import bands
from histoatlas_assets.assets.slides.cells import cells
from histoatlas_assets.assets.slides.slide_qc import get_declared_frame, get_measured_frame, slide_qc
from histoatlas_assets.assets.slides.tissue_mask import tissue_mask
from histoatlas_assets.errors import SlideError
from histoatlas_assets.exports import geoparquet, qupath
from histoatlas_assets.exports.geometry import read_areas, read_cells
from histoatlas_assets.exports.spreadsheets import write_csv, write_excel
from histoatlas_assets.incremental.planner import Plan, Task
from histoatlas_assets.sources.segmentations.coordinates import CoordinateFrame, PixelTransform
from histoatlas_assets.sources.segmentations.regions import read_region
from histoatlas_assets.study.slides import make_partition_key

type FileWriters = dict[str, Callable[[Path], None]]
"""Functions that write a file, by its name in the export directory."""

_ASSETS_BY_LAYER = {"cells": cells, "tissue": tissue_mask, "bands": bands}
_SUFFIXES = {"geojson": "geojson", "geoparquet": "geo.parquet"}
_MAX_LATTICE_SHAPE = (125_000, 125_000)
"""One metre square, which is larger than any slide."""


def _get_stored_frame(task: Task) -> CoordinateFrame:
    """Return the coordinate frame of the results. It does not need the image to be present."""
    qc_measures = task.get_upstream(slide_qc).measures
    return get_measured_frame(qc_measures) if "frame" in qc_measures else get_declared_frame(task)


class ExportRegion(NamedTuple):
    """A part of a slide: an annotation file in its pixels, or left, top, right and bottom in µm."""

    source: Path | tuple[float, float, float, float]

    @property
    def name(self) -> str:
        if isinstance(self.source, Path):
            return make_partition_key(self.source.name)
        return make_partition_key(" ".join(f"{edge:g}" for edge in self.source))

    def to_geometry_um(self, task: Task) -> BaseGeometry:
        if isinstance(self.source, Path):
            return read_region(self.source).to_geometry_um(_MAX_LATTICE_SHAPE, _get_stored_frame(task))
        return shapely.box(*self.source)


def build_table_writers(tables: Mapping[str, pl.LazyFrame], formats: Collection[str]) -> FileWriters:
    writers: FileWriters = {}
    if "csv" in formats:
        writers |= {f"tables/{name}.csv": partial(write_csv, table) for name, table in tables.items()}
    if "xlsx" in formats and tables:
        writers["results.xlsx"] = partial(write_excel, tables.items())
    return writers


def _get_pixel_transform(task: Task) -> PixelTransform:
    frame = _get_stored_frame(task)
    if not (frame.mpp_xy or frame.fallback_mpp):
        raise SlideError(
            f"{task.slide.name} has no image, and GeoJSON is in its pixels. "
            "Give its µm/px in the manifest's `mpp` column and run again, or export GeoParquet."
        )
    return frame.get_transform(task.slide.path, from_scanned_corner=True)


def _write_layer(task: Task, layer: str, file_format: str, region: ExportRegion | None, path: Path) -> None:
    within_um = region.to_geometry_um(task) if region else None
    writer = qupath if file_format == "geojson" else geoparquet
    transform = _get_pixel_transform(task) if file_format == "geojson" else PixelTransform(1, 1)
    shapely.prepare(within_um)
    if layer == "cells":
        writer.write_cells(path, read_cells(task.slide_paths.cells, within_um), transform)
    else:
        writer.write_areas(path, read_areas(task.slide_paths.masks, layer, within_um, transform))


def build_slide_writers(
    plan: Plan, key: str, formats: Collection[str], region: ExportRegion | None
) -> tuple[FileWriters, list[Task]]:
    """Return the writers of a slide's current layers, and the tasks of its other layers."""
    writers: FileWriters = {}
    tasks = {layer: plan.get_task(asset, key) for layer, asset in _ASSETS_BY_LAYER.items()}
    region_suffix = f"-{region.name}" if region else ""
    for layer, task in tasks.items():
        for file_format, suffix in _SUFFIXES.items():
            if file_format in formats and task.record:
                name = f"slides/{key}/{layer}{region_suffix}.{suffix}"
                writers[name] = partial(_write_layer, task, layer, file_format, region)
    return writers, [task for task in tasks.values() if not task.record]
