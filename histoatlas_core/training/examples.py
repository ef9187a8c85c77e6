"""Labelled images at the model's resolution.

A label is a *set* of allowed classes, stored as a bit mask, because public datasets often have coarser labels than the
model's classes ("not tumour", "stroma or glass"). A label of 0 means unlabelled.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import cv2
import numpy as np
from numpy.typing import NDArray
from scipy.spatial import KDTree

from histoatlas_core.array_types import FloatArray

LabelBitmasks = NDArray[np.uint16]

_MIN_GLASS_WIDTH_UM = 32
"""A bright region at least this wide is glass, not clear cytoplasm or oedema."""


@dataclass
class Example:
    """One image with its tissue labels, its nuclei, or neither."""

    rgb: NDArray[np.uint8]
    patient: str
    tissue: LabelBitmasks | None = None
    """A label for each pixel."""
    centres_px: FloatArray | None = None
    """(n, 2) centres of the nuclei, x then y."""
    types: LabelBitmasks | None = None
    """A label for each nucleus."""
    outlines_px: FloatArray | None = None
    """(n, vertices, 2) outlines of the nuclei, or None if the dataset has only points."""
    stratum: str = ""
    """The image's sampling group within its dataset. Each stratum has its own sampling weight."""
    cancer_type: str | None = None
    minimum_shares: Mapping[str, float] = field(default_factory=dict)
    """For an image with one label: a lower bound on the share of its tissue that each named class occupies."""
    allowed_types: int = 0
    """For an image whose nuclei are not labelled: a bit mask of the types that it can contain, or 0 for any."""

    @property
    def is_labelled(self) -> bool:
        return self.centres_px is not None if self.tissue is None else bool(self.tissue.any())


def encode_classes(names: Iterable[str], classes: Sequence[str]) -> int:
    """Return the bit mask over ``classes`` that allows ``names``. Names that are not in ``classes`` are ignored."""
    return sum(1 << classes.index(name) for name in set(names) if name in classes)


def infer_tissue_labels(
    example: Example, mpp: float, classes: Sequence[str], cell_types: Sequence[str]
) -> LabelBitmasks:
    """Infer tissue labels from typed nuclei, where the nearest five are unambiguous.

    A pixel close to an epithelial nucleus, with mostly epithelial neighbours, is tumour. A pixel far from every
    epithelial nucleus is not. A pixel near a nucleus of unknown type stays unlabelled.

    Parameters
    ----------
    example
        An example with ``centres_px`` and ``types``.
    mpp
        The resolution of the example, in µm/px.
    classes
        The tissue classes, which define the bits of the result.
    cell_types
        The cell types, which define the bits of ``example.types``.

    Returns
    -------
    LabelBitmasks
        (height, width) labels.
    """
    assert example.centres_px is not None
    assert example.types is not None
    shape = example.rgb.shape[:2]
    pixels_um = (np.stack(np.meshgrid(np.arange(shape[1]), np.arange(shape[0])), axis=-1) + 0.5) * mpp
    labels = np.zeros(shape, np.uint16)
    if len(example.types) < 5:
        return labels
    centres_um = example.centres_px * mpp
    is_epithelial = example.types == encode_classes(["tumor"], cell_types)
    distances_um, neighbours = KDTree(centres_um).query(pixels_um, k=5)
    epithelium_distance_um = KDTree(centres_um[is_epithelial]).query(pixels_um)[0]
    is_stromal = (epithelium_distance_um > 12) & ~is_epithelial[neighbours[..., 0]]
    labels[epithelium_distance_um > 20] = encode_classes(set(classes) - {"tumor", "normal_epithelium"}, classes)
    labels[is_stromal & (distances_um[..., 0] < 15)] = encode_classes(["stroma", "tils"], classes)
    lymphocyte_count = (example.types == encode_classes(["lymphocyte"], cell_types))[neighbours].sum(axis=-1)
    labels[is_stromal & (distances_um[..., 0] < 15) & (lymphocyte_count <= 1)] = encode_classes(["stroma"], classes)
    labels[is_stromal & (distances_um[..., -1] < 12) & (lymphocyte_count >= 4)] = encode_classes(["tils"], classes)
    epithelial_count = is_epithelial[neighbours].sum(axis=-1)
    is_tumor = is_epithelial[neighbours[..., 0]] & (distances_um[..., 0] < 9) & (epithelial_count >= 3)
    labels[is_tumor] = encode_classes(["tumor"], classes)
    labels[(example.types == 0)[neighbours[..., :2]].any(axis=-1)] = 0
    return labels


def _erode_mask(mask: np.ndarray, side_px: int) -> NDArray[np.bool_]:
    return cv2.erode(mask, np.ones((side_px, side_px), np.uint8)) > 0


def add_whitespace_labels(example: Example, mpp: float, classes: Sequence[str]) -> LabelBitmasks:
    """Return the example's tissue labels with whitespace allowed in wide bright gaps.

    Coarse outlines and whole-tile labels include lumina and tears. In normal epithelium a gap becomes whitespace only,
    because the air spaces of normal lung would otherwise train the model to classify glass as tissue. Cracks and the
    borders of gaps become unlabelled, so that a lattice pixel that contains some tissue gets that tissue's class.
    """
    assert example.tissue is not None
    labels, whitespace = example.tissue.copy(), encode_classes(["whitespace"], classes)
    is_bright = _erode_mask(cv2.inRange(example.rgb, (206,) * 3, (255,) * 3), round(7 / mpp))
    labels[is_bright & (labels == encode_classes(["normal_epithelium"], classes)) & (labels > 0)] = whitespace
    labels[is_bright & (labels != encode_classes(["other"], classes)) & (labels > 0)] |= whitespace
    is_glass = _erode_mask(is_bright.view(np.uint8), round(_MIN_GLASS_WIDTH_UM / mpp))
    labels[is_glass & (labels & whitespace > 0)] = whitespace
    is_gap = labels == whitespace
    labels[is_gap & ~_erode_mask(is_gap.view(np.uint8), 2 * round(2 / mpp) + 1)] = 0
    return labels
