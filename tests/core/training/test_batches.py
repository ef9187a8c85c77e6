"""Augmented batches: the targets must stay aligned with the pixels."""

import numpy as np
import pytest
import torch

from histoatlas_core.segmentation.networks.model_card import ModelCard
from histoatlas_core.segmentation.networks.unet import Architecture
from histoatlas_core.segmentation.nuclei.outlines import DIRECTIONS, TRACED_VERTICES
from histoatlas_core.training.batches import NucleusSampler, TissueSampler, cast_rays
from histoatlas_core.training.examples import Example
from histoatlas_core.training.losses import mix_labels

CPU = torch.device("cpu")
DARK, PALE = np.uint8([60, 20, 90]), np.uint8([240, 220, 235])
CELL_CARD = ModelCard("cells", ("tumor", "lymphocyte"), 0.5, Architecture((8, 8), (0, 0), 0))
TISSUE_CARD = ModelCard("tissue", ("tumor", "stroma"), 1.0, Architecture((8, 8, 8), (0, 0, 0), 2))


@pytest.fixture(autouse=True)
def _seed_torch():
    torch.manual_seed(0)


def test_nucleus_targets_follow_the_image_through_augmentation():
    y, x = np.mgrid[:200, :200] + 0.5
    centre, angles = np.array([[94.0, 107.0]]), np.linspace(0, 2 * np.pi, TRACED_VERTICES, endpoint=False)
    rgb = np.where((np.hypot(x - 94, y - 107) < 8)[..., None], DARK, PALE)
    outline = centre[:, None] + 8 * np.column_stack([np.cos(angles), np.sin(angles)])
    example = Example(rgb, "patient", None, centre, np.ones(1, np.uint16), outline)
    batch = NucleusSampler([(1, [example])], CELL_CARD, 160, CPU).sample_batch(12)
    for image, scores, radii_um in zip(batch.source_rgb, batch.centre_scores.clamp(min=0), batch.radii_um, strict=True):
        dark_pixels = np.argwhere(image[..., 1].numpy() < 120) + 0.5
        peak = np.average(np.argwhere(scores.numpy() >= 0) + 0.5, axis=0, weights=scores.ravel().numpy())
        assert dark_pixels.mean(axis=0) / 2 == pytest.approx(peak, abs=0.25)
        assert float(radii_um[0].mean()) == pytest.approx(np.sqrt(len(dark_pixels) / np.pi) / 2, rel=0.1)


def test_an_image_without_labelled_nuclei_has_no_targets():
    example = Example(np.tile(PALE, (80, 80, 1)), "patient", allowed_types=0b10)
    batch = NucleusSampler([(1, [example])], CELL_CARD, 64, CPU).sample_batch(2)
    assert (batch.centre_scores < 0).all()
    assert not batch.types.any()
    assert batch.allowed_types.tolist() == [0b10, 0b10]


def test_tissue_labels_follow_the_image_through_mixing(monkeypatch):
    examples = [
        Example(np.tile(colour, (96, 96, 1)), "patient", np.full((96, 96), label, np.uint16))
        for colour, label in ((DARK, 0b01), (PALE, 0b10))
    ]
    sampler = TissueSampler([(1, examples)], TISSUE_CARD, 64, CPU)
    monkeypatch.setattr(sampler._augmenter, "augment_stain", lambda rgb, mean_density: rgb)
    batch = sampler.sample_batch(24)
    labels = mix_labels(batch)
    assert (labels != batch.labels).any()
    assert ((batch.rgb[:, 4::8, 4::8, 1] < 120) == (labels == 0b01)).float().mean() > 0.995


def test_rays_recover_the_radii_of_a_star_shaped_polygon():
    directions = torch.from_numpy(DIRECTIONS)
    radii = 3 + 3 * torch.rand(len(directions))
    torch.testing.assert_close(cast_rays(radii[:, None] * directions, directions), radii, rtol=1e-4, atol=0)
