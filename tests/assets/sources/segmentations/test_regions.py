"""Regions of interest that restrict the analysis."""

import gzip
import json
import re

import numpy as np
import pytest

from histoatlas_assets.errors import SlideError
from histoatlas_assets.sources.segmentations.coordinates import CoordinateFrame
from histoatlas_assets.sources.segmentations.regions import read_region
from histoatlas_core.imaging.tiles import Box
from tests.support.slide_files import write_mrxs
from tests.support.studies import build_disc_mask, create_imported_study, read_result, run_cli, write_synthetic_slide

OUTER, HOLE = Box(32, 64, 320, 192), Box(96, 96, 160, 128)


def get_corners(box):
    return [(box.left, box.top), (box.right, box.top), (box.right, box.bottom), (box.left, box.bottom)]


def build_feature(*boxes, **properties):
    rings = [get_corners(box) + get_corners(box)[:1] for box in boxes]
    return {"type": "Feature", "geometry": {"type": "Polygon", "coordinates": rings}, "properties": properties}


def format_vertices(tag, points):
    return "".join(f'<{tag} Order="{order}" X="{x},0" Y="{y}"/>' for order, (x, y) in enumerate(points))


def build_asap_xml(*boxes):
    shapes = (
        f'<Annotation Type="Rectangle">{format_vertices("Coordinate", get_corners(box))}</Annotation>' for box in boxes
    )
    dot = f'<Annotation Type="Dot">{format_vertices("Coordinate", [(5, 5)])}</Annotation>'
    return f"<ASAP_Annotations><Annotations>{''.join(shapes)}{dot}</Annotations></ASAP_Annotations>"


def build_imagescope_xml(*shapes):
    regions = (
        f'<Region Type="{kind}" NegativeROA="{is_negative}">{format_vertices("Vertex", points)}</Region>'
        for kind, is_negative, points in shapes
    )
    return f"<Annotations><Annotation><Regions>{''.join(regions)}</Regions></Annotation></Annotations>"


def read_region_mask(tmp_path, text, scanned=(0, 0)):
    (tmp_path / "region").write_text(text, encoding="utf-8")
    return read_region(tmp_path / "region").to_lattice_mask((20, 30), CoordinateFrame((0.5, 0.5), scanned))


CELL = build_feature(Box(400, 200, 440, 240), objectType="cell")
DOCUMENTS = {
    "hole": json.dumps({"type": "FeatureCollection", "features": [build_feature(OUTER, HOLE), CELL]}),
    "ignored": "\ufeff" + json.dumps([build_feature(HOLE, classification={"name": "Ignore*"}), build_feature(OUTER)]),
    "one feature": json.dumps(build_feature(OUTER, HOLE)),
    "asap": build_asap_xml(Box(32, 64, 320, 96), Box(32, 128, 320, 192), Box(32, 64, 96, 192), Box(160, 64, 320, 192)),
    "imagescope": build_imagescope_xml(
        (0, 1, get_corners(HOLE)), (1, 0, get_corners(OUTER)), (4, 0, [(0, 0), (400, 300)])
    ),
}


@pytest.mark.parametrize("name", DOCUMENTS)
def test_each_format_produces_same_mask(tmp_path, name):
    expected = np.zeros((20, 30), bool)
    expected[4:12, 2:20], expected[6:8, 6:10] = True, False
    np.testing.assert_array_equal(read_region_mask(tmp_path, DOCUMENTS[name]), expected)
    moved = read_region_mask(tmp_path, DOCUMENTS[name], scanned=(48, 16))
    from_qupath = name not in ("asap", "imagescope")
    np.testing.assert_array_equal(moved, np.roll(expected, (1, 3), (0, 1)) if from_qupath else expected)


def test_ellipse_self_intersection_and_exclusion_only_regions(tmp_path):
    ellipse = read_region_mask(tmp_path, build_imagescope_xml((2, 0, [(480, 320), (0, 0)])))
    assert ellipse.mean() == pytest.approx(np.pi / 4, abs=0.02)
    bow_tie = read_region_mask(tmp_path, build_imagescope_xml((0, 0, [(0, 0), (480, 320), (480, 0), (0, 320)])))
    assert bow_tie.mean() == pytest.approx(0.5, abs=0.02)
    assert (~read_region_mask(tmp_path, build_imagescope_xml((0, 1, get_corners(HOLE))))).sum() == 8


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is not QuPath GeoJSON"),
        (DOCUMENTS["hole"][:90], "is not QuPath GeoJSON"),
        (DOCUMENTS["asap"][:90], "is not QuPath GeoJSON"),
        ("[1, 2]", "is not QuPath GeoJSON"),
        (json.dumps([CELL]), "no annotation with an area"),
        (build_asap_xml(), "no annotation with an area"),
        (build_asap_xml(Box(9000, 9000, 9900, 9900)), "does not overlap its slide"),
    ],
)
def test_invalid_annotation_error_names_cause(tmp_path, text, message):
    with pytest.raises(SlideError, match=message):
        read_region_mask(tmp_path, text)


def test_real_annotation_masks_match_polygon_areas(shared_data):
    paths = [path for name in ("asap*", "qupath*", "*areas.json") for path in (shared_data / "interop").glob(name)]
    assert len(paths) == 8
    for path in paths:
        region = read_region(path)
        mpp = 1 if "detection" in path.name or "Single" in path.name else 0.25  # small shapes need a finer lattice
        mask = region.to_lattice_mask((4000, 4000), CoordinateFrame((mpp, mpp)))
        assert mask.sum() * (8 / mpp) ** 2 == pytest.approx(region.included.area, rel=0.03), path.name
    path = shared_data / "interop" / "imagescope_TCGA-A7-A13E-01Z-00-DX1.xml.gz"
    stated = sum(float(area) for area in re.findall(rb' Area="([\d.]+)"', gzip.decompress(path.read_bytes())))
    region = read_region(path)
    assert (region.stated_mpp, region.included.area) == (0.2456, pytest.approx(stated, rel=0.05))


def test_region_restricts_imported_segmentations_and_invalidates_results(tmp_path):
    study = create_imported_study(tmp_path, slides=1, settings="[qc]\nmin_tissue_mm2 = 0.1")
    manifest = "slide,cells,tissue,tissue_mpp,region,mpp\ns0.svs,imports/s0.csv,imports/mask.png,8,r.xml,"
    (study / "slides.csv").write_text(manifest)
    (study / "r.xml").write_text(build_asap_xml(Box(0, 0, 3200, 6400)))
    assert "manifest's `mpp` column" in run_cli("run", study, "--only", "features", status=1)
    (study / "slides.csv").write_text(manifest + "0.25")
    x, y = np.loadtxt(study / "imports" / "s0.csv", delimiter=",", skiprows=1, usecols=(0, 1)).T
    for width_um in (800, 480):
        (study / "r.xml").write_text(build_asap_xml(Box(0, 0, 4 * width_um, 6400)))
        run_cli("run", study, "--only", "features")
        slide = read_result(study, "slides.parquet").row(0, named=True)
        assert slide["tissue_area_mm2"] == pytest.approx(1.6 * width_um / 1000)
        assert slide["n_cells"] == (x < width_um).sum()
        tumor = read_result(study, "regions.parquet").filter(region="tumor").row(0, named=True)
        in_tumor = build_disc_mask()[(y // 8).astype(int), (x // 8).astype(int)] == 1
        assert tumor["tumor"] + tumor["lymphocyte"] + tumor["fibroblast"] == (in_tumor & (x < width_um)).sum()


def test_region_on_mrxs_restricts_inference(tmp_path):
    section = write_synthetic_slide(tmp_path / "drawn.tiff", side_um=256)
    write_mrxs(tmp_path / "slides" / "a.mrxs", section.rgb[:512, :512], corner=(4, 2))
    (tmp_path / "r.geojson").write_text(json.dumps([build_feature(Box(128, 128, 256, 384))]))
    (tmp_path / "slides.csv").write_text("slide,region\na.mrxs,r.geojson\n")
    (tmp_path / "histoatlas.toml").write_text('[slides]\nmanifest = "slides.csv"\n[qc]\nmin_tissue_mm2 = 0.001\n')
    run_cli("run", tmp_path, "--only", "cells")
    slide = read_result(tmp_path, "slides.parquet").row(0, named=True)
    assert 0.5 < slide["tissue_area_mm2"] / (0.064 * 0.128) <= 1.0001
    cells = read_result(tmp_path, f"slides/{slide['key']}/cells.parquet")
    assert cells.height > 5
    assert cells["x_um"].is_between(320, 384).all()
    assert cells["y_um"].is_between(192, 320).all()
