"""The ``[tables]`` and ``[cohort]`` settings sections."""

from typing import Annotated

from pydantic import Field

from histoatlas_assets.sources.tables.parsing.spec import (
    ONE_OR_MANY,
    CategoricalSpec,
    ContinuousSpec,
    ExpressionSpec,
    FeatureSpec,
    MatrixSpec,
    TableSpec,
)
from histoatlas_assets.strict_toml import StrictModel
from histoatlas_core.cohort.selection import OUT_OF_DOMAIN


class TableSettings(StrictModel):
    clinical: Annotated[tuple[TableSpec, ...], ONE_OR_MANY] = ()
    purity: Annotated[tuple[TableSpec, ...], ONE_OR_MANY] = ()
    features: Annotated[tuple[FeatureSpec, ...], ONE_OR_MANY] = ()
    expression: Annotated[tuple[ExpressionSpec, ...], ONE_OR_MANY] = ()
    mutations: Annotated[tuple[MatrixSpec, ...], ONE_OR_MANY] = ()
    continuous: Annotated[tuple[ContinuousSpec, ...], ONE_OR_MANY] = ()
    categorical: Annotated[tuple[CategoricalSpec, ...], ONE_OR_MANY] = ()
    gene_sets: Annotated[tuple[TableSpec, ...], ONE_OR_MANY] = ()


class CohortSettings(StrictModel):
    out_of_domain: tuple[str, ...] = OUT_OF_DOMAIN
    min_tumor_fraction: Annotated[float, Field(ge=0, le=1)] = 0.05
    winsorize_percent: Annotated[float, Field(ge=0, lt=50)] = 0.5
