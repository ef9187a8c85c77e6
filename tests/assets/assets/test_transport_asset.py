"""The transport asset, on tables, patches and slides."""

import hashlib
import json
import shutil

import numpy as np
import polars as pl
import pytest
from PIL import Image

from histoatlas_assets.assets.prediction.transport import transport
from histoatlas_assets.assets.prediction.transport_samples import load_samples
from histoatlas_assets.demo.pyramid import write_pyramid
from histoatlas_assets.errors import InputError
from histoatlas_assets.incremental.planner import Plan
from histoatlas_assets.sources.patches import PatchDataset
from histoatlas_assets.study.study import Study
from histoatlas_assets.study.validation import validate_study
from histoatlas_core.features import structural_axes
from histoatlas_core.features.structural.definitions import AXES
from histoatlas_core.imaging.stains.macenko import normalise
from histoatlas_core.imaging.synthetic import MPP, Morphology, generate_section, render_stains
from tests.support.in_process_runner import update_asset
from tests.support.simulated_sites import simulate_patients
from tests.support.studies import build_disc_mask, get_recomputed_tasks, get_record_times, read_result, run_cli

FAST_SETTINGS = "bootstraps = 500\nshuffles = 1\n"


def run_transport(directory, settings):
    return update_asset(directory, "transport", settings).get_task(transport)


@pytest.fixture
def tables(tmp_path):
    """Precomputed features: the b columns predict the label at any site, and the n columns identify only the site."""
    samples, features = simulate_patients(0, confounded=True, fields=1)
    features[::2].with_columns(patient="P" + samples["patient"][::2]).write_csv(tmp_path / "features.csv")
    grade = pl.when("label").then(pl.lit("G3")).otherwise(pl.format("G{}", pl.int_range(pl.len()) % 2 + 1))
    samples[::2].select(patient="P" + pl.col("patient"), site="site", grade=grade).write_csv(tmp_path / "clinical.csv")
    return tmp_path


TABLES = f"""[tables]
features = "features.csv"
clinical = "clinical.csv"
[transport]
label = "grade"
positive = "g3"
negative = ["G1", "G2"]
blocks = {{ real = "^b", local = "^n" }}
{FAST_SETTINGS}"""


def test_precomputed_blocks_and_rule_registry(tables):
    first = run_transport(tables, TABLES + 'block = "real"').measures
    assert (first["passed"], first["survives_site"], first["amendments"], first["units"]) == (True, True, 0, 200)
    rule = (tables / first["rule_file"]).read_bytes()
    assert hashlib.sha256(rule).hexdigest() == first["rule_sha256"] in first["summary"]
    assert json.loads(rule)["min_gain"] == 0.03

    before = get_record_times(tables)
    run_transport(tables, TABLES + 'block = ["real"]  # the same rule\nmin_gain = 0.03')
    assert not get_recomputed_tasks(tables, before)

    shutil.rmtree(tables / "results")
    second = run_transport(tables, TABLES + 'block = "local"').measures
    assert (second["passed"], second["survives_site"], second["amended_after_results"]) == (True, False, True)
    assert "amended 1 time after results had been seen" in second["summary"]
    assert read_result(tables, "transport/amendments.parquet")["changes"].to_list() == [
        "",
        'block: ["real"] to ["local"]',
    ]

    (tables / first["rule_file"]).write_bytes(rule.replace(b"0.03", b"0.01"))
    with pytest.raises(InputError, match="has changed since it was registered"):
        validate_study(Study(tables))


def test_survival_data_is_optional_and_leaking_feature_is_dropped(tables):
    clinical, features = (pl.read_csv(tables / f"{name}.csv") for name in ("clinical", "features"))
    has_follow_up = pl.when(pl.int_range(200) < 50)
    clinical = clinical.with_columns(os_days=has_follow_up.then(90), os_event=has_follow_up.then(1))
    clinical.with_columns(redacted=pl.int_range(200) == 7).write_csv(tables / "clinical.csv")
    features.with_columns(n_twin=3 + (clinical["grade"] == "G3").cast(int)).write_csv(tables / "features.csv")
    outcome = run_transport(tables, TABLES + 'block = "local"').measures
    assert (outcome["units"], outcome["survives_site"]) == (199, False)
    assert "restate the label: 'n_twin'" in outcome["summary"]


def test_rule_is_registered_before_fitting(tables, monkeypatch):
    monkeypatch.setattr("histoatlas_core.prediction.transport.analysis.predict_held_out_scores", None)
    with pytest.raises(TypeError):
        run_transport(tables, TABLES + 'block = "real"')
    monkeypatch.undo()
    outcome = run_transport(tables, TABLES + 'block = "real"\nmin_gain = 0.05').measures
    assert (outcome["amendments"], outcome["amended_after_results"]) == (1, False)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('block = "real"', "", "needs slides, and 'structural'"),
        ('block = "real"', 'block = "reel"', "there is no block 'reel'"),
        ('block = "real"', 'block = "real"\nbaseline = "ready_made"', "already contains all its columns"),
        ('"^n"', '"^z"', "matches no feature"),
        ('"^n"', '"["', "is not a valid regular expression"),
        ('"g3"', '"G4"', "positive has 'G4'"),
        ('negative = ["G1", "G2"]', "", "needs two classes"),
        ('"G2"]', '"G3"]', "'G3' as both"),
        ('block = "real"', 'block = "real"\ncancer_types = "LUAD"', "Choose from 'ALL'"),
        ('"grade"', '"grde"', "Did you mean 'grade'"),
    ],
)
def test_invalid_settings_write_nothing(tables, old, new, message):
    with pytest.raises(InputError, match=message):
        run_transport(tables, (TABLES + 'block = "real"').replace(old, new))
    assert not {"results", "transport-rules"} & {path.name for path in tables.iterdir()}


def test_patch_only_study(tmp_path):
    """Both classes have the same pixels. Only their arrangement differs, which colour features ignore."""
    rng, rows = np.random.default_rng(0), []
    for slide, number in np.ndindex(6, 10):
        kind = ("fine", "coarse")[number % 2]
        dots = np.kron(rng.permutation(64).reshape(8, 8) < 20, np.ones((4, 4)))
        rgb = render_stains(0.1 + dots, 1.1 - dots, rng)
        rgb = rng.permutation(rgb.reshape(-1, 3)).reshape(rgb.shape) if kind == "fine" else rgb
        (path := tmp_path / "patches" / kind / f"s{slide}" / f"{number}.png").parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(rgb if slide or number else np.full_like(rgb, 255)).save(path)
        rows.append((f"{kind}\\s{slide}\\{number}.png", kind, f"s{slide}", slide % 2, number, 0))
    directory_rows = PatchDataset(tmp_path / "patches", "label").rows
    index = pl.DataFrame(rows, ["File", "Label", "Slide ID", "Hospital", "x", "y"], orient="row")
    index.write_csv(tmp_path / "patches" / "index.csv", separator=";")
    assert PatchDataset(tmp_path / "patches", "label").rows[:, :4].equals(directory_rows[:, :4])

    (tmp_path / "histoatlas.toml").write_text(f'[transport]\npatches = "patches"\npositive = "fine"\n{FAST_SETTINGS}')
    run_cli("run", tmp_path, "--only", "transport")
    outcome = json.loads((tmp_path / "results" / "transport" / "verdict.json").read_text())
    assert (outcome["unit"], outcome["samples"], outcome["dropped"], outcome["splits_not_run"]) == ("slide", 59, 1, {})
    areas = dict(
        read_result(tmp_path, "transport/metrics.parquet").filter(split="site")["representation", "auc"].iter_rows()
    )
    assert areas["structural"] == areas["texture"] == 1
    assert areas["colour"] < 0.75


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("file,label\na.png,x\n", "gives no `slide` or `patient`"),
        ("file,label,slide\na.png,x,1\na.png,y,2\n", "twice"),
        ("file,label,slide,patient\na.png,x,1,A\nb.png,y,1,B\n", "more than one patient"),
        ("file,label,slide,site\na.png,x,1,A\nb.png,y,1,B\n", "more than one site"),
        ("file,label,slide\na.png,x,1\nc.png,y,1\n", "c.png, which cannot be read"),
        ("file,label,slide\na.png,x,1\nb.png,y,1\n", "a.png cannot be read as an image"),
    ],
)
def test_invalid_patch_table_is_reported(tmp_path, table, message):
    for name, text in (("a.png", "a"), ("b.png", "b"), ("index.csv", table)):
        (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=message):
        run_transport(tmp_path, '[transport]\npatches = "."\npositive = "x"')


def test_patch_table_with_decimal_commas(tmp_path):
    (tmp_path / "index.csv").write_text(
        "file;label;patient;site;x;y\na.png;x;P1;Kiel;10,5;2.000\nb.png;y;p1;KIEL;7,25;30\n"
    )
    rows = PatchDataset(tmp_path, "label").rows["patient", "site", "x", "y"].rows()
    assert rows == [("P1", "Kiel", 10.5, 2000), ("P1", "Kiel", 7.25, 30)]


def test_structural_fields_of_slides_are_transport_samples(tmp_path):
    rgb = generate_section(320, Morphology(), np.random.default_rng(0)).rgb
    middle = rgb[len(rgb) // 10 : -len(rgb) // 10, len(rgb) // 10 : -len(rgb) // 10]
    wide = np.hstack([middle, middle[::-1]])
    for name, pixels in (("a", wide), ("b", wide[:, ::-1]), ("small", middle)):
        write_pyramid(tmp_path / "slides" / f"{name}.tiff", np.ascontiguousarray(pixels), MPP)
    Image.fromarray(build_disc_mask(512, 100)).save(tmp_path / "mask.png")
    (tmp_path / "cells.csv").write_text("x_um,y_um,cell_type\n100,100,tumor\n")
    rows = (
        f"{slide}.tiff,{patient},cells.csv,mask.png,8"
        for slide, patient in zip(("a", "b", "small", "none"), "PPQR", strict=True)
    )
    (tmp_path / "slides.csv").write_text("\n".join(["slide,patient,cells,tissue,tissue_mpp", *rows]))
    (tmp_path / "clinical.csv").write_text("patient,grade\nP,high\nQ,low\nR,low\n")
    settings = """[slides]\nmanifest = "slides.csv"\n[qc]\nmin_tissue_mm2 = 0.01\nartefacts = false
        [features]\nfamilies = ["histomics", "structural"]\n[structural]\nmin_fields = 2
        [tables]\nclinical = "clinical.csv"\n[transport]\nlabel = "grade"\npositive = "high"\n"""
    with pytest.raises(InputError, match="4 of 6 samples have every block"):
        run_transport(tmp_path, settings)

    features, key = read_result(tmp_path, "features.parquet"), read_result(tmp_path, "slides.parquet")["key"][0]
    fields = read_result(tmp_path, f"slides/{key}/fields.parquet").sort("x_um")
    assert fields["x_um", "y_um"].rows() == [(128, 128), (384, 128)]
    assert features.select(AXES).row(0) == pytest.approx(fields.select(AXES).mean().row(0))
    expected_axes = structural_axes(normalise(np.asarray(Image.fromarray(middle).resize((512, 512), Image.BOX))))
    assert fields["g2_V", "sci"].row(0) == pytest.approx((expected_axes["g2_V"], expected_axes["sci"]), rel=0.02)
    assert dict(
        read_result(tmp_path, "null_features.parquet").filter(feature="sci")["slide", "reason"].iter_rows()
    ) == {
        "small.tiff": "1 usable fields, under [structural] min_fields = 2",
        "none.tiff": "the slide has no image",
    }

    (tmp_path / "histoatlas.toml").write_text(settings + 'block = "histomics"')
    samples, values = load_samples(Plan(Study(tmp_path)).get_task(transport))
    assert samples["slide", "label"].rows() == [
        ("a.tiff", True),
        ("b.tiff", True),
        ("small.tiff", False),
        ("none.tiff", False),
    ]
    assert values["lbp_9_1px"][0] == pytest.approx(fields["lbp_9_1px"].mean())
