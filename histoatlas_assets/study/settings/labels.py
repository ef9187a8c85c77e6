"""Settings types that refer to the values of a clinical column."""

from typing import Annotated, Any

from pydantic import BeforeValidator

from histoatlas_assets.sources.tables.parsing.spec import NonEmptyString, ensure_list
from histoatlas_assets.strict_toml import StrictModel


def _coerce_to_text(value: Any) -> Any:
    return str(value).lower().removesuffix(".0") if isinstance(value, int | float) else value


ColumnValue = Annotated[NonEmptyString, BeforeValidator(_coerce_to_text)]
"""A value in a table's column. ``2`` and ``true`` need no quotes."""
ColumnValues = Annotated[tuple[ColumnValue, ...], BeforeValidator(ensure_list)]


class ExternalCohortSettings(StrictModel):
    """Selects the patients who are scored but excluded from training."""

    column: NonEmptyString
    value: ColumnValue
