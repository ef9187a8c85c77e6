"""Numba kernels of the Kaplan-Meier RMST test. SIMD lanes are features: arrays have shape (blocks, rows, LANE_COUNT).

Rows are sorted by descending time, with censored rows first among ties. ``event_rows`` lists the rows with an event,
and ``widths`` the time from each event to the next later one, clipped at the horizon. In this order, the area under a
curve and Irwin's variance are recurrences in which tied events can be processed one at a time.
"""

import numpy as np

from histoatlas_core.array_types import Float32Array, IndexArray, Int32Array
from histoatlas_core.jit import compile_kernel
from histoatlas_core.simd import broadcast_scalar, load_vector, select_if_greater, sqrt, store_vector


@compile_kernel
def compute_permuted_differences(
    is_high: Float32Array, widths: Float32Array, event_rows: IndexArray, permutations: Int32Array, out: Float32Array
) -> None:
    """Set ``out[block, draw]`` to the RMST of the high arm minus that of the low arm, over its standard error."""
    for block in range(len(is_high)):
        for draw in range(len(permutations)):
            high_area = low_area = high_variance = low_variance = high_at_risk = broadcast_scalar(0)
            order = permutations[draw]
            row = np.uint64(0)
            for event in range(len(event_rows)):
                while row < np.uint64(event_rows[event]):
                    high_at_risk += load_vector(is_high, block, np.uint32(order[row]))
                    row += np.uint64(1)
                member = load_vector(is_high, block, np.uint32(order[row]))
                high_at_risk += member
                row += np.uint64(1)
                high_area += load_vector(widths, block, event)
                low_area += load_vector(widths, block, event)
                hazard = 1 / select_if_greater(member, 0, high_at_risk, row - high_at_risk)
                area_drop = hazard * select_if_greater(member, 0, high_area, low_area)
                survival = 1 - hazard
                # Selecting the arm in these factors keeps the dependency chain between consecutive events short.
                variance_increment = survival * area_drop * area_drop
                high_factor = select_if_greater(member, 0, survival, 1)
                low_factor = select_if_greater(member, 0, 1, survival)
                high_variance = high_variance * (high_factor * high_factor) + variance_increment * member
                low_variance = low_variance * (low_factor * low_factor) + variance_increment * (1 - member)
                high_area = high_area * high_factor
                low_area = low_area * low_factor
            store_vector((high_area - low_area) / sqrt(high_variance + low_variance), out, block, draw)


@compile_kernel
def compute_bootstrap_differences(
    is_high: Float32Array, widths: Float32Array, event_rows: IndexArray, counts: Int32Array, out: Float32Array
) -> None:
    """Set ``out[block, draw]`` to the RMST difference, or to NaN if the bootstrap sample lacks an arm."""
    for block in range(len(is_high)):
        for draw in range(len(counts)):
            high_area = low_area = high_at_risk = total_at_risk = broadcast_scalar(0)
            event = 0
            for row in range(counts.shape[1]):
                count = load_vector(counts, draw, row)
                member = load_vector(is_high, block, row)
                high_at_risk += count * member
                total_at_risk += count
                if event < len(event_rows) and row == event_rows[event]:
                    hazard = count / select_if_greater(
                        count, 0, select_if_greater(member, 0, high_at_risk, total_at_risk - high_at_risk), 1
                    )
                    high_area = (high_area + load_vector(widths, block, event)) * (1 - hazard * member)
                    low_area = (low_area + load_vector(widths, block, event)) * (1 - hazard * (1 - member))
                    event += 1
            store_vector(
                select_if_greater(high_at_risk * (total_at_risk - high_at_risk), 0, high_area - low_area, np.nan),
                out,
                block,
                draw,
            )
