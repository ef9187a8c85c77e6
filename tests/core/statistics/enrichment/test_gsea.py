"""Tests of GSEA against gseapy, and of its calibration."""

import gseapy
import numpy as np
import pandas as pd
import polars as pl
import pytest
from polars.testing import assert_frame_equal
from scipy import stats

from histoatlas_core.statistics.enrichment import gsea
from histoatlas_core.statistics.enrichment.config import GseaConfig
from histoatlas_core.statistics.enrichment.contrasts import NO_CONTRAST_STATUS
from histoatlas_core.statistics.enrichment.gsea import compute_significance, run_gsea_tests
from histoatlas_core.statistics.enrichment.gsea_ranking import CenteredExpression
from histoatlas_core.statistics.inference.config import AssociationConfig

GENES = [f"G{index}" for index in range(600)]
SETS = {f"S{index}": GENES[15 * index : 15 * index + 10 + index] for index in range(30)}


def run_gsea(values, labels, clusters, strata=None, sets=SETS, genes=GENES, permutations=200, seed=42, threads=1):
    strata = np.zeros(len(values), int) if strata is None else strata
    expression = CenteredExpression(values.astype(np.float32), genes, strata)
    return run_gsea_tests(
        expression, sets, labels, clusters, GseaConfig(permutations=permutations), AssociationConfig(seed=seed), threads
    )


def simulate_expression(n=90, seed=0):
    rng = np.random.default_rng(seed)
    labels = rng.choice([1, 2, 3], n, p=[0.5, 0.3, 0.2])
    values = rng.normal(size=(n, 600)) * np.where(labels == 2, 2, 1)[:, None]
    values[labels == 2, :10] += 1.5
    values[labels == 2, 150:170] -= 0.5
    return values, labels


def run_gseapy_prerank(t):
    """Return gseapy's results for genes ranked by ``t``, which is NaN for unranked genes."""
    ranking = pd.Series(t, GENES).dropna()
    reference = gseapy.prerank(rnk=ranking, gene_sets=SETS, min_size=1, permutation_num=0, threads=1).results
    return [reference[name] for name in SETS]


def test_scores_match_gseapy_with_missing_values_and_constant_genes():
    values, labels = simulate_expression()
    values[np.random.default_rng(1).random(values.shape) < 0.05] = np.nan
    values[:, 20], values[:, 21] = 7.1, np.nan
    values[np.flatnonzero(labels == 3)[1:], 22] = np.nan
    table = run_gsea(values, labels, [1, 2, 3], permutations=20)
    for cluster in (1, 2, 3):
        is_member = labels == cluster
        t = np.full(600, np.nan)
        ranked = ~np.isin(np.arange(600), [20, 21, 22] if cluster == 3 else [20, 21])
        t[ranked] = stats.ttest_ind(
            *(values[rows][:, ranked] for rows in (is_member, ~is_member)), equal_var=False, nan_policy="omit"
        )[0]
        expected = run_gseapy_prerank(t)
        actual = table.filter(cluster=cluster)
        np.testing.assert_allclose(actual["es"], [result["es"] for result in expected], atol=1e-5)
        assert [set(edge.split()) for edge in actual["leading_edge"]] == [
            set(result["lead_genes"].split(";")) for result in expected
        ]
        assert actual["n_genes"][1] == (8 if cluster == 3 else 9)


def test_nes_p_and_fdr_match_gseapy_phenotype_permutation():
    values, labels = simulate_expression()
    values = values / np.where(labels == 2, 2, 1)[:, None]
    actual = run_gsea(values, labels, [2], permutations=2000)
    frame = pd.DataFrame(values.T, GENES, [f"p{index}" for index in range(len(values))])
    classes = np.where(labels == 2, "member", "rest")
    reference = gseapy.GSEA(frame, SETS, list(classes), method="t_test", min_size=5, permutation_num=2000, threads=1)
    reference.pheno_pos, reference.pheno_neg = "member", "rest"
    reference.run()
    for column, reference_key, tolerance in (("es", "es", 1e-3), ("effect", "nes", 0.06), ("p_value", "pval", 0.07)):
        np.testing.assert_allclose(
            actual[column], [reference.results[name][reference_key] for name in SETS], atol=tolerance
        )
    fdr = np.array([reference.results[name]["fdr"] for name in SETS])
    assert np.abs(actual["q_value"].to_numpy() - fdr).mean() < 0.03  # two sets of nearly equal NES may swap order
    assert actual["significant"].to_list() == list(fdr < 0.25)
    strongest = actual.row(0, named=True)
    assert 0 < strongest["q_value"] < 0.002
    assert 0 < strongest["p_value"] < 0.002
    assert (strongest["significant"], strongest["evidence"]) == (True, "moderate")


def test_significance_matches_worked_example():
    null = np.array([[0.2, 0.1, -0.3], [0.4, 0.3, -0.1], [0.6, -0.5, 0.5], [-0.9, 0.2, -0.2]])
    nes, p_value, fdr = compute_significance(np.array([0.5, 0.4, -0.25]), null)
    assert nes == pytest.approx([1.25, 2, -1.25])
    assert p_value == pytest.approx([2 / 4, 1 / 4, 2 / 4])
    assert fdr == pytest.approx([(3 / 8) / (2 / 2), (1 / 8) / (1 / 2), 2 / 6])


def test_pooled_scores_center_within_types_that_have_both_groups():
    values, labels = simulate_expression(120)
    strata = np.repeat([0, 1, 2, 3], [50, 40, 20, 10])
    labels[strata == 2], labels[strata == 3] = 2, 4
    shifted = values + 20 * np.random.default_rng(0).normal(size=(4, 600))[strata]
    table = run_gsea(shifted, labels, [2, 4], strata, permutations=20)
    centred = np.concatenate([values[strata == s] - values[strata == s].mean(axis=0) for s in (0, 1)])
    t = stats.ttest_ind(centred[labels[:90] == 2], centred[labels[:90] != 2], equal_var=False).statistic
    np.testing.assert_allclose(table["es"][:30], [result["es"] for result in run_gseapy_prerank(t)], atol=1e-5)
    assert table["n", "status"].unique(maintain_order=True).rows() == [(90, "ok"), (0, NO_CONTRAST_STATUS)]


def test_gsea_is_calibrated_with_correlated_genes_and_confounding_types():
    """Permuting genes, or permuting labels across cancer types, would reject most of these null sets."""
    rng = np.random.default_rng(0)
    strata = np.repeat([0, 1], 40)
    sets = {f"S{index}": GENES[10 * index : 10 * index + 10] for index in range(20)}
    p_values, discoveries = [], []
    for seed in range(60):
        labels = (rng.random(80) < 0.2 + 0.5 * strata).astype(int)
        set_factors = rng.normal(size=(80, 20)) * (1 + 2 * strata[:, None]) + 3 * rng.normal(size=(2, 20))[strata]
        values = rng.normal(size=(80, 200)) + set_factors.repeat(10, axis=1)
        table = run_gsea(values, labels, [1], strata, sets, GENES[:200], permutations=300, seed=seed)
        p_values += table["p_value"].to_list()
        discoveries.append((table["q_value"] < 0.05).any())
    assert np.mean(np.array(p_values) < 0.05) == pytest.approx(0.05, abs=0.018)
    assert np.mean(discoveries) < 0.2


def test_results_are_independent_of_gene_order_threads_and_batching(monkeypatch):
    values, labels = simulate_expression()
    values[:, 300:320] = values[:, :20]  # tied t
    first = run_gsea(values, labels, [1, 2, 3])
    assert not first.equals(run_gsea(values, labels, [1, 2, 3], seed=1))
    assert_frame_equal(first.filter(cluster=2), run_gsea(values, labels, [2]), check_exact=True)
    monkeypatch.setattr(gsea, "_KEYS_PER_BATCH", 7 * 1800)
    order = np.random.default_rng(0).permutation(600)
    reordered = run_gsea(values[:, order], labels, [1, 2, 3], genes=[GENES[index] for index in order], threads=3)
    assert_frame_equal(first, reordered, check_exact=True)


def test_untestable_inputs_get_status():
    values, labels = simulate_expression()
    labels[:2] = 4
    sets = {"fine": GENES[:5], "small": [*GENES[:4], "absent"], "absent": ["absent"], "all": GENES}
    table = run_gsea(values, labels, [1, 4], sets=sets)
    assert table["status"].to_list() == [
        *("ok", "too few genes", "too few genes", "no other genes to rank the set among"),
        *["too few patients in a group"] * 4,
    ]
    assert table.filter(pl.col("effect").is_not_null())["target"].to_list() == ["fine"]
    assert set(run_gsea(values[:0], labels[:0], [1], sets=sets)["status"]) == {"too few patients"}
    assert set(run_gsea(np.ones((90, 600)), labels, [1], sets=sets)["status"]) == {"too few genes"}
