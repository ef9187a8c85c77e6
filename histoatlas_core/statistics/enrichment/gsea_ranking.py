"""Gene rankings by Welch's t of cluster members against the rest, batched over clusters and permutations."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from histoatlas_core import simd
from histoatlas_core.array_types import Float64Array, FloatArray, IndexArray
from histoatlas_core.simd import LANE_COUNT
from histoatlas_core.statistics.enrichment.contrasts import build_comparison_mask
from histoatlas_core.statistics.enrichment.gsea_kernels import ROWS_PER_BATCH, accumulate_moments, compute_welch_keys
from histoatlas_core.statistics.inference.batches import iter_missingness_patterns

_GENES_PER_BLOCK = 512


class CenteredExpression:
    """Log expression prepared for ranking: centred within each stratum, with 0 for missing values.

    The gene columns are followed by one indicator column per pattern of missing values, so that the sums that give a
    cluster's moments also give its counts. A final row of zeros pads clusters to whole batches. The patients must be
    sorted by ``strata``.
    """

    def __init__(self, values: FloatArray, genes: Sequence[str], strata: IndexArray) -> None:
        order = np.argsort(np.array(genes), kind="stable")  # ties in t are broken by gene name, not by file order
        self.genes = [genes[index] for index in order]
        self.strata = np.unique(strata, return_inverse=True)[1]
        self.stratum_rows = [
            np.flatnonzero(self.strata == stratum) for stratum in range(self.strata.max(initial=-1) + 1)
        ]
        patterns = list(iter_missingness_patterns(values))
        self.simd_values = simd.allocate_vectors(len(values) + 1, math.ceil((len(genes) + len(patterns)) / LANE_COUNT))
        self.values = self.simd_values.reshape(len(values) + 1, -1)
        count_column = np.empty(len(genes), dtype=np.uint32)
        for column, (is_observed, members) in enumerate(patterns, start=len(genes)):
            self.values[:-1, column] = is_observed
            count_column[members] = column
        self.count_column = count_column[order]
        self.sums, self.squares = np.zeros((2, len(self.stratum_rows), self.values.shape[1]))
        for start in range(0, self.values.shape[1], _GENES_PER_BLOCK):
            columns = slice(start, start + _GENES_PER_BLOCK)
            block = self.values[:-1, columns]
            block[:, : len(order[columns])] = self._center_block(values.take(order[columns], axis=1))
            for stratum, rows in enumerate(self.stratum_rows):
                part = block[rows].astype(np.float64)
                self.sums[stratum, columns] = part.sum(axis=0)
                self.squares[stratum, columns] = (part**2).sum(axis=0)

    def _center_block(self, block: FloatArray) -> Float64Array:
        """Centre within strata, and scale each gene to a mean square of 1, which keeps t and suits float32."""
        centred = np.zeros(block.shape)
        for rows in self.stratum_rows:
            part = block[rows].astype(np.float64)
            is_observed = np.isfinite(part) & (np.fmax.reduce(part) > np.fmin.reduce(part))
            mean = np.sum(part, axis=0, where=is_observed) / np.maximum(is_observed.sum(axis=0), 1)
            centred[rows] = np.where(is_observed, part - mean, 0)
        scales = np.sqrt(np.square(centred).sum(axis=0) / max(len(block), 1))
        return np.asarray(centred / np.where(scales > 0, scales, 1))


class WelchRanker:
    """Welch's t of each cluster against the rest, over the strata that contain both."""

    def __init__(self, expression: CenteredExpression, labels: IndexArray, clusters: Sequence[int]) -> None:
        self.expression = expression
        is_compared = build_comparison_mask(labels, clusters, expression.strata)
        self.members = [np.flatnonzero((labels == cluster) & is_compared[:, c]) for c, cluster in enumerate(clusters)]
        self.batch_counts = np.array([math.ceil(len(members) / ROWS_PER_BATCH) for members in self.members])
        compared_strata = is_compared[[rows[0] for rows in expression.stratum_rows]].T
        sums, squares = (
            np.array([stratum_totals[mask].sum(axis=0) for mask in compared_strata])
            for stratum_totals in (expression.sums, expression.squares)
        )
        counts = sums[:, expression.count_column]
        self.totals = [np.ascontiguousarray(total, dtype=np.float32) for total in (counts, sums, squares)]
        # Batches that read nearby rows are processed together, for cache locality.
        self.order = np.argsort(self._get_member_rows(np.arange(len(labels))[None])[0, :, 0], kind="stable")

    def _get_member_rows(self, permutations: NDArray[np.integer[Any]]) -> NDArray[np.uint32]:
        """Return the permuted members' rows, cluster by cluster, with shape (permutations, batches, ROWS_PER_BATCH)."""
        padding = len(self.expression.values) - 1
        rows = np.full((len(permutations), self.batch_counts.sum() * ROWS_PER_BATCH), padding, dtype=np.uint32)
        for members, start in zip(
            self.members, (np.cumsum(self.batch_counts) - self.batch_counts) * ROWS_PER_BATCH, strict=True
        ):
            # Sorting fixes the summation order, so a permutation that reproduces the cluster gives identical sums.
            rows[:, start : start + len(members)] = np.sort(permutations[:, members], axis=1)
        return rows.reshape(len(permutations), -1, ROWS_PER_BATCH)

    def compute_sorted_keys(self, permutations: NDArray[np.integer[Any]]) -> Float64Array:
        """Return keys (permutations, clusters, genes) in order of descending t.

        ``gsea_kernels`` defines the encoding.
        """
        values = self.expression.simd_values
        gene_count = len(self.expression.genes)
        clusters = np.repeat(np.arange(len(self.members), dtype=np.uint32), self.batch_counts)[self.order]
        sums, squares = moments = simd.allocate_vectors(2, len(permutations), len(self.members), values.shape[1])
        accumulate_moments(
            values, self._get_member_rows(permutations).take(self.order, axis=1), clusters, sums, squares
        )
        sums, squares = moments.reshape(*moments.shape[:3], -1)
        keys = np.empty((len(permutations), len(self.members), gene_count))
        counts, all_sums, all_squares = self.totals
        scratch = np.empty(gene_count, dtype=np.float32)
        compute_welch_keys(sums, squares, counts, all_sums, all_squares, self.expression.count_column, scratch, keys)
        bits = keys.view(np.int64)
        bits |= np.arange(gene_count)
        keys.sort()
        return keys
