import numpy as np
import pytest

from histoatlas_core.imaging.stains import macenko
from histoatlas_core.imaging.stains.deconvolution import (
    compute_concentrations,
    compute_optical_density,
    compute_stain_maxima,
)
from histoatlas_core.imaging.stains.macenko import TARGET, NormalisationError, estimate_stain_vectors, normalise

STAINS = np.array([[0.65, 0.70, 0.29], [0.27, 0.90, 0.34]])
OTHER_STAINS = np.array([[0.55, 0.75, 0.37], [0.35, 0.88, 0.32]])


def render_stained_image(vectors, strengths=(1, 1)):
    """Render an image in which a tenth of the pixels contain only haematoxylin, and a tenth only eosin."""
    rng = np.random.default_rng(0)
    fraction = np.clip(rng.uniform(-0.12, 1.12, (100, 100)), 0, 1)
    concentrations = np.dstack([fraction, 1 - fraction]) * rng.uniform(0.7, 2.2, (100, 100, 1)) * strengths
    return np.rint(255 * np.exp(-concentrations @ vectors)).astype(np.uint8)


def compute_angle_degrees(first, second):
    cosines = (first * second).sum(axis=-1) / np.linalg.norm(first, axis=-1) / np.linalg.norm(second, axis=-1)
    return np.degrees(np.arccos(np.minimum(cosines, 1)))


@pytest.fixture(params=[(1, 1), (1, -1), (-1, 1), (-1, -1)])
def leading_sign(request, monkeypatch):
    """Force each of the four sign combinations of the two eigenvectors, and return the sign of the first."""
    compute_plane = macenko._compute_principal_plane

    def compute_signed_plane(tissue):
        plane = compute_plane(tissue)
        return plane * np.sign(plane[:, 1:2]) * np.array(request.param)[:, None]

    monkeypatch.setattr(macenko, "_compute_principal_plane", compute_signed_plane)
    return request.param[0]


def test_stain_vectors_are_recovered_for_any_eigenvector_signs(leading_sign):
    assert (
        compute_angle_degrees(
            estimate_stain_vectors(compute_optical_density(render_stained_image(STAINS))), STAINS
        ).max()
        < 1
    )


def test_stain_vectors_collapse_without_sign_alignment(leading_sign, monkeypatch):
    monkeypatch.setattr(macenko, "_align_plane_sign", lambda plane, tissue: plane)
    monkeypatch.setattr(macenko, "MIN_ANGLE_DEGREES", 0)
    assert (
        compute_angle_degrees(*estimate_stain_vectors(compute_optical_density(render_stained_image(STAINS)))) < 2
    ) == (leading_sign < 0)


def test_differently_stained_images_normalise_to_target():
    first, second = render_stained_image(STAINS), render_stained_image(OTHER_STAINS, (0.7, 1.2))
    assert np.abs(first.astype(int) - second).mean() > 7
    assert np.abs(normalise(first).astype(int) - normalise(second)).mean() < 1.5
    assert compute_stain_maxima(
        compute_concentrations(compute_optical_density(normalise(second)), TARGET.vectors)
    ) == pytest.approx(TARGET.maxima, rel=0.02)


def test_fewer_than_ten_tissue_pixels_raises():
    image = np.full((20, 10, 3), 220, np.uint8)  # an optical density of 0.148
    image[0] = render_stained_image(STAINS)[0, :10]
    assert normalise(image).shape == image.shape
    image[0, 0, 2] = 220
    with pytest.raises(NormalisationError, match="under 10 pixels"):
        normalise(image)


def test_single_stain_raises():
    with pytest.raises(NormalisationError, match="under 2° apart"):
        normalise(render_stained_image(STAINS[[0, 0]]))
