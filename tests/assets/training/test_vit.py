"""Train the models that are built on a pretrained encoder: the ViT and the mini-patch classifier."""

import json
import re
import shutil
import sys

import numpy as np
import pytest
import torch
from PIL import Image

from histoatlas_assets.errors import InputError
from histoatlas_assets.sources.models import encoders
from histoatlas_assets.sources.models.mini_patches import find_mini_patch_model, load_mini_patch_classifier
from histoatlas_assets.sources.models.registry import find_model
from histoatlas_assets.sources.models.weights import load_network
from histoatlas_assets.sources.slides.reader import open_slide
from histoatlas_assets.training import training_run
from histoatlas_core.imaging.tiles import get_bounds
from histoatlas_core.labels import Tissue
from histoatlas_core.segmentation.mini_patches import MINI_PATCH_CLASSES
from histoatlas_core.segmentation.networks.model_card import ModelCard
from histoatlas_core.segmentation.networks.vit import build_vit_segmenter
from histoatlas_core.segmentation.stitching import segment_tissue
from histoatlas_core.segmentation.windows import WindowGrid
from histoatlas_core.training.patch_heads import (
    LabelledPatches,
    assign_folds,
    evaluate_with_cross_validation,
    shuffle_labels,
)
from tests.support.encoders import save_tiny_encoder
from tests.support.studies import run_cli
from tests.support.training_interruption import interrupt_training_after

RECIPE = """
[tissue]
classes = ["tumor", "stroma", "necrosis"]
encoder = {encoder}
mpp = 0.5
widths = [4, 4, 4]
output_level = 1
crop_px = 224
batch_size = 2
steps = 4
validation_steps = 2
learning_rate = 0.1
frozen_crops = 4
sets = [{{ folder = ".", weight = 1 }}]
"""
FROZEN_VIT_OPTIONS = ("--model", "vit", "--freeze-encoder")


def generate_two_class_image(seed):
    """Generate an image with dark tumour on the left and pale stroma on the right."""
    colours = np.where(np.arange(448)[:, None] < 224, [90, 50, 140], [235, 170, 200])
    return (colours + np.random.default_rng(seed).integers(-15, 15, (224, 448, 3))).astype(np.uint8)


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("labelled")
    Image.fromarray(np.uint8([[1, 2]])).save(directory / "mask.png")
    for index in range(3):
        Image.fromarray(generate_two_class_image(index)).save(directory / f"{index}.png")
    rows = "".join(f"{index}.png,p{index},0.5,mask.png\n" for index in range(3))
    (directory / "labels.csv").write_text(f"image,patient,mpp,mask\n{rows}")
    (directory / "vit.toml").write_text(RECIPE.format(encoder=json.dumps(save_tiny_encoder(directory / "16"))))
    save_tiny_encoder(directory / "14", patch_px=14)
    return directory


def run_training(data_directory, model_name, *options, status=0):
    return run_cli(
        "train",
        data_directory,
        "--recipe",
        data_directory / "vit.toml",
        "--out",
        data_directory / model_name,
        *options,
        status=status,
    )


def load_weights(data_directory, model_name):
    return load_network(data_directory / model_name / "tissue.safetensors")[1].state_dict()


@pytest.fixture(scope="module")
def frozen_model(data_directory):
    run_training(data_directory, "frozen", *FROZEN_VIT_OPTIONS)
    return data_directory / "frozen"


def test_interrupted_vit_training_resumes_to_same_weights(data_directory, frozen_model, monkeypatch):
    monkeypatch.setattr(training_run, "_CHECKPOINT_SECONDS", float("inf"))
    with interrupt_training_after(3):
        run_training(data_directory, "resumed", *FROZEN_VIT_OPTIONS, status=130)
    assert "resuming after step 2" in run_training(data_directory, "resumed", *FROZEN_VIT_OPTIONS)
    expected, resumed = (
        torch.load(path / "tissue.checkpoint")["network"] for path in (frozen_model, data_directory / "resumed")
    )
    torch.testing.assert_close(resumed, expected)


def test_encoder_is_updated_only_with_train_encoder_option(data_directory, frozen_model):
    run_training(data_directory, "tuned", "--model", "vit", "--train-encoder", "--from", frozen_model, "--steps", 2)
    name = "encoder.body.embeddings.cls_token"
    published = encoders.load_encoder(str(data_directory / "16")).state_dict(prefix="encoder.")[name].cpu()
    assert torch.equal(load_weights(data_directory, "frozen")[name].cpu(), published)
    assert not torch.equal(load_weights(data_directory, "tuned")[name].cpu(), published)


def test_missing_saved_encoder_is_reported(data_directory, frozen_model, tmp_path):
    shutil.copy(frozen_model / "tissue.safetensors", tmp_path)
    assert "Copy the whole model directory" in run_cli("evaluate", data_directory, "--model", tmp_path, status=2)


def test_adapter_model_is_saved_without_encoder_and_can_be_distilled(data_directory):
    encoder = save_tiny_encoder(data_directory / "published")
    teacher = re.sub("encoder = .*", f"encoder = {json.dumps(encoder)}\nadapter_rank = 2", RECIPE).format()
    student = re.sub("encoder = .*", "depths = [0, 0, 0, 0]", RECIPE.replace("[4, 4, 4]", "[4, 4, 4, 4]")).format()
    (data_directory / "adapted.toml").write_text(teacher)
    (data_directory / "student.toml").write_text(student.replace("output_level = 1", "output_level = 3"))
    run_cli("train", data_directory, "--recipe", data_directory / "adapted.toml", "--out", data_directory / "adapted")
    assert sorted(path.name for path in (data_directory / "adapted").iterdir()) == [
        "tissue.checkpoint",
        "tissue.safetensors",
    ]
    published, merged = (
        encoders.load_encoder(encoder).state_dict(prefix="encoder."),
        load_weights(data_directory, "adapted"),
    )
    updates = [merged[name] - weight for name, weight in published.items() if weight.ndim == 2]
    ranks = {int(torch.linalg.matrix_rank(update, atol=1e-5)) for update in updates}
    assert max(ranks) == 2

    run_cli(
        "train",
        data_directory,
        "--recipe",
        data_directory / "student.toml",
        "--out",
        data_directory / "student",
        "--teacher",
        data_directory / "adapted",
    )
    assert find_model("student", "tissue", data_directory).classes == ("tumor", "stroma")
    save_tiny_encoder(data_directory / "published", patch_px=14)
    assert "does not have the weights" in run_cli(
        "evaluate", data_directory, "--model", data_directory / "adapted", status=2
    )


def test_vit_with_14_px_patches_is_independent_of_tile_size(data_directory):
    run_training(data_directory, "dino", "--model", "vit", "--encoder", data_directory / "14", "--steps", 2)
    model = find_model("dino", "tissue", data_directory)
    assert model.classes == ("tumor", "stroma")
    assert "tumor_iou" in run_cli("evaluate", data_directory, "--model", data_directory / "dino")
    card, network = load_network(model.path)
    rgb = torch.from_numpy(generate_two_class_image(5)[None, :, 112:336])
    with torch.no_grad():  # centre the logits, so that a shifted window would change the mask
        network.head.bias -= network.eval()(rgb).mean(dim=(0, 1, 2))
    with open_slide(data_directory / "0.png", 1.0) as slide:
        usable = np.ones(slide.get_shape(8), bool)
        segmenter = build_vit_segmenter(card, network)
        masks = [segment_tissue(slide, usable, segmenter, 1, tile_um).codes for tile_um in (64, 512)]
    assert set(np.unique(masks[1])) == {Tissue.tumor, Tissue.stroma}
    assert np.array_equal(*masks)


def test_overlapping_windows_are_merged_by_majority_vote():
    class FixedOutputNetwork(torch.nn.Module):
        """Predict tumour in all of the first window, and stroma in all but the first 2 µm of the second."""

        def forward(self, rgb):
            values = torch.zeros(1, 56, 56, 2)
            values[..., 0 if rgb[0, 0, 0, 0] else 1] = 1
            values[:, :, 0, 1] = 2
            return values

    card = ModelCard("tissue", ("stroma", "tumor"), 0.5, None)
    rgb = np.zeros((192, 416, 3), np.uint8)
    rgb[:, 192:] = 1
    codes = build_vit_segmenter(card, FixedOutputNetwork())(rgb)
    assert codes[0, 11:15].tolist() == [1, 1, 2, 2]  # in column 12, tumour has 20 votes and stroma has 12


@pytest.mark.parametrize(("width", "expected_offsets"), [(100, [0]), (200, [0]), (230, [0, 16]), (420, [0, 192, 208])])
def test_last_window_ends_at_slide_edge(width, expected_offsets):
    grid = WindowGrid(224, 224, 192, channels=2, cell_px=16)
    assert [box.left for box in grid.get_output_boxes(get_bounds((224, width)), (224, width))] == expected_offsets


def test_invalid_or_missing_encoder_is_reported(data_directory, tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text("{")
    output = run_training(data_directory, "rejected", "--model", "vit", "--encoder", tmp_path, status=2)
    assert "could not be loaded from its directory" in output
    assert "--encoder requires --model vit" in run_training(data_directory, "rejected", "--encoder", tmp_path, status=2)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(InputError, match="could not be loaded from the Hub"):
        encoders.load_encoder("histoatlas/absent")
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert "[encoders]" in run_training(data_directory, "rejected", "--model", "vit", status=2)
    assert not (data_directory / "rejected").exists()


def test_best_mini_patch_classifier_is_saved_and_classifies_image(data_directory):
    constant_encoder = encoders.load_encoder(str(data_directory / "16")).body
    torch.nn.init.zeros_(constant_encoder.embeddings.patch_embeddings.projection.weight)
    constant_encoder.save_pretrained(data_directory / "constant")
    options = (
        "--model",
        "mini-patches",
        "--encoder",
        data_directory / "constant",
        "--encoder",
        data_directory / "14",
        "--input-px",
        112,
    )
    run_cli("train", data_directory, "--out", data_directory / "patches", *options, "--per-class", 40)
    scores = json.loads((data_directory / "patches" / "mini_patches_comparison.json").read_text())
    assert scores[str(data_directory / "14")]["mean_auc"] > 0.95
    assert scores[str(data_directory / "constant")]["mean_auc"] == pytest.approx(0.5, abs=0.1)
    model = find_mini_patch_model(data_directory / "patches")
    assert model.classes == ("tumor", "stroma")
    tissue_mask = np.arange(50).reshape(5, 10) != 9
    codes = load_mini_patch_classifier(model)(generate_two_class_image(9), 0.5, tissue_mask)
    assert [MINI_PATCH_CLASSES[code] for code in codes[0]] == ["tumor"] * 5 + ["stroma"] * 4 + ["whitespace"]


def test_shuffled_labels_score_at_chance_only_with_patient_folds():
    rng, image = np.random.default_rng(0), np.arange(640) // 8
    patches = shuffle_labels(LabelledPatches(None, image % 2, image // 8, image, ("tumor", "stroma")), rng)
    embeddings, folds = torch.from_numpy(rng.normal(size=(80, 64))[image]).float(), assign_folds(patches)
    assert len(set(folds)) == 5
    assert all(len(set(folds[patches.patient == patient])) == 1 for patient in range(10))
    assert evaluate_with_cross_validation(embeddings, patches, folds, 0)["mean_auc"] == pytest.approx(0.5, abs=0.2)
    assert evaluate_with_cross_validation(embeddings, patches, np.arange(640) % 2, 0)["mean_auc"] > 0.85
