"""Batched p-values of the Mann-Whitney and Kruskal-Wallis tests and their stratified forms.

``scores`` has shape (features, rows), and holds centred mid-ranks within each cancer type, divided by its size.
"""

from itertools import pairwise

import numpy as np
from scipy.special import chdtrc

from histoatlas_core.array_types import Float64Array, IndexArray
from histoatlas_core.statistics.inference.batches import find_run_boundaries

_MAX_EXACT_GROUP_SIZE = 8
"""As in SciPy, U uses its exact distribution if there are no ties and one group is no larger than this."""


def _compute_van_elteren_scores(scores: Float64Array, type_codes: IndexArray) -> tuple[Float64Array, Float64Array]:
    """Return van Elteren's (1960) scores, rank / (n + 1), and their tie-corrected variance in each cancer type."""
    edges = find_run_boundaries(type_codes)
    sizes = np.diff(edges)
    scores = scores * (sizes / (sizes + 1)).repeat(sizes)
    return scores, np.add.reduceat(scores**2, edges[:-1], axis=1) / np.maximum(sizes - 1, 1)


def compute_two_group_p_values(scores: Float64Array, indicators: Float64Array, type_codes: IndexArray) -> Float64Array:
    """Return two-sided p-values (features, variables) for the 0/1 ``indicators`` (rows, variables).

    The test is Mann-Whitney for one cancer type, and van Elteren for several.
    """
    edges = find_run_boundaries(type_codes)
    n = len(type_codes)
    weighted, variances = _compute_van_elteren_scores(scores, type_codes)
    group_sizes = np.add.reduceat(indicators, edges[:-1])
    deviation = np.abs(weighted @ indicators)
    variance = variances @ (group_sizes * (1 - group_sizes / np.diff(edges)[:, None]))
    is_single_type = len(edges) == 2
    continuity_correction = 0.5 / (n + 1) if is_single_type else 0.0
    with np.errstate(divide="ignore", invalid="ignore"):
        p_values = chdtrc(1, np.maximum(deviation - continuity_correction, 0) ** 2 / variance)
    if is_single_type:
        has_no_ties = (scores**2).sum(axis=1) * n**2 > (n**3 - n) / 12 - 0.25
        smaller_sizes = np.minimum(group_sizes[0], n - group_sizes[0]).astype(int)
        for variable in np.flatnonzero((smaller_sizes <= _MAX_EXACT_GROUP_SIZE) & has_no_ties.any()):
            size = smaller_sizes[variable]
            u = np.rint(size * (n - size) / 2 - deviation[has_no_ties, variable] * (n + 1)).astype(int)
            p_values[has_no_ties, variable] = np.minimum(2 * _compute_u_distribution(size, n - size)[u], 1)
    return np.asarray(p_values)


def _compute_u_distribution(small_size: int, large_size: int) -> Float64Array:
    """Return P(U ≤ u) up to the median. The frequencies are the coefficients of a Gaussian binomial."""
    probabilities = np.zeros(small_size * large_size // 2 + 1)
    probabilities[0] = 1
    for factor in range(1, small_size + 1):
        probabilities[large_size + factor :] -= probabilities[: -large_size - factor].copy()
        for offset in range(factor):
            probabilities[offset::factor] = probabilities[offset::factor].cumsum()
        probabilities *= factor / (large_size + factor)
    return probabilities.cumsum()


def compute_multigroup_p_values(scores: Float64Array, indicators: Float64Array, type_codes: IndexArray) -> Float64Array:
    """Return each feature's Kruskal-Wallis p-value for one variable, one-hot in ``indicators`` (rows, groups - 1)."""
    weighted, variances = _compute_van_elteren_scores(scores, type_codes)
    counts = [
        (indicators[start:stop].sum(axis=0), stop - start) for start, stop in pairwise(find_run_boundaries(type_codes))
    ]
    covariances = np.array(
        [np.diag(group_sizes) - np.outer(group_sizes, group_sizes) / size for group_sizes, size in counts]
    )
    variance, eigenvectors = np.linalg.eigh(np.tensordot(variances, covariances, 1))
    is_informative = variance > 1e-9  # groups that never share a cancer type cannot be compared
    deviation = np.einsum("fg,fga->fa", weighted @ indicators, eigenvectors)
    statistic = (deviation**2 / np.where(is_informative, variance, np.inf)).sum(axis=1)
    return np.asarray(chdtrc(is_informative.sum(axis=1), statistic))
