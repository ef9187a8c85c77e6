"""Each unusable slide fails with the correct reason."""

import os
import shutil
import struct
import zlib

import numpy as np
import openslide
import pytest
import tifffile
from PIL import Image

from histoatlas_assets.assets.slides.slide_qc import find_qc_failures, slide_qc
from histoatlas_assets.errors import SlideError
from histoatlas_assets.incremental.executor import execute_task
from histoatlas_assets.incremental.planner import Plan
from histoatlas_assets.sources.limits import MAX_CELLS
from histoatlas_assets.sources.segmentations.cells import read_cells
from histoatlas_assets.sources.segmentations.coordinates import CoordinateFrame
from histoatlas_assets.sources.segmentations.masks import convert_label_image, read_label_image
from histoatlas_assets.sources.slides.reader import open_slide
from histoatlas_assets.sources.tables.parsing.limits import TABLE_LIMITS
from histoatlas_assets.study.study import Study
from histoatlas_core.imaging.tiles import Box, get_bounds
from tests.support.slide_files import corrupt_tile, generate_image, write_dicom, write_mrxs, write_tiff
from tests.support.studies import read_result, run_cli

RGB = generate_image()


def get_open_error(path, **scale):
    with pytest.raises(SlideError) as caught, open_slide(path, **scale):
        pass
    assert path.name in str(caught.value)
    return str(caught.value)


def run_slide_qc(study, only=None):
    """Execute only the QC tasks, and return "ok" or the first failure reason for each slide."""
    plan, outcomes = Plan(Study(study, threads=1)), {}
    for task in plan.list_tasks(slide_qc):
        if only and task.slide.name not in only:
            continue
        try:
            completed = execute_task(task)
            outcomes[task.slide.name] = next(iter(find_qc_failures(completed, completed.measures).values()), "ok")
        except SlideError as error:
            outcomes[task.slide.name] = str(error)
    return outcomes


@pytest.mark.parametrize(
    ("name", "write", "expected_message"),
    [
        ("a.svs", lambda path: write_tiff(path, RGB, None, svs=True), "no µm/px"),
        ("a.tif", lambda path: write_tiff(path, RGB, None), "no µm/px"),
        ("a.svs", lambda path: write_tiff(path, RGB, 0.025, svs=True), "impossible 0.025"),
        ("a.tif", lambda path: write_tiff(path, RGB, 1000), "impossible 1000"),
        ("a.tif", lambda path: Image.fromarray(RGB).save(path, dpi=(72, 72)), "impossible 352.8"),
        ("a.jpg", lambda path: Image.fromarray(RGB).save(path, dpi=(72, 72)), "impossible 352.8"),
        ("a.png", lambda path: Image.fromarray(RGB).save(path), "no µm/px"),
    ],
)
def test_missing_or_implausible_mpp_raises_unless_fallback_is_set(tmp_path, name, write, expected_message):
    write(tmp_path / name)
    reason = get_open_error(tmp_path / name)
    assert expected_message in reason
    assert "`mpp` under [slides]" in reason
    with open_slide(tmp_path / name, fallback_mpp=0.25) as slide:
        assert slide.mpp == 0.25


def test_explicit_mpp_overrides_file_and_fallback_does_not(tmp_path):
    path = write_tiff(tmp_path / "a.tif", RGB, 0.5)
    with open_slide(path, fallback_mpp=0.25) as from_file, open_slide(path, mpp=0.3, fallback_mpp=0.25) as overridden:
        assert (from_file.mpp, overridden.mpp) == (0.5, 0.3)


def write_ome_tiff(path):
    with tifffile.TiffWriter(path, ome=True) as tiff:
        tiff.write(RGB, subifds=1, tile=(128, 128), compression="jpeg")
        tiff.write(RGB[::2, ::2], subfiletype=1, tile=(128, 128), compression="jpeg")


WRITERS_WITHOUT_MPP = {
    "direct.svs": lambda path: write_tiff(path, RGB, None, [4], svs=True),
    "openslide.svs": lambda path: write_tiff(path, RGB, None, [4], svs=True, compression="zlib"),
    "flat.tif": lambda path: write_tiff(path, RGB, None),
    "strips.tif": lambda path: Image.fromarray(RGB).save(path, compression="tiff_lzw"),
    "a.ome.tif": write_ome_tiff,
    "a.png": lambda path: Image.fromarray(RGB).save(path),
    "a.jpg": lambda path: Image.fromarray(RGB).save(path),
}


@pytest.mark.parametrize("name", WRITERS_WITHOUT_MPP)
def test_truncated_file_is_reported_as_incomplete_before_missing_mpp(tmp_path, name):
    WRITERS_WITHOUT_MPP[name](path := tmp_path / name)
    data = path.read_bytes()
    for size in (0, 3, *(int(len(data) * fraction) for fraction in (0.01, 0.3, 0.6, 0.85, 0.99))):
        path.write_bytes(data[:size])
        assert "unreadable or incomplete" in get_open_error(path), size
    for fraction in (0, 0.3, 0.6):  # some programs preallocate the file with zeros before copying
        path.write_bytes(data[: int(len(data) * fraction)].ljust(len(data), b"\0"))
        assert "unreadable or incomplete" in get_open_error(path), fraction


def test_truncated_file_that_openslide_accepts_is_rejected(tmp_path):
    path = write_tiff(tmp_path / "a.tif", RGB, downsamples=[4], compression="zlib")
    with tifffile.TiffFile(path, mode="r+b") as tiff:  # simulate a finest level that is stored last and truncated
        tiff.pages[0].tags["TileOffsets"].overwrite((*tiff.pages[0].dataoffsets[:-1], path.stat().st_size))
    openslide.OpenSlide(path).close()
    assert "incomplete" in get_open_error(path)


@pytest.mark.parametrize(
    "name", ["CMU-1-Small-Region.svs", "tcga-cr-7395-01a-01-ts1.svs", "test3-TRITC 2 (560).ndpi", "OS-1-detail.ome.tif"]
)
def test_truncated_real_files_are_incomplete(shared_data, tmp_path, name):
    data = (shared_data / "slides" / "formats" / name).read_bytes()
    for fraction in (0.2, 0.5, 0.8, 0.97):
        (tmp_path / name).write_bytes(data[: int(len(data) * fraction)])
        assert "unreadable or incomplete" in get_open_error(tmp_path / name), fraction


@pytest.mark.parametrize("compressed", [True, False])
def test_dicom_series_with_truncated_file_is_incomplete(tmp_path, compressed):
    finest = max(write_dicom(tmp_path / "case", RGB, compressed=compressed).iterdir())
    for size in (finest.stat().st_size - 20, 5000, 600, 300, 0):
        os.truncate(finest, size)
        assert "unreadable or incomplete" in get_open_error(tmp_path / "case"), size


def test_mrxs_requires_complete_data_directory(tmp_path):
    path = write_mrxs(tmp_path / "a.mrxs", generate_image(256, 384))
    os.truncate(tmp_path / "a" / "Data0000.dat", 9000)
    assert "unreadable or incomplete (Data0000.dat" in get_open_error(path)
    shutil.rmtree(tmp_path / "a")
    assert "unreadable or incomplete (its data directory" in get_open_error(path)


@pytest.mark.parametrize(("svs", "compression"), [(True, "jpeg"), (True, "zlib"), (False, "zlib")])
def test_corrupt_tile_affects_only_its_own_area(tmp_path, svs, compression):
    path = write_tiff(tmp_path / "a.tif", RGB, svs=svs, compression=compression)
    with open_slide(path) as slide:
        expected = slide.read(get_bounds(RGB.shape), 0.5)
    corrupt_tile(path, 8)
    expected[128:256, 256:384] = 255
    with open_slide(path) as slide:
        np.testing.assert_array_equal(slide.read(get_bounds(RGB.shape), 0.5), expected)
        assert slide.unreadable_mask[Box(16, 8, 24, 16).slices].all()
        assert slide.unreadable_mask.sum() == 64


def test_run_retries_completed_copy_and_excludes_corrupt_tile(tmp_path):
    path = write_tiff(tmp_path / "slides" / "a.svs", generate_image(512, 512), svs=True)
    corrupt_tile(path, 5)
    Image.fromarray(np.ones((32, 32), np.uint8)).save(tmp_path / "mask.png")
    cells = (f"{x},{y},lymphocyte\n" for x in range(4, 256, 8) for y in range(4, 256, 8))
    (tmp_path / "cells.csv").write_text("x_um,y_um,cell_type\n" + "".join(cells))
    (tmp_path / "slides.csv").write_text("slide,cells,tissue,tissue_mpp\na.svs,cells.csv,mask.png,8\n")
    settings = '[slides]\nmanifest = "slides.csv"\n[qc]\nmin_tissue_mm2 = 0.01\nartefacts = false\n'
    (tmp_path / "histoatlas.toml").write_text(settings)
    data = path.read_bytes()
    path.write_bytes(data[:9000])
    assert "unreadable or incomplete" in run_cli("run", tmp_path, "--only", "features", status=1)
    path.write_bytes(data)
    run_cli("run", tmp_path, "--only", "features")
    slide = read_result(tmp_path, "slides.parquet").row(0, named=True)
    assert (slide["unreadable_area_mm2"], slide["tissue_area_mm2"]) == pytest.approx((0.064**2, 15 * 0.064**2))
    assert read_result(tmp_path, "features.parquet")["intratumoral_lymphocyte_density"][0] == pytest.approx(
        1 / 0.008**2
    )


def test_each_unusable_slide_reports_its_reason(tmp_path):
    slides = tmp_path / "slides"
    write_tiff(slides / "blank.tif", np.full_like(RGB, 243))
    write_tiff(slides / "coarse.tif", RGB, 4.0)
    write_tiff(slides / "grey.tif", RGB[..., 1])
    write_tiff(slides / "channels.tif", np.stack([RGB[..., 1]] * 5), compression=None, photometric="minisblack")
    write_tiff(slides / "print.tif", np.dstack([RGB, RGB[..., :1]]), compression=None, photometric="separated")
    (slides / "olympus.vsi").write_bytes(b"II*\0")
    write_tiff(slides / "corrupt.tif", RGB)
    for index in range(20):
        corrupt_tile(slides / "corrupt.tif", index)
    expected = {
        "blank.tif": "no viable tissue",
        "coarse.tif": "too coarse",
        "grey.tif": "not H&E",
        "channels.tif": "not H&E",
        "print.tif": "8-bit RGB",
        "olympus.vsi": "Export it as",
        "corrupt.tif": "unreadable or incomplete",
    }
    outcomes = run_slide_qc(tmp_path)
    assert set(outcomes) == set(expected)
    assert {name: outcomes[name] for name in outcomes if expected[name] not in outcomes[name]} == {}


def test_real_formats_pass_qc_or_report_reason(shared_data, tmp_path):
    (tmp_path / "slides").symlink_to(shared_data / "slides" / "formats")
    (tmp_path / "histoatlas.toml").write_text("[qc]\nmin_tissue_mm2 = 0.01\nartefacts = false\n")
    expected = {
        "BRACS_1640_N_3_cropped.tiff": "impossible 1000 µm/px",
        "CMU-1-Small-Region.svs": "ok",
        "OS-1-detail.ome.tif": "ok",
        "OS-2-ndpi.ome.tif": "not H&E",
        "dicom_jpeg": "too coarse: 29",
        "dicom_jpeg2000": "too coarse: 29",
        "dicom_nonconformant": "no µm/px",
        "tcga-cr-7395-01a-01-ts1.svs": "no µm/px",
        "test3-TRITC 2 (560).ndpi": "not H&E",
    }
    outcomes = run_slide_qc(tmp_path)
    assert set(outcomes) == set(expected)
    assert {name: outcomes[name] for name in outcomes if expected[name] not in outcomes[name]} == {}
    with (tmp_path / "histoatlas.toml").open("a") as file:
        file.write("[slides]\nmpp = 0.5\n")
    outcomes = run_slide_qc(tmp_path, [name for name in expected if "µm/px" in expected[name]])
    assert list(outcomes.values()) == ["ok"] * 3


def test_oversized_slide_is_rejected_from_header(tmp_path):
    path = write_tiff(tmp_path / "a.svs", RGB, 1.0, svs=True, compression="zlib", tile=1024)
    with tifffile.TiffFile(path, mode="r+b") as tiff:
        for tag in ("ImageWidth", "ImageLength", "TileWidth", "TileLength"):
            tiff.pages[0].tags[tag].overwrite(2**17, dtype=4)
    assert "131 × 131 mm at 1 µm/px, over the limit of 10,000 mm²" in get_open_error(path)


def test_oversized_untiled_image_is_rejected_from_header(tmp_path):
    path = tmp_path / "a.png"
    Image.fromarray(RGB).save(path)
    data = path.read_bytes()
    header = b"IHDR" + struct.pack(">II", 40_000, 40_000) + data[24:29]
    path.write_bytes(data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:])
    assert "Save it as a tiled TIFF" in get_open_error(path)
    with pytest.raises(SlideError, match="over the limit"):
        read_label_image(path)


def test_oversized_label_image_area_is_rejected(tmp_path):
    path = tmp_path / "mask.png"
    with pytest.raises(SlideError, match="Correct `tissue_mpp`"):
        convert_label_image(path, np.zeros((5000, 5000), np.uint8), 800, {})


def test_cell_table_is_parsed_with_decimal_comma_and_row_limit(tmp_path, monkeypatch):
    path = tmp_path / "cells.csv"
    path.write_text("X (µm);Y (µm);Cell type\n1,5;2;Tumour\n3;4,25;Red blood cell\n", encoding="utf-8")
    (cells,) = read_cells(path, CoordinateFrame(), {})
    assert cells["x_um", "y_um", "cell_type"].rows() == [(1.5, 2, "tumor"), (3, 4.25, "red_blood_cell")]
    assert TABLE_LIMITS["rows"] == MAX_CELLS
    monkeypatch.setitem(TABLE_LIMITS, "rows", 1)
    with pytest.raises(SlideError, match="too large"):
        list(read_cells(path, CoordinateFrame(), {}))
