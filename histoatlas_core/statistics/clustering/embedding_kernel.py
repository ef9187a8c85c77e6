"""Numba kernel for one epoch of UMAP's gradient descent. It is a separate module so that Numba is imported lazily."""

import math

import numpy as np
from numpy.typing import NDArray

from histoatlas_core.jit import compile_kernel

_MAX_STEP = 4.0


@compile_kernel
def run_sgd_epoch(
    layout: NDArray[np.float64],
    heads: NDArray[np.int64],
    tails: NDArray[np.int64],
    negative_samples: NDArray[np.int64],
    a: float,
    b: float,
    learning_rate: float,
) -> None:
    """Attract the two ends of each edge, then repel its head from that edge's row of ``negative_samples``."""
    for edge in range(len(heads)):
        head = heads[edge]
        for sample in range(-1, negative_samples.shape[1]):
            other = tails[edge] if sample < 0 else negative_samples[edge, sample]
            dx = layout[head, 0] - layout[other, 0]
            dy = layout[head, 1] - layout[other, 1]
            squared_distance = dx * dx + dy * dy
            if squared_distance == 0:
                continue
            odds = a * squared_distance**b
            gradient_scale = (
                2 * b / (1 + odds) * (-odds / squared_distance if sample < 0 else 1 / (0.001 + squared_distance))
            )
            step_x, step_y = gradient_scale * dx, gradient_scale * dy
            step_x = learning_rate * (step_x if abs(step_x) < _MAX_STEP else math.copysign(_MAX_STEP, step_x))
            step_y = learning_rate * (step_y if abs(step_y) < _MAX_STEP else math.copysign(_MAX_STEP, step_y))
            layout[head, 0] += step_x
            layout[head, 1] += step_y
            if sample < 0:
                layout[other, 0] -= step_x
                layout[other, 1] -= step_y
