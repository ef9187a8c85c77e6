"""Gene set enrichment analysis of each cluster against the rest, by phenotype permutation (Subramanian et al. 2005).

All clusters of a level share each permutation of the labels, so one pass over the matrix serves all of them.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from histoatlas_core.array_types import Float64Array, IndexArray
from histoatlas_core.statistics.enrichment.config import GseaConfig
from histoatlas_core.statistics.enrichment.contrasts import count_group_sizes
from histoatlas_core.statistics.enrichment.gene_sets import get_gene_set_indices
from histoatlas_core.statistics.enrichment.gsea_kernels import (
    GENE_INDEX_MASK,
    SCRATCH_ROWS,
    UNRANKED_KEY,
    compute_running_sum_peaks,
)
from histoatlas_core.statistics.enrichment.gsea_ranking import CenteredExpression, WelchRanker
from histoatlas_core.statistics.inference.config import AssociationConfig
from histoatlas_core.statistics.inference.resampling import StratifiedResampler, map_in_threads
from histoatlas_core.statistics.inference.status import EstimateStatus

_KEYS_PER_BATCH = 1 << 22
"""Permutations × clusters × genes per thread and batch. With their sums, they take 64 MiB."""


_SCHEMA = pl.Schema(
    {"cluster": pl.Int64, "target": pl.String}
    | dict.fromkeys(("es", "effect", "p_value", "q_value"), pl.Float64)
    | {"n_genes": pl.Int64, "leading_edge": pl.String}
)


class _GeneSetIndex:
    def __init__(self, members: Sequence[IndexArray], gene_count: int) -> None:
        sizes = [len(gene_indices) for gene_indices in members]
        flat = np.concatenate(members)
        self.set_starts = np.cumsum([0, *sizes]).astype(np.uint32)
        self.gene_starts = np.cumsum([0, *np.bincount(flat, minlength=gene_count)]).astype(np.uint32)
        self.gene_sets = np.repeat(np.arange(len(members), dtype=np.uint32), sizes)[np.argsort(flat, kind="stable")]

    def compute_enrichment_scores(self, keys: Float64Array) -> Float64Array:
        """Return the weighted running sum's maximum deviation from 0, (..., sets), for sorted ``keys`` (..., genes)."""
        rankings = keys.reshape(-1, keys.shape[-1])
        set_count = len(self.set_starts) - 1
        scratch = np.zeros((len(SCRATCH_ROWS), max(set_count, keys.shape[-1], len(self.gene_sets) + 1)), np.uint32)
        scores = np.empty((len(rankings), set_count))
        memberships = (self.gene_starts, self.gene_sets, self.set_starts)
        compute_running_sum_peaks(rankings.view(np.int64), rankings, *memberships, scratch, scores)
        return scores.reshape(*keys.shape[:-1], set_count)


def compute_significance(es: Float64Array, null: Float64Array) -> tuple[Float64Array, Float64Array, Float64Array]:
    """Return the NES, p-value and FDR of one cluster's sets, from ``es`` (sets,) and ``null`` (permutations, sets).

    A score is compared with the null scores of the same sign. One is added to the numerator and denominator of each
    tail fraction, so that neither the p-value nor the FDR is 0.
    """
    nes, p_value, fdr = np.full((3, len(es)), np.nan)
    for sign in (1, -1):
        has_same_sign = (sign * null > 0) & np.isfinite(es)
        count = has_same_sign.sum(axis=0)
        mean = np.sum(sign * null, axis=0, where=has_same_sign) / np.where(count > 0, count, np.nan)
        is_tested = (sign * es > 0) & (count > 0)
        magnitudes = (sign * es / mean)[is_tested]
        pooled = np.sort((sign * null / mean)[has_same_sign])
        null_fraction = (len(pooled) - np.searchsorted(pooled, magnitudes) + 1) / (len(pooled) + 1)
        observed_fraction = (len(magnitudes) - np.searchsorted(np.sort(magnitudes), magnitudes)) / max(
            len(magnitudes), 1
        )
        nes[is_tested] = sign * magnitudes
        fdr[is_tested] = np.minimum(null_fraction / observed_fraction, 1)
        p_value[is_tested] = (((sign * null >= sign * es).sum(axis=0) + 1) / (count + 1))[is_tested]
    return nes, p_value, fdr


def _find_leading_edge(ranks: IndexArray, t: Float64Array, es: float) -> IndexArray:
    """Return a set's sorted ``ranks`` up to the running sum's peak or from its trough on, most extreme first."""
    weights = np.abs(t[ranks]) / np.abs(t[ranks]).sum()
    running_sum = np.cumsum(weights) - (ranks - np.arange(len(ranks))) / (len(t) - len(ranks))
    return ranks[: np.argmax(running_sum) + 1] if es > 0 else ranks[np.argmin(running_sum - weights) :][::-1]


def _iter_cluster_results(
    ranker: WelchRanker,
    sets: Mapping[str, Collection[str]],
    permutations: NDArray[np.int32],
    min_genes: int,
    threads: int,
) -> Iterator[dict[str, Any]]:
    """Yield the result columns of each cluster."""
    genes = ranker.expression.genes
    members = list(get_gene_set_indices(genes, sets).values())
    index = _GeneSetIndex(members, len(genes))
    observed = ranker.compute_sorted_keys(np.arange(permutations.shape[1])[None])[0]
    scores = index.compute_enrichment_scores(observed)
    null = np.empty((len(permutations), *scores.shape))
    step = int(np.clip(_KEYS_PER_BATCH // observed.size, 1, 64))

    def fill_null_scores(starts: range) -> None:
        for start in starts:
            null[start : start + step] = index.compute_enrichment_scores(
                ranker.compute_sorted_keys(permutations[start : start + step])
            )

    map_in_threads(fill_null_scores, len(permutations), step, threads)

    for cluster, keys in enumerate(observed):
        order = keys.view(np.int64) & GENE_INDEX_MASK
        t = -keys[keys < UNRANKED_KEY]
        rank = np.argsort(order)
        ranks = [np.sort(rank[gene_indices][rank[gene_indices] < len(t)]) for gene_indices in members]
        n_genes = np.array([len(hits) for hits in ranks])
        es = np.where(n_genes < min_genes, np.nan, scores[cluster])
        nes, p_value, fdr = compute_significance(es, null[:, cluster])
        leading_edges = [
            " ".join(genes[gene] for gene in order[_find_leading_edge(hits, t, score)]) if np.isfinite(score) else None
            for hits, score in zip(ranks, es, strict=True)
        ]
        yield {
            "es": es,
            "effect": nes,
            "p_value": p_value,
            "q_value": fdr,
            "n_genes": n_genes,
            "leading_edge": leading_edges,
        }


def run_gsea_tests(
    expression: CenteredExpression,
    sets: Mapping[str, Collection[str]],
    labels: IndexArray,
    clusters: Sequence[int],
    gsea_config: GseaConfig,
    config: AssociationConfig,
    threads: int = 1,
) -> pl.DataFrame:
    """Test each gene set for enrichment in each cluster, with genes ranked by Welch's t.

    A gene is ranked for a cluster if it varies and is non-missing in two members and two non-members. An NES has no
    interval and no conventional size, so the evidence tier depends only on the FDR and the patient count.

    Parameters
    ----------
    expression : CenteredExpression
        Log expression and strata.
    sets : mapping of str to collection of str
        The genes of each set.
    labels : ndarray of shape (patients,)
        Cluster label of each patient.
    clusters : sequence of int
        The labels to test, each against all other patients.
    gsea_config : GseaConfig
        Permutation count, minimum set size and FDR threshold.
    config : AssociationConfig
        Seed, minimum group size and thresholds of the evidence tiers.
    threads : int
        Number of threads. It does not affect the results.

    Returns
    -------
    DataFrame
        One row per ``cluster`` and set (``target``), with the NES as ``effect`` and the FDR as ``q_value``.
    """
    sizes = count_group_sizes(labels, clusters, expression.strata, config.min_group_patients)
    sizes = sizes.with_columns(cluster=pl.Series(clusters, dtype=pl.Int64))
    tested_clusters = sizes.filter(status=EstimateStatus.ok.value)["cluster"].to_list()
    tables = [pl.DataFrame(schema=_SCHEMA)]
    if tested_clusters:
        permutations = StratifiedResampler(expression.strata, config.seed).draw_permutations(gsea_config.permutations)
        columns = _iter_cluster_results(
            WelchRanker(expression, labels, tested_clusters), sets, permutations, gsea_config.min_genes, threads
        )
        for cluster, cluster_columns in zip(tested_clusters, columns, strict=True):
            keys = {"cluster": [cluster] * len(sets), "target": list(sets)}
            tables.append(pl.DataFrame(keys | cluster_columns, schema=_SCHEMA, nan_to_null=True))
    q = pl.col("q_value")
    n = pl.col("n")
    return (
        sizes.join(pl.DataFrame({"target": list(sets)}), how="cross", maintain_order="left_right")
        .join(pl.concat(tables), on=("cluster", "target"), how="left", validate="1:1", maintain_order="left")
        .with_columns(
            effect_name=pl.lit("nes"),
            significant=q < gsea_config.fdr,
            status=pl.when(pl.col("status") != EstimateStatus.ok.value)
            .then("status")
            .when(pl.col("n_genes") < gsea_config.min_genes)
            .then(pl.lit("too few genes"))
            .when(pl.col("es").is_null())
            .then(pl.lit("no other genes to rank the set among"))
            .when(pl.col("effect").is_null())
            .then(pl.lit("no permutation has a score of this sign"))
            .otherwise("status"),
            evidence=pl.when(q < config.strong_q, n >= config.strong_n)
            .then(pl.lit("strong"))
            .when(q < config.moderate_q, n >= config.moderate_n)
            .then(pl.lit("moderate"))
            .when(q < config.suggestive_q, n >= config.suggestive_n)
            .then(pl.lit("suggestive"))
            .otherwise(pl.lit("insufficient")),
        )
    )
