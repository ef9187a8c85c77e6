"""Convert a slide's nuclei and masks to valid geometries."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import polars as pl
import shapely
from numpy.typing import NDArray
from pyarrow.parquet import ParquetFile
from shapely.geometry.base import BaseGeometry

from histoatlas_assets.results.ome_zarr import read_labels
from histoatlas_assets.sources.segmentations.annotations import merge_polygons
from histoatlas_assets.sources.segmentations.coordinates import PixelTransform
from histoatlas_core.imaging.polygons import trace_labels
from histoatlas_core.imaging.tiles import Box, get_bounds
from histoatlas_core.labels import BAND_COLORS, LATTICE_UM, TISSUE_COLORS, Band, Rgb, Tissue

GeometryArray = NDArray[np.object_]

DECIMALS = 2
"""The decimal places of a coordinate, which is in pixels for GeoJSON and in µm for GeoParquet."""

BATCH_CELLS = 16_384


class ClassRegion(NamedTuple):
    name: str
    color: Rgb
    area_mm2: float
    geometry: BaseGeometry


def _convert_coordinates(xy_um: NDArray[np.floating], transform: PixelTransform) -> NDArray[np.floating]:
    return np.round((xy_um - (transform.left_um, transform.top_um)) / (transform.mpp_x, transform.mpp_y), DECIMALS)


def _repair_geometry(geometry: BaseGeometry) -> BaseGeometry:
    """Return the polygons of ``geometry``, made valid. The added vertices are rounded so that it stays valid."""
    return shapely.set_precision(merge_polygons([geometry]), 10**-DECIMALS)


def build_cell_geometries(cells: pl.DataFrame, transform: PixelTransform) -> GeometryArray:
    """Return a polygon for each outline, a unit square for a degenerate one, and a point for a cell with none."""
    centers_um, vertex_counts = cells["x_um", "y_um"].to_numpy(), cells["outline"].list.len().fill_null(0).to_numpy()
    centers, geometries = _convert_coordinates(centers_um, transform), np.empty(cells.height, object)
    geometries[vertex_counts == 0] = shapely.points(centers[vertex_counts == 0])
    rows = np.flatnonzero(vertex_counts >= 3)
    if len(rows):
        offsets = cells["outline"].gather(rows).explode().struct.unnest().to_numpy()
        vertices = _convert_coordinates(centers_um[rows].repeat(vertex_counts[rows], axis=0) + offsets, transform)
        cell_indices = np.arange(len(rows)).repeat(vertex_counts[rows])
        geometries[rows] = shapely.polygons(shapely.linearrings(vertices, indices=cell_indices))
    for row in np.flatnonzero(~shapely.is_valid(geometries)):
        repaired = _repair_geometry(geometries[row])
        if repaired.is_empty:
            repaired = shapely.box(*np.round([*centers[row] - 0.5, *centers[row] + 0.5], DECIMALS))
        geometries[row] = repaired
    return geometries


def read_cells(path: Path, within_um: BaseGeometry | None) -> Iterator[pl.DataFrame]:
    """Yield batches of the cells whose centroids are inside ``within_um``."""
    with ParquetFile(path, pre_buffer=False) as file:
        for batch in file.iter_batches(BATCH_CELLS):
            cells = pl.DataFrame(batch)
            if within_um is not None:
                cells = cells.filter(shapely.intersects_xy(within_um, cells["x_um", "y_um"].to_numpy()))
            if cells.height:
                yield cells


def read_areas(
    masks: Path, layer: str, within_um: BaseGeometry | None, transform: PixelTransform
) -> Iterator[ClassRegion]:
    """Yield a region for each class that occurs in ``layer``, which is ``tissue`` or ``bands``."""
    labels = read_labels(masks, layer)
    if within_um is not None:
        bounds = get_bounds((0, 0)) if within_um.is_empty else Box(*within_um.bounds).scale_by(1 / LATTICE_UM)
        slices = bounds.clip_to(labels.shape).slices
        labels, all_labels = np.zeros_like(labels), labels
        labels[slices] = all_labels[slices]
    colors: Mapping[Any, Rgb] = TISSUE_COLORS if layer == "tissue" else BAND_COLORS
    for code, polygons_um in trace_labels(labels).items():
        area_um = polygons_um if within_um is None else merge_polygons([polygons_um & within_um])
        geometry = shapely.transform(area_um, lambda xy_um: _convert_coordinates(xy_um, transform))
        if not geometry.is_valid:
            geometry = _repair_geometry(geometry)
        if not geometry.is_empty:
            label = Tissue(code) if layer == "tissue" else Band(code)
            yield ClassRegion(label.name, colors[label], area_um.area / 1e6, geometry)
