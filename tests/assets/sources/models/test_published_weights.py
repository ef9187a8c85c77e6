"""Resolve published weights, and reject invalid files before the study is modified. No network is built."""

import hashlib
import io
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch
from huggingface_hub import constants

from histoatlas_assets.errors import InputError
from histoatlas_assets.sources.models.published import catalog, networks
from histoatlas_assets.sources.models.registry import find_model
from histoatlas_core.features import HISTOMICS
from histoatlas_core.labels import Tissue
from histoatlas_core.segmentation.threshold import ThresholdSegmenter
from tests.support.studies import create_synthetic_study, read_result, run_cli

HISTOPLUS_FILE = "histoplus_cellvit_segmentor_40x.pt"


class MockHubHandler(BaseHTTPRequestHandler):
    """Serve the same body for every path, or simulate the server's ``fault``."""

    body = b"weights" * 99

    def log_message(self, *_):
        pass

    def do_HEAD(self):
        self.server.paths.append(self.path)
        status, code = {"gated": (401, "GatedRepo"), "gone": (404, "RepoNotFound")}.get(self.server.fault, (200, ""))
        self.send_response(status)
        self.send_header("X-Error-Code", code)
        self.send_header("X-Repo-Commit", "a" * 40)
        self.send_header("ETag", hashlib.sha256(self.body).hexdigest())
        self.send_header("Content-Length", str(len(self.body)))
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(self.body.upper() if self.server.fault == "corrupt" else self.body)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), MockHubHandler) as server:
        server.fault, server.paths, url = None, [], f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 30)  # an inherited value can overflow the client
        monkeypatch.setattr(constants, "HF_HUB_DOWNLOAD_TIMEOUT", 30)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def slides(tmp_path_factory):
    return create_synthetic_study(tmp_path_factory.mktemp("synthetic"), slides=1, side_um=128) / "slides"


@pytest.fixture
def study(tmp_path, slides):
    def create_study(cells, file=None, content=b""):
        (root := tmp_path / "study").mkdir()
        (root / "histoatlas.toml").write_text(
            f'[slides]\nfolder = "{slides}"\n[models]\ncells = "{cells}"\n[qc]\nmin_tissue_mm2 = 0.001\n'
        )
        if file:
            (root / file).parent.mkdir(parents=True)
            (root / file).write_bytes(content)
        return root

    return create_study


def get_validation_error(study):
    before = sorted(study.rglob("*"))
    message = run_cli("run", study, status=2)
    assert sorted(study.rglob("*")) == before
    return message


def serialize_checkpoint(value):
    torch.save(value, file := io.BytesIO())
    return file.getvalue()


def test_weights_are_downloaded_once(hub, tmp_path):
    model = find_model("hovernet", "cells", tmp_path).fetch_weights()
    assert model.path.read_bytes() == MockHubHandler.body
    assert "/MONAI/pathology_nuclei_segmentation_classification/resolve/main/models/model.pt" in hub.paths
    hub.paths.clear()
    assert find_model("hovernet", "cells", tmp_path).fetch_weights() == model
    assert not hub.paths


def test_weights_are_not_downloaded_without_pending_slides(hub, study, monkeypatch):
    root = study("hovernet", "hovernet/model.pt")
    with monkeypatch.context() as patch:  # replace the network with the threshold segmenter
        patch.setattr(networks, "build_network", lambda path: None)
        patch.setattr(networks, "load_segmenter", lambda path: ThresholdSegmenter())
        run_cli("run", root, "--only", "cells")
    (root / "hovernet" / "model.pt").unlink()
    assert "Nothing to do" in run_cli("run", root, "--only", "cells")
    assert read_result(root, "slides.parquet")["status"].to_list() == ["ok"]
    run_cli("status", root)
    with pytest.raises(InputError, match=r"hf download MONAI/\w+ models/model.pt"):
        find_model("hovernet", "cells", root).load_segmenter()
    assert not hub.paths


@pytest.mark.parametrize(
    ("fault", "expected_message"),
    [
        ("gated", "Ask for access at https://huggingface.co/MONAI/"),
        ("gone", "404"),
        ("corrupt", "failed the SHA-256 check"),
    ],
)
def test_hub_errors_and_corrupt_downloads_are_reported(hub, study, tmp_path, fault, expected_message):
    hub.fault = fault
    assert expected_message in get_validation_error(root := study("hovernet"))
    assert not list(tmp_path.rglob("model.pt"))
    hub.fault = None
    assert find_model("hovernet", "cells", root).fetch_weights().path.read_bytes() == MockHubHandler.body


def test_offline_error_explains_manual_download(hub, study, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    message = get_validation_error(study("hovernet"))
    assert "could not be fetched" in message
    assert "put models/model.pt in a directory" in message
    assert not hub.paths


@pytest.mark.parametrize("file", [None, f"histoplus/{HISTOPLUS_FILE}"])
def test_missing_extra_is_reported_before_download(hub, study, monkeypatch, file):
    monkeypatch.setitem(sys.modules, "lazyslide_models", None)
    assert 'pip install ".[histoplus]"' in get_validation_error(study("histoplus", file))
    assert not hub.paths


def test_package_import_failure_is_reported(study, monkeypatch):
    monkeypatch.setitem(networks.BUILDERS, "hovernet", lambda *_: torch.jit.gone)
    assert "installed but do not load" in get_validation_error(
        study("hovernet", "hovernet/model.pt", serialize_checkpoint({}))
    )


class UnpickleProbe:
    """Record whether an instance has been unpickled."""

    was_unpickled = False

    def __init__(self):
        self.name = "anything"

    def __setstate__(self, state):
        UnpickleProbe.was_unpickled = True


def test_pickled_object_is_rejected_without_unpickling(study, monkeypatch):
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    content = serialize_checkpoint({"model": {"weight": torch.zeros(1)}, "extra": UnpickleProbe()})
    message = get_validation_error(study("weights", "weights/model.pt", content))
    assert "model.pt contains a pickled object" in message
    assert "UnpickleProbe" in message
    assert not UnpickleProbe.was_unpickled


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        (b"", "is incomplete"),
        (serialize_checkpoint({"weight": torch.zeros(999)})[:900], "is incomplete"),
        (b"version https://git-lfs.github.com/spec/v1\n", "is not a file of PyTorch weights"),
        (serialize_checkpoint([torch.zeros(1)]), "does not contain a state dict"),
    ],
    ids=["empty", "truncated", "pointer", "list"],
)
def test_invalid_weight_file_is_rejected(study, content, expected_message):
    assert expected_message in get_validation_error(study("weights", "weights/models/model.pt", content))


def test_model_is_identified_from_file_or_directory(tmp_path):
    for model in catalog.PUBLISHED_MODELS:
        (tmp_path / "w" / model.file).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "w" / model.file).write_bytes(b"same")
    requests = [
        ("w", "cells"),
        ("w/histoplus_cellvit_segmentor_20x.pt", "cells"),
        ("w/models", "cells"),
        ("w", "tissue"),
    ]
    models = [find_model(name, task, tmp_path) for name, task in requests]
    assert [model.name for model in models] == ["histoplus", "histoplus-20x", "hovernet", "bcss"]
    assert len({model.identity for model in models}) == 4
    supported_counts = [
        sum(not feature.get_unsupported_reason(model.classes, list(Tissue.__members__)) for feature in HISTOMICS)
        for model in models[:3]
    ]
    assert supported_counts == [40, 40, 31]
    with pytest.raises(InputError, match=r"Name one of compact, .*histoplus, histoplus-20x, hovernet"):
        find_model("bcss", "cells", tmp_path)


def test_status_needs_neither_torch_nor_the_extra(study):
    code = "import sys; sys.modules['torch'] = None; from histoatlas_assets.cli import app; app()"
    root = study("histoplus", f"histoplus/{HISTOPLUS_FILE}")
    process = subprocess.run([sys.executable, "-c", code, "status", root], capture_output=True, text=True, check=False)
    assert process.returncode == 0, process.stderr
