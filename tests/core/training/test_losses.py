import math

import pytest
import torch

from histoatlas_core.training.losses import compute_partial_cross_entropy, compute_share_loss


def test_partial_label_accepts_any_of_its_classes():
    logits = torch.tensor([[0.5, 0.3, 0.2]] * 3).log()
    loss = compute_partial_cross_entropy(logits, torch.tensor([0b011, 0b100, 0]), smoothing=0)
    assert float(loss) == pytest.approx(-(math.log(0.8) + math.log(0.2)) / 2)


def test_class_weights_give_a_weighted_mean():
    logits = torch.tensor([[0.8, 0.2]] * 2).log()
    loss = compute_partial_cross_entropy(logits, torch.tensor([0b01, 0b10]), 0, torch.tensor([1.0, 3.0]))
    assert float(loss) == pytest.approx(-(math.log(0.8) + 3 * math.log(0.2)) / 4)


def test_share_loss_uses_the_most_probable_counted_cells():
    probabilities = torch.tensor([0.99, 0.9, 0.6, 0.3, 0.1])
    logits = torch.stack([probabilities, 1 - probabilities], dim=-1).log()[None, None]
    is_counted = torch.tensor([[[False, True, True, True, True]]])
    loss = compute_share_loss(logits, is_counted, torch.tensor([[0.5, 0]]))
    assert float(loss) == pytest.approx(-(math.log(0.9) + math.log(0.6)) / 5)
