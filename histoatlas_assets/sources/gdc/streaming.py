"""Streamed slides, which are on disk only while a run processes them."""

import shutil
from pathlib import Path

from histoatlas_assets.errors import SlideError
from histoatlas_assets.sources.gdc.remote import FetchError, get_receipt_path, get_staging_path, read_receipt


def ensure_local_copy(path: Path) -> Path:
    """Return the slide's path. If only its receipt exists, download a copy that lasts until ``delete_local_copy``."""
    if path.exists() or not get_receipt_path(path).exists():
        return path
    if get_staging_path(path).exists():
        return get_staging_path(path)
    if (receipt := read_receipt(path)) is None:
        raise SlideError(f"{get_receipt_path(path)} is damaged. Repeat `histoatlas fetch tcga --stream` to restore it.")
    from histoatlas_assets.sources.gdc.client import GdcClient

    try:
        with GdcClient() as client:
            return client.download_file(receipt, path, persist=False)
    except FetchError as error:
        raise SlideError(
            f"{path.name} is not stored locally, and its image could not be downloaded: {error}"
        ) from error


def delete_local_copy(path: Path) -> None:
    """Delete the downloaded copy. A partial download is kept, so that it can be resumed."""
    if get_staging_path(path).exists() and get_receipt_path(path).exists():
        shutil.rmtree(get_staging_path(path).parent, ignore_errors=True)
