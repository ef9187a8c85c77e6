"""Decoding, quoting and separators of delimited text."""

import codecs
import csv
import gzip
import io
import random

import pytest
from pydantic import ValidationError

from histoatlas_assets.errors import InputError
from histoatlas_assets.sources.tables.parsing import blocks, delimited
from histoatlas_assets.sources.tables.parsing.spec import TableSpec
from histoatlas_assets.text_decoding import read_text_file
from tests.support.tables import get_error_message, write_and_read_tables

SITES = "patient,site\r\nP1,Zürich\r\n"
UNICODE_FILES = {
    "UTF-8": SITES.encode(),
    "Excel CSV UTF-8": SITES.encode("utf-8-sig"),
    "Excel Unicode text": codecs.BOM_UTF16_LE + SITES.replace(",", "\t").encode("utf-16-le"),
    "big-endian UTF-16": codecs.BOM_UTF16_BE + SITES.encode("utf-16-be"),
}


def read_sites(directory, content, **options):
    return write_and_read_tables(directory, "clinical", content, **options).clinical["site"].to_list()


def read_all_rows(directory, text, separator=None, header_keys=("patient",)):
    (directory / "table.txt").write_bytes(text.encode())
    batches = delimited.read_rows(directory / "table.txt", None, separator, header_keys)
    return [row for batch in batches for row in batch.block.list_rows()]


@pytest.mark.parametrize("variant", UNICODE_FILES)
def test_unicode_file_needs_no_encoding_option(tmp_path, variant):
    assert read_sites(tmp_path, UNICODE_FILES[variant]) == ["Zürich"]
    assert read_sites(tmp_path, gzip.compress(UNICODE_FILES[variant]), name="table.csv.gz") == ["Zürich"]


@pytest.mark.parametrize("encoding", ["mac_roman", "cp1252", "cp1250", "cp850"])
def test_legacy_encoding_is_rejected_until_configured(tmp_path, encoding):
    content = SITES.encode(encoding)
    message = get_error_message(tmp_path, "clinical", content)
    assert f"is not UTF-8 text: the byte 0x{'ü'.encode(encoding)[0]:02X} after 'P1,Z' is invalid" in message
    assert 'encoding = "cp1252"' in message
    assert read_sites(tmp_path, content, encoding=encoding) == ["Zürich"]


def test_invalid_byte_in_later_block_is_rejected(tmp_path, monkeypatch):
    monkeypatch.setattr(delimited, "BLOCK_BYTES", 64)
    content = ("patient,site\n" + "P0,Bern\n" * 50 + "P1,Zürich\n").encode("cp1252")
    assert "0xFC" in get_error_message(tmp_path, "clinical", content)


def test_byte_order_mark_overrides_encoding_option(tmp_path):
    assert read_sites(tmp_path, SITES.encode("utf-8-sig"), encoding="cp1252") == ["Zürich"]


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-32"])
def test_unsupported_unicode_encoding_is_rejected(tmp_path, encoding):
    assert "Save it as UTF-8" in get_error_message(tmp_path, "clinical", "patient,site\nP1,Bern\n".encode(encoding))


@pytest.mark.parametrize("encoding", ["klingon", "base64"])
def test_encoding_option_must_be_text_codec(encoding):
    with pytest.raises(ValidationError, match=f"unknown text encoding '{encoding}'"):
        TableSpec(path="table.csv", encoding=encoding)


def test_text_file_uses_same_decoder(tmp_path):
    path = tmp_path / "settings.toml"
    path.write_bytes(SITES.encode("utf-16"))
    assert read_text_file(path) == SITES
    path.write_bytes(SITES.encode("mac_roman"))
    with pytest.raises(InputError, match=r"settings.toml is not UTF-8 text.*0x9F.*Save the file as UTF-8"):
        read_text_file(path)


@pytest.mark.parametrize("block_bytes", [37, delimited.BLOCK_BYTES])
@pytest.mark.parametrize("separator", "\t;,|")
def test_parser_round_trips_standard_library_writer(tmp_path, monkeypatch, separator, block_bytes):
    monkeypatch.setattr(delimited, "BLOCK_BYTES", block_bytes)
    rng = random.Random(0)
    values = ["", "a", "µ€", '5" scar', 'said, "no" twice', '"', "a|b;c,d\te", "one\ntwo", "\n\n", 'end"', "x,"]
    rows = [[f"P{index}", *rng.choices(values, k=rng.randrange(5))] for index in range(100)]
    text = io.StringIO()
    csv.writer(text, delimiter=separator).writerows(rows)
    assert read_all_rows(tmp_path, text.getvalue(), separator) == rows


@pytest.mark.parametrize("other", "|;\t")
@pytest.mark.parametrize("id_name", ["patient", "who"])
def test_separator_characters_in_cells_do_not_override_header(tmp_path, id_name, other):
    # Trailing blank cells are omitted, so the other character is more regular than the comma.
    rows = [[id_name, "genes", "note"], *([f"P{index}", f"a{other}b"] for index in range(9))]
    rows[1].append("x")
    rows[2].append("y")
    assert read_all_rows(tmp_path, "".join(",".join(row) + "\n" for row in rows)) == rows


def test_bars_in_multiline_cell_are_data(tmp_path):
    text = 'patient,site\nP1,"a|b\nc|d\ne|f\ng|h\ni|j"\n'
    assert read_sites(tmp_path, text) == ["a|b c|d e|f g|h i|j"]


@pytest.mark.parametrize("min_cells", [0, 10**9])
def test_column_selection_pads_short_rows_at_any_block_size(tmp_path, monkeypatch, min_cells):
    monkeypatch.setattr(blocks, "_MIN_CELLS_FOR_ARROW_TAKE", min_cells)
    (tmp_path / "table.csv").write_text('a,b,c\n , ,\n,,"x,y"\né\n', encoding="utf-8")
    (batch,) = delimited.read_rows(tmp_path / "table.csv", None, ",")
    assert batch.block.select_columns([2]).to_list() == ["c", "x,y", None]


def test_single_column_is_not_split(tmp_path):
    rows = read_all_rows(tmp_path, "slide\na,1.svs\nb,2.svs\n", header_keys=["slide"])
    assert rows == [["slide"], ["a,1.svs"], ["b,2.svs"]]


def test_separator_option_overrides_header(tmp_path):
    text = "patient,site,x;case\nP1,a;b,c\n"
    assert read_sites(tmp_path, text, separator=",") == ["a;b"]


def test_pair_of_stray_quotes_is_rejected(tmp_path):
    text = 'patient,note,x\nP0,a,1\nP1,"open,1\nP2,b,2\nP3,close",3\n'
    assert "after the row that starts with 'P0' is not closed" in get_error_message(tmp_path, "continuous", text)
