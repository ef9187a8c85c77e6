"""Tests of k-means, the selection of k, cluster stability and cluster names."""

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal
from sklearn import metrics
from sklearn.cluster import KMeans

from histoatlas_core.statistics.clustering.config import ClusterConfig
from histoatlas_core.statistics.clustering.k_means import fit_k_means
from histoatlas_core.statistics.clustering.levels import cluster_cohort
from histoatlas_core.statistics.clustering.model_selection import KMeansClusterer, find_elbow
from histoatlas_core.statistics.clustering.profiles import compute_cluster_profiles, generate_cluster_name
from histoatlas_core.statistics.clustering.site_effects import compute_site_variance_explained

FAST_CONFIG = ClusterConfig(subsamples=4, starts=3, umap_epochs=20)


def build_cohort(values, types=None):
    n = len(values)
    patients = pl.DataFrame(
        {"patient": [f"p{i:03}" for i in range(n)], "cancer_type": types or ["A"] * n, "site": [None] * n},
        schema=dict.fromkeys(("patient", "cancer_type", "site"), pl.String),
    )
    features = pl.DataFrame({f"f{i}": column for i, column in enumerate(np.asarray(values, float).T)}, nan_to_null=True)
    return patients, features, features


def simulate_blobs(sizes, seed=0):
    truth = np.repeat(np.arange(len(sizes)), sizes)
    return np.random.default_rng(seed).normal(size=(len(truth), 6)) + 9 * np.eye(6)[truth], truth


def cluster_six_blobs(threads):
    values, truth = simulate_blobs([50, 40, 30, 20, 35, 25])
    types = ["A"] * 140 + ["B"] * 60
    config = FAST_CONFIG.model_copy(update={"l1_k": 6})
    return values, truth, cluster_cohort(*build_cohort(values, types), config, seed=42, threads=threads)


@pytest.fixture(scope="module")
def clustered_blobs():
    return cluster_six_blobs(threads=1)


def test_both_levels_recover_true_groups(clustered_blobs):
    _, truth, result = clustered_blobs
    assert result.patients["l1"].to_list() == np.array([1, 2, 4, 6, 3, 5])[truth].tolist()
    assert result.patients["l2"].to_list() == np.array([1, 2, 3, 4, 1, 2])[truth].tolist()
    assert result.scores.filter(level="L1")["k"].to_list() == [5, 6, 10, 15, 20]
    assert result.scores.filter("chosen")["cancer_type", "k"].rows() == [("PANCAN", 6), ("A", 4), ("B", 2)]


def test_scores_match_scikit_learn(clustered_blobs):
    values, truth, result = clustered_blobs
    z = (values - values.mean(axis=0)) / values.std(axis=0, ddof=1)
    l1 = result.scores.filter("chosen", level="L1").row(0, named=True)
    assert l1["inertia"] == pytest.approx(KMeans(6, n_init=10, random_state=1).fit(z).inertia_, rel=1e-5)
    for score in ("silhouette", "calinski_harabasz", "davies_bouldin"):
        assert l1[score] == pytest.approx(getattr(metrics, f"{score}_score")(z, truth))
    assert l1["ari"] == 1


def test_summary_describes_largest_cluster(clustered_blobs):
    _, _, result = clustered_blobs
    first = result.summary.row(0, named=True)
    assert (first["n"], first["jaccard"], first["stable"], first["main_cancer_type"]) == (50, 1, True, "A")
    assert first["name"].startswith("High f0")


def test_results_are_independent_of_thread_count(clustered_blobs):
    for actual, threaded in zip(clustered_blobs[-1], cluster_six_blobs(threads=3)[-1], strict=True):
        assert_frame_equal(actual, threaded, check_exact=True)


@pytest.mark.parametrize(("n", "k"), [(30, 12), (400, 3), (1200, 10)])
def test_k_means_matches_scikit_learn_on_unclustered_data(n, k):
    values = np.random.default_rng(n).exponential(size=(n, 8))
    fits = [fit_k_means(values.astype(np.float32), k, 10, seed) for seed in range(4)]
    expected = [KMeans(k, n_init=10, random_state=seed).fit(values).inertia_ for seed in range(4)]
    assert np.mean([fit.inertia for fit in fits]) < 1.01 * np.mean(expected)
    labels = fits[0].labels
    centres = np.array([values[labels == cluster].mean(axis=0) for cluster in range(k)])
    assert fits[0].inertia == pytest.approx(np.square(values - centres[labels]).sum(), rel=1e-3)
    assert (metrics.pairwise_distances_argmin(values, centres) == labels).mean() > 0.995


def test_elbow_is_farthest_from_the_normalised_chord():
    rng = np.random.default_rng(0)
    for _ in range(50):
        inertia = np.sort(rng.exponential(size=7))[::-1] * 1000
        x = np.linspace(0, 1, 7)
        y = (inertia - inertia.min()) / np.ptp(inertia)
        assert find_elbow(dict(zip(range(2, 9), inertia, strict=True))) == 2 + np.argmax(np.abs(x + y - 1) / np.sqrt(2))


def test_stability_is_best_jaccard_and_low_on_noise():
    values, truth = simulate_blobs([60, 30, 30])
    wrong_labels = np.where(truth == 0, np.arange(120) % 2, 2)  # splits one group, and merges the other two
    clusterer = KMeansClusterer(ClusterConfig(subsamples=10, starts=3), seed=0)
    result = clusterer.estimate_stability(values, wrong_labels)
    np.testing.assert_allclose(result.jaccard, 0.5, atol=0.04)
    assert result.ari == pytest.approx(metrics.adjusted_rand_score(truth, wrong_labels), abs=0.02)
    noise = np.random.default_rng(0).normal(size=(120, 20))
    assert clusterer.estimate_stability(noise, clusterer.fit(noise, [4])[4].labels).jaccard.max() < 0.6


def test_cluster_name_skips_correlated_and_mostly_missing_features():
    rng = np.random.default_rng(0)
    is_member = np.arange(200) < 20
    density = rng.normal(size=200) + 3 * is_member
    features = pl.DataFrame(
        {
            "cell_density": density,
            "cell_gap": -density + rng.normal(scale=0.5, size=200) + is_member / 2,
            "stroma": rng.normal(size=200) - 1.5 * is_member,
            "rare": np.where(is_member, np.nan, rng.normal(size=200)),
        },
        nan_to_null=True,
    )
    features[0, "rare"] = 50.0
    profile = compute_cluster_profiles(features, features.select(pl.all().exp()), np.where(is_member, 2, 1))
    row = profile.filter(cluster=2, feature="cell_density").row(0, named=True)
    assert row["z"] == pytest.approx((density[is_member].mean() - density.mean()) / density.std(ddof=1))
    assert (row["median"], row["cohort_median"]) == pytest.approx(
        [np.median(np.exp(d)) for d in (density[is_member], density)]
    )
    points = features.fill_null(0)
    assert generate_cluster_name(profile.filter(cluster=2), 20, points, FAST_CONFIG) == "High cell density, low stroma"
    assert generate_cluster_name(profile.filter(cluster=1), 180, points, FAST_CONFIG) == "Near the average"


@pytest.mark.parametrize(
    ("values", "reason"),
    [
        (np.ones((1, 3)), "no feature varies"),
        (np.eye(2), "2 with features, under min_patients = 10"),
        (np.eye(5), "5 with features"),
        (np.ones((20, 3)), "no feature varies"),
        (np.full((20, 3), np.nan), "no feature varies"),
        (np.tile(np.eye(2), (10, 1)), "2 with distinct features"),
    ],
)
def test_unclusterable_cohort_reports_reason(values, reason):
    result = cluster_cohort(*build_cohort(values), FAST_CONFIG, seed=0)
    assert result.patients["l1"].null_count() == result.patients["l2"].null_count() == len(values)
    assert result.summary.is_empty()
    assert [reason in status for status in result.scores["status"]] == [True, True]


def test_feature_names_may_equal_result_column_names():
    names = ["feature", "value", "cluster", "site", "z", "n"]
    patients, features, _ = build_cohort(simulate_blobs([10, 10, 10])[0])
    features.columns = names
    result = cluster_cohort(patients, features, features, FAST_CONFIG, seed=0)
    assert result.profiles.filter(level="L1", cluster=1)["feature"].to_list() == names
    assert (
        compute_site_variance_explained(features, patients["cancer_type"], pl.Series(["s", "t"] * 15))[
            "feature"
        ].to_list()
        == names
    )


def test_small_cancer_type_and_featureless_patient_get_null_labels():
    values = np.random.default_rng(0).normal(size=(20, 3))
    values[0] = np.nan
    result = cluster_cohort(*build_cohort(values, ["A"] * 18 + ["B"] * 2), FAST_CONFIG, seed=0)
    assert result.patients.null_count().row(0) == (0, 0, 1, 1, 1, 3)
    assert result.patients["l1"].max() == 2
    assert result.scores.filter(level="L1")["k"].to_list() == [2, 5, 10, 15]
    assert "too few patients" in result.scores.filter(cancer_type="B")["status"].item()
