"""Tile grids over tissue, and resampling between a pyramid level and a tile."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from histoatlas_core.array_types import BoolArray, UInt8Array
from histoatlas_core.labels import LATTICE_UM

TILE_UM = 512
TILE_STEP_UM = 64
"""Tiles start and end on multiples of this length, which is divisible by the stride of every network."""


class Box(NamedTuple):
    """A half-open rectangle with integer pixel coordinates."""

    left: int
    top: int
    right: int
    bottom: int

    @property
    def shape(self) -> tuple[int, int]:
        return self.bottom - self.top, self.right - self.left

    @property
    def slices(self) -> tuple[slice, slice]:
        return slice(self.top, self.bottom), slice(self.left, self.right)

    def scale_by(self, factor: float) -> Box:
        """Multiply the coordinates by ``factor``, rounding outwards."""
        left, top, right, bottom = (round(edge * factor, 6) for edge in self)
        return Box(math.floor(left), math.floor(top), math.ceil(right), math.ceil(bottom))

    def expand_by(self, margin: int) -> Box:
        return Box(self.left - margin, self.top - margin, self.right + margin, self.bottom + margin)

    def clip_to(self, shape: tuple[int, ...]) -> Box:
        left, right = (min(max(x, 0), shape[1]) for x in (self.left, self.right))
        top, bottom = (min(max(y, 0), shape[0]) for y in (self.top, self.bottom))
        return Box(left, top, right, bottom)

    def to_relative(self, outer: Box) -> Box:
        """Return this box relative to the top-left corner of ``outer``."""
        return Box(self.left - outer.left, self.top - outer.top, self.right - outer.left, self.bottom - outer.top)

    def split_into_tiles(self, side: int) -> Iterator[Box]:
        """Split the box at the multiples of ``side``, and yield the parts in raster order."""
        for top in range(self.top // side * side, self.bottom, side):
            for left in range(self.left // side * side, self.right, side):
                yield Box(
                    max(left, self.left), max(top, self.top), min(left + side, self.right), min(top + side, self.bottom)
                )


def get_bounds(shape: tuple[int, ...]) -> Box:
    """Return the box that covers an array of this shape."""
    return Box(0, 0, shape[1], shape[0])


def compute_covering_tiles(mask: BoolArray, tile_um: int = TILE_UM) -> list[Box]:
    """Return disjoint boxes of lattice pixels that cover ``mask``, each cropped to the mask pixels that it contains."""
    if tile_um <= 0 or tile_um % TILE_STEP_UM:
        raise ValueError(f"tile_um must be a multiple of {TILE_STEP_UM}, not {tile_um}")
    step, tiles = round(TILE_STEP_UM / LATTICE_UM), []
    for tile in get_bounds(mask.shape).split_into_tiles(round(tile_um / LATTICE_UM)):
        x, y, width, height = cv2.boundingRect(mask[tile.slices].astype(np.uint8))
        if width:
            bounding_box = Box(tile.left + x, tile.top + y, tile.left + x + width, tile.top + y + height)
            tiles.append(bounding_box.scale_by(1 / step).scale_by(step).clip_to(mask.shape))
    return tiles


def sample_lattice(lattice: NDArray[np.generic], x_um: NDArray[np.floating], y_um: NDArray[np.floating]) -> np.ndarray:
    """Return the value of the lattice pixel at each point; zero outside the lattice."""
    column, row = np.floor(x_um / LATTICE_UM).astype(np.intp), np.floor(y_um / LATTICE_UM).astype(np.intp)
    inside = (column >= 0) & (row >= 0) & (row < lattice.shape[0]) & (column < lattice.shape[1])
    values = np.zeros(len(row), lattice.dtype)
    values[inside] = lattice[row[inside], column[inside]]
    return values


def resample_labels_to_lattice(labels: UInt8Array, mpp: float, shape: tuple[int, int]) -> UInt8Array:
    """Resample ``labels`` at the centre of each lattice pixel; zero outside the label image."""
    rows, columns = (np.floor((np.arange(size) + 0.5) * LATTICE_UM / mpp).astype(int) for size in shape)
    rows, columns = rows[rows < labels.shape[0]], columns[columns < labels.shape[1]]
    lattice = np.zeros(shape, np.uint8)
    lattice[: len(rows), : len(columns)] = labels[np.ix_(rows, columns)]
    return lattice


def resample_region(
    read: Callable[[Box], UInt8Array], shape: tuple[int, int], box: Box, ratio: tuple[float, float]
) -> UInt8Array:
    """Resample a source image into ``box``, at ``ratio`` (x, y) source pixels per output pixel.

    ``read`` returns a region of the source, whose size is ``shape``. A pixel's value depends only on its position, and
    not on the requested box. Edge pixels of the source are replicated.
    """
    is_integer_ratio = ratio[0] == ratio[1] and abs(ratio[0] - round(ratio[0])) < 1e-9
    # Average blocks of pixels first, so that interpolating the remaining ratio does not alias.
    block = round(ratio[0]) if is_integer_ratio else math.ceil(min(ratio) / 2.2)
    x, y = (
        np.round(((np.arange(start, stop) + 0.5) * step / block - 0.5) * 32) / 32
        for start, stop, step in ((box.left, box.right, ratio[0]), (box.top, box.bottom, ratio[1]))
    )
    blocks = box if is_integer_ratio else Box(int(x[0]), int(y[0]), int(x[-1]) + 1, int(y[-1]) + 1).expand_by(3)
    requested = blocks.scale_by(block)
    available = requested.clip_to(shape)
    if min(available.shape) == 0:
        return np.full((*box.shape, 3), 255, np.uint8)
    pixels: np.ndarray = read(available)
    if available != requested:
        inner = available.to_relative(requested)
        margins = inner.top, requested.shape[0] - inner.bottom, inner.left, requested.shape[1] - inner.right
        pixels = cv2.copyMakeBorder(pixels, *margins, cv2.BORDER_REPLICATE)
    if block > 1:
        pixels = cv2.resize(pixels, blocks.shape[::-1], interpolation=cv2.INTER_AREA)
    if is_integer_ratio:
        return pixels
    from histoatlas_core.imaging.interpolation import interpolate_image

    return interpolate_image(pixels, x - blocks.left, y - blocks.top, cubic=min(ratio) <= 1.3)
