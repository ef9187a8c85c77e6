"""Sliding-window inference, HoVer map decoding and stitching, tested with stub networks."""

import cv2
import numpy as np
import polars as pl
import pytest
import torch

from benchmarks.support.encoded_hover_maps import TYPES, build_oracle_detector, decode_maps, encode_maps, read_consep
from histoatlas_core.labels import Tissue
from histoatlas_core.segmentation import windows
from histoatlas_core.segmentation.interface import extract_nuclei
from histoatlas_core.segmentation.networks.window_runner import PixelClassifier, WindowNetwork, trim_margin
from histoatlas_core.segmentation.nuclei.cell_table import CELL_SCHEMA, build_cell_table, extract_outlines
from histoatlas_core.segmentation.stitching import detect_cells, segment_tissue
from histoatlas_core.training.metrics import match_points
from tests.support.array_slide import ArraySlide


def detect_sorted_cells(rgb, detector, usable=None, threads=1, tile_um=512):
    slide = ArraySlide(rgb, detector.mpp)
    usable = slide.build_full_mask() if usable is None else usable
    return pl.concat(detect_cells(slide, usable, detector, threads, tile_um)).sort("x_um", "y_um")


def draw_discs(centres, radius=14, shape=(530, 600)):
    labels = np.zeros(shape, np.int32)
    for label, centre in enumerate(centres, start=1):
        cv2.circle(labels, centre, radius, label, -1)
    return labels


def record_batch_sizes(forward, batches):
    return lambda rgb: batches.append(len(rgb)) or forward(rgb)


def test_border_and_touching_nuclei_are_detected_once():
    # Tiles of 64 µm meet at 256 px, and windows at 164 px.
    chain = [(x, 400) for x in range(120, 540, 28)]
    centres = [(256, 60), (60, 256), (256, 256), (164, 164), (328, 100), (511, 255), *chain]
    type_indices = np.array([0, *(1 + index % 4 for index in range(len(centres)))], np.uint8)
    cells = detect_sorted_cells(
        encode_maps(draw_discs(centres), type_indices), build_oracle_detector(), threads=2, tile_um=64
    )
    rows, centre_indices = match_points(cells["x_um", "y_um"].to_numpy(), (np.array(centres) + 0.5) * 0.25, 0.3)
    assert cells.schema == CELL_SCHEMA
    assert cells.height == len(rows) == len(centres)
    assert cells["cell_type"][rows].to_list() == [TYPES[index % 4] for index in centre_indices]
    np.testing.assert_allclose(cells["area_um2"], np.pi * 3.5**2, rtol=0.06)


@pytest.mark.parametrize("step", [1, 2])
def test_real_outlines_round_trip_through_hover_maps(shared_data, step):
    labels, type_indices = read_consep(shared_data / "nuclei" / "consep", "train_1")
    labels, mpp = labels[:600:step, :600:step], 0.25 * step
    cells, expected_cells = (
        detect_sorted_cells(encode_maps(labels, type_indices), build_oracle_detector(mpp)),
        build_cell_table(*extract_nuclei(labels, mpp)),
    )
    rows, expected_rows = match_points(cells["x_um", "y_um"].to_numpy(), expected_cells["x_um", "y_um"].to_numpy(), 3)
    assert 2 * len(rows) / (cells.height + expected_cells.height) > 0.9
    types = np.array(TYPES)[type_indices[np.unique(labels)[1:]] - 1]
    assert (cells["cell_type"].to_numpy()[rows] == types[expected_rows]).mean() > 0.98
    assert np.median(cells["area_um2"][rows] / expected_cells["area_um2"][expected_rows]) == pytest.approx(1, abs=0.02)


def test_position_dependent_network_is_invariant_to_tiling(shared_data):
    def predict_position_dependent(rgb):
        nucleus, maps, types = decode_maps(rgb)
        return nucleus, maps * torch.linspace(0.5, 1.5, 256) + rgb[:, 1:].mean() / 1e3, types

    rgb = encode_maps(*read_consep(shared_data / "nuclei" / "consep", "train_1"), blur_px=1)[:700, :620]
    batched = build_oracle_detector(forward=predict_position_dependent)
    batched.batch_size = 3
    one_tile = detect_sorted_cells(rgb, build_oracle_detector(forward=predict_position_dependent))
    assert one_tile.height > 200
    np.testing.assert_allclose(
        detect_sorted_cells(rgb, batched, threads=2, tile_um=64)[:, :2], one_tile[:, :2], atol=1e-6
    )


def test_each_window_runs_once_and_only_near_tissue():
    rgb, batches = encode_maps(draw_discs([(40, 40)]), np.array([0, 1], np.uint8)), []
    detector = build_oracle_detector(forward=record_batch_sizes(decode_maps, batches))
    assert detect_sorted_cells(rgb, detector, threads=2, tile_um=64).height == 1
    assert sum(batches) == 4 * 4
    batches.clear()
    usable = ~ArraySlide(rgb, 0.25).build_full_mask()
    usable[1, 1] = True
    assert detect_sorted_cells(rgb, detector, usable).height == 1
    assert sum(batches) == 2 * 2


def test_windows_evicted_from_cache_are_recomputed(monkeypatch):
    monkeypatch.setattr(windows, "_CACHE_BYTES", 500_000)
    rgb, batches = encode_maps(draw_discs([(256, 256)]), np.array([0, 1], np.uint8)), []
    assert (
        detect_sorted_cells(
            rgb, build_oracle_detector(forward=record_batch_sizes(decode_maps, batches)), tile_um=64
        ).height
        == 1
    )
    assert sum(batches) > 4 * 4


def test_oversized_object_is_discarded_for_any_tile_size():
    labels = draw_discs([(100, 100)])
    labels[300:330, 20:580] = 2
    maps = encode_maps(labels, np.array([0, 1, 4], np.uint8))
    # a single watershed seed for the whole object
    maps[300:330, 20:580, 1] = np.clip((np.arange(560) - 220) * 9, 0, 254)
    for tile_um in (64, 512):
        assert detect_sorted_cells(maps, build_oracle_detector(), tile_um=tile_um)["cell_type"].to_list() == ["other"]


def test_non_finite_output_raises_in_all_waiting_threads():
    detector = build_oracle_detector(forward=lambda rgb: tuple(branch / 0 for branch in decode_maps(rgb)))
    with pytest.raises(FloatingPointError, match="not finite"):
        detect_sorted_cells(np.zeros((530, 600, 3), np.uint8), detector, threads=2, tile_um=64)


def test_tissue_windows_are_stitched_for_any_tiling_and_precision():
    module = torch.nn.Conv2d(3, 3, 2, stride=2, bias=False)
    module.weight.data = torch.eye(3)[..., None, None].repeat(1, 1, 2, 2) / 255
    model = PixelClassifier(
        WindowNetwork(module, lambda rgb: trim_margin(module(rgb), 32), 256, 128), 0.25, ("tumor", "tils", "other")
    )
    class_indices = np.random.default_rng(0).integers(0, 3, (13, 19))
    slide = ArraySlide((np.eye(3, dtype=np.uint8) * 255)[class_indices].repeat(32, 0).repeat(32, 1)[:-9, :-5], 0.25)
    expected = np.array([Tissue.tumor, Tissue.tils, Tissue.other])[class_indices]
    for tile_um, model.batch_size, model.precision in ((512, 1, torch.float32), (64, 4, torch.bfloat16)):
        np.testing.assert_array_equal(segment_tissue(slide, slide.build_full_mask(), model, 2, tile_um).codes, expected)


def test_cell_table_supports_variable_outlines_and_missing_types():
    triangle, square = np.array([(0, 0), (3, 0), (0, 3.0)]), np.array([(0, 0), (2, 0), (2, 1), (2, 2), (0, 2.0)])
    cells = build_cell_table(
        np.zeros((2, 2)), np.stack([triangle[[0, 1, 2, 2, 2]], square]), np.zeros(2, np.uint8), np.ones(2)
    )
    assert cells["area_um2"].to_list() == pytest.approx([4.5, 4])
    for stored, original in zip(extract_outlines(cells), (triangle, square), strict=True):
        np.testing.assert_allclose(stored, original)
    assert build_cell_table(*extract_nuclei(draw_discs([(50, 50)]), 0.25))["cell_type", "score"].rows() == [
        ("other", None)
    ]
