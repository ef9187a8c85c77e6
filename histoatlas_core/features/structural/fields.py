"""Select fields on a slide, and measure all feature blocks on a field."""

import numpy as np

from histoatlas_core.array_types import UInt8Array
from histoatlas_core.features.structural import structural_axes
from histoatlas_core.features.structural.baselines import measure_baselines
from histoatlas_core.features.structural.definitions import FIELD_COLUMNS
from histoatlas_core.imaging.stains.macenko import NormalisationError, normalise
from histoatlas_core.imaging.tiles import Box
from histoatlas_core.labels import LATTICE_UM, Surface

FIELD_MPP = 0.5
FIELD_UM = 256


def choose_fields(surface: UInt8Array, min_tissue_share: float, max_fields: int) -> list[Box]:
    """Select up to ``max_fields`` disjoint lattice boxes from a QC mask, by farthest-point sampling.

    Candidates lie on a grid centred on the tissue, and contain only tissue and glass. The first field is the candidate
    nearest to the centroid of all candidates.
    """
    tissue, side = surface == Surface.tissue, round(FIELD_UM / LATTICE_UM)
    if not tissue.any():
        return []
    extents = [np.flatnonzero(tissue.any(axis=axis))[[0, -1]] for axis in (1, 0)]
    top, left = (first + (last + 1 - first) % side // 2 for first, last in extents)
    rows, columns = ((last + 1 - first) // side for first, last in extents)
    grid = surface[top : top + rows * side, left : left + columns * side].reshape(rows, side, columns, side)
    tissue_fractions, is_artefact_free = (
        (grid == Surface.tissue).mean(axis=(1, 3)),
        grid.max(axis=(1, 3), initial=0) <= Surface.tissue,
    )
    corners = np.argwhere(is_artefact_free & (tissue_fractions >= min_tissue_share)) * side + [top, left]
    if not len(corners):
        return []
    # Many distances on a grid are equal. Shuffling stops ties from favouring the top of the slide.
    corners = np.random.default_rng(0).permutation(corners)
    min_squared_distances, boxes = np.full(len(corners), np.inf), []
    index = ((corners - corners.mean(axis=0)) ** 2).sum(axis=1).argmin()
    for _ in range(min(max_fields, len(corners))):
        y, x = corners[index].tolist()
        boxes.append(Box(x, y, x + side, y + side))
        min_squared_distances = np.minimum(min_squared_distances, ((corners - corners[index]) ** 2).sum(axis=1))
        index = min_squared_distances.argmax()
    return boxes


def measure_field(rgb: UInt8Array) -> dict[str, float | str | None]:
    """Return the axes of the normalised image and the baselines of the raw image.

    If normalisation fails, every value is None and ``dropped`` holds the reason.
    """
    try:
        normalised = normalise(rgb)
    except NormalisationError as error:
        return dict.fromkeys(FIELD_COLUMNS) | {"dropped": str(error)}
    return {**structural_axes(normalised), **measure_baselines(rgb), "dropped": None}
