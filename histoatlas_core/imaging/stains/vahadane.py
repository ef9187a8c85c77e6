"""Structure-preserving colour normalisation (Vahadane et al., IEEE TMI 2016).

Optical density is factorised into two non-negative stain vectors and sparse, non-negative concentrations. An image is
normalised by rendering its own concentrations with the stain vectors of ``TARGET``.
"""

import cv2
import numpy as np
from numpy.typing import NDArray

from histoatlas_core.array_types import Float32Array, UInt8Array
from histoatlas_core.imaging.stains.deconvolution import (
    StainProfile,
    compute_optical_density,
    compute_stain_maxima,
    render_with_target_stains,
)

TARGET = StainProfile(np.array([[0.5492, 0.7459, 0.3768], [0.3453, 0.7997, 0.4912]]), np.array([1.9202, 1.1964]))
"""The median of the fits to the 90 TCGA tiles of BRCA-M2C, which ``benchmarks/accuracy/nuclear_accuracy.py`` prints."""
RUIFROK_VECTORS = np.array([[0.650, 0.704, 0.286], [0.072, 0.990, 0.105]])
"""The haematoxylin and eosin vectors of Ruifrok and Johnston (2001)."""

SPARSITY = 0.1
_MAX_LIGHTNESS = 0.9
_MIN_PIXELS, _MAX_PIXELS = 200, 20_000
_MIN_ANGLE_DEGREES = 2
_MIN_MAXIMUM = 0.02
_MAX_ITERATIONS, _TOLERANCE = 300, 2e-5


def estimate_stains(rgb: UInt8Array) -> StainProfile | None:
    """Estimate the stains of (..., 3) RGB pixels. Return None if too few are stained, or only one stain is present."""
    pixels = rgb.reshape(-1, 3)
    if not len(pixels):
        return None
    pixels = pixels[cv2.cvtColor(pixels[None], cv2.COLOR_RGB2Lab)[0, :, 0] < 255 * _MAX_LIGHTNESS]
    if len(pixels) < _MIN_PIXELS:
        return None
    density = compute_optical_density(np.maximum(pixels, 1))
    sample = np.random.default_rng(0).choice(density, min(len(density), _MAX_PIXELS), replace=False)
    vectors = _fit_stain_vectors(sample)
    if vectors is None:
        return None
    vectors = vectors[np.argsort(-vectors[:, 0])]
    maxima = compute_stain_maxima(compute_sparse_concentrations(density, vectors))
    return StainProfile(vectors, maxima) if maxima.min() >= _MIN_MAXIMUM else None


def normalize_stains(rgb: UInt8Array, stains: StainProfile) -> UInt8Array:
    """Normalise (..., 3) RGB pixels from ``stains`` to the stains of ``TARGET``."""
    return render_with_target_stains(
        compute_sparse_concentrations(compute_optical_density(np.maximum(rgb, 1)), stains.vectors),
        stains.maxima,
        TARGET,
    )


def compute_sparse_concentrations(
    density: Float32Array, vectors: NDArray[np.float64], sparsity: float = 0
) -> Float32Array:
    """Return the (..., 2) concentrations that solve the non-negative lasso, in closed form for two unit vectors."""
    cosine = np.float32(vectors[0] @ vectors[1])
    first, second = vectors.astype(np.float32) @ density.reshape(-1, 3).T - np.float32(sparsity)
    concentrations = np.empty((2, len(first)), np.float32)
    # Clip the unconstrained eosin solution between 0 and its value in a fit without haematoxylin.
    concentrations[1] = np.maximum(np.minimum((second - cosine * first) / (1 - cosine**2), second), 0)
    concentrations[0] = np.maximum(first - cosine * concentrations[1], 0)
    return concentrations.T.reshape(*density.shape[:-1], 2)


def _fit_stain_vectors(density: Float32Array) -> NDArray[np.float64] | None:
    """Fit the stain vectors by alternating minimisation, starting from ``RUIFROK_VECTORS``.

    Return None if the two vectors become nearly parallel.
    """
    vectors = RUIFROK_VECTORS / np.linalg.norm(RUIFROK_VECTORS, axis=1, keepdims=True)
    for _ in range(_MAX_ITERATIONS):
        concentrations, previous_vectors = compute_sparse_concentrations(density, vectors, SPARSITY), vectors.copy()
        projections, cross_product = concentrations.T @ density, concentrations[:, 0] @ concentrations[:, 1]
        for stain in (0, 1):
            update = np.maximum(projections[stain] - cross_product * vectors[1 - stain], 0)
            if update.any():
                vectors[stain] = update / np.linalg.norm(update)
        if vectors[0] @ vectors[1] > np.cos(np.radians(_MIN_ANGLE_DEGREES)):
            return None
        if np.abs(vectors - previous_vectors).max() < _TOLERANCE:
            break
    return np.asarray(vectors)
