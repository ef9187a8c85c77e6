"""Classify the pixels of a slide overview as glass, stained tissue or ink.

The result only selects the area on which the models run. The models assign the tissue classes.
"""

from typing import NamedTuple

import cv2
import numpy as np

from histoatlas_core.array_types import BoolArray, UInt8Array
from histoatlas_core.imaging.morphology import (
    close_mask,
    compute_distance_map,
    dilate_mask,
    find_small_components,
    label_components,
)


class TissueDetection(NamedTuple):
    """Boolean masks on the lattice, and the fraction of the stain that is H&E."""

    stained: BoolArray
    """Stained pixels, excluding those under ink."""
    tissue: BoolArray
    """The stained pixels with small gaps filled and a margin added. The models run on this area."""
    pen: BoolArray
    pen_on_tissue: BoolArray
    he_share: float | None
    """The fraction of stained pixels whose colour is consistent with H&E; None for a blank slide."""


_STAINED, _HE, _INK, _THIN_INK, _DARK = 1, 2, 4, 8, 16
_CHANNEL_LEVELS = 64
_MAX_GAP_UM2 = 40_000


def _build_colour_flag_table(sample: UInt8Array) -> UInt8Array:
    """Build a lookup table of bit flags for every colour, quantised to 6 bits per channel.

    Flags are derived from the optical density relative to the glass colour, which is estimated from ``sample``, an (n,
    3) array of the slide's pixels.
    """
    glass = _estimate_glass_colour(sample)
    values = (np.arange(_CHANNEL_LEVELS) + 0.5) * (256 / _CHANNEL_LEVELS)
    red, green, blue = np.meshgrid(*(-np.log(np.minimum(values / white, 1)) for white in glass), indexing="ij")
    max_density, min_density = np.maximum.reduce([red, green, blue]), np.minimum.reduce([red, green, blue])
    stained = (max_density - min_density > 0.045) & (max_density - min_density > 0.1 * max_density)
    # Both dyes absorb green most. Green, blue and yellow inks do not, and red and black inks are denser than any stain.
    he = stained & (green > 1.08 * red) & (green > 1.02 * blue)
    ink = (
        ((red > 1.2 * green + 0.06) & (red > 0.25))
        | ((green > 1.2) & (red > 0.88 * green) & (blue < 0.3 * green))
        | ((blue > 1.25 * green + 0.06) & (blue > 0.4))
        | ((green > 1.9) & (red < 0.2 * green) & (blue > np.minimum(0.62 * green, 1.5)))
        | ((green > 1.3) & (red < 0.25 * green) & (blue > 0.92 * green))
        | ((min_density > 0.85) & (min_density > 0.76 * max_density))
        | ((min_density > 1.25) & (min_density > 0.68 * max_density))
        | (min_density > 2.3)
    )
    # Thin ink resembles the stain of some slides, so its thresholds are relative to this slide's stain, and `_find_pen`
    # accepts it only where it is connected to definite ink.
    sample_indices = tuple((sample >> 2).T)
    median_blue = np.median(blue[sample_indices][he[sample_indices]]) if he[sample_indices].any() else 0
    thin_ink = (
        ((min_density > median_blue + 0.35) & (min_density > 0.6 * max_density))
        | ((blue > median_blue + 0.3) & (red < 0.36 * green) & (blue > 0.58 * green))
        | ((blue > 0.3) & (red < 0.15 * green) & (blue > 0.65 * green))
        | (stained & (red > green))
    )
    flags = stained * _STAINED + he * _HE + ink * _INK + thin_ink * _THIN_INK + (min_density > 1.7) * _DARK
    return np.asarray(flags, np.uint8).ravel()


def _estimate_glass_colour(pixels: UInt8Array) -> np.ndarray:
    """Return the median of the bright, nearly grey pixels, or near-white if there are too few.

    Pure white pixels are ignored because they are padding in areas that were not scanned.
    """
    pixels = pixels[pixels.min(axis=1) < 255]
    bright = pixels[(pixels.min(axis=1) > 190) & (np.ptp(pixels, axis=1) < 14)]
    return np.median(bright, axis=0) if len(bright) > len(pixels) / 50 else np.full(3, 250.0)


def _find_pen(flags: UInt8Array) -> BoolArray:
    """Return the mask of pen strokes.

    Strokes are solid and wide, whereas red blood cells, pigment and dense nuclei produce small spots of ink colour.
    """

    def find_solid_areas(flag_mask: int) -> BoolArray:
        return np.asarray(cv2.blur((flags & flag_mask > 0).view(np.uint8) * np.uint8(255), (7, 7)) > 160)

    definite_ink = find_solid_areas(_INK)
    definite_ink &= ~find_small_components(definite_ink, 12_000)
    if not definite_ink.any():
        return definite_ink
    strokes, areas_um2 = label_components(find_solid_areas(_INK | _THIN_INK))
    return dilate_mask((np.bincount(strokes[definite_ink], minlength=len(areas_um2)) > 0)[strokes], 40)


def _find_pen_on_tissue(pen: BoolArray, tissue: BoolArray) -> BoolArray:
    """Return the pen pixels that are nearer to tissue than to a large area of bare glass.

    Ink hides what is under it, so the nearest visible class is used as an estimate.
    """
    bare_glass = ~tissue & ~pen
    return pen & (
        compute_distance_map(tissue & ~pen)
        < compute_distance_map(bare_glass & ~find_small_components(bare_glass, _MAX_GAP_UM2))
    )


def detect_tissue(overview: UInt8Array, find_pen: bool = True) -> TissueDetection:
    """Detect tissue and pen marks in a slide overview.

    Parameters
    ----------
    overview : ndarray of shape (rows, columns, 3)
        RGB image with one pixel per lattice pixel.
    find_pen : bool
        Whether to detect pen marks. If False, both pen masks are empty.

    Returns
    -------
    TissueDetection
        Masks of shape (rows, columns).
    """
    flag_table = _build_colour_flag_table(overview[::3, ::3].reshape(-1, 3))
    flags = np.concatenate(
        [
            flag_table[(rows >> 2) @ np.array([_CHANNEL_LEVELS**2, _CHANNEL_LEVELS, 1], np.int32)]
            for rows in np.array_split(overview, 16)
        ]
    )
    stained = flags & _STAINED > 0
    pen = _find_pen(flags) if find_pen else np.zeros(flags.shape, bool)
    he_share = float((flags & _HE > 0).sum() / stained.sum()) if stained.sum() > 50 else None
    if (flags & _DARK > 0).mean() > 0.5 and (flags & (_HE | _INK) == _HE).mean() < 0.02:
        he_share = 0.0  # a dark background, as in fluorescence images
    stained &= ~pen
    tissue = close_mask(stained, 24)
    if pen.any():  # exclude the faint border of each stroke from the tissue
        tissue &= dilate_mask(tissue & ~dilate_mask(pen, 48), 64)
    tissue &= ~find_small_components(tissue, 3_000)
    tissue = dilate_mask(tissue | find_small_components(~tissue, _MAX_GAP_UM2), 16)
    pen_on_tissue = _find_pen_on_tissue(pen, tissue) if pen.any() else pen
    return TissueDetection(stained & tissue, tissue & ~pen, pen, pen_on_tissue, he_share)
