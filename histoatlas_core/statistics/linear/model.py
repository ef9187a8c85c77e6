"""A batched linear model of many features on many variables, on values or ranks, with its resampling tests.

Spearman's ρ, Cliff's δ, ε², the η² of a rank ANCOVA and the adjusted RMST difference are each a correlation, a slope or
a fraction of variance in this model. Estimates use float64, and resamples float32.
"""

import math
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray
from scipy.special import betainc

from histoatlas_core import simd
from histoatlas_core.array_types import Float32Array, Float64Array, FloatArray, IndexArray
from histoatlas_core.cohort.covariates import Design
from histoatlas_core.simd import LANE_COUNT
from histoatlas_core.statistics.inference.batches import compute_group_means, find_run_boundaries
from histoatlas_core.statistics.inference.config import AssociationConfig
from histoatlas_core.statistics.inference.resampling import (
    StratifiedResampler,
    compute_percentile_interval,
    map_in_threads,
)
from histoatlas_core.statistics.linear import kernels
from histoatlas_core.statistics.linear.columns import iter_bootstrap_blocks, rank_columns, standardize_columns

_RANK_TOLERANCE = 1e-9
_TIE_TOLERANCE = 2e-6
"""A permuted correlation within this distance of the observed one counts as equal to it."""
_CACHED_VALUES = 8000
_COLUMNS_PER_PRODUCT = 1024
_PERMUTATIONS_PER_PRODUCT = 250
"""Counts over this many permutations must fit in a uint8."""
_MIN_SIZE_FOR_THREADS = 200_000
"""Rows × tests below which threads cost more than they save."""


def _compute_orthonormal_basis(columns: Float64Array, scale: float) -> Float64Array:
    """Return orthonormal rows that span the rows of ``columns``."""
    _, singular_values, directions = np.linalg.svd(columns, full_matrices=False)
    return np.asarray(directions[singular_values**2 > _RANK_TOLERANCE * scale])


def _allocate_product_buffer(left: int, right: int) -> Float32Array:
    return simd.allocate_vectors(left + -left % kernels.LEFT_TILE, right + -right % kernels.RIGHT_TILE)


class LinearModel:
    """Regression of each feature on each variable, adjusted for the design's covariates and stratum means.

    Results have shape (features, variables), and are NaN where the covariates determine the feature or the variable.

    Parameters
    ----------
    features : ndarray of shape (cases, features)
        The responses, in the row order of ``design`` and without missing values.
    columns : ndarray of shape (cases, columns)
        The columns of the variables, likewise.
    design : Design
        Covariates and strata.
    widths : ndarray of shape (variables,), optional
        Number of adjacent columns that make up each variable. The default is one each.
    ranked : bool
        Whether to fit ranks within cancer type instead of values.
    threads : int
        Number of threads. It does not affect the results.
    """

    def __init__(
        self,
        features: Float64Array,
        columns: FloatArray,
        design: Design,
        widths: IndexArray | None = None,
        ranked: bool = True,
        threads: int = 1,
    ) -> None:
        self.design = design
        self.strata = design.strata
        row_count = len(design.row_indices)
        widths = np.ones(columns.shape[1], int) if widths is None else widths
        self.variable_offsets = np.concatenate(([0], widths.cumsum()))
        """Index of each variable's first column, followed by the total column count."""
        self._threads = threads if features.size * columns.shape[1] >= _MIN_SIZE_FOR_THREADS else 1
        transform = rank_columns if ranked else standardize_columns
        covariate_matrix = design.matrix
        self._covariate_count = covariate_count = covariate_matrix.shape[1]
        self._left = transform(np.hstack((covariate_matrix, features)), design.cancer_type_codes)
        self._right = transform(columns, design.cancer_type_codes)
        left, centred = (
            part.values - compute_group_means(part.values.T, self.strata).T for part in (self._left, self._right)
        )
        covariates = left[:covariate_count]
        self.scores = left[covariate_count:]
        self._covariates = _compute_orthonormal_basis(covariates, row_count)
        x, y = (values - values @ self._covariates.T @ self._covariates for values in (self.scores, centred))
        x_length, y_length = (np.linalg.norm(values, axis=1) for values in (x, y))
        for length in (x_length, y_length):
            length[length**2 <= _RANK_TOLERANCE * row_count] = np.nan
        self.responses = np.nan_to_num(x / x_length[:, None])
        self.regressors = np.nan_to_num(y / y_length[:, None])
        """Unit-length residuals of shape (columns, rows). The columns of one variable are orthogonal."""
        self.variable_degrees = np.add.reduceat(np.isfinite(y_length), self.variable_offsets[:-1])
        for variable in np.flatnonzero(widths > 1):
            part = slice(*self.variable_offsets[variable : variable + 2])
            basis = _compute_orthonormal_basis(y[part], row_count)
            self.variable_degrees[variable] = len(basis)
            self.regressors[part] = np.pad(basis, ((0, widths[variable] - len(basis)), (0, 0)))
        self.covariate_degrees = len(self._covariates) + len(find_run_boundaries(self.strata)) - 2
        self.retained_variance_fraction = 1 - len(self._covariates) / max(
            row_count - len(find_run_boundaries(self.strata)) + 1, 1
        )
        """Expected fraction of the permuted residuals' sum of squares that the covariates do not explain."""
        self.residual_degrees = row_count - 1 - self.covariate_degrees - self.variable_degrees

        products = self.responses @ self.regressors.T
        nan_if_undefined = np.where(
            np.isfinite(x_length)[:, None] & (self.variable_degrees > 0) & (self.residual_degrees > 0), 1, np.nan
        )
        squared_correlations = np.add.reduceat(products**2, self.variable_offsets[:-1], axis=1)
        self.variance_explained = nan_if_undefined * squared_correlations.clip(max=1)
        self.correlation = nan_if_undefined * products[:, self.variable_offsets[:-1]].clip(-1, 1)
        """Defined only for single-column variables, as is ``slope``."""
        self._slope_units = np.divide.outer(
            self._left.scales[covariate_count:], self._right.scales[self.variable_offsets[:-1]]
        )
        self.slope_scale = self._slope_units * np.divide.outer(x_length, y_length[self.variable_offsets[:-1]])
        self.slope = self.correlation * self.slope_scale

    def compute_analytic_p_values(self) -> Float64Array:
        """Return the p-values of the F test, which for a single column is the two-sided t test."""
        return np.asarray(betainc(self.residual_degrees / 2, self.variable_degrees / 2, 1 - self.variance_explained))

    def count_exceedances(
        self, resampler: StratifiedResampler, count: int, shuffles: NDArray[np.int32] | None = None
    ) -> IndexArray:
        """Count exceedances by permuting the feature's residuals and refitting the model (Freedman and Lane 1983)."""
        responses = (self.responses if shuffles is None else self.responses[0, shuffles]).astype(np.float32)
        basis = np.vstack((self._covariates, self.regressors), dtype=np.float32)
        covariate_count = len(self._covariates)
        observed = (np.maximum(np.sqrt(self.variance_explained) - _TIE_TOLERANCE, 0) ** 2).astype(np.float32)[:, None]
        # Permuting one side equals applying the inverse permutation to the other, so permute the smaller side.
        use_inverse = len(basis) < len(responses)
        permuted_side, fixed_side = (basis, responses) if use_inverse else (responses, basis)
        permuted_side = np.ascontiguousarray(permuted_side)
        step = min(max(_COLUMNS_PER_PRODUCT // len(permuted_side), 1), _PERMUTATIONS_PER_PRODUCT)
        observed = np.asfortranarray(observed) if use_inverse else observed

        def count_below_observed(block_starts: range) -> IndexArray:
            """Count permutations with a statistic below the observed one. The count is 0 where that is NaN."""
            below_counts = np.zeros((len(responses), len(self.variable_degrees)), int)
            for first in block_starts:
                permutations = resampler.draw_permutations(min(step, count - first), first)
                if use_inverse and shuffles is None:  # composed permutations need no inversion
                    np.put_along_axis(
                        permutations, permutations.astype(int), np.arange(permutations.shape[1], dtype=np.int32), axis=1
                    )
                sums = (
                    permuted_side.take(permutations, axis=1, mode="wrap").reshape(-1, permutations.shape[1])
                    @ fixed_side.T
                )
                squares = np.square(sums, out=sums).reshape(len(permuted_side), len(permutations), -1)
                squares = squares.T if use_inverse else squares  # (features, draws, basis)
                explained = squares[..., covariate_count:]
                if len(self.variable_degrees) < len(self.regressors):
                    parts = np.split(explained, self.variable_offsets[1:-1], axis=2)
                    explained = np.stack([np.einsum("fdc->fd", part) for part in parts], axis=2)
                if covariate_count:
                    with np.errstate(divide="ignore", invalid="ignore"):
                        explained /= np.maximum(1 - np.einsum("fdc->fd", squares[..., :covariate_count]), 0)[..., None]
                below_counts += (explained < observed).view(np.uint8).sum(axis=1, dtype=np.uint8)
            return below_counts

        return np.asarray(count - sum(map_in_threads(count_below_observed, count, step, self._threads)))

    def compute_bootstrap_interval(
        self, effect_kind: int, config: AssociationConfig, alpha: Float64Array | None = None
    ) -> Float64Array:
        """Return percentile intervals of shape (2, features, variables), from a bootstrap within cancer type.

        Each sample is re-ranked and refitted. ``alpha`` overrides ``config.alpha`` with one value per variable.
        """
        blocks = math.ceil(config.bootstraps / LANE_COUNT)
        samples = simd.allocate_vectors(*self.variance_explained.T.shape, blocks)
        map_in_threads(
            lambda indices: self._run_bootstrap_blocks(indices, effect_kind, config.seed, samples),
            blocks,
            1,
            self._threads,
        )
        samples = samples.reshape(*self.variance_explained.T.shape, -1)[..., : config.bootstraps].swapaxes(0, 1)
        tail_probability = config.alpha if alpha is None else alpha
        parts = map_in_threads(
            lambda indices: compute_percentile_interval(samples[indices.start : indices.stop], tail_probability),
            len(samples),
            1,
            self._threads,
        )
        bounds = np.hstack(parts)
        return np.asarray(bounds * self._slope_units if effect_kind == kernels.EFFECT_SLOPE else bounds.clip(-1, 1))

    def _run_bootstrap_blocks(self, blocks: range, effect_kind: int, seed: int, out: Float32Array) -> None:
        covariate_count = self._covariate_count
        feature_count = len(self.scores)
        row_count = len(self.strata)
        stratum_edges = find_run_boundaries(self.strata)
        # Rank the variables in tiles, and use each tile while it is still in the CPU cache.
        step = kernels.RIGHT_TILE * min(
            max(feature_count // 2, _CACHED_VALUES // (row_count * kernels.RIGHT_TILE), 2), 32
        )
        offsets_by_tile = {
            first: self.variable_offsets[first : first + step + 1]
            for first in range(0, len(self.variable_degrees), step)
        }
        max_tile_width = max(edges[-1] - edges[0] for edges in offsets_by_tile.values())
        left = simd.allocate_vectors(covariate_count + feature_count, row_count)
        left_squares = simd.allocate_vectors(covariate_count + feature_count)
        right = simd.allocate_vectors(max_tile_width, row_count)
        squares = simd.allocate_vectors(max_tile_width)
        basis = left[:covariate_count]
        features = left[covariate_count:]
        feature_squares = left_squares[covariate_count:]
        basis_projections = _allocate_product_buffer(covariate_count, feature_count)
        inner_products = _allocate_product_buffer(covariate_count + feature_count, max_tile_width)
        tiles = []
        for first, edges in offsets_by_tile.items():
            part = slice(edges[0], edges[-1])
            tile_offsets = edges - edges[0]
            source = self._right.values[part], self._right.order[part], self._right.tie_stops[part]
            groups = [
                (right[start:stop], squares[start:stop]) for start, stop in pairwise(tile_offsets) if stop > start + 1
            ]
            tiles.append((source, right[: tile_offsets[-1]], groups, tile_offsets, out[first:]))
        for block, sample in zip(blocks, iter_bootstrap_blocks(self.design, seed, blocks), strict=True):
            kernels.resample_columns(
                self._left.values, self._left.order, self._left.tie_stops, sample, stratum_edges, left, left_squares
            )
            if covariate_count:
                kernels.make_orthonormal(basis, left_squares, basis[:0])
                kernels.compute_inner_products(basis, features, basis_projections)
            for (values, order, tie_stops), tile, groups, variables, results in tiles:
                kernels.resample_columns(values, order, tie_stops, sample, stratum_edges, tile, squares)
                for group, group_squares in groups:
                    kernels.make_orthonormal(group, group_squares, basis)
                kernels.compute_inner_products(left, tile, inner_products)
                kernels.compute_partial_effects(
                    inner_products,
                    basis_projections,
                    feature_squares,
                    squares,
                    variables,
                    covariate_count,
                    effect_kind,
                    results,
                    block,
                )
