"""Landscape maps and statistics, compared with other implementations and with simulated parameters."""

import numpy as np
import polars as pl
import pytest
from scipy import stats
from scipy.ndimage import gaussian_filter

from histoatlas_core.features.landscape import COMPONENTS, length_scale
from histoatlas_core.features.landscape.estimators import compute_morans_i, find_neighbour_pairs, fit_dirichlet
from histoatlas_core.features.landscape.length_scale import fit_length_scales
from histoatlas_core.features.landscape.maps import (
    IMMUNE,
    STROMA,
    TUMOR,
    UNCOUNTED,
    LandscapeParameters,
    classify_from_masks,
    classify_from_pixels,
    count_patch_classes,
    select_mini_patches,
)
from histoatlas_core.features.landscape.summary import summarize_landscape
from histoatlas_core.labels import Tissue
from histoatlas_core.segmentation.mini_patches import MINI_PATCH_CLASSES, extract_mini_patches
from tests.support.array_slide import ArraySlide

DEFAULTS = LandscapeParameters()


def generate_gaussian_field(side, scale, rng, noise=0.3):
    """Generate a field with an RBF covariance: white noise blurred by σ has length scale σ√2."""
    smoothed = gaussian_filter(rng.normal(size=(side + 60, side + 60)), scale / np.sqrt(2))[30:-30, 30:-30]
    return smoothed / smoothed.std() + noise * rng.normal(size=smoothed.shape)


def build_cells(*rows):
    return pl.DataFrame(rows, {"x_um": pl.Float64, "y_um": pl.Float64, "cell_type": pl.String}, orient="row")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("valid_fraction", [1.0, 0.7, 0.25])
def test_morans_i_agrees_with_esda_with_holes_and_islands(valid_fraction):
    from esda import Moran
    from libpysal.weights import lat2W, w_subset

    rng = np.random.default_rng(0)
    is_valid = rng.random((14, 14)) < valid_fraction
    values, weights = (
        generate_gaussian_field(14, 2, rng)[is_valid],
        w_subset(lat2W(14, 14, rook=False), np.flatnonzero(is_valid).tolist()),
    )
    assert bool(weights.islands) == (valid_fraction < 1)
    reference = Moran(values, weights, transformation="r", permutations=0).I
    assert compute_morans_i(values, find_neighbour_pairs(is_valid)) == pytest.approx(reference, abs=1e-12)


@pytest.mark.parametrize("alphas", [(6, 3, 0.7), (0.2, 0.3, 0.1), (900, 400, 30)])
def test_dirichlet_fit_recovers_true_concentrations(alphas):
    fractions = np.random.default_rng(1).dirichlet(alphas, 5000).T
    fitted = fit_dirichlet(fractions)
    np.testing.assert_allclose(fitted, alphas, rtol=0.06)
    perturbed = fitted * (1 + 1e-3 * np.vstack([np.eye(3), -np.eye(3)]))
    assert all(
        stats.dirichlet.logpdf(fractions, fitted).sum() > stats.dirichlet.logpdf(fractions, a).sum() for a in perturbed
    )


@pytest.mark.parametrize(("side", "expected"), [(16, (1.0, 2.0)), (70, (1.0, 3.0, 8.0))])
def test_length_scale_is_recovered_and_minimal_for_noise(side, expected):
    rng = np.random.default_rng(2)
    maps = [generate_gaussian_field(side, scale, rng) for scale in expected] + [rng.normal(size=(side, side))]
    *actual, noise_scale = fit_length_scales(
        np.argwhere(np.ones((side, side))) * 1.0, np.reshape(maps, (len(maps), -1))
    )
    np.testing.assert_allclose(actual, expected, rtol=0.15)
    assert noise_scale == length_scale.MIN_LENGTH_SCALE


def test_small_map_length_scale_matches_scikit_learn():
    from sklearn.gaussian_process import GaussianProcessRegressor
    from sklearn.gaussian_process.kernels import RBF, WhiteKernel

    points, values = (
        np.argwhere(np.ones((12, 12))) * 1.0,
        generate_gaussian_field(12, 1.5, np.random.default_rng(3)).ravel(),
    )
    reference = GaussianProcessRegressor(1.0 * RBF(2.0) + WhiteKernel(0.1), normalize_y=True).fit(points, values)
    assert fit_length_scales(points, values[None])[0] == pytest.approx(reference.kernel_.k1.k2.length_scale, rel=0.02)


@pytest.mark.parametrize("side", [17, 64, 400])
def test_gaussian_process_uses_bounded_patch_count(side):
    blocks = length_scale.partition_points(np.argwhere(np.ones((side, side))) * 1.0)
    assert len(blocks) <= length_scale.MAX_BLOCKS + 1
    assert max(map(len, blocks)) <= length_scale.BLOCK_PATCHES


def test_landscape_features_match_direct_formulas():
    rng = np.random.default_rng(4)
    counts = rng.multinomial(rng.integers(10, 101, (7, 9)), rng.dirichlet((4, 3, 1), (7, 9))).transpose(2, 0, 1)
    landscape, is_valid = summarize_landscape(counts, DEFAULTS), counts.sum(axis=0) >= 25
    assert np.array_equal(np.isfinite(landscape.maps[0]), is_valid)
    assert not is_valid.all()
    is_adjacent = np.abs(np.argwhere(is_valid)[:, None] - np.argwhere(is_valid)).max(axis=2) == 1
    alphas = fit_dirichlet((counts[:, is_valid] + 0.5) / (counts[:, is_valid].sum(axis=0) + 1.5))
    for index, name in enumerate(("tumor", "stroma", "immune")):
        fractions = counts[index][is_valid] / counts.sum(axis=0)[is_valid]
        differences = np.abs(fractions[:, None] - fractions)
        expected = {
            "mean": fractions.mean(),
            "variance": stats.tvar(fractions),
            "gini": differences.mean() / 2 / fractions.mean(),
        }
        expected |= {"skewness": stats.skew(fractions), "kurtosis": stats.kurtosis(fractions)}
        expected |= {"p5": np.quantile(fractions, 0.05), "p95": np.quantile(fractions, 0.95)}
        expected |= {
            "dirichlet_alpha": alphas[index],
            "morans_i": compute_morans_i(fractions, np.argwhere(is_adjacent).T),
        }
        assert {key: landscape.values[f"{name}_share_{key}"] for key in expected} == pytest.approx(expected)
        assert landscape.gini_neighbour_shares[name] == pytest.approx(
            differences[is_adjacent].sum() / differences.sum()
        )
    tumor, stroma, immune = counts.sum(axis=(1, 2))
    assert landscape.values["tumor_stroma_ratio"] == pytest.approx(tumor / (tumor + stroma + immune))
    assert landscape.values["stromal_tils"] == pytest.approx(immune / (stroma + immune))
    assert len(landscape.values) == 32
    assert not landscape.null_reasons


def test_length_scale_is_in_micrometres_for_any_patch_size():
    tumor = np.clip(50 + 12 * generate_gaussian_field(16, 2, np.random.default_rng(5)), 0, 100).astype(int)
    counts = np.array([tumor, 100 - tumor, 0 * tumor])
    for side, expected_um in ((10, 448), (15, 672)):
        values = summarize_landscape(counts, LandscapeParameters(patch_side=side)).values
        assert values["tumor_share_length_scale_um"] == pytest.approx(expected_um, rel=0.15)


@pytest.mark.filterwarnings("error")
def test_undefined_features_are_null_with_reason():
    def get_non_null_values(counts):
        landscape = summarize_landscape(counts, DEFAULTS)
        assert set(landscape.null_reasons) == {name for name, value in landscape.values.items() if value is None}
        return {name: value for name, value in landscape.values.items() if value is not None}

    assert get_non_null_values(np.zeros((3, 4, 4), int)) == {}
    assert len(get_non_null_values(np.full((3, 2, 4), 20))) == 5
    pure = get_non_null_values(np.multiply.outer([100, 0, 0], np.ones((4, 4), int)))
    assert (pure["tumor_share_variance"], pure["tumor_share_gini"], pure["immune_share_p95"]) == (0, 0, 0)
    assert not {"stromal_tils", "immune_share_gini", "tumor_share_morans_i", "tumor_share_dirichlet_alpha"} & set(pure)
    isolated = np.zeros((3, 6, 6), int)
    isolated[:, ::2, ::2] = np.random.default_rng(6).integers(10, 30, (3, 3, 3))
    assert {name.split("_share_")[1] for name in set(summarize_landscape(isolated, DEFAULTS).null_reasons)} == {
        "morans_i"
    }


def test_mini_patch_takes_mask_class_unless_mostly_mononuclear():
    mask = np.full((30, 56), Tissue.stroma, np.uint8)
    mask[:, :14], mask[:, 42:], mask[14:28, 28:42] = Tissue.tumor, Tissue.necrosis, Tissue.tils
    mononuclear = [(5.0, "lymphocyte"), (15.0, "plasmocyte")]
    nuclei = build_cells(
        *((x, 5.0, kind) for x, kind in [*mononuclear, (9.0, "tumor"), (9.0, "tumor"), *[(9.0, "red_blood_cell")] * 3]),
        *((x + 22.4, 5.0, kind) for x, kind in [*mononuclear, *[(9.0, "tumor")] * 3]),
        (150.0, 5.0, "lymphocyte"),
        *((x + 403.2, 5.0, kind) for x, kind in mononuclear),
        *[(-5.0, 30.0, "lymphocyte"), (9000.0, 5.0, "lymphocyte")] * 2,
    )
    classes = classify_from_masks(mask, nuclei, DEFAULTS)
    assert classes.shape == (20, 20)
    assert classes[0, [0, 1, 6, 18]].tolist() == [IMMUNE, TUMOR, STROMA, UNCOUNTED]
    counts = count_patch_classes(classes, DEFAULTS)
    assert counts[:, 0].T.tolist() == [[49, 50, 1], [0, 25, 25]]
    assert counts[:, 1].T.tolist() == [[5, 5, 0], [0, 5, 0]]
    assert (
        np.argwhere(select_mini_patches(mask == Tissue.tumor, DEFAULTS)).tolist()
        == np.argwhere(np.ones((11, 5))).tolist()
    )


def test_classifier_receives_only_selected_mini_patches():
    expected, selection = np.random.default_rng(7).integers(0, 3, (30, 50), np.uint8), np.zeros((30, 50), bool)
    selection[3:26, 17:24] = True
    slide = ArraySlide(np.kron(100 * expected[..., None], np.ones((16, 16, 3), np.uint8)), 1.4)

    def classify_by_brightness(rgb, mpp, where):
        return np.where(where, (extract_mini_patches(rgb, mpp).mean(axis=(2, 3, 4)) / 100).round(), 6)

    classes = classify_from_pixels(slide, classify_by_brightness, selection)
    assert np.array_equal(classes[selection], expected[selection])
    assert (classes[~selection] >= UNCOUNTED).all()
    assert slide.pixels_read == 30 * 40 * 64**2
    assert [MINI_PATCH_CLASSES[code] for code in (TUMOR, STROMA, IMMUNE)] == list(COMPONENTS)
