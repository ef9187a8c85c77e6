"""List a study's slides, and assign each to a patient."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path, PurePath, PurePosixPath

from histoatlas_assets.errors import InputError, format_truncated_list
from histoatlas_assets.hashing import compute_fingerprint
from histoatlas_assets.sources.gdc.remote import get_receipt_path
from histoatlas_assets.sources.gdc.streaming import delete_local_copy
from histoatlas_assets.sources.slides.discovery import (
    SLIDE_SUFFIXES,
    find_slides,
    list_slide_files,
    scan_slide_directory,
)
from histoatlas_assets.sources.tables.manifest import ManifestRow, is_annotation, read_manifest
from histoatlas_assets.study.settings import SETTINGS_FILE
from histoatlas_assets.study.settings.slides import SlideSettings
from histoatlas_core.cohort.barcodes import find_barcode, normalize_patient_id

_UUID_PATTERN = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.IGNORECASE)


@dataclass(frozen=True)
class Slide:
    name: str
    """The path relative to the slides directory, as written in the manifest."""
    key: str
    path: Path
    patient: str
    site: str | None
    cancer_type: str | None
    """The cancer type in the manifest, which overrides the clinical table."""
    subdirectory: str | None
    """The fallback cancer type: ``[slides] cancer_type`` if it is set, else the name of the slide's subdirectory."""
    mpp: float | None
    region: Path | None
    cells: Path | None
    cells_mpp: float | None
    tissue: Path | None
    tissue_mpp: float | None
    """The µm per pixel of a label image. None for annotations, which use the slide's pixel coordinates."""

    @property
    def has_image(self) -> bool:
        """Whether the image is required or available. It is optional if both segmentations are imported."""
        return not (self.cells and self.tissue) or self.path.exists() or get_receipt_path(self.path).exists()

    def delete_download(self) -> None:
        """Delete the temporary copy of a streamed slide, if one exists."""
        delete_local_copy(self.path)


def make_partition_key(name: str) -> str:
    """Return an ASCII slug with a hash that distinguishes similar names. It is a valid directory name everywhere."""
    name = unicodedata.normalize("NFD", name)
    slug = re.sub(r"[^A-Za-z0-9]+", "-", name.encode("ascii", "ignore").decode())[:48].strip("-")
    return f"{slug or 'x'}-{compute_fingerprint(name)[:8]}"


def list_slides(root: Path, settings: SlideSettings) -> list[Slide]:
    """Return the manifest's slides, or all slides in the slides directory if there is no manifest, sorted by name."""
    directory = root / settings.folder
    rows = read_manifest(root, settings.manifest).rows if settings.manifest else None
    if not directory.is_dir() and (rows is None or not all(row.cells and row.tissue for row in rows)):
        raise InputError(
            f"The slides directory {directory} is missing. Create or mount it, or correct {SETTINGS_FILE}."
        )
    if rows is None:
        rows = [ManifestRow(name) for name in find_slides(directory)]
        if invalid_names := [row.slide for row in rows if re.search("[\ud800-\udfff]", row.slide)]:
            raise InputError(f"{directory}: the name {invalid_names[0]!a} is not valid UTF-8. Rename it.")
    listed_paths = [_to_posix_path(row.slide) if settings.manifest else PurePosixPath(row.slide) for row in rows]
    paths = _resolve_bare_names(directory, listed_paths) if settings.manifest else listed_paths
    stem_counts = Counter(name for _, name in {(path.parent, get_slide_stem(path)) for path in paths})
    slides = []
    for row, listed_path, path in zip(rows, listed_paths, paths, strict=True):
        barcode = find_barcode(row.patient or "") or find_barcode(path.name)
        stem = get_slide_stem(path)
        # Equal stems in different directories are different patients, unless the stem is a barcode.
        default_patient = stem if stem_counts[stem] == 1 or barcode else str(path.parent / stem)
        match = settings.patient.search(stem) if settings.patient else None
        matched_patient = match[min(match.re.groups, 1)] if match else None
        region, cells, tissue = (
            _resolve_unicode_path(root, _to_posix_path(name)) if name else None
            for name in (row.region, row.cells, row.tissue)
        )
        slides.append(
            Slide(
                name=row.slide,
                key=make_partition_key(str(listed_path)),
                path=_resolve_unicode_path(directory, path),
                patient=normalize_patient_id(row.patient or matched_patient or default_patient),
                site=row.site or (barcode.site if barcode else None),
                cancer_type=row.cancer_type,
                subdirectory=settings.cancer_type or _get_subdirectory(directory, path),
                mpp=row.mpp,
                region=region,
                cells=cells,
                cells_mpp=row.cells_mpp,
                tissue=tissue,
                tissue_mpp=None if is_annotation(row.tissue or "") else row.tissue_mpp,
            )
        )
    counts = Counter(name for slide in slides for name in (slide.key, slide.path))
    if duplicates := [slide.name for slide in slides if max(counts[slide.key], counts[slide.path]) > 1]:
        source = settings.manifest.path if settings.manifest else directory
        raise InputError(f"{source}: the slide {duplicates[0]!r} is listed twice. Keep one.")
    return sorted(slides, key=lambda slide: slide.name)


def normalize_slide_name(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def index_by_file_name(paths: Iterable[str]) -> dict[str, list[PurePosixPath]]:
    """Map each normalized file name, with and without its suffix, to the paths that have it."""
    paths_by_name: dict[str, list[PurePosixPath]] = {}
    for path in map(PurePosixPath, paths):
        for name in {path.name, get_slide_stem(path)}:
            paths_by_name.setdefault(normalize_slide_name(name), []).append(path)
    return paths_by_name


def _resolve_bare_names(directory: Path, listed_paths: list[PurePosixPath]) -> list[PurePosixPath]:
    """Resolve manifest entries that are a file name without a directory and do not exist at the top level.

    Such an entry refers to the only slide with that name in a subdirectory that no other row lists by its full path.
    """
    unresolved = [
        path for path in listed_paths if len(path.parts) == 1 and not _resolve_unicode_path(directory, path).is_file()
    ]
    if not unresolved:
        return listed_paths
    discovered = set(find_slides(directory))
    listed_names = {normalize_slide_name(str(path)) for path in set(listed_paths).difference(unresolved)}
    paths_by_name = index_by_file_name(
        sorted(name for name in discovered if normalize_slide_name(name) not in listed_names)
    )
    resolved = {}
    for path in (path for path in unresolved if path.name not in discovered):
        candidates = paths_by_name.get(normalize_slide_name(path.name), [path])
        if len(candidates) > 1:
            raise InputError(
                f"{directory}: the manifest's {path.name!r} could be "
                f"{format_truncated_list(map(str, candidates), separator=' or ')}. "
                "In that row, enter the full path relative to the slides directory."
            )
        resolved[path] = candidates[0]
    return [resolved.get(path, path) for path in listed_paths]


def _to_posix_path(text: str) -> PurePosixPath:
    return PurePosixPath(text.replace("\\", "/"))


def _resolve_unicode_path(directory: Path, path: PurePosixPath) -> Path:
    """Return the path in the Unicode normal form (NFC or NFD) in which it exists. File systems differ in this."""
    spellings = {directory / unicodedata.normalize(form, str(path)) for form in ("NFC", "NFD")} - {directory / path}
    return next((other for other in spellings if other.exists() and not (directory / path).exists()), directory / path)


def get_slide_stem(path: PurePath) -> str:
    """Return the name without a slide suffix. The name of a DICOM directory may contain dots, which are kept."""
    name = path.stem if path.suffix.lower() in (*SLIDE_SUFFIXES, ".dcm") else path.name
    return name[:-4] if name.lower().endswith(".ome") else name


def _get_subdirectory(directory: Path, path: PurePosixPath) -> str | None:
    """Return the first directory of ``path``, unless it is a GDC file UUID or holds the files of only this slide."""
    if len(path.parts) < 2 or path.is_absolute():
        return None
    top_directory = path.parts[0]
    is_multi_file = len(path.parts) == 2 and path.suffix.lower() in (".dcm", ".vms", ".vmu")
    is_single_slide_directory = top_directory == get_slide_stem(path) or (
        is_multi_file and len(find_slides(directory / top_directory)) == 1
    )
    return (
        None
        if top_directory == ".." or _UUID_PATTERN.fullmatch(top_directory) or is_single_slide_directory
        else top_directory
    )


def describe_unused_inputs(root: Path, settings: SlideSettings) -> list[str]:
    """Return a note for each kind of file, manifest row or column that looks like input but is not used."""
    directory = root / settings.folder
    contents, notes = scan_slide_directory(directory), []
    if not settings.manifest:
        if contents.previews:
            notes.append(
                f"Skipped as previews of the scans in the same directory: {format_truncated_list(contents.previews)}."
            )
        if (root / "slides.csv").exists():
            notes.append(
                f'slides.csv is not used. To use it, set manifest = "slides.csv" under [slides] in {SETTINGS_FILE}.'
            )
        return notes
    slides = list_slides(root, settings)
    used_paths = {path.resolve() for slide in slides for path in (slide.path, slide.tissue) if path}
    unlisted = [
        name
        for name in contents.slides
        if (directory / name).resolve() not in used_paths
        and used_paths.isdisjoint(file.resolve() for file in list_slide_files(directory / name))
    ]
    name, manifest = settings.manifest.path, read_manifest(root, settings.manifest)
    if unlisted:
        notes.append(
            f"Skipped because they are not in {name}: {format_truncated_list(unlisted)}. Add a row for each to use it."
        )
    if manifest.patients_without_slides:
        notes.append(
            f"Patients of {name} whose row has no slide: {format_truncated_list(manifest.patients_without_slides)}."
        )
    if manifest.ignored_columns and not settings.manifest.rename:  # With `rename`, extra columns are expected.
        notes.append(
            f"Columns of {name} that the manifest does not use: {format_truncated_list(manifest.ignored_columns)}."
        )
    return notes
