"""Train on a fixed set of augmented crops, so that a frozen encoder encodes each only once."""

import torch

from histoatlas_core.segmentation.networks.model_card import ModelCard
from histoatlas_core.training.batches import Pools, TissueBatch, TissueSampler


class RepeatingSampler(TissueSampler):
    """Caches pairs of crops, of which the second can be mixed. A pair depends only on the seed and its index."""

    def __init__(
        self, pools: Pools, card: ModelCard, crop_px: int, device: torch.device, crop_count: int, seed: int
    ) -> None:
        super().__init__(pools, card, crop_px, device)
        self._pair_count, self._seed = -(-crop_count // 2), seed
        self._pairs: dict[int, TissueBatch] = {}

    def _get_pair(self, index: int) -> TissueBatch:
        if index not in self._pairs:
            with torch.random.fork_rng([self.device] if self.device.type == "cuda" else []):
                torch.manual_seed(hash((self._seed, index, 1)))
                self._pairs[index] = super().sample_batch(2)
        return self._pairs[index]

    def sample_batch(self, size: int) -> TissueBatch:
        indices = torch.randint(self._pair_count, [-(-size // 2)]).tolist()
        return TissueBatch(*map(torch.cat, zip(*map(self._get_pair, indices), strict=True)))
