"""Classify mini-patches as tumour, stroma or immune, and count the classes in each patch.

Classes come from the masks and nuclei, or from a classifier. The mini-patch grid starts at the slide's top-left corner
and contains a whole number of patches.
"""

import math
from collections.abc import Callable
from typing import Annotated

import numpy as np
import polars as pl
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field, PositiveInt

from histoatlas_core.array_types import BoolArray, UInt8Array
from histoatlas_core.features.landscape import MONONUCLEAR
from histoatlas_core.imaging.scan import PixelSource
from histoatlas_core.imaging.tiles import get_bounds
from histoatlas_core.labels import LATTICE_UM, Tissue
from histoatlas_core.segmentation.mini_patches import MINI_PATCH_MPP, MINI_PATCH_PX, MINI_PATCH_UM

TUMOR, STROMA, IMMUNE, UNCOUNTED = range(4)
"""Mini-patch classes. The first three match ``MINI_PATCH_CLASSES``, and higher codes are not counted."""

_SAMPLES_PER_SIDE = 3
"""Sample points along each side of a mini-patch, which spans 2.8 lattice pixels."""
_MINI_PATCHES_PER_READ = 20
_CLASS_OF_TISSUE = np.full(256, UNCOUNTED, np.uint8)
_CLASS_OF_TISSUE[[Tissue.tumor, Tissue.stroma, Tissue.tils]] = TUMOR, STROMA, IMMUNE


class LandscapeParameters(BaseModel):
    model_config = ConfigDict(frozen=True)

    patch_side: Annotated[int, Field(ge=2, le=100)] = 10
    """The side of a patch, in mini-patches."""
    min_patch_share: Annotated[float, Field(gt=0, le=1)] = 0.25
    """The fraction of a patch's mini-patches that must be tumour, stroma or immune for the patch to be mapped."""
    immune_min_cells: PositiveInt = 2

    @property
    def patch_um(self) -> float:
        return round(self.patch_side * MINI_PATCH_UM, 6)


def _compute_majority_codes(lattice: UInt8Array, code_count: int, parameters: LandscapeParameters) -> UInt8Array:
    """Return the most frequent code in each mini-patch. Points outside the lattice have code ``code_count - 1``."""
    padded, axes = np.pad(lattice, (0, 1), constant_values=code_count - 1), []
    for size in lattice.shape:
        count = math.ceil(round(size * LATTICE_UM / parameters.patch_um, 6)) * parameters.patch_side
        sample_positions_um = (np.arange(count * _SAMPLES_PER_SIDE) + 0.5) * MINI_PATCH_UM / _SAMPLES_PER_SIDE
        axes.append(np.minimum(sample_positions_um // LATTICE_UM, size).astype(int).reshape(count, _SAMPLES_PER_SIDE).T)
    votes = np.zeros((code_count, axes[0].shape[1], axes[1].shape[1]), np.uint8)
    for rows in axes[0]:
        for columns in axes[1]:
            votes += padded[rows].take(columns, axis=1) == np.arange(code_count, dtype=np.uint8)[:, None, None]
    return np.asarray(votes.argmax(axis=0), np.uint8)


def select_mini_patches(region: BoolArray, parameters: LandscapeParameters) -> BoolArray:
    """Return the mask of mini-patches that lie mostly inside ``region``, a lattice mask."""
    return np.asarray(_compute_majority_codes((~region).view(np.uint8), 2, parameters) == 0)


def classify_from_masks(tissue: UInt8Array, cells: pl.DataFrame, parameters: LandscapeParameters) -> UInt8Array:
    """Assign each mini-patch the tissue class that covers most of its area.

    A tumour or stroma mini-patch becomes immune if at least ``immune_min_cells`` of its nuclei, and at least half of
    them, are mononuclear immune cells.
    """
    classes = _compute_majority_codes(_CLASS_OF_TISSUE[tissue], UNCOUNTED + 1, parameters)
    nuclei = cells.filter(pl.col("cell_type") != "red_blood_cell")
    rows, columns = (np.floor(nuclei[axis].to_numpy() / MINI_PATCH_UM).astype(np.intp) for axis in ("y_um", "x_um"))
    on_grid = (rows >= 0) & (columns >= 0) & (rows < classes.shape[0]) & (columns < classes.shape[1])
    flat_indices = rows * classes.shape[1] + columns
    total, immune = (
        np.bincount(flat_indices[selection], minlength=classes.size).reshape(classes.shape)
        for selection in (on_grid, on_grid & nuclei["cell_type"].is_in(MONONUCLEAR).to_numpy())
    )
    classes[(classes < IMMUNE) & (immune >= parameters.immune_min_cells) & (2 * immune >= total)] = IMMUNE
    return classes


def classify_from_pixels(
    slide: PixelSource, classify: Callable[[UInt8Array, float, BoolArray], UInt8Array], selection: BoolArray
) -> UInt8Array:
    """Classify the mini-patches in ``selection``, reading only the blocks of the slide that contain them.

    ``classify`` receives the pixels of a block, their µm/px, and the block's part of ``selection``.
    """
    classes = np.full(selection.shape, UNCOUNTED, np.uint8)
    for box in get_bounds(selection.shape).split_into_tiles(_MINI_PATCHES_PER_READ):
        if selection[box.slices].any():
            rgb = slide.read(box.scale_by(MINI_PATCH_PX), MINI_PATCH_MPP)
            classes[box.slices] = classify(rgb, MINI_PATCH_MPP, selection[box.slices])
    return classes


def count_patch_classes(classes: UInt8Array, parameters: LandscapeParameters) -> NDArray[np.int64]:
    """Count the mini-patches of each class in each patch. The result has shape (3, rows, columns)."""
    side = parameters.patch_side
    blocks = classes.reshape(classes.shape[0] // side, side, classes.shape[1] // side, side)
    return np.array([(blocks == code).sum(axis=(1, 3)) for code in (TUMOR, STROMA, IMMUNE)])


def compute_fraction_maps(counts: NDArray[np.int64], parameters: LandscapeParameters) -> NDArray[np.float64]:
    """Return the three class fractions of each patch; NaN for a patch below ``min_patch_share``."""
    totals = counts.sum(axis=0)
    is_valid = totals >= round(parameters.min_patch_share * parameters.patch_side**2, 6)
    return np.asarray(counts / np.where(is_valid, totals, np.nan))
