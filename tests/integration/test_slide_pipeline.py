"""Slide files to features, through the command line and the embedded models."""

import dagster as dg
import numpy as np
import polars as pl
import pytest
import zarr

from histoatlas_assets.demo.pyramid import write_pyramid
from histoatlas_assets.orchestration.instance import open_instance
from histoatlas_core.features import HISTOMICS
from histoatlas_core.labels import Tissue
from histoatlas_core.training.metrics import match_points
from tests.support.studies import get_recomputed_tasks, get_record_times, read_result, run_cli, write_synthetic_slide


@pytest.fixture(scope="module")
def finished_run(tmp_path_factory):
    """A good slide, a copy with a stroke of ink, a blank one and a broken one, after one run."""
    study = tmp_path_factory.mktemp("study")
    section = write_synthetic_slide(study / "slides" / "LUAD" / "good.tiff", side_um=640)
    inked = section.rgb.copy()
    inked[:, 520:720] = inked[:, 520:720] * np.array([0.15, 0.6, 0.45])
    write_pyramid(study / "slides" / "LUAD" / "inked.tiff", inked, 0.5)
    write_pyramid(study / "slides" / "LUAD" / "blank.tiff", np.full_like(inked, 244), 0.5)
    (study / "slides" / "LUAD" / "broken.svs").write_bytes(b"not a slide")
    (study / "histoatlas.toml").write_text("[qc]\nmin_tissue_mm2 = 0.1\nmax_pen_fraction = 0.5\n")
    output = run_cli("run", study, status=1)
    slides = {row["patient"]: row for row in read_result(study, "slides.parquet").to_dicts()}
    return study, section, slides, output


def test_unreadable_slide_does_not_fail_other_slides(finished_run):
    study, _, slides, output = finished_run
    statuses = {name: row["status"] for name, row in slides.items()}
    assert statuses == {"blank": "excluded", "broken": "failed", "good": "ok", "inked": "ok"}
    assert "unreadable or incomplete" in slides["broken"]["reason"].lower()
    assert slides["broken"]["reason"] in output
    assert "Traceback" not in output
    assert "no viable tissue" in slides["blank"]["reason"]
    assert read_result(study, "features.parquet")["slide"].to_list() == ["LUAD/good.tiff", "LUAD/inked.tiff"]
    assert "broken.svs" in run_cli("status", study)


def test_second_run_recomputes_nothing(finished_run):
    study = finished_run[0]
    before = get_record_times(study)
    run_cli("run", study, status=1)
    assert {key for _, key in get_recomputed_tasks(study, before) if "broken" not in key} == set()


def test_cells_and_features_match_ground_truth(finished_run):
    study, section, slides, _ = finished_run
    cells = read_result(study, f"slides/{slides['good']['key']}/cells.parquet")
    matches, _ = match_points(cells["x_um", "y_um"].to_numpy(), section.cells["x_um", "y_um"].to_numpy(), 2)
    assert len(matches) > 0.95 * max(cells.height, section.cells.height)
    features = read_result(study, "features.parquet").row(0, named=True)
    assert (features["patient"], features["cancer_type"]) == ("good", "LUAD")
    assert features["tumor_area_fraction"] == pytest.approx(0.5, abs=0.08)
    assert sum(features[feature.name] is not None for feature in HISTOMICS) == 31


def test_inked_area_is_excluded_from_cells_and_tissue(finished_run):
    study, _, slides, _ = finished_run
    slide_directory = study / "results" / "slides" / slides["inked"]["key"]
    assert pl.read_parquet(slide_directory / "cells.parquet").filter(pl.col("x_um").is_between(280, 330)).is_empty()
    assert (zarr.open_array(slide_directory / "masks.ome.zarr/labels/tissue/0")[10:70, 35:41] == Tissue.junk).all()
    assert slides["inked"]["tissue_area_mm2"] < 0.92 * slides["good"]["tissue_area_mm2"]
    assert slides["inked"]["pen_fraction"] > slides["good"]["pen_fraction"] == 0


def test_masks_are_ome_zarr_on_the_lattice(finished_run):
    study, _, slides, _ = finished_run
    image = zarr.open_group(study / "results" / "slides" / slides["good"]["key"] / "masks.ome.zarr", mode="r")
    assert image["0"].shape == (3, 80, 80)
    assert image["labels"].attrs["ome"] == {"version": "0.5", "labels": ["tissue", "bands", "out_of_domain"]}
    for name in ("tissue", "bands"):
        labels = image[f"labels/{name}"]
        (multiscale,) = labels.attrs["ome"]["multiscales"]
        assert multiscale["datasets"][0]["coordinateTransformations"] == [{"type": "scale", "scale": [8, 8]}]
        assert labels["0"].metadata.dimension_names == tuple(axis["name"] for axis in multiscale["axes"]) == ("y", "x")
        listed = {entry["label-value"] for entry in labels.attrs["ome"]["image-label"]["properties"]}
        assert {1, 2} <= set(np.unique(labels["0"][:])) <= listed


def test_materializations_have_overlay_and_measures(finished_run):
    study, _, slides, _ = finished_run
    with open_instance(study / ".dagster") as instance:

        def get_metadata(asset):
            records_filter = dg.AssetRecordsFilter(dg.AssetKey(asset), asset_partitions=[slides["good"]["key"]])
            return instance.fetch_materializations(records_filter, limit=1).records[0].asset_materialization.metadata

        assert all("data:image/" in get_metadata(asset)["overlay"].value for asset in ("tissue_mask", "cells", "bands"))
        assert get_metadata("cells")["n_cells"].value == slides["good"]["n_cells"]
        assert get_metadata("slide_features")["intratumoral_lymphocyte_density"].value > 0


def test_real_slides_give_plausible_area_and_cell_density(shared_data, tmp_path):
    (tmp_path / "slides").mkdir()
    for name in ("CMU-1-Small-Region.svs", "tcga-cr-7395-01a-01-ts1.svs"):
        (tmp_path / "slides" / name).symlink_to(shared_data / "slides" / "formats" / name)
    (tmp_path / "histoatlas.toml").write_text("[slides]\nmpp = 0.5\n[qc]\nmin_tissue_mm2 = 0.1\n")
    run_cli("run", tmp_path, "--only", "features")
    slides = read_result(tmp_path, "slides.parquet")
    assert slides["status"].to_list() == ["ok", "ok"]
    assert slides["mpp"].to_list() == pytest.approx([0.499, 0.5])
    assert slides["tissue_area_mm2"].to_list() == pytest.approx([0.6, 2.5], rel=0.15)
    assert (slides["n_cells"] / slides["tissue_area_mm2"]).is_between(1000, 15_000).all()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("[qc]\nmin_tisue_mm2 = 1", "Did you mean 'min_tissue_mm2'?"),
        ("[slide]\nmpp = 0.5", "Did you mean 'slides'?"),
        ("[slides]\nmpp = 1000", "slides.mpp"),
        ('[slides]\nfolder = "elsewhere"', "elsewhere"),
        ('[models]\ncells = "nothing"', "nothing"),
        ("[bands]\nnear_um = 300", "near_um must be less than far_um"),
        ("[qc", "TOML"),
    ],
)
def test_invalid_settings_write_no_results(tmp_path, settings, message):
    (tmp_path / "slides").mkdir()
    (tmp_path / "slides" / "a.svs").write_bytes(b"")
    (tmp_path / "histoatlas.toml").write_text(settings)
    assert message in run_cli("run", tmp_path, status=2)
    assert not (tmp_path / "results").exists()
