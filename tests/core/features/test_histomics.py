import re
import runpy
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from skimage.draw import disk

from histoatlas_assets import api
from histoatlas_core.features import HISTOMICS
from histoatlas_core.features.registry import group_scores_by_class
from histoatlas_core.labels import CELL_TYPES, Tissue
from histoatlas_core.segmentation.nuclei.cell_table import CELL_SCHEMA
from tests.support.reference_histomics import IMMUNE, compute_reference_features
from tests.support.studies import build_disc_mask

NAMES = [feature.name for feature in HISTOMICS]
NO_CELLS = pl.DataFrame(schema=CELL_SCHEMA)


def compute_features(codes, cells, cell_types):
    return dict(api.features(cells, api.read_tissue(codes, mpp=8), cell_types=cell_types)["feature", "value"].rows())


@pytest.fixture(scope="module")
def complex_slide():
    """Build a slide with every class, two tumours, a lumen, cells off the mask and an immune desert."""
    codes = np.full((130, 150), Tissue.stroma, np.uint8)
    codes[:, 135:] = Tissue.whitespace
    codes[100:, :50] = Tissue.normal_epithelium
    codes[:25, 90:125] = Tissue.tils
    codes[60:75, 110:130] = Tissue.blood
    codes[30:40, 115:130] = Tissue.other
    for centre, radius, code in [((58, 52), 48, 1), ((110, 112), 17, 1), ((50, 40), 9, 3), ((70, 70), 6, 0)]:
        codes[disk(centre, radius, shape=codes.shape)] = code
    codes[:20, 30:50] = Tissue.junk
    rng, cell_count = np.random.default_rng(0), 5000
    cells = pl.DataFrame(
        {
            "x_um": rng.uniform(-30, 1230, cell_count),
            "y_um": rng.uniform(-30, 1070, cell_count),
            "cell_type": rng.choice(CELL_TYPES, cell_count),
            "area_um2": rng.lognormal(3.5, 0.4, cell_count),
            "eccentricity": rng.random(cell_count),
            "irregularity": 1 + rng.exponential(0.05, cell_count),
        }
    )
    return codes, cells.filter(~(pl.col("cell_type").is_in(IMMUNE) & (pl.col("x_um") < 400) & (pl.col("y_um") < 750)))


@pytest.fixture(scope="module")
def actual_and_expected(complex_slide):
    return compute_features(*complex_slide, CELL_TYPES), compute_reference_features(*complex_slide)


@pytest.mark.parametrize("name", NAMES)
def test_feature_matches_reference_implementation(actual_and_expected, name):
    actual, expected = actual_and_expected
    assert expected[name] > 0
    assert actual[name] == pytest.approx(expected[name], rel=1e-6)


def test_feature_count_and_log_transform_count(actual_and_expected):
    assert sorted(NAMES) == sorted(actual_and_expected[1])
    assert (len(NAMES), sum(feature.log for feature in HISTOMICS)) == (40, 22)


def test_disc_features_match_closed_forms():
    values = compute_features(build_disc_mask(3200, 1000), NO_CELLS, CELL_TYPES)
    assert values["tumor_area_fraction"] == pytest.approx(np.pi / 3.2**2, rel=0.005)
    assert values["tumor_stroma_interface_density"] == pytest.approx(2 / 1.0, rel=0.01)
    assert values["tumor_front_fraction"] == pytest.approx(1 - 0.95**2, abs=0.015)
    assert values["tumor_region_solidity"] == pytest.approx(1, abs=0.01)
    assert values["largest_tumor_component_share"] == pytest.approx(1)
    assert (values["tumor_contact_fraction_stroma"], values["tumor_contact_fraction_normal"]) == (1, 0)


def test_one_lymphocyte_removes_200_um_disc_from_immune_desert():
    cell = pl.DataFrame({"x_um": [1603.0], "y_um": [1597.0], "cell_type": ["lymphocyte"]})
    values = compute_features(build_disc_mask(3200, 1000), cell, CELL_TYPES)
    assert values["immune_desert_fraction"] == pytest.approx(1 - 0.2**2, abs=0.001)


def test_three_cell_types_support_31_features(complex_slide):
    codes, cells = complex_slide
    cell_types = ["tumor", "lymphocyte", "fibroblast"]
    values = compute_features(codes, cells.filter(pl.col("cell_type").is_in(cell_types)), cell_types)
    missing = [name for name, value in values.items() if value is None]
    assert len(missing) == 9
    assert all(re.search("neutrophil|eosinophil|myeloid|mito|apopto|richness", name) for name in missing)


def test_no_cells_gives_zero_density_and_null_ratios():
    values = compute_features(build_disc_mask(), NO_CELLS, CELL_TYPES)
    assert (values["intratumoral_lymphocyte_density"], values["immune_desert_fraction"]) == (0, 1)
    for name in NAMES:
        if re.search("_ratio|tilt|enrichment|median|index|heterogeneity|richness|deep|depth|distance", name):
            assert values[name] is None, name


def test_without_tumour_only_stromal_features_have_values(complex_slide):
    values = compute_features(np.full((130, 150), Tissue.stroma, np.uint8), complex_slide[1], CELL_TYPES)
    assert {name for name, value in values.items() if value is not None} == {
        *(f"{name}_area_fraction" for name in ("tumor", "stroma", "normal_epithelium")),
        "stromal_lymphocyte_density",
        "fibroblast_density_stroma",
        "stromal_inflammatory_tilt",
        "fibroblast_lymphocyte_proximity_stroma",
        "stromal_cellularity_heterogeneity",
    }


def test_blank_slide_has_only_null_features(complex_slide):
    with pytest.warns(UserWarning, match="tissue"):
        assert set(compute_features(np.zeros((20, 20), np.uint8), complex_slide[1], CELL_TYPES).values()) == {None}


@pytest.mark.parametrize(("apoptosis_count", "expected"), [(9, None), (10, 21.0)])
def test_ratio_requires_ten_cells_and_is_finite(apoptosis_count, expected):
    cells = pl.DataFrame({"x_um": 800.0, "y_um": 800.0, "cell_type": ["apoptotic_body"] * apoptosis_count})
    assert compute_features(build_disc_mask(), cells, CELL_TYPES)["apoptosis_mitosis_ratio_tumor"] == expected


def test_feature_docs_match_definitions():
    script = runpy.run_path(Path(__file__).parents[3] / "docs" / "write_features.py")
    page = script["PAGE"].read_text(encoding="utf-8")
    assert page == script["refresh_page"](page), "docs/features.md is out of date: run `make docs`"
    assert script["refresh_page"](page.replace("`tumor_area_fraction` | fraction", "`stale` | unit")) == page


def test_reliability_is_lowest_required_score_or_null():
    (density,) = (feature for feature in HISTOMICS if feature.name == "intratumoral_lymphocyte_density")
    cells = group_scores_by_class(
        ["tumor", "lymphocyte"], {"a/lymphocyte_f1": 0.7, "b/lymphocyte_f1": 0.6, "a/tumor_f1": 0.1}
    )
    note = "lymphocyte cells, F1 0.60–0.70; tumor tissue, IoU"
    assert density.get_reliability(cells, {"tumor": [0.8]}) == (0.6, f"{note} 0.80")
    assert density.get_reliability(cells, {"tumor": []}) == (None, f"{note} not measured")
    assert density.get_reliability({}, {"tumor": [0.8]}) == (None, "the segmentation cannot tell lymphocyte")
