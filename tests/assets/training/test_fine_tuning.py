"""Fine-tune the embedded model on a user's labels."""

from copy import deepcopy

import cv2
import numpy as np
import polars as pl
import pytest
import torch
from PIL import Image

from histoatlas_assets.sources.models.registry import find_model
from histoatlas_assets.sources.models.weights import load_network
from histoatlas_assets.training.label_mapping import CLASSES_BY_TASK, LabelTarget
from histoatlas_assets.training.labelled_sets import read_set
from histoatlas_assets.training.recipe import LabelledSet
from histoatlas_core.imaging.synthetic import Morphology, generate_section
from histoatlas_core.labels import CELL_TYPES
from histoatlas_core.segmentation.nuclei.outlines import RAYS
from histoatlas_core.training.heads import resize_head
from tests.support.studies import run_cli

LABELLED_CELL_TYPES = CELL_TYPES[:9]
LABELLED_TISSUE_CLASSES = ("tumor", "stroma", "necrosis")


def test_resized_head_preserves_parent_outputs(tmp_path):
    card, parent = load_network(find_model("compact", "cells", tmp_path).path)
    child = resize_head(deepcopy(parent), card, ("new_type", *card.classes[::-1]))
    rgb = torch.randint(256, (1, 64, 64, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    parent_output, child_output = parent.eval()(rgb), child.eval()(rgb)
    detection_and_rays = [0, *range(-RAYS, 0)]
    torch.testing.assert_close(child_output[..., detection_and_rays], parent_output[..., detection_and_rays])
    torch.testing.assert_close(child_output[..., 2:-RAYS].flip(-1), parent_output[..., 1:-RAYS])
    assert (child_output[..., 1:-RAYS].argmax(dim=-1) > 0).all()  # the new class is never predicted


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    """Two patients' images, with a tissue mask and typed nuclei."""
    directory = tmp_path_factory.mktemp("labelled")
    section = generate_section(192, Morphology(), np.random.default_rng(0))
    Image.fromarray(section.rgb).save(directory / "a.png")
    Image.fromarray(section.rgb[::-1]).save(directory / "b.png")
    Image.fromarray(np.uint8([[1, 2], [255, 3]])).save(directory / "mask.png")
    types = np.resize(LABELLED_CELL_TYPES, len(section.cells))
    nuclei = section.cells.select(x=pl.col("x_um") * 2, y=pl.col("y_um") * 2, cell_type=pl.Series(types))
    nuclei.write_csv(directory / "nuclei.csv")
    rows = [f"{name}.png;{name};0,5;mask.png;nuclei.csv" for name in "ab"]
    (directory / "labels.csv").write_text("\n".join(["Image;Patient;MPP;Mask;Nuclei", *rows]))
    return directory


@pytest.fixture(scope="module")
def training_log(data_directory):
    return run_cli("train", data_directory, "--out", data_directory / "model", "--steps", 1)


@pytest.fixture(scope="module")
def model_directory(data_directory, training_log):
    return data_directory / "model"


def test_training_logs_split_and_classes(data_directory, training_log):
    assert "1 images to train on and 1 to validate on" in training_log
    assert f"cells: the labelled classes are {', '.join(LABELLED_CELL_TYPES)}" in training_log
    parent_classes = find_model("compact", "tissue", data_directory).classes
    dropped_classes = [name for name in parent_classes if name not in LABELLED_TISSUE_CLASSES]
    assert f"tissue: {', '.join(dropped_classes)} of compact will be dropped" in training_log


def test_model_declares_only_labelled_classes(model_directory):
    assert find_model(".", "tissue", model_directory).classes == LABELLED_TISSUE_CLASSES


def test_model_files_have_default_permissions(data_directory, model_directory):
    assert {path.stat().st_mode for path in model_directory.iterdir()} == {(data_directory / "a.png").stat().st_mode}


def test_fine_tuning_starts_from_embedded_weights(model_directory):
    child, parent = (load_network(find_model(name, "cells", model_directory).path)[1] for name in (".", "compact"))
    torch.testing.assert_close(child.head.weight[0], parent.head.weight[0], atol=1e-3, rtol=0)


def test_evaluate_scores_model_without_weights(data_directory):
    assert "detection_f1" in run_cli("evaluate", data_directory, "--model", "threshold")


def test_evaluate_reproduces_validation_score(data_directory, model_directory):
    expected_score = find_model(".", "tissue", model_directory).scores[f"{data_directory.name}/stroma_iou"]
    output = run_cli("evaluate", data_directory, "--model", model_directory, "--only", "tissue")
    (row,) = (line for line in output.splitlines() if "stroma_iou" in line)
    assert float(row.split()[-1]) == pytest.approx(expected_score, abs=0.02)


def test_evaluate_excludes_training_patients(data_directory, model_directory, tmp_path):
    target = LabelTarget("tissue", CLASSES_BY_TASK["tissue"], 0.5)
    (training_example,), _ = read_set(data_directory, LabelledSet(folder=".", weight=1), target)
    row = f"{data_directory / 'a.png'},{training_example.patient},0.5,{data_directory / 'mask.png'}"
    (tmp_path / "labels.csv").write_text(f"image,patient,mpp,mask\n{row}")
    output = run_cli("evaluate", tmp_path, "--model", model_directory, "--only", "tissue", status=2)
    assert "patients that it was not trained on" in output


def test_single_labelled_class_is_rejected(data_directory, tmp_path):
    rows = [f"{data_directory / name}.png,{name},0.5,Tumour" for name in "ab"]
    (tmp_path / "labels.csv").write_text("\n".join(["image,patient,mpp,class", *rows]))
    assert "include only ['tumor']" in run_cli("train", tmp_path, "--out", tmp_path / "model", status=2)
    assert not (tmp_path / "model").exists()


def test_new_type_is_learned_and_undetected_type_is_not_declared(tmp_path):
    section = generate_section(192, Morphology(), np.random.default_rng(0))
    rgb, nuclei = section.rgb.copy(), section.cells.select(x=pl.col("x_um") * 2, y=pl.col("y_um") * 2)
    types = np.array(section.cells["cell_type"], object)
    types[::5] = "neutrophil"
    for x, y in nuclei[::5].to_numpy().astype(int):
        cv2.circle(rgb, (x, y), 9, (235, 200, 215), -1)
        cv2.circle(rgb, (x, y), 4, (30, 10, 50), -1)
    points_on_glass = pl.DataFrame({"x": np.arange(12.0) * 4 + 4, "y": 4.0, "cell_type": "mitosis"})
    pl.concat([nuclei.with_columns(cell_type=pl.Series(list(types))), points_on_glass]).write_csv(
        tmp_path / "nuclei.csv"
    )
    for name in "ab":
        Image.fromarray(rgb).save(tmp_path / f"{name}.png")
    (tmp_path / "labels.csv").write_text("image,patient,mpp,nuclei\na.png,a,0.5,nuclei.csv\nb.png,b,0.5,nuclei.csv")
    assert "finds no mitotic_figure even" in run_cli("train", tmp_path, "--out", tmp_path / "model", "--steps", 2)
    model = find_model("model", "cells", tmp_path)
    assert model.load_segmenter().classes == ("tumor", "lymphocyte", "fibroblast", "neutrophil")
    assert model.scores[f"{tmp_path.name}/neutrophil_f1"] > 0.6


def test_invalid_directory_or_model_is_reported(tmp_path):
    assert f"There is no {tmp_path / 'labels.csv'}" in run_cli("evaluate", tmp_path, status=2)
    (tmp_path / "labels.csv").touch()
    assert "--model: there is no cells or tissue model" in run_cli("evaluate", tmp_path, "--model", "x", status=2)
    assert "cannot be trained" in run_cli("train", tmp_path, "--out", "m", "--from", "hovernet", status=2)
    assert "is a file" in run_cli("train", tmp_path, "--out", tmp_path / "labels.csv", status=2)
