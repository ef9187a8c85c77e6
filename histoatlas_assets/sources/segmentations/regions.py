"""Read a region of interest, which restricts the analysis, from QuPath GeoJSON, ASAP XML or ImageScope XML."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import shapely
from shapely.affinity import affine_transform
from shapely.geometry.base import BaseGeometry

from histoatlas_assets.errors import SlideError
from histoatlas_assets.sources.segmentations.annotations import ANNOTATION_FORMATS, merge_polygons, read_annotations
from histoatlas_assets.sources.segmentations.coordinates import CoordinateFrame
from histoatlas_core.array_types import BoolArray
from histoatlas_core.imaging.polygons import rasterize_polygon
from histoatlas_core.imaging.tiles import get_bounds
from histoatlas_core.labels import LATTICE_UM


@dataclass(frozen=True)
class Region:
    """The included and excluded areas, in level-0 pixels."""

    path: Path
    included: BaseGeometry
    excluded: BaseGeometry
    from_scanned_corner: bool
    stated_mpp: float | None

    def to_geometry_um(self, shape: tuple[int, ...], frame: CoordinateFrame) -> BaseGeometry:
        """Return the region in µm. With only exclusions, it is the rest of a lattice of ``shape``."""
        matrix = frame.get_transform(self.path, self.from_scanned_corner, self.stated_mpp).matrix
        included, excluded = (affine_transform(area, matrix) for area in (self.included, self.excluded))
        return (shapely.box(*get_bounds(shape).scale_by(LATTICE_UM)) if included.is_empty else included) - excluded

    def to_lattice_mask(self, shape: tuple[int, ...], frame: CoordinateFrame) -> BoolArray:
        """Return the mask of lattice pixels whose centres are inside the region."""
        mask = np.zeros(shape, bool)
        rasterize_polygon(mask, self.to_geometry_um(shape, frame), True)
        if not mask.any():
            x, y, *_ = frame.get_transform(self.path, self.from_scanned_corner, self.stated_mpp)
            width, height = shape[1] * LATTICE_UM / x, shape[0] * LATTICE_UM / y
            raise SlideError(
                f"{self.path} does not overlap its slide, which has about {width:,.0f} × {height:,.0f} px. "
                "Check that it was drawn on this slide, and is in pixels of the full resolution."
            )
        return mask


def read_region(path: Path) -> Region:
    """Read a region. Areas are included unless they have QuPath's class Ignore* or use ImageScope's negative pen."""
    annotation_set = read_annotations(path)
    included, excluded = (
        merge_polygons([shape.geometry for shape in annotation_set.annotations if shape.is_exclusion == is_exclusion])
        for is_exclusion in (False, True)
    )
    if included.is_empty and excluded.is_empty:
        raise SlideError(
            f"{path} contains no annotation with an area. Draw an outline, and export it as {ANNOTATION_FORMATS}."
        )
    return Region(path, included, excluded, annotation_set.from_scanned_corner, annotation_set.stated_mpp)
