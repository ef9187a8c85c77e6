"""Import segmentations and annotations from other programs."""

from pathlib import Path

from histoatlas_assets.hashing import hash_file


def hash_imported_file(path: Path) -> str | None:
    """Return the hash of an imported file, or None if it cannot be opened. The slide's task then reports the error."""
    try:
        return hash_file(path)
    except OSError:
        return None
