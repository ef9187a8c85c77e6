"""Separable interpolation on a rectilinear grid, equivalent to ``cv2.remap`` and faster."""

import numpy as np
from numpy.typing import NDArray

from histoatlas_core.array_types import FloatArray, UInt8Array
from histoatlas_core.jit import compile_function

_KEYS_A = -0.75  # the parameter of Keys's cubic convolution kernel, with OpenCV's value


def interpolate_image(rgb: UInt8Array, x: FloatArray, y: FloatArray, cubic: bool) -> UInt8Array:
    """Interpolate ``rgb`` at columns ``x`` and rows ``y``, and return an image of shape (len(y), len(x), 3).

    Every coordinate must have its four taps inside the image. ``cubic`` selects cubic instead of linear interpolation.
    """
    if min(x.min(), y.min()) < 1 or x.max() >= rgb.shape[1] - 2 or y.max() >= rgb.shape[0] - 2:
        raise ValueError(
            f"x in [{x.min():g}, {x.max():g}] or y in [{y.min():g}, {y.max():g}] is too near the edge of an image "
            f"of shape {rgb.shape[:2]}. Coordinates must be at least 1 and less than the size minus 2."
        )
    out = np.empty((len(y), len(x), 3), np.uint8)
    rows = np.require(rgb, requirements=["C", "W"]).reshape(len(rgb), -1)
    _apply_taps(rows, *_compute_taps(x, cubic), *_compute_taps(y, cubic), out.reshape(len(y), -1))
    return out


def _compute_taps(positions: FloatArray, cubic: bool) -> tuple[NDArray[np.uint32], NDArray[np.float32]]:
    """Return the index of the first of the four pixels around each position, and their (n, 4) weights."""
    first = np.floor(positions) - 1
    distance = np.abs((positions - first)[:, None] - np.arange(4))
    inner_weights = ((_KEYS_A + 2) * distance - _KEYS_A - 3) * distance**2 + 1
    outer_weights = _KEYS_A * (distance - 1) * (distance - 2) ** 2
    weights = np.where(distance < 1, inner_weights, outer_weights) if cubic else np.maximum(1 - distance, 0)
    return first.astype(np.uint32), weights.astype(np.float32)


@compile_function
def _apply_taps(
    rows: UInt8Array,
    first_columns: NDArray[np.uint32],
    column_weights: NDArray[np.float32],
    first_rows: NDArray[np.uint32],
    row_weights: NDArray[np.float32],
    out: UInt8Array,
) -> None:
    """Filter vertically and then horizontally into ``out``. Both images have shape (height, width * 3)."""
    line, blended = np.empty(rows.shape[1], np.float32), np.empty(out.shape[1], np.float32)
    for y in range(len(out)):
        r0, r1, r2, r3, target = (
            rows[first_rows[y]],
            rows[first_rows[y] + 1],
            rows[first_rows[y] + 2],
            rows[first_rows[y] + 3],
            out[y],
        )
        a, b, c, d = row_weights[y, 0], row_weights[y, 1], row_weights[y, 2], row_weights[y, 3]
        for i in range(len(line)):
            line[i] = a * r0[i] + b * r1[i] + c * r2[i] + d * r3[i]
        for x in range(len(first_columns)):
            a, b, c, d = column_weights[x, 0], column_weights[x, 1], column_weights[x, 2], column_weights[x, 3]
            for channel in range(3):
                i = 3 * first_columns[x] + channel
                blended[3 * x + channel] = a * line[i] + b * line[i + 3] + c * line[i + 6] + d * line[i + 9]
        for i in range(len(blended)):
            target[i] = np.int32(min(max(blended[i] + np.float32(0.5), np.float32(0)), np.float32(255)))
