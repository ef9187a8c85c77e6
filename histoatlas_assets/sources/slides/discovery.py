"""Discover slides in a directory, list the files of each slide, and hash their contents."""

import os
from collections.abc import Iterable
from configparser import ConfigParser
from configparser import Error as IniError
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from histoatlas_assets.errors import InputError
from histoatlas_assets.hashing import compute_fingerprint, hash_file_samples
from histoatlas_assets.sources.gdc.remote import RECEIPT_SUFFIX, read_receipt
from histoatlas_assets.text_decoding import read_text_file

RASTER_SUFFIXES = (".png", ".jpg", ".jpeg")
UNSUPPORTED_SUFFIXES = (".vsi", ".isyntax", ".i2syntax", ".kfb", ".sdpc", ".lif", ".nd2", ".jp2")
"""Slide formats that cannot be read. They are still listed, so that each such slide gets a failure reason."""
SLIDE_SUFFIXES = (
    *(".svs", ".ndpi", ".scn", ".bif", ".svslide", ".vms", ".vmu", ".mrxs", ".czi", ".avs"),
    *(".tif", ".tiff", ".btf", ".tf2", ".tf8", ".qptiff"),
    *RASTER_SUFFIXES,
    *UNSUPPORTED_SUFFIXES,
)
_IGNORED_PREFIXES = (".", "~$", "__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "lost+found")


class SlideSearchResult(NamedTuple):
    """Paths relative to the searched directory, with forward slashes."""

    slides: list[str]
    previews: list[str]
    """PNG and JPEG images that are named after a scan in the same directory."""


def find_slides(directory: Path) -> list[str]:
    return scan_slide_directory(directory).slides


def scan_slide_directory(directory: Path) -> SlideSearchResult:
    """Find slides recursively, skipping operating system files and result directories.

    A directory that holds one DICOM series counts as one slide, and so does the receipt of a downloaded slide.
    """

    def raise_search_error(error: OSError) -> None:
        raise InputError(f"{error.filename} cannot be searched for slides: {error.strerror}.") from error

    slides, previews, visited = list[Path](), list[Path](), set[Path]()
    for parent, subdirectories, names in (
        os.walk(directory, onerror=raise_search_error, followlinks=True) if directory.is_dir() else ()
    ):
        current = Path(parent)
        is_results = current.name.startswith("results") and "format.json" in names
        if is_results or current.resolve() in visited:
            subdirectories.clear()
            continue
        visited.add(current.resolve())
        files = sorted(
            {current / name.removesuffix(RECEIPT_SUFFIX) for name in names if not name.startswith(_IGNORED_PREFIXES)}
        )
        mrxs_directories = {file.stem for file in files if file.suffix.lower() == ".mrxs"}
        subdirectories[:] = sorted(
            name
            for name in subdirectories
            if not (name.startswith(_IGNORED_PREFIXES) or name.endswith(".zarr") or name in mrxs_directories)
        )
        images, preview_files = _split_slides_and_previews(files)
        series = group_dicom_series(files)
        if len(series) == 1 and not images and current != directory:
            slides.append(current)
        else:
            slides += images + [series_files[0] for series_files in series]
        previews += preview_files
    return SlideSearchResult(
        *(sorted(path.relative_to(directory).as_posix() for path in paths) for paths in (slides, previews))
    )


def _split_slides_and_previews(files: list[Path]) -> tuple[list[Path], list[Path]]:
    """Split the files of one directory into slides and preview images."""
    parts = {part for file in files if file.suffix.lower() in (".vms", ".vmu") for part in list_slide_files(file)[1:]}
    images = [file for file in files if file.suffix.lower() in SLIDE_SUFFIXES and file not in parts]
    scans = {name for file in images if file.suffix.lower() not in RASTER_SUFFIXES for name in (file.name, file.stem)}

    def is_preview(file: Path) -> bool:
        stem = file.stem
        for ending in ("thumbnail", "thumb", "preview", "macro", "label"):
            if stem.lower().endswith(ending):
                stem = stem[: -len(ending)].rstrip("._- ")
        return file.suffix.lower() in RASTER_SUFFIXES and stem in scans

    return [file for file in images if not is_preview(file)], [file for file in images if is_preview(file)]


@lru_cache(1 << 17)
def _get_cached_series_uid(path: Path, size_bytes: int, modified_ns: int) -> str | None:
    from histoatlas_assets.sources.slides.dicom_header import read_series_uid

    return read_series_uid(path)


def is_dicom(path: Path) -> bool:
    """Return whether ``path`` is a DICOM instance. The DICOMDIR index is not one.

    Archives export files without a suffix, or named by their UID, so those are identified by their signature.
    """
    if path.suffix.strip(".0123456789") or path.name.upper() == "DICOMDIR" or not path.is_file():
        return path.suffix.lower() == ".dcm"
    with suppress(OSError), path.open("rb") as file:
        return file.read(132)[128:] == b"DICM"
    return False


def group_dicom_series(files: Iterable[Path]) -> list[list[Path]]:
    """Group DICOM files by series.

    A file with an unreadable header joins the only series. If there are several series, it forms its own group.
    """
    series: dict[str | None, list[Path]] = {}
    for file in sorted(files):
        if is_dicom(file) and not file.name.startswith(_IGNORED_PREFIXES) and file.is_file():
            stat = file.stat()
            series.setdefault(_get_cached_series_uid(file, stat.st_size, stat.st_mtime_ns), []).append(file)
    unknown = series.pop(None, [])
    if len(series) > 1:
        return [*series.values(), *([file] for file in unknown)]
    merged = sorted([*next(iter(series.values()), []), *unknown])
    return [merged] if merged else []


def read_ini(path: Path) -> ConfigParser:
    parser = ConfigParser(interpolation=None, strict=False, allow_no_value=True)
    parser.read_file(read_text_file(path, errors="replace").splitlines())
    return parser


def list_slide_files(path: Path) -> list[Path]:
    """Return the existing files that make up a slide."""
    if path.is_dir():
        return [file for series in group_dicom_series(path.iterdir()) for file in series]
    if not path.is_file():
        return []
    suffix, companion_files = path.suffix.lower(), list[Path]()
    if is_dicom(path):
        return next((series for series in group_dicom_series(path.parent.iterdir()) if path in series), [path])
    if suffix == ".mrxs":
        companion_files = [file for file in path.with_suffix("").glob("*") if file.suffix.lower() in (".dat", ".ini")]
    elif suffix in (".vms", ".vmu"):
        try:
            referenced_names = {value for section in read_ini(path).values() for value in section.values()}
        except OSError, IniError:
            referenced_names = set()
        companion_files = [file for file in path.parent.iterdir() if file.name in referenced_names and file != path]
    return [
        path,
        *sorted(file for file in companion_files if file.is_file() and not file.name.startswith(_IGNORED_PREFIXES)),
    ]


def hash_slide(path: Path) -> str | None:
    """Return a hash of the slide's contents, or None if it cannot be opened.

    A downloaded slide has the same hash whether or not its file is still on disk.
    """
    try:
        hashes = sorted(hash_file_samples(part) for part in list_slide_files(path))
    except OSError:
        return None
    if (receipt := read_receipt(path)) and hashes in ([], [receipt.sampled_hash]):
        return receipt.md5
    return compute_fingerprint(hashes) if hashes else None
