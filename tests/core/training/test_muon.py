"""Compare the Muon optimiser with torch's implementation."""

import torch

from histoatlas_core.training.muon import Muon


def test_muon_matches_torch_on_flattened_kernel():
    initial_weights, *gradients = torch.randn(4, 16, 8, 3, 3, generator=torch.Generator().manual_seed(0))
    kernel, matrix = torch.nn.Parameter(initial_weights.clone()), torch.nn.Parameter(initial_weights.flatten(1).clone())
    optimiser = Muon([kernel], torch.tensor(0.1), weight_decay=0.05)
    reference = torch.optim.Muon([matrix], lr=0.1, weight_decay=0.05, ns_steps=4, adjust_lr_fn="match_rms_adamw")
    for gradient in gradients:
        kernel.grad, matrix.grad = gradient, gradient.flatten(1).clone()
        optimiser.step()
        reference.step()
    assert (kernel.flatten(1) - matrix).norm() < 0.03 * (kernel - initial_weights).norm()
