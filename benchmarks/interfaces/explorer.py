"""Time `histoatlas view`: its start, every kind of page that a study has, the tiles of a slide, and its memory.

    python -m benchmarks.interfaces.explorer [STUDY]

A page is timed in headless Chromium, which must be on PATH, from the request until its figures and the pictures in
view are painted: on the first visit and again. Tiles are those of the slide with the most nuclei, each at a random
nucleus. Without a STUDY, two are simulated: the results of 9,028 patients in 24 cancer types, and one large slide.
"""

import argparse
import json
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import numpy as np
import polars as pl
import psutil
from playwright.sync_api import sync_playwright

from benchmarks.support.timing import CLI_COMMAND, measure_resources
from histoatlas_assets.explorer.association_charts import build_finding_url
from histoatlas_assets.explorer.pages import build_url

WAIT_FOR_PAINT_SCRIPT = """async () => {
    const inView = [...document.images].filter((image) => image.getBoundingClientRect().top < innerHeight);
    await Promise.allSettled(inView.map((image) => image.decode()));
    await new Promise((done) => requestAnimationFrame(() => setTimeout(done)));
    return performance.now() / 1000;
}"""
OFFLINE_ARGUMENTS = [
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
TILES_PER_ZOOM = 8
FIRST_PAGE_DELAY_S = 3
"""The time that a user spends on the first page, during which the server warms its slide caches."""


def find_largest_slide(results: Path) -> str | None:
    slides = pl.read_parquet(results / "slides.parquet", glob=False).filter(pl.col("n_cells") > 0)
    return slides.sort("n_cells")["key"].last()


def iter_page_urls(results: Path) -> Iterator[tuple[str, str]]:
    """Yield the name and URL of each kind of page that has content. A finding is the test with the most patients."""
    yield "Overview", "/"
    for directory in sorted(results.glob("associations/*")):
        if not (files := sorted(directory.glob("*.parquet"))):
            continue
        analysis, tests = (
            directory.name,
            pl.concat((pl.scan_parquet(f, glob=False) for f in files), how="diagonal_relaxed"),
        )
        yield f"Associations, {analysis}", build_url("/associations", analysis=analysis)
        for test in tests.filter(status="ok").top_k(1, by="n").collect().to_dicts():
            yield f"Finding, {analysis}", build_finding_url({"group": None} | test | {"analysis": analysis})
            if analysis == "spearman":
                yield "Associations, searched", build_url("/associations", q=test["target"], evidence="suggestive")
                yield "Associations, sorted", build_url("/associations", analysis=analysis, model="all", sort="feature")
        if analysis in ("spearman", "categorical"):
            for gene in (
                tests.filter(pl.col("target_set").is_in(["expression", "mutations"])).first().collect()["target"]
            ):
                yield "Genes", "/genes"
                yield "Gene", build_url("/gene", name=gene)
    if (features := results / "cohort" / "raw_features.parquet").exists():
        for name in list(pl.read_parquet_schema(features))[1:2]:
            yield "Features", "/features"
            yield "Feature", build_url("/feature", name=name)
            yield "Overview, by a feature", build_url("/", colour=f"feature:{name}")
    if (summary := results / "cluster_summary.parquet").exists():
        for row in pl.read_parquet(summary, glob=False).head(1).to_dicts():
            yield "Clusters", "/clusters"
            yield "Cluster", build_url("/cluster", id="{level}-{cluster}".format(**row), cancer_type=row["cancer_type"])
    yield from (
        (name.title(), f"/{name}") for name in ("prognosis", "classifier", "transport") if (results / name).exists()
    )
    yield "Slides", "/slides"
    if key := find_largest_slide(results):
        yield "Slides, with their tissue maps", "/slides?layer=tissue"
        yield "Slide", f"/slide/{key}"


def get_cpu_seconds() -> float:
    """Return the CPU time of the server and the browser, including their child processes."""
    seconds = 0.0
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            seconds += sum(process.cpu_times()[:4])
    return seconds


def time_request_ms(client: httpx.Client, url: str) -> float:
    return 1000 * client.get(url).raise_for_status().elapsed.total_seconds()


@contextmanager
def serve_study(study: Path) -> Iterator[httpx.Client]:
    """Start a server, request its first page, and yield a client for it."""
    started = time.perf_counter()
    with subprocess.Popen([*CLI_COMMAND, "view", study, "--port", "0"], stdout=subprocess.PIPE, text=True) as server:
        try:
            with measure_resources(server.pid) as measured:
                if not (first_line := server.stdout.readline()):
                    sys.exit("histoatlas view failed")
                ready = time.perf_counter() - started
                with httpx.Client(base_url=first_line.split()[1], trust_env=False, timeout=600) as client:
                    client.get("/").raise_for_status()
                    first, cpu = time.perf_counter() - started, sum(psutil.Process(server.pid).cpu_times()[:2])
                    print(f"Ready after {ready:.2f} s; the first page after {first:.2f} s, or {cpu:.2f} s of CPU")
                    time.sleep(FIRST_PAGE_DELAY_S)
                    yield client
            print(f"Peak memory of the server and its children: {measured.peak_gb:.2f} GB")
        finally:
            server.terminate()


def time_pages(client: httpx.Client, urls: dict[str, str]) -> None:
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=OFFLINE_ARGUMENTS)
        page, seconds = browser.new_page(base_url=str(client.base_url), viewport={"width": 1440, "height": 900}), []
        page.goto("/static/logo.svg")
        print(f"{'page':36}{'first, s':>10}{'CPU':>8}{'again, s':>10}{'CPU':>8}")
        for name, url in urls.items():
            row = []
            for _ in range(2):
                before = get_cpu_seconds()
                if not page.goto(url, wait_until="domcontentloaded", timeout=0).ok:
                    sys.exit(f"{url} failed")
                row += [page.evaluate(WAIT_FOR_PAINT_SCRIPT), get_cpu_seconds() - before]
            print("{:36}{:10.2f}{:8.2f}{:10.2f}{:8.2f}".format(name, *row))
            seconds += row[::2]
        print(f"Of {len(urls)} pages, the median takes {np.median(seconds):.2f} s, the slowest {max(seconds):.2f} s")


def time_tiles(study: Path, key: str) -> None:
    centres_um = pl.read_parquet(
        study / "results" / "slides" / key / "cells.parquet", columns=["x_um", "y_um"], glob=False
    )
    rng = np.random.default_rng(0)

    def time_tile_ms(client: httpx.Client, layer: str, zoom: int) -> float:
        column, row = (max(int(um * 2.0**zoom // 256), 0) for um in centres_um.row(rng.integers(centres_um.height)))
        return time_request_ms(client, f"/api/slides/{key}/{layer}/{zoom}/{column}/{row}")

    with serve_study(study) as client:
        print(f"Outlines among {centres_um.height:,} nuclei, first request: {time_tile_ms(client, 'nuclei', 1):.0f} ms")
    with serve_study(study) as client:
        if not (match := re.search('id="viewer">(.*?)</script>', client.get(f"/slide/{key}").text)):
            return
        viewer, slowest_ms = json.loads(match[1]), 0.0
        layers = [*["image"] * (viewer["imageZoom"] is not None), *list(viewer["layers"])[:1], "nuclei"]
        print("µm/px", *(f"{layer + ', ms: first, median, worst':>36}" for layer in layers))
        for zoom in range(-7, 4):
            times = [[time_tile_ms(client, layer, zoom) for _ in range(TILES_PER_ZOOM)] for layer in layers]
            print(f"{2.0**-zoom:5g}", *(f"{ms[0]:21.0f}{np.median(ms):8.0f}{max(ms):7.0f}" for ms in times))
            slowest_ms = max(slowest_ms, np.max(times))
        print(f"The slowest tile takes {slowest_ms:.0f} ms")


def time_study(study: Path) -> None:
    print(f"\n{study.name}")
    urls = dict(iter_page_urls(results := study / "results"))
    with serve_study(study) as client:
        time_pages(client, urls)
    if key := find_largest_slide(results):
        time_tiles(study, key)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("study", type=Path, nargs="?", help="The directory of a finished study.")
    parser.add_argument("--features", type=int, default=40, help="Simulated features. Each gives about 25,000 tests.")
    parser.add_argument("--nuclei", type=int, default=2_000_000, help="The nucleus count of the simulated slide.")
    parser.add_argument("--shuffled", action="store_true", help="Store nuclei in random order, as an import may.")
    arguments = parser.parse_args()
    if arguments.study:
        return time_study(arguments.study)
    from benchmarks.support.simulated_results import write_results
    from benchmarks.support.simulated_slide import write_study

    with tempfile.TemporaryDirectory() as directory:
        tests, slide = Path(directory, "simulated results"), Path(directory, "simulated slide")
        write_results(tests / "results", [376] * 23 + [380], arguments.features)
        time_study(tests)
        write_study(slide, arguments.nuclei, arguments.shuffled)
        return time_study(slide)


if __name__ == "__main__":
    main()
