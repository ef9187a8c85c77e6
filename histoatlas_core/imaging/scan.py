"""Apply a function to the tiles of a slide, in parallel and in bounded memory."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Protocol

import numpy as np

from histoatlas_core.array_types import UInt8Array
from histoatlas_core.imaging.tiles import Box
from histoatlas_core.labels import LATTICE_UM


class PixelSource(Protocol):
    """The interface through which the core reads a slide. ``read`` must be thread-safe."""

    def get_shape(self, mpp: float) -> tuple[int, int]: ...

    def read(self, box: Box, mpp: float) -> UInt8Array: ...


def map_tiles[T](
    slide: PixelSource,
    tiles: Sequence[Box],
    mpp: float,
    halo_px: int,
    apply: Callable[[UInt8Array, Box, Box], T],
    threads: int,
) -> Iterator[T]:
    """Yield ``apply(rgb, read_box, tile)`` for each tile, in order.

    ``tile`` is in lattice pixels. ``read_box`` is the tile plus its halo, in pixels at ``mpp``. Each thread decodes a
    tile and then processes it, so that decoding overlaps with inference.
    """

    def process_tile(tile: Box) -> T:
        read_box = tile.scale_by(LATTICE_UM / mpp).expand_by(halo_px).clip_to(slide.get_shape(mpp))
        return apply(slide.read(read_box, mpp), read_box, tile)

    with ThreadPoolExecutor(threads) as pool:
        pending: deque[Future[T]] = deque()
        for tile in tiles:
            pending.append(pool.submit(process_tile, tile))
            if len(pending) > 2 * threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def map_tiles_to_lattice(
    slide: PixelSource,
    tiles: Sequence[Box],
    mpp: float,
    halo_px: int,
    apply: Callable[[UInt8Array], UInt8Array],
    threads: int,
    channels: tuple[int, ...] = (),
) -> UInt8Array:
    """Assemble the results of ``apply``, which returns one value per lattice pixel, discarding each tile's halo."""

    def compute_interior(rgb: UInt8Array, read_box: Box, tile: Box) -> UInt8Array:
        return apply(rgb)[tile.to_relative(read_box.scale_by(mpp / LATTICE_UM)).slices]

    lattice = np.zeros((*slide.get_shape(LATTICE_UM), *channels), np.uint8)
    for tile, values in zip(tiles, map_tiles(slide, tiles, mpp, halo_px, compute_interior, threads), strict=True):
        lattice[tile.slices] = values
    return lattice
