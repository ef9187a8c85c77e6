"""Read OME-TIFF, generic TIFF and most SVS files tile by tile."""

import logging
import re
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np
from defusedxml import ElementTree
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, RESUNIT, TiffFile, TiffFrame, TiffPage, TiffPageSeries

from histoatlas_assets.sources.slides.formats.jpeg import JpegTileDecoder
from histoatlas_assets.sources.slides.formats.levels import (
    Pyramid,
    Shape,
    StoredLevel,
    TileDecodeError,
    TruncatedFileError,
    UnsupportedFormatError,
    create_empty_level,
    create_untiled_level,
    flatten_alpha,
    reduce_image,
)
from histoatlas_assets.sources.slides.formats.raster import UM_PER_INCH, check_untiled_size
from histoatlas_core.array_types import UInt8Array
from histoatlas_core.imaging.tiles import Box

logging.getLogger("tifffile").addHandler(logging.NullHandler())  # corruption is reported as the slide's failure reason

Planes = Sequence[TiffPage | TiffFrame]
"""The pages of one level: a single RGB page, or one page per channel."""

_UM_PER_UNIT: dict[int, float] = {
    RESUNIT.INCH: UM_PER_INCH,
    RESUNIT.CENTIMETER: 1e4,
    RESUNIT.MILLIMETER: 1e3,
    RESUNIT.MICROMETER: 1,
}
_UM_PER_NAME = {"µm": 1, "μm": 1, "um": 1, "micron": 1, "\\u00B5m": 1, "nm": 1e-3, "mm": 1e3, "cm": 1e4, "m": 1e6}


def check_tiff_complete(tiff: TiffFile) -> None:
    """Raise TruncatedFileError if the file is truncated, or still zero-filled by a copy in progress.

    Other readers open such a file and fail only when they reach the missing data.
    """
    file, pages = tiff.filehandle, list(tiff.pages)
    file.seek(tiff.pages.next_page_offset or 0)
    if not pages or struct.unpack(tiff.tiff.offsetformat, file.read(tiff.tiff.offsetsize))[0]:
        raise TruncatedFileError("its image directory is truncated")
    for page in list(pages):
        sublevels = list(page.aspage().pages or ())
        if len(sublevels) < len(page.subifds or ()):
            raise TruncatedFileError("some of its levels are missing")
        pages += sublevels
    for page in pages:
        offsets, sizes = np.array(page.dataoffsets, np.int64), np.array(page.databytecounts, np.int64)
        if not page.shape or not sizes.any() or (offsets + sizes).max() > file.size:
            raise TruncatedFileError("its pixel data is truncated")
        if page.compression != COMPRESSION.NONE:
            last_offsets = np.sort(offsets[sizes > 0])[-2:].tolist()
            if not any(any(_read_bytes(page, offset, 8)) for offset in last_offsets):
                raise TruncatedFileError("its last tiles are zero-filled")


def _read_bytes(page: TiffPage | TiffFrame, offset: int, size: int) -> bytes:
    file = page.parent.filehandle
    with file.lock:
        file.seek(offset)
        return file.read(size)


def _get_keyframe(page: TiffPage | TiffFrame) -> TiffPage:
    """Return the page that holds the tags. A TiffFrame has its own pixel data but shares its keyframe's tags."""
    return page.keyframe or page.aspage()


def _get_page_shape(page: TiffPage | TiffFrame) -> Shape:
    return _get_keyframe(page).imagelength, _get_keyframe(page).imagewidth


def _is_colour_jpeg(page: TiffPage) -> bool:
    return page.compression == COMPRESSION.JPEG and page.bitspersample == 8 and page.shaped[-1] == 3


def can_decode_aperio(tiff: TiffFile) -> bool:
    """Return whether this module can decode an SVS file.

    OpenSlide is needed for YCbCr JPEG 2000, and for files with missing tiles, whose coarser levels it repairs.
    """
    return all(
        (_is_colour_jpeg(_get_keyframe(page)) or page.compression == COMPRESSION.APERIO_JP2000_RGB)
        and all(page.databytecounts)
        for page in tiff.pages
        if page.tile
    )


class _TiffTileDecoder:
    def __init__(self, planes: Planes, bits: int) -> None:
        self._planes, self._bits = planes, bits
        self._page = page = _get_keyframe(planes[0])
        self.shape = page.tilelength, page.tilewidth
        self._tiles_per_row = -(-page.imagewidth // page.tilewidth)
        self._tile_count = self._tiles_per_row * -(-page.imagelength // page.tilelength)
        if any(len(plane.dataoffsets) < self._tile_count * page.shaped[0] for plane in planes):
            raise TruncatedFileError("its tile offset table is incomplete")
        ycbcr = page.photometric == PHOTOMETRIC.YCBCR
        self._jpeg = JpegTileDecoder(self.shape, ycbcr, page.jpegtables) if _is_colour_jpeg(page) else None

    def decode_tile(self, tile: Box, reduction: int) -> UInt8Array | None:
        first_index = tile.top // self.shape[0] * self._tiles_per_row + tile.left // self.shape[1]
        samples = []
        for plane in self._planes:
            for index in range(first_index, self._tile_count * self._page.shaped[0], self._tile_count):
                if not plane.databytecounts[index]:
                    return None
                data = _read_bytes(plane, plane.dataoffsets[index], plane.databytecounts[index])
                if self._jpeg:
                    return self._jpeg.decode_tile(data, tile, reduction)
                try:
                    pixels: Any = self._page.decode(data, index, jpegtables=plane.jpegtables)[0]
                except (ValueError, RuntimeError) as error:
                    raise TileDecodeError(str(error)) from error
                samples.append(pixels[0])
        return reduce_image(_to_rgb(samples, self._page, self._bits), reduction)


def _to_rgb(samples: Sequence[np.ndarray], page: TiffPage, bits: int) -> UInt8Array:
    pixels = samples[0] if len(samples) == 1 else np.dstack(samples)
    if page.photometric == PHOTOMETRIC.PALETTE and page.colormap is not None:
        pixels, bits = page.colormap.T[pixels[..., 0]], 16 if page.colormap.max() > 255 else 8
    if pixels.dtype != np.uint8:
        pixels = np.minimum(pixels >> (bits - 8), 255).astype(np.uint8)
    has_alpha = {EXTRASAMPLE.ASSOCALPHA, EXTRASAMPLE.UNASSALPHA} & set(page.extrasamples[:1])
    return flatten_alpha(pixels[..., : 4 if has_alpha else 3])


def _select_planes(series: TiffPageSeries) -> Planes:
    """Return the pages that hold the channels of the middle focal plane."""
    outer_axis_count = len(series.shape) - len(series.keyframe.shape)
    selection = tuple(
        slice(None) if axis == "C" and series.keyframe.samplesperpixel == 1 else size // 2 if axis == "Z" else 0
        for axis, size in zip(series.axes[:outer_axis_count], series.shape, strict=False)
    )
    pages = [
        series[int(index)]
        for index in np.arange(len(series)).reshape(series.shape[:outer_axis_count])[selection].ravel()
    ]
    if any(page is None for page in pages):
        raise TruncatedFileError("some of its planes are missing")
    return [page for page in pages if page is not None]


def _is_associated(page: TiffPage, series_name: str = "") -> bool:
    """Return whether the description or the Bio-Formats series name marks the page as a label or macro image."""
    description_match = re.search(r"^(label|macro)(?![a-z])", page.description, re.IGNORECASE | re.MULTILINE)
    return bool(description_match or re.search(r"(^|- )(label|macro)( image)?$", series_name, re.IGNORECASE))


def _find_levels(tiff: TiffFile, series: TiffPageSeries) -> list[Planes]:
    """Return the pyramid levels, finest first. Label and macro images are excluded by their aspect ratio or name."""
    levels = [_select_planes(series)]
    if tiff.is_ome:
        return levels + [_select_planes(level) for level in series.levels[1:] if level.keyframe.is_tiled]
    base = series.keyframe
    height, width = _get_page_shape(base)
    candidates = [page.aspage() for page in (*(base.pages or ()), *tiff.pages)]
    for page in sorted(candidates, key=lambda page: -page.imagewidth):
        has_same_aspect_ratio = abs(page.imagelength * width - page.imagewidth * height) <= 2 * max(height, width)
        is_compatible = page.is_tiled and page.samplesperpixel == base.samplesperpixel and len(levels[0]) == 1
        if (
            is_compatible
            and has_same_aspect_ratio
            and not _is_associated(page)
            and page.imagewidth < _get_page_shape(levels[-1][0])[1]
        ):
            levels.append([page])
    return levels


def _read_ome_pixel_attributes(tiff: TiffFile, shape: Shape) -> dict[str, str]:
    pixel_elements = ElementTree.fromstring(tiff.ome_metadata).iterfind(".//{*}Pixels") if tiff.ome_metadata else ()
    size = str(shape[0]), str(shape[1])
    return next((pixels.attrib for pixels in pixel_elements if (pixels.get("SizeY"), pixels.get("SizeX")) == size), {})


def _read_mpp(tiff: TiffFile, page: TiffPage, ome: dict[str, str]) -> tuple[float, float] | None:
    if "PhysicalSizeX" in ome:
        x, y = (
            float(ome[f"PhysicalSize{axis}"]) * _UM_PER_NAME.get(ome.get(f"PhysicalSize{axis}Unit", "µm"), 0)
            for axis in ("X", "Y" if "PhysicalSizeY" in ome else "X")
        )
        return x, y
    if aperio := re.search(r"\|\s*MPP\s*=\s*(\d+(?:[.,]\d+)?)", page.description):
        mpp = float(aperio[1].replace(",", "."))
        return mpp, mpp
    unit_um = _UM_PER_NAME.get((tiff.imagej_metadata or {}).get("unit", "")) or _UM_PER_UNIT.get(page.resolutionunit)
    if unit_um and "XResolution" in page.tags and min(page.resolution) > 0:
        return unit_um / page.resolution[0], unit_um / page.resolution[1]
    return None


def open_tiff(tiff: TiffFile, header_only: bool) -> Pyramid:
    """Open the file's largest image, excluding label and macro images, which can be larger than a cropped scan."""
    tiff.filehandle.set_lock(True)
    scans = [series for series in tiff.series if not _is_associated(series.keyframe, series.name)]
    if not scans:
        raise UnsupportedFormatError("contains only a label or macro image. Export the scan itself.")
    series = max(scans, key=lambda series: series.keyframe.imagelength * series.keyframe.imagewidth)
    page, levels = series.keyframe, _find_levels(tiff, series)
    ome = _read_ome_pixel_attributes(tiff, _get_page_shape(page))
    mpp = _read_mpp(tiff, page, ome)
    is_color = page.photometric in (PHOTOMETRIC.RGB, PHOTOMETRIC.YCBCR, PHOTOMETRIC.PALETTE)
    if page.photometric == PHOTOMETRIC.MINISBLACK and page.samplesperpixel * len(levels[0]) == 3:
        is_color = series.dtype.kind == "u"
    if not is_color and page.photometric in (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE):
        return Pyramid([create_empty_level(_get_page_shape(page))], mpp, is_color=False)
    raw_ycbcr = page.photometric == PHOTOMETRIC.YCBCR and page.compression not in (COMPRESSION.JPEG, COMPRESSION.OJPEG)
    if not is_color or raw_ycbcr or series.dtype.kind != "u":
        kind = getattr(page.photometric, "name", "unknown")
        raise UnsupportedFormatError(f"contains {kind} pixels of type {series.dtype}. Save it as 8-bit RGB.")
    bits = max(int(ome.get("SignificantBits", page.bitspersample)), 8)
    if not page.is_tiled:
        check_untiled_size(_get_page_shape(page))
        if header_only:
            return Pyramid([create_empty_level(_get_page_shape(page))], mpp)
        samples = [sample[0] for plane in levels[0] for sample in plane.asarray().reshape(page.shaped)]

        def crop_rgb(box: Box) -> UInt8Array:
            return _to_rgb([sample[box.slices] for sample in samples], page, bits)

        return Pyramid([create_untiled_level(_get_page_shape(page), crop_rgb)], mpp)
    decoders = [_TiffTileDecoder(planes, bits) for planes in levels]
    return Pyramid(
        [
            StoredLevel(_get_page_shape(planes[0]), decoder.shape, decoder.decode_tile)
            for planes, decoder in zip(levels, decoders, strict=True)
        ],
        mpp,
    )
