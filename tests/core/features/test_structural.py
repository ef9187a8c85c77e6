import csv
import math

import numpy as np
import pytest
from PIL import Image
from scipy import ndimage
from skimage.feature import graycomatrix, graycoprops

from histoatlas_core.features import structural_axes
from histoatlas_core.features.structural.baselines import measure_baselines
from histoatlas_core.features.structural.definitions import AXES, FIELD_BLOCKS, FIELD_COLUMNS
from histoatlas_core.features.structural.fields import choose_fields, measure_field
from histoatlas_core.features.structural.filters import apply_gaussian_blur, iter_dct_blurs
from histoatlas_core.imaging.synthetic import Morphology, generate_section
from histoatlas_core.labels import Surface
from tests.support.reference_structural_axes import compute_reference_axes


@pytest.fixture(scope="module")
def section():
    return generate_section(192, Morphology(), np.random.default_rng(0)).rgb


def test_axes_match_published_fixture(shared_data):
    directory = shared_data / "papers" / "core42"
    with (directory / "fixture_expected.csv").open() as file:
        expected = {row["axis"]: float(row["value"]) for row in csv.DictReader(file)}
    actual = structural_axes(np.asarray(Image.open(directory / "fixture.png").convert("RGB")))
    assert list(actual) == list(expected)
    assert actual == pytest.approx(expected, rel=2e-5, abs=0)


def test_axes_match_reference_on_synthetic_tissue(section):
    field = section[100:261, 60:300]
    assert structural_axes(field) == pytest.approx(compute_reference_axes(field), rel=1e-7, abs=1e-12)


def test_axes_match_reference_on_real_tissue(shared_data):
    for directory in sorted((shared_data / "tissue" / "kather2016" / "images").iterdir())[:7:2]:
        patch = np.asarray(Image.open(min(directory.iterdir())))
        assert structural_axes(patch) == pytest.approx(compute_reference_axes(patch), rel=1e-7, abs=1e-12)


@pytest.mark.parametrize("sigma", [1, 3, 8.33, 32])
def test_gaussian_blurs_match_scipy_for_any_sigma(sigma):
    plane = np.random.default_rng(0).random((21, 50))
    assert np.array_equal(apply_gaussian_blur(plane, sigma), ndimage.gaussian_filter(plane, sigma))
    assert next(iter_dct_blurs(plane, [sigma])) == pytest.approx(apply_gaussian_blur(plane, sigma), abs=1e-14)


def test_stripes_have_two_directions_at_every_scale():
    stripes = np.tile(
        np.repeat(np.uint8([[90, 40, 140], [240, 180, 210]] * 2 + [[90, 40, 140]]), 20, axis=0), (90, 1, 1)
    )
    actual = structural_axes(stripes)
    assert [actual[f"g4_s{sigma}"] for sigma in (1, 8, 32)] == pytest.approx([5 * math.log(2) / math.log(36)] * 3)


def test_long_edge_is_resized_to_512():
    wide = np.random.default_rng(0).integers(0, 256, (64, 1024, 3), np.uint8)
    assert structural_axes(wide) == structural_axes(np.asarray(Image.fromarray(wide).resize((512, 32), Image.LANCZOS)))


@pytest.mark.parametrize("level", [0, 200, 255])
def test_undefined_axes_are_nan_for_constant_image(level):
    actual = structural_axes(np.full((40, 40, 3), level, np.uint8))
    assert all(
        math.isnan(actual[name]) for name in ("k_rv", "b_theta", "g4_s1", "g4_s8", "g4_s32", "omega", "rc_f", "sci")
    )
    assert (actual["b_rv"], actual["blob_density"]) == (1, 0)


@pytest.mark.parametrize("image", [np.zeros((40, 40), np.uint8), np.zeros((40, 40, 3)), np.zeros((4, 40, 3), np.uint8)])
def test_invalid_shape_or_dtype_raises(image):
    with pytest.raises(ValueError, match="rgb must be"):
        structural_axes(image)


def test_axis_groups_partition_axes():
    groups = [FIELD_BLOCKS[name] for name in ("optical", "geometry", "relational")]
    assert [len(group) for group in groups] == [18, 15, 9]
    assert sorted(sum(groups, ())) == sorted(AXES)


def test_baselines_agree_with_direct_formulas(section):
    field = section[100:200, 60:180].copy()
    actual, grey = measure_baselines(field), np.asarray(Image.fromarray(field).convert("L"))
    assert actual["green_sd"] == pytest.approx(field[..., 1].std() / 255)
    assert actual["od_red_mean"] == pytest.approx(-np.log(field[..., 0] / 255).mean(), rel=1e-5)
    assert actual["chroma_blue_p90"] == pytest.approx(np.percentile(field[..., 2] / field.sum(axis=2), 90), abs=3e-4)
    matrix = graycomatrix(grey // 8, [3], np.arange(4) * np.pi / 4, 32, symmetric=True, normed=True)
    for name in ("contrast", "homogeneity", "energy", "correlation", "entropy"):
        assert actual[f"glcm_{name}_3px"] == pytest.approx(graycoprops(matrix, name).mean(), rel=2e-3)
    ring = ndimage.maximum_filter(grey, footprint=[[1, 1, 1], [1, 0, 1], [1, 1, 1]])
    assert actual["lbp_0_1px"] == pytest.approx((ring < grey)[1:-1, 1:-1].mean(), abs=1e-3)


def test_edge_baselines_of_one_straight_edge():
    image = np.full((64, 64, 3), 230, np.uint8)
    image[:, :30], image[:, 30] = 60, 150
    actual = measure_baselines(image)
    assert [actual[f"edge_{name}"] for name in ("density", "piece_length", "ends", "direction_entropy")] == [
        1 / 64,
        64,
        2 / 64,
        0,
    ]


def test_normalisation_failure_drops_all_blocks():
    measured = measure_field(np.full((64, 64, 3), 250, np.uint8))
    assert measured == dict.fromkeys(FIELD_COLUMNS) | {"dropped": "under 10 pixels of tissue"}


def test_fields_are_artefact_free_disjoint_and_in_farthest_point_order():
    surface = np.full((240, 330), Surface.glass, np.uint8)
    surface[5:235, 3:] = Surface.tissue
    surface[:, 100], surface[150:, 200:] = Surface.pen, Surface.glass
    all_fields = choose_fields(surface, 0.5, 1000)
    coverage = np.zeros(surface.shape, int)
    for box in all_fields:
        coverage[box.slices] += 1
        assert box.shape == (32, 32)
        assert (surface[box.slices] == Surface.tissue).mean() >= 0.5
    assert (len(all_fields), coverage.max(), coverage[:, 100].max()) == (7 * 9 - 3 * 4, 1, 0)
    distances = np.linalg.norm(np.array(all_fields)[:, None, :2] - np.array(all_fields)[:, :2], axis=2)
    for count in range(1, len(all_fields)):
        assert distances[count, :count].min() == distances[count:, :count].min(axis=1).max()
    assert choose_fields(surface, 0.5, 7) == all_fields[:7]
    assert choose_fields(surface[:30], 0.5, 7) == choose_fields(surface * 0, 0.5, 7) == []


@pytest.mark.parametrize("side", [9, 10, 12, 20])
def test_field_selection_is_spatially_unbiased(side):
    boxes = np.array(choose_fields(np.full((32 * side, 32 * side), Surface.tissue, np.uint8), 0.5, 64))
    assert (boxes[:, :2] + 16).mean(axis=0) / (32 * side) == pytest.approx([0.5, 0.5], abs=0.04)
