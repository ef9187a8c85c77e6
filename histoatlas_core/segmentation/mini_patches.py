"""The size and classes of TIMEL's mini-patches, and their extraction from an image."""

import cv2
import numpy as np

from histoatlas_core.array_types import UInt8Array
from histoatlas_core.imaging.tiles import Box, resample_region

MINI_PATCH_UM = 22.4
MINI_PATCH_PX = 64
MINI_PATCH_MPP = 0.35
MINI_PATCH_CLASSES = ("tumor", "stroma", "immune", "necrosis", "blood", "fat", "whitespace")


def split_into_mini_patches(image: np.ndarray) -> np.ndarray:
    """Split an image at ``MINI_PATCH_MPP`` into complete mini-patches, with shape (rows, columns, y, x, ...)."""
    rows, columns = (size // MINI_PATCH_PX for size in image.shape[:2])
    cropped = image[: rows * MINI_PATCH_PX, : columns * MINI_PATCH_PX]
    return cropped.reshape(rows, MINI_PATCH_PX, columns, MINI_PATCH_PX, *image.shape[2:]).swapaxes(1, 2)


def extract_mini_patches(rgb: UInt8Array, mpp: float) -> UInt8Array:
    """Resample an image at ``mpp`` and return its complete mini-patches, starting from the top-left corner."""
    height, width, _ = rgb.shape
    rows, columns = (int(round(size * mpp / MINI_PATCH_UM, 6)) for size in (height, width))
    if not rows or not columns:
        return np.empty((rows, columns, MINI_PATCH_PX, MINI_PATCH_PX, 3), np.uint8)
    box, ratio = Box(0, 0, columns, rows).scale_by(MINI_PATCH_PX), MINI_PATCH_MPP / mpp
    return split_into_mini_patches(
        resample_region(lambda region: rgb[region.slices], (height, width), box, (ratio, ratio))
    )


def resize_patches(patches: UInt8Array, side_px: int) -> UInt8Array:
    return np.stack([cv2.resize(patch, (side_px, side_px), interpolation=cv2.INTER_CUBIC) for patch in patches])
