"""The contents of ``report.html``, for a study of tables and a study of slides."""

import json
import re
import shutil
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import polars as pl
import pytest

from histoatlas_assets.assets.associations import survival
from histoatlas_assets.assets.clusters.site_effects import site_effects
from histoatlas_assets.assets.report import report
from histoatlas_assets.assets.report.context import ReportContext
from histoatlas_assets.assets.report.page import render_report
from histoatlas_assets.incremental.executor import execute_task
from histoatlas_assets.incremental.planner import Plan
from histoatlas_assets.queries.stored_results import build_reading_plan
from histoatlas_assets.reporting import formatting
from histoatlas_assets.study.study import Study
from tests.support.operations import replace_in_file
from tests.support.statistics_cohorts import simulate_patients, simulate_survival
from tests.support.studies import create_imported_study, get_recomputed_tasks, get_record_times, read_result, run_cli

MARKUP = '<img src=x onerror="go()"> & {{ 7*7 }} $\\frac$'
SETTINGS = """
[tables]
clinical = "clinical.csv"
features = "features.csv"
continuous = "scores.csv"
[statistics]
permutations = 199
max_permutations = 1
bootstraps = 47
[clusters]
l1_k = 2
l1_compared_k = []
l2_max_k = 2
starts = 1
subsamples = 3
umap_epochs = 5
[prognosis]
folds = 2
l1_ratios = [1.0]
[classifier]
label = "sex"
positive = "male"
trees = 20
folds = 2
[transport]
label = "sex"
positive = "male"
block = "ready_made"
bootstraps = 100
shuffles = 0
"""


class ReportPage(HTMLParser):
    def __init__(self, study):
        super().__init__()
        self.tags, self.ids, self.urls, self.parts = set(), [], [], []
        self.html = (study / "results" / "report.html").read_text(encoding="utf-8")
        self.feed(self.html)
        self.text = " ".join(" ".join(self.parts).split())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.ids += [value for name, value in attributes if name == "id"]
        self.urls += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.parts.append(data)


def recompute_report(study):
    (study / "results" / "report.html").unlink()
    execute_task(Plan(Study(study)).get_task(report))


@pytest.fixture(scope="module")
def finished_study(tmp_path_factory):
    """A study of tables in which one feature determines survival, and none is associated with the score."""
    study, rng, n = tmp_path_factory.mktemp("report"), np.random.default_rng(0), 120
    signal = rng.normal(size=n)
    days, events = simulate_survival(rng, signal)
    days[:3] = np.nan
    patients = simulate_patients(n).with_columns(cancer_type=pl.lit("A<b>"), os_days=days, os_event=events.astype(int))
    patients.fill_nan(None).write_csv(study / "clinical.csv")
    patient_ids = patients.select("patient")
    patient_ids.with_columns(**{MARKUP: signal, "noise": rng.normal(size=n)}).write_csv(study / "features.csv")
    patient_ids.with_columns(score=rng.normal(size=n)).write_csv(study / "scores.csv")
    (study / "histoatlas.toml").write_text(SETTINGS)
    run_cli("run", study, "--only", "report")
    return study


@pytest.fixture
def study(finished_study, tmp_path):
    return shutil.copytree(finished_study, tmp_path / "a study")


def test_report_shows_findings_and_numbers_at_risk(finished_study):
    page = ReportPage(finished_study)
    test = read_result(finished_study, "associations/cox").filter(feature=MARKUP, model="full").row(0, named=True)
    estimates = (formatting.format_estimate(test[name]) for name in ("effect", "ci_low", "ci_high"))
    assert "Survival 1 finding among 2 questions" in page.text
    assert "{} Overall survival · A<b> {} {} to {}".format(MARKUP, *estimates) in page.text
    assert re.search(r"High 58 .* Low 59 ", page.text)
    assert "None of 2 questions reached q < 0.05" in page.text


def test_report_describes_cohort_clusters_and_skipped_analyses(finished_study):
    page = ReportPage(finished_study)
    assert "features 120 Left out: no overall-survival time or event −3 Patients analysed 117" in page.text
    assert "Not run, because there is no [tables] mutations or categorical" in page.text
    assert "L1-2" in page.text


def test_report_record_has_one_headline_per_analysis(finished_study):
    headlines = Plan(Study(finished_study)).get_task(report).measures["findings"]
    assert headlines[0].startswith(f"Survival: q < 0.05 in 1 of 2 questions. Strongest: {MARKUP} · Overall survival")
    assert headlines[-1] == "Expression and numbers: q < 0.05 in 0 of 2 questions."


def test_report_shows_prediction_estimates(finished_study):
    text = ReportPage(finished_study).text
    for table, names in (
        (
            read_result(finished_study, "prognosis/metrics").filter(status="ok").head(1),
            ("gain", "gain_low", "gain_high"),
        ),
        (read_result(finished_study, "classifier/metrics.parquet"), ("auc", "ci_low", "ci_high")),
        (
            read_result(finished_study, "transport/contrasts.parquet").filter(contrast="gain"),
            ("effect", "ci_low", "ci_high"),
        ),
    ):
        assert table.height
        for row in table[names].rows():
            assert "{} {} to {}".format(*map(formatting.format_estimate, row)) in text
    for used in ("2-fold cross-validation over 1 L1 ratio,", "forest of 20 trees", "100 bootstraps of patients"):
        assert used in text


def test_report_is_self_contained_and_escapes_names(finished_study):
    page = ReportPage(finished_study)
    assert not page.tags & {"script", "img", "iframe"}
    assert all(url.startswith(("#", "data:")) for url in page.urls)
    assert not re.search(r"url\(|@import|https?:", page.html)


def test_chart_references_resolve_to_unique_ids(finished_study):
    page = ReportPage(finished_study)
    assert "use" in page.tags
    assert len(page.ids) == len(set(page.ids))
    assert {url[1:] for url in page.urls if url.startswith("#")} <= set(page.ids)


def test_report_flags_prognosis_model_that_did_not_converge(finished_study, study):
    assert "did not converge" not in ReportPage(finished_study).text
    (record_path,) = (study / "results" / "records" / "prognosis").iterdir()
    record = json.loads(record_path.read_bytes())
    record["measures"]["headline"][0]["converged"] = False
    record_path.write_text(json.dumps(record))
    recompute_report(study)
    assert ReportPage(study).text.count("did not converge") == 1


def test_methods_section_matches_settings(finished_study):
    text = ReportPage(finished_study).text.partition("The study was analysed")[2]
    for used in ("199 permutations", "47 bootstraps", "2 ready-made", "over 3 subsamples", "stage, purity and site"):
        assert used in text
    for unused in ("Mann-Whitney", "GSEA", "slide", "Pooled", "permutation floor"):
        assert unused not in text


def test_report_is_identical_in_another_directory(finished_study, study):
    assert "Nothing to do" in run_cli("run", study)
    recompute_report(study)
    assert ReportPage(study).html == ReportPage(finished_study).html


def test_report_is_recomputed_when_displayed_setting_changes(study):
    before = get_record_times(study)
    replace_in_file(study / "histoatlas.toml", "[clusters]", "[clusters]\numap_neighbors = 7")
    run_cli("run", study)
    assert get_recomputed_tasks(study, before) == {("clusters", "study"), ("report", "study")}
    assert "7 neighbours" in ReportPage(study).text


def test_failed_analysis_is_named_and_stale_results_are_hidden(study, monkeypatch):
    def raise_os_error(context, output_directory):
        raise OSError(f"cannot read {context.study.store.directory / 'cohort'} or /mnt/private/x.bin")

    replace_in_file(study / "histoatlas.toml", "[statistics]", "[statistics]\nph_warn_p = 0.06")
    replace_in_file(study / "histoatlas.toml", "[clusters]", "[clusters]\nmax_site_share = 0.3")
    with monkeypatch.context() as patch:
        for asset in (survival.cox, site_effects):
            patch.setitem(vars(asset), "compute", raise_os_error)
        run_cli("run", study, status=1)
    text = ReportPage(study).text
    assert "Missing: Survival. Cause: cox stopped with OSError: cannot read results/cohort or x.bin." in text
    assert "Missing: Site effects." in text
    assert "Efron" not in text
    assert "Restricted mean survival 1 finding" in text

    run_cli("run", study)
    assert "Missing" not in ReportPage(study).text


def test_unusable_slides_are_listed_without_local_paths(tmp_path):
    study = create_imported_study(tmp_path / "my study", slides=1)
    outside = tmp_path / "Dr Doe’s scans"
    outside.mkdir()
    (outside / "cells.csv").write_text("x_um,y_um,cell_type\n1,1,fibroblst\n")
    with (study / "slides.csv").open("a", encoding="utf-8") as manifest:
        manifest.write(f"{outside}/far.svs,{outside}/cells.csv,imports/mask.png,8\n")
        manifest.write("<i>small.svs,imports/s0.csv,imports/mask.png,1\n")
    run_cli("run", study, status=1)
    page = ReportPage(study)
    assert "Slides 3 Excluded by quality control −1 Could not be processed −1 Patients analysed 1" in page.text
    assert re.search(r"<i>small.svs excluded .* under \[qc\] min_tissue_mm2 = 1 far.svs failed cells.csv", page.text)
    assert "Nuclei were imported from a segmentation made elsewhere on 1 slide." in page.text
    assert not re.search(f"Doe|my study|{tmp_path.name}|Hazard ratio|under ink|median tumour|Unfamiliar", page.html)


def test_report_shows_out_of_domain_tissue_only_if_measured(tmp_path, monkeypatch):
    study = shutil.copytree(Path(__file__).parents[2] / "fixtures" / "format_1" / "slide_study", tmp_path / "study")
    context = ReportContext(build_reading_plan(Study(study)).get_task(report))
    html = render_report(context, {})
    assert "median tumour fraction was under 5%" in html
    assert not re.search("Unfamiliar|training data", html)

    read_table = context.read_table

    def read_table_with_fraction(asset_name, path):
        table = read_table(asset_name, path)
        return table.with_columns(out_of_domain_fraction=0.125) if asset_name == "slide_table" else table

    monkeypatch.setattr(context, "read_table", read_table_with_fraction)
    html = render_report(context, {})
    assert "Unfamiliar to the model, %<small>median 12.5; limit 50<" in html
    assert "over 50% of its tissue unlike the tissue model’s training data" in html
