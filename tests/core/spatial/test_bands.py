import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy import ndimage
from skimage.draw import disk

from histoatlas_core.imaging.morphology import close_mask, compute_distance_map
from histoatlas_core.labels import Band, Tissue
from histoatlas_core.spatial.bands import (
    BandParameters,
    classify_growth_pattern,
    compute_micro_interface_ratio,
    measure_geometry,
    measure_interface_mm,
)
from histoatlas_core.spatial.compartments import compute_compartments
from tests.support.studies import build_disc_mask

DEFAULT = BandParameters()


def test_bands_along_straight_border():
    codes = np.full((20, 80), Tissue.stroma, np.uint8)
    codes[:, :20] = Tissue.tumor
    geometry = measure_geometry(codes, DEFAULT)
    np.testing.assert_array_equal(geometry.distance_um[5], (19 - np.arange(80)) * 8)
    # 0 to 48 µm is front, -8 to -48 near, and -56 to exactly -200 far.
    expected = [Band.core] * 13 + [Band.front] * 7 + [Band.near] * 6 + [Band.far] * 19 + [Band.none] * 35
    np.testing.assert_array_equal(geometry.bands[5], expected)


def test_lumina_are_boundary_only_in_any_mode():
    solid = build_disc_mask(2400, 900)
    with_lumina = solid.copy()
    for y in range(60, 250, 14):
        for x in range(60, 250, 14):
            if np.hypot(y - 150, x - 150) < 100:
                with_lumina[disk((y, x), 2)] = Tissue.whitespace
    np.testing.assert_array_equal(
        measure_geometry(with_lumina, DEFAULT).boundary, measure_geometry(solid, DEFAULT).boundary
    )
    assert classify_growth_pattern(measure_geometry(with_lumina, DEFAULT), DEFAULT) == "mass-forming"
    assert (
        classify_growth_pattern(measure_geometry(with_lumina, BandParameters(boundary="any")), DEFAULT)
        == "infiltrative"
    )


def test_tumour_that_touches_only_glass_is_all_core():
    geometry = measure_geometry((build_disc_mask() == Tissue.tumor).astype(np.uint8), DEFAULT)
    assert set(np.unique(geometry.bands)) == {Band.none, Band.core}
    assert compute_micro_interface_ratio(geometry, DEFAULT) is None


@pytest.mark.parametrize(("radius_um", "pattern"), [(500, "mass-forming"), (130, "intermediate"), (70, "infiltrative")])
def test_growth_pattern_follows_the_front_fraction(radius_um, pattern):
    assert classify_growth_pattern(measure_geometry(build_disc_mask(radius_um=radius_um), DEFAULT), DEFAULT) == pattern


def test_small_islands_take_surrounding_class():
    codes = np.full((40, 60), Tissue.stroma, np.uint8)
    codes[:, 30:] = Tissue.tumor
    codes[35:, :20] = Tissue.whitespace
    codes[2:6, 2:10] = Tissue.tumor  # exactly 2,048 µm², which is kept
    expected = codes.copy()
    codes[10:14, 2:10], codes[10, 2] = Tissue.tumor, Tissue.stroma  # one pixel less
    codes[10:15, 40:45], codes[12, 42] = Tissue.tils, Tissue.necrosis  # an island in an island
    codes[37, 5] = Tissue.tumor  # on glass
    codes[20:30, 5:20] = Tissue.tils
    np.testing.assert_array_equal(compute_compartments(codes, 2048), expected)


def test_necrosis_ring_extends_100_um_on_both_sides():
    codes = np.full((10, 80), Tissue.tumor, np.uint8)
    codes[:, :40] = Tissue.necrosis
    np.testing.assert_array_equal(np.flatnonzero(measure_geometry(codes, DEFAULT).necrosis_ring[5]), np.arange(27, 52))


@pytest.mark.parametrize("radius_um", [100, 333, 700])
def test_interface_length_matches_disc_perimeter(radius_um):
    tumor = build_disc_mask(radius_um=radius_um) == Tissue.tumor
    assert measure_interface_mm(tumor, ~tumor) == pytest.approx(2 * np.pi * radius_um / 1000, rel=0.03)


def test_slit_increases_micro_interface_ratio():
    codes = build_disc_mask()
    assert compute_micro_interface_ratio(measure_geometry(codes, DEFAULT), DEFAULT) == pytest.approx(1, abs=0.01)
    codes[98:102] = Tissue.stroma
    assert compute_micro_interface_ratio(measure_geometry(codes, DEFAULT), DEFAULT) == pytest.approx(
        1 + 2 / np.pi, abs=0.08
    )


@given(arrays(bool, st.tuples(st.integers(1, 40), st.integers(1, 40))), st.sampled_from([16, 24, 80]))
def test_distance_map_and_closing_match_scipy(mask, radius_um):
    mask[0, -1] = True
    np.testing.assert_allclose(compute_distance_map(mask), 8 * ndimage.distance_transform_edt(~mask), rtol=1e-6)
    offsets = np.arange(-10, 11) * 8
    closed = ndimage.binary_closing(np.pad(mask, 21), np.hypot(*np.meshgrid(offsets, offsets)) <= radius_um)
    np.testing.assert_array_equal(close_mask(mask, radius_um), closed[21:-21, 21:-21])
