"""Permutations and bootstrap samples shared by all tests, and the resulting p-values and intervals.

A resample depends only on the seed, the stream, its own index and the stratum sizes. All tests on the same patients
therefore use the same resamples, however the work is batched.
"""

import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Protocol

import numpy as np
import polars as pl
from numpy.typing import NDArray
from scipy.special import ndtr, stdtrit

from histoatlas_core.array_types import Float32Array, Float64Array, IndexArray
from histoatlas_core.jit import compile_kernel
from histoatlas_core.statistics.inference.batches import find_run_boundaries
from histoatlas_core.statistics.inference.config import AssociationConfig
from histoatlas_core.statistics.inference.results import add_q_values_and_evidence

PERMUTATION_SCHEMA = {"p_analytic": float, "exceedances": int, "permutations": int}
"""The columns that a permutation test adds to its results."""

_ONE, _HALF_WORD_BITS, _GOLDEN_GAMMA = np.uint64(1), np.uint64(32), np.uint64(0x9E3779B97F4A7C15)
_SHIFTS = np.uint64(30), np.uint64(27), np.uint64(31)
_MULTIPLIERS = np.uint64(0xBF58476D1CE4E5B9), np.uint64(0x94D049BB133111EB)
_MIN_EXCEEDANCES = 5
"""With fewer exceedances than this, a p-value is little more than an upper bound."""
_PERMUTATION_GROWTH_FACTOR = 5


@compile_kernel
def _fill_resamples(
    key: np.uint64, first: np.uint64, edges: NDArray[np.uint64], shuffle: bool, out: NDArray[np.int32]
) -> None:
    """Fill each row of ``out`` with a permutation or with bootstrap counts.

    Each resample uses its own segment of the SplitMix64 sequence (Steele, Lea and Flood 2014), and each 64-bit output
    serves two patients.
    """
    for draw in range(len(out)):
        state = bits = key + ((first + np.uint64(draw)) << _HALF_WORD_BITS) * _GOLDEN_GAMMA
        for stratum in range(len(edges) - 1):
            start, stop = edges[stratum], edges[stratum + 1]
            for row in range(start, stop):
                if row & _ONE:
                    bits <<= _HALF_WORD_BITS
                else:
                    state += _GOLDEN_GAMMA
                    bits = (state ^ (state >> _SHIFTS[0])) * _MULTIPLIERS[0]
                    bits = (bits ^ (bits >> _SHIFTS[1])) * _MULTIPLIERS[1]
                    bits ^= bits >> _SHIFTS[2]
                other = start + (
                    (bits >> _HALF_WORD_BITS) * ((row + _ONE if shuffle else stop) - start) >> _HALF_WORD_BITS
                )
                if shuffle:  # inside-out Fisher-Yates shuffle
                    out[draw, row] = out[draw, other]
                    out[draw, other] = row
                else:
                    out[draw, other] += 1


class StratifiedResampler:
    """Generator of resamples within strata, which are runs of equal codes. Different streams are independent."""

    def __init__(self, strata: IndexArray, seed: int, stream: int = 0) -> None:
        self._edges = find_run_boundaries(strata).astype(np.uint64)
        self._keys = np.random.SeedSequence([seed, stream]).generate_state(2, np.uint64)

    def _draw_resamples(self, shuffle: bool, count: int, first: int) -> NDArray[np.int32]:
        out = np.zeros((count, self._edges[-1]), np.int32)
        _fill_resamples(self._keys[int(shuffle)], np.uint64(first), self._edges, shuffle, out)
        return out

    def draw_permutations(self, count: int, first: int = 0) -> NDArray[np.int32]:
        """Return ``count`` permutations of the row indices, from number ``first`` on, with shape (count, rows)."""
        return self._draw_resamples(True, count, first)

    def draw_bootstrap_counts(self, count: int, first: int = 0) -> NDArray[np.int32]:
        """Return how often each row occurs in ``count`` bootstrap samples, with shape (count, rows)."""
        return self._draw_resamples(False, count, first)


def map_in_threads[T](function: Callable[[range], T], count: int, step: int, threads: int) -> list[T]:
    """Split ``range(0, count, step)`` into at most ``threads`` contiguous ranges, and call ``function`` on each."""
    starts = range(0, count, step)
    size = math.ceil(len(starts) / threads)
    parts = [starts[first : first + size] for first in range(0, len(starts), size)]
    if len(parts) == 1:
        return [function(starts)]
    with ThreadPoolExecutor(len(parts)) as pool:
        return list(pool.map(function, parts))


def compute_percentile_interval(samples: Float32Array, alpha: float | Float64Array) -> Float64Array:
    """Return the lower and upper percentiles, stacked on a new first axis, of resamples along the last axis.

    NaN resamples are ignored. ``samples`` is sorted in place.
    """
    samples.sort()
    last = np.full(samples.shape[:-1], samples.shape[-1] - 1)
    has_nan = np.isnan(samples[..., -1])
    last[has_nan] = np.maximum(last[has_nan] - np.isnan(samples[has_nan]).sum(axis=-1), 0)
    position = last[..., None] * np.stack([alpha / 2, 1 - alpha / 2], axis=-1)
    below, above = (np.take_along_axis(samples, rounding(position).astype(int), -1) for rounding in (np.floor, np.ceil))
    return np.asarray(np.moveaxis(below + (above - below) * (position % 1), -1, 0))


def compute_expanded_alpha(members: Float64Array, alpha: float) -> Float64Array:
    """Return the bootstrap tail probability that gives coverage 1 - ``alpha`` for a two-group difference.

    Each column of ``members`` is a 0/1 group indicator. Percentile intervals are too narrow for a small group: with 6
    against 300 patients they cover 88%. The expanded interval (Hesterberg 2015) corrects for the bootstrap's variance
    divisor of n and for the tails of Student's t. For large groups the result approaches ``alpha``.
    """
    sizes = np.array([members.sum(axis=0), (1 - members).sum(axis=0)])
    variance = (1 / sizes).sum(axis=0)
    degrees_of_freedom = variance**2 / (1 / (sizes**2 * (sizes - 1))).sum(axis=0)
    return np.asarray(
        2 * ndtr(np.sqrt(variance / ((sizes - 1) / sizes**2).sum(axis=0)) * stdtrit(degrees_of_freedom, alpha / 2))
    )


class PermutationTest(Protocol):
    """A batch of tests whose features can be permuted within ``strata``."""

    strata: IndexArray

    def count_exceedances(
        self, resampler: StratifiedResampler, count: int, shuffles: NDArray[np.int32] | None = None
    ) -> IndexArray:
        """Count, for each test, the permutations out of ``count`` whose statistic is at least the observed one.

        If ``shuffles`` is given, the batch has one test, and one count is returned per shuffled copy of its feature.
        """


def compute_permutation_p_values(
    tests: pl.DataFrame,
    family: pl.Expr,
    build_single_test: Callable[[int], PermutationTest],
    config: AssociationConfig,
    threads: int = 1,
) -> pl.DataFrame:
    """Compute ``p_value`` from ``exceedances`` and ``permutations`` for the tests that have them.

    p = (b + 1)/(B + 1) (Phipson and Smyth 2010) has a floor that a single true effect in a large family could not pass
    after correction. A test near the floor therefore gets more permutations while a smaller p would raise its evidence
    tier. Composing k permutations with k others gives k² uniform, pairwise independent permutations for the cost of
    drawing 2k.

    ``family`` identifies the correction family, and ``build_single_test`` rebuilds the test at a row index.
    """
    exceedances = pl.col("exceedances")
    total = pl.col("permutations")
    p_value = pl.coalesce((exceedances + 1) / (total + 1), "p_value")

    def compute_tiers(p: pl.Expr) -> pl.Series:
        candidates = tests.with_columns(p_value=p, correction_family_id="family")
        return add_q_values_and_evidence(candidates, config)["evidence"]

    def draw_additional_permutations(row: int, drawn_count: int) -> tuple[int, int]:
        test = build_single_test(row)
        side_count = math.isqrt(
            min((_PERMUTATION_GROWTH_FACTOR - 1) * drawn_count, config.max_permutations - drawn_count)
        )
        first, second = (StratifiedResampler(test.strata, config.seed, 2 * drawn_count + stream) for stream in (0, 1))
        return int(test.count_exceedances(second, side_count, first.draw_permutations(side_count)).sum()), side_count**2

    passes_bonferroni = p_value * pl.len().over("family") < config.strong_q
    can_extend = (exceedances < _MIN_EXCEEDANCES) & (total < config.max_permutations) & ~passes_bonferroni
    tests = tests.with_columns(family=family)
    while tests.select(can_extend.any()).item():
        best_case_tiers = compute_tiers(pl.when(can_extend).then(0.0).otherwise(p_value))
        undecided = tests.with_row_index().filter(can_extend & (compute_tiers(p_value) != best_case_tiers))
        if undecided.is_empty():
            break
        rows, exceeded, drawn = undecided.select("index", exceedances, total).to_numpy().T
        with ThreadPoolExecutor(threads) as pool:
            more_exceeded, more_drawn = np.transpose(
                list(pool.map(draw_additional_permutations, rows.tolist(), drawn.tolist()))
            )
        tests = tests.with_columns(
            tests["exceedances"].clone().scatter(rows, exceeded + more_exceeded),
            tests["permutations"].clone().scatter(rows, drawn + more_drawn),
        )
    return tests.with_columns(p_value=p_value).drop("exceedances", "family")
