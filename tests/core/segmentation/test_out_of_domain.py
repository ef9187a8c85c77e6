import numpy as np
import pytest
import torch

from histoatlas_core.imaging.synthetic import Morphology, generate_section
from histoatlas_core.labels import Tissue
from histoatlas_core.segmentation.networks.inference import AbstainingTissueSegmenter
from histoatlas_core.segmentation.networks.model_card import ModelCard
from histoatlas_core.segmentation.networks.unet import Architecture
from histoatlas_core.segmentation.out_of_domain import NOVELTY_THRESHOLD, TissueMask, mask_out_of_domain
from histoatlas_core.segmentation.stitching import segment_tissue
from histoatlas_core.training.batches import TissueSampler
from histoatlas_core.training.examples import Example
from histoatlas_core.training.novelty_fitting import add_novelty_scorer
from histoatlas_core.training.trainer import Hyperparameters, Trainer
from tests.support.array_slide import ArraySlide


def test_a_novel_region_becomes_junk_and_an_isolated_novel_pixel_does_not():
    values = np.zeros((60, 150, 2), np.uint8)
    values[:, :100, 0] = Tissue.tumor
    values[:, 50:, 1] = values[30, 10, 1] = 2 * NOVELTY_THRESHOLD
    mask = mask_out_of_domain(values)
    assert mask.codes[30].tolist() == [Tissue.tumor] * 50 + [Tissue.junk] * 50 + [Tissue.whitespace] * 50
    assert mask.out_of_domain_fraction == 0.5


def test_the_fraction_is_null_without_a_novelty_score():
    assert TissueMask(np.ones((2, 2), np.uint8)).out_of_domain_fraction is None


def test_calibration_drops_the_requested_share_of_held_out_tissue():
    rng, examples = np.random.default_rng(0), []
    for index in range(5):
        section = generate_section(320, Morphology(), rng)
        labels = np.where(section.tumor[::2, ::2], 0b01, 0b10).astype(np.uint16)
        examples.append(Example(section.rgb[::2, ::2].copy(), f"p{index}", labels))
    card = ModelCard("tissue", ("tumor", "stroma"), 1.0, Architecture((8, 16, 16), (0, 1, 0), 2))
    sampler = TissueSampler([(1, examples[1:])], card, 64, torch.device("cpu"))
    trainer = Trainer(sampler, Hyperparameters(30, 6, 0.02, {}, 0))
    for _ in range(30):
        trainer.run_step()
    segmenter = AbstainingTissueSegmenter(*add_novelty_scorer(card, trainer.network, sampler, examples[:1], 0.8))
    slide = ArraySlide(examples[0].rgb, 1.0)
    one_tile, many_tiles = (segment_tissue(slide, slide.build_full_mask(), segmenter, 1, um) for um in (512, 128))
    np.testing.assert_array_equal(one_tile.codes, many_tiles.codes)
    assert one_tile.out_of_domain_fraction == pytest.approx(0.2, abs=0.07)
