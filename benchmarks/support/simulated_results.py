"""Simulate the result files of a large study, for timing the code that reads them."""

from pathlib import Path

import numpy as np
import polars as pl
from scipy.stats import norm

from benchmarks.support.simulated_tables import simulate_columns, simulate_patients
from histoatlas_assets.assets.associations.target_values import build_target_rows, save_targets
from histoatlas_assets.assets.cohort.slide_table import SLIDES_SCHEMA
from histoatlas_core.cohort.covariates import MODEL_COVARIATES
from histoatlas_core.cohort.selection import ENDPOINTS, POOLED_COHORT
from histoatlas_core.statistics.clustering.profiles import compute_cluster_profiles
from histoatlas_core.statistics.inference.config import EvidenceConfig
from histoatlas_core.statistics.inference.results import build_results_table

GENES = [f"GENE{index}" for index in range(230)]
MUTATED = GENES[:95]
ANALYSES = {
    "cox": ("hazard_ratio", "survival", ENDPOINTS),
    "rmst": ("rmst_difference_days", "survival", ENDPOINTS),
    "spearman": ("spearman_rho", "expression", GENES),
    "categorical": ("cliffs_delta", "mutations", MUTATED),
    "cluster_survival": ("hazard_ratio", "survival", ENDPOINTS),
    "cluster_enrichment": ("odds_ratio", "mutations", MUTATED),
    "gsea": ("nes", "gene_sets", [f"SET_{index}" for index in range(50)]),
}
CLUSTERS = range(1, 11)


def save_table(table: pl.DataFrame, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    table.write_parquet(path)


def simulate_tests(
    rng: np.random.Generator, analysis: str, cancer_type: str, n: int, features: list[str]
) -> pl.DataFrame:
    """Simulate an association table in which one test in five has a true effect."""
    effect_name, target_set, targets = ANALYSES[analysis]
    models = ["unadjusted"] if analysis in ("cluster_enrichment", "gsea") else list(MODEL_COVARIATES)
    names = {"model": models, "feature": features, "target": targets}
    first, *others = (pl.DataFrame({column: values}) for column, values in names.items())
    tests = first.join(others[0], how="cross").join(others[1], how="cross")
    error = rng.uniform(1, 2, tests.height) / n**0.5
    effect = rng.normal(0, error) + rng.normal(0, 0.2, tests.height) * (rng.random(tests.height) < 0.2)
    scale = np.exp if effect_name.endswith("ratio") else np.tanh
    p_value = 2 * norm.sf(np.abs(effect / error))
    constants = {"cancer_type": cancer_type, "target_set": target_set, "effect_name": effect_name, "status": "ok"}
    constants |= {"covariates": "age, sex", "n": n, "mdes": 0.1, "feature_family": "histomics"}
    constants |= {"horizon_days": 1095.0} if analysis == "rmst" else {}
    constants |= {"direction": 1, "group": "mutated"} if target_set == "mutations" else {}
    constants |= {"significant": True, "level": "L1", "cluster": 1} if analysis == "gsea" else {}
    enrichment_counts = {"n_members": n // 10, "n_with_target": n // 5, "n_members_with_target": n // 20}
    constants |= enrichment_counts if analysis == "cluster_enrichment" else {}
    tests = tests.with_columns(
        **{name: pl.lit(value) for name, value in constants.items()},
        effect=scale(effect),
        ci_low=scale(effect - 1.96 * error),
        ci_high=scale(effect + 1.96 * error),
        p_value=p_value,
        **{"logrank_p_value": p_value, "logrank_q_value": p_value}
        if analysis == "cluster_survival"
        else {"p_analytic": p_value},
    )
    return build_results_table(tests, analysis, ("cancer_type", "model"), EvidenceConfig())


def write_results(results: Path, sizes: list[int], feature_count: int) -> None:
    rng = np.random.default_rng(0)
    patients, factors = simulate_patients(rng, sizes)
    patients, n = patients.with_columns(slide=pl.format("{}.svs", "patient")), patients.height
    names = [f"simulated_tissue_feature_{index}" for index in range(feature_count)]
    features = pl.DataFrame(np.exp(simulate_columns(rng, factors, feature_count) / 2), names, orient="row")
    qc = {name: rng.beta(1, 30, n) for name in ("tissue_area_mm2", "pen_fraction", "blur_fraction")}
    slides = patients.with_columns(**qc, key="patient", status=pl.lit("ok"))
    l1 = rng.choice(CLUSTERS, n)
    level = {"level": pl.lit("L1"), "cancer_type": pl.lit(POOLED_COHORT)}
    summary = {"name": "Simulated", "n": n // 10, "jaccard": 0.8, "stable": True, "main_site": None}
    summary |= {"main_cancer_type": "T00", "main_cancer_type_share": 0.1}
    tables = {
        "slides": slides.match_to_schema(SLIDES_SCHEMA, missing_columns="insert", extra_columns="ignore"),
        "feature_definitions": pl.DataFrame(
            {"feature": names, "family": "histomics", "unit": "µm", "description": "Simulated.", "logged": False}
            | {"reliability": None, "reliability_note": None}
        ),
        "cohort/patients": patients,
        "cohort/features": patients.select("patient").hstack(features),
        "cohort/raw_features": patients.select("patient").hstack(features),
        "clusters": patients.select("patient", "cancer_type", umap_x=factors[:, 0], umap_y=factors[:, 1], l1=l1, l2=l1),
        "cluster_summary": pl.DataFrame({"cluster": CLUSTERS} | summary).with_columns(**level),
        "cluster_profiles": compute_cluster_profiles(features, features, l1).with_columns(**level),
    }
    for name, table in tables.items():
        save_table(table, results / f"{name}.parquet")
    expression = simulate_columns(rng, factors, len(GENES))
    mutations = simulate_columns(rng, factors, len(MUTATED)) > 1
    levels = [("wild type", "mutated")] * len(MUTATED)
    rows = (
        build_target_rows("spearman", "expression", GENES, expression),
        build_target_rows("categorical", "mutations", MUTATED, mutations, levels),
    )
    save_targets(results, patients, list(rows))
    for cancer_type, size in [
        *patients["cancer_type"].value_counts().sort("cancer_type").iter_rows(),
        (POOLED_COHORT, n),
    ]:
        for index, analysis in enumerate(ANALYSES):
            tested_names = names if index < 4 else [f"L1-{cluster}" for cluster in CLUSTERS]
            tests = simulate_tests(rng, analysis, cancer_type, size, tested_names)
            save_table(tests, results / "associations" / analysis / f"{cancer_type}.parquet")
