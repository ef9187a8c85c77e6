"""Detect damage to the outputs of format 1 records, which store no sizes or hashes, from the files' own structure."""

import json
import os
import zipfile
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from histoatlas_assets.hashing import get_cached_for_files
from histoatlas_assets.results.integrity import describe_os_error
from histoatlas_assets.results.paths import MASKS_NAME, OVERVIEW_NAME, ResultPaths
from histoatlas_assets.results.records import Record

if TYPE_CHECKING:
    import zarr

_FILE_TRAILERS = {".parquet": b"PAR1", ".jpg": b"\xff\xd9", ".png": b"IEND\xaeB`\x82", ".html": b"</html>"}
_TRAILER_BYTES = 16
_MAX_BLACK_INTENSITY = 64
"""The highest median intensity at which an area of ``overview.jpg`` counts as black."""


def find_format_1_damage(paths: ResultPaths, record: Record, written_at: float) -> str | None:
    """Describe the first damaged output of ``record``. ``written_at`` is the record's POSIX timestamp."""
    for output in record.outputs:
        output_path = paths.results_directory / output
        # Only the outputs at the top level of the results can be plain directories.
        for path in [output_path] if "/" in output else paths.list_format_1_files(output_path):
            try:
                problem = _find_image_damage(path, record, written_at) if path.is_dir() else _find_file_damage(path)
            except OSError as error:
                problem = describe_os_error(error)
            if problem:
                return f"{paths.to_relative_paths(path)[0]} {problem}"
    return None


def _find_file_damage(path: Path) -> str | None:
    with path.open("rb", buffering=0) as file:
        file.seek(max(file.seek(0, os.SEEK_END) - _TRAILER_BYTES, 0))
        trailer = file.readall()
    if not trailer:
        return "is empty"
    is_complete = trailer.rstrip().endswith(_FILE_TRAILERS.get(path.suffix, b""))
    return None if is_complete and _has_valid_structure(path) else "is truncated or corrupt"


def _has_valid_structure(path: Path) -> bool:
    try:
        if path.suffix == ".json":
            return bool(json.loads(path.read_bytes()))
        if path.suffix == ".safetensors":
            with safe_open(path, framework="numpy"):
                return True
    except ValueError, SafetensorError:
        return False
    return path.suffix != ".npz" or zipfile.is_zipfile(path)


def _find_image_damage(path: Path, record: Record, written_at: float) -> str | None:
    """Check an OME-Zarr image or label image.

    Decoding is slow, so it is done only if an entry was modified after ``written_at``, and its result is cached.
    Deleting a chunk modifies its directory.
    """
    images = [path]
    if path.name == MASKS_NAME:
        images.append(path / "labels" / "tissue")
    for image in images:
        entries = [image]
        for parent, directory_names, file_names in image.walk():
            directory_names[:] = [name for name in directory_names if name != "labels"]
            entries += [parent / name for name in (*directory_names, *file_names)]
        if all(entry.stat().st_mtime <= written_at for entry in entries):
            continue
        if not get_cached_for_files(entries, partial(_is_image_intact, image, record)):
            return "has a missing or corrupt chunk" + ("" if image == path else f" in labels/{image.name}")
    return None


def _is_image_intact(path: Path, record: Record) -> bool:
    """Decode every pyramid level, and look for chunks that should have been written.

    Zarr does not write a chunk that holds only the fill value, 0, so an absent chunk is not damage in itself.
    """
    import zarr

    try:
        metadata = json.loads((path / "zarr.json").read_bytes())["attributes"]["ome"]
        datasets = metadata["multiscales"][0]["datasets"]
        arrays = [zarr.open_array(path / dataset["path"], mode="r") for dataset in datasets]
        levels = [np.asarray(array[:]) for array in arrays]
    except OSError, ValueError, LookupError, TypeError, RuntimeError:
        return False
    if "image-label" in metadata:
        # Each level subsamples the previous one, so they disagree where a chunk was lost.
        is_consistent = all(
            np.array_equal(level, levels[0][:: 2**index, :: 2**index]) for index, level in enumerate(levels)
        )
        return is_consistent and (bool(levels[0].any()) or not _expects_labels(path, record))
    return not any(
        _has_lost_chunk(path, array, level, 2**index)
        for index, (array, level) in enumerate(zip(arrays, levels, strict=True))
    )


def _expects_labels(path: Path, record: Record) -> bool:
    """Return whether the record's measures imply that the label image has a non-zero pixel."""
    if path.name == "bands":
        return record.measures.get("growth_pattern") is not None
    return bool(record.measures.get("tissue_area_mm2"))


def _has_lost_chunk(path: Path, array: zarr.Array[Any], pixels: NDArray[Any], downsample: int) -> bool:
    """Return whether a chunk of a (channel, y, x) image is all zero, although it cannot have been.

    Landscape fractions sum to 1 or are NaN. An overview can be black only where ``overview.jpg`` is.
    """
    from histoatlas_assets.results.images import load_image

    _, chunk_height, chunk_width = array.chunks
    jpeg_path = path.with_name(OVERVIEW_NAME)
    for top in range(0, pixels.shape[1], chunk_height):
        for left in range(0, pixels.shape[2], chunk_width):
            rows, columns = slice(top, top + chunk_height), slice(left, left + chunk_width)
            if pixels[:, rows, columns].any():
                continue
            if path.name != MASKS_NAME or not jpeg_path.exists():
                return True
            if np.median(load_image(jpeg_path)[::downsample, ::downsample][rows, columns]) > _MAX_BLACK_INTENSITY:
                return True
    return False
