"""Decode nuclei from HoVer maps (Graham et al., Medical Image Analysis 2019).

Within a nucleus, the horizontal map increases from -1 to 1 from left to right, and the vertical map from top to bottom.
Pixels where both gradients are positive form the seeds of a watershed.
"""

import cv2
import numpy as np
import torch
from numpy.typing import NDArray
from scipy import ndimage
from skimage.segmentation import watershed
from torch import Tensor

from histoatlas_core.labels import CELL_TYPES
from histoatlas_core.segmentation.interface import Nuclei, extract_nuclei
from histoatlas_core.segmentation.networks.window_runner import WindowNetwork, WindowRunner

CHANNELS = 4
"""The channels are the nucleus probability, the horizontal map, the vertical map and the type index."""
HALO_UM = 32
MAX_WIDTH_UM = 56
"""Wider objects are discarded: they are not nuclei, and might extend beyond the halo."""

_SOBEL_RADIUS_UM, _SEED_RADIUS_UM = 2.5, 0.5  # 21 and 5 px across at 0.25 µm/px, as published
_MIN_SLOPE_PER_UM = 0.03
"""The equivalent on CoNSeP of the paper's threshold, 0.4 of a tile's gradient range, which would cause seams."""


def _split_instances(maps: np.ndarray, mpp: float) -> NDArray[np.int32]:
    foreground = maps[..., 0] >= 0.5
    sobel_px, seed_px = (2 * round(radius / mpp) + 1 for radius in (_SOBEL_RADIUS_UM, _SEED_RADIUS_UM))
    per_um = 2.0 ** (3 - 2 * sobel_px) / mpp
    slope = np.minimum(
        cv2.Sobel(maps[..., 1], cv2.CV_32F, 1, 0, ksize=sobel_px, scale=per_um),
        cv2.Sobel(maps[..., 2], cv2.CV_32F, 0, 1, ksize=sobel_px, scale=per_um),
    )
    cores = ndimage.binary_fill_holes(foreground & (slope > _MIN_SLOPE_PER_UM)).astype(np.uint8)
    cores = cv2.morphologyEx(cores, cv2.MORPH_OPEN, cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (seed_px, seed_px)))
    _, seeds = cv2.connectedComponents(cores, connectivity=4)
    return np.asarray(watershed(-slope, seeds, mask=foreground))


class HoverDetector(WindowRunner[Nuclei]):
    """Run a network that outputs two nucleus logits, two HoVer maps, and logits for background and ``names``."""

    def __init__(self, network: WindowNetwork, mpp: float, names: tuple[str, ...]) -> None:
        super().__init__(network, mpp, names, CHANNELS)
        self.halo_px = round(HALO_UM / mpp)

    def _convert_outputs(self, outputs: Tensor) -> Tensor:
        nucleus, distances, types = outputs.tensor_split([2, 4], dim=1)
        return torch.cat([nucleus.softmax(1)[:, 1:], distances, types.argmax(1, keepdim=True)], dim=1)

    def decode_maps(self, maps: np.ndarray) -> Nuclei:
        """Extract nuclei. Each takes the majority type of its pixels, or "other" if all are background."""
        labels = _split_instances(maps, self.mpp)
        pixel_labels, pixels, count = labels[labels > 0], maps[labels > 0], int(labels.max()) + 1
        votes = np.zeros((count, 1 + len(self.names)), int)
        np.add.at(votes, (pixel_labels, pixels[:, 3].astype(int)), 1)
        score = np.bincount(pixel_labels, pixels[:, 0], count) / np.maximum(votes.sum(axis=1), 1)
        votes[:, 0] = 0
        codes = np.array([CELL_TYPES.index(name) for name in ("other", *self.names)], np.uint8)
        nuclei = extract_nuclei(labels, self.mpp, codes[votes.argmax(axis=1)], score)
        return nuclei.select_rows(np.ptp(nuclei.outline_um, axis=1).max(axis=1) <= MAX_WIDTH_UM)
