from itertools import combinations

import cv2
import numpy as np
import polars as pl
import pytest
from skimage.morphology import reconstruction

from histoatlas_assets.sources.models.registry import find_model
from histoatlas_core.segmentation.stitching import detect_cells
from histoatlas_core.segmentation.threshold import (
    ThresholdSegmenter,
    compute_lowest_otsu_thresholds,
    compute_reconstruction,
    split_regions,
)
from histoatlas_core.segmentation.windows import WindowGrid
from tests.support.array_slide import ArraySlide


@pytest.mark.filterwarnings("ignore:Setting the shape on a NumPy array:DeprecationWarning:skimage")
def test_reconstruction_agrees_with_scikit_image():
    image = cv2.GaussianBlur(np.random.default_rng(0).integers(256, size=(60, 80), dtype=np.uint8), (0, 0), 1)
    marker = cv2.erode(image, np.ones((5, 5), np.uint8))
    assert (compute_reconstruction(marker, image) == reconstruction(marker, image)).all()


def test_thresholds_match_exhaustive_search():
    values = np.sort(np.random.default_rng(0).binomial(25, 0.5, 500))

    def compute_within_class_variance(thresholds):
        return sum(part.var() * len(part) for part in np.split(values, values.searchsorted(thresholds, "right")))

    actual = compute_lowest_otsu_thresholds(np.bincount(values))
    assert actual[:3].tolist() == [
        min(combinations(np.unique(values)[:-1], n), key=compute_within_class_variance)[0] for n in (1, 2, 3)
    ]
    assert len(actual) == 10
    assert not len(compute_lowest_otsu_thresholds(np.array([0, 7, 0])))


def test_region_is_split_only_when_it_has_several_components():
    depths = np.zeros((60, 160), np.uint8)
    for x, radius, level in [(25, 15, 1), (45, 15, 1), (22, 8, 2), (48, 8, 2), (100, 15, 1), (100, 6, 3), (140, 3, 3)]:
        cv2.circle(depths, (x, 30), radius, level, -1)
    depths[28:32, 88:92] = 0
    regions = split_regions(depths)
    areas = [(regions == regions[30, x]).sum() for x in (22, 48, 100)]
    assert areas == pytest.approx([np.pi * 8**2, np.pi * 8**2, np.pi * 15**2], rel=0.05)
    assert len(np.unique(regions)) == 4
    assert regions[30, 90] == regions[30, 100]


def test_nuclei_on_tile_and_window_borders_are_detected_once(tmp_path, monkeypatch):
    monkeypatch.setattr(ThresholdSegmenter, "grid", WindowGrid(320, 256, 256, 1))
    model = find_model("threshold", "cells", tmp_path)
    assert model.classes == model.load_segmenter().classes == ("other",)
    rgb = np.full((512, 512, 3), (230, 170, 200), np.uint8)
    centres = np.array([(x, y) for x in range(64, 512, 48) for y in range(64, 512, 48)])
    for x, y in centres.tolist():
        cv2.circle(rgb, (x, y), 14, (90 + x // 16, 60, 140), -1)
    slide = ArraySlide(rgb, 0.25)
    single_tile, tiled = (
        pl.concat(detect_cells(slide, slide.build_full_mask(), model.load_segmenter(), 1, tile_um)).sort("x_um", "y_um")
        for tile_um in (128, 64)
    )
    assert single_tile.equals(tiled)
    assert sorted(map(tuple, np.floor(tiled["x_um", "y_um"].to_numpy() * 4))) == sorted(map(tuple, centres))
    assert tiled["area_um2"].to_numpy() == pytest.approx(np.pi * (15 / 4) ** 2, rel=0.05)
