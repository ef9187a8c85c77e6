"""Validate DICOM slide files, and decode tiled JPEG levels and the non-conformant files that OpenSlide rejects."""

import struct
import threading
import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

import numpy as np
from pydicom import Dataset, dcmread
from pydicom.encaps import parse_basic_offsets, parse_fragments
from pydicom.pixels.utils import pixel_array
from pydicom.uid import JPEGBaseline8Bit

from histoatlas_assets.sources.slides.formats.jpeg import JpegTileDecoder
from histoatlas_assets.sources.slides.formats.levels import (
    Pyramid,
    Shape,
    StoredLevel,
    TileDecodeError,
    TruncatedFileError,
    UnsupportedFormatError,
    reduce_image,
)
from histoatlas_core.array_types import UInt8Array
from histoatlas_core.imaging.tiles import Box, get_bounds

# pydicom warns about metadata such as overlong names, which does not affect the pixels.
warnings.filterwarnings("ignore", module="pydicom")

FrameDecoder = Callable[[int, Box, int], UInt8Array]
"""Decodes a frame, given its index, its tile box and a reduction factor."""

_MAX_COMPARED_SEAMS = 64
_PIXEL_DATA, _END_OF_FRAGMENTS, _UNDEFINED_LENGTH = b"\xe0\x7f\x10\x00", b"\xfe\xff\xdd\xe0", 0xFFFFFFFF
_CONVERSION_ADVICE = "Export it again from the scanner's software, or convert it to OME-TIFF."


class DicomInstance:
    """One DICOM file: a pyramid level or an associated image. The constructor checks that the file is complete."""

    def __init__(self, path: Path) -> None:
        self.path, self._fragments = path, list[int]()
        with path.open("rb") as file:
            self.header = dcmread(file, stop_before_pixels=True)
            if "Rows" not in self.header and self.header.get("Modality", "SM") != "SM":
                return  # a report or an annotation
            element_header = file.read(8 if self.header.file_meta.TransferSyntaxUID.is_implicit_VR else 12)
            if not element_header.startswith(_PIXEL_DATA) or len(element_header) < 8:
                raise TruncatedFileError(f"{path.name} ends before its pixel data")
            (size,) = struct.unpack("<I", element_header[-4:])
            if size != _UNDEFINED_LENGTH:
                is_complete = file.tell() + size <= path.stat().st_size
            else:
                parse_basic_offsets(file)
                self._fragments = parse_fragments(file)[1]
                file.seek(self._fragments[-1] + 4)
                file.seek(struct.unpack("<I", file.read(4))[0], 1)
                is_complete = file.read(4) == _END_OF_FRAGMENTS
        if not is_complete:
            raise TruncatedFileError(f"{path.name} has truncated pixel data")

    @property
    def is_level(self) -> bool:
        image_types = self.header.get("ImageType") or ()
        return "TotalPixelMatrixRows" in self.header and {"LABEL", "OVERVIEW", "THUMBNAIL"}.isdisjoint(image_types)

    @property
    def is_tiled_full_jpeg(self) -> bool:
        """Whether the level is a full grid of colour JPEG frames, which this module decodes faster than OpenSlide."""
        header = self.header
        tile_count = -(-header.TotalPixelMatrixRows // header.Rows) * -(
            -header.TotalPixelMatrixColumns // header.Columns
        )
        encoding = header.file_meta.TransferSyntaxUID, header.PhotometricInterpretation
        is_tiled_full = header.get("DimensionOrganizationType") == "TILED_FULL"
        return is_tiled_full and encoding == (JPEGBaseline8Bit, "YBR_FULL_422") and len(self._fragments) == tile_count

    @property
    def stated_mpp(self) -> tuple[float, float] | None:
        shared = (self.header.get("SharedFunctionalGroupsSequence") or [Dataset()])[0]
        spacing_mm = (shared.get("PixelMeasuresSequence") or [self.header])[0].get("PixelSpacing")
        return (1000 * float(spacing_mm[1]), 1000 * float(spacing_mm[0])) if spacing_mm else None

    def _compute_frame_origins(self, decode_frame: FrameDecoder) -> list[tuple[int, int]]:
        """Return the (left, top) pixel coordinates of each frame."""
        header = self.header
        groups = header.get("PerFrameFunctionalGroupsSequence", ())
        positions = [group.get("PlanePositionSlideSequence") for group in groups]
        if positions and all(positions):
            origins = [
                (
                    position[0].ColumnPositionInTotalImagePixelMatrix - 1,
                    position[0].RowPositionInTotalImagePixelMatrix - 1,
                )
                for position in positions
            ]
        else:
            origins = [
                (left, top)
                for top in range(0, header.TotalPixelMatrixRows, header.Rows)
                for left in range(0, header.TotalPixelMatrixColumns, header.Columns)
            ]
        off_grid = any(left % header.Columns or top % header.Rows for left, top in origins)
        if off_grid or int(header.get("NumberOfFrames") or 1) != len(set(origins)):
            raise UnsupportedFormatError(f"has DICOM frames that do not form one grid of tiles. {_CONVERSION_ADVICE}")
        order_stated = header.get("DimensionOrganizationType") == "TILED_FULL" or (positions and all(positions))
        if not order_stated and _is_column_major(decode_frame, len(origins), (header.Rows, header.Columns)):
            return sorted(origins)
        return origins

    def open_level(self, exit_stack: ExitStack) -> StoredLevel:
        header, shape = self.header, (self.header.Rows, self.header.Columns)
        file, lock = exit_stack.enter_context(self.path.open("rb")), threading.Lock()
        one_fragment_per_frame = len(self._fragments) == int(header.get("NumberOfFrames") or 1)
        jpeg = JpegTileDecoder(shape, ycbcr=header.PhotometricInterpretation != "RGB")

        def decode_frame(index: int, tile: Box, reduction: int) -> UInt8Array:
            if one_fragment_per_frame and header.file_meta.TransferSyntaxUID == JPEGBaseline8Bit:
                with lock:
                    file.seek(self._fragments[index] + 4)
                    data = file.read(struct.unpack("<I", file.read(4))[0])
                return jpeg.decode_tile(data, tile, reduction)
            try:
                pixels = pixel_array(self.path, index=index)
            except (ValueError, RuntimeError) as error:
                raise TileDecodeError(str(error)) from error
            return reduce_image((pixels >> (header.BitsStored - 8)).astype(np.uint8), reduction)

        indices = {origin: index for index, origin in enumerate(self._compute_frame_origins(decode_frame))}

        def decode_tile(tile: Box, reduction: int) -> UInt8Array | None:
            return decode_frame(indices[tile[:2]], tile, reduction) if tile[:2] in indices else None

        return StoredLevel((header.TotalPixelMatrixRows, header.TotalPixelMatrixColumns), shape, decode_tile)


def _is_column_major(decode_frame: FrameDecoder, frame_count: int, shape: Shape) -> bool:
    """Detect frames with no declared order that are stored column by column, contrary to the standard.

    In column-major order, the bottom edge of a frame matches the next frame better than its right edge does.
    """
    horizontal_difference = vertical_difference = 0.0
    for index in range(0, frame_count - 1, max(frame_count // _MAX_COMPARED_SEAMS, 1)):
        with suppress(TileDecodeError):
            current, following = (
                decode_frame(number, get_bounds(shape), 1).astype(np.int16) for number in (index, index + 1)
            )
            horizontal_difference += float(np.abs(current[:, -1] - following[:, 0]).mean())
            vertical_difference += float(np.abs(current[-1] - following[0]).mean())
    return vertical_difference < horizontal_difference


def open_dicom(instances: Sequence[DicomInstance], exit_stack: ExitStack) -> Pyramid:
    """Build a pyramid from the instances of one series, ignoring label, overview and thumbnail images."""
    by_width = {instance.header.TotalPixelMatrixColumns: instance for instance in instances if instance.is_level}
    if not by_width:
        raise UnsupportedFormatError(
            "is DICOM, but contains no whole-slide image. Move it out of the slides directory."
        )
    if any("ConcatenationUID" in instance.header for instance in by_width.values()):
        raise UnsupportedFormatError(f"has a DICOM level that is split over several files. {_CONVERSION_ADVICE}")
    levels = [by_width[width] for width in sorted(by_width, reverse=True)]
    is_color = levels[0].header.SamplesPerPixel == 3
    return Pyramid([level.open_level(exit_stack) for level in levels], levels[0].stated_mpp, is_color)
