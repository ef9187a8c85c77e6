"""The explorer's pages, on a study whose names contain HTML, URL and spreadsheet metacharacters."""

import csv
import html
import io
import json
import os
import re
import shutil
import signal
import subprocess
import sys
from urllib.parse import urlsplit

import httpx
import numpy as np
import polars as pl
import pytest

from histoatlas_assets.cli.view import open_listening_socket
from histoatlas_assets.explorer.association_charts import build_finding_url
from histoatlas_assets.explorer.pages import build_url
from histoatlas_assets.queries.staleness_notice import build_staleness_notice
from histoatlas_assets.reporting import formatting
from histoatlas_core.statistics.inference.findings import select_most_adjusted
from tests.support.browser import (
    click_point,
    create_client,
    download_svg_texts,
    follow_link,
    open_explorer_page,
    wait_for_figures,
)
from tests.support.operations import replace_in_file
from tests.support.segmentation_files import materialize_in_process
from tests.support.special_character_study import (
    FEATURES,
    GENE,
    GROUPING,
    LEVELS,
    SIGNAL,
    SITE,
    SLIDE,
    TYPES,
    build_materialized_study,
)
from tests.support.studies import create_imported_study, read_result, run_cli

VIEWS = ["/", "/associations", "/features", "/clusters", "/genes", "/prognosis", "/classifier", "/transport"]


@pytest.fixture(scope="module")
def finished_study(tmp_path_factory):
    return build_materialized_study(tmp_path_factory.mktemp("explorer"))


@pytest.fixture
def study(finished_study, tmp_path):
    return shutil.copytree(finished_study, tmp_path / "study [1] <u>")


@pytest.fixture(scope="module")
def client(finished_study):
    return create_client(finished_study)


def read_tests(study, analysis):
    return read_result(study, f"associations/{analysis}")


def extract_charts(response):
    return [json.loads(text) for text in re.findall(r'<script type="application/json">(.*?)</script>', response.text)]


def extract_links(response):
    return [html.unescape(link) for link in re.findall(r'href="(/[^"]*)"', response.text)]


def get_marks(figure, kind):
    return [mark for mark in figure["marks"] if mark["kind"] == kind]


def build_finding(analysis, target_set, target, cancer_type=TYPES[0]):
    names = {"cancer_type": cancer_type, "feature": SIGNAL, "target_set": target_set, "target": target}
    return names, build_finding_url(names | {"analysis": analysis, "model": "unadjusted"})


def get_modification_times(study):
    return {path: path.stat().st_mtime_ns for path in study.rglob("*")}


def crawl_links(client, queue):
    """Open the queued URLs and, recursively, one link of each kind. Return the kinds of link."""
    seen = set()
    while queue:
        response = client.get(url := queue.pop())
        assert response.status_code == 200, url
        if "html" in response.headers["content-type"]:
            assert not re.search("<(u|i|b id)[ =>][^<]", response.text), url
        rows = (row for figure in extract_charts(response) if "marks" in figure for row in figure["rows"])
        for link in extract_links(response) + [row["href"] for row in rows if row["href"]]:
            kind = urlsplit(link).path, *re.findall(r"analysis=\w+|target_set=\w+|id=L\d", link)
            if kind not in seen:
                seen.add(kind)
                queue.append(link)
    return seen


def test_all_links_resolve_and_names_are_escaped(study):
    before = get_modification_times(study)
    queue = [*VIEWS, *(build_url("/feature", name=name) for name in FEATURES), build_url("/gene", name=GENE)]
    queue += [
        build_url("/", colour=colour) for colour in ("cluster", "site", *(f"feature:{name}" for name in FEATURES))
    ]
    seen = crawl_links(create_client(study), queue)
    assert {kind[1] for kind in seen if kind[0] == "/finding"} == {
        f"analysis={name}" for name in formatting.ANALYSIS_LABELS
    }
    assert get_modification_times(study) == before


@pytest.mark.parametrize("limit_mm2", [1, 100])
def test_views_render_without_tables_or_usable_slides(tmp_path, limit_mm2):
    materialize_in_process(create_imported_study(tmp_path, settings=f"[qc]\nmin_tissue_mm2 = {limit_mm2}"), "clusters")
    client = create_client(tmp_path)
    crawl_links(client, [*VIEWS])
    assert ("Excluded by quality control</span><b>−2<" in client.get("/").text) == (limit_mm2 == 100)


@pytest.mark.parametrize(
    ("query", "condition"),
    [
        ({"cancer_type": TYPES[1], "model": "full"}, (pl.col("cancer_type") == TYPES[1]) & (pl.col("model") == "full")),
        ({"evidence": "moderate"}, pl.col("evidence").is_in(["strong", "moderate"])),
        ({"evidence": "none"}, pl.col("status") != "ok"),
        ({"q": "<B 50% g<u>1"}, (pl.col("feature") == SIGNAL) & (pl.col("target") == GENE)),
        ({"q": ".*|("}, pl.col("feature") == "a.*|(b"),
    ],
)
def test_table_and_csv_contain_matching_tests(client, finished_study, query, condition):
    expected = read_tests(finished_study, "spearman").filter(condition)
    response = client.get(
        build_url("/associations", analysis="spearman", sort="effect", order="descending", **{"model": "all"} | query)
    )
    assert f"of {expected.height:,} tests" in response.text
    download = client.get(next(link for link in extract_links(response) if link.startswith("/associations.csv")))
    rows = list(csv.DictReader(io.StringIO(download.content.decode("utf-8-sig"))))
    effects = expected["effect"].sort(descending=True, nulls_last=True).to_list()
    assert [float(row["effect"]) if row["effect"] else None for row in rows] == effects
    assert {row["feature"] for row in rows} == {name.replace("=1+1", "'=1+1") for name in expected["feature"]}


def test_explorer_and_report_count_findings_with_configured_alpha(study):
    replace_in_file(study / "histoatlas.toml", "[statistics]", "[statistics]\nalpha = 0.3")
    materialize_in_process(study, "report")
    client, report = create_client(study), (study / "results" / "report.html").read_text(encoding="utf-8")
    most_adjusted = select_most_adjusted(read_tests(study, "spearman").lazy()).collect()
    findings = most_adjusted.filter(pl.col("q_value") < 0.3)
    assert (findings["q_value"] > 0.05).any()
    for page in (client.get("/").text, report):
        assert f"{findings.height} findings among {most_adjusted.height} questions" in page
    total = re.search(r"<dd>(\d+)</dd><dt>findings", report)[1]
    assert f"<dt>Findings</dt><dd>{total}</dd>" in client.get("/").text
    for evidence, tests in (("", most_adjusted), ("found", findings)):
        download = pl.read_csv(
            client.get(build_url("/associations.csv", analysis="spearman", evidence=evidence)).content
        )
        assert sorted(download["q_value"].drop_nulls()) == sorted(tests["q_value"])
    expected = findings.filter(target=GENE, target_set="expression", cancer_type="PANCAN").height
    assert (
        f"With its expression: {formatting.format_count(expected, 'finding')} among 4"
        in client.get(build_url("/gene", name=GENE)).text
    )


def test_dry_run_results_are_opt_in_and_labelled(study):
    (study / "results").rename(study / "results-dry-run")
    assert "histoatlas view STUDY --dry-run" in create_client(study).get("/").text
    assert re.search(">Dry run<.*<b>159<", create_client(study, dry_run=True).get("/").text, re.S)


def test_pagination_lists_each_test_once(client, finished_study):
    links, url = [], build_url("/associations", analysis="cox", model="all", sort="model")
    while url:
        response = client.get(url)
        links += [link for link in extract_links(response) if link.startswith("/finding")]
        url = "".join(map(html.unescape, re.findall(r'rel="next" href="([^"]*)"', response.text)))
    assert len(links) == len(set(links)) == read_tests(finished_study, "cox").height


def test_invalid_query_parameters_fall_back_to_defaults(client):
    for page in ("0", "-1", "x", "9" * 5000):
        assert (
            client.get(build_url("/associations", page=page, sort="?", evidence="?", analysis="?")).status_code == 200
        )


@pytest.mark.parametrize("cancer_type", [TYPES[0], "PANCAN"])
def test_survival_chart_matches_stored_curves_and_numbers_at_risk(client, finished_study, cancer_type):
    names, url = build_finding("cox", "survival", "os", cancer_type)
    (figure,) = extract_charts(client.get(url))
    stored = read_result(finished_study, "kaplan_meier")
    curves = stored.filter(cancer_type=cancer_type, feature=SIGNAL, split="median").sort("group", descending=True)
    for curve, line, row in zip(curves.to_dicts(), get_marks(figure, "steps"), figure["risk_table"], strict=True):
        assert row["label"].lower() == curve["group"]
        assert line["y"][1:] == pytest.approx(curve["survival"])
        days = np.repeat(curve["time_days"], np.add(curve["events"], curve["censored"]))
        assert row["counts"] == [str((days >= year * 365.25).sum()) for year in figure["x"]["ticks"]]
    for test in read_tests(finished_study, "cox").filter(**names).to_dicts():
        assert formatting.format_interval(test["ci_low"], test["ci_high"]) in client.get(url).text


def test_scatter_plot_shows_input_table_values(client, finished_study):
    clinical, features, expression = (
        pl.read_csv(finished_study / f"{name}.csv") for name in ("clinical", "features", "expression")
    )
    members = (clinical["cancer_type"] == TYPES[0]) & clinical["os_days"].is_not_null()
    (points,) = extract_charts(client.get(build_finding("spearman", "expression", GENE)[1]))[0]["marks"]
    assert points["x"] == pytest.approx(features[:, 1].filter(members).to_list(), rel=1e-5)
    assert points["y"] == pytest.approx(expression[GENE].filter(members).to_list(), rel=1e-5)


def test_box_plot_shows_input_table_values(client, finished_study):
    clinical, features, groups = (
        pl.read_csv(finished_study / f"{name}.csv") for name in ("clinical", "features", "categorical")
    )
    members = (clinical["cancer_type"] == TYPES[0]) & clinical["os_days"].is_not_null()
    (boxes,) = extract_charts(client.get(build_finding("categorical", "categorical", GROUPING)[1]))
    assert sorted(row["label"] for row in boxes["rows"]) == sorted(LEVELS)
    for row, points in zip(boxes["rows"], get_marks(boxes, "points"), strict=True):
        expected = features[:, 1].filter(members & (groups[:, 1] == row["label"]))
        assert points["x"] == pytest.approx(expected.to_list(), rel=1e-5)


def test_overview_lists_excluded_patients(client):
    assert re.search(r"No overall-survival time or event</span><b>−1<.*?p00000.*?<b>159<", client.get("/").text, re.S)
    assert "p00000" in client.get("/left-out.csv").text


def test_second_slide_of_patient_is_listed_as_unused(tmp_path):
    manifest = create_imported_study(tmp_path) / "slides.csv"
    pl.read_csv(manifest).with_columns(patient=pl.lit("one")).write_csv(manifest)
    materialize_in_process(tmp_path, "clusters")
    ((slide, reason),) = read_result(tmp_path, "cohort/left_out.parquet")["slide", "reason"].rows()
    response = create_client(tmp_path).get("/slides?status=out")
    assert re.search(f"Not used.*{slide}.*{formatting.to_sentence_case(reason)}.*of 1 slide<", response.text, re.S)
    (link,) = (link for link in extract_links(response) if link.startswith("/slide/"))
    assert re.search(
        f'value="tissue".*left out of the statistics: {reason}', create_client(tmp_path).get(link).text, re.S
    )


@pytest.mark.parametrize("method", ["classifier", "transport"])
def test_roc_curve_areas_match_stored_metrics(client, finished_study, method):
    curves = next(
        figure for figure in extract_charts(client.get(f"/{method}")) if figure["x"]["label"].startswith("False")
    )
    metrics = read_result(finished_study, f"{method}/metrics.parquet")
    areas = [np.trapezoid(line["y"], line["x"]) for line in get_marks(curves, "line")[1:]]
    assert areas == pytest.approx(metrics.filter(split=metrics["split"][-1])["auc"].to_list(), abs=0.01)


def test_empty_study_pages_show_run_command(tmp_path):
    client = create_client(tmp_path)
    for view in VIEWS:
        assert "<code>histoatlas run STUDY" in client.get(view).raise_for_status().text
    for view in ("/finding", "/feature?name=x", "/gene?name=x", "/nowhere"):
        response = client.get(view)
        assert response.status_code == 404
        assert 'class="empty"' in response.text
    assert not any(tmp_path.iterdir())


def test_views_tolerate_any_single_missing_result(study):
    views = [
        "/",
        build_url("/feature", name=SIGNAL),
        "/cluster?id=L1-1",
        build_finding("spearman", "expression", GENE)[1],
    ]
    results = study / "results"
    for name in ("cohort", "targets", "clusters.parquet", "associations", "feature_definitions.parquet"):
        (results / name).rename(study / "moved")
        client = create_client(study)
        assert {client.get(view).status_code for view in views} <= {200, 404}
        (study / "moved").rename(results / name)


def test_damaged_result_is_named_in_page_and_notice(study):
    (study / "results" / "clusters.parquet").write_text("truncated")
    assert "clusters.parquet" in build_staleness_notice(study)
    assert "clusters.parquet" in create_client(study).get("/").text


def test_server_accepts_only_get_requests_to_loopback_host(client):
    assert client.get("/", headers={"Host": "localhost:8050"}).status_code == 200
    for host in ("other.example", "localhost.other.example", ""):
        assert client.get("/", headers={"Host": host}).status_code == 400
    assert client.post("/").status_code == 405
    for path in ("/histoatlas.toml", "/results/slides.parquet", "/static/%2e%2e/server.py"):
        assert client.get(path).status_code == 404
    policy = client.get("/").headers["content-security-policy"]
    assert "default-src 'none'" in policy
    assert "unsafe" not in policy


def test_staleness_notice_detects_changes_without_writing(study, monkeypatch):
    monkeypatch.setattr("histoatlas_assets.study.tables.MIN_CACHED_BYTES", 0)
    before = get_modification_times(study)
    assert build_staleness_notice(study) == ""  # a result that was never computed, such as the report, is not stale
    assert get_modification_times(study) == before
    settings = study / "histoatlas.toml"
    settings.write_text(settings.read_text().replace("[statistics]", "[statistics]\nph_warn_p = 0.04"))
    assert re.search("out of date: cox, .*ph_warn_p", build_staleness_notice(study))
    (study / "clinical.csv").unlink()
    assert re.search("input cannot be read.*clinical.csv", build_staleness_notice(study))


def test_view_rejects_missing_directory_and_busy_port(tmp_path):
    assert "not a directory" in run_cli("view", tmp_path / "absent", status=2)
    with open_listening_socket(0) as listener:
        assert "--port" in run_cli("view", tmp_path, "--port", listener.getsockname()[1], status=2)


def test_view_serves_on_loopback_until_interrupted(tmp_path):
    command = [sys.executable, "-m", "histoatlas_assets", "view", tmp_path, "--port", "0"]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, process_group=0
    ) as server:
        try:
            url = server.stdout.readline().split()[1]
            assert urlsplit(url).hostname == "127.0.0.1"
            assert "no results yet" in httpx.get(url, trust_env=False, timeout=60).text
        finally:
            os.killpg(server.pid, signal.SIGINT)  # as Ctrl-C does
        assert (server.stdout.read(), server.wait()) == ("", 0)


def test_prognosis_page_flags_models_that_did_not_converge(study):
    assert "did not converge" not in create_client(study).get("/prognosis").text
    first, *others = sorted((study / "results" / "prognosis" / "metrics").iterdir())
    metrics = pl.read_parquet(first, glob=False).with_columns(converged=False)
    metrics.write_parquet(first)
    for path in others:  # as written by a release that had no such column
        pl.read_parquet(path, glob=False).drop("converged").write_parquet(path)
    client = create_client(study)
    for cancer_type in TYPES:
        text = client.get(build_url("/prognosis", cancer_type=cancer_type)).text
        assert ("did not converge" in text) == (cancer_type == metrics["cancer_type"][0])


@pytest.fixture(scope="module")
def browser_study(finished_study, tmp_path_factory):
    return shutil.copytree(finished_study, tmp_path_factory.mktemp("browser") / "study [1] <u>")


@pytest.fixture(scope="module")
def page(browser_study):
    with open_explorer_page(browser_study) as page:
        yield page


def test_browser_embedding_has_legend_tooltips_and_links(page):
    page.goto("/?colour=site")
    assert SITE in download_svg_texts(wait_for_figures(page), "Map of the patients")
    assert click_point(page, ".map").startswith("p00")


def test_browser_keeps_search_and_sort_order_in_url(page):
    page.goto("/associations?cancer_type=PANCAN")
    wait_for_figures(page).fill("[name=q]", "50% g<u>1 expression")
    page.wait_for_url(re.compile("expression"))
    page.get_by_role("link", name="Effect (interval)").click()
    page.wait_for_url(re.compile("sort=effect"))
    page.reload()
    assert wait_for_figures(page).input_value("[name=q]") == "50% g<u>1 expression"
    assert click_point(page, "figure").startswith(f"{SIGNAL}\n{GENE} expression")
    assert not page.locator("#bold, u").count()
    assert SLIDE in follow_link(page, "#extremes h3:text('Highest') + div a").title()


@pytest.mark.parametrize("width_px", [1360, 480])
def test_downloaded_svg_keeps_each_label_as_one_string_when_it_wraps(page, width_px):
    original_size = page.viewport_size
    page.set_viewport_size({"width": width_px, "height": 900})
    page.goto(build_finding("spearman", "expression", GENE, "PANCAN")[1])
    texts = download_svg_texts(wait_for_figures(page), "The patients")
    page.set_viewport_size(original_size)
    assert {SIGNAL, f"{GENE} expression", f"{SIGNAL} and {GENE} expression: The patients"} <= set(texts)


def test_browser_draws_every_chart(page):
    for view in ("/cluster?id=L1-1", build_url("/gene", name=GENE), "/prognosis", "/classifier", "/transport"):
        page.goto(view)
        assert wait_for_figures(page).locator(".plot svg").count() == page.locator(".plot").count() > 1


def test_open_page_refreshes_when_results_change(page, browser_study):
    page.goto(build_finding("cox", "survival", "os", "PANCAN")[1])
    patients = page.locator(".stat", has_text="Patients").locator("dd").first
    assert (patients.inner_text(), page.locator("#notice").is_hidden()) == ("159", True)
    clinical = pl.read_csv(browser_study / "clinical.csv", glob=False)
    clinical.with_columns(clinical["os_days"].scatter(1, None)).write_csv(browser_study / "clinical.csv")
    page.get_by_text("out of date").wait_for()
    materialize_in_process(browser_study, "cox")
    patients.get_by_text("158").wait_for()
