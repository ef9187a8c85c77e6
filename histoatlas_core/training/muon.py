"""The Muon optimiser (Jordan et al. 2024) for convolutions. ``torch.optim.Muon`` accepts only 2-D weights."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

_MOMENTUM = 0.95
_NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.775, 2.0315)


def is_muon_parameter(weight: Tensor) -> bool:
    """Select the convolution kernels, except those applied to RGB pixels."""
    return weight.ndim == 4 and weight.shape[1] > 3


def compute_orthogonal_factor(matrix: Tensor) -> Tensor:
    """Return a matrix with the same singular vectors and singular values near 1, by Newton-Schulz iteration."""
    a, b, c = _NEWTON_SCHULZ_COEFFICIENTS
    x: Tensor = matrix / (torch.linalg.matrix_norm(matrix) + 1e-7)
    for _ in range(4):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


class Muon(torch.optim.Optimizer):
    """Its updates are scaled to the size of AdamW's, so that both can share a learning rate."""

    def __init__(self, weights: Iterable[nn.Parameter], learning_rate: Tensor, weight_decay: float) -> None:
        super().__init__(weights, {"lr": learning_rate, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        decay = 1 - group["lr"] * group["weight_decay"]
        for weight in group["params"]:
            state = self.state[weight]
            if not state:
                state["momentum"] = torch.zeros_like(weight)
            update = weight.grad.lerp(state["momentum"].lerp_(weight.grad, 1 - _MOMENTUM), _MOMENTUM).flatten(1)
            direction = compute_orthogonal_factor(update).view(weight.shape)
            weight.mul_(decay).addcmul_(direction, group["lr"], value=-0.2 * max(update.shape) ** 0.5)
