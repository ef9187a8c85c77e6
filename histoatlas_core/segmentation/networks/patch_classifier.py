"""TIMEL's mini-patch classifier: a frozen encoder with a small trained head."""

from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor, nn

from histoatlas_core.array_types import BoolArray, UInt8Array
from histoatlas_core.segmentation.mini_patches import MINI_PATCH_CLASSES, extract_mini_patches, resize_patches
from histoatlas_core.segmentation.networks.encoder import Encoder
from histoatlas_core.segmentation.networks.model_card import EncoderCard

_HIDDEN_UNITS, _BATCH_SIZE = 64, 16


@dataclass(frozen=True)
class PatchCard:
    classes: tuple[str, ...]
    input_px: int
    features: int
    encoder: EncoderCard
    scores: dict[str, float] = field(default_factory=dict)
    task: str = "mini_patches"


def build_head(features: int, classes: int) -> nn.Module:
    hidden = nn.Linear(features, _HIDDEN_UNITS), nn.BatchNorm1d(_HIDDEN_UNITS), nn.ReLU()
    return nn.Sequential(*hidden, nn.Linear(_HIDDEN_UNITS, classes))


@torch.no_grad()
def embed_patches(encoder: Encoder, patches: UInt8Array, input_px: int) -> Tensor:
    """Return one embedding for each of the (n, y, x, 3) mini-patches."""
    batches = (
        torch.from_numpy(resize_patches(patches[start : start + _BATCH_SIZE], input_px))
        for start in range(0, len(patches), _BATCH_SIZE)
    )
    return torch.cat([encoder.embed_images(batch.to(encoder.mean.device)).cpu() for batch in batches])


class PatchClassifier:
    def __init__(self, card: PatchCard, encoder: Encoder, head: nn.Module) -> None:
        self.card, self.encoder, self.head = card, encoder, head.eval().requires_grad_(False)

    def __call__(self, rgb: UInt8Array, mpp: float, where: BoolArray | None = None) -> UInt8Array:
        """Return an index into ``MINI_PATCH_CLASSES`` for each complete mini-patch; whitespace outside ``where``."""
        patches = extract_mini_patches(rgb, mpp)
        codes = np.full(patches.shape[:2], MINI_PATCH_CLASSES.index("whitespace"), np.uint8)
        selection = np.ones(codes.shape, bool) if where is None else where
        if selection.any():
            predictions = (
                self.head(embed_patches(self.encoder, patches[selection], self.card.input_px)).argmax(dim=1).numpy()
            )
            codes[selection] = np.array([MINI_PATCH_CLASSES.index(name) for name in self.card.classes])[predictions]
        return codes
