"""The ``[slides]`` settings section."""

import re
from typing import Annotated

from pydantic import BeforeValidator, Field

from histoatlas_assets.sources.tables.parsing.spec import NonEmptyString, TableSpec
from histoatlas_assets.strict_toml import StrictModel
from histoatlas_core.labels import VALID_MPP_RANGE

_PATH_OR_OPTIONS = BeforeValidator(lambda value: {"path": value} if value and isinstance(value, str) else value or None)


class SlideSettings(StrictModel):
    folder: str = "slides"
    manifest: Annotated[TableSpec | None, _PATH_OR_OPTIONS] = None
    patient: re.Pattern[str] | None = None
    """Extracts the patient ID from a file name: the first group, or the whole match if there is no group."""
    cancer_type: NonEmptyString | None = None
    """Overrides the cancer type that a slide's subdirectory implies."""
    mpp: Annotated[float, Field(ge=VALID_MPP_RANGE[0], le=VALID_MPP_RANGE[1])] | None = None
