"""Read a delimited text file of any size in blocks of rows."""

import bz2
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Callable, Collection, Iterator
from contextlib import nullcontext
from functools import partial
from itertools import chain, islice, pairwise
from pathlib import Path
from typing import IO, Any, NamedTuple

from histoatlas_assets.errors import InputError
from histoatlas_assets.sources.tables.parsing.blocks import TextBlock
from histoatlas_assets.sources.tables.parsing.csv_parser import ROW_END, parse_rows
from histoatlas_assets.sources.tables.parsing.header import HEADER_SEARCH_ROWS, find_header_index, has_header_key
from histoatlas_assets.sources.tables.parsing.limits import TABLE_LIMITS, check_size
from histoatlas_assets.text_decoding import decode_chunks, describe_decode_error

BLOCK_BYTES = 1 << 23
_DECOMPRESSORS: dict[str, Callable[[IO[bytes]], Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_SEPARATOR_SAMPLE_BYTES = 1 << 18
_SEPARATORS = "\t;,|"
_SEPARATOR_DECLARATION = re.compile(rb'"?sep=([\t !#-~])"?\n')
"""Excel's optional first line, such as ``sep=;``."""
_ENCODING_ADVICE = (
    'Save it as UTF-8 ("CSV UTF-8" in Excel). For a table under [tables] or a slide manifest, you can instead name '
    'its encoding: encoding = "cp1252" for Western European Excel on Windows, or "mac_roman" on a Mac.'
)


class RowBatch(NamedTuple):
    block: TextBlock
    """The rows that are not blank."""
    separator: str | None
    """None for a worksheet."""
    fraction_read: float
    """The fraction of the file that has been read up to the end of these rows."""
    ends_mid_line: bool = False
    """Whether these are the last rows of a file that has no final line break."""


def read_rows(
    path: Path, encoding: str | None, separator: str | None = None, header_keys: Collection[str] = ()
) -> Iterator[RowBatch]:
    """Yield the rows of a text file, which may be compressed, in batches that are not empty.

    If ``separator`` is None and the file declares none, it is the character that splits the header row.
    ``header_keys`` are normalized column names that identify that row.
    """
    pending, previous_first_cell, is_first_chunk = b"", None, True
    max_row_bytes = TABLE_LIMITS["bytes in a line"]
    for (chunk, fraction_read), next_chunk in pairwise(chain(_iter_utf8_chunks(path, encoding), [(b"", 1.0)])):
        is_last_chunk = not next_chunk[0]
        ends_mid_line = is_last_chunk and not chunk.endswith(b"\n")
        pending += chunk + b"\n" if ends_mid_line else chunk
        lines_end = pending.rfind(b"\n") + 1
        lines, pending = pending[:lines_end], pending[lines_end:]
        check_size(path, "bytes in a line", len(pending))
        if not lines:
            continue
        if is_first_chunk and (declaration := _SEPARATOR_DECLARATION.match(lines)):
            separator, lines = separator or declaration[1].decode(), lines[declaration.end() :]
        is_first_chunk = False
        separator = separator or _find_header_separator(lines, header_keys)

        block, remainder, suspect_row_index = parse_rows(lines, separator)
        valid_row_count = len(block) if suspect_row_index is None else suspect_row_index
        if valid_row_count:
            previous_first_cell = block.get_row(valid_row_count - 1)[0]
        if suspect_row_index is not None or (remainder and (is_last_chunk or len(remainder) > max_row_bytes)):
            location = "in the first row"
            if previous_first_cell is not None:
                location = f"after the row that starts with {previous_first_cell[:40]!r}"
            raise InputError(f'{path}: a quote (") {location} is not closed. Close it or remove it.')
        pending = remainder + pending
        if len(block):
            yield RowBatch(block, separator, fraction_read, ends_mid_line)


def _iter_utf8_chunks(path: Path, encoding: str | None) -> Iterator[tuple[bytes, float]]:
    """Yield the file as non-empty UTF-8 chunks with LF line endings, each with the fraction of the file read."""
    try:
        with path.open("rb") as file, _DECOMPRESSORS.get(path.suffix.lower(), nullcontext)(file) as stream:
            newline_decoder = io.IncrementalNewlineDecoder(None, translate=True)
            for text in decode_chunks(iter(partial(stream.read, BLOCK_BYTES), b""), encoding or "utf-8"):
                if "\0" in text or ROW_END in text:
                    raise InputError(
                        f"{path} contains control characters, so it is corrupt, is not text, or is UTF-32 or UTF-16 "
                        "without a byte order mark. Save it as UTF-8 CSV or TSV, as an Excel workbook or as Parquet."
                    )
                if chunk := newline_decoder.decode(text).encode():
                    yield chunk, file.tell() / path.stat().st_size
            if chunk := newline_decoder.decode("", final=True).encode():
                yield chunk, 1.0
    except UnicodeDecodeError as error:
        raise InputError(f"{describe_decode_error(path, error)} {_ENCODING_ADVICE}") from error
    except (OSError, EOFError, UnicodeError, zlib.error, lzma.LZMAError) as error:
        raise InputError(f"{path} cannot be read: {error}. Check the path, or copy the file again.") from error


def _find_header_separator(lines: bytes, header_keys: Collection[str]) -> str:
    """Return the separator that splits the header row into column names.

    The leading lines are parsed with each separator that they contain. A header with a known column name is preferred,
    then one that is followed by split rows (unlike a title), then the earliest, so that the text in data cells cannot
    override the header. Ties are resolved in the order of ``_SEPARATORS``.
    """
    leading_lines = b""
    filled_lines = (line for line in io.BytesIO(lines) if line.strip())
    for line_count, line in enumerate(islice(filled_lines, HEADER_SEARCH_ROWS), start=1):
        leading_lines += line
        if line_count >= 3 and len(leading_lines) > _SEPARATOR_SAMPLE_BYTES:
            break
    candidates = [separator for separator in _SEPARATORS if separator == "\t" or separator.encode() in leading_lines]

    def rank_header(separator: str) -> tuple[int, ...]:
        if not (rows := parse_rows(leading_lines, separator).block.list_rows()):
            return ()
        header_index = find_header_index(rows, header_keys)
        header, body = rows[header_index], [row for row in rows[header_index + 1 :] if not row[0].startswith("#")]
        is_body_split = all(len(row) > 1 for row in body[:1] + body[len(body) // 2 :][:1])
        return has_header_key(header, header_keys), len(header) > 1, is_body_split, -header_index

    return max(candidates, key=rank_header) if len(candidates) > 1 else candidates[0]
