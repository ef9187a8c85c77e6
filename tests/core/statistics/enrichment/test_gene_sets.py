"""Tests of the default gene sets and pathway scores."""

import numpy as np
from scipy import stats

from histoatlas_core.statistics.enrichment.gene_sets import GENE_PANEL, SIGNATURES, compute_pathway_scores


def test_signature_genes_are_in_panel():
    assert len(set(GENE_PANEL)) == 133
    for genes in SIGNATURES.values():
        assert len(set(genes) & set(GENE_PANEL)) == len(genes) >= 5


def test_pathway_score_is_mean_z_score_within_stratum():
    rng = np.random.default_rng(0)
    strata = np.array(["a", "b"] * 15 + ["alone"])
    values = rng.normal(size=(31, 8)) + 10 * (strata == "b")[:, None]
    values[:, 6] = 0.1
    values[0, 0] = values[2, :2] = values[4] = np.nan
    sets = {"six": [*"ABCDEFG", "A", "absent"], "small": [*"ABCDG"], "none": ["absent"]}
    scores = compute_pathway_scores(values, list("ABCDEFGH"), sets, strata)
    for name in "ab":
        z = stats.zscore(values[strata == name, :6], ddof=1, nan_policy="omit")
        counts = np.isfinite(z).sum(axis=1)
        expected = np.where(counts >= 5, np.nansum(z, axis=1) / np.maximum(counts, 1), np.nan)
        np.testing.assert_allclose(scores[strata == name, 0], expected)
    assert np.flatnonzero(np.isnan(scores[:, 0])).tolist() == [2, 4, 30]
    assert np.isnan(scores[:, 1:]).all()
    assert compute_pathway_scores(values[:0], list("ABCDEFGH"), {}).shape == (0, 0)
