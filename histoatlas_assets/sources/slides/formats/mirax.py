"""Check that the data directory of an MRXS slide is complete. OpenSlide does not detect missing or truncated files."""

import struct
from pathlib import Path

import numpy as np

from histoatlas_assets.sources.slides.discovery import read_ini
from histoatlas_assets.sources.slides.formats.levels import TruncatedFileError

_VERSION_BYTES = 5


def check_mirax_complete(path: Path) -> None:
    """Raise TruncatedFileError if a data file is missing, or is shorter than the index requires."""
    directory = path.with_suffix("")
    if not (directory / "Slidedat.ini").is_file():
        raise TruncatedFileError(f"its data directory {directory.name}, with Slidedat.ini, is missing")
    settings = read_ini(directory / "Slidedat.ini")
    files = [directory / settings["DATAFILE"][f"FILE_{n}"] for n in range(int(settings["DATAFILE"]["FILE_COUNT"]))]
    index = (directory / settings["HIERARCHICAL"]["INDEXFILE"]).read_bytes()
    (root,) = struct.unpack_from("<i", index, _VERSION_BYTES + len(settings["GENERAL"]["SLIDE_ID"]))
    required_bytes, visited = np.zeros(len(files), np.int64), {0}
    # Each level is a linked list of pages. Each item holds an image's number, offset, length and file index.
    for page in struct.unpack_from(f"<{int(settings['HIERARCHICAL']['HIER_0_COUNT'])}i", index, root):
        while page not in visited:
            visited.add(page)
            count, next_page = struct.unpack_from("<ii", index, page)
            _, offset, length, file_index = np.frombuffer(index, "<i4", 4 * count, page + 8).reshape(-1, 4).T
            np.maximum.at(required_bytes, file_index, offset.astype(np.int64) + length)
            page = next_page
    for data_file, size in zip(files, required_bytes, strict=True):
        if size and (not data_file.is_file() or data_file.stat().st_size < size):
            raise TruncatedFileError(f"{data_file.name} in its data directory is missing or truncated")
