"""The landscape and prognosis assets in a study."""

import json
import shutil

import numpy as np
import polars as pl
import pytest
import zarr
from PIL import Image
from safetensors.numpy import load_file, save_file

from histoatlas_assets.errors import InputError
from histoatlas_assets.sources.models.mini_patches import MINI_PATCH_MODEL_FILE
from histoatlas_assets.sources.models.registry import read_card
from histoatlas_assets.study.study import Study
from histoatlas_assets.study.validation import validate_study
from histoatlas_core.features.landscape import LANDSCAPE
from histoatlas_core.labels import Tissue
from tests.support.encoders import save_mini_patch_model
from tests.support.in_process_runner import update_asset
from tests.support.prognosis_cohorts import simulate_cohort
from tests.support.studies import (
    build_disc_mask,
    create_imported_study,
    get_recomputed_tasks,
    get_record_times,
    read_result,
    run_cli,
    write_synthetic_slide,
)

FAMILIES = '[features]\nfamilies = ["histomics", "landscape"]\n'
TABLES = '[tables]\nclinical = "clinical.csv"\nfeatures = "features.csv"\n[statistics]\nbootstraps = 50\n'


def open_maps(root, slide):
    key = read_result(root, "slides.parquet").filter(slide=slide)["key"].item()
    return zarr.open_group(root / "results" / "slides" / key / "landscape.ome.zarr", mode="r")


@pytest.fixture(scope="module")
def mapped_study(tmp_path_factory):
    """Two slides with the same mask. s1 has a region in the manifest."""
    root = create_imported_study(tmp_path_factory.mktemp("landscape"), settings=f"{FAMILIES}[qc]\nmin_tissue_mm2 = 0.1")
    mask = np.full((168, 224), Tissue.stroma, np.uint8)
    mask[:112, :112], mask[28:56, 56:70], mask[56:70, 28:56] = Tissue.tumor, Tissue.stroma, Tissue.tils
    Image.fromarray(mask).save(root / "imports" / "mask.png")
    for name in ("s0", "s1"):
        (root / "imports" / f"{name}.csv").write_text(
            "x_um,y_um,cell_type\n" + "700,30,lymphocyte\n701,38,lymphocyte\n"
        )
    (root / "region.geojson").write_text(
        '{"type": "Polygon", "coordinates": [[[0,0],[1792,0],[1792,448],[0,448],[0,0]]]}'
    )
    header, first, second = (root / "slides.csv").read_text().split()
    (root / "slides.csv").write_text(f"{header},region,mpp\n{first},,\n{second},region.geojson,1\n")
    update_asset(root, "features")
    return root


def test_maps_cover_the_tumour_or_the_manifest_region(mapped_study):
    root = mapped_study
    stored, expected = open_maps(root, "s0.svs"), np.full((3, 6, 8), np.nan)
    expected[:, :4, :4] = np.array([1, 0, 0])[:, None, None]
    expected[:, 1, 2], expected[:, 2, 1], expected[:, 0, 3] = (0.5, 0.5, 0), (0.5, 0, 0.5), (0.99, 0, 0.01)
    np.testing.assert_allclose(stored["0"][:], expected, atol=1e-6)
    ome = stored.attrs["ome"]
    assert ome["multiscales"][0]["datasets"][0]["coordinateTransformations"][0]["scale"] == [1, 224, 224]
    assert [channel["label"] for channel in ome["omero"]["channels"]] == ["tumor", "stroma", "immune"]
    assert 0 < stored.attrs["gini_neighbour_share"]["tumor"] < 1
    assert np.isfinite(open_maps(root, "s1.svs")["0"][0]).sum(axis=1).tolist() == [8, 8, 0, 0, 0, 0]


def test_landscape_features_match_the_mask(mapped_study):
    features = read_result(mapped_study, "features.parquet")
    assert features[[feature.name for feature in LANDSCAPE]].null_count().sum_horizontal().item() == 0
    assert features["tumor_stroma_ratio"].to_list() == pytest.approx([1499 / 1600, 749 / 1600])
    assert features["stromal_tils"][0] == pytest.approx(51 / 101)


def test_patch_size_recomputes_only_the_landscape(mapped_study, tmp_path):
    root = shutil.copytree(mapped_study, tmp_path / "study")
    before = get_record_times(root)
    (root / "histoatlas.toml").write_text((root / "histoatlas.toml").read_text() + "[landscape]\npatch_side = 5\n")
    update_asset(root, "features")
    assert {asset_name for asset_name, key in get_recomputed_tasks(root, before) if key != "study"} == {"landscape"}
    assert open_maps(root, "s0.svs")["0"].shape == (3, 12, 16)


def test_landscape_is_null_without_lymphocyte_class(tmp_path):
    root = create_imported_study(tmp_path, 1, settings=f'{FAMILIES}[models]\ncell_types = ["tumor", "fibroblast"]')
    update_asset(root, "features")
    reasons = read_result(root, "null_features.parquet").filter(pl.col("feature").is_in([f.name for f in LANDSCAPE]))
    assert reasons["reason"].to_list() == ["the segmentation cannot tell lymphocyte"] * 32
    assert np.isnan(open_maps(root, "s0.svs")["0"][:]).all()


def test_mini_patch_model_replaces_mask_and_nuclei(tmp_path):
    root = create_imported_study(
        tmp_path, settings=f'{FAMILIES}[qc]\nmin_tissue_mm2 = 0.01\n[landscape]\nmodel = "head"'
    )
    write_synthetic_slide(root / "slides" / "s0.tiff")
    (root / "slides.csv").write_text((root / "slides.csv").read_text().replace("s0.svs", "s0.tiff"))
    Image.fromarray(build_disc_mask(384, 140)).save(root / "imports" / "mask.png")
    (root / "imports" / "s0.csv").write_text("x_um,y_um,cell_type\n200,200,lymphocyte\n")
    with pytest.raises(InputError, match=r"There is no .*mini_patches\.safetensors"):
        validate_study(Study(root))

    path = save_mini_patch_model(root / "head") / MINI_PATCH_MODEL_FILE
    head, card = load_file(path), read_card(path)
    head["3.bias"][2] = 1000  # everything is immune
    save_file(head, path, {"card": json.dumps(card | {"classes": ["tumor", "stroma", *card["classes"][3:]]})})
    with pytest.raises(InputError, match="does not classify immune"):
        validate_study(Study(root))
    save_file(head, path, {"card": json.dumps(card)})
    update_asset(root, "features")
    assert read_result(root, "features.parquet")["immune_share_mean", "stromal_tils"].rows() == [(1, 1), (None, None)]
    reasons = read_result(root, "null_features.parquet").filter(feature="stromal_tils")
    assert reasons["slide", "reason"].rows() == [("s1.svs", "[landscape] model needs the slide's image")]


@pytest.fixture
def tables(tmp_path):
    patients, features = simulate_cohort(240, 3, seed=1, effect=1.3)
    row_index = pl.int_range(pl.len())
    patients.with_columns(
        cancer_type=pl.when(row_index < 180).then(pl.lit("COAD")).otherwise(pl.lit("READ")),
        hospital=pl.when(row_index < 50).then(pl.lit("North")).otherwise(pl.lit("South")),
    ).write_csv(tmp_path / "clinical.csv")
    patients.select("patient").hstack(features).write_csv(tmp_path / "features.csv")
    (tmp_path / "histoatlas.toml").write_text(TABLES)
    return tmp_path


def test_prognosis_stays_enabled_after_request_until_disabled(tables):
    update_asset(tables, "prognosis")
    assert not (tables / "results" / "prognosis").exists()
    run_cli("run", tables, "--only", "prognosis")
    metrics = read_result(tables, "prognosis/metrics")
    assert set(metrics["cancer_type", "family", "split"].rows()) == {
        (t, "ready_made", "test") for t in ("COAD", "READ")
    }
    assert set(metrics["target"]) == {"os", "n_stage", "m_stage"}
    assert metrics.filter(cancer_type="COAD", metric="c_index")["gain_low"].item() > 0
    clinical_tests = (
        read_result(tables, "prognosis/clinical").filter(cancer_type="COAD", target="n_stage").sort("q_value")
    )
    assert clinical_tests["feature", "n_tests_in_family"].row(0) == ("f0", 3)

    before = get_record_times(tables)
    update_asset(tables, "prognosis")
    assert not get_recomputed_tasks(tables, before)
    assert read_result(tables, "prognosis/metrics").equals(metrics)
    (tables / "histoatlas.toml").write_text(f"{TABLES}[prognosis]\nenabled = false\n")
    update_asset(tables, "prognosis")
    assert not list((tables / "results").glob("prognosis/*/*"))


@pytest.mark.parametrize(
    ("external", "members", "types"),
    [
        ('column = "hospital", value = "north"', range(50), {"COAD", "READ"}),
        ('column = "cancer_type", value = "TCGA-READ"', range(180, 240), {"COAD"}),
    ],
)
def test_external_cohort_is_scored_but_not_trained_on(tables, external, members, types):
    (tables / "histoatlas.toml").write_text(f'{TABLES}[prognosis]\ntargets = ["os"]\nexternal = {{ {external} }}\n')
    update_asset(tables, "prognosis")
    scores = read_result(tables, "prognosis/scores")
    assert scores["patient"].is_unique().all()
    assert set(scores["cancer_type"]) == types
    assert sorted(scores.filter(split="external")["patient"]) == [f"p{index:04}" for index in members]
    assert read_result(tables, "prognosis/metrics").filter(split="external", metric="c_index")["combined"].item() > 0.7


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ('external = { column = "hospitl", value = "North" }', "Did you mean 'hospital'"),
        ('external = { column = "hospital", value = "East" }', "Choose from 'North', 'South'"),
        ('external = { column = "cancer_type", value = "LUAD" }', "Choose from 'COAD', 'READ'"),
        ('targets = ["t_stage"]', "prognosis.targets.0"),
    ],
)
def test_invalid_prognosis_settings_are_rejected(tables, setting, message):
    (tables / "histoatlas.toml").write_text(f"{TABLES}[prognosis]\n{setting}\n")
    with pytest.raises(InputError, match=message):
        validate_study(Study(tables))
