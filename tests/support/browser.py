"""Run the explorer in this process on a free port, and drive it with headless Chromium."""

import os
import shutil
import threading
from contextlib import contextmanager
from xml.etree import ElementTree

import pytest
import uvicorn
from starlette.testclient import TestClient

from histoatlas_assets.cli.view import LOOPBACK, open_listening_socket
from histoatlas_assets.explorer.server import create_app
from histoatlas_assets.study.study import Study

CHROMIUM_ARGUMENTS = [
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


def create_client(study, dry_run=False):
    """Create an HTTP client that calls the application directly, without a socket."""
    return TestClient(create_app(Study(study, dry_run=dry_run)), base_url=f"http://{LOOPBACK}")


@contextmanager
def serve_explorer(study):
    """Serve the study in a thread, and yield the base URL."""
    with open_listening_socket(0) as listener:
        server = uvicorn.Server(uvicorn.Config(create_app(Study(study)), log_level="warning"))
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield f"http://{LOOPBACK}:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join()


@contextmanager
def launch_chromium():
    executable = shutil.which("chromium") or shutil.which("chromium-browser")
    if not executable:
        (pytest.fail if os.environ.get("HISTOATLAS_TEST_BROWSER") else pytest.skip)("chromium is not on PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable, args=CHROMIUM_ARGUMENTS)


@contextmanager
def open_explorer_page(study):
    """Yield a browser page whose base URL is the study's explorer.

    A script error, a content security policy violation, a server error or an external request fails the test.
    """
    with launch_chromium() as browser, serve_explorer(study) as base_url:
        page, errors = browser.new_page(base_url=base_url, viewport={"width": 1360, "height": 900}), []
        page.on("pageerror", lambda error: errors.append(str(error)))
        page.on("console", lambda line: line.type == "error" and "404" not in line.text and errors.append(line.text))
        page.on(
            "request",
            lambda request: request.url.removeprefix("blob:").startswith(base_url) or errors.append(request.url),
        )
        page.set_default_timeout(60_000)
        yield page
        page.close()
        assert not errors


def wait_for_figures(page):
    page.wait_for_selector("main[data-drawn]", state="attached")
    return page


def follow_link(page, selector):
    """Click an element that navigates, and wait until the new page has drawn its charts."""
    with page.expect_navigation():
        page.locator(selector).first.click()
    return wait_for_figures(page)


def click_point(page, figure):
    """Click the first point of the chart's top layer, and return its tooltip."""
    points = page.locator(f"{figure} path.points").last
    points.scroll_into_view_if_needed()
    x, y = points.evaluate("p => (({x, y}) => [x, y])(p.getPointAtLength(0).matrixTransform(p.getScreenCTM()))")
    page.mouse.move(x, y)
    tooltip = page.locator("#tooltip").inner_text()
    with page.expect_navigation():
        page.mouse.click(x, y)
    wait_for_figures(page)
    return tooltip


def download_svg_texts(page, title):
    """Click a chart's Save SVG button, and return the strings of the file's text elements."""
    with page.expect_download() as download:
        page.locator("figure", has=page.get_by_role("heading", name=title)).locator("[data-save]").click()
    root = ElementTree.parse(download.value.path()).getroot()
    assert download.value.suggested_filename.endswith(".svg")
    assert root.findall("{*}path")
    return [text.text or "".join(line.text or "" for line in text) for text in root.iterfind(".//{*}text")]
