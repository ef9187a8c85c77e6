"""Exact distance transforms and disc morphology on the lattice, with sizes in µm."""

import cv2
import numpy as np
from numpy.typing import NDArray

from histoatlas_core.array_types import BoolArray
from histoatlas_core.labels import LATTICE_UM


def compute_distance_map(mask: BoolArray) -> NDArray[np.float32]:
    """Return the Euclidean distance in µm from each pixel to the nearest mask pixel; infinite if the mask is empty."""
    if not mask.any():
        return np.full(mask.shape, np.inf, np.float32)
    pixels = np.asarray(cv2.distanceTransform((~mask).view(np.uint8), cv2.DIST_L2, cv2.DIST_MASK_PRECISE), np.float32)
    # Squared distances are integers. Rounding them prevents a distance of exactly 200 µm from becoming 200.00002.
    np.sqrt(np.rint(np.square(pixels, out=pixels), out=pixels), out=pixels)
    pixels *= LATTICE_UM
    return pixels


def dilate_mask(mask: BoolArray, radius_um: float) -> BoolArray:
    """Dilate the mask by a disc of radius ``radius_um``."""
    radius_px = int(radius_um / LATTICE_UM)
    if radius_px > 6:
        return compute_distance_map(mask) <= radius_um
    offsets = np.arange(-radius_px, radius_px + 1) * LATTICE_UM
    disc = np.hypot(*np.meshgrid(offsets, offsets)) <= radius_um
    return np.asarray(cv2.dilate(mask.view(np.uint8), disc.view(np.uint8))).view(bool)


def close_mask(mask: BoolArray, radius_um: float) -> BoolArray:
    """Close the mask with a disc of radius ``radius_um``, treating everything outside the array as background."""
    margin = int(radius_um / LATTICE_UM) + 1
    return ~dilate_mask(~dilate_mask(np.pad(mask, margin), radius_um), radius_um)[margin:-margin, margin:-margin]


def dilate_one_pixel(mask: BoolArray) -> BoolArray:
    """Dilate the mask by one pixel, with 8-connectivity."""
    return dilate_mask(mask, 1.5 * LATTICE_UM)


def label_components(mask: BoolArray) -> tuple[NDArray[np.int32], NDArray[np.float64]]:
    """Label the 8-connected components from 1, and return the labels and their areas in µm² (0 for label 0)."""
    _, labels, statistics, _ = cv2.connectedComponentsWithStats(mask.view(np.uint8), connectivity=8)
    areas_um2 = statistics[:, cv2.CC_STAT_AREA] * LATTICE_UM**2
    areas_um2[0] = 0
    return np.asarray(labels, np.int32), np.asarray(areas_um2, np.float64)


def find_small_components(mask: BoolArray, area_um2: float) -> BoolArray:
    """Return the mask of the components whose area is less than ``area_um2``."""
    labels, areas_um2 = label_components(mask)
    return np.asarray(((areas_um2 > 0) & (areas_um2 < area_um2))[labels])
