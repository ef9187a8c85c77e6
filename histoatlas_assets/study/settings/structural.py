"""The ``[structural]`` settings section: the fields on which the structural axes are measured."""

from typing import Annotated, Self

from pydantic import Field, PositiveInt, model_validator

from histoatlas_assets.strict_toml import StrictModel


class StructuralSettings(StrictModel):
    max_fields: PositiveInt = 64
    min_fields: PositiveInt = 48
    """With fewer fields, a slide's structural features are null."""
    min_tissue_share: Annotated[float, Field(gt=0, le=1)] = 0.5

    @model_validator(mode="after")
    def _validate_field_counts(self) -> Self:
        if self.min_fields > self.max_fields:
            raise ValueError(f"min_fields = {self.min_fields} exceeds max_fields = {self.max_fields}. Lower min_fields")
        return self
