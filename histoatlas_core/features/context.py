"""Assign a slide's cells to compartments and bands, and provide the counts, areas and distances that features use."""

from functools import cached_property
from typing import TYPE_CHECKING, Annotated

import numpy as np
import polars as pl
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveFloat

from histoatlas_core.array_types import BoolArray
from histoatlas_core.imaging.tiles import sample_lattice
from histoatlas_core.labels import CELL_TYPES, LATTICE_PIXEL_MM2, LATTICE_UM, Band, Proportion, Tissue
from histoatlas_core.spatial.bands import BandGeometry, measure_interface_mm
from histoatlas_core.spatial.compartments import TISSUE_CLASSES, is_tissue

if TYPE_CHECKING:
    from scipy.spatial import KDTree

CellTypes = tuple[str, ...]
COUNTED_TYPES: CellTypes = tuple(name for name in CELL_TYPES if name != "red_blood_cell")
_REGIONS = ("tissue", *(code.name for code in TISSUE_CLASSES), *(band.name for band in Band if band), "necrosis_ring")


class UndefinedFeatureError(Exception):
    """A feature is undefined for this slide. The message is stored as the null reason."""


class FeatureParameters(BaseModel):
    model_config = ConfigDict(frozen=True)

    immune_desert_um: PositiveFloat = 200.0
    heterogeneity_tile_um: Annotated[float, Field(gt=0, le=8192, multiple_of=LATTICE_UM)] = 256.0
    heterogeneity_min_share: Proportion = 0.25
    ratio_pseudocount: PositiveFloat = 0.5
    ratio_min_cells: NonNegativeInt = 10


class FeatureContext:
    """The cells and regions of one slide.

    A region is ``tissue``, a tissue class, a band, or ``necrosis_ring``. A cell belongs to the regions of the lattice
    pixel at its centroid. Cells outside tissue are dropped.
    """

    def __init__(self, geometry: BandGeometry, cells: pl.DataFrame, parameters: FeatureParameters) -> None:
        self.geometry, self.parameters = geometry, parameters
        self.areas_mm2 = {name: np.count_nonzero(self.get_mask(name)) * LATTICE_PIXEL_MM2 for name in _REGIONS}
        on_tissue = sample_lattice(self.get_mask("tissue"), cells["x_um"].to_numpy(), cells["y_um"].to_numpy())
        self.cells = cells.filter(on_tissue)
        self.xy_um = self.cells.select("x_um", "y_um").to_numpy().astype(np.float64)
        self._types = self.cells["cell_type"].cast(pl.Enum(COUNTED_TYPES)).to_physical().to_numpy()
        self._in_region = {name: sample_lattice(self.get_mask(name), *self.xy_um.T) for name in _REGIONS}
        self._trees: dict[CellTypes, KDTree] = {}

    def get_mask(self, region: str) -> BoolArray:
        """Compute the mask of a region. Caching the masks would take hundreds of MB on a large slide."""
        if region in Tissue.__members__:
            return np.asarray(self.geometry.compartments == Tissue[region])
        if region in Band.__members__:
            return np.asarray(self.geometry.bands == Band[region])
        return is_tissue(self.geometry.compartments) if region == "tissue" else self.geometry.necrosis_ring

    @cached_property
    def interface_mm(self) -> float:
        return measure_interface_mm(self.get_mask("tumor"), self.get_mask("stroma"))

    def require_area_mm2(self, region: str) -> float:
        """Return the area of ``region``, or raise UndefinedFeatureError if it is empty."""
        if not self.areas_mm2[region]:
            raise UndefinedFeatureError(f"the {region} region is empty")
        return float(self.areas_mm2[region])

    def select_cells(self, types: CellTypes, region: str) -> NDArray[np.bool_]:
        """Return a mask of the cells of ``types`` in ``region``, which must have a non-zero area."""
        self.require_area_mm2(region)
        return np.asarray(np.isin(COUNTED_TYPES, types)[self._types] & self._in_region[region])

    def require_cells(self, types: CellTypes, region: str) -> NDArray[np.bool_]:
        """Return ``select_cells(types, region)``, or raise UndefinedFeatureError if it selects no cell."""
        selected = self.select_cells(types, region)
        if not selected.any():
            raise UndefinedFeatureError(f"no {'cells' if types == COUNTED_TYPES else ' or '.join(types)} in {region}")
        return selected

    def count_cells(self, types: CellTypes, region: str) -> int:
        return int(np.count_nonzero(self.select_cells(types, region)))

    def compute_nearest_distances_um(self, points_um: NDArray[np.floating], types: CellTypes) -> NDArray[np.float64]:
        """Return the distance from each point to the nearest cell of ``types`` anywhere on tissue."""
        from scipy.spatial import KDTree

        if types not in self._trees:
            self._trees[types] = KDTree(self.xy_um[self.require_cells(types, "tissue")], balanced_tree=False)
        return np.asarray(self._trees[types].query(points_um)[0])

    def summarize_regions(self) -> dict[str, dict[str, float]]:
        """Return the area and the cell count of each type, for each region."""
        summary = {}
        for region, in_region in self._in_region.items():
            counts = np.bincount(self._types[in_region], minlength=len(COUNTED_TYPES)).tolist()
            summary[region] = {"area_mm2": float(self.areas_mm2[region])} | dict(
                zip(COUNTED_TYPES, counts, strict=True)
            )
        return summary
