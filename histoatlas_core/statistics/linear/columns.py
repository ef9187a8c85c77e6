"""Rank and z-score transforms of linear model columns, in a layout that makes bootstrap resampling fast."""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from histoatlas_core import simd
from histoatlas_core.array_types import Float32Array, Float64Array, FloatArray, IndexArray, Int32Array
from histoatlas_core.cohort.covariates import Design
from histoatlas_core.simd import LANE_COUNT
from histoatlas_core.statistics.inference.batches import (
    compute_group_means,
    find_run_boundaries,
    has_within_group_variation,
)
from histoatlas_core.statistics.inference.resampling import StratifiedResampler
from histoatlas_core.statistics.linear.kernels import RANK_STEP, SQRT_COUNT, STRATUM_WEIGHT

_ROWS_PER_BUFFER = 4096


def iter_bootstrap_blocks(design: Design, seed: int, blocks: range) -> Iterator[Float32Array]:
    """Yield the weights of each block of bootstrap samples, with shape (3, rows, LANE_COUNT).

    The three planes hold each row's count in the sample: divided by the size of its cancer type (``RANK_STEP``),
    divided by the total count of its stratum (``STRATUM_WEIGHT``), and its square root (``SQRT_COUNT``).
    """
    row_count = len(design.row_indices)
    resampler = StratifiedResampler(design.cancer_type_codes, seed)
    stratum_edges = find_run_boundaries(design.strata)
    sizes = np.diff(find_run_boundaries(design.cancer_type_codes))
    stratum_sizes = np.diff(stratum_edges)
    inverse_type_sizes = (1 / sizes).astype(np.float32).repeat(sizes * LANE_COUNT).reshape(row_count, LANE_COUNT)
    buffer = simd.allocate_vectors(max(_ROWS_PER_BUFFER // row_count, 1), 3, row_count)
    for first in blocks[:: len(buffer)]:
        samples = buffer[: blocks.stop - first]
        bootstrap_counts = resampler.draw_bootstrap_counts(len(samples) * LANE_COUNT, first * LANE_COUNT)
        counts = samples[:, SQRT_COUNT]
        counts[:] = bootstrap_counts.reshape(-1, LANE_COUNT, row_count).swapaxes(1, 2)
        np.multiply(counts, inverse_type_sizes, out=samples[:, RANK_STEP])
        totals = np.add.reduceat(bootstrap_counts, stratum_edges[:-1], axis=1, dtype=np.int32).reshape(
            len(samples), LANE_COUNT, -1
        )
        totals = np.maximum(totals.swapaxes(1, 2), 1, dtype=np.float32).repeat(stratum_sizes, axis=1)
        np.divide(counts, totals, out=samples[:, STRATUM_WEIGHT])
        np.sqrt(counts, out=counts)
        yield from samples


class TransformedColumns(NamedTuple):
    """Transformed values of shape (columns, rows). ``order`` and ``tie_stops`` are empty unless they are ranks."""

    values: Float64Array
    order: Int32Array
    """Row indices that sort each column within cancer type."""
    tie_stops: Int32Array
    """For each position in ``order``, the end of its run of tied values."""
    scales: Float64Array
    """The divisor that was applied to each column."""


def rank_columns(values: FloatArray, type_codes: IndexArray) -> TransformedColumns:
    """Compute mid-ranks within each cancer type, divided by its size so that all types have the same spread."""
    values = np.ascontiguousarray(values.T)
    edges = find_run_boundaries(type_codes)
    order = np.hstack([start + values[:, start:stop].argsort() for start, stop in pairwise(edges)])
    ordered = np.take_along_axis(values, order, 1)
    positions = np.arange(len(type_codes), dtype=np.int32)
    is_run_start = np.ones((len(values), len(type_codes) + 1), bool)
    is_run_start[:, 1:-1] = ordered[:, 1:] != ordered[:, :-1]
    is_run_start[:, edges] = True
    starts = np.maximum.accumulate(positions * is_run_start[:, :-1], axis=1)
    stops = np.minimum.accumulate(np.where(is_run_start[:, 1:], positions + 1, len(type_codes))[:, ::-1], axis=1)[
        :, ::-1
    ]
    ranks = np.empty(values.shape)
    sizes = np.diff(edges)
    np.put_along_axis(ranks, order, ((starts + stops) / 2 - edges[:-1].repeat(sizes)) / sizes.repeat(sizes), 1)
    return TransformedColumns(ranks, order.astype(np.int32), np.ascontiguousarray(stops), np.ones(len(ranks)))


def standardize_columns(values: FloatArray, type_codes: IndexArray) -> TransformedColumns:
    """Centre each column within cancer type and scale it to unit variance, so that float32 is precise enough."""
    centred = values - compute_group_means(values, type_codes)
    scales = np.where(has_within_group_variation(values, type_codes), centred.std(axis=0), 1)
    empty_order = np.empty((len(scales), 0), np.int32)
    return TransformedColumns(np.ascontiguousarray((centred / scales).T, float), empty_order, empty_order, scales)
