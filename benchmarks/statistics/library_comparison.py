"""Compare the smaller custom estimators with library equivalents, in single-thread CPU time and in results.

    python -m benchmarks.statistics.library_comparison

Both sides of a comparison get the same input, and neither is extrapolated. Imports and compilation are not timed.
Batched Cox, RMST, ANCOVA, Spearman, GSEA, UMAP and k-means have their own scripts.
"""

import warnings
from collections.abc import Callable

import numpy as np
import pandas as pd
import polars as pl
from lifelines import CoxPHFitter, KaplanMeierFitter
from numpy.typing import ArrayLike
from scipy import stats
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from statsmodels.duration.survfunc import survdiff
from statsmodels.stats.contingency_tables import StratifiedTable
from statsmodels.stats.multitest import multipletests
from threadpoolctl import threadpool_limits

from benchmarks.statistics.cpu_time import measure_cpu_seconds
from histoatlas_core.prediction.prognosis.elastic_net import ElasticNetProblem
from histoatlas_core.prediction.prognosis.outcomes import Outcome
from histoatlas_core.prediction.roc import compute_auc
from histoatlas_core.prediction.transport.lda import predict_log_odds
from histoatlas_core.statistics.clustering.site_effects import compute_site_variance_explained
from histoatlas_core.statistics.clustering.survival import compute_log_rank_p_values
from histoatlas_core.statistics.enrichment.odds_ratios import run_enrichment_tests
from histoatlas_core.statistics.inference.config import AssociationConfig
from histoatlas_core.statistics.inference.results import adjust_benjamini_hochberg
from histoatlas_core.statistics.survival.kaplan_meier import fit_kaplan_meier

PATIENT_COUNT, FEATURE_COUNT, CLUSTER_COUNT = 400, 40, 5
MIN_TIMED_SECONDS = 0.2


def compare_implementations(
    name: str, custom: Callable[[], ArrayLike], library_name: str, library: Callable[[], ArrayLike]
) -> None:
    """Print a Markdown table row with both CPU times, their ratio and the largest absolute difference in results."""
    difference = np.abs(np.asarray(custom()) - np.asarray(library())).max()
    seconds = []
    for function in (custom, library):
        once = measure_cpu_seconds(function, 1)
        repeats = int(MIN_TIMED_SECONDS / max(once, 1e-5))
        seconds.append(measure_cpu_seconds(function, repeats) if repeats > 1 else once)
    print(
        f"| {name} | {1000 * seconds[0]:.3f} | {library_name} | {1000 * seconds[1]:.2f} "
        f"| {seconds[1] / seconds[0]:,.1f}× | {difference:.0e} |"
    )


def compare_elastic_nets(features: np.ndarray, survival: Outcome, positive: np.ndarray) -> None:
    terms = np.vstack([np.ones(PATIENT_COUNT), features.T])
    table = pd.DataFrame(features).assign(time=survival.time_days, event=survival.events)
    penalty, l1_ratio = 0.05, 0.5
    compare_implementations(
        "Cox elastic net, one fit (coefficients)",
        lambda: ElasticNetProblem(terms, survival, 0).fit_coefficients(penalty, l1_ratio).coefficients[1:],
        "lifelines",
        lambda: CoxPHFitter(penalizer=penalty, l1_ratio=l1_ratio).fit(table, "time", "event").params_,
    )
    logistic = LogisticRegression(alpha=penalty * PATIENT_COUNT, l1_ratio=l1_ratio, solver="newton-cd-gram")
    compare_implementations(
        "Logistic elastic net, one fit (coefficients)",
        lambda: ElasticNetProblem(terms, Outcome(positive), 0).fit_coefficients(penalty, l1_ratio).coefficients[1:],
        "scikit-learn",
        lambda: logistic.fit(features, positive).coef_[0],
    )


def compare_classification(features: np.ndarray, positive: np.ndarray) -> None:
    lda = make_pipeline(StandardScaler(), LinearDiscriminantAnalysis("lsqr", "auto", [0.5, 0.5]))
    compare_implementations(
        "Shrinkage LDA, one fold (log odds)",
        lambda: predict_log_odds(features[:300], positive[:300], features[300:]),
        "scikit-learn",
        lambda: lda.fit(features[:300], positive[:300]).decision_function(features[300:]),
    )
    compare_implementations(
        "AUC from DeLong's placement values",
        lambda: compute_auc(features[:, 0], positive),
        "scikit-learn",
        lambda: roc_auc_score(positive, features[:, 0]),
    )


def compare_survival(survival: Outcome, labels: np.ndarray, strata: np.ndarray) -> None:
    time_days, events = survival.time_days, survival.events
    compare_implementations(
        "Kaplan-Meier curve",
        lambda: fit_kaplan_meier(time_days, events).survival,
        "lifelines",
        lambda: KaplanMeierFitter().fit(time_days, events).survival_function_.iloc[1:, 0],
    )
    members = labels[:, None] == np.arange(CLUSTER_COUNT)
    compare_implementations(
        f"Stratified log-rank, {CLUSTER_COUNT} clusters (p)",
        lambda: compute_log_rank_p_values(members, time_days, events, strata),
        "statsmodels",
        lambda: [survdiff(time_days, events, member, strata=strata)[1] for member in members.T],
    )


def compare_enrichment(traits: np.ndarray, labels: np.ndarray, strata: np.ndarray) -> None:
    clusters, config = range(CLUSTER_COUNT), AssociationConfig()
    pairs = [(labels == cluster, trait) for cluster in clusters for trait in traits.T]

    def count_cells(member: np.ndarray, trait: np.ndarray) -> np.ndarray:
        return np.bincount(2 * member + trait, minlength=4).reshape(2, 2)

    def run_cmh_test(member: np.ndarray, trait: np.ndarray) -> float:
        tables = [count_cells(member[strata == code], trait[strata == code]) for code in np.unique(strata)]
        return StratifiedTable(tables).test_null_odds().pvalue

    compare_implementations(
        f"Fisher's exact test, {len(pairs)} tables (p)",
        lambda: run_enrichment_tests(labels, clusters, traits.astype(float), strata * 0, config)["p_value"],
        "SciPy",
        lambda: [stats.fisher_exact(count_cells(*pair)).pvalue for pair in pairs],
    )
    compare_implementations(
        f"Cochran-Mantel-Haenszel, {len(pairs)} tests (p)",
        lambda: run_enrichment_tests(labels, clusters, traits.astype(float), strata, config)["p_value"],
        "statsmodels",
        lambda: [run_cmh_test(*pair) for pair in pairs],
    )


def compare_site_anova(features: np.ndarray, sites: np.ndarray) -> None:
    table, cancer_types = pl.DataFrame(features), pl.Series(["A"] * PATIENT_COUNT)
    compare_implementations(
        f"Site ANOVA, {FEATURE_COUNT} features (p)",
        lambda: compute_site_variance_explained(table, cancer_types, pl.Series(sites))["p_value"],
        "SciPy",
        lambda: stats.f_oneway(*(features[sites == site] for site in np.unique(sites)), nan_policy="omit").pvalue,
    )


def compare_false_discovery_rates(p_values: np.ndarray) -> None:
    """``p_values`` has shape (families, tests)."""
    table = pl.DataFrame({"p": p_values.ravel(), "family": np.arange(len(p_values)).repeat(p_values.shape[1])})
    compare_implementations(
        f"Benjamini-Hochberg, {len(p_values)} families (q)",
        lambda: table.select(adjust_benjamini_hochberg(pl.col("p")).over("family")).to_series(),
        "statsmodels",
        lambda: np.concatenate([multipletests(part["p"], method="fdr_bh")[1] for part in table.partition_by("family")]),
    )


def main() -> None:
    rng = np.random.default_rng(0)
    features = stats.zscore(
        rng.normal(size=(PATIENT_COUNT, FEATURE_COUNT)) + rng.normal(size=(PATIENT_COUNT, 1)), ddof=1
    )
    risk = 0.8 * features[:, 0] - 0.5 * features[:, 1]
    death, censoring = rng.exponential(1000 * np.exp(-risk)), rng.exponential(2000, PATIENT_COUNT)
    survival = Outcome(death < censoring, np.ceil(np.minimum(death, censoring)))
    positive = rng.logistic(size=PATIENT_COUNT) < risk
    labels, strata = rng.integers(CLUSTER_COUNT, size=PATIENT_COUNT), np.arange(PATIENT_COUNT) % 3

    print(f"{PATIENT_COUNT} patients, {FEATURE_COUNT} features\n")
    print("| estimator | CPU ms | library | CPU ms | ratio | largest difference |\n|---|---|---|---|---|---|")
    compare_elastic_nets(features, survival, positive)
    compare_classification(features, positive)
    compare_survival(survival, labels, strata)
    compare_enrichment(rng.random((PATIENT_COUNT, 20)) < 0.3, labels, strata)
    compare_site_anova(
        np.where(rng.random(features.shape) < 0.02, np.nan, features), rng.integers(10, size=PATIENT_COUNT)
    )
    compare_false_discovery_rates(rng.random((200, FEATURE_COUNT)))


if __name__ == "__main__":
    with threadpool_limits(1), warnings.catch_warnings(action="ignore"):
        main()
