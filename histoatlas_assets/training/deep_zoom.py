"""Read regions of a Deep Zoom pyramid: a ``.dzi`` descriptor beside a directory of JPEG tiles for each level."""

import math
from pathlib import Path

import numpy as np
from defusedxml import ElementTree
from PIL import Image

from histoatlas_core.array_types import UInt8Array
from histoatlas_core.imaging.tiles import Box


class DeepZoomPyramid:
    def __init__(self, descriptor_path: Path) -> None:
        root = ElementTree.fromstring(descriptor_path.read_bytes())
        self._tile_px, self._overlap_px = int(root.attrib["TileSize"]), int(root.attrib["Overlap"])
        self._suffix = root.attrib["Format"]
        self._directory = descriptor_path.with_name(f"{descriptor_path.stem}_files")
        self._full_level = math.ceil(math.log2(max(float(root[0].attrib[key]) for key in ("Width", "Height"))))
        finest_level = max(int(path.name) for path in self._directory.iterdir() if path.name.isdigit())
        self._min_downsample_log2 = self._full_level - finest_level

    def read_square(self, x: int, y: int, side: int, min_side_px: int) -> UInt8Array:
        """Read a square, given in full-resolution pixels, from the coarsest level with about ``min_side_px`` across it.

        A missing tile is white: some converters omit the tiles of bare glass.
        """
        shift = max(self._min_downsample_log2, math.floor(math.log2(1.03 * side / min_side_px)))
        box = Box(x >> shift, y >> shift, (x >> shift) + (side >> shift), (y >> shift) + (side >> shift))
        pixels = np.full((*box.shape, 3), 255, np.uint8)
        for part in box.split_into_tiles(self._tile_px):
            column, row = part.left // self._tile_px, part.top // self._tile_px
            path = self._directory / str(self._full_level - shift) / f"{column}_{row}.{self._suffix}"
            if path.exists():
                left, top = (max(index * self._tile_px - self._overlap_px, 0) for index in (column, row))
                with Image.open(path) as tile:
                    values = np.asarray(tile.convert("RGB"))[part.to_relative(Box(left, top, left, top)).slices]
                pixels[part.to_relative(box).slices][: values.shape[0], : values.shape[1]] = values
        return pixels
