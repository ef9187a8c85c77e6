"""Optical density, stain deconvolution, and rendering with target stains.

Normalisation methods differ in how they estimate a ``StainProfile``, and share the steps in this module.
"""

from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from histoatlas_core.array_types import Float32Array, UInt8Array

MAXIMUM_PERCENTILE = 99
_DENSITY = (-np.log(np.maximum(np.arange(256) / 255, 1e-6))).astype(np.float32)


class StainProfile(NamedTuple):
    """The stain vectors and intensities of an image, in the order haematoxylin, eosin."""

    vectors: NDArray[np.float64]
    """(2, 3): the optical density in red, green and blue of one unit of each stain."""
    maxima: NDArray[np.float64]
    """(2,): the 99th percentile of each stain's concentration."""


def compute_optical_density(rgb: UInt8Array) -> Float32Array:
    """Return -ln(I / 255) for each value I, with I / 255 clipped below at 1e-6."""
    return np.asarray(cv2.LUT(rgb, _DENSITY), np.float32)


def compute_concentrations(density: Float32Array, vectors: NDArray[np.float64]) -> Float32Array:
    """Return the least-squares concentrations, (..., 2), of optical densities, (..., 3). They can be negative."""
    flat = density.reshape(-1, 3) @ np.linalg.pinv(vectors).astype(np.float32)
    return flat.reshape(*density.shape[:-1], 2)


def compute_stain_maxima(concentrations: Float32Array) -> NDArray[np.float64]:
    """Return the 99th percentile of each stain's concentration, with shape (2,)."""
    return np.array([np.percentile(concentrations[..., stain], MAXIMUM_PERCENTILE) for stain in (0, 1)], np.float64)


def render_with_target_stains(
    concentrations: Float32Array, maxima: NDArray[np.float64], target: StainProfile
) -> UInt8Array:
    """Scale each stain from ``maxima`` to the target's, render it with the target vectors and truncate to 8 bits."""
    vectors = target.vectors * (target.maxima / maxima)[:, None]
    density = concentrations.reshape(-1, 2) @ vectors.astype(np.float32)
    intensity = np.exp(-np.maximum(density, 0)) * np.float32(255)
    return intensity.astype(np.uint8).reshape(*concentrations.shape[:-1], 3)
