"""Statistics of a map of patches. Patches are neighbours if they share an edge or a corner."""

import numpy as np
from numpy.typing import NDArray
from scipy.special import digamma, polygamma

from histoatlas_core.array_types import Float64Array

_MAX_NEWTON_ITERATIONS = 200


def find_neighbour_pairs(is_valid: NDArray[np.bool_]) -> NDArray[np.intp]:
    """Return the (2, pairs) indices of neighbouring valid patches, with each pair in both directions.

    Indices count the valid patches in raster order.
    """
    indices = np.pad(np.where(is_valid, is_valid.cumsum().reshape(is_valid.shape) - 1, -1), 1, constant_values=-1)
    rows, columns = np.nonzero(indices >= 0)
    neighbours = [indices[rows + dy, columns + dx] for dy in (-1, 0, 1) for dx in (-1, 0, 1) if dy or dx]
    pairs = np.array([np.tile(indices[rows, columns], len(neighbours)), np.concatenate(neighbours)])
    return pairs[:, pairs[1] >= 0]


def compute_morans_i(values: Float64Array, pairs: NDArray[np.intp]) -> float:
    """Return Moran's I with row-standardised weights. An isolated patch affects only the mean and the variance."""
    centred, weights = values - values.mean(), 1 / np.bincount(pairs[0])[pairs[0]]
    return float(np.average(centred[pairs].prod(axis=0), weights=weights) / centred.var())


def _sum_pairwise_differences(values: Float64Array) -> float:
    """Return Σ |xᵢ - xⱼ| over all ordered pairs."""
    return float(2 * np.sort(values - values.min()) @ np.arange(1 - len(values), len(values), 2))


def compute_gini(values: Float64Array) -> float:
    return float(_sum_pairwise_differences(values) / (2 * len(values) * values.sum()))


def compute_gini_neighbour_fraction(values: Float64Array, pairs: NDArray[np.intp]) -> float:
    """Return the fraction of the Gini index that is due to differences between neighbours (Rey and Smith 2013)."""
    return float(np.abs(values[pairs[0]] - values[pairs[1]]).sum() / _sum_pairwise_differences(values))


def fit_dirichlet(fractions: Float64Array) -> Float64Array:
    """Fit Dirichlet concentrations by maximum likelihood to (components, samples) positive, non-constant fractions.

    This is Newton's method with a closed-form inverse Hessian (Minka 2000). Steps are damped so that none reduces a
    concentration by more than half.
    """
    mean_logs, alphas = np.log(fractions).mean(axis=1), fractions.mean(axis=1)
    for _ in range(_MAX_NEWTON_ITERATIONS):
        gradient, curvatures = digamma(alphas.sum()) - digamma(alphas) + mean_logs, polygamma(1, alphas)
        correction = (gradient / curvatures).sum() / (1 / polygamma(1, alphas.sum()) - (1 / curvatures).sum())
        steps = (gradient + correction) / curvatures / alphas
        alphas = alphas * (1 + steps / max(1, -2 * steps.min()))
        if np.abs(steps).max() < 1e-8:
            break
    return np.asarray(alphas)
