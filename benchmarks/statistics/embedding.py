"""Compare k-means with scikit-learn's and UMAP with umap-learn's, in single-thread CPU time and quality of fit."""

import argparse
import time

import numpy as np
from sklearn.cluster import KMeans
from sklearn.manifold import trustworthiness
from sklearn.neighbors import NearestNeighbors
from threadpoolctl import threadpool_limits

from histoatlas_core.statistics.clustering.embedding import compute_umap
from histoatlas_core.statistics.clustering.k_means import fit_k_means


def embed_with_histoatlas(points):
    return compute_umap(points, neighbor_count=15, min_dist=0.1, epochs=500, seed=42)


def embed_with_umap_learn(points):
    from umap import UMAP

    return UMAP(n_neighbors=15, min_dist=0.1, random_state=42, n_jobs=1).fit_transform(points)


def compute_neighbor_recall(points, layout):
    before, after = (
        NearestNeighbors(n_neighbors=15).fit(coordinates).kneighbors_graph() for coordinates in (points, layout)
    )
    return before.multiply(after).sum() / before.sum()


def compare_k_means(points):
    fits = {
        "HistoAtlas": lambda seed: fit_k_means(points, 10, 10, seed).inertia,
        "sklearn": lambda seed: KMeans(10, n_init=10, random_state=seed).fit(points).inertia_,
    }
    print(f"K-means of {len(points)} patients: 50 fits, each with k = 10 and 10 starts")
    for name, fit in fits.items():
        start = time.process_time()
        inertia = np.mean([fit(seed) for seed in range(50)])
        print(f"{name:11}{time.process_time() - start:6.2f} CPU s   mean inertia {inertia:.0f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--patients", type=int, default=2000)
    n = parser.parse_args().patients
    rng = np.random.default_rng(0)
    factors = rng.normal(size=(n, 6)) + 2 * rng.normal(size=(24, 6))[rng.integers(24, size=n)]
    points = factors @ rng.normal(size=(6, 40)) + rng.normal(size=(n, 40))
    for size in (100, n):
        compare_k_means(points[:size].astype(np.float32))
    print(f"UMAP of {n} patients, 40 features; the time includes imports and compilation")
    for name, embed in (("HistoAtlas", embed_with_histoatlas), ("umap-learn", embed_with_umap_learn)):
        start = time.process_time()
        layout = embed(points)
        seconds = time.process_time() - start
        trust = trustworthiness(points, layout, n_neighbors=15)
        recall = compute_neighbor_recall(points, layout)
        print(f"{name:11}{seconds:6.1f} CPU s   trustworthiness {trust:.4f}   neighbours kept {recall:.3f}")


if __name__ == "__main__":
    with threadpool_limits(1):
        main()
