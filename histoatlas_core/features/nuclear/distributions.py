"""Summarise the nuclei of a slide as 150 features.

Moments depend only on the slide. Histogram bins are fitted on many slides, and refitted in each fold. Each slide
therefore also stores value counts: the number of nuclei at each float16 value, which is within 0.05% of the measured
value.
"""

import numpy as np
import polars as pl
from numpy.typing import NDArray

from histoatlas_core.array_types import Float64Array
from histoatlas_core.features.nuclear import BINS, MEASURES

MIN_NUCLEI = 10
_FLOAT16_VALUES = np.arange(0x7C00, dtype=np.uint16).view(np.float16).astype(np.float64)
"""All finite non-negative float16 values, in increasing order."""
VALUE_COUNTS_SHAPE = len(MEASURES), len(_FLOAT16_VALUES)
_MAX_ITERATIONS = 2000

BINNED_FEATURES = (
    *(f"{name}_bin{bin_number}" for name in MEASURES for bin_number in range(1, BINS + 1)),
    *(f"{name}_entropy" for name in MEASURES),
)
"""The features that depend on the bins."""


def compute_shape_measures(cells: pl.DataFrame) -> pl.DataFrame:
    """Return ``area``, and the axes and axis ``ratio`` of the ellipse with the same area and eccentricity."""
    area = pl.when(pl.col("area_um2") > 0).then("area_um2")
    ratio = pl.when(pl.col("eccentricity").is_between(0, 1, "left")).then((1 - pl.col("eccentricity") ** 2) ** -0.5)
    diameter = 2 * (area / np.pi).sqrt()
    return cells.select(area=area, major=diameter * ratio.sqrt(), minor=diameter / ratio.sqrt(), ratio=ratio)


def compute_moments(values: pl.Series) -> dict[str, float | None]:
    """Return the moments of one measure, keyed by feature name.

    The SD uses n - 1, and kurtosis is Pearson's (not excess). Skewness and kurtosis are None for constant values.
    """
    values = values.drop_nulls().cast(pl.Float64)
    varies = values.min() != values.max()
    moments = {
        "mean": values.mean(),
        "std": values.std() if varies else 0.0,
        "skewness": values.skew() if varies else None,
        "kurtosis": values.kurtosis(fisher=False) if varies else None,
    }
    return {f"{values.name}_{name}": value if isinstance(value, float) else None for name, value in moments.items()}


def count_values(nuclei: pl.DataFrame) -> NDArray[np.uint32]:
    """Return (measures, float16 values) counts. The row of a measure with fewer than ``MIN_NUCLEI`` values is zero."""
    counts = np.zeros(VALUE_COUNTS_SHAPE, np.uint32)
    for row, name in enumerate(MEASURES):
        values = nuclei[name].drop_nulls().to_numpy()
        if len(values) >= MIN_NUCLEI:
            value_indices = values.clip(0, _FLOAT16_VALUES[-1]).astype(np.float16).view(np.uint16)
            counts[row] = np.bincount(value_indices, minlength=len(_FLOAT16_VALUES))
    return counts


def normalize_counts(counts: NDArray[np.uint32]) -> Float64Array:
    """Convert value counts to fractions, so that all slides have equal weight when they are pooled."""
    return np.asarray(counts / np.maximum(counts.sum(axis=1, keepdims=True), 1))


def fit_bins(pooled: Float64Array) -> Float64Array:
    """Fit sorted k-means centres, (measures, ``BINS``), to a sum of normalised counts; NaN for an empty measure."""
    return np.array([_fit_k_means(_FLOAT16_VALUES[weights > 0], weights[weights > 0]) for weights in pooled])


def _fit_k_means(values: Float64Array, weights: Float64Array) -> Float64Array:
    """Run Lloyd's algorithm on sorted, weighted values.

    The initial centres have a density proportional to the cube root of the data's (Panter and Dite 1951). That is near
    the optimum, so no random restarts are needed.
    """
    if len(values) <= BINS:
        return np.pad(values, (0, BINS - len(values)), "edge") if len(values) else np.full(BINS, np.nan)
    mass, moment = np.append(0, weights.cumsum()), np.append(0, (weights * values).cumsum())
    quantiles = np.interp(np.linspace(0, mass[-1], 201), mass[1:], values)
    cumulative_density = np.append(0, (np.diff(quantiles) ** (2 / 3)).cumsum())
    centres = np.interp((np.arange(BINS) + 0.5) / BINS * cumulative_density[-1], cumulative_density, quantiles)
    for _ in range(_MAX_ITERATIONS):
        boundaries = np.concatenate([[0], _find_bin_boundaries(values, centres), [len(values)]])
        sizes, previous_centres = np.diff(mass[boundaries]), centres
        centres = np.divide(np.diff(moment[boundaries]), sizes, out=centres.copy(), where=sizes > 0)
        if (centres == previous_centres).all():
            break
    return np.asarray(centres)


def _find_bin_boundaries(values: Float64Array, centres: Float64Array) -> NDArray[np.intp]:
    """Return the number of sorted values at or below each midpoint between adjacent centres."""
    return values.searchsorted((centres[..., 1:] + centres[..., :-1]) / 2, "right")


def compute_binned_features(counts: NDArray[np.uint32], centres: Float64Array) -> Float64Array:
    """Compute ``BINNED_FEATURES`` from one slide's value counts; NaN for a measure without values or without bins.

    ``centres`` has shape (..., measures, ``BINS``).
    """
    from scipy.special import entr

    cumulative_counts = counts.cumsum(axis=1, dtype=np.uint32)
    counts_below = cumulative_counts[
        np.arange(len(cumulative_counts))[:, None], _find_bin_boundaries(_FLOAT16_VALUES, centres) - 1
    ]
    total = np.broadcast_to(cumulative_counts[:, -1:], (*counts_below.shape[:-1], 1))
    with np.errstate(invalid="ignore"):
        histograms = np.where(np.isnan(centres), np.nan, np.diff(counts_below, prepend=0, append=total) / total)
    entropies = entr(histograms).sum(axis=-1) / np.log(2)
    return np.concatenate([histograms.reshape(*centres.shape[:-2], -1), entropies], axis=-1)
