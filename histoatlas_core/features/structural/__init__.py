"""Measures of image structure that need no segmentation. Image libraries are imported on first use."""

from histoatlas_core.array_types import UInt8Array


def structural_axes(rgb: UInt8Array) -> dict[str, float]:
    """Compute the 42 structural axes of an image.

    Parameters
    ----------
    rgb : ndarray of shape (height, width, 3)
        The uint8 image, at least 8 px on each side. It is downscaled if its long edge exceeds 512 px. Stains are not
        normalised here.

    Returns
    -------
    dict of str to float
        The value of each axis by name; NaN if it is undefined for this image.

    References
    ----------
    The axes are those of Parrish (2026).
    """
    from histoatlas_core.features.structural.axes import measure_axes

    return measure_axes(rgb)
