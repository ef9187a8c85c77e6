"""Decode the text files that users supply."""

import codecs
from collections.abc import Iterable, Iterator
from pathlib import Path

import webencodings

from histoatlas_assets.errors import InputError


def decode_chunks(chunks: Iterable[bytes], encoding: str = "utf-8", errors: str = "strict") -> Iterator[str]:
    """Decode a byte stream by the rule of the WHATWG Encoding Standard.

    A UTF-8 or UTF-16 byte order mark selects the encoding and is removed. Without one, ``encoding`` (a Python codec
    name) applies. Legacy code pages are never guessed, because the same bytes are valid in most of them.
    """
    text_chunks: Iterator[str]
    text_chunks, _ = webencodings.iter_decode(chunks, webencodings.Encoding(encoding, codecs.lookup(encoding)), errors)
    return text_chunks


def describe_decode_error(path: Path, error: UnicodeDecodeError) -> str:
    """Return a sentence that names the file, the encoding, the invalid byte and the text before it."""
    preceding_bytes = error.object[max(error.start - 40, 0) : error.start].rpartition(b"\n")[2]
    preceding_text = preceding_bytes.replace(b"\0", b"").decode("ascii", "ignore")
    encoding = "text in the configured encoding" if error.encoding == "charmap" else f"{error.encoding.upper()} text"
    return f"{path} is not {encoding}: the byte 0x{error.object[error.start]:02X} after {preceding_text!r} is invalid."


def read_text_file(path: Path, errors: str = "strict") -> str:
    """Return the text of a UTF-8 file, or of a UTF-16 file with a byte order mark. Line endings are preserved."""
    try:
        return "".join(decode_chunks([path.read_bytes()], errors=errors))
    except UnicodeDecodeError as error:
        raise InputError(f"{describe_decode_error(path, error)} Save the file as UTF-8.") from error
