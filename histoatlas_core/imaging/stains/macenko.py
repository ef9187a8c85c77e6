"""Macenko's (2009) stain normalisation to a fixed target, with the sign check of Parrish (2026)."""

import cv2
import numpy as np
from numpy.typing import NDArray

from histoatlas_core.array_types import Float32Array, UInt8Array
from histoatlas_core.imaging.stains.deconvolution import (
    StainProfile,
    compute_concentrations,
    compute_optical_density,
    compute_stain_maxima,
    render_with_target_stains,
)

TARGET = StainProfile(
    np.array([[0.60388684, 0.71648928, 0.34923316], [0.48531491, 0.85608605, 0.17772481]]),
    np.array([1.28252250, 0.86858394]),
)
TISSUE_DENSITY = 0.15
MIN_TISSUE_PIXELS = 10
MIN_ANGLE_DEGREES = 2


class NormalisationError(ValueError):
    """Two distinct stains cannot be estimated from the image."""


def _compute_principal_plane(tissue: Float32Array) -> NDArray[np.float64]:
    """Return the first two principal axes, with shape (2, 3) and arbitrary signs."""
    centred = tissue.T.astype(np.float64, order="C")
    centred -= centred.mean(axis=1, keepdims=True)
    return np.linalg.eigh(centred @ centred.T).eigenvectors.T[:0:-1]


def _align_plane_sign(plane: NDArray[np.float64], tissue: Float32Array) -> NDArray[np.float64]:
    """Orient the first axis towards the data.

    With the opposite sign, the angles wrap at ±180° and both extreme angles belong to the same stain.
    """
    return plane if (tissue @ plane[0].astype(np.float32)).sum() >= 0 else -plane


def estimate_stain_vectors(density: Float32Array) -> NDArray[np.float64]:
    """Estimate the (2, 3) haematoxylin and eosin vectors as the extreme angles of the tissue in its principal plane."""
    pixels = density.reshape(-1, 1, 3)
    # no 8-bit value is exactly on the threshold
    stained = cv2.inRange(pixels, np.full(3, TISSUE_DENSITY), np.full(3, 100.0))
    tissue = pixels[:, 0].compress(stained.ravel() > 0, axis=0)
    if len(tissue) < MIN_TISSUE_PIXELS:
        raise NormalisationError(f"under {MIN_TISSUE_PIXELS} pixels of tissue")
    plane = _align_plane_sign(_compute_principal_plane(tissue), tissue)
    first_scores, second_scores = plane.astype(np.float32) @ tissue.T
    angles = np.percentile(np.sort(np.arctan2(second_scores, first_scores)), [1, 99])
    vectors = np.column_stack([np.cos(angles), np.sin(angles)]) @ plane
    if abs(vectors[0] @ vectors[1]) > np.cos(np.radians(MIN_ANGLE_DEGREES)):
        raise NormalisationError(f"stains under {MIN_ANGLE_DEGREES}° apart")
    return np.asarray(vectors if vectors[0, 0] > vectors[1, 0] else vectors[::-1])


def normalise(rgb: UInt8Array, target: StainProfile = TARGET) -> UInt8Array:
    """Normalise the stains of an H&E image with Macenko's method.

    Parameters
    ----------
    rgb : ndarray of shape (height, width, 3)
        The uint8 image.
    target : StainProfile
        The stain vectors and maximum concentrations of the output.

    Returns
    -------
    ndarray of shape (height, width, 3)
        The normalised uint8 image.

    Raises
    ------
    NormalisationError
        If the image has too little tissue, or does not contain two distinct stains.

    References
    ----------
    Macenko et al. (2009), ISBI.
    """
    density = compute_optical_density(rgb)
    concentrations = compute_concentrations(density, estimate_stain_vectors(density))
    maxima = compute_stain_maxima(concentrations)
    if maxima.min() <= 0:
        raise NormalisationError("a stain in under 1% of the pixels")
    return render_with_target_stains(concentrations, maxima, target)
