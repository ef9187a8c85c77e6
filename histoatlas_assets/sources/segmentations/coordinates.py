"""Convert the pixel coordinates of imported files to µm from the origin of level 0."""

from pathlib import Path
from typing import NamedTuple

from histoatlas_assets.errors import SlideError
from histoatlas_assets.sources.slides.reader import SlideReader


class PixelTransform(NamedTuple):
    """An axis-aligned transform: µm = offset + pixels × mpp."""

    mpp_x: float
    mpp_y: float
    left_um: float = 0.0
    top_um: float = 0.0

    @property
    def matrix(self) -> list[float]:
        """The coefficients for shapely's ``affine_transform``."""
        return [self.mpp_x, 0, 0, self.mpp_y, self.left_um, self.top_um]


class CoordinateFrame(NamedTuple):
    """The known geometry of a slide's level 0. Without the slide image, most fields are unset."""

    mpp_xy: tuple[float, float] | None = None
    scanned_corner_px: tuple[int, int] = (0, 0)
    size_px: tuple[int, int] | None = None
    """Width and height."""
    fallback_mpp: float | None = None
    """The study's default resolution, used only if the imported file declares none."""
    mask_size_px: tuple[int, int] | None = None
    """The level-0 width and height that the tissue mask covers, for a slide without an image."""

    @classmethod
    def from_slide(cls, slide: SlideReader) -> CoordinateFrame:
        height, width = slide.pyramid.levels[0].shape
        return cls(slide.mpp_xy, slide.pyramid.scan_bounds[:2], (width, height))

    def get_transform(
        self, path: Path, from_scanned_corner: bool, stated_mpp: float | None = None, override_mpp: float | None = None
    ) -> PixelTransform:
        """Return the transform for a file in level-0 pixels, or in pixels of ``override_mpp`` if that is set.

        ``stated_mpp`` is the slide resolution that the file declares.
        """
        if self.mpp_xy:
            x, y = self.mpp_xy
        elif mpp := override_mpp or stated_mpp or self.fallback_mpp:
            x = y = mpp
        else:
            raise SlideError(
                f"{path} is in pixels, and the slide's image is not available to give their size. "
                "Give that slide's µm/px in the manifest's `mpp` column, or from Python as `mpp`."
            )
        left, top = self.scanned_corner_px if from_scanned_corner else (0, 0)
        return PixelTransform(override_mpp or x, override_mpp or y, left * x, top * y)
