"""The settings that `init` infers from a study directory, and the problems that it reports."""

import pytest
from PIL import Image
from xlsxwriter import Workbook

from histoatlas_assets.study.study import Study
from histoatlas_assets.study.validation import validate_study
from tests.support.slide_files import generate_image, write_tiff
from tests.support.studies import run_cli

RGB = generate_image(128, 128)


def write_slides(root, *names):
    for name in names:
        write_tiff(root / "slides" / name, RGB, svs=True)


def write_workbook(path, **sheets):
    with Workbook(path) as book:
        for name, rows in sheets.items():
            sheet = book.add_worksheet(name)
            for number, row in enumerate(rows):
                sheet.write_row(number, 0, row)


def get_patients_by_slide(root):
    study = Study(root)
    validate_study(study)
    slides = study.slides.values()
    ages = study.tables.get_clinical_rows([slide.patient for slide in slides])["age"]
    return {
        s.path.name: (s.patient, *rest) for s, *rest in zip(slides, study.get_cancer_types(slides), ages, strict=True)
    }


def test_init_uses_one_sheet_as_manifest_and_clinical_table(tmp_path):
    write_slides(
        tmp_path, "Batch 1/P-7 HE.svs", "Batch 2/P-7 HE (rescan).svs", "Batch 2/half.svs", "Batch 2/control.svs"
    )
    half = tmp_path / "slides" / "Batch 2" / "half.svs"
    half.write_bytes(half.read_bytes()[:-500])
    Image.fromarray(RGB).save(tmp_path / "slides" / "photo.png", dpi=(72, 72))
    rows = [["Our cohort"], [], ["Case", "Slide file", "Tissue", "Age at diagnosis"]]
    rows += [["007", "P-7 HE", "Breast", 61], ["007", "P-7 HE (rescan).svs", "Breast", 61], ["008", "half.svs", "", 50]]
    rows += [["009", "photo.png", "", 40], ["010", "lost.svs", "", 30], ["011", "", "", 20]]
    write_workbook(tmp_path / "Cohort.xlsx", Notes=[["Ask the registry"]], Cases=rows)
    findings, problems = run_cli("init", tmp_path).split("Left to do:")
    assert all(
        text in findings for text in (": Batch 2/control.svs. Add a row", "no slide: 011", "each of 007", "batches")
    )
    assert all(text in problems for text in ("one: photo.png.", "half.svs is unreadable", "lost.svs is missing"))
    assert get_patients_by_slide(tmp_path) == {
        "P-7 HE.svs": ("007", "ALL", 61),
        "P-7 HE (rescan).svs": ("007", "ALL", 61),
        "half.svs": ("008", "ALL", 50),
        "photo.png": ("009", "ALL", 40),
        "lost.svs": ("010", "ALL", 30),
    }


def test_init_reads_slides_and_patients_from_separate_sheets(tmp_path):
    write_slides(tmp_path, "LUAD/a.svs", "LUSC/b.svs")
    slides, patients = [["Patient", "Datei"], ["p1", "a.svs"], ["p2", "b.svs"]], [["Patient", "Age"], ["p2", 2]]
    write_workbook(tmp_path / "ours.xlsx", Slides=slides, Patients=patients)
    output = run_cli("init", tmp_path)
    assert "from the subdirectories: LUAD, LUSC." in output
    assert "no row for the patients of a.svs" in output
    assert get_patients_by_slide(tmp_path) == {"a.svs": ("p1", "LUAD", None), "b.svs": ("p2", "LUSC", 2)}


def test_init_infers_patient_pattern_from_file_names(tmp_path):
    write_slides(tmp_path, "P-01 A1.svs", "P-01_B2.svs", "P-010 A1.svs")
    (tmp_path / "clinical.csv").write_text("patient,age\nP-01,1\nP-010,10\n")
    assert "P-01 A1.svs is assigned to patient P-01" in run_cli("init", tmp_path)
    assert [age for *_, age in get_patients_by_slide(tmp_path).values()] == [1, 10, 1]


@pytest.mark.parametrize(
    ("names", "table", "expected_message"),
    [
        (["scan1.svs", "scan2.svs"], "patient,age\n1,60\n2,70\n", "If the first number"),
        (["60.svs", "70.svs"], "patient,age\na,60\nb,70\n", "No slide's patient (60, 70)"),
        (["a.svs"], "patient,age\na,old\n", "'old' is not a number"),
    ],
)
def test_init_reports_ambiguous_inputs_without_guessing(tmp_path, names, table, expected_message):
    write_slides(tmp_path, *names)
    (tmp_path / "clinical.csv").write_text(table)
    assert expected_message in run_cli("init", tmp_path).split("Left to do:")[1]
    assert Study(tmp_path).settings.slides.model_fields_set == {"folder"}
