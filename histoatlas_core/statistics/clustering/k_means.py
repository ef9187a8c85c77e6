"""K-means vectorised over its restarts: Lloyd's algorithm with greedy k-means++ initialisation, as in scikit-learn.

A study needs hundreds of small fits, for which scikit-learn's per-call overhead exceeds the arithmetic.
"""

import math
from typing import NamedTuple

import numpy as np

from histoatlas_core.array_types import Float32Array, IndexArray

_MAX_ITERATIONS = 300
_CONVERGENCE_TOLERANCE = 1e-4
"""A restart has converged when its centres' total squared shift is below this fraction of the mean feature variance."""


class KMeansFit(NamedTuple):
    labels: IndexArray
    """Cluster index of each point, in order of descending cluster size."""
    inertia: float


class _Points:
    def __init__(self, points: Float32Array) -> None:
        self.values = points - points.mean(axis=0)
        squared_norms = np.vecdot(self.values, self.values)
        ones = np.ones(len(points), np.float32)
        self.values_with_ones = np.column_stack((self.values, ones))
        self._terms = np.vstack((-2 * self.values.T, ones, squared_norms))

    def compute_squared_distances(self, centers: Float32Array) -> Float32Array:
        """Return distances (starts, centres, points) from ``centers`` (starts, centres, features) in one matrix
        product.
        """
        terms = np.ones((*centers.shape[:2], len(self._terms)), np.float32)
        terms[..., :-2] = centers
        terms[..., -2] = np.vecdot(centers, centers)
        return (terms.reshape(-1, len(self._terms)) @ self._terms).reshape(*centers.shape[:2], -1)


def _initialize_centers(points: _Points, k: int, starts: int, rng: np.random.Generator) -> Float32Array:
    """Choose each centre as the best of a few candidates, sampled by squared distance from the earlier centres."""
    n = len(points.values)
    start_indices = np.arange(starts)
    center_indices = [rng.integers(n, size=starts)]
    min_distances = points.compute_squared_distances(points.values[center_indices[0], None])
    for uniforms in rng.random((k - 1, starts, 2 + int(math.log(k)))):
        cumulative = np.maximum(min_distances, 0).cumsum(dtype=float)  # one cumulative sum over all restarts
        ends = np.append(0, cumulative[n - 1 :: n])[:, None]
        candidates = (
            cumulative.searchsorted(ends[:-1] + uniforms * (ends[1:] - ends[:-1])) - n * start_indices[:, None]
        ).clip(0, n - 1)
        candidate_distances = np.minimum(points.compute_squared_distances(points.values[candidates]), min_distances)
        best = candidate_distances.sum(axis=2).argmin(axis=1)
        center_indices.append(candidates[start_indices, best])
        min_distances = candidate_distances[start_indices, best, None]
    return np.asarray(points.values[np.transpose(center_indices)])


def fit_k_means(values: Float32Array, k: int, starts: int, seed: int) -> KMeansFit:
    """Return the fit with the lowest inertia out of ``starts`` restarts. ``values`` must have ``k`` distinct rows."""
    points = _Points(values)
    centers = _initialize_centers(points, k, starts, np.random.default_rng(seed))
    active = np.arange(starts)
    cluster_indices = np.arange(k, dtype=np.min_scalar_type(k))[:, None]
    tolerance = _CONVERGENCE_TOLERANCE * np.square(points.values).mean()
    for _ in range(_MAX_ITERATIONS):
        old_centers = centers[active]
        distances = points.compute_squared_distances(old_centers)
        # Equivalent to argmin, which is slow along any axis but the last.
        labels = ((distances == distances.min(axis=1, keepdims=True)) * cluster_indices).max(axis=1, keepdims=True)
        np.copyto(distances, labels == cluster_indices)
        sums = (distances.reshape(-1, len(values)) @ points.values_with_ones).reshape(len(active), k, -1)
        sizes = sums[..., -1:]
        centers[active] = new_centers = np.where(sizes > 0, sums[..., :-1] / np.maximum(sizes, 1), old_centers)
        active = active[np.square(new_centers - old_centers).sum(axis=(1, 2)) > tolerance]
        if not len(active):
            break
    distances = points.compute_squared_distances(centers)
    best = distances.min(axis=1).sum(axis=1, dtype=float).argmin()
    nearest = distances[best].argmin(axis=0)
    _, first, labels, counts = np.unique(nearest, return_index=True, return_inverse=True, return_counts=True)
    inertia = np.square(points.values - centers[best, nearest]).sum(dtype=float)
    return KMeansFit(np.argsort(np.lexsort((first, -counts)))[labels], float(inertia))
