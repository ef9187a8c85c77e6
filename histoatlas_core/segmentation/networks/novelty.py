"""Score how unlike its training data a tissue network finds each output cell."""

import torch
from torch import Tensor, nn
from torch.nn import functional

DIMENSIONS, PROTOTYPE_COUNT = 64, 256


class NoveltyScorer(nn.Module):
    """Adds the distance from the nearest prototype of the training embeddings to the uncertainty of the prediction.

    The distance flags tissue that the network has not seen but classifies confidently. The uncertainty flags tissue
    that lies between known classes. ``term_weights`` are calibrated so that a region is out of domain above 1.
    """

    prototypes: Tensor
    term_weights: Tensor

    def __init__(self, embedding_width: int) -> None:
        super().__init__()
        self.projection = nn.Linear(embedding_width, DIMENSIONS)
        self.register_buffer("prototypes", torch.zeros(PROTOTYPE_COUNT, DIMENSIONS))
        self.register_buffer("term_weights", torch.ones(2))

    def project_embedding(self, embedding: Tensor) -> Tensor:
        return functional.normalize(self.projection(embedding), dim=-1)

    def compute_terms(self, embedding: Tensor, logits: Tensor) -> Tensor:
        """Return the cosine distance and the uncertainty of each cell, along a new last axis."""
        similarity = (self.project_embedding(embedding) @ self.prototypes.T).amax(dim=-1)
        return 1 - torch.stack([similarity, logits.softmax(dim=-1).amax(dim=-1)], dim=-1)

    def forward(self, embedding: Tensor, logits: Tensor) -> Tensor:
        return self.compute_terms(embedding, logits) @ self.term_weights
