"""Imported segmentations, through the command line."""

import numpy as np
import polars as pl
import pytest
from PIL import Image

from histoatlas_assets.results.ome_zarr import read_labels
from histoatlas_core.features import HISTOMICS
from histoatlas_core.labels import CELL_TYPES
from tests.support.studies import build_disc_mask, create_imported_study, read_result, run_cli


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """One slide without an image, after a run."""
    study = create_imported_study(tmp_path_factory.mktemp("imported"), slides=1)
    run_cli("run", study, "--only", "features")
    return study


def test_imported_density_matches_direct_count(study):
    row = read_result(study, "features.parquet").row(0, named=True)
    cells = pl.read_csv(study / "imports" / "s0.csv").filter(cell_type="lymphocyte")
    in_tumor = (build_disc_mask()[(cells["y_um"] // 8).cast(int), (cells["x_um"] // 8).cast(int)] == 1).sum()
    assert row["intratumoral_lymphocyte_density"] == pytest.approx(in_tumor / ((build_disc_mask() == 1).sum() * 64e-6))
    tumor = read_result(study, "regions.parquet").filter(region="tumor").row(0, named=True)
    assert (tumor["lymphocyte"], tumor["neutrophil"]) == (in_tumor, None)


def test_unmeasurable_features_are_null_with_reason(study):
    row = read_result(study, "features.parquet").row(0, named=True)
    assert row["intratumoral_neutrophil_density"] is None
    reasons = dict(read_result(study, "null_features.parquet")["feature", "reason"].iter_rows())
    assert "cannot tell neutrophil" in reasons["intratumoral_neutrophil_density"]
    assert "no area_um2" in reasons["tumor_nuclear_area_median"]
    assert set(reasons) == {feature.name for feature in HISTOMICS if row[feature.name] is None}


def test_slide_without_image_has_mask_measures_and_null_image_qc(study):
    slide = read_result(study, "slides.parquet").row(0, named=True)
    assert (slide["status"], slide["growth_pattern"], slide["pen_fraction"]) == ("ok", "mass-forming", None)
    assert slide["tissue_area_mm2"] == pytest.approx(1.6**2)


def test_cell_type_present_on_any_slide_has_zero_density_on_others(tmp_path):
    study = create_imported_study(tmp_path, types=CELL_TYPES)
    path = study / "imports" / "s1.csv"
    pl.read_csv(path).filter(pl.col("cell_type") != "neutrophil").write_csv(path)
    run_cli("run", study, "--only", "features")
    first, second = read_result(study, "features.parquet")["intratumoral_neutrophil_density"]
    assert first > 0
    assert second == 0

    with (study / "histoatlas.toml").open("a") as file:
        file.write('[models]\ncell_types = ["tumor", "lymphocyte"]\n')
    run_cli("run", study, "--only", "features")
    assert read_result(study, "features.parquet")["intratumoral_neutrophil_density"].null_count() == 2


def test_finer_palette_mask_is_resampled_to_lattice(tmp_path):
    study = create_imported_study(tmp_path, slides=1)
    fine = Image.fromarray(build_disc_mask().repeat(4, 0).repeat(4, 1))
    fine.putpalette([255, 255, 255, 200, 0, 0, 0, 200, 0])
    fine.save(study / "imports" / "mask.png")
    (study / "slides.csv").write_text((study / "slides.csv").read_text().replace(",8", ",2"))
    run_cli("run", study, "--only", "tissue")
    (masks,) = study.glob("results/slides/*/masks.ome.zarr")
    np.testing.assert_array_equal(read_labels(masks, "tissue"), build_disc_mask())
    assert not (masks.parent / "cells.parquet").exists()


def test_invalid_import_fails_only_its_slide_with_reason(tmp_path):
    study = create_imported_study(tmp_path, slides=4)
    (study / "imports" / "s0.csv").write_text("x_um,y_um,cell_type\n1,2,osteoclast\n")
    (study / "imports" / "s1.csv").unlink()
    Image.fromarray(build_disc_mask() * 100).save(study / "imports" / "bright.png")
    manifest = study / "slides.csv"
    manifest.write_text(manifest.read_text().replace("s2.csv,imports/mask", "s2.csv,imports/bright"))
    output = run_cli("run", study, "--only", "features", status=1)
    slides = read_result(study, "slides.parquet")
    assert slides["status"].to_list() == ["failed", "failed", "failed", "ok"]
    for reason, expected in zip(slides["reason"], ["osteoclast", "s1.csv", "not a tissue code"], strict=False):
        assert expected in reason
        assert expected in output
    assert read_result(study, "features.parquet")["slide"].to_list() == ["s3.svs"]
