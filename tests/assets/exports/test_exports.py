"""The files of `histoatlas export`, read back with other libraries."""

import csv
import json
import shutil

import geopandas
import numpy as np
import openpyxl
import polars as pl
import pytest
import shapely
import xlsxwriter
import zarr
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from ome_zarr_models.v05 import Image, ImageLabel
from pyarrow.parquet import read_metadata

from histoatlas_assets import api
from histoatlas_assets.exports import geometry, qupath, spreadsheets
from histoatlas_assets.results.ome_zarr import read_labels, write_labels, write_overview
from histoatlas_assets.sources.segmentations.coordinates import PixelTransform
from histoatlas_core.imaging.polygons import rasterize_polygon, trace_labels
from histoatlas_core.labels import TISSUE_COLORS
from histoatlas_core.segmentation.nuclei.cell_table import CELL_SCHEMA
from tests.support.segmentation_files import (
    OUTLINES,
    TYPES,
    build_box,
    build_feature,
    build_feature_collection,
    build_polygon,
    materialize_in_process,
    write_json,
)
from tests.support.slide_files import write_mrxs
from tests.support.studies import create_imported_study, read_result, run_cli, write_synthetic_slide

FORMULA = '=HYPERLINK("x")'


def read_geojson_features(path):
    return json.loads(path.read_text(), parse_constant=pytest.fail)["features"]


def parse_geometries(features):
    return np.array([shapely.geometry.shape(feature["geometry"]) for feature in features])


@pytest.fixture(scope="module")
def exported_study(tmp_path_factory):
    """An MRXS whose scan starts 512 × 256 px from the corner, with QuPath's cells and annotations."""
    root = tmp_path_factory.mktemp("scanned")
    write_mrxs(
        root / "slides" / "a.mrxs",
        write_synthetic_slide(root / "drawn.tiff", side_um=256).rgb[:512, :512],
        corner=(4, 2),
    )
    nuclei = [
        build_feature(build_polygon(outline / 2), name, "detection")
        for outline, name in zip(OUTLINES, TYPES, strict=True)
    ]
    write_json(
        root / "cells.geojson", [*nuclei, build_feature({"type": "Point", "coordinates": [9, 9]}, "other", "detection")]
    )
    write_json(
        root / "tissue.geojson",
        [build_feature(build_box(0, 0, 512, 512), "Stroma"), build_feature(build_box(64, 64, 320, 448), "Tumor")],
    )
    (root / "slides.csv").write_text("slide,cells,tissue\na.mrxs,cells.geojson,tissue.geojson\n")
    settings = '[slides]\nmanifest = "slides.csv"\n[qc]\nmin_tissue_mm2 = 0.001\nartefacts = false\n'
    (root / "histoatlas.toml").write_text(settings)
    materialize_in_process(root, "features")
    run_cli("export", root, "--format", "geojson,geoparquet")
    return root, next((root / "exports" / "slides").iterdir())


@pytest.fixture(scope="module")
def imported_study(tmp_path_factory):
    root = create_imported_study(tmp_path_factory.mktemp("tabled"))
    rows = (root / "slides.csv").read_text().splitlines()
    with (root / "slides.csv").open("w", newline="", encoding="utf-8") as file:
        sites = ["site", FORMULA, "Zürich, 007"]
        csv.writer(file).writerows([*row.split(","), site] for row, site in zip(rows, sites, strict=True))
    materialize_in_process(root, "features")
    return root


def test_geojson_uses_qupath_pixels_and_round_trips(exported_study):
    root, exported = exported_study
    features, results = read_geojson_features(exported / "cells.geojson"), api.open_study(root)
    assert shapely.equals(parse_geometries(features)[:3], shapely.polygons(OUTLINES / 2)).all()
    assert [feature["properties"]["objectType"] for feature in features] == ["detection"] * 4
    assert features[0]["properties"]["classification"] == {"name": "tumor", "color": [213, 94, 0]}
    assert (features[0]["properties"]["measurements"]["area_um2"], features[3]["properties"]["measurements"]) == (
        18,
        {},
    )
    assert results.cells("a").row(0)[:2] == ((512 + 50) / 2, (256 + 150) / 2)
    slide = root / "slides" / "a.mrxs"
    assert api.read_cells(exported / "cells.geojson", slide=slide).equals(results.cells("a"))
    reimported, stored = api.read_tissue(exported / "tissue.geojson", slide=slide).codes, results.tissue("a").codes
    np.testing.assert_array_equal(reimported, stored[:48, :64])
    assert parse_geometries(read_geojson_features(exported / "tissue.geojson"))[0].equals(shapely.box(64, 64, 320, 448))
    bands = {
        feature["properties"]["classification"]["name"] for feature in read_geojson_features(exported / "bands.geojson")
    }
    assert bands == {"core", "front", "near", "far"}


def test_geoparquet_opens_in_geopandas_and_round_trips(exported_study):
    root, exported = exported_study
    cells, stored = geopandas.read_parquet(exported / "cells.geo.parquet"), api.open_study(root).cells("a")
    geo = json.loads(read_metadata(exported / "cells.geo.parquet").metadata[b"geo"])
    assert geo["version"] == "1.1.0"
    assert geo["columns"]["geometry"] == {"encoding": "WKB", "geometry_types": ["Point", "Polygon"], "crs": None}
    assert cells.crs is None
    np.testing.assert_allclose(cells.area, stored["area_um2"].fill_null(0))
    np.testing.assert_allclose(cells.centroid.get_coordinates(), stored["x_um", "y_um"])
    assert api.read_cells(exported / "cells.geo.parquet").drop("outline").equals(stored.drop("outline"))
    tissue = geopandas.read_parquet(exported / "tissue.geo.parquet")
    assert dict(zip(tissue["name"], tissue.area, strict=True)) == {"tumor": 128 * 192, "stroma": 256**2 - 128 * 192}


def test_region_and_box_filter_the_export(exported_study, tmp_path):
    root, _ = exported_study
    region = write_json(
        tmp_path / "part.geojson", build_feature_collection(build_feature(build_box(20, 100, 300, 300)))
    )
    for index, option in enumerate((["--region", region], ["--box", "266,178,406,278"])):
        run_cli("export", root, "--slide", "a", "--out", tmp_path / str(index), *option)
        cells, tissue = (
            read_geojson_features(next(tmp_path.glob(f"{index}/slides/*/{name}-*"))) for name in ("cells", "tissue")
        )
        assert [feature["properties"]["classification"]["name"] for feature in cells] == ["tumor", "fibroblast"]
        assert shapely.union_all(parse_geometries(tissue)).equals(shapely.box(20, 100, 300, 300))
    run_cli("export", root, "--box", "1,1,2,2", "--format", "geojson,geoparquet", "--out", tmp_path / "glass")
    assert [read_geojson_features(path) for path in tmp_path.glob("glass/slides/*/*.geojson")] == [[]] * 3
    assert [len(geopandas.read_parquet(path)) for path in tmp_path.glob("glass/slides/*/*.parquet")] == [0] * 3


@given(st.lists(st.lists(st.tuples(*[st.integers(-3, 3)] * 2), min_size=3, max_size=9), min_size=1, max_size=4))
def test_any_outline_is_written_as_valid_polygons(outlines):
    rows = [
        {"x_um": 9.0, "y_um": 9.0, "cell_type": "other", "area_um2": float("nan")}
        | {"outline": [{"dx_um": x / 16, "dy_um": y / 16} for x, y in outline]}
        for outline in outlines
    ]
    cells = pl.DataFrame(rows, CELL_SCHEMA)
    (text,) = qupath._serialize_detections([cells], PixelTransform(0.2527, 0.2527))
    written = parse_geometries(json.loads(f"[{text}]", parse_constant=pytest.fail))
    assert shapely.equals(written, geometry.build_cell_geometries(cells, PixelTransform(0.2527, 0.2527))).all()
    assert shapely.is_valid(written).all()
    assert (shapely.area(written) > 0).all()


@given(
    arrays(np.uint8, array_shapes(min_dims=2, max_dims=2, max_side=9), elements=st.integers(0, 2), fill=st.nothing())
)
def test_traced_labels_are_valid_and_rasterize_to_same_pixels(labels):
    painted = np.zeros_like(labels)
    for code, area in trace_labels(labels).items():
        assert (area.is_valid, area.area) == (True, (labels == code).sum() * 64)
        rasterize_polygon(painted, area, code)
    np.testing.assert_array_equal(painted, labels)


def test_table_export_preserves_values_and_escapes_formulas(imported_study, tmp_path):
    run_cli("export", imported_study, "--out", tmp_path)
    workbook, features = (
        openpyxl.load_workbook(tmp_path / "results.xlsx"),
        read_result(imported_study, "features.parquet"),
    )
    assert set(workbook.sheetnames) == {path.stem for path in tmp_path.glob("tables/*")} >= {"slides", "features"}
    assert [(cell.value, cell.data_type) for cell in workbook["slides"]["E"][1:]] == [
        (FORMULA, "s"),
        ("Zürich, 007", "s"),
    ]
    header, *rows = workbook["features"].values
    assert (list(header), rows) == (features.columns, [pytest.approx(row) for row in features.rows()])
    assert pl.read_csv(tmp_path / "tables" / "features.csv", schema=features.schema).equals(features)
    with (tmp_path / "tables" / "slides.csv").open(encoding="utf-8-sig") as file:
        assert [row["site"] for row in csv.DictReader(file)] == [f"'{FORMULA}", "Zürich, 007"]


def test_excel_export_splits_oversized_table(tmp_path, monkeypatch):
    monkeypatch.setattr(spreadsheets, "MAX_SHEET_ROWS", 3)
    monkeypatch.setattr(spreadsheets, "MAX_SHEET_COLUMNS", 3)
    table = pl.LazyFrame(
        {"@id": ["<r>a</r>", "b", "c"], "x": [np.inf, np.nan, 1e-300], "y": [[1, 2], [], None], "z": 4}
    )
    long = pl.LazyFrame({"text": ["ab" * 20_000]})
    spreadsheets.write_excel([("a/" * 20, table), ("long", long)], tmp_path / "a.xlsx")
    *sheets, last = ([*sheet.values] for sheet in openpyxl.load_workbook(tmp_path / "a.xlsx"))
    assert sheets == [
        [("@id", "x", "y"), ("<r>a</r>", "inf", "1; 2"), ("b", None, "")],
        [("@id", "z"), ("<r>a</r>", 4), ("b", 4)],
        [("@id", "x", "y"), ("c", 1e-300, None)],
        [("@id", "z"), ("c", 4)],
    ]
    assert "".join(last[1]) == "ab" * 20_000


def test_excel_rows_match_xlsxwriter(tmp_path, monkeypatch):
    monkeypatch.setattr(spreadsheets, "_BATCH_CELLS", 9)
    texts = [" a ", "<&>\"'", "=1+1", "a\nb\tc", "a\rb\x01", "_x0041_", "007", "µ😀", None]
    columns = {"text": texts, "^a.*$": np.arange(9) - 4, "*": np.arange(9) > 4, "<r>x</r>": [-1e-300, 0.25, 3e20] * 3}
    spreadsheets.write_excel([("a", pl.LazyFrame(columns))], tmp_path / "ours.xlsx")
    with xlsxwriter.Workbook(
        tmp_path / "theirs.xlsx", {"constant_memory": True, "strings_to_formulas": False}
    ) as workbook:
        sheet = workbook.add_worksheet()
        for index, row in enumerate(pl.DataFrame(columns).rows()):
            sheet.write_row(index, 0, row)
    actual, expected = (
        [*openpyxl.load_workbook(tmp_path / f"{name}.xlsx", read_only=True).active.values]
        for name in ("ours", "theirs")
    )
    assert actual == [tuple(columns), *expected]


def test_export_replaces_only_unedited_files_with_current_results(imported_study, tmp_path):
    root = shutil.copytree(imported_study, tmp_path / "study")
    for _ in range(2):
        run_cli("export", root, "--format", "csv,geoparquet")
    edited = root / "exports" / "tables" / "slides.csv"
    edited.write_text("my notes")
    assert "has been edited" in run_cli("export", root, status=2)
    assert (edited.read_text(), (root / "exports" / "results.xlsx").exists()) == ("my notes", False)
    edited.unlink()

    (root / "histoatlas.toml").write_text('[slides]\nmanifest = "slides.csv"\n[models]\ncell_types = ["tumor"]\n')
    assert "has no current results" in run_cli("export", root, status=2)
    materialize_in_process(root, "features")
    with (root / "histoatlas.toml").open("a") as file:
        file.write('[tables]\nfeatures = "exports/tables/features.csv"\n')
    assert "features is stale" in run_cli("export", root, "--format", "csv", status=1)
    assert {path.name for path in edited.parent.iterdir()} == {"slides.csv", "features.csv"}

    cells = next(root.glob("exports/slides/s0*/cells.geo.parquet")).relative_to(root)
    (root / "slides.csv").write_text((root / "slides.csv").read_text().replace("imports/s1.csv", str(cells)))
    assert "is an input" in run_cli("export", root, "--format", "geoparquet", status=2)


@pytest.mark.parametrize(
    ("options", "status", "message"),
    [
        (["--format", "pdf"], 2, "Choose from csv"),
        (["--slide", "s9"], 2, "no slide is called 's9'"),
        (["--table", "cox"], 2, "no current table 'cox'"),
        (["--box", "1,2,3"], 2, "left,top,right,bottom"),
        (["--box", "1,2,3,4"], 2, "Name it with --slide"),
        (["--slide", "s0", "--region", "absent.xml"], 2, "cannot be read"),
        (["--slide", "s0"], 1, "manifest's `mpp` column"),
    ],
)
def test_invalid_export_request_is_explained(imported_study, tmp_path, options, status, message):
    assert message in run_cli("export", imported_study, "--out", tmp_path, *options, status=status)
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


def test_masks_are_valid_ome_zarr(exported_study, tmp_path):
    codes = np.random.default_rng(0).integers(0, 5, (41, 2051), np.uint8)
    write_overview(tmp_path / "wide.zarr", np.dstack([codes] * 3))
    write_labels(tmp_path / "wide.zarr", "tissue", codes, TISSUE_COLORS, label_names=["tissue"])
    (stored,) = exported_study[0].glob("results/slides/*/masks.ome.zarr")
    for path, levels, names in ((stored, 1, ["tissue", "bands"]), (tmp_path / "wide.zarr", 3, ["tissue"])):
        group = zarr.open_group(path, mode="r")
        image = Image.from_zarr(group)
        assert image.labels.attributes.ome.labels == names
        for name in names:
            label = ImageLabel.from_zarr(group[f"labels/{name}"]).attributes.ome
            assert len(label.multiscales[0].datasets) == len(image.datasets[0]) == levels
            assert label.multiscales[0].datasets[0].coordinateTransformations[0].scale == [8, 8]
            assert {color.label_value for color in label.image_label.colors} >= set(np.unique(read_labels(path, name)))


def test_analysis_exports_as_one_table_of_all_cancer_types(tmp_path):
    rng, patients = np.random.default_rng(0), [f"p{index}" for index in range(80)]
    pl.DataFrame({"patient": patients, "size": rng.normal(size=80)}).write_csv(tmp_path / "features.csv")
    clinical = {"cancer_type": ["A", "B"] * 40, "os_days": rng.integers(1, 999, 80), "os_event": 1}
    pl.DataFrame({"patient": patients, **clinical}).write_csv(tmp_path / "clinical.csv")
    (tmp_path / "histoatlas.toml").write_text('[tables]\nclinical = "clinical.csv"\nfeatures = "features.csv"\n')
    materialize_in_process(tmp_path, "cox")
    run_cli("export", tmp_path, "--table", "cox", "--table", "cohort_patients", "--format", "csv")
    stored = pl.read_parquet(tmp_path / "results" / "associations" / "cox")
    exported = pl.read_csv(tmp_path / "exports" / "tables" / "cox.csv", schema=stored.schema)
    assert set(exported["cancer_type"]) == {"A", "B", "PANCAN"}
    assert exported.sort(pl.all()).equals(stored.sort(pl.all()))
