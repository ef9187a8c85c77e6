"""Compare one slide's features with those of the study's other slides."""

from typing import Any, NamedTuple

import numpy as np
import polars as pl

from histoatlas_assets.assets.cohort.features import ID_COLUMNS
from histoatlas_assets.queries.caching import cache_result
from histoatlas_assets.queries.snapshot import ResultsSnapshot
from histoatlas_core.array_types import Float32Array, Float64Array

_MIN_PEER_COUNT = 10
_SIMILAR_SLIDE_COUNT = 6


class FeatureMatrix(NamedTuple):
    slides: pl.DataFrame
    definitions: list[dict[str, Any]]
    values: Float64Array
    """Shape (n_slides, n_features). NaN means not measured."""


@cache_result
def _load_feature_matrix(results: ResultsSnapshot) -> FeatureMatrix | None:
    features = results.read_table(results.paths.features)
    definitions = results.read_table(results.paths.feature_definitions)
    if features is None or definitions is None:
        return None
    features, definitions = features.drop_nulls("slide"), definitions.filter(pl.col("feature").is_in(features.columns))
    values = features[definitions["feature"].to_list()].cast(pl.Float64).to_numpy()
    return FeatureMatrix(features.select(*ID_COLUMNS), definitions.to_dicts(), values)


def compute_feature_percentiles(results: ResultsSnapshot, slide_name: str) -> dict[str, Any] | None:
    """Rank a slide's features among the slides of its cancer type, or among all if that type has fewer than 10.

    Ties count half. Return None if the slide has no features.
    """
    matrix = _load_feature_matrix(results)
    if matrix is None or (row := matrix.slides["slide"].index_of(slide_name)) is None:
        return None
    cancer_types = matrix.slides["cancer_type"]
    same_type = (cancer_types == cancer_types[row]).to_numpy()
    within_type = _MIN_PEER_COUNT <= same_type.sum() < len(same_type)
    values, peers = matrix.values[row], matrix.values[same_type] if within_type else matrix.values
    counts = np.isfinite(peers).sum(axis=0)
    ranks = (peers < values).sum(axis=0) + (peers == values).sum(axis=0) / 2
    nulls = results.read_table(results.paths.null_features)
    reasons = {} if nulls is None else dict(nulls.filter(slide=slide_name)["feature", "reason"].iter_rows())
    families: dict[str, list[dict[str, Any]]] = {}
    missing = []
    for definition, value, count, rank in zip(matrix.definitions, values.tolist(), counts, ranks, strict=True):
        if np.isnan(value):
            missing.append(definition | {"reason": reasons.get(definition["feature"], "not in the table")})
        else:
            entry = definition | {"value": value, "percentile": float(100 * rank / count) if count > 1 else None}
            families.setdefault(definition["family"], []).append(entry)
    return {
        "families": families,
        "missing": missing,
        "peer_count": len(peers),
        "cancer_type": cancer_types[row] if within_type else None,
    }


@cache_result
def _compute_percentile_ranks(results: ResultsSnapshot) -> Float32Array:
    """Rank the first feature family from 0 to 1. The later families have so many features that they would dominate."""
    matrix = _load_feature_matrix(results)
    assert matrix
    families = np.array([definition["family"] for definition in matrix.definitions])
    values = pl.DataFrame(matrix.values[:, families == families[0]], orient="row").fill_nan(None)
    return values.select((pl.all().rank() - 0.5) / pl.all().count()).cast(pl.Float32).to_numpy()


def find_similar_slides(results: ResultsSnapshot, slide_name: str) -> list[dict[str, Any]]:
    """Find the nearest slides of other patients. ``distance`` is the mean absolute difference in percentiles.

    A candidate must have at least half of the features that were measured on the slide.
    """
    matrix = _load_feature_matrix(results)
    if matrix is None or (row := matrix.slides["slide"].index_of(slide_name)) is None:
        return []
    ranks = _compute_percentile_ranks(results)
    differences = np.abs(ranks - ranks[row])
    shared_counts = np.isfinite(differences).sum(axis=1)
    comparable = pl.Series((2 * shared_counts >= shared_counts[row]) & (shared_counts > 0))
    return (
        matrix.slides.with_columns(distance=100 * np.nansum(differences, axis=1) / np.maximum(shared_counts, 1))
        .filter(comparable, pl.col("patient") != matrix.slides["patient"][row])
        .with_columns(key=results.build_slide_key_expression())
        .drop_nulls("key")
        .sort("distance", "slide")
        .head(_SIMILAR_SLIDE_COUNT)
        .to_dicts()
    )
