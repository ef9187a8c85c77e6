"""The ``[nuclear]`` settings section."""

from typing import Annotated

from pydantic import Field, field_validator

from histoatlas_assets.strict_toml import StrictModel
from histoatlas_core.labels import CELL_TYPES


class NuclearSettings(StrictModel):
    cell_types: Annotated[tuple[str, ...], Field(min_length=1)] = tuple(
        name for name in CELL_TYPES if name != "red_blood_cell"
    )
    max_gap_um: Annotated[float, Field(ge=20, le=2000)] = 250.0
    """A Delaunay triangle with a wider circumcircle spans a gap, so its vertices are not neighbours."""
    color_share: Annotated[float, Field(gt=0, le=1)] = 0.1
    """The fraction of a large slide's fields in which colour is measured."""

    @field_validator("cell_types")
    @classmethod
    def _validate_cell_types(cls, names: tuple[str, ...]) -> tuple[str, ...]:
        if unknown := [name for name in names if name not in CELL_TYPES]:
            raise ValueError(f"{unknown[0]!r} is not a cell type. Choose from {', '.join(CELL_TYPES)}")
        return names
