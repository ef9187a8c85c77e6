import numpy as np
import pytest
from sklearn.decomposition import dict_learning, sparse_encode

from histoatlas_core.imaging.stains.deconvolution import compute_optical_density
from histoatlas_core.imaging.stains.vahadane import (
    SPARSITY,
    compute_sparse_concentrations,
    estimate_stains,
    normalize_stains,
)

BLUE_AND_PINK = np.array([[0.65, 0.70, 0.29], [0.15, 0.95, 0.27]])
PURPLE_AND_RED = np.array([[0.50, 0.77, 0.40], [0.10, 0.80, 0.59]])


def render_stained_pixels(vectors, strengths=(1, 1), count=3000):
    rng = np.random.default_rng(0)
    concentrations = rng.gamma(4, 0.25, (count, 2)) * np.where(rng.random((count, 1)) < 0.4, [1.3, 0.02], [0.02, 0.8])
    return np.rint(255 * np.exp(-(concentrations * strengths) @ vectors)).astype(np.uint8)


def test_factorisation_recovers_stains_and_matches_scikit_learn():
    pixels = render_stained_pixels(BLUE_AND_PINK, count=300)
    density, vectors = compute_optical_density(pixels), estimate_stains(pixels).vectors
    assert vectors == pytest.approx(BLUE_AND_PINK, abs=0.04)
    options = {"alpha": SPARSITY, "method": "cd", "positive_code": True, "positive_dict": True, "random_state": 0}
    *_, errors = dict_learning(density.astype(float), 2, max_iter=30, **options)
    concentrations = compute_sparse_concentrations(density, vectors, SPARSITY)
    assert ((density - concentrations @ vectors) ** 2).sum() / 2 + SPARSITY * concentrations.sum() <= errors[-1] * 1.001
    random_density = np.random.default_rng(1).random((200, 3), np.float32)
    expected = sparse_encode(random_density.astype(float), vectors, algorithm="lasso_cd", alpha=SPARSITY, positive=True)
    assert compute_sparse_concentrations(random_density, vectors, SPARSITY) == pytest.approx(expected, abs=2e-3)


def test_differently_stained_images_normalise_to_same_result():
    pair = render_stained_pixels(BLUE_AND_PINK), render_stained_pixels(PURPLE_AND_RED, strengths=(1.4, 0.7))
    first, second = (normalize_stains(pixels, estimate_stains(pixels)).astype(int) for pixels in pair)
    assert np.abs(pair[0].astype(int) - pair[1]).mean() > 15
    assert np.abs(first - second).mean() < 2


@pytest.mark.parametrize(
    "pixels", [np.full((50, 50, 3), 245), np.empty((0, 3)), np.full((50, 50, 3), 90), np.arange(3000).repeat(3) % 200]
)
def test_glass_or_single_stain_returns_none(pixels):
    assert estimate_stains(pixels.astype(np.uint8)) is None
