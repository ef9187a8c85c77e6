import subprocess
import sys

import polars as pl
import pytest

from histoatlas_assets.demo.study import PLANTED_FEATURE, PLANTED_HAZARD_RATIO
from tests.support.browser import click_point, download_svg_texts, follow_link, open_explorer_page, wait_for_figures
from tests.support.studies import get_recomputed_tasks, get_record_times, read_result, run_cli


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    study = tmp_path_factory.mktemp("demo")
    process = subprocess.run([sys.executable, "-m", "histoatlas_assets", "demo", study], capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr
    assert "synthetic" in process.stdout
    return study


def test_demo_recovers_planted_association(study):
    assert read_result(study, "slides.parquet")["status"].to_list() == ["ok"] * 80
    planted = read_result(study, "associations/cox/**/*.parquet").filter(
        feature=PLANTED_FEATURE, target="os", model="minimal"
    )
    assert sorted(planted["cancer_type"]) == ["PANCAN", "SYNTH_A", "SYNTH_B"]
    assert (planted["ci_high"] < 1).all()
    pooled = planted.row(by_predicate=pl.col("cancer_type") == "PANCAN", named=True)
    assert pooled["q_value"] < 0.01
    assert pooled["ci_low"] < PLANTED_HAZARD_RATIO < pooled["ci_high"]


def test_second_demo_recomputes_nothing(study):
    before = get_record_times(study)
    assert "Recovered" in run_cli("demo", study)
    assert get_recomputed_tasks(study, before) == set()


def test_explorer_links_strongest_finding_to_slide(study):
    features = read_result(study, "features.parquet")
    with open_explorer_page(study) as page:
        page.goto("/")
        patient = click_point(wait_for_figures(page), ".map").splitlines()[0]
        assert features.filter(patient=patient)["slide"].item() in page.title()
        page.go_back()
        follow_link(page, ".findings a:has-text('Intratumoral lymphocyte density'):has-text('survival')")
        page.select_option("[name=split]", "quartile")
        page.wait_for_url("**split=quartile*")
        assert {"At risk", "Q4, highest", "20"} <= set(
            download_svg_texts(wait_for_figures(page), "Kaplan-Meier curves")
        )
        follow_link(page, "#extremes h3:text('Highest') + div a")
        assert features.sort(PLANTED_FEATURE)["slide"][-1] in page.title()
        page.wait_for_selector(".leaflet-tile-loaded")


def test_demo_rejects_non_empty_directory(tmp_path):
    (tmp_path / "clinical.csv").write_text("mine")
    assert "not empty" in run_cli("demo", tmp_path, status=2)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]
