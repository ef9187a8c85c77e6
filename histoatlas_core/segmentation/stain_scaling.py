"""Scale a slide's optical density to a common level, so that faded and dark sections give a network similar input.

Stain intensity is measured at the first percentile of a field's brightness, which is nuclei in any type of tissue.
"""

from collections.abc import Callable, Iterable

import cv2
import numpy as np

from histoatlas_core.array_types import BoolArray, UInt8Array
from histoatlas_core.imaging.scan import PixelSource
from histoatlas_core.imaging.tiles import Box
from histoatlas_core.labels import LATTICE_UM

_TARGET_DENSITY = 1.2
_GAIN_LIMITS = (0.6, 2.0)
_FIELD_UM, _FIELD_COUNT = 128, 48


class RequiresStainScaling:
    """Marker base class of the models whose input must be scaled to the common optical density."""


def build_stain_scaler(fields: Iterable[UInt8Array]) -> Callable[[UInt8Array], UInt8Array]:
    """Return a function that scales the optical density of RGB images, with a gain estimated from ``fields``."""
    # The upper quartile of density is robust both to fields without nuclei and to fields with a fold or pigment.
    nuclear_brightness = np.quantile([np.quantile(field[::2, ::2].mean(axis=-1), 0.01) for field in fields], 0.25)
    gain = np.clip(_TARGET_DENSITY / -np.log(np.clip(nuclear_brightness, 3, 250) / 255), *_GAIN_LIMITS)
    lookup_table = np.rint(255 * (np.arange(256) / 255) ** gain).astype(np.uint8)
    return lambda rgb: np.asarray(cv2.LUT(rgb, lookup_table), np.uint8)


def build_slide_stain_scaler(slide: PixelSource, usable: BoolArray, mpp: float) -> Callable[[UInt8Array], UInt8Array]:
    """Build a stain scaler from fields sampled evenly over a slide's usable tissue.

    Parameters
    ----------
    slide
        The slide to sample.
    usable
        The lattice mask of usable tissue. It must not be empty.
    mpp
        The resolution at which the fields are read, in µm/px.

    Returns
    -------
    callable
        A function from a (y, x, 3) image of the slide to the scaled image.
    """
    side_px = round(_FIELD_UM / LATTICE_UM)
    padded = np.pad(usable, [(0, -size % side_px) for size in usable.shape])
    tissue_areas = padded.reshape(-1, side_px, padded.shape[1] // side_px, side_px).sum(axis=(1, 3))
    candidates = np.argwhere(tissue_areas >= 0.9 * tissue_areas.max())
    selected = candidates[np.unique(np.linspace(0, len(candidates) - 1, _FIELD_COUNT).round().astype(int))]
    fields = []
    for row, column in selected * side_px:
        x, y, width, height = cv2.boundingRect(usable[row : row + side_px, column : column + side_px].astype(np.uint8))
        box = Box(column + x, row + y, column + x + width, row + y + height)
        fields.append(slide.read(box.scale_by(LATTICE_UM / mpp).clip_to(slide.get_shape(mpp)), mpp))
    return build_stain_scaler(fields)
