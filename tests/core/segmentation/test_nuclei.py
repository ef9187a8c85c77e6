"""Outlines, peaks and stitching, with the embedded model."""

from pathlib import Path

import numpy as np
import polars as pl
import pytest
import shapely
import torch
from shapely.affinity import scale
from skimage import draw, measure

from histoatlas_assets.sources.models.registry import find_model
from histoatlas_assets.sources.models.weights import load_network
from histoatlas_core.imaging.synthetic import MPP, Morphology, generate_section
from histoatlas_core.labels import Tissue
from histoatlas_core.segmentation.networks.inference import NucleusDetector, TissueSegmenter, find_peaks
from histoatlas_core.segmentation.nuclei.cell_table import CELL_SCHEMA, extract_outlines
from histoatlas_core.segmentation.nuclei.outlines import DIRECTIONS, measure_polygons
from histoatlas_core.segmentation.stitching import detect_cells, segment_tissue
from histoatlas_core.training.metrics import match_points
from tests.support.array_slide import ArraySlide, load_image


def embedded(task):
    return load_network(find_model("compact", task, Path()).path)


@pytest.fixture(scope="module")
def detector():
    return NucleusDetector(*embedded("cells"))


@pytest.fixture(scope="module")
def section():
    return generate_section(500, Morphology(lymphocytes_per_mm2=1500), np.random.default_rng(1))


def cells_of(slide, detector, usable=None, threads=1, tile_um=512):
    usable = slide.build_full_mask() if usable is None else usable
    return pl.concat(detect_cells(slide, usable, detector, threads, tile_um=tile_um))


def test_an_ellipse_has_its_closed_forms():
    angles = np.linspace(0, 2 * np.pi, 400, endpoint=False)
    turn = np.array([[0.8, 0.6], [-0.6, 0.8]])
    shapes = measure_polygons((np.column_stack([5 * np.cos(angles), 3 * np.sin(angles)]) @ turn + (7, -2))[None])
    np.testing.assert_allclose(shapes.centroid[0], (7, -2))
    np.testing.assert_allclose(np.ravel(shapes[1:]), (15 * np.pi, 0.8, 1), rtol=1e-3)


def test_a_ragged_outline_agrees_with_shapely_and_scikit_image():
    radii = np.random.default_rng(0).uniform(3, 6, len(DIRECTIONS))
    polygon = radii[:, None] * DIRECTIONS * (1.5, 1) + 10
    shapes, exact = measure_polygons(polygon[None]), shapely.Polygon(polygon)
    (region,) = measure.regionprops(draw.polygon2mask((800, 800), polygon * 40).astype(int))
    ratio = region.axis_minor_length / region.axis_major_length
    major = np.sqrt(exact.area / np.pi / ratio)
    ellipse = scale(shapely.Point(0, 0).buffer(1, quad_segs=256), major, major * ratio)
    np.testing.assert_allclose(shapes.centroid, exact.centroid.coords)
    expected = exact.area, region.eccentricity, exact.length / ellipse.length
    np.testing.assert_allclose(np.ravel(shapes[1:]), expected, rtol=2e-3)


def test_a_plateau_is_one_peak_and_close_nuclei_stay_apart():
    scores = np.zeros((20, 30), np.float32)
    scores[4:6, 4:7] = 0.9
    scores[12, 10], scores[12, 14], scores[18, 25] = 0.8, 0.7, 0.2
    assert np.column_stack(find_peaks(scores, 0.3)).tolist() == [[4, 4], [12, 10], [12, 14]]


@pytest.mark.parametrize("task", ["tissue", "cells"])
def test_a_network_sees_no_further_than_it_declares(task):
    card, network = embedded(task)
    stride, reach = card.architecture.output_stride, card.architecture.receptive_radius_px
    rgb = torch.randint(0, 256, (1, 256, 256, 3), generator=torch.Generator().manual_seed(0), dtype=torch.uint8)
    for start in range(112, 128, stride):
        window = slice(start - reach, start + stride + reach)
        changed = 255 - rgb
        changed[:, window, window] = rgb[:, window, window]
        with torch.no_grad():
            before, after = (network.eval()(image)[0, start // stride, start // stride] for image in (rgb, changed))
        torch.testing.assert_close(before, after, rtol=0, atol=1e-5)


@pytest.mark.parametrize("mpp", [MPP, 0.4653])
def test_nuclei_are_the_same_for_any_tile_size_and_thread_count(section, detector, mpp):
    slide = ArraySlide(section.rgb, mpp)
    one_tile, many_tiles = cells_of(slide, detector), cells_of(slide, detector, threads=2, tile_um=128)
    assert one_tile.schema == CELL_SCHEMA
    rows, others = match_points(one_tile["x_um", "y_um"].to_numpy(), many_tiles["x_um", "y_um"].to_numpy(), 0.1)
    assert one_tile.height == many_tiles.height == len(rows) > 400
    assert one_tile["cell_type"][rows].to_list() == many_tiles["cell_type"][others].to_list()
    np.testing.assert_allclose(one_tile["area_um2"][rows], many_tiles["area_um2"][others], rtol=0.01)


def test_real_nuclei_are_the_same_for_two_tile_sizes(shared_data, detector):
    slide = ArraySlide(
        load_image(shared_data / "tissue" / "bcss" / "images" / "TCGA-A2-A0D2-DX1.jpg")[:1200, :1200], 0.5
    )
    small, large = (dict(cells_of(slide, detector, tile_um=um)["cell_type"].value_counts().rows()) for um in (192, 512))
    assert small == large
    assert sum(large.values()) > 800


def test_a_paler_stain_gives_the_same_nuclei(shared_data, detector):
    rgb = load_image(shared_data / "tissue" / "bcss" / "images" / "TCGA-A2-A0D2-DX1.jpg")[:1200, :1200]
    versions = (np.rint(255 * (rgb / 255) ** share).astype(np.uint8) for share in (1, 0.7))
    usual, pale = (
        dict(cells_of(ArraySlide(each, 0.5), detector)["cell_type"].value_counts().rows()) for each in versions
    )
    assert pale == pytest.approx(usual, rel=0.02, abs=5)  # rounding to bytes tips a few close calls


def test_each_drawn_nucleus_is_found_once_and_whole(section, detector):
    cells = cells_of(ArraySlide(section.rgb, MPP), detector, tile_um=128)
    found, _ = match_points(cells["x_um", "y_um"].to_numpy(), section.cells["x_um", "y_um"].to_numpy(), 3)
    assert len(found) > 0.97 * max(cells.height, section.cells.height)
    polygons = [shapely.Polygon(outline) for outline in extract_outlines(cells)]
    assert shapely.is_valid(polygons).all()
    np.testing.assert_allclose(shapely.area(polygons), cells["area_um2"], rtol=0.04)


def test_only_usable_tissue_is_read_and_counted(section, detector):
    slide = ArraySlide(section.rgb, MPP)
    usable = ~slide.build_full_mask()
    usable[24:37, 24:37] = True
    cells = cells_of(slide, detector, usable)
    assert cells.height > 10
    assert cells.select(pl.col("x_um", "y_um").is_between(192, 296, closed="left").all()).row(0) == (True, True)
    assert slide.pixels_read < section.rgb[..., 0].size / 5


def test_integers_change_counts_by_under_one_percent_and_keep_types_and_areas(shared_data):
    images = [load_image(path) for path in sorted((shared_data / "nuclei" / "brca_m2c" / "images").iterdir())[:12]]
    exact, reduced = ([*map(NucleusDetector(*embedded("cells"), exact), images)] for exact in (True, False))
    assert sum(len(each.score) for each in reduced) == pytest.approx(sum(len(each.score) for each in exact), rel=0.01)
    same_type, area_ratio = [], []
    for ours, theirs in zip(reduced, exact, strict=True):
        rows, others = match_points(ours.anchor_um, theirs.anchor_um, 1.5)
        same_type += list(ours.cell_type[rows] == theirs.cell_type[others])
        area_ratio += list(
            measure_polygons(ours.outline_um[rows]).area / measure_polygons(theirs.outline_um[others]).area
        )
    assert np.mean(same_type) > 0.97
    assert np.median(area_ratio) == pytest.approx(1, abs=0.02)


def test_integers_keep_the_tissue_mask(section):
    exact, reduced = (TissueSegmenter(*embedded("tissue"), exact)(section.rgb[::2, ::2]) for exact in (True, False))
    assert (exact == reduced).mean() > 0.98


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")
def test_cuda_agrees_with_the_cpu(section, detector, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    on_cuda, on_cpu = detector(section.rgb), NucleusDetector(*embedded("cells"), exact=True)(section.rgb)
    rows, _ = match_points(on_cuda.anchor_um, on_cpu.anchor_um, 1.5)
    assert len(rows) > 0.99 * max(len(on_cuda.score), len(on_cpu.score))


def test_the_tissue_mask_has_no_seams_and_finds_the_drawn_tumour(section):
    slide, model = ArraySlide(section.rgb, MPP), TissueSegmenter(*embedded("tissue"))
    one_tile, many_tiles = (
        segment_tissue(slide, slide.build_full_mask(), model, 1, tile_um).codes for tile_um in (512, 128)
    )
    np.testing.assert_array_equal(one_tile, many_tiles)
    found, drawn = one_tile[:62, :62] == Tissue.tumor, section.tumor[8::16, 8::16]
    assert (found & drawn).sum() / (found | drawn).sum() > 0.75
