"""The metadata that is stored in the header of a model's weights."""

from dataclasses import dataclass, field
from typing import Literal

from histoatlas_core.segmentation.networks.novelty import NoveltyScorer
from histoatlas_core.segmentation.networks.unet import Architecture, UNet
from histoatlas_core.segmentation.nuclei.outlines import RAYS

Task = Literal["tissue", "cells"]


@dataclass(frozen=True)
class EncoderCard:
    name: str
    digest: str | None
    """The hash of the copy beside the model; None if the model stores adapters for the published encoder instead."""


@dataclass(frozen=True)
class ModelCard:
    """A model's classes, scale, architecture and scores on held-out patients. The field names are stored."""

    task: Task
    classes: tuple[str, ...]
    mpp: float
    architecture: Architecture
    threshold: float = 0.3
    """For nuclei: the minimum centre score of a detection."""
    scores: dict[str, float] = field(default_factory=dict)
    kind: Literal["unet", "vit"] = "unet"
    """The architecture of a ViT is that of its decoder."""
    encoder: EncoderCard | None = None
    trained_on: tuple[str, ...] = ()
    """Hashes of the patients' ids, so that none is scored as if it were held out."""
    scores_novelty: bool = False
    """For tissue: whether the weights include a ``NoveltyScorer``."""

    def build_network(self) -> UNet:
        """Build an untrained network. For nuclei, the outputs are the centre score, the classes and the log radii."""
        extra_outputs = 1 + RAYS if self.task == "cells" else 0
        network = UNet(self.architecture, len(self.classes) + extra_outputs)
        if self.scores_novelty:
            network.novelty = NoveltyScorer(network.head.in_features)
        return network
