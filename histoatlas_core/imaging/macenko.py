"""The public import path of Macenko stain normalisation."""

from histoatlas_core.imaging.stains.macenko import normalise

__all__ = ["normalise"]
