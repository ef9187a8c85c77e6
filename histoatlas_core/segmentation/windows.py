"""Sliding-window inference for networks with a fixed input size.

The output for a pixel depends on its position in the window. Windows therefore lie on one grid, anchored at the slide's
origin, so that each pixel has the same output for any tiling.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import Future
from itertools import product
from threading import Lock
from typing import NamedTuple

import numpy as np

from histoatlas_core.array_types import BoolArray, UInt8Array
from histoatlas_core.imaging.scan import PixelSource
from histoatlas_core.imaging.tiles import Box, get_bounds
from histoatlas_core.labels import LATTICE_UM

_CACHE_BYTES = 1 << 28


class WindowGrid(NamedTuple):
    input_px: int
    output_px: int
    """The side of the central region for which the network produces output."""
    stride_px: int
    """If less than ``output_px``, outputs overlap and are summed."""
    channels: int
    cell_px: int = 1
    """The side of one output cell in input pixels. It must divide ``output_px`` and ``stride_px``."""

    def _get_window_starts(self, span: slice, size: int) -> list[int]:
        """Return the offsets of the windows that intersect ``span``, along an axis of length ``size``.

        With overlapping windows, the last one ends at the image's edge. Otherwise a window of mostly mirrored padding
        could outweigh a window of real pixels.
        """
        starts = [*range(0, size, self.stride_px)]
        if self.stride_px < self.output_px:
            last = max(size + -size % self.cell_px - self.output_px, 0)
            starts = [*range(0, last, self.stride_px), last]
        return [start for start in starts if span.start - self.output_px < start < span.stop]

    def get_output_boxes(self, box: Box, shape: tuple[int, int]) -> list[Box]:
        """Return the output region of every window that intersects ``box``, in raster order."""
        rows, columns = map(self._get_window_starts, box.slices, shape, strict=True)
        return [Box(x, y, x + self.output_px, y + self.output_px) for y, x in product(rows, columns)]


class WindowedModel[Prediction](ABC):
    """A tissue or nucleus model with two stages: predict maps for each window, then decode the stitched maps."""

    mpp: float
    classes: tuple[str, ...]
    grid: WindowGrid
    halo_px: int = 0
    """The context that ``decode_maps`` needs around a pixel."""
    batch_size: int = 1

    @abstractmethod
    def predict(self, windows: UInt8Array) -> np.ndarray:
        """Map (n, y, x, 3) windows to (n, y, x, channels) outputs for their central regions."""

    @abstractmethod
    def decode_maps(self, maps: np.ndarray) -> Prediction:
        """Decode (y, x, channels) maps, which are zero where no window was run."""

    def __call__(self, rgb: UInt8Array, /) -> Prediction:
        maps = WindowMaps(self, lambda box: rgb[box.slices], (rgb.shape[0], rgb.shape[1]), lambda box: True)
        return self.decode_maps(maps.compute_maps(get_bounds(rgb.shape)))


class WindowMaps[Prediction]:
    """Compute a model's output maps on demand. Windows that later boxes need are kept in a bounded cache."""

    def __init__(
        self,
        model: WindowedModel[Prediction],
        read: Callable[[Box], UInt8Array],
        shape: tuple[int, int],
        is_required: Callable[[Box], bool],
    ) -> None:
        self._model, self._read, self._shape, self._is_required = model, read, shape, is_required
        self._cache: dict[Box, Future[np.ndarray]] = {}
        self._lock = Lock()
        grid = model.grid
        self._capacity = _CACHE_BYTES // ((grid.output_px // grid.cell_px) ** 2 * grid.channels * 2)

    def _read_window(self, output: Box) -> UInt8Array:
        """Read the input window for an output region, with mirror padding outside the image."""
        box = output.expand_by((self._model.grid.input_px - self._model.grid.output_px) // 2)
        available = box.clip_to(self._shape)
        left, top, right, bottom = np.abs(np.subtract(box, available))
        return np.pad(self._read(available), ((top, bottom), (left, right), (0, 0)), "symmetric")

    def _predict_windows(self, box: Box) -> dict[Box, Future[np.ndarray]]:
        """Return a future for each window of ``box``, and run those that no other thread has claimed."""
        outputs = [
            output for output in self._model.grid.get_output_boxes(box, self._shape) if self._is_required(output)
        ]
        interior = box.expand_by(-2 * self._model.halo_px)
        with self._lock:
            claimed = [output for output in outputs if output not in self._cache]
            futures = {output: self._cache.get(output) or Future() for output in outputs}
            for output in claimed:
                if output.right > interior.right or output.bottom > interior.bottom:
                    self._cache[output] = futures[output]
            for oldest in list(self._cache)[: -self._capacity]:
                del self._cache[oldest]
        try:
            while batch := claimed[: self._model.batch_size]:
                predictions = self._model.predict(np.stack([*map(self._read_window, batch)]))
                for output, maps in zip(batch, predictions, strict=True):
                    futures[output].set_result(maps.astype(np.float16))
                del claimed[: len(batch)]
        except BaseException as error:
            for output in claimed:
                futures[output].set_exception(error)
            raise
        return futures

    def compute_maps(self, box: Box) -> np.ndarray:
        grid = self._model.grid
        cells = box.scale_by(1 / grid.cell_px)
        maps = np.zeros((*cells.shape, grid.channels), np.float32)
        for output, future in self._predict_windows(box).items():
            destination = output.scale_by(1 / grid.cell_px).to_relative(cells)
            overlap = destination.clip_to(cells.shape)
            maps[overlap.slices] += future.result()[overlap.to_relative(destination).slices]
        return maps


class MappedSlide[Prediction]:
    """A ``PixelSource`` that returns a model's maps instead of pixels. Windows far from usable tissue are skipped."""

    def __init__(self, slide: PixelSource, usable: BoolArray, model: WindowedModel[Prediction]) -> None:
        def is_required(output: Box) -> bool:
            lattice_box = output.expand_by(model.halo_px).scale_by(model.mpp / LATTICE_UM).clip_to(usable.shape)
            return bool(usable[lattice_box.slices].any())

        self._slide = slide
        self._maps = WindowMaps(model, lambda box: slide.read(box, model.mpp), slide.get_shape(model.mpp), is_required)

    def get_shape(self, mpp: float) -> tuple[int, int]:
        return self._slide.get_shape(mpp)

    def read(self, box: Box, mpp: float) -> np.ndarray:
        return self._maps.compute_maps(box)
