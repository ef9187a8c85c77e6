"""Run a trained network on one tile."""

import cv2
import numpy as np
import torch
from numpy.typing import NDArray
from scipy.spatial import KDTree

from histoatlas_core.array_types import FloatArray
from histoatlas_core.labels import CELL_TYPES
from histoatlas_core.segmentation.interface import Nuclei, to_tissue_codes
from histoatlas_core.segmentation.networks.model_card import ModelCard
from histoatlas_core.segmentation.networks.quantization import QuantizedUNet, has_int8_kernels
from histoatlas_core.segmentation.networks.unet import UNet, freeze_network, select_device
from histoatlas_core.segmentation.nuclei.outlines import DIRECTIONS, RAYS
from histoatlas_core.segmentation.out_of_domain import NOVELTY_THRESHOLD, ScoresNovelty
from histoatlas_core.segmentation.stain_scaling import RequiresStainScaling

MAX_RADIUS_UM = 20.0
_PEAK_RADIUS_CELLS = 2
_DUPLICATE_RADIUS_UM = 8.0


class NetworkRunner(RequiresStainScaling):
    """A frozen network, with the halo that makes its output independent of the tiling."""

    def __init__(self, card: ModelCard, network: UNet, exact: bool = False) -> None:
        """Use float32 if ``exact``; otherwise float16 on CUDA, and 8-bit integers on a processor with AVX2."""
        self.device = select_device()
        cuda = self.device.type == "cuda"
        frozen = freeze_network(network, self.device, torch.float16 if cuda and not exact else torch.float32)
        self.network = QuantizedUNet(frozen) if not (cuda or exact) and has_int8_kernels() else frozen
        self.card = card
        self.mpp = card.mpp
        self.classes = card.classes
        self.halo_px = -(-(card.architecture.receptive_radius_px + 4) // 32) * 32

    def _embed_tile(self, rgb: NDArray[np.uint8]) -> torch.Tensor:
        step = self.card.architecture.alignment_px
        padded = cv2.copyMakeBorder(rgb, 0, -rgb.shape[0] % step, 0, -rgb.shape[1] % step, cv2.BORDER_REFLECT)
        stride = self.card.architecture.output_stride
        vectors = self.network.embed_pixels(torch.from_numpy(padded)[None].to(self.device))[0]
        return vectors[: -(-rgb.shape[0] // stride), : -(-rgb.shape[1] // stride)]


class TissueSegmenter(NetworkRunner):
    @torch.inference_mode()
    def __call__(self, rgb: NDArray[np.uint8]) -> NDArray[np.uint8]:
        """Return a tissue code for each output cell of a (y, x, 3) image at the model's scale."""
        return self._to_codes(self.network.head(self._embed_tile(rgb).float()))

    def _to_codes(self, logits: torch.Tensor) -> NDArray[np.uint8]:
        return to_tissue_codes(self.classes, logits.argmax(dim=-1).cpu().numpy())


class AbstainingTissueSegmenter(TissueSegmenter, ScoresNovelty):
    @torch.inference_mode()
    def segment_with_novelty(self, rgb: NDArray[np.uint8]) -> NDArray[np.uint8]:
        assert self.network.novelty
        embedding = self._embed_tile(rgb).float()
        logits = self.network.head(embedding)
        novelty = (self.network.novelty(embedding, logits) * NOVELTY_THRESHOLD).round().clamp(0, 255)
        return np.dstack([self._to_codes(logits), novelty.to(torch.uint8).cpu().numpy()])


class NucleusDetector(NetworkRunner):
    @torch.inference_mode()
    def __call__(self, rgb: NDArray[np.uint8]) -> Nuclei:
        """Find the nuclei of a (y, x, 3) image at the model's scale. Types and outlines are read at peaks only."""
        vectors, head = self._embed_tile(rgb), self.network.head
        centre = torch.cat([rows.float() @ head.weight[0] for rows in torch.split(vectors, 32)]) + head.bias[0]
        scores = centre.sigmoid_().cpu().numpy()
        rows, columns = find_peaks(scores, self.card.threshold)
        values = head(vectors[rows, columns].float()).cpu().numpy()
        anchors = (np.stack([columns, rows], axis=1) + 0.5) * (self.mpp * self.card.architecture.output_stride)
        radii = np.minimum(np.exp(values[:, -RAYS:]), MAX_RADIUS_UM)
        types = np.array([CELL_TYPES.index(name) for name in self.classes], np.uint8)
        nuclei = Nuclei(
            anchors, radii[..., None] * DIRECTIONS, types[values[:, 1:-RAYS].argmax(axis=1)], scores[rows, columns]
        )
        return nuclei.select_rows(~_is_duplicate_peak(anchors, radii, nuclei.score))


def find_peaks(scores: FloatArray, threshold: float) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Return the rows and columns of the local maxima above ``threshold``. Ties go to the first in raster order."""
    offsets = np.arange(-_PEAK_RADIUS_CELLS, _PEAK_RADIUS_CELLS + 1)
    disc = (np.hypot(*np.meshgrid(offsets, offsets)) < _PEAK_RADIUS_CELLS + 0.5).astype(np.uint8)
    earlier = disc * (np.arange(disc.size).reshape(disc.shape) < disc.size // 2).astype(np.uint8)
    peaks = (scores >= threshold) & (scores >= cv2.dilate(scores, disc)) & (scores > cv2.dilate(scores, earlier))
    rows, columns = np.divmod(np.flatnonzero(peaks), scores.shape[1])
    return rows, columns


def _is_duplicate_peak(anchors: FloatArray, radii: FloatArray, scores: FloatArray) -> NDArray[np.bool_]:
    """Flag the weaker of two peaks that each lie inside the other's outline: they are one large nucleus."""
    first, second = KDTree(anchors).query_pairs(_DUPLICATE_RADIUS_UM, output_type="ndarray").T
    dx, dy = (anchors[second] - anchors[first]).T
    ray = np.rint(np.arctan2(dy, dx) * (RAYS / (2 * np.pi))).astype(int)
    same = np.hypot(dx, dy) < np.minimum(radii[first, ray % RAYS], radii[second, (ray + RAYS // 2) % RAYS])
    flagged = np.zeros(len(anchors), bool)
    flagged[np.where(scores[first] >= scores[second], second, first)[same]] = True
    return flagged
