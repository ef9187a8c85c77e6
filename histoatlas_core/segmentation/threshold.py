"""Segment nuclei by hierarchical multilevel thresholding (Phoulady et al., SPIE Medical Imaging 2016).

The method needs no weights, and does not classify cell types.
"""

import cv2
import numpy as np
from numpy.typing import NDArray

from histoatlas_core.array_types import BoolArray, Int32Array, UInt8Array
from histoatlas_core.imaging.stains.deconvolution import compute_optical_density
from histoatlas_core.imaging.stains.vahadane import RUIFROK_VECTORS
from histoatlas_core.jit import compile_function
from histoatlas_core.segmentation.interface import Nuclei, extract_nuclei
from histoatlas_core.segmentation.windows import WindowedModel, WindowGrid

LEVELS = 10
_MIN_AREA_PX = 50
_DISC = (np.hypot(*np.ogrid[-3:4, -3:4]) <= 3).astype(np.uint8)
_HAEMATOXYLIN = np.linalg.pinv(RUIFROK_VECTORS)[:, 0].astype(np.float32)


class ThresholdSegmenter(WindowedModel[Nuclei]):
    """Thresholds are computed per window. Regions are labelled across windows, so window borders do not split them."""

    mpp = 0.25
    classes = ("other",)
    grid = WindowGrid(input_px=1088, output_px=1024, stride_px=1024, channels=1)
    halo_px = 128

    def predict(self, windows: UInt8Array) -> UInt8Array:
        margin = (self.grid.input_px - self.grid.output_px) // 2
        return np.stack([*map(compute_threshold_depth, windows)])[:, margin:-margin, margin:-margin, None]

    def decode_maps(self, maps: np.ndarray) -> Nuclei:
        return extract_nuclei(_dilate_without_merging(split_regions(maps[..., 0].astype(np.uint8))), self.mpp)


def compute_threshold_depth(rgb: UInt8Array) -> UInt8Array:
    """Return, for each pixel, the number of thresholds that classify it as dark."""
    stain = compute_optical_density(np.maximum(rgb, 1)) @ _HAEMATOXYLIN
    stretched = np.rint((stain - stain.min()) * (255 / max(np.ptp(stain), 1e-6))).astype(np.uint8)
    brightness = 255 - compute_reconstruction(np.asarray(cv2.erode(stretched, _DISC), np.uint8), stretched)
    thresholds = compute_lowest_otsu_thresholds(np.bincount(brightness.ravel(), minlength=256))
    return np.asarray(
        cv2.LUT(brightness, (np.arange(256)[:, None] <= thresholds).sum(axis=1).astype(np.uint8)), np.uint8
    )


def compute_lowest_otsu_thresholds(counts: NDArray[np.intp]) -> NDArray[np.intp]:
    """Return the lowest multi-Otsu threshold for n + 1 classes, for n from 1 to ``LEVELS``.

    Dynamic programming maximises the between-class variance exactly. The result is shorter if the histogram ``counts``
    has too few distinct values.
    """
    values = np.flatnonzero(counts)
    mass, moment = (np.append(0, np.cumsum(counts[values] * values**power)).astype(float) for power in (0, 1))
    sizes = mass - mass[:, None]
    class_scores = np.where(sizes > 0, (moment - moment[:, None]) ** 2 / np.maximum(sizes, 1), -np.inf)
    remaining_scores, thresholds = class_scores[:, -1], []
    for _ in range(min(LEVELS, len(values) - 1)):
        totals = class_scores + remaining_scores
        thresholds.append(values[totals[0].argmax() - 1])
        remaining_scores = totals.max(axis=1)
    return np.array(thresholds, np.intp)


def split_regions(depths: UInt8Array) -> Int32Array:
    """Label the dark regions, and split each one that has several components at a darker threshold."""
    regions, _ = _label_dark_components(depths > 0)
    for level in range(1, depths.max()):
        components, count = _label_dark_components(depths > level)
        max_label = regions.max()
        inside = np.flatnonzero(components)
        component, region = components.ravel()[inside], regions.ravel()[inside]
        parents = np.zeros(count, np.int32)
        parents[component] = region
        splits = np.bincount(parents, minlength=max_label + 1) > 1
        splits[0] = False
        regions[splits[regions]] = 0
        regions.ravel()[inside] = np.where(splits[region], max_label + component, region)
    return regions


def _label_dark_components(dark: BoolArray) -> tuple[Int32Array, int]:
    """Fill holes, open, and label the components that are large enough. Return the labels and their upper bound."""
    flooded = np.pad(dark.view(np.uint8), 1)
    cv2.floodFill(flooded, None, (0, 0), (2,))
    opened = cv2.morphologyEx((flooded[1:-1, 1:-1] != 2).view(np.uint8), cv2.MORPH_OPEN, _DISC)
    count, labels, statistics, _ = cv2.connectedComponentsWithStats(opened, connectivity=8)
    label_table = np.where(statistics[:, cv2.CC_STAT_AREA] >= _MIN_AREA_PX, np.arange(count, dtype=np.int32), 0)
    return label_table.take(np.asarray(labels, np.int32)), count


def _dilate_without_merging(regions: Int32Array) -> Int32Array:
    """Dilate by a pixel, except where that could make two regions touch."""
    labels, neighbourhood = regions.astype(np.float32), np.ones((5, 5), np.uint8)
    is_isolated = cv2.dilate(labels, neighbourhood) == cv2.erode(np.where(regions > 0, labels, np.inf), neighbourhood)
    dilated = cv2.dilate(labels, cv2.getStructuringElement(cv2.MORPH_CROSS, (3, 3)))
    return np.where(is_isolated, dilated, labels).astype(np.int32)


def compute_reconstruction(marker: UInt8Array, mask: UInt8Array) -> UInt8Array:
    """Return the 8-connected greyscale reconstruction by dilation of ``marker`` under ``mask``."""
    reconstructed = np.pad(marker, 1)
    _fill_reconstruction(reconstructed.ravel(), np.pad(mask, 1).ravel(), reconstructed.shape[1])
    return reconstructed[1:-1, 1:-1]


@compile_function
def _fill_reconstruction(reconstructed: UInt8Array, mask: UInt8Array, width: int) -> None:
    """Propagate values in place, from the highest level down. Both images are flattened and have a border of zeros."""
    # One stack per level, stored as linked lists. A pixel is pushed with its initial value, and again if it is raised.
    size = len(reconstructed)
    stack_heads, next_entries = np.full(256, -1, np.int32), np.empty(2 * size, np.int32)
    for entry in range(size):
        next_entries[entry], stack_heads[reconstructed[entry]] = stack_heads[reconstructed[entry]], entry
    for level in range(255, 0, -1):
        while stack_heads[level] >= 0:
            pixel = stack_heads[level] % size
            stack_heads[level] = next_entries[stack_heads[level]]
            if reconstructed[pixel] != level:
                continue
            for row in range(-1, 2):
                for neighbour in range(pixel + row * width - 1, pixel + row * width + 2):
                    value = min(level, mask[neighbour])
                    if value > reconstructed[neighbour]:
                        reconstructed[neighbour] = value
                        next_entries[size + neighbour], stack_heads[value] = stack_heads[value], size + neighbour
