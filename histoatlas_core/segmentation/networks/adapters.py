"""Low-rank adapters (LoRA; Hu et al. 2021), which store a tuned encoder as a small difference from a published one.

A stored adapter is keyed by a hash of the weight that it modifies. The key does not depend on the layer names of a
``transformers`` release, and it detects an encoder whose weights have changed.
"""

import hashlib
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

ADAPTER_PREFIX = "adapters."


class LowRankUpdate(nn.Module):
    """Adds ``up @ down`` to a weight. The update is initially zero."""

    def __init__(self, weight: Tensor, rank: int) -> None:
        super().__init__()
        self.key = _hash_weight(weight)
        self.down = nn.Parameter(torch.randn(rank, weight.shape[1]).to(weight) / weight.shape[1] ** 0.5)
        self.up = nn.Parameter(weight.new_zeros(len(weight), rank))

    def forward(self, weight: Tensor) -> Tensor:
        return weight + self.up @ self.down


def _hash_weight(weight: Tensor) -> str:
    return hashlib.sha256(weight.detach().cpu().half().numpy().tobytes()).hexdigest()[:16]


def _iter_linear_layers(encoder: nn.Module) -> Iterator[nn.Linear]:
    """Skip the pooler, which is unused and can have random weights."""
    return (layer for name, layer in encoder.named_modules() if isinstance(layer, nn.Linear) and "pooler" not in name)


def add_adapters(encoder: nn.Module, rank: int) -> None:
    """Freeze ``encoder``, and give each of its linear layers a trainable update of ``rank``."""
    encoder.requires_grad_(False)
    for layer in list(_iter_linear_layers(encoder)):
        parametrize.register_parametrization(layer, "weight", LowRankUpdate(layer.weight, rank))


def get_adapter_tensors(encoder: nn.Module) -> dict[str, Tensor]:
    """Return the adapters in float16, by their stored names."""
    return {
        f"{ADAPTER_PREFIX}{module.key}.{name}": weight.detach().half()
        for module in encoder.modules()
        if isinstance(module, LowRankUpdate)
        for name, weight in module.named_parameters()
    }


@torch.no_grad()
def merge_adapters(encoder: nn.Module, tensors: Mapping[str, Tensor]) -> None:
    """Add stored adapters to the weights of ``encoder``. Raise KeyError if they were trained on other weights."""
    for layer in _iter_linear_layers(encoder):
        prefix = f"{ADAPTER_PREFIX}{_hash_weight(layer.weight)}"
        layer.weight += tensors[f"{prefix}.up"].to(layer.weight) @ tensors[f"{prefix}.down"].to(layer.weight)
