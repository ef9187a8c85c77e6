"""Convert a model's tissue mask to the compartments in which features are measured."""

import cv2
import numpy as np

from histoatlas_core.array_types import BoolArray, UInt8Array
from histoatlas_core.imaging.morphology import label_components
from histoatlas_core.labels import LATTICE_PIXEL_MM2, Tissue

TISSUE_CLASSES = (Tissue.tumor, Tissue.stroma, Tissue.necrosis, Tissue.normal_epithelium, Tissue.blood)
"""The classes that count as tissue after TILs are merged into stroma. Other classes are excluded from all areas."""

_IS_TISSUE = np.isin(np.arange(256), (*TISSUE_CLASSES, Tissue.tils)).view(np.uint8)
_NEIGHBOURS = [(dy, dx) for dy in (-1, 0, 1) for dx in (-1, 0, 1) if dy or dx]


def is_tissue(codes: UInt8Array) -> BoolArray:
    return np.asarray(cv2.LUT(codes, _IS_TISSUE)).view(bool)


def measure_tissue_areas(codes: UInt8Array) -> dict[str, float]:
    """Return the tissue area and the viable (non-necrotic) tissue area, in mm²."""
    tissue, necrosis = int(is_tissue(codes).sum()), int((codes == Tissue.necrosis).sum())
    return {"tissue_area_mm2": tissue * LATTICE_PIXEL_MM2, "viable_area_mm2": (tissue - necrosis) * LATTICE_PIXEL_MM2}


def compute_compartments(codes: UInt8Array, min_island_um2: float) -> UInt8Array:
    """Merge TILs into stroma, then relabel each small island of tumour, stroma or necrosis as its surrounding class."""
    merged = codes.copy()
    merged[codes == Tissue.tils] = Tissue.stroma
    islands, island_count = np.zeros(merged.shape, np.int32), 0
    for code in (Tissue.tumor, Tissue.stroma, Tissue.necrosis):
        labels, areas_um2 = label_components(merged == code)
        small = (areas_um2 > 0) & (areas_um2 < min_island_um2)
        islands += np.where(small, island_count + np.cumsum(small), 0).astype(np.int32)[labels]
        island_count += int(small.sum())
    # Each island takes the majority class of its neighbours. An island that is surrounded by other islands is resolved
    # in a later iteration.
    rows, columns = np.nonzero(islands)
    while len(rows):
        island_ids, votes = islands[rows, columns], np.zeros((island_count + 1, len(Tissue)), np.int32)
        for dy, dx in _NEIGHBOURS:
            y, x = np.clip(rows + dy, 0, merged.shape[0] - 1), np.clip(columns + dx, 0, merged.shape[1] - 1)
            can_vote = (islands[y, x] == 0) & (y == rows + dy) & (x == columns + dx)
            np.add.at(votes, (island_ids[can_vote], merged[y, x][can_vote]), 1)
        resolved = votes.sum(axis=1)[island_ids] > 0
        if not resolved.any():
            break
        merged[rows[resolved], columns[resolved]] = votes.argmax(axis=1)[island_ids[resolved]]
        islands[rows[resolved], columns[resolved]] = 0
        rows, columns = rows[~resolved], columns[~resolved]
    return merged
