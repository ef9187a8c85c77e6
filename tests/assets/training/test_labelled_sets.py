"""Read each layout of labelled data: PanopTILs, a user's labels.csv, and a set with an index.csv."""

import json

import numpy as np
import pytest
import shapely
from PIL import Image

from histoatlas_assets.errors import InputError
from histoatlas_assets.training.label_mapping import CLASSES_BY_TASK, LabelTarget
from histoatlas_assets.training.labelled_sets import read_examples
from histoatlas_assets.training.recipe import LabelledSet
from histoatlas_core.segmentation.nuclei.outlines import measure_polygons

ROOT_SET = LabelledSet(folder=".", weight=1)
TISSUE, CELLS = (LabelTarget(task, CLASSES_BY_TASK[task], 0.5) for task in ("tissue", "cells"))


def decode_labels(labels, target):
    return [[name for bit, name in enumerate(target.classes) if label >> bit & 1] for label in labels]


def write_uniform_image(path, side_px):
    path.parent.mkdir(exist_ok=True)
    Image.new("RGB", (side_px, side_px), (150, 90, 160)).save(path)


@pytest.fixture
def panoptils_directory(tmp_path):
    release = tmp_path / "BootstrapNucleiManualRegions_TCGA_05132021" / "tcga"
    name = "TCGA-A1-A0SK-DX1_xmin45749_ymin25055_MPP-0.2500_xmin-0_ymin-0_xmax-1024_ymax-1024"
    mask = np.zeros((144, 144, 3), np.uint8)
    mask[..., 0], mask[16:96, 32:, 1] = np.arange(144) // 16, 9
    for directory_name in ("rgbs", "masks", "csv"):
        (release / directory_name).mkdir(parents=True)
    Image.fromarray(np.full_like(mask, 120)).save(release / "rgbs" / f"{name}.png")
    Image.fromarray(mask).save(release / "masks" / f"{name}.png")
    (release / "csv" / f"{name}.csv").write_text(
        "group,type,coords_x,coords_y\n"
        'ActiveTILsCell,polyline,"50,70,70,50","30,30,50,50"\n'
        'UnknownOrAmbiguousCell,rectangle,"100,120,120,100","60,60,80,80"\n'
    )
    return tmp_path


def test_panoptils_region_codes_become_tissue_classes(panoptils_directory):
    (example,) = read_examples(panoptils_directory, ROOT_SET, TISSUE)
    assert example.patient == "TCGA-A1-A0SK"
    classes = ["tumor", "stroma", "tils", "normal_epithelium", "necrosis", "blood", "other", "whitespace"]
    assert decode_labels(example.tissue[0, ::8], TISSUE) == [[], *([name] for name in classes)]


def test_panoptils_nuclei_are_cropped_to_annotated_region(panoptils_directory):
    (example,) = read_examples(panoptils_directory, ROOT_SET, CELLS)
    assert example.rgb.shape == (40, 56, 3)
    assert decode_labels(example.types, CELLS) == [["plasmocyte"], []]
    assert example.centres_px == pytest.approx(np.array([[14.25, 12.25], [39.25, 27.25]]))
    assert measure_polygons(example.outlines_px[:1]).area == pytest.approx([100])
    assert np.isnan(example.outlines_px[1]).all()


def test_panoptils_table_without_rows_gives_no_nuclei(panoptils_directory):
    (path,) = panoptils_directory.rglob("*.csv")
    path.write_text("group,type,coords_x,coords_y\n")
    (example,) = read_examples(panoptils_directory, ROOT_SET, CELLS)
    assert example.centres_px.shape == (0, 2)


def write_annotated_slide(directory, *annotations):
    """Each annotation is a tuple of a geometry, a class name or None, and a QuPath object type."""
    write_uniform_image(directory / "slide.png", 800)
    (directory / "labels.csv").write_text("image,patient,mpp,annotations\nslide.png,p,0.25,slide.geojson\n")
    features = [
        {
            "type": "Feature",
            "geometry": shapely.geometry.mapping(geometry),
            "properties": {"objectType": object_type, **({"classification": {"name": name}} if name else {})},
        }
        for geometry, name, object_type in annotations
    ]
    (directory / "slide.geojson").write_text(json.dumps({"type": "FeatureCollection", "features": features}))


@pytest.fixture
def qupath_directory(tmp_path):
    write_annotated_slide(
        tmp_path,
        (shapely.box(200, 200, 400, 400), "DCIS\u00a0II", "annotation"),
        (shapely.box(100, 100, 700, 600), "Stroma", "annotation"),
        (shapely.box(600, 100, 700, 200), "Ignore*", "annotation"),
        (shapely.Polygon([(200, 200), (400, 200), (200, 400)]), None, "annotation"),
        (shapely.box(220, 220, 240, 240), None, "detection"),
        (shapely.MultiPoint([(230, 230), (300, 240)]), "Eosinophil", "annotation"),
    )
    (tmp_path / "classes.csv").write_text("name,class\ndcis ii,tumor\n")
    return tmp_path


def test_unmapped_annotation_class_error_names_class_map(qupath_directory):
    (qupath_directory / "classes.csv").unlink()
    with pytest.raises(InputError, match=r"'DCIS.*' of .*slide\.geojson.*classes\.csv"):
        read_examples(qupath_directory, ROOT_SET, TISSUE)


def test_qupath_regions_become_tissue_labels(qupath_directory):
    (example,) = read_examples(qupath_directory, ROOT_SET, TISSUE)
    labels, counts = np.unique(example.tissue, return_counts=True)
    assert decode_labels(labels, TISSUE) == [[], ["tumor"], ["stroma"]]
    assert counts.tolist() == [2500, 10_000, 62_500]


def test_qupath_points_and_detections_become_nuclei(qupath_directory):
    (example,) = read_examples(qupath_directory, ROOT_SET, CELLS)
    assert decode_labels(example.types, CELLS) == [["eosinophil"]] * 2
    assert example.centres_px == pytest.approx(np.array([[15, 15], [50, 20]]))
    assert (example.rgb[5, 5].tolist(), example.rgb[90, 90].tolist()) == ([150, 90, 160], [240] * 3)


def test_sparsely_marked_nuclei_are_rejected(tmp_path):
    write_annotated_slide(tmp_path, (shapely.MultiPoint([(230, 230), (300, 240)]), "Eosinophil", "annotation"))
    with pytest.raises(InputError, match="Most nuclei must be unmarked"):
        read_examples(tmp_path, ROOT_SET, CELLS)


def test_missing_resolution_error_names_mpp_column(tmp_path):
    write_uniform_image(tmp_path / "a.png", 64)
    (tmp_path / "labels.csv").write_text("image,patient,class\na.png,p,tumor\n")
    with pytest.raises(InputError, match=r"row 1: a\.png .* column `mpp`") as error:
        read_examples(tmp_path, ROOT_SET, TISSUE)
    assert "histoatlas.toml" not in str(error.value)


@pytest.mark.parametrize(
    ("index", "encoding", "expected_cancer_type"),
    [
        ("file,label_file,class,patient_id,um_per_px\na.png,,stroma,007,0.25\n", "utf-8", None),
        ("File;Label file;Class;Patient ID;µm per px;Cancer type\r\na.png;;stroma;007;0,25;rénal", "utf-16", "rénal"),
    ],
)
def test_tile_index_is_read_in_any_csv_dialect(tmp_path, index, encoding, expected_cancer_type):
    write_uniform_image(tmp_path / "a.png", 64)
    (tmp_path / "index.csv").write_text(index, encoding)
    (example,) = read_examples(tmp_path, ROOT_SET, TISSUE)
    assert (example.patient, example.cancer_type, example.rgb.shape) == ("007", expected_cancer_type, (32, 32, 3))
    assert decode_labels(np.unique(example.tissue), TISSUE) == [["stroma"]]


def test_relabel_table_overrides_tile_class(tmp_path):
    write_uniform_image(tmp_path / "a.png", 64)
    (tmp_path / "index.csv").write_text("file,label_file,class,patient_id,um_per_px\na.png,,stroma,p,0.5\n")
    (tmp_path / "relabel.csv").write_text("model_label;file\nnecrosis;a.png\n", "utf-16")
    (example,) = read_examples(tmp_path, LabelledSet(folder=".", relabel="relabel.csv"), TISSUE)
    assert decode_labels(np.unique(example.tissue), TISSUE) == [["necrosis"]]


def test_indexed_nuclei_are_read_with_decimal_commas_and_outlines(tmp_path):
    write_uniform_image(tmp_path / "images" / "01.jpg", 64)
    instances = np.zeros((64, 64), np.uint16)
    instances[10:30, 20:40] = 3
    (tmp_path / "instances").mkdir()
    Image.fromarray(instances).save(tmp_path / "instances" / "01.png")
    (tmp_path / "index.csv").write_text("id;patient;um_per_px\n01;p;0,25\n")
    (tmp_path / "nuclei.csv").write_text("id;instance;type;x;y\n01;3;tumor;29,5;19,5\n")
    (example,) = read_examples(tmp_path, ROOT_SET, CELLS)
    assert example.centres_px.tolist() == [[15, 10]]
    assert measure_polygons(example.outlines_px).area == pytest.approx([100], rel=0.05)


@pytest.mark.parametrize(
    ("row", "expected_message"),
    [
        ("a.png,,stroma,p,", "row 1: `um_per_px` is blank"),
        ("a.png,,stroma,p,0", "row 1: `file` and a positive `um_per_px` are required"),
        ("absent.png,,stroma,p,0.5", r"cannot be read: .*absent\.png"),
    ],
)
def test_invalid_index_row_is_reported(tmp_path, row, expected_message):
    write_uniform_image(tmp_path / "a.png", 64)
    (tmp_path / "index.csv").write_text(f"file,label_file,class,patient_id,um_per_px\n{row}\n")
    with pytest.raises(InputError, match=expected_message):
        read_examples(tmp_path, ROOT_SET, TISSUE)


def test_directory_without_known_layout_is_rejected(tmp_path):
    with pytest.raises(InputError, match="is not a labelled set"):
        read_examples(tmp_path, ROOT_SET, TISSUE)
