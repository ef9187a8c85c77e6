"""The interface that every segmentation model implements.

A model takes (y, x, 3) images of any size at ``mpp`` µm/px, and must be thread-safe. Its prediction at a point depends
only on pixels within ``halo_px``, which must be a whole number of lattice pixels.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from histoatlas_core.array_types import BoolArray, FloatArray, UInt8Array
from histoatlas_core.labels import CELL_TYPES, Tissue
from histoatlas_core.segmentation.nuclei.outlines import trace_instances


class Nuclei(NamedTuple):
    """The nuclei detected in one tile."""

    anchor_um: FloatArray
    """(n, 2) points, x then y, that do not depend on the tiling. A nucleus belongs to the tile with its anchor."""
    outline_um: FloatArray
    """(n, vertices, 2) offsets from the anchor. An outline with fewer vertices is padded with its last vertex."""
    cell_type: NDArray[np.uint8]
    """Indices into ``CELL_TYPES``."""
    score: FloatArray
    """Confidence from 0 to 1, or NaN if the model has none."""

    def select_rows(self, mask: BoolArray) -> Nuclei:
        return Nuclei(self.anchor_um[mask], self.outline_um[mask], self.cell_type[mask], self.score[mask])


class Segmenter[Prediction](Protocol):
    """A model that maps an RGB image to a ``Prediction``."""

    @property
    def mpp(self) -> float: ...

    @property
    def halo_px(self) -> int: ...

    @property
    def classes(self) -> tuple[str, ...]:
        """The classes that the model predicts: names of ``Tissue`` members, or elements of ``CELL_TYPES``."""

    def __call__(self, rgb: UInt8Array, /) -> Prediction: ...


TissueModel = Segmenter[UInt8Array]
"""A model that returns a ``Tissue`` code for each lattice pixel that the image overlaps."""
NucleusModel = Segmenter[Nuclei]


def to_tissue_codes(classes: Sequence[str], class_indices: NDArray[np.integer]) -> UInt8Array:
    """Convert indices into a model's ``classes`` to ``Tissue`` codes."""
    return np.asarray(np.array([Tissue[name] for name in classes], np.uint8)[class_indices])


def extract_nuclei(
    labels: NDArray[np.integer], mpp: float, cell_type: NDArray[np.uint8] | None = None, score: FloatArray | None = None
) -> Nuclei:
    """Trace the outline of each nucleus in an instance label image.

    Parameters
    ----------
    labels
        (height, width) instance ids, with 0 for background.
    mpp
        The resolution of ``labels``, in µm/px.
    cell_type
        Indices into ``CELL_TYPES``, indexed by instance id. By default every nucleus is ``other``.
    score
        Confidence values, indexed by instance id. By default they are NaN.

    Returns
    -------
    Nuclei
        One row for each id that occurs, anchored at the pixel in the centre of its bounding box.
    """
    ids = np.flatnonzero(np.bincount(labels.ravel())[1:]) + 1
    outlines = trace_instances(labels, ids).astype(np.float64)
    anchors = np.floor((outlines.min(axis=1) + outlines.max(axis=1)) / 2) + 0.5
    return Nuclei(
        anchors * mpp,
        (outlines - anchors[:, None]) * mpp,
        np.full(len(ids), CELL_TYPES.index("other"), np.uint8) if cell_type is None else cell_type[ids],
        np.full(len(ids), np.nan) if score is None else score[ids],
    )
