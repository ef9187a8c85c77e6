"""Precomputed features, the cohort and its checks, the table cache, and table detection by `init`."""

import os

import numpy as np
import polars as pl
import pytest
from PIL import Image

from histoatlas_assets.assets.cohort.patients import cohort, load_cohort
from histoatlas_assets.assets.registry import ASSETS
from histoatlas_assets.errors import InputError
from histoatlas_assets.incremental.executor import execute_task
from histoatlas_assets.incremental.planner import Plan
from histoatlas_assets.orchestration.contracts import CONTRACT_CHECKS, find_contract_violations
from histoatlas_assets.sources.tables.parsing import formats
from histoatlas_assets.study.study import Study
from histoatlas_assets.study.validation import validate_study
from tests.support.studies import create_imported_study, read_result, run_cli
from tests.support.tables import create_study_tables, format_toml, get_error_message, write_and_read_tables


def add_tables(directory, **tables):
    """Add tables to a study's settings: each as text, or as a dict of options with its ``text``."""
    lines = ["[tables]"]
    for kind, table in tables.items():
        options = {"text": table} if isinstance(table, str) else dict(table)
        (directory / f"{kind}.csv").write_text(options.pop("text"))
        lines.append(f"{kind} = {format_toml({'path': f'{kind}.csv', **options})}")
    with (directory / "histoatlas.toml").open("a") as file:
        file.write("\n".join(lines) + "\n")
    return directory


def materialize_cohort(directory, dry_run=False):
    """Execute all tasks up to the cohort without Dagster, and return the cohort task."""
    plan = Plan(Study(directory, dry_run=dry_run))
    validate_study(plan.study)
    for asset in ASSETS[: ASSETS.index(cohort) + 1]:
        for task in plan.list_tasks(asset):
            execute_task(task)
    return plan.get_task(cohort)


def evaluate_checks(task):
    return {check.name: check.evaluate(task) for check in (*cohort.checks, *CONTRACT_CHECKS[cohort])}


@pytest.mark.parametrize(
    "outcome",
    [
        *("os", "OS.time", "os_event", "OSMonths", "pfi_time_1_cr", "DFS_STATUS", "Overall Survival (Months)"),
        *("vital_status", "days_to_death", "last_contact_days_to", "Follow-up years", "time", "event", "recurrence"),
        *("mortality", "distant_metastasis"),
    ],
)
@pytest.mark.parametrize("options", [{}, {"columns": "."}])
def test_outcome_column_is_never_a_feature(tmp_path, outcome, options):
    tables = write_and_read_tables(
        tmp_path, "features", f"patient,cell_death_density,{outcome},mitotic_events\nP1,1,1,2\n", **options
    )
    assert tables.load_features().values.columns == ["patient", "cell_death_density", "mitotic_events"]
    assert f"outcome columns (1): {outcome!r}" in tables.describe_coverage([])[-1]


def test_column_renamed_to_outcome_is_not_a_feature(tmp_path):
    (tmp_path / "all.csv").write_text("patient,Tage,Tod,x\nP1,5,1,2\n")
    clinical = {"path": "all.csv", "rename": {"Tage": "os_days", "Tod": "os_event"}}
    assert create_study_tables(tmp_path, features="all.csv", clinical=clinical).load_features().values.columns == [
        "patient",
        "x",
    ]


def test_id_and_clinical_columns_are_features_only_if_selected(tmp_path):
    text = ",patient,slide_id,age,x,notes\n0,P1,17,50,2,fine\n"
    assert write_and_read_tables(tmp_path, "features", text).load_features().values.columns == ["patient", "x"]
    assert write_and_read_tables(tmp_path, "features", text, columns="^(age|x)$").load_features().values.columns == [
        "patient",
        "age",
        "x",
    ]
    assert "matches none" in get_error_message(tmp_path, "features", text, columns="^DENSITY")


def test_feature_names_merge_only_when_equivalent(tmp_path):
    first, second = "patient,AREA (MM2)_HE,CD8+\nP1,1,2\n", "patient,AREA..MM2._FFPE,CD8-\nP1,3,4\nP2,5,6\n"
    features = write_and_read_tables(tmp_path, "features", first, second).load_features()
    assert features.values.to_dict(as_series=False) == {
        "patient": ["P1", "P2"], "AREA (MM2)_HE": [2, 5], "CD8+": [2, None], "CD8-": [4, 6],
    }  # fmt: skip


def test_merged_features_use_spelling_not_rewritten_by_r(tmp_path):
    (tmp_path / "r.csv").write_text("patient,AREA..T._HE,AREA..S._HE,CD8+,CD8-\nP1,1,2,3,4\n")
    (tmp_path / "b.csv").write_text("patient,CD8-_FFPE,CD8+_FFPE,AREA [T]_FFPE,AREA [S]_FFPE\nP2,8,7,5,6\n")
    tables = create_study_tables(tmp_path, features={"path": ["r.csv", "b.csv"], "columns": r"AREA \[T|CD8"})
    assert tables.load_features().values.to_dict(as_series=False) == {
        "patient": ["P1", "P2"], "AREA [T]_FFPE": [1, 5], "CD8+": [3, 7], "CD8-": [4, 8],
    }  # fmt: skip
    selected_by_raw_name = create_study_tables(tmp_path, features=[{"path": "r.csv", "columns": r"\.\.S"}, "b.csv"])
    assert selected_by_raw_name.load_features().values["AREA [S]_FFPE"].to_list() == [2, 6]
    assert "1 features; it lacks 3 that another table has" in selected_by_raw_name.describe_coverage([])[1]


@pytest.mark.parametrize("kind", ["features", "expression", "mutations", "continuous", "categorical"])
def test_patient_ids_merge_case_insensitively(tmp_path, kind):
    options = {"name": "one"} if kind in ("continuous", "categorical") else {}
    for name, text in (("a.csv", "patient,TP53\np1,1\n"), ("b.csv", "patient,KRAS\nP1,0\n")):
        (tmp_path / name).write_text(text)
    tables = create_study_tables(tmp_path, **{kind: {"path": ["a.csv", "b.csv"], **options}})
    actual = getattr(tables, f"load_{kind}_targets" if options else f"load_{kind}")()
    values = (
        actual.values.drop("patient")
        if kind == "features"
        else (actual[0] if options else actual).align_to_patients(["P1"])
    )
    assert sorted(np.array(values, float).ravel()) == [0, 1]


def test_invalid_log1p_value_and_conflicting_cancer_types_are_rejected(tmp_path):
    assert "'P2': log1p is undefined for -3" in get_error_message(
        tmp_path, "features", "patient,x\nP1,1\nP2,-3\n", log1p=True
    )
    assert "cancer types 'a', 'b'" in get_error_message(tmp_path, "features", "patient,cancer_type,x\nP1,a,1\nP1,b,2\n")


def test_study_of_precomputed_features_needs_no_slides(tmp_path):
    features = """\
sample,cancer_type,x,y
TCGA-AA-0001-01Z-00-DX1,KIRC,1,
TCGA-AA-0001-01Z-00-DX2,KIRC,3,7
TCGA-AA-0001-11A,KIRC,99,99
TCGA-AA-0001-01A-01-TS1,KIRC,99,99
TCGA-BB-0002,,4,
own,PANCAN,5,5
lost,,6,6
"""
    clinical = "patient,cancer_type,os_days,os_event\nTCGA-AA-0001,,0,0\ntcga.bb.0002,LUAD,5,1\nOWN,,5,1\n"
    (tmp_path / "histoatlas.toml").write_text("[cohort]\nwinsorize_percent = 0\n")
    task = materialize_cohort(add_tables(tmp_path, features={"text": features, "log1p": True}, clinical=clinical))
    assert read_result(tmp_path, "features.parquet").rows() == [
        (None, "TCGA-AA-0001", "KIRC", 2, 7),
        (None, "TCGA-BB-0002", "LUAD", 4, None),
        (None, "lost", "ALL", 6, 6),
        (None, "own", "PANCAN", 5, 5),
    ]
    patients, values = load_cohort(task)
    assert patients["cancer_type", "site"].rows() == [("KIRC", "AA"), ("LUAD", "BB"), ("PANCAN (own)", None)]
    np.testing.assert_allclose(values["x"], np.log1p([2, 4, 5]))
    assert read_result(tmp_path, "cohort/raw_features.parquet")["x"].to_list() == [2, 4, 5]
    assert read_result(tmp_path, "cohort/left_out.parquet")["patient"].to_list() == ["lost"]
    assert sorted(task.plan.get_cancer_types().values()) == ["KIRC", "LUAD", "PANCAN", "PANCAN (own)"]
    assert load_cohort(task, "PANCAN (own)").patients.height == 1
    assert all(result.passed for result in evaluate_checks(task).values())


def test_precomputed_features_join_slide_features(tmp_path):
    study = create_imported_study(tmp_path, slides=3, settings="[cohort]\nwinsorize_percent = 0")
    clinical = "patient,cancer_type\ns0,BRCA\ns1,KIRC\ns2,BRCA\n"
    task = materialize_cohort(add_tables(study, features="patient,x\nS0,1\ns1,2\nother,3\n", clinical=clinical))
    table = read_result(study, "features.parquet")
    assert table["slide", "x"].rows() == [("s0.svs", 1), ("s1.svs", 2), ("s2.svs", None), (None, 3)]
    patients, values = load_cohort(task)
    assert patients["patient", "slide"].rows() == [("other", None), ("s0", "s0.svs"), ("s1", None), ("s2", "s2.svs")]
    assert values["x"].to_list() == [3, 1, 2, None]
    density = "intratumoral_lymphocyte_density"
    assert values[density].is_null().to_list() == [True, False, True, False]  # KIRC is outside the models' domain
    assert values[density][1] == pytest.approx(np.log1p(table[density][0]))

    (study / "features.csv").write_text(f"patient,{density}\ns0,1\n")
    with pytest.raises(InputError, match="which is also measured on the slides"):
        validate_study(Study(study))


def test_manifest_site_overrides_barcode_and_unusable_slides_are_counted(tmp_path):
    study = create_imported_study(tmp_path, slides=3)
    ids = [f"TCGA-AA-000{index}" for index in range(3)]
    manifest = pl.read_csv(study / "slides.csv").with_columns(patient=pl.Series(ids), site=pl.lit("Lyon"))
    Image.new("L", (200, 200)).save(study / "imports" / "blank.png")
    manifest[2, "tissue"] = "imports/blank.png"
    manifest.write_csv(study / "slides.csv")
    task = materialize_cohort(add_tables(study, clinical=f"patient,age,site\n{ids[0]},50,\n{ids[1]},60,Oslo\n"))
    assert load_cohort(task).patients["site"].to_list() == ["Lyon", "Oslo"]
    assert "slides all failed or were excluded: 1" in evaluate_checks(task)["has_patients"][1]


def test_dry_run_sample_is_seeded(tmp_path):
    rng = np.random.default_rng(0)
    types = np.repeat(list("abcd"), [400, 300, 100, 50])
    columns = {"patient": [f"P{i}" for i in range(850)], "cancer_type": types, "constant": 1}
    frame = pl.DataFrame(columns | {f"f{i}": rng.normal(size=850).round(2) for i in range(12)})
    add_tables(tmp_path, features=frame.write_csv())
    patients, values = load_cohort(materialize_cohort(tmp_path, dry_run=True))
    assert dict(patients["cancer_type"].value_counts().rows()) == {"a": 200, "b": 200, "c": 100}
    assert (values.width, "constant" in values, (tmp_path / "results").exists()) == (10, False, False)
    frame.reverse().write_csv(tmp_path / "features.csv")
    assert load_cohort(materialize_cohort(tmp_path, dry_run=True)).features.equals(values)
    with (tmp_path / "histoatlas.toml").open("a") as file:
        file.write("[statistics]\nseed = 1\n")
    assert not load_cohort(materialize_cohort(tmp_path, dry_run=True)).patients.equals(patients)


@pytest.mark.parametrize(
    ("tables", "expected_parts"),
    [
        ({"mutations": "patient,TP53\n7,1\n"}, ["mutations.csv", "no patient matches", "'7'", "'007'"]),
        ({"clinical": "patient,os_days,os_event\n007,5,Gone\n"}, ["clinical.csv", "'os_event'", "'Gone'"]),
        ({"categorical": {"text": "", "path": "absent.csv"}}, ["absent.csv", "is missing"]),
        ({"purity": {"text": "", "columns": "("}}, ["not a valid regular expression"]),
    ],
)
def test_invalid_table_stops_run_before_any_write(tmp_path, tables, expected_parts):
    output = run_cli("run", add_tables(tmp_path, features="patient,x\n007,1\n", **tables), status=2)
    assert all(part in " ".join(output.split()) for part in expected_parts)
    assert not (tmp_path / "results").exists()


def test_low_coverage_fails_check_and_appears_in_status(tmp_path):
    add_tables(tmp_path, features="patient,x\nA,1\nB,2\nC,3\n", continuous="patient,y\nA,1\nZ,2\n")
    passed, message = evaluate_checks(materialize_cohort(tmp_path))["join_coverage"]
    assert not passed
    for output in (message, run_cli("status", tmp_path)):
        assert "continuous.csv: matches 1 of 3 patients" in output
        assert "not in the table (2): 'B', 'C'" in output


@pytest.mark.parametrize(
    ("column", "values"),
    [
        ("patient", ["A", "A"]),
        ("stage", ["I", "IIB"]),
        ("purity", [0.5, 80.0]),
        ("os_days", [-1.0, None]),
        ("os_event", [1, 2]),
    ],
)
def test_contract_violation_names_column(tmp_path, column, values):
    clinical = write_and_read_tables(tmp_path, "clinical", "patient,cancer_type,age\nA,x,50\nB,x,\n").clinical
    assert not find_contract_violations(clinical, pl.DataFrame({"x": [1.0, None]}))
    (violation,) = find_contract_violations(clinical.with_columns(pl.Series(column, values)))
    assert column in violation
    assert len(find_contract_violations(clinical, pl.DataFrame({"x": [1.0, np.inf]}))) == 1


def test_large_table_is_cached_by_content(tmp_path, monkeypatch):
    values = np.random.default_rng(0).uniform(1, 9, (2000, 10)).round(4)
    frame = pl.DataFrame(values, [f"P{i}" for i in range(10)]).insert_column(
        0, pl.Series("gene", [f"G{i}" for i in range(2000)])
    )
    frame.write_csv(tmp_path / "a.csv")
    first = create_study_tables(tmp_path, expression="a.csv")
    first.validate_tables(["P1"])
    path = (tmp_path / "a.csv").rename(tmp_path / "b.csv")
    with monkeypatch.context() as patch:
        patch.setattr(formats, "read_rows", None)
        cached = create_study_tables(tmp_path, expression="b.csv")
        assert isinstance(cached.load_expression().values, np.memmap)
        assert cached.load_expression().align_to_patients(["P3"], ["G7"]).item() == pytest.approx(values[7, 3])
        assert cached.get_fingerprint_inputs("expression") == first.get_fingerprint_inputs("expression")

    (stored,) = tmp_path.glob(".cache/tables/*/*.npy")
    stored.unlink()
    assert create_study_tables(tmp_path, expression="b.csv").load_expression().values.shape == (10, 2000)

    times = path.stat()
    path.write_text(path.read_text().replace("\nG7,", "\nH7,"))
    os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))
    edited = create_study_tables(tmp_path, expression="b.csv")
    edited.validate_tables(["P1"])
    assert edited.load_expression().filter_present_names(["G7", "H7"]) == ["H7"]
    assert len(list(tmp_path.glob(".cache/tables/*/*.npy"))) == 1


def test_cache_entry_with_wrong_orientation_is_discarded(tmp_path):
    (tmp_path / "a.csv").write_text("id,P1,P2\n" + "".join(f"protein number {i},1,2\n" for i in range(6000)))
    with pytest.raises(InputError, match='patients = "columns"'):
        create_study_tables(tmp_path, continuous="a.csv").validate_tables(["P1"])
    (tmp_path / "clinical.csv").write_text("patient,age\nP1,50\n")
    assert create_study_tables(tmp_path, continuous="a.csv", clinical="clinical.csv").load_continuous_targets()[
        0
    ].patients == ["P1", "P2"]


def test_table_modified_during_parsing_is_rejected(tmp_path):
    tables = write_and_read_tables(
        tmp_path, "continuous", "patient,x\n" + "".join(f"patient number {i},1\n" for i in range(6000))
    )
    tables.get_fingerprint_inputs("continuous")
    with (tmp_path / "table.csv").open("a") as file:
        file.write("late,2\n")
    with pytest.raises(InputError, match="changed while it was read"):
        tables.load_continuous_targets()


def test_init_detects_table_kinds_from_content(tmp_path):
    texts = {
        "clinical": "Our cohort\nPatient;Age;Sex;OS months;OS event\nP1;50;F;1,5;Dead\n",
        "purity": "patient,purity\nP1,0.5\n",
        "features": "patient,density,area\nP1,1,2\n",
        "expression": "gene,P1\nTP53,1.5\nCD3E,2\n",
        "mutations": "patient,TP53,KRAS\nP1,1,0\n",
        "categorical": "patient,drug\nP1,a\n",
    }
    (tmp_path / "my data").mkdir()
    for number, text in enumerate(texts.values()):
        (tmp_path / "my data" / f'"{number}".csv').write_text(text)
    (tmp_path / "notes.txt").write_text("Ask the registry.\n")
    (tmp_path / "~$lock.xlsx").write_text("")
    output = run_cli("init", tmp_path)
    assert ("not used: notes.txt" in output, "lock" in output) == (True, False)
    study = Study(tmp_path)
    actual = {kind: [spec.path for spec in specs] for kind, specs in study.settings.tables if specs}
    assert actual == {kind: [f'my data/"{number}".csv'] for number, kind in enumerate(texts)}
    validate_study(study)
