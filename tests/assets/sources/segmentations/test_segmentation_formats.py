"""Import cells and annotations from the formats of other programs."""

import gzip
import json

import numpy as np
import polars as pl
import pytest
import shapely
from PIL import Image

from histoatlas_assets import api
from histoatlas_assets.assets.registry import ASSETS_BY_NAME
from histoatlas_assets.errors import InputError, SlideError
from histoatlas_assets.incremental.planner import Plan
from histoatlas_assets.sources.segmentations import cells as cell_files
from histoatlas_assets.sources.segmentations import documents
from histoatlas_assets.sources.segmentations.class_mapping import resolve_class_name
from histoatlas_assets.sources.segmentations.coordinates import CoordinateFrame
from histoatlas_assets.study.study import Study
from histoatlas_core.labels import CELL_TYPES, Tissue
from tests.support.segmentation_files import (
    CENTRES,
    NAMES,
    OUTLINES,
    TYPES,
    build_box,
    build_cellvit_document,
    build_feature,
    build_feature_collection,
    build_histoplus_document,
    build_hovernet_document,
    build_polygon,
    materialize_in_process,
    write_json,
)

FRAME = CoordinateFrame((0.25, 0.25), (40, 80), (1000, 600))
TYPE_MAPPING = {"1": "tumor", "2": "lymphocyte", "3": "fibroblast"}
PAIRS = list(zip(OUTLINES, NAMES, strict=True))
DETECTIONS = [build_feature(build_polygon(outline), name, "detection") for outline, name in PAIRS]
LANDMARK, OUTER = (
    build_feature({"type": "Point", "coordinates": [5, 5]}),
    build_feature(build_box(0, 0, 900, 500), "Tumor"),
)


def build_class_annotation(outline, name):
    return build_feature({"type": "MultiPolygon", "coordinates": [build_polygon(outline)["coordinates"]]}, name)


def build_legacy_qupath_feature(outline, name):
    properties = {"classification": {"name": f"{name}: Positive"}, "measurements": [{"value": float("nan")}]}
    return {
        "type": "Feature",
        "id": "PathDetectionObject",
        "geometry": build_polygon(outline),
        "properties": properties,
    }


FROM_LEVEL_CORNER = {
    "histoplus": build_histoplus_document(10, 1),
    "histoplus, one level lower": build_histoplus_document(9, 2),
    "hovernet tile": build_hovernet_document(),
    "hovernet slide": build_hovernet_document(40),
    "hovernet slide at 20x": build_hovernet_document(20, 2),
}
FROM_SCANNED_CORNER = {
    "cellvit": {"type_map": dict(enumerate(NAMES, start=1)), "cells": build_cellvit_document()},
    "cellvit, first version": {
        "cells": build_cellvit_document(),
        "type_map": {name: n for n, name in enumerate(NAMES, start=1)},
    },
    "cellvit geojson": [LANDMARK, OUTER, *(build_class_annotation(*pair) for pair in PAIRS)],
    "qupath": build_feature_collection(OUTER, build_feature(build_box(0, 0, 9, 9), "Stroma"), *DETECTIONS, LANDMARK),
    "qupath 0.2": [build_legacy_qupath_feature(*pair) for pair in PAIRS],
    "qupath cells": [
        build_feature(build_box(0, 0, 90, 90), name, "cell", nucleusGeometry=build_polygon(outline))
        for outline, name in PAIRS
    ],
}


def read_document(tmp_path, content, frame=FRAME, types=TYPE_MAPPING, mpp=None):
    return pl.concat(cell_files.read_cells(write_json(tmp_path / "cells", content), frame, types, mpp))


@pytest.mark.parametrize("name", FROM_LEVEL_CORNER | FROM_SCANNED_CORNER)
def test_every_format_produces_same_nuclei(tmp_path, monkeypatch, name):
    monkeypatch.setattr(cell_files, "_BATCH_CELLS", 2)
    cells = read_document(tmp_path, (FROM_LEVEL_CORNER | FROM_SCANNED_CORNER)[name])
    corner = FRAME.scanned_corner_px if name in FROM_SCANNED_CORNER else 0
    np.testing.assert_allclose(cells["x_um", "y_um"], (CENTRES + corner) / 4)
    assert cells["cell_type"].to_list() == TYPES
    np.testing.assert_allclose(cells["area_um2"], [18, 16, 16])
    np.testing.assert_allclose(cells["eccentricity"], np.sqrt([3 / 4, 0, 15 / 16]), atol=1e-6)
    assert cells["outline"][0].struct.unnest().rows() == [(-3, -1.5), (3, -1.5), (3, 1.5), (-3, 1.5)]


def test_gzip_and_byte_order_mark_are_supported(tmp_path, monkeypatch):
    monkeypatch.setattr(documents, "_CHUNK_BYTES", 37)
    text = b"\xef\xbb\xbf\r\n" + json.dumps(FROM_SCANNED_CORNER["qupath 0.2"], indent=1).encode()
    (tmp_path / "cells.json.gz").write_bytes(gzip.compress(text))
    assert api.read_cells(tmp_path / "cells.json.gz", mpp=0.25).equals(
        read_document(tmp_path, DETECTIONS, CoordinateFrame((0.25, 0.25)))
    )


def test_non_nuclear_outline_has_position_but_no_shape(tmp_path):
    pieces = {
        "type": "MultiPolygon",
        "coordinates": [build_box(0, 0, 2, 2)["coordinates"], build_box(2, 2, 10, 10)["coordinates"]],
    }
    shapes = [build_box(0, 0, 40, 40), build_polygon([(4, 4)]), build_polygon([(0, 0), (4, 4), (8, 8)]), pieces]
    kinds = ["cell", "detection", "detection", "detection"]
    cells = read_document(
        tmp_path,
        [build_feature(*row) for row in zip(shapes, ["Tumor"] * 4, kinds, strict=True)],
        CoordinateFrame((1, 1)),
    )
    assert cells["area_um2"].to_list() == [None, None, None, 64]
    np.testing.assert_allclose(cells["x_um"], [20, 4, 3, 6])


def test_user_mapping_takes_precedence_and_preserves_signs():
    class_mapping = {"CD8+": "lymphocyte", "cd8-": "other", "Epithelial": "tumor"}
    names = ["cd8+", "CD8-", "epithelial", "Tumour cells", "Stroma: 2+", "Stroma: Lymphocyte", "Non-tumor"]
    expected = ["lymphocyte", "other", "tumor", "tumor", "fibroblast", None, None]
    assert [resolve_class_name("cells", name, class_mapping) for name in names] == expected
    assert [resolve_class_name("cells", name, {}) for name in CELL_TYPES] == list(CELL_TYPES)
    assert [resolve_class_name("tissue", code.name, {}) for code in Tissue] == list(Tissue.__members__)


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (build_hovernet_document(), {"types": {"1": "tumor"}}, r"not mapped: '2' \(1\), '3' \(1\).*\[imports.cells\]"),
        ([build_feature(build_box(0, 0, 9, 9), None, "detection")], {}, "not mapped: 'unclassified'"),
        (build_hovernet_document(), {"frame": CoordinateFrame()}, "manifest's `mpp` column"),
        (build_hovernet_document(40), {"frame": CoordinateFrame((0.35, 0.35))}, "`cells_mpp`"),
        (build_histoplus_document(10, 1), {"frame": CoordinateFrame((0.25, 0.25))}, "size of its slide is unknown"),
        (build_histoplus_document(11, 1), {}, "too small"),
        (build_hovernet_document(), {"mpp": 1}, "3 of 3 cells lie beyond"),
        ([OUTER], {}, "too large for nuclei"),
        ({"0": ["nolabe"]}, {}, "is not JSON of HistoPLUS"),
        ({"nuc": {"1": {"centroid": [1, float("nan")]}}}, {}, "is not JSON of HistoPLUS"),
        ({"nuc": {"1": {"centroid": [1, float("inf")]}}}, {}, "metres from the slide"),
    ],
)
def test_invalid_file_error_names_cause(tmp_path, content, options, message):
    with pytest.raises(SlideError, match=message):
        read_document(tmp_path, content, **options)


def test_table_coordinates_are_checked_against_slide_bounds(tmp_path):
    (path := tmp_path / "cells.csv").write_text("X (px),Y (px),cell_type\n900,500,tumor\n")
    assert pl.concat(cell_files.read_cells(path, FRAME, {})).row(0)[:2] == (225, 125)
    path.write_text("x_um,y_um,cell_type\n900,500,tumor\n")
    with pytest.raises(SlideError, match="1 of 1 cells lie beyond"):
        list(cell_files.read_cells(path, FRAME, {}))


def test_truncated_file_raises_before_first_batch(tmp_path):
    (tmp_path / "cut.json").write_text(json.dumps(build_hovernet_document())[:-2])
    with pytest.raises(SlideError, match="incomplete"):
        next(cell_files.read_cells(tmp_path / "cut.json", FRAME, TYPE_MAPPING))


def test_annotations_are_rasterized_with_smaller_on_top(tmp_path):
    annotations = [
        build_feature(build_box(16, 16, 48, 48), "Necrosis"),
        build_feature(build_box(0, 0, 160, 160), "Region*"),
        build_feature(build_box(0, 0, 80, 80), "Tumor"),
        build_feature(build_box(0, 0, 160, 80), "desmoplasia"),
        build_feature(build_box(0, 72, 320, 160), "Ignore*"),
        build_feature(build_box(0, 0, 8, 8), "Stroma", "detection"),
    ]
    path = write_json(tmp_path / "tissue.geojson", build_feature_collection(*annotations))
    with pytest.raises(SlideError, match=r"'desmoplasia' \(1\).*\[imports.tissue\]"):
        api.read_tissue(path, mpp=1)
    tissue = api.read_tissue(path, mpp=1, classes={"desmoplasia": "stroma"})
    expected = np.zeros((20, 40), np.uint8)
    expected[:10, :20], expected[:10, :10], expected[2:6, 2:6], expected[9:] = 2, 1, 3, 7
    np.testing.assert_array_equal(tissue.codes, expected)
    assert tissue.classes == ["tumor", "stroma", "necrosis", "junk"]


def test_cells_are_recomputed_when_mpp_or_class_mapping_changes(tmp_path):
    def write_study_files(mpp, fibroblasts):
        manifest = f"slide,cells,tissue,tissue_mpp,mpp\na.svs,a.json,mask.png,{mpp * 20},{mpp}\n"
        (tmp_path / "slides.csv").write_text(manifest)
        settings = f'[slides]\nmanifest = "slides.csv"\n[imports.cells]\nFibroblasts = "{fibroblasts}"\n'
        (tmp_path / "histoatlas.toml").write_text(settings)

    write_json(tmp_path / "a.json", build_histoplus_document(9, 2))
    Image.fromarray(np.ones((30, 50), np.uint8)).save(tmp_path / "mask.png")
    for mpp, fibroblasts in ((0.25, "fibroblast"), (0.5, "fibroblast"), (0.5, "other")):
        write_study_files(mpp, fibroblasts)
        assert Plan(Study(tmp_path)).list_tasks(ASSETS_BY_NAME["cells"])[0].is_pending
        materialize_in_process(tmp_path, "cells")
        cells = api.open_study(tmp_path).cells("a")
        np.testing.assert_allclose(cells["x_um", "y_um"], CENTRES * mpp)
        assert cells["cell_type"][2] == fibroblasts
    write_study_files(0.5, "fibrblast")
    with pytest.raises(InputError, match="choose from tumor"):
        Study(tmp_path)


@pytest.mark.parametrize(
    ("name", "count", "with_shapes"),
    [
        ("hovernet_lung_tile_a.json", 174, 174),
        ("hovernet_lung_tile_b.json", 670, 670),
        ("cellvitpp_JP2K-33003-2_cell_detection.geojson", 37_927, 0),
        ("qupath_Single_cells.geojson", 121, 0),
        ("qupath_cellpose_detections.geojson", 217, 217),
        ("cellseg_test_cells.json", 360, 360),
        ("imagescope_TCGA-21-5786-01Z-00-DX1.xml.gz", 440, 440),
    ],
)
def test_real_files_have_expected_cell_counts(shared_data, name, count, with_shapes):
    cells = api.read_cells(shared_data / "interop" / name, mpp=0.25, classes={"*": "other"})
    assert (cells.height, cells["area_um2"].count()) == (count, with_shapes)


def test_real_hovernet_centroids_and_areas_match_file(shared_data):
    path = shared_data / "interop" / "hovernet_lung_tile_b.json"
    nuclei = json.loads(path.read_text())["nuc"].values()
    cells = api.read_cells(path, mpp=0.5, classes={0: "other", 1: "lymphocyte", 2: "tumor"})
    errors_px = np.hypot(*(cells["x_um", "y_um"].to_numpy() * 2 - [nucleus["centroid"] for nucleus in nuclei]).T)
    assert np.median(errors_px) < 0.2
    np.testing.assert_allclose(cells["area_um2"], [shapely.Polygon(nucleus["contour"]).area / 4 for nucleus in nuclei])
    assert (cells["cell_type"] == "tumor").to_list() == [nucleus["type"] == 2 for nucleus in nuclei]


def test_real_outlines_align_with_dark_nuclei(shared_data):
    name = "TCGA-A7-A13E-01Z-00-DX1"
    image = shared_data / "slides" / "he_crops" / f"{name}.tif"
    outlines = shared_data / "interop" / f"imagescope_{name}.xml.gz"
    cells = api.read_cells(outlines, slide=image, mpp=0.2456, classes={"unclassified": "tumor"})
    x, y = (cells["x_um", "y_um"].to_numpy() / 0.2456).astype(int).clip(0, 999).T
    with Image.open(image) as pixels:
        red = np.asarray(pixels)[..., 0]
    assert red[y, x].mean() < red[x, y].mean() - 40
