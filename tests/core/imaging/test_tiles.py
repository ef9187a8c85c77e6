import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from histoatlas_core.imaging.interpolation import interpolate_image
from histoatlas_core.imaging.scan import map_tiles_to_lattice
from histoatlas_core.imaging.tiles import Box, compute_covering_tiles, get_bounds, resample_labels_to_lattice
from tests.support.array_slide import ArraySlide

SEEDS = st.integers(0, 10_000)
TILES_UM = st.sampled_from([64, 192, 512])


@given(SEEDS, st.integers(1, 200), st.integers(1, 200), st.sampled_from([0, 0.001, 0.5]), TILES_UM)
def test_tiles_cover_mask_once_and_are_non_empty(seed, height, width, density, tile_um):
    mask = np.random.default_rng(seed).random((height, width)) < density
    coverage = np.zeros(mask.shape, int)
    for tile in compute_covering_tiles(mask, tile_um):
        assert mask[tile.slices].any()
        assert tile == tile.clip_to(mask.shape)
        assert tile.left % 8 == tile.top % 8 == 0
        coverage[tile.slices] += 1
    assert coverage.max() <= 1
    assert (coverage[mask] == 1).all()


@given(SEEDS, st.sampled_from([0.125, 0.2271, 0.25, 0.2527, 0.499, 0.5, 0.73, 1.0]), st.integers(7, 60))
def test_pixel_values_are_independent_of_requested_box(seed, mpp, side):
    slide = ArraySlide(np.random.default_rng(seed).integers(0, 256, (97, 131, 3), np.uint8), mpp)
    bounds = get_bounds(slide.get_shape(0.5))
    expected = slide.read(bounds, 0.5)
    for box in bounds.split_into_tiles(side):
        np.testing.assert_array_equal(slide.read(box, 0.5), expected[box.slices])


@pytest.mark.parametrize("interpolation", [cv2.INTER_CUBIC, cv2.INTER_LINEAR])
def test_interpolation_matches_opencv_remap(interpolation):
    rng = np.random.default_rng(0)
    rgb = rng.integers(0, 256, (40, 60, 3), np.uint8)
    x, y = rng.integers(32, 58 * 32, 90), rng.integers(32, 38 * 32, 70)
    expected = cv2.remap(rgb, *np.meshgrid(np.float32(x / 32), np.float32(y / 32)), interpolation)
    error = np.abs(interpolate_image(rgb, x / 32, y / 32, interpolation == cv2.INTER_CUBIC) - expected.astype(int))
    assert error.max() <= 1
    assert error.mean() < 0.01


@pytest.mark.parametrize("mpp", [0.1377, 0.2527, 0.25, 0.46, 0.9])
def test_resampling_preserves_position_far_from_origin(mpp):
    y, x = (np.mgrid[: int(40 / mpp), : int(900 / mpp)] + 0.5) * mpp
    spot = 250 * np.exp(-((x - 871.3) ** 2 + (y - 20.7) ** 2) / 18)
    resampled = ArraySlide(np.dstack([spot] * 3).round().astype(np.uint8), mpp).read(Box(1700, 0, 1790, 78), 0.5)[
        ..., 0
    ]
    rows, columns = np.mgrid[:78, 1700:1790] + 0.5
    centre = [np.average(axis * 0.5, weights=resampled) for axis in (columns, rows)]
    assert centre == pytest.approx([871.3, 20.7], abs=0.03)


@given(SEEDS, st.integers(9, 300), st.integers(9, 300), TILES_UM, st.integers(1, 3))
def test_tiled_local_function_matches_whole_image_result(seed, height, width, tile_um, threads):
    def combine_neighbours(rgb):
        cells = np.pad(rgb[::8, ::8, 0], 1)
        return cells[1:-1, 1:-1] ^ cells[:-2, :-2] ^ cells[2:, 2:]

    slide = ArraySlide(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8), 1.0)
    stitched = map_tiles_to_lattice(
        slide, compute_covering_tiles(slide.build_full_mask(), tile_um), 1.0, 8, combine_neighbours, threads
    )
    np.testing.assert_array_equal(stitched, combine_neighbours(slide.rgb))


def test_labels_are_sampled_at_lattice_centres():
    labels = np.arange(1, 7, dtype=np.uint8).reshape(2, 3)
    expected = [[1, 2, 3, 3, 0], [4, 5, 6, 6, 0], [0] * 5]
    np.testing.assert_array_equal(resample_labels_to_lattice(labels, 10, (3, 5)), expected)
