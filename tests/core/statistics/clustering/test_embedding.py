"""Tests of feature standardisation and the UMAP embedding."""

import json
import os
import subprocess
import sys

import numpy as np
import polars as pl
import pytest
from sklearn.impute import SimpleImputer
from sklearn.manifold import trustworthiness
from sklearn.metrics import silhouette_score

from histoatlas_core.statistics.clustering.embedding import (
    build_fuzzy_graph,
    compute_umap,
    fit_similarity_curve,
    standardize_features,
)

UMAP_LEARN_SCRIPT = """
import json, sys
import numpy as np
from umap.umap_ import UMAP, find_ab_params
points = np.array(json.load(sys.stdin))
graph = UMAP(n_neighbors=15, random_state=42, transform_mode="graph").fit(points).graph_
print(json.dumps([graph.toarray().tolist(), find_ab_params(1.0, 0.1)]))
"""


def test_standardize_drops_imputes_and_scales():
    features = pl.DataFrame(
        {"a": [1, 2, None, 10, None], "empty": [None] * 5, "flat": [3, 3, None, 3, 3], "b": [0, np.nan, 1, 5, None]},
        schema=dict.fromkeys(("a", "empty", "flat", "b"), pl.Float64),
    )
    points, has_features = standardize_features(features)
    assert points.columns == ["a", "b"]
    assert has_features.tolist() == [True, True, True, True, False]
    imputed = SimpleImputer(strategy="median").fit_transform(features["a", "b"].to_numpy()[:4])
    np.testing.assert_allclose(points.to_numpy(), (imputed - imputed.mean(axis=0)) / imputed.std(axis=0, ddof=1))


def test_graph_and_curve_match_umap_learn():
    points = np.random.default_rng(0).normal(size=(60, 6)).astype(np.float32).astype(float)
    environment = os.environ | {"NUMBA_DISABLE_JIT": "1"}
    process = subprocess.run(
        [sys.executable, "-c", UMAP_LEARN_SCRIPT],
        input=json.dumps(points.tolist()),
        env=environment,
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stderr
    graph, curve = json.loads(process.stdout)
    np.testing.assert_allclose(build_fuzzy_graph(points, 15).toarray(), graph, atol=1e-4)
    assert fit_similarity_curve(0.1) == pytest.approx(curve)


def test_layout_unrolls_swiss_roll():
    rng = np.random.default_rng(0)
    angle = rng.uniform(1.5 * np.pi, 4.5 * np.pi, 700)
    height = rng.uniform(0, 12, 700)
    roll = np.column_stack([angle * np.cos(angle), height, angle * np.sin(angle)])
    layout = compute_umap(roll, 15, 0.1, 200, seed=42)
    assert trustworthiness(roll, layout) > 0.99 > trustworthiness(roll, roll[:, [0, 2]])


def test_layout_separates_groups_and_is_deterministic_per_seed():
    rng = np.random.default_rng(0)
    groups = np.arange(150) % 5
    points = rng.normal(size=(150, 10)) + 12 * np.eye(10)[groups]
    layout = compute_umap(points, 15, 0.1, 200, seed=42)
    assert silhouette_score(layout, groups) > 0.7
    np.testing.assert_array_equal(layout, compute_umap(points, 15, 0.1, 200, seed=42))
    assert not np.allclose(layout, compute_umap(points, 15, 0.1, 200, seed=43))


@pytest.mark.parametrize("points", [np.arange(4.0)[:, None], np.repeat([[0.0], [1.0]], 20, axis=0)])
def test_single_feature_and_duplicate_points_give_finite_layout(points):
    assert np.isfinite(compute_umap(points, 15, 0.1, 50, seed=0)).all()
