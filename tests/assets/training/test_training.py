"""Train networks from a recipe, with resumption and distillation."""

import numpy as np
import polars as pl
import pytest
import torch
from PIL import Image

from histoatlas_assets.sources.models.registry import find_model
from histoatlas_assets.sources.models.weights import load_network
from histoatlas_assets.training import training_run
from histoatlas_core.imaging.synthetic import Morphology, generate_section
from tests.support.studies import run_cli
from tests.support.training_interruption import interrupt_training_after

NETWORK_TEMPLATE = """
[{task}]
classes = {classes}
mpp = {mpp}
widths = [8, 16, 16]
depths = [0, 1, 0]
output_level = {level}
crop_px = 64
batch_size = 6
steps = 10
learning_rate = 0.02
[[{task}.sets]]
folder = "synthetic"
weight = 1
hold_out = ["p0"]
labels = {{ tumor = ["tumor"], lymphocyte = ["lymphocyte"], fibroblast = ["fibroblast"] }}
"""


@pytest.fixture
def data_directory(tmp_path):
    """Three synthetic images with typed points and masks, and a recipe for two tiny networks."""
    (tmp_path / "synthetic" / "images").mkdir(parents=True)
    tables = []
    for index in range(3):
        section = generate_section(200, Morphology(), np.random.default_rng(index))
        Image.fromarray(section.rgb).save(tmp_path / "synthetic" / "images" / f"i{index}.jpg")
        Image.fromarray(np.where(section.tumor, 1, 2).astype(np.uint8)).save(tmp_path / f"mask{index}.png")
        coordinates = {"x": pl.col("x_um") * 2 - 0.5, "y": pl.col("y_um") * 2 - 0.5}
        tables.append(section.cells.select(id=pl.lit(f"i{index}"), type="cell_type", **coordinates))
    pl.concat(tables).write_csv(tmp_path / "synthetic" / "nuclei.csv")
    (tmp_path / "synthetic" / "index.csv").write_text("id,patient,um_per_px\ni0,p0,0.5\ni1,p1,0.5\ni2,p2,0.5\n")
    (tmp_path / "masked").mkdir()
    rows = "".join(f"../synthetic/images/i{index}.jpg,p{index},0.5,../mask{index}.png\n" for index in range(3))
    (tmp_path / "masked" / "labels.csv").write_text(f"image,patient,mpp,mask\n{rows}")
    (tmp_path / "recipe.toml").write_text(
        NETWORK_TEMPLATE.format(task="cells", classes=["tumor", "lymphocyte", "fibroblast"], mpp=0.5, level=0)
        + NETWORK_TEMPLATE.format(task="tissue", classes=["whitespace", "tumor", "stroma", "tils"], mpp=1, level=2)
        + '[[tissue.sets]]\nfolder = "masked"\nweight = 1\nhold_out = ["p0"]\n'
    )
    return tmp_path


def run_training(data_directory, model_name, *options, status=0):
    return run_cli(
        "train",
        data_directory,
        "--recipe",
        data_directory / "recipe.toml",
        "--out",
        data_directory / model_name,
        *options,
        status=status,
    )


def test_trained_models_reach_scores_that_evaluate_reproduces(data_directory):
    run_training(data_directory, "model", "--steps", 120)
    assert load_network(find_model("model", "cells", data_directory).path)[0].scores["synthetic/detection_f1"] > 0.7
    assert load_network(find_model("model", "tissue", data_directory).path)[0].scores["masked/tumor_iou"] > 0.6
    output = run_cli(
        "evaluate", data_directory, "--recipe", data_directory / "recipe.toml", "--model", data_directory / "model"
    )
    (row,) = (line for line in output.splitlines() if "detection_f1" in line)
    card = load_network(data_directory / "model" / "cells.safetensors")[0]
    assert float(row.split()[-1]) == pytest.approx(card.scores["synthetic/detection_f1"], abs=0.02)


def test_interrupted_training_resumes_to_same_weights(data_directory, monkeypatch):
    recipe = data_directory / "recipe.toml"
    recipe.write_text(recipe.read_text().replace("steps = 10", "steps = 10\nvalidation_steps = 5"))
    monkeypatch.setattr(training_run, "_CHECKPOINT_SECONDS", 0)
    run_training(data_directory, "complete", "--only", "tissue")
    with interrupt_training_after(2):  # nothing is saved yet, so other options may use the directory
        run_training(data_directory, "resumed", "--only", "tissue", "--steps", 99, status=130)
    with interrupt_training_after(7):
        run_training(data_directory, "resumed", "--only", "tissue", status=130)
    assert "resuming after step 7" in run_training(data_directory, "resumed", "--only", "tissue")
    complete, resumed = (
        torch.load(data_directory / model_name / "tissue.checkpoint")["network"]
        for model_name in ("complete", "resumed")
    )
    torch.testing.assert_close(complete, resumed)
    assert "other options or labels" in run_training(
        data_directory, "resumed", "--only", "tissue", "--steps", 11, status=2
    )


def test_unmapped_label_is_reported(data_directory):
    nuclei = data_directory / "synthetic" / "nuclei.csv"
    nuclei.write_text(nuclei.read_text().replace("fibroblast", "plump"))
    assert "'plump' of synthetic" in run_training(data_directory, "model", status=2)


def test_student_learns_from_teacher_on_unlabelled_images(data_directory):
    (data_directory / "synthetic_tiles").mkdir()
    (data_directory / "synthetic_tiles" / "index.csv").write_text(
        "file,label_file,class,patient_id,um_per_px\n../synthetic/images/i1.jpg,,unknown,p1,0.5\n"
    )
    recipe = NETWORK_TEMPLATE.format(task="cells", classes=["tumor", "lymphocyte", "fibroblast"], mpp=0.5, level=0)
    # With this weight the student almost never samples a labelled image.
    recipe += '[[cells.sets]]\nfolder = "synthetic_tiles"\nweight = 1e9\nhold_out = []\n'
    (data_directory / "recipe.toml").write_text(recipe)
    run_training(data_directory, "model", "--steps", 120, "--teacher", "compact")
    assert find_model("model", "cells", data_directory).scores["synthetic/detection_f1"] > 0.7


def test_distil_option_trains_recipe_teacher(data_directory):
    with (data_directory / "recipe.toml").open("a") as recipe:
        recipe.write("[cells.teacher]\nwidths = [8, 8]\ndepths = [0, 1]\noutput_level = 0\n")
        recipe.write("batch_size = 2\nsteps = 50\nlearning_rate = 0.02\n")
    run_training(data_directory, "model", "--only", "cells", "--steps", 2, "--distil")
    cards = [load_network(data_directory / name / "cells.safetensors")[0] for name in ("model/teacher", "model")]
    assert [card.architecture.widths for card in cards] == [(8, 8), (8, 16, 16)]


def test_teacher_with_different_mpp_is_rejected(data_directory):
    recipe = data_directory / "recipe.toml"
    recipe.write_text(recipe.read_text().replace("mpp = 0.5", "mpp = 0.25"))
    output = run_training(data_directory, "model", "--only", "cells", "--teacher", "compact", status=2)
    teacher_mpp = load_network(find_model("compact", "cells", data_directory).path)[0].mpp
    assert f"has mpp = {teacher_mpp:g}, but the recipe has 0.25" in output
