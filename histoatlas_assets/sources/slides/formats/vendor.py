"""Read scanner vendor formats through OpenSlide."""

from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np
import openslide

from histoatlas_assets.sources.slides.formats.levels import (
    Pyramid,
    Shape,
    StoredLevel,
    TileDecodeError,
    flatten_alpha,
    reduce_image,
)
from histoatlas_core.array_types import UInt8Array
from histoatlas_core.imaging.tiles import Box

_CACHE_BYTES = 32 << 20


class _OpenSlideHandle:
    def __init__(self, path: Path) -> None:
        self._path, self._cache = path, openslide.OpenSlideCache(_CACHE_BYTES)
        self.slide = self._open_slide()
        width, height = self.slide.dimensions
        left, top, width, height = (
            int(self.slide.properties.get(f"openslide.bounds-{name}", default))
            for name, default in (("x", 0), ("y", 0), ("width", width), ("height", height))
        )
        self.scanned = Box(left, top, left + width, top + height)
        self._has_bounds = "openslide.bounds-x" in self.slide.properties
        self._downsamples = self.slide.level_downsamples

    def _open_slide(self) -> openslide.OpenSlide:
        slide = openslide.OpenSlide(self._path)
        slide.set_cache(self._cache)
        return slide

    def get_tile_shape(self, level: int) -> Shape:
        """Return the file's tile shape if it is 128 to 1024 px, and (512, 512) otherwise.

        With the file's own shape, a corrupt tile invalidates only its own area.
        """
        height, width = (
            int(self.slide.properties.get(f"openslide.level[{level}].tile-{side}", 0)) for side in ("height", "width")
        )
        return (height, width) if all(128 <= side <= 1024 for side in (height, width)) else (512, 512)

    def decode_tile(self, level: int, tile: Box, reduction: int) -> UInt8Array | None:
        downsample = self._downsamples[level]
        scanned = (
            (self.scanned.scale_by(1 / downsample) if self._has_bounds else tile).to_relative(tile).clip_to(tile.shape)
        )
        if min(scanned.shape) == 0:
            return None
        region_arguments = (round(tile.left * downsample), round(tile.top * downsample)), level, tile.shape[::-1]
        try:
            region = self.slide.read_region(*region_arguments)
        except openslide.OpenSlideError:
            # A corrupt tile permanently invalidates the shared handle, and the error may come from another thread's
            # tile. Retry with a private handle to test this tile alone.
            self.slide = self._open_slide()
            with self._open_slide() as private_slide:
                try:
                    region = private_slide.read_region(*region_arguments)
                except openslide.OpenSlideError as error:
                    raise TileDecodeError(str(error)) from error
        rgb = flatten_alpha(np.asarray(region))
        if scanned.shape != tile.shape:  # coarse levels pad the scan with a scanner-specific colour
            rgb, padded = np.full_like(rgb, 255), rgb
            rgb[scanned.slices] = padded[scanned.slices]
        return reduce_image(rgb, reduction)


def open_with_openslide(path: Path, exit_stack: ExitStack) -> Pyramid:
    handle = _OpenSlideHandle(path)
    exit_stack.callback(lambda: handle.slide.close())
    levels = [
        StoredLevel((height, width), handle.get_tile_shape(level), partial(handle.decode_tile, level))
        for level, (width, height) in enumerate(handle.slide.level_dimensions)
    ]
    x, y = (handle.slide.properties.get(f"openslide.mpp-{axis}") for axis in "xy")
    return Pyramid(levels, (float(x), float(y or x)) if x else None, scan_bounds=handle.scanned)
