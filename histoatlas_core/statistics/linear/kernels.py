"""Numba kernels of ``LinearModel``. The last axis of every float32 buffer holds ``LANE_COUNT`` resamples."""

import numpy as np

from histoatlas_core.array_types import Float32Array, Float64Array, IndexArray, Int32Array
from histoatlas_core.jit import compile_kernel
from histoatlas_core.simd import broadcast_scalar, load_vector, select_if_greater, sqrt, store_vector

LEFT_TILE, RIGHT_TILE = 4, 3
"""Tile shape of the matrix product: twelve accumulators and their operands fill the sixteen AVX2 registers."""
_ROW_TILE = 96
_RANK_TOLERANCE = 1e-4
"""A column that retains a smaller fraction of its sum of squares is treated as rounding error."""

EFFECT_CORRELATION, EFFECT_SLOPE, EFFECT_VARIANCE_EXPLAINED = range(3)
RANK_STEP, STRATUM_WEIGHT, SQRT_COUNT = range(3)


@compile_kernel
def compute_inner_products(left: Float32Array, right: Float32Array, out: Float32Array) -> None:
    """Set ``out[a, b]`` to the sum over rows of ``left[a] * right[b]``. ``out`` must be padded to whole tiles."""
    row_count = left.shape[1]
    last_a = len(left) - 1
    last_b = len(right) - 1
    for start in range(0, row_count, _ROW_TILE):
        stop = start + _ROW_TILE if start + _ROW_TILE < row_count else row_count
        for a in range(0, len(left), LEFT_TILE):
            a1 = a + (a < last_a)
            a2 = a + 2 * (a + 1 < last_a)
            a3 = a + 3 * (a + 2 < last_a)
            for b in range(0, len(right), RIGHT_TILE):
                b1, b2 = b + (b < last_b), b + 2 * (b + 1 < last_b)
                s00 = s01 = s02 = s10 = s11 = s12 = s20 = s21 = s22 = s30 = s31 = s32 = broadcast_scalar(0)
                for row in range(start, stop):
                    y0 = load_vector(right, b, row)
                    y1 = load_vector(right, b1, row)
                    y2 = load_vector(right, b2, row)
                    x = load_vector(left, a, row)
                    s00, s01, s02 = s00 + x * y0, s01 + x * y1, s02 + x * y2
                    x = load_vector(left, a1, row)
                    s10, s11, s12 = s10 + x * y0, s11 + x * y1, s12 + x * y2
                    x = load_vector(left, a2, row)
                    s20, s21, s22 = s20 + x * y0, s21 + x * y1, s22 + x * y2
                    x = load_vector(left, a3, row)
                    s30, s31, s32 = s30 + x * y0, s31 + x * y1, s32 + x * y2
                sums = (s00, s01, s02, s10, s11, s12, s20, s21, s22, s30, s31, s32)
                for cell in range(LEFT_TILE * RIGHT_TILE):
                    i, j = a + cell // RIGHT_TILE, b + cell % RIGHT_TILE
                    store_vector(sums[cell] + load_vector(out, i, j) if start else sums[cell], out, i, j)


@compile_kernel
def resample_columns(
    values: Float64Array,
    order: Int32Array,
    tie_stops: Int32Array,
    sample: Float32Array,
    stratum_edges: IndexArray,
    out: Float32Array,
    squares: Float32Array,
) -> None:
    """Write each column's values for one block of bootstrap samples to ``out``, and their sum of squares to
    ``squares``.

    The values are centred within strata and multiplied by the square root of each row's count. ``sample`` comes from
    ``columns.iter_bootstrap_blocks``. If ``order`` is not empty, each sample is re-ranked from that one sort, in which
    the cancer types are consecutive.
    """
    row_count = values.shape[1]
    for column in range(len(values)):
        weight_below = broadcast_scalar(0)
        start = 0
        while start < order.shape[1]:
            row, stop = order[column, start], tie_stops[column, start]
            tied_weight = load_vector(sample, RANK_STEP, row)
            if stop > start + 1:
                for position in range(start + 1, stop):
                    tied_weight += load_vector(sample, RANK_STEP, order[column, position])
                for position in range(start + 1, stop):
                    store_vector(weight_below + tied_weight * 0.5, out, column, order[column, position])
                start = stop - 1
            store_vector(weight_below + tied_weight * 0.5, out, column, row)
            weight_below += tied_weight
            start += 1
        for row in range(start, row_count):
            store_vector(load_vector(values, column, row), out, column, row)
        square = broadcast_scalar(0)
        for stratum in range(len(stratum_edges) - 1):
            start = stratum_edges[stratum]
            stop = stratum_edges[stratum + 1]
            mean = broadcast_scalar(0)
            for row in range(start, stop):
                mean += load_vector(sample, STRATUM_WEIGHT, row) * load_vector(out, column, row)
            for row in range(start, stop):
                value = (load_vector(out, column, row) - mean) * load_vector(sample, SQRT_COUNT, row)
                square += value * value
                store_vector(value, out, column, row)
        store_vector(select_if_greater(square, _RANK_TOLERANCE, square, 0), squares, column)


@compile_kernel
def make_orthonormal(columns: Float32Array, squares: Float32Array, basis: Float32Array) -> None:
    """Orthonormalise ``columns`` against ``basis`` and each other by Gram-Schmidt. A dependent column becomes 0."""
    row_count = columns.shape[1]
    for column in range(len(columns)):
        initial_square = residual_square = load_vector(squares, column)
        for earlier in range(len(basis) + column):
            source, other = (basis, earlier) if earlier < len(basis) else (columns, earlier - len(basis))
            projection = broadcast_scalar(0)
            for row in range(row_count):
                projection += load_vector(columns, column, row) * load_vector(source, other, row)
            for row in range(row_count):
                store_vector(
                    load_vector(columns, column, row) - projection * load_vector(source, other, row),
                    columns,
                    column,
                    row,
                )
            residual_square -= projection * projection
        is_independent = select_if_greater(
            initial_square, 0, select_if_greater(residual_square, _RANK_TOLERANCE * initial_square, 1, 0), 0
        )
        scale = select_if_greater(is_independent, 0, 1 / sqrt(residual_square), 0)
        for row in range(row_count):
            store_vector(load_vector(columns, column, row) * scale, columns, column, row)
        store_vector(is_independent, squares, column)


@compile_kernel
def compute_partial_effects(
    inner_products: Float32Array,
    basis_projections: Float32Array,
    feature_squares: Float32Array,
    squares: Float32Array,
    variable_offsets: IndexArray,
    covariate_count: int,
    effect_kind: int,
    out: Float32Array,
    block: int,
) -> None:
    """Write the partial effect of each feature and variable to ``out[variable, feature, block]``.

    The effect is NaN if the covariates determine either of them. The rows of ``inner_products`` are ``covariate_count``
    orthonormal covariates followed by the features, and its columns are those of the variables. ``basis_projections``
    has shape (covariates, features).
    """
    for variable in range(len(variable_offsets) - 1):
        for column in range(variable_offsets[variable], variable_offsets[variable + 1]):
            total_square = square = load_vector(squares, column)
            for covariate in range(covariate_count):
                projection = load_vector(inner_products, covariate, column)
                square -= projection * projection
            square = select_if_greater(square, _RANK_TOLERANCE * total_square, square, np.nan)
            for feature in range(len(feature_squares)):
                product = load_vector(inner_products, covariate_count + feature, column)
                total_square = feature_square = load_vector(feature_squares, feature)
                for covariate in range(covariate_count):
                    projection = load_vector(basis_projections, covariate, feature)
                    product -= projection * load_vector(inner_products, covariate, column)
                    feature_square -= projection * projection
                scale = select_if_greater(
                    feature_square, _RANK_TOLERANCE * total_square, feature_square * square, np.nan
                )
                if effect_kind == EFFECT_VARIANCE_EXPLAINED:
                    effect = (
                        load_vector(out, variable, feature, block)
                        if column > variable_offsets[variable]
                        else broadcast_scalar(np.nan)
                    )
                    effect = select_if_greater(
                        scale, 0, select_if_greater(effect, -1, effect, 0) + product * product / scale, effect
                    )
                else:
                    effect = product / (
                        sqrt(scale)
                        if effect_kind == EFFECT_CORRELATION
                        else select_if_greater(scale, 0, square, np.nan)
                    )
                store_vector(effect, out, variable, feature, block)
