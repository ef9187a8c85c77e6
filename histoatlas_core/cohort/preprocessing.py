"""Transformation of feature values before statistical analysis."""

from collections.abc import Collection

import polars as pl


def preprocess_features(features: pl.DataFrame, logged: Collection[str], winsorize_percent: float) -> pl.DataFrame:
    """Apply log1p to the ``logged`` columns, then clip ``winsorize_percent`` of each tail of every column.

    The percentiles use linear interpolation.
    """
    tail = winsorize_percent / 100
    columns = pl.all()
    return features.with_columns(column.log1p() for column in features if column.name in logged).select(
        columns.clip(columns.quantile(tail, "linear"), columns.quantile(1 - tail, "linear"))
    )
