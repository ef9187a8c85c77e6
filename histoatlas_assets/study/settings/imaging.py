"""The settings sections for QC, models, bands and features. The core defines the numeric options and defaults."""

from typing import Literal

from pydantic import Field, field_validator

from histoatlas_assets.strict_toml import StrictModel
from histoatlas_core.features.context import FeatureParameters
from histoatlas_core.imaging.qc.quality import QcLimits
from histoatlas_core.labels import CELL_TYPES
from histoatlas_core.spatial.bands import BandParameters

FamilyName = Literal["histomics", "landscape", "nuclear", "structural"]


class QcSettings(StrictModel, QcLimits):
    artefacts: bool = True


class ModelSettings(StrictModel):
    tissue: str = "compact"
    cells: str = "compact"
    cell_types: list[str] | None = None

    @field_validator("cell_types")
    @classmethod
    def _validate_cell_types(cls, names: list[str] | None) -> list[str] | None:
        if unknown := [name for name in names or () if name not in CELL_TYPES]:
            raise ValueError(f"unknown cell type {unknown[0]!r}; choose from {', '.join(CELL_TYPES)}")
        return names


class BandSettings(StrictModel, BandParameters):
    pass


class FeatureSettings(StrictModel, FeatureParameters):
    families: list[FamilyName] = Field(default=["histomics"], min_length=1)
