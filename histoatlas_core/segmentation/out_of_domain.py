"""Abstain on regions of tissue that are unlike a model's training data."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import cv2
import numpy as np

from histoatlas_core.array_types import BoolArray, Float32Array, UInt8Array
from histoatlas_core.labels import LATTICE_UM, Tissue

NOVELTY_THRESHOLD = 80
"""The uint8 value of a novelty of 1, above which a region is out of domain."""
REGION_UM = 200


class ScoresNovelty(ABC):
    """A tissue model that also scores novelty."""

    @abstractmethod
    def segment_with_novelty(self, rgb: UInt8Array) -> UInt8Array:
        """Return (y, x, 2) values on the lattice: the tissue code, and the novelty times ``NOVELTY_THRESHOLD``."""


class TissueMask(NamedTuple):
    codes: UInt8Array
    """``Tissue`` codes on the lattice. Tissue that is out of domain is ``junk``, which counts in no feature."""
    out_of_domain: BoolArray | None = None
    """None if the model does not score novelty."""

    @property
    def out_of_domain_fraction(self) -> float | None:
        """The share of all that is not whitespace; None if it was not measured."""
        pixel_count = np.count_nonzero(self.codes)
        if self.out_of_domain is None or not pixel_count:
            return None
        return np.count_nonzero(self.out_of_domain) / pixel_count


def compute_regional_novelty(codes_and_novelty: UInt8Array) -> Float32Array:
    """Average the novelty over the tissue within a square of ``REGION_UM``, in units of the threshold."""
    is_tissue = (codes_and_novelty[..., 0] != Tissue.whitespace).view(np.uint8)
    window = (round(REGION_UM / LATTICE_UM),) * 2
    totals, counts = (
        cv2.boxFilter(values, cv2.CV_32F, window, normalize=False, borderType=cv2.BORDER_CONSTANT)
        for values in (codes_and_novelty[..., 1] * is_tissue, is_tissue)
    )
    return np.asarray(totals / (NOVELTY_THRESHOLD * np.maximum(counts, 1)), np.float32)


def mask_out_of_domain(codes_and_novelty: UInt8Array) -> TissueMask:
    """Replace the class of the tissue in each region whose mean novelty is over the threshold."""
    codes = codes_and_novelty[..., 0].copy()
    out_of_domain = (compute_regional_novelty(codes_and_novelty) > 1) & (codes != Tissue.whitespace)
    codes[out_of_domain] = Tissue.junk
    return TissueMask(codes, out_of_domain)
