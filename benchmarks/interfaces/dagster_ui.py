"""Time the Dagster UI on a study: starting it, loading its pages, and bringing the study up to date from it.

    python -m benchmarks.interfaces.dagster_ui STUDY [--job-by-job]

The study is changed as a user would change it, so pass a copy that has stale results. By default the job `update_study`
is launched. With --job-by-job, the four stage jobs are launched: slides and cancer types as backfills, as
"Materialize all" does. The sensor is stopped meanwhile. Memory is that of all the UI's processes, without the browser.
Pages need Chromium.
"""

import argparse
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import httpx
from playwright.sync_api import sync_playwright

from benchmarks.support.timing import CLI_COMMAND, measure_resources
from histoatlas_assets.study.study import Study

LOOPBACK = "127.0.0.1"
REPOSITORY = {"repositoryLocationName": "histoatlas", "repositoryName": "__repository__"}
SENSOR = {"sensor": REPOSITORY | {"sensorName": "new_slides"}}
FINISHED_STATUSES = {"SUCCESS", "FAILURE", "CANCELED"}
OFFLINE_ARGUMENTS = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
PAGES = {
    "the asset graph's page": ("/asset-groups", "svg >> text=associations"),
    "an asset's page": ("/assets/cohort", "text=One row is a patient"),
}


class DagsterClient:
    def __init__(self, process: subprocess.Popen[bytes], address: str) -> None:
        self.process, self.client = process, httpx.Client(base_url=address, timeout=600, trust_env=False)

    def send_query(self, query: str, **variables: object) -> dict:
        """Send a GraphQL query that has one top-level field, and return that field's value."""
        reply = self.client.post("/graphql", json={"query": query, "variables": variables}).json()
        if "errors" in reply:
            sys.exit(str(reply["errors"]))
        return next(iter(reply["data"].values()))

    def wait_until(self, condition: Callable[[], object], interval_seconds: float) -> object:
        while self.process.poll() is None:
            with suppress(httpx.TransportError):
                if value := condition():
                    return value
            time.sleep(interval_seconds)
        sys.exit("histoatlas ui has ended")

    def get_sensor_id(self) -> str | None:
        query = "query($sensor: SensorSelector!) { sensorOrError(sensorSelector: $sensor) { ... on Sensor { id } } }"
        return self.send_query(query, **SENSOR).get("id")

    def list_partitions(self, asset: str) -> list[str]:
        query = (
            "query($key: AssetKeyInput!) { assetNodeOrError(assetKey: $key) { ... on AssetNode { partitionKeys } } }"
        )
        return self.send_query(query, key={"path": [asset]})["partitionKeys"]

    def run(self, job: str) -> object:
        launched = self.send_query(
            "mutation($job: JobOrPipelineSelector!) { launchRun(executionParams: {selector: $job})"
            " { ... on LaunchRunSuccess { run { id } } } }",
            job=REPOSITORY | {"jobName": job},
        )
        return self.wait_for_runs({"runIds": [launched["run"]["id"]]}, 1)

    def run_backfill(self, job: str, partitions: list[str]) -> object:
        if not partitions:
            return "SUCCESS"
        selector = {"repositorySelector": REPOSITORY, "partitionSetName": f"{job}_partition_set"}
        launched = self.send_query(
            "mutation($backfill: LaunchBackfillParams!) { launchPartitionBackfill(backfillParams: $backfill)"
            " { ... on LaunchBackfillSuccess { backfillId } } }",
            backfill={"selector": selector, "partitionNames": partitions},
        )
        return self.wait_for_runs(
            {"tags": [{"key": "dagster/backfill", "value": launched["backfillId"]}]}, len(partitions)
        )

    def wait_for_runs(self, runs_filter: dict, count: int) -> object:
        """Wait for ``count`` runs, and return their worst status. A backfill's status lags by up to half a minute."""
        query = "query($filter: RunsFilter) { runsOrError(filter: $filter) { ... on Runs { results { status } } } }"

        def get_worst_status() -> object:
            statuses = [run["status"] for run in self.send_query(query, filter=runs_filter)["results"]]
            return len(statuses) >= count and set(statuses) <= FINISHED_STATUSES and min(statuses)

        return self.wait_until(get_worst_status, 0.5 + count / 100)


def load_pages(ui: DagsterClient) -> None:
    if not (executable := shutil.which("chromium") or shutil.which("chromium-browser")):
        print("Chromium is not on PATH: no page is loaded.")
        return
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=executable, args=OFFLINE_ARGUMENTS)
        page = browser.new_page(base_url=str(ui.client.base_url))
        page.route(lambda url: not url.startswith(f"http://{LOOPBACK}:"), lambda route: route.abort())
        for label, (path, selector) in PAGES.items():
            with measure_resources(ui.process.pid, label):
                page.goto(path)
                page.wait_for_selector(selector, timeout=600_000)
        browser.close()


def update_study(ui: DagsterClient, job_by_job: bool) -> None:
    launches: dict[str, Callable[[str], object]] = {"update_study": ui.run}
    if job_by_job:
        launches = {
            "process_slide": lambda job: ui.run_backfill(job, ui.list_partitions("cells")),
            "refresh_cohort": ui.run,
            "analyse_cancer_type": lambda job: ui.run_backfill(job, ui.list_partitions("cox")),
            "write_report": ui.run,
        }
    with measure_resources(ui.process.pid, "up to date from the UI"):
        for job, launch in launches.items():
            with measure_resources(ui.process.pid, f"  {job}"):
                if (status := launch(job)) != "SUCCESS":
                    print(f"  {job} ended in {status}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("study", type=Path)
    parser.add_argument("--job-by-job", action="store_true")
    arguments = parser.parse_args()
    with socket.create_server((LOOPBACK, 0)) as listener:
        port = listener.getsockname()[1]
    with Study(arguments.study).store.get_run_lock() as lock:  # the sensor skips its ticks until it is stopped
        command = [*CLI_COMMAND, "ui", arguments.study, "--port", str(port)]
        ui = DagsterClient(subprocess.Popen(command, stdout=subprocess.DEVNULL), f"http://{LOOPBACK}:{port}")
        try:
            with measure_resources(ui.process.pid, "start until ready"):
                sensor = ui.wait_until(ui.get_sensor_id, 0.2)
            ui.send_query("mutation($id: String!) { stopSensor(id: $id) { __typename } }", id=sensor)
            try:
                lock.release()
                update_study(ui, arguments.job_by_job)
                load_pages(ui)
            finally:
                ui.send_query(
                    "mutation($sensor: SensorSelector!) { resetSensor(sensorSelector: $sensor) { __typename } }",
                    **SENSOR,
                )
        finally:
            with measure_resources(ui.process.pid, "stop"):
                ui.process.send_signal(signal.SIGTERM)
                ui.process.wait()


if __name__ == "__main__":
    main()
