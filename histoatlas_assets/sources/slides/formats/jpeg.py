"""Decode JPEG tiles at full size, or at 1/2, 1/4 or 1/8 scale directly from their DCT coefficients."""

import simplejpeg

from histoatlas_assets.sources.slides.formats.levels import Shape, TileDecodeError
from histoatlas_core.array_types import UInt8Array
from histoatlas_core.imaging.tiles import Box

_START_OF_IMAGE = b"\xff\xd8"
_ADOBE_MARKER = b"\xff\xee\x00\x0eAdobe\x00\x64\x00\x00\x00\x00"


class JpegTileDecoder:
    def __init__(self, tile_shape: Shape, ycbcr: bool, tables: bytes | None = None) -> None:
        """Build a header with the container's JPEG tables and colour space, which individual tiles may omit."""
        self._tile_shape = tile_shape
        self._header = _START_OF_IMAGE + _ADOBE_MARKER + bytes([ycbcr]) + (tables[2:-2] if tables else b"")

    def decode_tile(self, data: bytes, tile: Box, reduction: int) -> UInt8Array:
        stream = self._header + data[2:]
        try:
            height, width, _, _ = simplejpeg.decode_jpeg_header(stream)
            if not (tile.shape[0] <= height <= self._tile_shape[0] and tile.shape[1] <= width <= self._tile_shape[1]):
                raise TileDecodeError(f"unexpected tile size {width} × {height} px")
            rgb: UInt8Array = simplejpeg.decode_jpeg(
                stream, min_height=-(-height // reduction), min_width=-(-width // reduction)
            )
        except (ValueError, KeyError) as error:
            raise TileDecodeError(str(error)) from error
        return rgb
