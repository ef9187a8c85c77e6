import socket
from contextlib import suppress

import httpx

from tests.support.in_process_runner import update_asset
from tests.support.operations import build_command, get_slide_key, start_process, wait_until
from tests.support.studies import create_imported_study, run_cli

QUERY = """{ assetNodeOrError(assetKey: {path: ["cells"]}) {
    ... on AssetNode { groupName partitionKeys partitionStats { numMaterialized } }
} }"""


def test_ui_serves_slide_partitions_and_results_computed_without_dagster(tmp_path):
    study = create_imported_study(tmp_path / "study", settings="[automation]\nbatch_size = 0")
    update_asset(study, "cells")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        assert "--port" in run_cli("ui", study, "--port", port, status=2)

    def query_cells_asset():
        with suppress(httpx.TransportError):
            reply = httpx.post(f"http://127.0.0.1:{port}/graphql", json={"query": QUERY}, trust_env=False)
            return reply.is_success and reply.json()["data"]["assetNodeOrError"]

    with start_process(build_command("ui", study, "--port", port), tmp_path / "log") as ui:
        assert wait_until(query_cells_asset, ui) == {
            "groupName": "slides",
            "partitionKeys": [get_slide_key("s0"), get_slide_key("s1")],
            "partitionStats": {"numMaterialized": 2},
        }


def test_ui_rejects_invalid_cron_expression(tmp_path):
    study = create_imported_study(tmp_path, slides=1, settings='[automation]\nnightly_cron = "0 25 * * *"')
    assert "nightly_cron='0 25 * * *' is not a valid cron expression" in run_cli("ui", study, status=2)
