"""Selection of k, and validity and stability scores of a clustering."""

from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from threadpoolctl import threadpool_limits

from histoatlas_core.array_types import Float64Array, IndexArray
from histoatlas_core.statistics.clustering.config import ClusterConfig
from histoatlas_core.statistics.clustering.k_means import KMeansFit, fit_k_means

_MIN_PATIENTS_FOR_THREADS = 500
"""With fewer patients, threads cost more than they save."""
_DISTANCE_BLOCK_MIB = 16
"""Memory for each block of pairwise distances. The default of scikit-learn is 1 GiB."""


class ClusterValidityScores(NamedTuple):
    silhouette: float
    calinski_harabasz: float
    davies_bouldin: float


class ClusterStability(NamedTuple):
    ari: float
    """Mean adjusted Rand index between the clustering and that of each subsample."""
    jaccard: Float64Array
    """Each cluster's mean Jaccard index with its best match in a subsample."""


def get_max_cluster_count(points: Float64Array) -> int:
    """Return the largest k for which some cluster has more than one distinct point."""
    return len(np.unique(points.astype(np.float32), axis=0)) - 1


@dataclass(frozen=True)
class KMeansClusterer:
    config: ClusterConfig
    seed: int
    threads: int = 1

    def fit(self, points: Float64Array, ks: Sequence[int]) -> dict[int, KMeansFit]:
        all_rows = np.arange(len(points))
        return dict(zip(ks, self._fit_all(points, [(all_rows, k, self.seed) for k in ks]), strict=True))

    def estimate_stability(self, points: Float64Array, labels: IndexArray) -> ClusterStability:
        """Recluster random subsamples, and compare each with ``labels`` on the sampled patients (Hennig 2007)."""
        from sklearn.metrics import adjusted_rand_score

        rng = np.random.default_rng(self.seed)
        k = int(labels.max()) + 1
        size = max(round(self.config.subsample_fraction * len(points)), k)
        point_ids = np.unique(points.astype(np.float32), axis=0, return_inverse=True)[1]
        subsamples = [np.sort(rng.choice(len(points), size, replace=False)) for _ in range(self.config.subsamples)]
        problems = [(rows, min(k, len(np.unique(point_ids[rows]))), int(rng.integers(2**31))) for rows in subsamples]
        ari = []
        jaccard = np.zeros(k)
        sampled_counts = np.zeros(k)
        for rows, fit in zip(subsamples, self._fit_all(points, problems), strict=True):
            intersections = np.bincount(labels[rows] * k + fit.labels, minlength=k * k).reshape(k, k)
            unions = intersections.sum(axis=1, keepdims=True) + intersections.sum(axis=0) - intersections
            jaccard += (intersections / np.maximum(unions, 1)).max(axis=1)
            sampled_counts += intersections.any(axis=1)
            ari.append(adjusted_rand_score(labels[rows], fit.labels))
        return ClusterStability(float(np.mean(ari)), jaccard / np.where(sampled_counts > 0, sampled_counts, np.nan))

    def _fit_all(self, points: Float64Array, problems: Iterable[tuple[IndexArray, int, int]]) -> list[KMeansFit]:
        """Fit each (rows, k, seed) with single-threaded BLAS, so that rounding does not depend on the thread count."""
        points_float32 = points.astype(np.float32)

        def fit_problem(problem: tuple[IndexArray, int, int]) -> KMeansFit:
            rows, k, seed = problem
            return fit_k_means(points_float32[rows], k, self.config.starts, seed)

        threads = self.threads if len(points) >= _MIN_PATIENTS_FOR_THREADS else 1
        with threadpool_limits(1, "blas"), ThreadPoolExecutor(threads) as pool:
            return list(pool.map(fit_problem, problems))


def compute_validity_scores(points: Float64Array, labels: IndexArray) -> ClusterValidityScores:
    """Return the silhouette, Calinski-Harabasz and Davies-Bouldin scores of one clustering."""
    from sklearn import config_context, metrics

    with config_context(working_memory=_DISTANCE_BLOCK_MIB):
        return ClusterValidityScores(
            float(metrics.silhouette_score(points, labels)),
            float(metrics.calinski_harabasz_score(points, labels)),
            float(metrics.davies_bouldin_score(points, labels)),
        )


def find_elbow(inertia: dict[int, float]) -> int:
    """Return the k farthest from the chord of the inertia curve, with both axes scaled to [0, 1]."""
    ks = sorted(inertia)
    curve = np.array([inertia[k] for k in ks])
    # Scaling the axes multiplies every distance from the chord by the same number.
    return ks[int(np.argmax(np.abs(curve - np.interp(ks, [ks[0], ks[-1]], curve[[0, -1]]))))]


def choose_k(points: Float64Array, fits: dict[int, KMeansFit], scores: dict[int, ClusterValidityScores]) -> int:
    """Return the elbow of the inertia curve, or 2.

    The elbow cannot be k = 2, which lies on the chord. So 2 is chosen if it is the elbow of the curve extended to k = 1
    and also has the best silhouette score.
    """
    inertia = {k: fit.inertia for k, fit in fits.items()}
    extended_elbow = find_elbow({1: float(np.square(points - points.mean(axis=0)).sum())} | inertia)
    return 2 if extended_elbow == 2 == max(scores, key=lambda k: scores[k].silhouette) else find_elbow(inertia)
