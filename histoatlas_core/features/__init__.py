"""Interpretable features of one slide."""

from histoatlas_core.features.catalogue import HISTOMICS, compute_histomics
from histoatlas_core.features.structural import structural_axes

__all__ = ["HISTOMICS", "compute_histomics", "structural_axes"]
