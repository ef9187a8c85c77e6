"""Detect out-of-focus tissue from the ratio of fine to coarse contrast."""

import cv2
import numpy as np
from numpy.typing import NDArray

from histoatlas_core.array_types import BoolArray, UInt8Array
from histoatlas_core.labels import LATTICE_UM

FOCUS_MPP = 1.0
FOCUS_HALO_PX = 8
_WINDOW_UM = 136
_MIN_SHARPNESS = 0.24  # sharp scans give 0.4 to 1.3; a Gaussian blur of 1 µm about 0.28, and of 2 µm 0.17


def measure_contrast(rgb: UInt8Array) -> NDArray[np.uint8]:
    """Return the mean fine (about 3 µm) and coarse (about 12 µm) contrast of each lattice pixel.

    ``rgb`` has shape (height, width, 3) at ``FOCUS_MPP``. The result has shape (rows, columns, 2).
    """
    step = round(LATTICE_UM / FOCUS_MPP)
    grey = cv2.copyMakeBorder(
        cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY), 0, -rgb.shape[0] % step, 0, -rgb.shape[1] % step, cv2.BORDER_REFLECT
    ).astype(np.float32)
    smoothed = cv2.blur(grey, (3, 3))
    frequency_bands = cv2.merge([cv2.absdiff(grey, smoothed), cv2.absdiff(smoothed, cv2.blur(smoothed, (9, 9)))])
    means = cv2.resize(frequency_bands, None, fx=1 / step, fy=1 / step, interpolation=cv2.INTER_AREA)
    return np.asarray(cv2.convertScaleAbs(means, alpha=8), np.uint8)


def compute_sharpness(contrast: NDArray[np.uint8], tissue: BoolArray) -> NDArray[np.float32]:
    """Return the ratio of fine to coarse contrast over the tissue in a sliding window.

    The ratio does not depend on stain intensity, so pale staining is not detected as blur.
    """
    window_px = round(_WINDOW_UM / LATTICE_UM)
    fine, coarse = (cv2.boxFilter(contrast[..., band] * tissue, cv2.CV_32F, (window_px, window_px)) for band in (0, 1))
    return np.asarray(fine / np.maximum(coarse, 1e-3), np.float32)


def find_blur(contrast: NDArray[np.uint8], tissue: BoolArray) -> BoolArray:
    """Return the mask of tissue pixels whose sharpness is below the blur threshold."""
    return tissue & (compute_sharpness(contrast, tissue) < _MIN_SHARPNESS)
