"""Numba kernels of GSEA.

A ranking is one sorted array of float64 keys. Each key is −t at float32 precision, with the gene index in the unused
low 29 bits, because NumPy's ``sort`` is several times faster than its ``argsort``.
"""

import numpy as np
from numpy.typing import NDArray

from histoatlas_core.array_types import Float32Array, Float64Array, UInt32Array
from histoatlas_core.jit import compile_kernel
from histoatlas_core.simd import LANE_COUNT, load_vector, store_vector

ROWS_PER_BATCH = 8
GENE_INDEX_MASK = (1 << 29) - 1
UNRANKED_KEY = np.float32(1e30)
"""Key of a gene without a t statistic. It sorts last, and does not contribute to any running sum."""

# A tile of the matrix stays in the CPU cache while every permutation uses it.
_BLOCKS_PER_TILE = 512 // LANE_COUNT
_BATCHES_PER_TILE = 32
SCRATCH_ROWS = _RANK_STARTS, _OFFSETS, _ENDS, _HITS = range(4)
_ONE, _MIN_VARIANCE = np.float32(1), np.float32(1e-10)


@compile_kernel
def accumulate_moments(
    values: Float32Array, rows: UInt32Array, clusters: UInt32Array, sums: Float32Array, squares: Float32Array
) -> None:
    """Add ``values[rows[p, j, :]]`` and their squares to ``sums[p, clusters[j]]`` and ``squares[p, clusters[j]]``.

    Each patient is read once, whereas a product with the membership matrix would read them once per cluster. The gene
    axis has shape (blocks, LANE_COUNT).
    """
    block_count = values.shape[1]
    batch_count = len(clusters)
    for first in range(0, block_count, _BLOCKS_PER_TILE):
        last = first + _BLOCKS_PER_TILE if first + _BLOCKS_PER_TILE < block_count else block_count
        for tile in range(0, batch_count, _BATCHES_PER_TILE):
            for p in range(len(rows)):
                for j in range(
                    tile, tile + _BATCHES_PER_TILE if tile + _BATCHES_PER_TILE < batch_count else batch_count
                ):
                    cluster, r = clusters[j], rows[p, j]
                    r0 = r[0]
                    r1 = r[1]
                    r2 = r[2]
                    r3 = r[3]
                    r4 = r[4]
                    r5 = r[5]
                    r6 = r[6]
                    r7 = r[7]
                    for g in range(first, last):
                        a = load_vector(values, r0, g)
                        b = load_vector(values, r1, g)
                        c = load_vector(values, r2, g)
                        d = load_vector(values, r3, g)
                        e = load_vector(values, r4, g)
                        f = load_vector(values, r5, g)
                        h = load_vector(values, r6, g)
                        i = load_vector(values, r7, g)
                        total = ((a + b) + (c + d)) + ((e + f) + (h + i))
                        square = (a * a + b * b + c * c + d * d) + (e * e + f * f + h * h + i * i)
                        store_vector(load_vector(sums, p, cluster, g) + total, sums, p, cluster, g)
                        store_vector(load_vector(squares, p, cluster, g) + square, squares, p, cluster, g)


@compile_kernel
def compute_welch_keys(
    sums: Float32Array,
    squares: Float32Array,
    all_counts: Float32Array,
    all_sums: Float32Array,
    all_squares: Float32Array,
    count_column: UInt32Array,
    counts: Float32Array,
    keys: NDArray[np.float64],
) -> None:
    """Fill ``keys`` (permutations, clusters, genes) with −t of members against the rest.

    ``counts`` is scratch space.
    """
    for p in range(keys.shape[0]):
        for c in range(keys.shape[1]):
            for g in range(keys.shape[2]):
                counts[g] = sums[p, c, count_column[g]]
            for g in range(keys.shape[2]):
                n1, sum1, squares1 = counts[g], sums[p, c, g], squares[p, c, g]
                n0 = all_counts[c, g] - n1
                sum0 = all_sums[c, g] - sum1
                squares0 = all_squares[c, g] - squares1
                mean1, mean0 = sum1 / n1, sum0 / n0
                variance = (squares1 - sum1 * mean1) / (n1 * (n1 - _ONE)) + (squares0 - sum0 * mean0) / (
                    n0 * (n0 - _ONE)
                )
                key = (mean0 - mean1) / np.sqrt(variance if variance > _MIN_VARIANCE else _MIN_VARIANCE)
                keys[p, c, g] = key if (n1 > _ONE) & (n0 > _ONE) & (all_squares[c, g] > _MIN_VARIANCE) else UNRANKED_KEY


@compile_kernel
def compute_running_sum_peaks(
    bits: NDArray[np.int64],
    keys: Float64Array,
    gene_starts: UInt32Array,
    gene_sets: UInt32Array,
    set_starts: UInt32Array,
    scratch: UInt32Array,
    scores: Float64Array,
) -> None:
    """Fill ``scores`` (rankings, sets) from sorted ``keys`` and their integer view ``bits``, visiting only set members.

    Gene g belongs to the sets ``gene_sets[gene_starts[g]:gene_starts[g + 1]]``. These memberships are concatenated in
    rank order and scattered to their sets in one loop, because a per-gene loop of variable length would cause branch
    mispredictions.
    """
    for row in range(len(keys)):
        ranked_count = keys.shape[1]
        while ranked_count > 0 and keys[row, ranked_count - 1] >= UNRANKED_KEY:
            ranked_count -= 1
        membership_count = np.uint32(0)
        for rank in range(ranked_count):
            gene = np.uint32(bits[row, rank] & GENE_INDEX_MASK)
            scratch[_RANK_STARTS, membership_count] = rank
            scratch[_OFFSETS, rank] = gene_starts[gene] - membership_count
            membership_count = np.uint32(membership_count + gene_starts[gene + 1] - gene_starts[gene])
        for set_index in range(scores.shape[1]):
            scratch[_ENDS, set_index] = set_starts[set_index]
            scores[row, set_index] = 0
        hit = np.uint32(0)
        scratch[_RANK_STARTS, membership_count] = 0
        for position in range(membership_count):
            hit = scratch[_RANK_STARTS, position] if scratch[_RANK_STARTS, position] > hit else hit
            scratch[_RANK_STARTS, position] = 0
            hit_set = gene_sets[np.uint32(scratch[_OFFSETS, hit] + position)]
            end = scratch[_ENDS, hit_set]
            scratch[_HITS, end], scratch[_ENDS, hit_set] = hit, end + 1
            scores[row, hit_set] += abs(keys[row, hit])
        for set_index in range(scores.shape[1]):
            total = scores[row, set_index]
            size = np.int64(scratch[_ENDS, set_index] - set_starts[set_index])
            hit_scale, miss_step = 1 / total, 1 / (ranked_count - size)
            cumulative = highest = lowest = 0.0  # cumulative also cancels the miss steps counted at hits
            for position in range(set_starts[set_index], scratch[_ENDS, set_index]):
                hit = scratch[_HITS, position]
                before = cumulative - hit * miss_step
                step = abs(keys[row, hit]) * hit_scale
                lowest = before if before < lowest else lowest
                highest = before + step if before + step > highest else highest
                cumulative += step + miss_step
            is_defined = total > 1e-30 and size < ranked_count
            scores[row, set_index] = (highest if highest > -lowest else lowest) if is_defined else np.nan
