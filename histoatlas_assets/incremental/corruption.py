"""Detect that a corrupt slide was repaired in place.

A slide's fingerprint hashes only samples of its bytes, so it can miss one repaired tile. After an unreadable tile is
found, the whole slide is hashed instead.
"""

from histoatlas_assets.hashing import compute_fingerprint, hash_file
from histoatlas_assets.incremental.definition import AssetOutput
from histoatlas_assets.results.paths import UNREADABLE_MASK_SUFFIX
from histoatlas_assets.results.records import Record
from histoatlas_assets.results.store import ResultStore
from histoatlas_assets.sources.slides.discovery import list_slide_files
from histoatlas_assets.study.slides import Slide

CORRUPTION_RECORD = "damage"
"""The record name under which the store keeps the full hash of each corrupt slide."""


def compute_stat_signature(slide: Slide) -> str | None:
    """Hash the sizes and modification times of a slide's files. Unlike the content hash, it changes with a copy."""
    try:
        stats = [path.stat() for path in list_slide_files(slide.path)]
    except OSError:
        return None
    return compute_fingerprint([(stat.st_size, stat.st_mtime_ns) for stat in stats])


def _compute_full_hash(slide: Slide) -> str:
    try:
        return compute_fingerprint([hash_file(path) for path in list_slide_files(slide.path)])
    except OSError:
        return "unreadable"


def has_corruption_record(store: ResultStore, key: str) -> bool:
    """Return whether an unreadable tile was ever found in the slide."""
    return store.read_record(CORRUPTION_RECORD, key) is not None


def build_corruption_record(output: AssetOutput, store: ResultStore, slide: Slide) -> Record | None:
    """Return the record to store under ``CORRUPTION_RECORD``, if ``output`` is the first to report unreadable tiles."""
    has_unreadable_mask = any(path.endswith(UNREADABLE_MASK_SUFFIX) for path in output.outputs)
    is_corrupt = has_unreadable_mask or output.measures.get("unreadable_area_mm2")
    if not is_corrupt or has_corruption_record(store, slide.key):
        return None
    return Record(_compute_full_hash(slide), "", 0, "", {})


def get_repaired_hash(store: ResultStore, slide: Slide) -> str | None:
    """Return the full hash of a slide that was corrupt and has changed since. It enters the slide's fingerprints."""
    record = store.read_record(CORRUPTION_RECORD, slide.key)
    if not record:
        return None
    current_hash = _compute_full_hash(slide)
    return current_hash if current_hash != record.fingerprint else None
