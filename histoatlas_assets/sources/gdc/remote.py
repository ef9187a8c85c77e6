"""Remote files, and receipts: JSON placeholders for streamed slides, which are downloaded only when needed."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

from histoatlas_assets.atomic_io import write_json

RECEIPT_SUFFIX = ".receipt.json"


class FetchError(Exception):
    """A request or download failed. The message names the URL, the cause and the fix."""


@dataclass(frozen=True)
class RemoteFile:
    url: str
    size_bytes: int | None = None
    md5: str | None = None
    sampled_hash: str | None = None
    """Set after the first download. It identifies the content when no local copy exists."""


def get_staging_path(path: Path) -> Path:
    """Return the temporary path of a download. Its directory never contains the user's files."""
    return path.with_name(f".{path.name}.download") / path.name


def get_receipt_path(path: Path) -> Path:
    return path.with_name(path.name + RECEIPT_SUFFIX)


def read_receipt(path: Path) -> RemoteFile | None:
    """Return the slide's receipt, or None if it is missing or corrupt."""
    try:
        return RemoteFile(**json.loads(get_receipt_path(path).read_bytes()))
    except OSError, ValueError, TypeError:
        return None


def write_receipt(path: Path, remote: RemoteFile) -> None:
    write_json(get_receipt_path(path), asdict(remote))
