"""Classifiers and network weights saved in format 1 give the outputs that they gave when they were saved."""

import json
import shutil
from dataclasses import asdict

import numpy as np
import polars as pl
import pytest
import torch
import zarr
from PIL import Image
from polars.testing import assert_frame_equal
from safetensors import safe_open
from safetensors.numpy import load_file

from histoatlas_assets.sources.models.weights import load_network, load_patch_classifier
from histoatlas_core.segmentation.networks.patch_classifier import embed_patches
from tests.support.studies import run_cli

CLASSIFIER_MODELS = {"logistic", "svm_linear", "svm_rbf", "forest"}


def read_predictions(study):
    return pl.read_parquet(study / "results/classifier/predictions.parquet").sort("patient", "model")


def assert_same_predictions(actual, expected):
    assert set(expected.drop_nulls("score")["model"]) == CLASSIFIER_MODELS
    columns = ["patient", "model", "score", "predicted"]
    assert_frame_equal(actual[columns], expected[columns], rel_tol=1e-6)


def assert_card_matches_header(card, path):
    with safe_open(path, framework="numpy") as file:
        stored = json.loads(file.metadata()["card"])
    loaded = json.loads(json.dumps(asdict(card)))
    for key, value in stored.items():
        if isinstance(value, dict):
            assert value.items() <= loaded[key].items(), key
        else:
            assert loaded[key] == value, key


@pytest.fixture
def input_image(format_1):
    with Image.open(format_1 / "expected/network_input.png") as image:
        return np.array(image)


@pytest.fixture
def expected_outputs(format_1):
    return load_file(format_1 / "expected/network_outputs.safetensors")


def test_saved_classifier_reproduces_external_predictions(format_1, tmp_path):
    trained_study = format_1 / "table_study"
    shutil.copy(trained_study / "results/classifier/classifier.safetensors", tmp_path)
    shutil.copy(trained_study / "features.csv", tmp_path)
    (tmp_path / "histoatlas.toml").write_text(
        '[tables]\nfeatures = "features.csv"\n[classifier]\nsaved = "classifier.safetensors"\n'
    )
    run_cli("run", tmp_path, "--only", "classifier")
    expected = read_predictions(trained_study).filter(split="external")
    assert_same_predictions(read_predictions(tmp_path).join(expected, on="patient", how="semi"), expected)


def test_saved_classifier_with_nuclear_bins_reproduces_predictions(format_1, format_1_copy):
    study = format_1_copy / "slide_study"
    shutil.rmtree(study / "results/classifier")
    run_cli("run", study, "--only", "classifier")
    assert_same_predictions(read_predictions(study), read_predictions(format_1 / "slide_study"))


@pytest.mark.parametrize("name", ["unet_model/tissue", "unet_model/cells", "vit_model/tissue"])
def test_trained_network_reproduces_outputs(format_1, input_image, expected_outputs, name):
    path = format_1 / f"{name}.safetensors"
    card, network = load_network(path)
    assert_card_matches_header(card, path)
    batch = torch.from_numpy(np.tile(input_image, (4, 4, 1))[None, :224, :224])
    with torch.no_grad():
        sampled_outputs = network.cpu().eval()(batch)[0, :56:7, :56:7]
    np.testing.assert_allclose(sampled_outputs, expected_outputs[name], atol=1e-3)


def test_mini_patch_classifier_reproduces_outputs(format_1, input_image, expected_outputs):
    path = format_1 / "mini_patch_model/mini_patches.safetensors"
    classifier = load_patch_classifier(path)
    assert_card_matches_header(classifier.card, path)
    quadrants = input_image.reshape(2, 32, 2, 32, 3).swapaxes(1, 2).reshape(4, 32, 32, 3)
    logits = classifier.head(embed_patches(classifier.encoder, quadrants, 32))
    np.testing.assert_allclose(logits, expected_outputs["mini_patch_model/mini_patches"], atol=1e-3)


def test_trained_unets_reproduce_stored_segmentation(format_1, format_1_copy):
    """The tolerances cover the difference between 8-bit and float32 inference, which the processor decides."""
    study = format_1_copy / "slide_study"
    shutil.rmtree(study / "results")
    run_cli("run", study, "--only", "tissue,cells")
    new, stored = (next(root.glob("slide_study/results/slides/trained-*")) for root in (format_1_copy, format_1))

    new_mask, stored_mask = (
        zarr.open_array(directory / "masks.ome.zarr/labels/tissue/0", mode="r")[:] for directory in (new, stored)
    )
    assert np.mean(new_mask == stored_mask) > 0.97
    new_counts, stored_counts = (
        dict(pl.read_parquet(directory / "cells.parquet")["cell_type"].value_counts().iter_rows())
        for directory in (new, stored)
    )
    assert new_counts == pytest.approx(stored_counts, rel=0.05, abs=3)
