"""Render masks and nuclei as overlays on the tissue image."""

from collections.abc import Mapping, Sequence
from typing import Any

import cv2
import numpy as np

from histoatlas_core.array_types import UInt8Array
from histoatlas_core.imaging.tiles import Box
from histoatlas_core.labels import Rgb

_MIN_SIDE_PX, _MAX_SIDE_PX = 448, 768
_DOT_RADIUS_UM = 2.5
_DOT_UM2 = 150  # area tinted by one nucleus at low zoom; larger than a nucleus, so that sparse types are visible


def draw_mask_overlay(rgb: UInt8Array, labels: UInt8Array, colors: Mapping[Any, Rgb]) -> UInt8Array:
    """Return the image beside a copy tinted by ``labels``, with a legend.

    ``colors`` is keyed by an IntEnum. Pixels with code 0 are not tinted.
    """
    scale = min(max(2 * max(labels.shape), _MIN_SIDE_PX), _MAX_SIDE_PX) / max(labels.shape)
    size = max(round(labels.shape[1] * scale), 1), max(round(labels.shape[0] * scale), 1)
    resized = np.asarray(
        cv2.resize(rgb, size, interpolation=cv2.INTER_AREA if scale < 1 else cv2.INTER_CUBIC), np.uint8
    )
    codes = cv2.resize(labels, size, interpolation=cv2.INTER_NEAREST_EXACT)
    palette = np.zeros((256, 1, 3), np.uint8)
    palette[list(colors), 0] = list(colors.values())
    tinted = cv2.addWeighted(resized, 0.45, cv2.applyColorMap(codes, palette), 0.55, 0)
    cv2.copyTo(resized, (codes == 0).view(np.uint8), tinted)
    legend = {code.name: color for code, color in colors.items() if code and int(code) in codes}
    return _add_legend(np.hstack([resized, tinted]), legend)


def draw_outline_overlay(
    rgb: UInt8Array, polygons_px: Sequence[np.ndarray], names: Sequence[str], colors: Mapping[str, Rgb]
) -> UInt8Array:
    """Return the image enlarged twofold, with each polygon outlined in the colour of its class name."""
    image = np.asarray(cv2.resize(rgb, None, fx=2, fy=2, interpolation=cv2.INTER_CUBIC), np.uint8)
    for polygon, name in zip(polygons_px, names, strict=True):
        cv2.polylines(image, [np.rint((polygon * 2 - 0.5) * 8).astype(np.int32)], True, colors[name], 2, shift=3)
    return _add_legend(image, {name: color for name, color in colors.items() if name in names})


def _add_legend(image: UInt8Array, colors: Mapping[str, Rgb]) -> UInt8Array:
    entry_px, line_px = 185, 26
    width = max(image.shape[1], entry_px)
    columns = width // entry_px
    canvas = np.full((len(image) + -(-len(colors) // columns) * line_px, width, 3), 255, np.uint8)
    canvas[: len(image), : image.shape[1]] = image
    for index, (name, color) in enumerate(colors.items()):
        x, y = 6 + index % columns * entry_px, len(image) + index // columns * line_px
        cv2.rectangle(canvas, (x, y + 6), (x + 14, y + 20), color, cv2.FILLED)
        cv2.putText(canvas, name.replace("_", " "), (x + 20, y + 19), 0, 0.5, (30, 30, 30), 1, cv2.LINE_AA)
    return canvas


def sample_grid(grid: np.ndarray, pixel_um: float, box: Box, mpp: float) -> np.ndarray:
    """Return the value of ``grid`` at the centre of each pixel of ``box`` at ``mpp``; zero outside the grid."""
    rows, columns = (((np.arange(side.start, side.stop) + 0.5) * mpp // pixel_um).astype(int) for side in box.slices)
    values = grid[np.ix_(rows.clip(0, grid.shape[0] - 1), columns.clip(0, grid.shape[1] - 1))]
    values[(rows < 0) | (rows >= grid.shape[0])] = 0
    values[:, (columns < 0) | (columns >= grid.shape[1])] = 0
    return np.asarray(values)


def draw_regions(
    grid: UInt8Array, pixel_um: float, box: Box, mpp: float, palette: UInt8Array, edges: bool
) -> UInt8Array:
    """Render a grid of codes as RGBA with a (256, 4) palette.

    With ``edges``, region borders are opaque when ``mpp`` is less than half of ``pixel_um``.
    """
    codes = sample_grid(grid, pixel_um, box.expand_by(1), mpp)
    image = np.asarray(palette[codes])
    if edges and mpp < pixel_um / 2:
        border = cv2.morphologyEx(codes, cv2.MORPH_GRADIENT, np.ones((3, 3), np.uint8)) > 0
        image[border & (image[..., 3] > 0), 3] = 255
    return image[1:-1, 1:-1]


def draw_centroids(
    x_px: np.ndarray, y_px: np.ndarray, types: UInt8Array, side: int, mpp: float, palette: UInt8Array
) -> UInt8Array:
    """Render centroids as RGBA. The most frequent type sets the colour of a pixel, and the count sets its opacity."""
    pixels = y_px.astype(np.int32) * side + x_px.astype(np.int32)
    counts = np.bincount(pixels * len(palette) + types, minlength=side**2 * len(palette)).reshape(side, side, -1)
    image = np.asarray(palette[counts.argmax(axis=2)])
    image[..., 3] = 255 * -np.expm1(-counts.sum(axis=2) * _DOT_UM2 / mpp**2)
    return image


def draw_outlines(
    outlines_px: Sequence[np.ndarray], types: UInt8Array, side: int, mpp: float, palette: UInt8Array
) -> UInt8Array:
    """Render (vertices, 2) outlines as RGBA. Coordinates are integers in units of 1/16 pixel.

    An outline with a single vertex is drawn as a dot.
    """
    image = np.zeros((side, side, 4), np.uint8)
    for polygon, colour in zip(outlines_px, palette[types].tolist(), strict=True):
        if len(polygon) == 1:
            cv2.circle(image, polygon[0].tolist(), round(16 * _DOT_RADIUS_UM / mpp), colour, -1, cv2.LINE_AA, 4)
        else:
            cv2.polylines(image, [polygon], True, colour, 1 if mpp > 0.25 else 2, cv2.LINE_AA, 4)
    return np.asarray(cv2.cvtColor(image, cv2.COLOR_mRGBA2RGBA), np.uint8)
