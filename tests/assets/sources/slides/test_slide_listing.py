"""Slide discovery, and the assignment of slides to patients and cancer types."""

import unicodedata

import pytest

from histoatlas_assets.errors import InputError
from histoatlas_assets.sources.slides.discovery import hash_slide
from histoatlas_assets.study.settings.slides import SlideSettings
from histoatlas_assets.study.slides import describe_unused_inputs, list_slides
from tests.support.slide_files import generate_image, write_dicom, write_mrxs

RGB = generate_image(128, 256)
MANIFEST = SlideSettings(manifest="slides.csv")


def create_files(directory, *names):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(name)


def list_slide_assignments(root, settings=None):
    return {slide.name: (slide.patient, slide.subdirectory) for slide in list_slides(root, settings or SlideSettings())}


def test_unusual_names_are_distinct_slides_and_system_files_are_ignored(tmp_path):
    uuid = "0000b231-7c05-4e2e-8c9e-6d0675bfbb34"
    expected = {
        "a b, [c] (d).SVS": ("a b, [c] (d)", None),
        "é.ndpi": ("é", None),
        "e.ome.tif": ("e", None),
        "切片.png": ("切片", None),
        "切.jpg": ("切", None),
        "BRCA/x.svs": ("BRCA/x", "BRCA"),
        "LUAD/x.svs": ("LUAD/x", "LUAD"),
        "p7/p7.svs": ("p7", None),
        f"{uuid}/TCGA-55-8514-01Z-00-DX1.0e0f.svs": ("TCGA-55-8514", None),
    }
    system_files = "._x.svs", ".trash/y.svs", "__MACOSX/BRCA/z.svs", "@eaDir/x.svs/thumb.jpg", "Thumbs.db", "y.svs.part"
    create_files(tmp_path / "slides", *expected, *system_files, "BRCA/x.png", "BRCA/x_thumbnail.jpg")
    (tmp_path / "slides" / "BRCA" / "again").symlink_to(tmp_path / "slides")
    assert list_slide_assignments(tmp_path) == expected
    assert len({slide.key.lower() for slide in list_slides(tmp_path, SlideSettings())}) == len(expected)
    assert "BRCA/x.png, BRCA/x_thumbnail.jpg" in describe_unused_inputs(tmp_path, SlideSettings())[0]


def test_companion_files_are_not_slides_or_cancer_types(tmp_path):
    slides = tmp_path / "slides"
    write_mrxs(slides / "m.mrxs", RGB)
    write_dicom(slides / "1.2.840.9", RGB)
    write_dicom(slides / "KIRC" / "d", RGB)
    for series in ("1.1", "1.2"):
        write_dicom(slides / "LUSC", RGB, series)
    create_files(slides, "m/label.jpg", "scan/0_0.jpg", "scan/map.jpg")
    (slides / "scan" / "v.vms").write_text("[Virtual Microscope Specimen]\nImageFile=0_0.jpg\nMapFile=map.jpg\n")
    assert list_slide_assignments(tmp_path) == {
        "m.mrxs": ("m", None),
        "1.2.840.9": ("1.2.840.9", None),
        "KIRC/d": ("d", "KIRC"),
        "LUSC/1.1a.dcm": ("1.1a", "LUSC"),
        "LUSC/1.2a.dcm": ("1.2a", "LUSC"),
        "scan/v.vms": ("v", None),
    }
    parts = {"m.mrxs": "m/Data0000.dat", "KIRC/d": "KIRC/d/1.2.3b.dcm", "LUSC/1.1a.dcm": "LUSC/1.1b.dcm"}
    for name, part in (parts | {"scan/v.vms": "scan/0_0.jpg"}).items():
        before = {other: hash_slide(slides / other) for other in list_slide_assignments(tmp_path)}
        with (slides / part).open("ab") as file:
            file.write(b"\0\0")
        assert [other for other in before if hash_slide(slides / other) != before[other]] == [name]


def test_results_and_masks_in_slide_directory_are_not_slides(tmp_path):
    create_files(
        tmp_path, "a.svs", "results/format.json", "results/slides/a-1/overview.jpg", "results-dry-run/format.json"
    )
    create_files(tmp_path, "results-dry-run/slides/a-1/qc_mask.png")
    assert list(list_slide_assignments(tmp_path, SlideSettings(folder="."))) == ["a.svs"]
    create_files(tmp_path, "masks/a.png")
    (tmp_path / "slides.csv").write_text("slide,tissue,tissue_mpp\na.svs,masks/a.png,8\n")
    assert describe_unused_inputs(tmp_path, SlideSettings(folder=".", manifest="slides.csv")) == []


def test_manifest_assigns_patients_and_unused_inputs_are_reported(tmp_path):
    create_files(tmp_path / "slides", "A/1.svs", unicodedata.normalize("NFD", "é.svs"), "forgotten.svs")
    rows = "Slide,patient,Cancer Type,mpp,scanner", "A\\1.svs,007,KIRC,0.25,x", "é.svs,NA,NA,NA,y"
    (tmp_path / "slides.csv").write_text("\n".join(rows), encoding="utf-8")
    first, second = list_slides(tmp_path, MANIFEST)
    assert (first.name, first.patient, first.cancer_type, first.mpp) == ("A\\1.svs", "007", "KIRC", 0.25)
    assert first.path.exists()
    assert second.path.exists()
    assert (second.patient, second.cancer_type, second.mpp) == ("é", None, None)
    unlisted, columns = describe_unused_inputs(tmp_path, MANIFEST)
    assert "not in slides.csv: forgotten.svs." in unlisted
    assert "scanner" in columns
    assert "slides.csv is not used" in describe_unused_inputs(tmp_path, SlideSettings())[0]


def test_bare_name_resolves_unless_another_row_claims_the_file(tmp_path):
    create_files(tmp_path / "slides", "A/1.SVS", "A/2.ome.tif", "A/3.svs", "A/4.svs")
    (tmp_path / "slides.csv").write_text("slide,Patient ID\n1.svs,a\n2,\n3.svs,c\nA/3.svs,d\nB/4.svs,e\n,f\nTotal,\n")
    slides = list_slides(tmp_path, MANIFEST)
    assert {slide.patient: slide.path.relative_to(tmp_path / "slides").as_posix() for slide in slides} == {
        "a": "A/1.SVS",
        "2": "A/2.ome.tif",
        "c": "3.svs",
        "d": "A/3.svs",
        "e": "B/4.svs",
    }
    unlisted, unscanned = describe_unused_inputs(tmp_path, MANIFEST)
    assert "not in slides.csv: A/4.svs." in unlisted
    assert unscanned.endswith("no slide: f.")


def test_settings_define_patient_pattern_and_cancer_type(tmp_path):
    create_files(tmp_path / "slides", "March/P-012 A1.svs", "June/P-012 A1.svs", "June/control.svs")
    assert list_slide_assignments(tmp_path, SlideSettings(patient=r"^P-(\d+)", cancer_type="BRCA")) == {
        "March/P-012 A1.svs": ("012", "BRCA"),
        "June/P-012 A1.svs": ("012", "BRCA"),
        "June/control.svs": ("control", "BRCA"),
    }


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("slide,patinet\na.svs,1", "Did you mean 'patient'"),
        ("slide,mmp\na.svs,1", "Did you mean 'mpp'"),
        ("slide,regions\na.svs,a.xml", "Did you mean 'region'"),
        ("slide,mpp\na.svs,72", r"\(a.svs\): mpp 72 is not between"),
        ("slide,cells\n,a.csv", "`slide` is blank"),
        ("slide,patient\na.svs,1\n./a.svs,2", "listed twice"),
        ("slide\nb.svs\nB.SVS", "listed twice"),
        ("slide\nb", "could be x/b.svs or y/b.ndpi"),
        ("file,patient\na.svs,1", "no column 'slide'.*rename"),
        ("slide,tissue\na.svs,a.png", "requires `tissue_mpp`"),
    ],
)
def test_invalid_manifest_error_names_the_fix(tmp_path, text, message):
    create_files(tmp_path / "slides", "a.svs", "x/b.svs", "y/b.ndpi")
    (tmp_path / "slides.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        list_slides(tmp_path, MANIFEST)
