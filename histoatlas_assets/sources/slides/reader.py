"""Read a slide at any physical resolution."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from histoatlas_assets.errors import SlideError
from histoatlas_assets.sources.limits import MAX_SLIDE_MM2, MAX_SLIDE_PIXELS
from histoatlas_core.array_types import BoolArray, UInt8Array
from histoatlas_core.imaging.qc.quality import MAX_MPP
from histoatlas_core.imaging.tiles import Box, resample_region
from histoatlas_core.labels import LATTICE_UM, VALID_MPP_RANGE

if TYPE_CHECKING:
    from histoatlas_assets.sources.slides.formats.levels import Level, Pyramid

_LEVEL_TOLERANCE = 1.1  # accept a slightly coarser level instead of decoding 4 times as many pixels


class MissingResolutionError(SlideError):
    """Neither the file nor the settings give a plausible resolution."""


class SlideReader:
    """Read pixels at a requested µm/px. Corrupt tiles read as white and are recorded in ``unreadable_mask``."""

    def __init__(self, pyramid: Pyramid, mpp_xy: tuple[float, float]) -> None:
        self.pyramid, self.mpp_xy = pyramid, mpp_xy
        self.mpp = (mpp_xy[0] + mpp_xy[1]) / 2
        self._corrupt_tiles: set[tuple[Level, Box]] = set()

    def get_shape(self, mpp: float) -> tuple[int, int]:
        height, width = self.pyramid.levels[0].shape
        return math.ceil(round(height * self.mpp_xy[1] / mpp, 6)), math.ceil(round(width * self.mpp_xy[0] / mpp, 6))

    def _get_level_mpp(self, level: Level) -> tuple[float, float]:
        return self.mpp_xy[0] * level.downsample_xy[0], self.mpp_xy[1] * level.downsample_xy[1]

    def read(self, box: Box, mpp: float) -> UInt8Array:
        finest, *coarser = self.pyramid.levels
        usable = [level for level in coarser if max(self._get_level_mpp(level)) <= mpp * _LEVEL_TOLERANCE]
        level = usable[-1] if usable else finest

        def read_level(region: Box) -> UInt8Array:
            pixels, corrupt_tiles = level.read(region)
            self._corrupt_tiles.update((level, tile) for tile in corrupt_tiles)
            return pixels

        x, y = self._get_level_mpp(level)
        return resample_region(read_level, level.shape, box, (mpp / x, mpp / y))

    @property
    def unreadable_mask(self) -> BoolArray:
        """The lattice mask of the corrupt tiles that reads have encountered so far."""
        mask = np.zeros(self.get_shape(LATTICE_UM), bool)
        for level, tile in self._corrupt_tiles:
            x, y = (tile.scale_by(mpp / LATTICE_UM) for mpp in self._get_level_mpp(level))
            mask[y.top : y.bottom, x.left : x.right] = True
        return mask


def _check_size(slide: SlideReader, name: str) -> None:
    height, width = slide.pyramid.levels[0].shape
    if height * width > MAX_SLIDE_PIXELS:
        raise SlideError(f"{name} has {width:,} × {height:,} px, over the limit of {MAX_SLIDE_PIXELS:,}. Crop it.")
    width_mm, height_mm = width * slide.mpp_xy[0] / 1000, height * slide.mpp_xy[1] / 1000
    if width_mm * height_mm > MAX_SLIDE_MM2 and slide.mpp <= MAX_MPP:  # QC excludes a coarser slide without reading it
        raise SlideError(
            f"{name} measures {width_mm:.0f} × {height_mm:.0f} mm at {slide.mpp:g} µm/px, over the limit of "
            f"{MAX_SLIDE_MM2:,} mm². Correct its `mpp` in the manifest, or crop it."
        )


@contextmanager
def open_slide(
    path: Path, mpp: float | None = None, fallback_mpp: float | None = None, header_only: bool = False
) -> Iterator[SlideReader]:
    """Open a slide for reading.

    ``mpp`` overrides the file's resolution. ``fallback_mpp`` applies if the file has none, or one outside
    ``VALID_MPP_RANGE``. With ``header_only``, an untiled image is not decoded.
    """
    from histoatlas_assets.sources.slides.formats import open_pyramid

    with open_pyramid(path, header_only) as pyramid:
        stated, (low, high) = pyramid.stated_mpp, VALID_MPP_RANGE
        if mpp is None and stated and all(low <= value <= high for value in stated):
            slide = SlideReader(pyramid, stated)
        elif configured_mpp := mpp or fallback_mpp:
            slide = SlideReader(pyramid, (configured_mpp, configured_mpp))
        else:
            description = f"an impossible {stated[0]:.4g} µm/px" if stated else "no µm/px"
            raise MissingResolutionError(
                f"{path.name} states {description}. Give it as `mpp` under [slides] in histoatlas.toml, "
                "or in the manifest's `mpp` column."
            )
        _check_size(slide, path.name)
        yield slide
