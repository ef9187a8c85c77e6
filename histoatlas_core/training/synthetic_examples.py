"""Labelled examples of the synthetic sections that ``histoatlas demo`` generates, so that the demo is in domain."""

from collections.abc import Iterator

import cv2
import numpy as np

from histoatlas_core.imaging.synthetic import MPP, Morphology, generate_section
from histoatlas_core.segmentation.networks.model_card import ModelCard
from histoatlas_core.training.examples import Example, encode_classes

_SECTION_COUNT, _SECTION_UM = 40, 320


def generate_synthetic_examples(card: ModelCard, seed: int) -> Iterator[Example]:
    """Yield sections at the model's scale, with the labels of the model's task."""
    rng, scale = np.random.default_rng(seed), MPP / card.mpp
    for index in range(_SECTION_COUNT):
        tumor_density, stromal_density = np.exp(rng.uniform(4.5, 8, 2))
        morphology = Morphology(rng.uniform(0.2, 0.8), tumor_density, stromal_density, rng.uniform(3.8, 5.6))
        section = generate_section(_SECTION_UM, morphology, rng)
        rgb = np.asarray(cv2.resize(section.rgb, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA), np.uint8)
        example = Example(rgb, f"synthetic-{index}")
        if card.task == "cells":
            example.centres_px = section.cells["x_um", "y_um"].to_numpy() / card.mpp
            example.types = np.array(
                [encode_classes([name], card.classes) for name in section.cells["cell_type"]], "u2"
            )
        else:
            is_tumor = cv2.resize(section.tumor.view(np.uint8), rgb.shape[1::-1], interpolation=cv2.INTER_NEAREST)
            labels = [encode_classes(names, card.classes) for names in (["stroma", "tils"], ["tumor"])]
            example.tissue = np.array(labels, np.uint16)[is_tumor.astype(np.intp)]
        yield example
