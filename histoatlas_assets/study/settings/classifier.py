"""The ``[classifier]`` settings section."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from histoatlas_assets.sources.tables.parsing.spec import NonEmptyString
from histoatlas_assets.strict_toml import StrictModel
from histoatlas_assets.study.settings.labels import ColumnValues, ExternalCohortSettings


class ClassifierSettings(StrictModel):
    label: NonEmptyString | None = None
    positive: ColumnValues = ()
    negative: ColumnValues = ()
    """Required if the column has more than one other value. ``*`` selects all of them."""
    external: ExternalCohortSettings | None = None
    families: tuple[Literal["histomics", "landscape", "nuclear", "structural", "ready_made"], ...] = ()
    """The feature families to use. By default, all that the study has."""
    selected: Annotated[int, Field(ge=1)] = 30
    folds: Annotated[int, Field(ge=2, le=20)] = 5
    trees: Annotated[int, Field(ge=20, le=10_000)] = 500
    saved: NonEmptyString | None = None
    """A ``classifier.safetensors`` to apply instead of training a classifier."""

    @model_validator(mode="after")
    def _validate_required_options(self) -> Self:
        if not self.saved and not (self.label and self.positive):
            raise ValueError("set `label` and `positive` to train a classifier, or `saved` to apply one")
        if self.saved and (unused := sorted(self.model_fields_set & {"families", "selected", "folds", "trees"})):
            raise ValueError(f"`{unused[0]}` applies only to training, not to a `saved` classifier. Remove one")
        if not self.label and (unused := sorted(self.model_fields_set & {"positive", "negative", "external"})):
            raise ValueError(f"`{unused[0]}` needs a `label`. Set it to the clinical column that contains the classes")
        return self

    @property
    def columns(self) -> tuple[str, ...]:
        """The clinical columns that this section uses."""
        return tuple(name for name in (self.label, self.external and self.external.column) if isinstance(name, str))
