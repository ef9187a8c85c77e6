"""Build training examples from images whose nuclei are annotated in only part of the image."""

import numpy as np
import shapely
from numpy.typing import NDArray

from histoatlas_core.array_types import BoolArray, UInt8Array
from histoatlas_core.imaging.tiles import Box
from histoatlas_core.segmentation.nuclei.outlines import TRACED_VERTICES
from histoatlas_core.training.examples import Example, LabelBitmasks

_GLASS_INTENSITY = 240


def build_nucleus_example(
    rgb: UInt8Array, annotated_mask: BoolArray, nuclei_px: NDArray[np.object_], types: LabelBitmasks, patient: str
) -> Example:
    """Crop an image to its annotated region, and fill the rest of the crop with the colour of glass.

    Without the fill, unmarked nuclei outside the region would be trained on as background.

    Parameters
    ----------
    rgb
        (height, width, 3) image.
    annotated_mask
        (height, width) mask of the region in which every nucleus is marked. It must not be empty.
    nuclei_px
        (n,) shapely points or polygons, in pixels of ``rgb``.
    types
        (n,) labels of the nuclei.
    patient
        The patient id.

    Returns
    -------
    Example
        The crop, with the nuclei whose centroids lie in the region. The outline of a point is NaN.
    """
    rows, columns = np.nonzero(annotated_mask)
    box = Box(int(columns.min()), int(rows.min()), int(columns.max()) + 1, int(rows.max()) + 1)
    centroids = shapely.centroid(nuclei_px)
    centres = np.column_stack([shapely.get_x(centroids), shapely.get_y(centroids)])
    is_inside = np.asarray(((centres >= box[:2]) & (centres < box[2:])).all(axis=1))
    is_inside[is_inside] = annotated_mask[tuple(centres[is_inside, ::-1].astype(int).T)]
    crop = np.where(annotated_mask[..., None], rgb, np.uint8(_GLASS_INTENSITY))[box.slices].copy()
    example = Example(crop, patient, centres_px=centres[is_inside] - box[:2], types=types[is_inside])
    rings = shapely.get_exterior_ring(nuclei_px[is_inside])
    is_outlined = ~shapely.is_missing(rings)
    if is_outlined.any():
        perimeter_fractions = np.arange(TRACED_VERTICES) / TRACED_VERTICES
        vertices = shapely.line_interpolate_point(rings[is_outlined, None], perimeter_fractions, normalized=True)
        example.outlines_px = np.full((len(rings), TRACED_VERTICES, 2), np.nan, np.float32)
        example.outlines_px[is_outlined] = shapely.get_coordinates(vertices).reshape(-1, TRACED_VERTICES, 2) - box[:2]
    return example
