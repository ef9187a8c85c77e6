"""Check the metrics against values calculated by hand, using stub models with fixed predictions."""

from types import SimpleNamespace

import numpy as np
import pytest

from histoatlas_core.labels import Tissue
from histoatlas_core.segmentation.interface import Nuclei
from histoatlas_core.training.examples import Example, encode_classes
from histoatlas_core.training.metrics import score_nuclei, score_tissue

SQUARE = np.array([[-2.0, -2], [2, -2], [2, 2], [-2, 2]])
BLANK_IMAGE = np.zeros((16, 32, 3), np.uint8)


class StubModel(SimpleNamespace):
    def __call__(self, rgb):
        return self.prediction


def test_nucleus_scores_match_manual_calculation():
    true_centres = np.array([[10.0, 10], [30, 10], [50, 10], [70, 10]])
    example = Example(BLANK_IMAGE, "p", None, true_centres, np.uint16([1, 1, 2, 2]), true_centres[:, None] + SQUARE)
    # An exact match; a 1 µm offset (IoU 0.6) with the wrong type; a 2 µm offset (IoU 1/3); and a false positive.
    predicted_centres = np.array([[10.0, 10], [31, 10], [52, 10], [90, 10]])
    prediction = Nuclei(predicted_centres, np.tile(SQUARE, (4, 1, 1)), np.uint8([0, 1, 1, 1]), np.ones(4))
    model = StubModel(mpp=1.0, classes=("tumor", "lymphocyte"), prediction=prediction)
    type_scores = {"tumor_f1": 2 / 3, "lymphocyte_f1": 2 / 5, "type_f1_mean": 8 / 15}
    assert score_nuclei(model, [example]) == pytest.approx(
        {"detection_f1": 0.75, **type_scores, "pq": 1.6 / 4, "area_ratio": 1}
    )
    partial_scores = score_nuclei(model, [example], complete=False)
    assert (partial_scores["detection_recall"], partial_scores["lymphocyte_f1"]) == (0.75, 0.5)


def test_tissue_scores_match_manual_calculation():
    classes = ("whitespace", "tumor", "stroma", "tils")
    codes = np.uint8([[Tissue.tumor, Tissue.tumor, Tissue.tumor, Tissue.tils]] * 2)
    model = StubModel(mpp=1.0, classes=classes, prediction=codes)
    column_labels = [encode_classes([name], classes) for name in ("whitespace", "tumor", "stroma", "stroma")]
    masked = Example(BLANK_IMAGE, "p", np.tile(np.uint16(column_labels).repeat(8), (16, 1)))
    assert score_tissue(model, [masked]) == {"whitespace_iou": 0, "tumor_iou": 0.5, "stroma_iou": 0.5}
    tiles = [Example(BLANK_IMAGE, "p", np.full((16, 32), label, np.uint16)) for label in column_labels]
    assert score_tissue(model, tiles)["tile_accuracy"] == 0.25
