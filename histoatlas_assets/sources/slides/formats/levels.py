"""The common representation of all slide formats: a pyramid of tiled levels, in the file's pixel coordinates."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache

import cv2
import numpy as np

from histoatlas_core.array_types import UInt8Array
from histoatlas_core.imaging.tiles import Box, get_bounds

Shape = tuple[int, int]
TileDecoder = Callable[[Box, int], UInt8Array | None]
"""Returns the RGB pixels of a tile, downsampled by an integer factor, or None if the tile was not scanned."""

_CACHE_BYTES = 32 << 20  # per level in use; enough for the halos that neighbouring reads share
_REDUCTIONS = (2, 4, 8)


class TileDecodeError(Exception):
    """One tile is corrupt. Other tiles remain readable."""


class TruncatedFileError(Exception):
    """The file is truncated."""


class UnsupportedFormatError(Exception):
    """The file is complete but cannot be analysed. The message is appended to the file name and includes the fix."""


@dataclass(frozen=True)
class StoredLevel:
    """A pyramid level as stored in the file."""

    shape: Shape
    tile_shape: Shape
    decode: TileDecoder


class Level:
    """A stored level, optionally downsampled.

    Tiles lie on a fixed grid, so pixel values do not depend on the requested box.
    """

    def __init__(self, stored: StoredLevel, downsample_xy: tuple[float, float], reduction: int = 1) -> None:
        self.shape = stored.shape[0] // reduction, stored.shape[1] // reduction
        self.downsample_xy = downsample_xy[0] * reduction, downsample_xy[1] * reduction
        self._tile_shape = height, width = stored.tile_shape[0] // reduction, stored.tile_shape[1] // reduction

        @lru_cache(max(_CACHE_BYTES // (3 * height * width), 4))
        def decode_tile(tile: Box) -> UInt8Array | None:
            return stored.decode(tile.scale_by(reduction).clip_to(stored.shape), reduction)

        self._decode = decode_tile

    def read(self, box: Box) -> tuple[UInt8Array, list[Box]]:
        """Return the RGB pixels of ``box`` and its corrupt tiles. Corrupt and unscanned tiles are white."""
        pixels, corrupt_tiles = np.empty((*box.shape, 3), np.uint8), []
        height, width = self._tile_shape
        for top in range(box.top // height * height, box.bottom, height):
            for left in range(box.left // width * width, box.right, width):
                tile = Box(left, top, left + width, top + height)
                overlap = tile.to_relative(box).clip_to(box.shape)
                try:
                    decoded = self._decode(tile)
                except TileDecodeError:
                    decoded = None
                    corrupt_tiles.append(tile.clip_to(self.shape))
                pixels[overlap.slices] = (
                    255 if decoded is None else decoded[box.to_relative(tile).clip_to(tile.shape).slices]
                )
        return pixels, corrupt_tiles


class Pyramid:
    def __init__(
        self,
        stored: Sequence[StoredLevel],
        stated_mpp: tuple[float, float] | None,
        is_color: bool = True,
        scan_bounds: Box | None = None,
    ) -> None:
        """Wrap the ``stored`` levels, finest first, and add the 1/2, 1/4 and 1/8 reductions that the file lacks."""
        self.stated_mpp = stated_mpp
        """µm per level-0 pixel along x and y, according to the file's metadata."""
        self.is_color = is_color
        """False for greyscale and multichannel images, whose pixels are not decoded."""
        self.scan_bounds = scan_bounds or get_bounds(stored[0].shape)
        """The scanned area of level 0. QuPath coordinates are relative to its top-left corner."""
        self.levels: list[Level] = []
        downsamples = [_compute_downsample(stored[0].shape, level.shape) for level in stored]
        for level, downsample, coarser in zip(stored, downsamples, [*downsamples[1:], (np.inf,)], strict=True):
            self.levels.append(Level(level, downsample))
            for factor in _REDUCTIONS:
                is_divisible = min(level.shape) >= factor and not any(side % factor for side in level.tile_shape)
                if is_divisible and downsample[0] * factor < 0.9 * coarser[0]:
                    self.levels.append(Level(level, downsample, factor))


def _compute_downsample(base: Shape, shape: Shape) -> tuple[float, float]:
    """Return the (x, y) downsample factors of a level relative to ``base``.

    A ratio such as 4.0003 comes from rounding the level's size, and is returned as 4. Otherwise each axis has its own
    ratio, because a shared ratio would shift positions along one axis.
    """
    nearest = round(max(base) / max(shape))
    if all(abs(full / nearest - side) < 1 for full, side in zip(base, shape, strict=True)):
        return nearest, nearest
    return base[1] / shape[1], base[0] / shape[0]


def reduce_image(rgb: UInt8Array, factor: int) -> UInt8Array:
    """Downsample by averaging ``factor`` × ``factor`` blocks, dropping incomplete blocks at the edges."""
    height, width = rgb.shape[0] // factor, rgb.shape[1] // factor
    if factor == 1 or not height or not width:
        return rgb[:height, :width]
    return np.asarray(
        cv2.resize(rgb[: height * factor, : width * factor], (width, height), interpolation=cv2.INTER_AREA)
    )


def flatten_alpha(pixels: UInt8Array) -> UInt8Array:
    """Convert RGB or RGBA to RGB. Transparent pixels were not scanned, and become white."""
    if pixels.shape[2] == 3:
        return pixels
    rgb = np.asarray(cv2.cvtColor(pixels, cv2.COLOR_RGBA2RGB), np.uint8)
    if pixels[..., 3].min() < 128:
        rgb[pixels[..., 3] < 128] = 255
    return rgb


def create_empty_level(shape: Shape) -> StoredLevel:
    return StoredLevel(shape, (512, 512), lambda tile, factor: None)


def create_untiled_level(shape: Shape, crop: Callable[[Box], UInt8Array]) -> StoredLevel:
    """Wrap an image that is already in memory. ``crop`` converts one tile at a time to RGB, to avoid a full copy."""
    return StoredLevel(shape, (512, 512), lambda tile, factor: reduce_image(crop(tile), factor))


def create_array_level(rgb: UInt8Array) -> StoredLevel:
    return create_untiled_level((rgb.shape[0], rgb.shape[1]), lambda tile: rgb[tile.slices])
