"""Open a slide of any format as a pyramid of levels, in the file's own pixels."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from openslide import OpenSlide, OpenSlideError
from tifffile import TiffFile

from histoatlas_assets.errors import SlideError
from histoatlas_assets.sources.slides.discovery import (
    UNSUPPORTED_SUFFIXES,
    group_dicom_series,
    is_dicom,
    list_slide_files,
)
from histoatlas_assets.sources.slides.formats.levels import Pyramid, UnsupportedFormatError
from histoatlas_assets.sources.slides.formats.mirax import check_mirax_complete
from histoatlas_assets.sources.slides.formats.raster import open_raster_image
from histoatlas_assets.sources.slides.formats.tiff import can_decode_aperio, check_tiff_complete, open_tiff
from histoatlas_assets.sources.slides.formats.vendor import open_with_openslide

_TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_RASTER_SIGNATURES = (b"\x89PNG", b"\xff\xd8\xff")


def _open_dicom(files: list[Path], exit_stack: ExitStack) -> Pyramid:
    from histoatlas_assets.sources.slides.formats.dicom import DicomInstance, open_dicom

    series_count = len(group_dicom_series(files))
    if series_count != 1:
        raise UnsupportedFormatError(
            f"contains {series_count} DICOM slides. In the manifest, name one file of one slide."
        )
    instances = [DicomInstance(file) for file in files]
    if not all(instance.is_tiled_full_jpeg for instance in instances if instance.is_level):
        with suppress(OpenSlideError):
            return open_with_openslide(files[0], exit_stack)
    return open_dicom(instances, exit_stack)


def _open_by_format(path: Path, exit_stack: ExitStack, header_only: bool) -> Pyramid:
    suffix = path.suffix.lower()
    if path.is_dir() or is_dicom(path):
        return _open_dicom(list_slide_files(path), exit_stack)
    if suffix in UNSUPPORTED_SUFFIXES:
        raise UnsupportedFormatError("is in an unsupported format. Export it as a tiled OME-TIFF or SVS.")
    if suffix == ".mrxs":
        check_mirax_complete(path)
        return open_with_openslide(path, exit_stack)
    with path.open("rb") as file:
        signature = file.read(4)
    vendor = OpenSlide.detect_format(path)
    # NDPI offsets are not standard TIFF offsets, so OpenSlide validates those files.
    if signature in _TIFF_SIGNATURES and vendor != "hamamatsu":
        tiff = exit_stack.enter_context(TiffFile(path))
        check_tiff_complete(tiff)
        if vendor in (None, "generic-tiff") or (vendor == "aperio" and can_decode_aperio(tiff)):
            return open_tiff(tiff, header_only)
    if signature.startswith(_RASTER_SIGNATURES):
        return open_raster_image(path, header_only)
    return open_with_openslide(path, exit_stack)


def build_unreadable_error(path: Path, cause: object) -> SlideError:
    return SlideError(
        f"{path.name} is unreadable or incomplete ({cause}). Copy it again; it will be processed once it is complete."
    )


@contextmanager
def open_pyramid(path: Path, header_only: bool = False) -> Iterator[Pyramid]:
    """Open a slide file or DICOM directory. With ``header_only``, an untiled image is not decoded and has no pixels."""
    if not path.exists():
        raise SlideError(f"{path.name} is missing. Restore it, or remove its row from the manifest.")
    with ExitStack() as exit_stack:
        try:
            pyramid = _open_by_format(path, exit_stack, header_only)
        except UnsupportedFormatError as error:
            raise SlideError(f"{path.name} {error}") from error
        except MemoryError:
            raise
        except Exception as error:  # parsers raise many exception types for a corrupt file
            raise build_unreadable_error(path, error) from error
        yield pyramid
