"""Open imported JSON and XML files. JSON can reach gigabytes, so it is memory-mapped instead of read."""

import codecs
import gzip
import mmap
import re
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from io import BufferedIOBase
from pathlib import Path
from xml.etree.ElementTree import ParseError

from histoatlas_assets.errors import InputError, SlideError, get_disk_full_message
from histoatlas_assets.sources.tables.parsing.limits import check_size

_CHUNK_BYTES, _LONGEST_VALUE_BYTES = 1 << 22, 1 << 12
_SYNTAX_PATTERNS = {"json": re.compile(rb'\s*(\{\s*["}]|\[\s*[{\]])'), "xml": re.compile(rb"\s*<[?!A-Z]")}
_NON_FINITE_LITERALS = {b"NaN": b"null", b"Infinity": b"1e300"}
"""Replacements for the non-standard literals that QuPath and Python write for failed measurements."""


def open_bytes(path: Path) -> BufferedIOBase:
    return gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb")


def detect_syntax(path: Path) -> str | None:
    """Return ``json`` or ``xml`` from the file's first bytes, or None for any other or unreadable file."""
    try:
        with open_bytes(path) as file:
            head = file.read(4096).removeprefix(codecs.BOM_UTF8)
    except OSError, EOFError, zlib.error:
        return None
    return next((name for name, pattern in _SYNTAX_PATTERNS.items() if pattern.match(head)), None)


def map_json(path: Path) -> memoryview:
    """Memory-map a file as strict JSON, using a temporary copy if it is gzipped or has non-finite literals."""
    with path.open("rb") as file:
        data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    if path.suffix.lower() == ".gz" or any(data.find(literal) >= 0 for literal in _NON_FINITE_LITERALS):
        with open_bytes(path) as source, tempfile.TemporaryFile() as copy:
            remainder = b""
            while chunk := source.read(_CHUNK_BYTES):
                text = remainder + chunk
                split_index = max(text.rfind(b",") + 1, len(text) - _LONGEST_VALUE_BYTES)
                copy.write(_replace_non_finite_literals(text[:split_index]))
                remainder = text[split_index:]
                check_size(path, "bytes", copy.tell())
            copy.write(_replace_non_finite_literals(remainder))
            copy.flush()
            data = mmap.mmap(copy.fileno(), 0, access=mmap.ACCESS_READ)
    bom_length = len(codecs.BOM_UTF8) if data[:3] == codecs.BOM_UTF8 else 0
    return memoryview(data)[bom_length:]


def _replace_non_finite_literals(text: bytes) -> bytes:
    for literal, value in _NON_FINITE_LITERALS.items():
        text = re.sub(literal + rb"(?=\s*[,\]}])", value, text)
    return text


@contextmanager
def translate_read_errors(path: Path, formats: str) -> Iterator[None]:
    """Convert read and parse errors to SlideError, so that an invalid file fails only its own slide."""
    from shapely.errors import ShapelyError

    try:
        yield
    except InputError as error:
        raise SlideError(str(error)) from error
    except (OSError, EOFError, zlib.error) as error:
        if get_disk_full_message(error):
            raise
        raise SlideError(f"{path} cannot be read ({error}). Correct its path, or copy it again.") from error
    except (ValueError, LookupError, TypeError, RecursionError, ParseError, ShapelyError) as error:
        raise SlideError(f"{path} is not {formats}, or is incomplete ({error}). Export it again.") from error
