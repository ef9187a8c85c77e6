"""Measure the mean colour of nuclei after Vahadane normalisation.

Reading the whole slide again would cost more than all other measures together, so colour is measured in a sample of
small fields. Every nucleus has the same probability of being sampled.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np
import polars as pl
from numpy.typing import NDArray

from histoatlas_core.array_types import BoolArray, Float64Array, UInt8Array
from histoatlas_core.imaging.scan import PixelSource, map_tiles
from histoatlas_core.imaging.stains.deconvolution import StainProfile
from histoatlas_core.imaging.stains.vahadane import estimate_stains, normalize_stains
from histoatlas_core.imaging.tiles import Box
from histoatlas_core.labels import LATTICE_UM

COLORS = ("rMean", "gMean", "bMean")
FIELD_UM = 128
MIN_FIELDS = 100
_MPP = 0.5
_HALO_PX = 24
_STAIN_FIELDS, _STAIN_PIXELS = 50, 100_000


class FieldSample(NamedTuple):
    fields: list[Box]
    """Boxes in lattice pixels."""
    field_indices: NDArray[np.intp]
    """For each nucleus, the index of its field, or -1 if it is not sampled."""


def sample_fields(points_um: Float64Array, shape: tuple[int, ...], share: float, seed: int = 0) -> FieldSample:
    """Draw a stratified sample of the fields that contain nuclei.

    The occupied fields are split into equal strata in raster order, and one field is drawn from each stratum. The
    sample is ``share`` of the occupied fields, and at least ``MIN_FIELDS`` if there are that many.
    """
    side = round(FIELD_UM / LATTICE_UM)
    fields_per_row = -(-shape[1] // side)
    on_slide = ((points_um >= 0) & (points_um < np.array(shape[1::-1]) * LATTICE_UM)).all(axis=1)
    codes = np.where(on_slide, (points_um // FIELD_UM) @ (1, fields_per_row), -1).astype(np.intp)
    occupied = np.flatnonzero(np.bincount(codes[on_slide]))
    count = min(len(occupied), max(MIN_FIELDS, math.ceil(share * len(occupied))))
    draws = (np.arange(count) + np.random.default_rng(seed).random(count)) * (len(occupied) / max(count, 1))
    sampled = np.unique(occupied[draws.astype(int)])
    index_by_code = np.full(occupied.max(initial=0) + 2, -1)
    index_by_code[sampled] = np.arange(len(sampled))
    grid_positions = (divmod(code, fields_per_row) for code in sampled.tolist())
    return FieldSample(
        [Box(x, y, x + 1, y + 1).scale_by(side).clip_to(shape) for y, x in grid_positions], index_by_code[codes]
    )


def estimate_slide_stains(
    slide: PixelSource, usable: BoolArray, fields: Sequence[Box], threads: int
) -> StainProfile | None:
    """Estimate the slide's stains from the usable tissue in evenly spaced fields."""
    stain_fields = [
        fields[index] for index in np.linspace(0, len(fields) - 1, min(len(fields), _STAIN_FIELDS), dtype=int)
    ]
    scale = round(LATTICE_UM / _MPP)

    def sample_pixels(rgb: UInt8Array, read_box: Box, field: Box) -> UInt8Array:
        rng = np.random.default_rng(field)
        y, x = (rng.integers(size, size=_STAIN_PIXELS // len(stain_fields)) for size in read_box.shape)
        return np.asarray(rgb[y, x][usable[field.slices][y // scale, x // scale]])

    return estimate_stains(
        np.concatenate([np.empty((0, 3), np.uint8), *map_tiles(slide, stain_fields, _MPP, 0, sample_pixels, threads)])
    )


def measure_mean_colors(
    slide: PixelSource, stains: StainProfile, fields: Sequence[Box], cells: pl.DataFrame, threads: int
) -> pl.DataFrame:
    """Return ``row`` and the ``COLORS`` columns for each nucleus that has an outline.

    ``cells`` has the columns ``row``, ``field`` (an index into ``fields``), ``x_um``, ``y_um`` and ``outline``.
    """
    offset = pl.col("outline").struct
    vertices = (
        cells.filter(pl.col("outline").list.len() >= 3)
        .explode("outline")
        .select("row", "field", x=pl.col("x_um") + offset.field("dx_um"), y=pl.col("y_um") + offset.field("dy_um"))
    )
    by_field = {
        fields[index]: field_vertices
        for (index,), field_vertices in vertices.partition_by("field", as_dict=True).items()
    }

    def measure_field(rgb: UInt8Array, read_box: Box, field: Box) -> Float64Array:
        rows, starts = np.unique(by_field[field]["row"].to_numpy(), return_index=True)
        vertices_px = by_field[field]["x", "y"].to_numpy() / _MPP - read_box[:2]
        means = _average_inside_outlines(rgb, stains, vertices_px, starts)
        return np.column_stack([rows, means])

    measurements = np.concatenate(
        [np.empty((0, 4)), *map_tiles(slide, list(by_field), _MPP, _HALO_PX, measure_field, threads)]
    )
    return pl.DataFrame(measurements, ["row", *COLORS], orient="row").fill_nan(None).cast({"row": cells["row"].dtype})


def _average_inside_outlines(
    rgb: UInt8Array, stains: StainProfile, vertices_px: Float64Array, starts: NDArray[np.intp]
) -> Float64Array:
    """Return the mean normalised colour inside each outline, whose vertices begin at ``starts``.

    OpenCV fills every pixel that an outline touches, so outlines are first shrunk by half a pixel.
    """
    sizes = np.diff(starts, append=len(vertices_px))
    radial_offsets = vertices_px - (np.add.reduceat(vertices_px, starts) / sizes[:, None]).repeat(sizes, axis=0)
    shrunk = vertices_px - 0.5 * radial_offsets / np.maximum(np.hypot(*radial_offsets.T), 0.5)[:, None]
    fixed_point, label_image = np.rint((shrunk - 0.5) * 16).astype(np.int32), np.zeros(rgb.shape[:2], np.int32)
    for label, (start, size) in enumerate(zip(starts.tolist(), sizes.tolist(), strict=True), 1):
        cv2.fillPoly(label_image, [fixed_point[start : start + size]], (label,), shift=4)
    inside = np.flatnonzero(label_image)
    if not len(inside):
        return np.full((len(starts), 3), np.nan)
    labels, colors = label_image.ravel()[inside] - 1, normalize_stains(rgb.reshape(-1, 3)[inside], stains)
    sums = np.column_stack([np.bincount(labels, channel, len(starts)) for channel in colors.T])
    with np.errstate(invalid="ignore"):
        return np.asarray(sums / np.bincount(labels, minlength=len(starts))[:, None])
