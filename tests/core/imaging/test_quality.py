import cv2
import numpy as np
import pytest
import tifffile

from histoatlas_core.imaging.qc.quality import QcLimits, get_qc_failures, inspect_slide, read_overview
from histoatlas_core.imaging.qc.tissue_detection import detect_tissue
from histoatlas_core.imaging.synthetic import MPP, Morphology, generate_section
from histoatlas_core.labels import Surface
from tests.support.array_slide import ArraySlide, load_image

LIMITS = QcLimits(min_tissue_mm2=0.01)
INKS = {
    "green": (40, 150, 110),
    "blue": (50, 100, 220),
    "black": (45, 45, 50),
    "red": (215, 25, 45),
    "yellow": (240, 210, 40),
}


@pytest.fixture(scope="module")
def section():
    return generate_section(768, Morphology(), np.random.default_rng(0)).rgb


def inspect_image(rgb, mpp=MPP, artefacts=True):
    slide = ArraySlide(rgb, mpp)
    return inspect_slide(slide, read_overview(slide, 1), artefacts, 1)


def test_clean_tissue_passes_qc_with_correct_area(section):
    _, measures = inspect_image(section)
    assert get_qc_failures(measures, LIMITS) == {}
    assert (measures["pen_fraction"], measures["blur_fraction"]) == (0, 0)
    assert measures["tissue_area_mm2"] == pytest.approx((section[..., 1] < 240).sum() * MPP**2 / 1e6, rel=0.04)
    assert "min_tissue_mm2" in get_qc_failures(measures, QcLimits())["tissue_area"]


@pytest.mark.parametrize("glass", [(255, 255, 255), (236, 232, 240), (215, 214, 208)])
def test_blank_slide_has_no_tissue(glass):
    noise = np.random.default_rng(0).normal(0, 2, (600, 600, 3))
    surface, measures = inspect_image(np.clip(noise + glass, 0, 255).astype(np.uint8))
    assert not surface.any()
    assert get_qc_failures(measures, LIMITS) == {"tissue_area": "no viable tissue was found"}


@pytest.mark.parametrize("opaque", [False, True])
@pytest.mark.parametrize("ink", INKS)
def test_ink_is_detected_on_and_off_tissue(section, ink, opaque):
    rgb = np.pad(section, ((0, 0), (0, 800), (0, 0)), constant_values=244)
    rgb[480:1040] = INKS[ink] if opaque else rgb[480:1040] * (np.array(INKS[ink]) / 255)
    surface, measures = inspect_image(rgb)
    assert (surface[31:64, 2:-2] == Surface.pen).all()
    assert (surface[10:20, 30:60] == Surface.tissue).all()
    assert measures["pen_fraction"] == pytest.approx(0.48, abs=0.1)
    assert list(get_qc_failures(measures, LIMITS)) == ["pen"]


def test_blur_is_localized_and_pale_stain_is_not_blur(section):
    rgb = section.copy()
    rgb[:, 500:] = cv2.GaussianBlur(rgb[:, 500:], (0, 0), 5)
    surface, measures = inspect_image(rgb)
    assert (surface[20:70, 45:80] == Surface.blur).all()
    assert (surface[20:70, 10:24] == Surface.tissue).all()
    assert list(get_qc_failures(measures, LIMITS)) == ["blur"]
    assert inspect_image(rgb, artefacts=False)[1]["blur_fraction"] is None
    assert inspect_image((255 - (255 - section) * 0.35).astype(np.uint8))[1]["blur_fraction"] == 0


def test_pen_marks_are_detected_on_real_slides(shared_data):
    def detect_pen(name, scale):
        return detect_tissue(cv2.resize(load_image(shared_data / "slides" / "qc" / name), None, fx=scale, fy=scale)).pen

    assert not detect_pen("127-rgb.png", 2).any()
    assert detect_pen("tcga-green-pen.png", 1)[[50, 300, 550], [400, 300, 230]].all()
    assert not detect_pen("tcga-green-pen.png", 1)[:, 560:].any()
    assert 0.08 < detect_pen("slide-pen.png", 2).mean() < 0.18


@pytest.mark.parametrize(("name", "expected"), [("OS-1-detail", []), ("OS-2-ndpi", ["stain"])])
def test_immunohistochemistry_fails_stain_check(shared_data, name, expected):
    rgb = tifffile.imread(shared_data / "slides" / "formats" / f"{name}.ome.tif")
    rgb = np.ascontiguousarray(rgb if rgb.shape[-1] == 3 else np.moveaxis(rgb, 0, -1))
    assert list(get_qc_failures(inspect_image(rgb, 0.2271)[1], LIMITS))[:1] == expected


@pytest.mark.parametrize(
    ("directory", "mpp"), [("nuclei/monuseg", 0.25), ("nuclei/brca_m2c", 0.5), ("tissue/wsss4luad", 1)]
)
def test_clean_tissue_from_several_laboratories_has_no_artefacts(shared_data, directory, mpp):
    for path in sorted((shared_data / directory / "images").iterdir())[:30]:
        _, measures = inspect_image(load_image(path), mpp)
        assert get_qc_failures(measures, LIMITS) == {}, path.name
        assert measures["pen_fraction"] == 0, path.name
