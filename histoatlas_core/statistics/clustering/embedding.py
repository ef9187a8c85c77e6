"""Standardisation of the feature matrix, and its UMAP embedding (McInnes, Healy and Melville 2018, arXiv 1802.03426).

umap-learn compiles itself on first use, which takes far longer than the rest of a small study. This module implements
the same algorithm for Euclidean distance and two dimensions only, and is tested against umap-learn.
"""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np
import polars as pl
from threadpoolctl import threadpool_limits

from histoatlas_core.array_types import BoolArray, Float64Array

if TYPE_CHECKING:
    from scipy.sparse import csr_array

_PAIRS_PER_BLOCK = 1 << 20
_LAYOUT_SIDE = 10.0
_NEGATIVE_SAMPLE_RATE = 5
_MAX_POINTS_FOR_DENSE_SOLVER = 500


def standardize_features(features: pl.DataFrame) -> tuple[pl.DataFrame, BoolArray]:
    """Drop empty and constant features, impute medians, and compute z-scores (ddof=1).

    Also returns the mask of the rows kept. A patient who has none of the features is dropped instead of being imputed.
    """
    features = features.cast(pl.Float64).fill_nan(None)
    varying = [column.name for column in features if column.drop_nulls().n_unique() > 1]
    if not varying:
        return pl.DataFrame(), np.zeros(features.height, dtype=bool)
    values = features[varying].to_numpy()
    has_features = np.isfinite(values).any(axis=1)
    values = np.where(np.isfinite(values), values, np.nanmedian(values, axis=0))[has_features]
    return pl.DataFrame(
        (values - values.mean(axis=0)) / values.std(axis=0, ddof=1), varying, orient="row"
    ), has_features


def _iter_squared_distances(points: Float64Array) -> Iterator[Float64Array]:
    """Yield blocks of rows of the squared distance matrix. Duplicate points may be a rounding error apart."""
    squared_norms = np.vecdot(points, points)
    step = max(_PAIRS_PER_BLOCK // len(points), 1)
    for first in range(0, len(points), step):
        block = -2 * points[first : first + step] @ points.T
        block += squared_norms
        block += squared_norms[first : first + step, None]
        np.fill_diagonal(block[:, first:], 0)
        yield np.maximum(block, 0, out=block)


def build_fuzzy_graph(points: Float64Array, neighbor_count: int) -> csr_array:
    """Build the symmetric fuzzy graph from exact nearest neighbours. As in umap-learn, a point is its own neighbour."""
    from scipy.sparse import csr_array

    n = len(points)
    other_count = min(neighbor_count, len(points)) - 1
    candidates = np.vstack(
        [block.argpartition(other_count)[:, : other_count + 1].copy() for block in _iter_squared_distances(points)]
    )
    # Move each point itself to the end. It may be absent if it has many duplicates.
    self_last_order = (candidates == np.arange(n)[:, None]).argsort(kind="stable")
    nearest = np.take_along_axis(candidates, self_last_order[:, :other_count], axis=1)
    distances = np.column_stack([np.linalg.norm(points - points[column], axis=1) for column in nearest.T])
    min_distances = np.where(distances > 0, distances, np.inf).min(axis=1, keepdims=True)
    excess_distances = np.maximum(distances - min_distances, 0)
    scale = np.maximum(distances.sum(axis=1, keepdims=True) / (other_count + 1), 1e-12)
    low, high = 1e-3 * scale, 1e3 * scale
    for _ in range(40):
        bandwidth = np.sqrt(low * high)
        is_too_wide = np.exp(-excess_distances / bandwidth).sum(axis=1, keepdims=True) > np.log2(other_count + 1)
        low = np.where(is_too_wide, low, bandwidth)
        high = np.where(is_too_wide, bandwidth, high)
    directed = csr_array(
        (np.exp(-excess_distances / bandwidth).ravel(), nearest.ravel(), np.arange(n + 1) * other_count), shape=(n, n)
    )
    graph = directed + directed.T - directed * directed.T
    graph.sort_indices()
    return graph


def fit_similarity_curve(min_dist: float) -> tuple[float, float]:
    """Fit a and b so that 1 / (1 + a·d^(2b)) approximates 1 up to ``min_dist``, and exp(min_dist − d) beyond it."""
    from scipy.optimize import curve_fit

    distance = np.linspace(0, 3, 300)
    target = np.minimum(np.exp(min_dist - distance), 1)
    (a, b), _ = curve_fit(lambda d, a, b: 1 / (1 + a * d ** (2 * b)), distance, target)
    return float(a), float(b)


def _initialize_layout(points: Float64Array, graph: csr_array, rng: np.random.Generator) -> Float64Array:
    """Return the spectral layout of ``graph``, or the first two principal components if the graph is disconnected."""
    from scipy.sparse.csgraph import connected_components
    from scipy.sparse.linalg import eigsh

    if connected_components(graph)[0] > 1:
        centred = np.column_stack([points - points.mean(axis=0), np.zeros(len(points))])
        layout = centred @ np.linalg.eigh(centred.T @ centred)[1][:, [-1, -2]]
    else:
        scale = 1 / np.sqrt(graph.sum(axis=1))
        normalized_adjacency = (graph * scale[:, None] * scale).tocsr()
        if len(points) <= _MAX_POINTS_FOR_DENSE_SOLVER:
            vectors = np.linalg.eigh(normalized_adjacency.toarray())[1]
        else:
            vectors = eigsh(normalized_adjacency, k=3, which="LA", v0=rng.random(len(points)), ncv=60, tol=1e-4)[1]
        layout = vectors[:, [-2, -3]]
    layout = layout + rng.normal(scale=1e-5 * np.abs(layout).max(), size=layout.shape)
    return np.ascontiguousarray(_LAYOUT_SIDE * (layout - layout.min(axis=0)) / np.ptp(layout, axis=0))


def compute_umap(points: Float64Array, neighbor_count: int, min_dist: float, epochs: int, seed: int) -> Float64Array:
    """Embed points in two dimensions with UMAP.

    Parameters
    ----------
    points : ndarray of shape (patients, features)
        At least three points, not all equal.
    neighbor_count : int
        Size of each neighbourhood, including the point itself.
    min_dist : float
        Distance in the embedding below which points count as fully similar.
    epochs : int
        Number of epochs of stochastic gradient descent.
    seed : int
        Seed of the initial layout and the negative samples.

    Returns
    -------
    ndarray of shape (patients, 2)
        The embedding.
    """
    from histoatlas_core.statistics.clustering.embedding_kernel import run_sgd_epoch

    rng = np.random.default_rng(seed)
    a, b = fit_similarity_curve(min_dist)
    with threadpool_limits(1):  # gradient descent amplifies rounding differences between thread counts
        graph = build_fuzzy_graph(points, neighbor_count)
        layout = _initialize_layout(points, graph, rng)
    edges = graph.tocoo()
    heads = edges.row.astype(np.int64)
    tails = edges.col.astype(np.int64)
    rates = edges.data / edges.data.max()
    for epoch in range(epochs):
        active_edges = np.flatnonzero(np.floor(rates * (epoch + 1)) > np.floor(rates * epoch))
        negative_samples = rng.integers(len(points), size=(len(active_edges), _NEGATIVE_SAMPLE_RATE))
        run_sgd_epoch(layout, heads[active_edges], tails[active_edges], negative_samples, a, b, 1 - epoch / epochs)
    return layout
