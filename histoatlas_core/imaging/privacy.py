"""Determine which part of a slide image may be displayed.

Some scans include the slide label, which can identify the patient, and no metadata gives its position.
"""

from collections.abc import Callable

import cv2
import numpy as np
from numpy.typing import NDArray

from histoatlas_core.array_types import BoolArray, UInt8Array
from histoatlas_core.labels import LATTICE_UM, Surface

_STEP = 4
DISPLAY_MASK_UM = _STEP * LATTICE_UM
"""Pixel size in µm of the display mask."""
MARGIN_UM = 500

# a glass slide is 76 mm long, and its label covers up to 25 mm at one end
_MIN_FULL_SCAN_UM, _LABEL_LENGTH_UM = 60_000, 25_000
_MIN_NUCLEI_PER_MM2 = 100

PointCoordinates = tuple[NDArray[np.floating], NDArray[np.floating]]


def _find_stained_areas(overview: UInt8Array, surface: UInt8Array) -> BoolArray:
    """Return the solid areas in which green is absorbed most.

    This excludes white, cream, blue and green paper, and black print.
    """
    red, green, blue = np.moveaxis(overview[::_STEP, ::_STEP].astype(np.int16), -1, 0)
    candidate = np.isin(surface[::_STEP, ::_STEP], (Surface.tissue, Surface.blur, Surface.outside_region))
    coloured: BoolArray = candidate & (red > green + 8) & (blue > green + 2)
    return coloured & (cv2.blur(coloured.view(np.uint8) * np.uint8(255), (3, 3)) > 100)


def _remove_slide_labels(stained: BoolArray, nuclei: Callable[[], PointCoordinates]) -> BoolArray:
    """Remove components that may be a pink slide label, if the scan covers the whole glass slide.

    A component is removed if it reaches either end of the slide and contains almost no nuclei.
    """
    if max(stained.shape) * DISPLAY_MASK_UM < _MIN_FULL_SCAN_UM:
        return stained
    component_count, components = cv2.connectedComponents(stained.view(np.uint8))
    component_ids = np.asarray(components, np.int32)
    columns, rows = (
        np.clip(um // DISPLAY_MASK_UM, 0, n - 1).astype(int)
        for um, n in zip(nuclei(), stained.shape[::-1], strict=True)
    )
    areas_mm2 = np.bincount(component_ids.ravel(), minlength=component_count) * (DISPLAY_MASK_UM / 1000) ** 2
    is_acellular = (
        np.bincount(component_ids[rows, columns], minlength=component_count) < _MIN_NUCLEI_PER_MM2 * areas_mm2
    )
    lengthwise = component_ids if component_ids.shape[0] > component_ids.shape[1] else component_ids.T
    label_length_px = round(_LABEL_LENGTH_UM / DISPLAY_MASK_UM)
    touches_end = (
        np.bincount(
            np.concatenate([lengthwise[:label_length_px], lengthwise[-label_length_px:]]).ravel(),
            minlength=component_count,
        )
        > 0
    )
    return np.asarray(stained & ~(is_acellular & touches_end).take(component_ids))


def compute_display_mask(
    overview: UInt8Array, surface: UInt8Array, nuclei: Callable[[], PointCoordinates]
) -> BoolArray:
    """Return the mask of H&E tissue, a margin around it, and the areas that these enclose, such as fat.

    ``nuclei`` returns the x and y coordinates in µm, and is called only for a scan of the whole glass slide.
    """
    stained = _remove_slide_labels(_find_stained_areas(overview, surface), nuclei)
    if not stained.any():
        return stained
    distance_px = cv2.distanceTransform((~stained).view(np.uint8), cv2.DIST_L2, cv2.DIST_MASK_5)
    beyond_margin = np.pad(distance_px * DISPLAY_MASK_UM > MARGIN_UM, 1, constant_values=True)
    _, background_labels = cv2.connectedComponents(beyond_margin.view(np.uint8), connectivity=4)
    return np.asarray(background_labels != background_labels[0, 0])[1:-1, 1:-1]
