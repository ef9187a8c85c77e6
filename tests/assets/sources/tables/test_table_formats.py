"""Formatting variants of a table parse to the same values as a clean file, or raise an error that names the fix."""

import gzip

import polars as pl
import pytest
import xlsxwriter
from polars.testing import assert_frame_equal

from histoatlas_assets.errors import InputError
from histoatlas_assets.sources.tables.parsing import delimited, limits
from histoatlas_assets.sources.tables.parsing.text import parse_numeric_column, read_text_table
from tests.support.tables import convert_matrix_to_dict, create_study_tables, get_error_message, write_and_read_tables

CLEAN = """\
patient,cancer_type,age,sex,stage,os_days,os_event
007,BRCA,61.5,female,II,1200,1
Müller,BRCA,48,male,IV,30.5,0
P3,LUAD,,female,,0,0
"""
SEMICOLONS = CLEAN.replace(",", ";").replace(".", ",")
VARIANTS = {
    "semicolons and decimal commas": SEMICOLONS,
    "thousands points": SEMICOLONS.replace("1200", "1.200"),
    "thousands commas": CLEAN.replace("1200", '"1,200"'),
    "thousands spaces": SEMICOLONS.replace("1200", "1\u202f200"),
    "tabs": CLEAN.replace(",", "\t"),
    "byte-order mark": "\ufeff" + CLEAN.replace("patient", '"patient"'),
    "UTF-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "Windows": SEMICOLONS.replace("\n", "\r\n").encode("utf-8-sig"),
    "old Mac": CLEAN.replace("\n", "\r"),
    "decomposed accents": CLEAN.replace("ü", "u\u0308"),
    "separator line": "sep=;\n" + SEMICOLONS,
    "title": "Our cohort, 2024\nPatient,all\n\n" + CLEAN,
    "padded title": "Our cohort;;;;;;\n;;;;;;\n" + SEMICOLONS,
    "comments": "# exported\n" + CLEAN.replace("P3", "# second batch\nP3"),
    "blank rows": CLEAN.replace("\n", "\n,,,,,,\n  \n"),
    "total and footnote": CLEAN + "Total,,109.5,,,1230.5,1\nSource: registry\n",
    "repeated header": CLEAN.replace("P3", CLEAN.splitlines()[0] + "\nP3"),
    "stray spaces": CLEAN.replace(",", " ,\u00a0"),
    "all quoted": "\n".join(", ".join(f'"{cell}"' for cell in line.split(",")) for line in CLEAN.splitlines()),
    "trailing separators": CLEAN.replace("\n", ",\n").replace("os_event,", "os_event"),
    "blank margin": "," + CLEAN.replace("\n", "\n,"),
    "notes": CLEAN.replace("event", "event,notes").replace(",1\n", ',1,"a, b\nc"\n').replace("5,0", '5,0,5" scar'),
    "synonyms": """\
Patient ID,Cancer Type,AGE,Gender,Stage,OS (days),Vital Status
007,brca,61.5,F,Stage IIB,1200,Dead
Müller,TCGA-BRCA,48,M,4,30.5,ALIVE
P3,LUAD,#N/A,Female,[Not Available],0,0:LIVING
""",
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_formatting_variant_equals_clean_csv(tmp_path, variant):
    clean = write_and_read_tables(tmp_path, "clinical", CLEAN).clinical
    assert clean["patient", "age", "os_days"].rows() == [("007", 61.5, 1200), ("Müller", 48, 30.5), ("P3", None, 0)]
    assert_frame_equal(write_and_read_tables(tmp_path, "clinical", VARIANTS[variant]).clinical, clean)


def test_excel_parquet_and_gzip_equal_clean_csv(tmp_path):
    clean = write_and_read_tables(tmp_path, "clinical", CLEAN).clinical
    frame = pl.read_csv(CLEAN.encode(), schema_overrides={"patient": pl.String})
    frame.with_columns(pl.col("os_event").cast(pl.Boolean)).write_parquet(tmp_path / "a.parquet")
    (tmp_path / "a.CSV.gz").write_bytes(gzip.compress(CLEAN.encode()))
    with xlsxwriter.Workbook(tmp_path / "a.xlsx") as workbook:
        workbook.add_worksheet("Read me").write_row(0, 0, ["Made by", "the registry"])
        workbook.add_worksheet("Data").write(0, 0, "Our cohort")
        frame.write_excel(workbook, "Data", position="B3")
    for name in ("a.parquet", "a.CSV.gz", "a.xlsx"):
        assert_frame_equal(create_study_tables(tmp_path, clinical=name).clinical, clean)
    assert "sheets other than 'Data' (1): 'Read me'" in "".join(
        create_study_tables(tmp_path, clinical="a.xlsx").describe_coverage([])
    )
    with pytest.raises(InputError, match=r"no sheet 'Daten'.*'Data'"):
        create_study_tables(tmp_path, clinical={"path": "a.xlsx", "sheet": "Daten"}).validate_tables([])


@pytest.mark.parametrize("name", ["a.xlsx", "a.parquet"])
def test_typed_formats_preserve_precision_and_integer_ids(tmp_path, name):
    frame = pl.DataFrame({"patient": [12.0, 1234567890123.0], "tiny": [1.5e-12, 0.123456789012]})
    (frame.write_excel if name == "a.xlsx" else frame.write_parquet)(tmp_path / name)
    values = create_study_tables(tmp_path, features=name).load_features().values
    assert values.rows() == [("12", 1.5e-12), ("1234567890123", 0.123456789012)]


def test_r_row_names_are_patient_ids(tmp_path):
    for text in ('"a"\t"b"\n"P1"\t1\t2\n"P2"\t3\t4\n', '"","a","b"\n"P1",1,2\n"P2",3,4\n'):
        assert convert_matrix_to_dict(write_and_read_tables(tmp_path, "continuous", text).load_continuous_targets()[0])[
            "P2"
        ] == {"a": 3, "b": 4}


@pytest.mark.parametrize(
    ("text", "value"), [("45%", 0.45), ("−2.5", -2.5), ("(2.5)", -2.5), ("1,234.5", 1234.5), ("1E-03", 0.001)]
)
def test_formatted_number_is_parsed(tmp_path, text, value):
    (matrix,) = write_and_read_tables(
        tmp_path, "continuous", f'patient,x\nP1,"{text}"\nP2,0.5\n'
    ).load_continuous_targets()
    assert convert_matrix_to_dict(matrix)["P1"] == {"x": value}


@pytest.mark.parametrize(
    ("text", "mark"),
    [
        ('patient,x\nP1,"1,234"\nP2,7\n', "."),
        ("patient;x\nP1;1.234\nP2;7\n", ","),
        ("patient\tx\nP1\t1.234\nP2\t950\n", ","),
    ],
)
def test_ambiguous_number_requires_decimal_option(tmp_path, text, mark):
    message = get_error_message(tmp_path, "continuous", text)
    assert all(part in message for part in ("column 'x'", "'P1'", "234'", "decimal ="))
    assert convert_matrix_to_dict(
        write_and_read_tables(tmp_path, "continuous", text, decimal=mark).load_continuous_targets()[0]
    )["P1"] == {"x": 1234}


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        ("", "is empty"),
        ("patient,x\n", "no patient with a value"),
        ("patient,x\nP1,1\nP2,about 2\n", "column 'x', row 'P2': 'about 2' is not a number"),
        ("patient,x,y\nP1,1,3 mm\nP2,2,4 mm\n", "'3 mm' is not a number"),
        ("patient,x\nP1,inf\n", "'inf' is not a number"),
        ("patient,x\nP1,1e300\n", "too large"),
        ("patient,x\nP1,1,5\nP2,2\nP3,3\n", "'P1' has 3 cells"),
        ("patient,x,y\nP1,1,2\nP2,1", "ends in the middle"),
        ('patient,x,y\nP1,1,2\nP2,"1,2\nP3,1,2\n', "is not closed"),
        ("patient,x,x\nP1,1,2\n", "'x' twice"),
        ("patient,^x$\nP1,1\n", "read as a regular expression"),
        ("patient,Patient,x\nP1,P2,2\n", "same column twice"),
        ("who,x\nP1,1\n", 'id = "..."'),
        ("P1,0.5\nP2,0.7\n", "no header"),
        (b"\x89PNG\r\n\x1a\n\0\0", "is not UTF-8 text"),
    ],
)
def test_invalid_table_error_names_cause(tmp_path, content, expected_message):
    assert expected_message in get_error_message(tmp_path, "continuous", content)


@pytest.mark.parametrize("name", ["a.csv.gz", "a.xlsx", "a.parquet"])
def test_corrupt_file_is_rejected(tmp_path, name):
    assert "cannot be read" in get_error_message(tmp_path, "clinical", gzip.compress(CLEAN.encode())[:-20], name=name)


def test_short_row_is_padded_and_reported(tmp_path):
    tables = write_and_read_tables(tmp_path, "continuous", "patient,x,y\nP1,1\nP2,1,2\nP3,1,2\n")
    assert convert_matrix_to_dict(tables.load_continuous_targets()[0])["P1"] == {"x": 1, "y": None}
    assert "too few cells, such as 'P1'" in tables.describe_coverage([])[-1]


@pytest.mark.parametrize("limit_name", ["bytes", "rows", "columns", "numbers"])
def test_table_over_size_limit_is_rejected(tmp_path, monkeypatch, limit_name):
    monkeypatch.setitem(limits.TABLE_LIMITS, limit_name, 2)
    message = get_error_message(tmp_path, "continuous", "patient,x,y\nP1,1,2\nP2,3,4\nP3,5,6\n")
    assert f"{limit_name}, and the limit is 2" in message


def test_row_limit_is_estimated_from_first_block(tmp_path, monkeypatch):
    monkeypatch.setattr(delimited, "BLOCK_BYTES", 1000)
    monkeypatch.setitem(limits.TABLE_LIMITS, "rows", 500)
    assert "too large" in get_error_message(
        tmp_path, "continuous", "patient,x\n" + "P1,1\n" * 19_000 + "P2,never read\n"
    )


def test_text_table_keeps_string_ids_and_parquet_floats(tmp_path):
    (path := tmp_path / "cells.csv").write_text("Cells\nX (µm);Cell Type;id\n1,5; tumor ;007\n1,250;NA;\n")
    table = read_text_table(path, ["x_um", "cell_type"])
    assert table.drop("x_um").rows() == [("tumor", "007"), ("NA", None)]
    assert parse_numeric_column(table["x_um"], path).to_list() == [1.5, 1.25]
    pl.DataFrame({"x_um": [0.1, None], "id": [7, 8], "outline": [[1], [2]]}).write_parquet(
        path := tmp_path / "c.parquet"
    )
    assert read_text_table(path, ["x_um"]).rows() == [(0.1, "7"), (None, "8")]
    with pytest.raises(InputError, match="no column 'y_um'"):
        read_text_table(path, ["y_um"])
