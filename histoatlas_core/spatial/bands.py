"""Compute the tumour boundary, the signed distance to it, and the bands on either side."""

from dataclasses import dataclass
from typing import Annotated, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field, NonNegativeFloat, PositiveFloat, model_validator

from histoatlas_core.array_types import BoolArray, UInt8Array
from histoatlas_core.imaging.morphology import close_mask, compute_distance_map, dilate_one_pixel
from histoatlas_core.labels import LATTICE_UM, Band, Proportion, Tissue
from histoatlas_core.spatial.compartments import compute_compartments, is_tissue


class BandParameters(BaseModel):
    """The parameters of the band geometry. Field names are settings keys."""

    model_config = ConfigDict(frozen=True)

    boundary: Literal["tissue", "any"] = "tissue"
    """"tissue" counts only contact with other tissue as boundary; "any" also counts lumina and cut edges."""
    min_island_um2: NonNegativeFloat = 2048.0
    front_um: NonNegativeFloat = 50.0
    near_um: PositiveFloat = 50.0
    far_um: PositiveFloat = 200.0
    necrosis_ring_um: NonNegativeFloat = 100.0
    macro_closing_um: Annotated[float, Field(ge=0, le=5000)] = 200.0
    mass_forming_up_to: Proportion = 0.5
    intermediate_up_to: Proportion = 0.8

    @model_validator(mode="after")
    def _validate_order(self) -> Self:
        for lower, upper in (("near_um", "far_um"), ("mass_forming_up_to", "intermediate_up_to")):
            lower_value, upper_value = getattr(self, lower), getattr(self, upper)
            if lower_value >= upper_value:
                raise ValueError(f"{lower} must be less than {upper}, but they are {lower_value:g} and {upper_value:g}")
        return self


@dataclass(frozen=True)
class BandGeometry:
    """A slide's compartments and bands, all on the lattice."""

    compartments: UInt8Array
    boundary: BoolArray
    distance_um: NDArray[np.float32]
    """Signed distance to the tumour boundary: positive inside, negative outside, infinite without a boundary."""
    bands: UInt8Array
    necrosis_ring: BoolArray


def measure_geometry(codes: UInt8Array, parameters: BandParameters) -> BandGeometry:
    """Compute the compartments, the tumour boundary and the bands of a slide.

    Parameters
    ----------
    codes : ndarray of shape (rows, columns)
        A ``Tissue`` code for each lattice pixel.
    parameters : BandParameters
        The band widths in µm, and the definition of the boundary.

    Returns
    -------
    BandGeometry
        Arrays with the shape of ``codes``.
    """
    classes = compute_compartments(codes, parameters.min_island_um2)
    tissue, tumor = is_tissue(classes), classes == Tissue.tumor
    boundary = _find_boundary(tumor, tissue, parameters)
    distance_um = compute_distance_map(boundary)
    bands = np.zeros(classes.shape, np.uint8)
    bands[tissue & (distance_um <= parameters.far_um)] = Band.far
    bands[tissue & (distance_um <= parameters.near_um)] = Band.near
    bands[tumor] = Band.core
    bands[tumor & (distance_um <= parameters.front_um)] = Band.front
    np.negative(distance_um, out=distance_um, where=~tumor)
    necrosis_distance_um = compute_distance_map(_find_boundary(classes == Tissue.necrosis, tissue, parameters))
    return BandGeometry(
        classes, boundary, distance_um, bands, tissue & (necrosis_distance_um <= parameters.necrosis_ring_um)
    )


def _find_boundary(region: BoolArray, tissue: BoolArray, parameters: BandParameters) -> BoolArray:
    if parameters.boundary == "any":
        return region & dilate_one_pixel(np.pad(~region, 1, constant_values=True))[1:-1, 1:-1]
    return region & dilate_one_pixel(tissue & ~region)


def measure_interface_mm(first: BoolArray, second: BoolArray) -> float:
    """Estimate the length of the border between two disjoint regions, by Crofton's formula over four directions."""

    def count_crossings(source: tuple[slice, slice], neighbour: tuple[slice, slice]) -> int:
        return int(
            np.count_nonzero(first[source] & second[neighbour]) + np.count_nonzero(second[source] & first[neighbour])
        )

    full, head, tail = slice(None), slice(None, -1), slice(1, None)
    axial = count_crossings((full, head), (full, tail)) + count_crossings((head, full), (tail, full))
    diagonal = count_crossings((head, head), (tail, tail)) + count_crossings((head, tail), (tail, head))
    return float(np.pi / 8 * (axial + diagonal / np.sqrt(2)) * LATTICE_UM / 1000)


def classify_growth_pattern(geometry: BandGeometry, parameters: BandParameters) -> str | None:
    """Classify the growth pattern by the fraction of the tumour in the front band. Return None without tumour."""
    tumor_pixels = np.count_nonzero(geometry.compartments == Tissue.tumor)
    if not tumor_pixels:
        return None
    front_fraction = np.count_nonzero(geometry.bands == Band.front) / tumor_pixels
    if front_fraction <= parameters.mass_forming_up_to:
        return "mass-forming"
    return "intermediate" if front_fraction <= parameters.intermediate_up_to else "infiltrative"


def compute_macro_tumor_mask(geometry: BandGeometry, parameters: BandParameters) -> BoolArray:
    """Return the macro tumour: the tumour mask after morphological closing by ``macro_closing_um``."""
    return close_mask(geometry.compartments == Tissue.tumor, parameters.macro_closing_um)


def compute_micro_interface_ratio(geometry: BandGeometry, parameters: BandParameters) -> float | None:
    """Return the ratio of the tumour's boundary length to the macro tumour's, or None if the latter is 0."""
    surroundings = is_tissue(geometry.compartments) | (parameters.boundary == "any")
    micro, macro = (
        measure_interface_mm(region, surroundings & ~region)
        for region in (geometry.compartments == Tissue.tumor, compute_macro_tumor_mask(geometry, parameters))
    )
    return micro / macro if macro else None
