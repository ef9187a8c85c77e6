"""``histoatlas fetch tcga``, against a server on loopback."""

import gzip
import hashlib
import shutil
import threading
import tomllib
from types import SimpleNamespace

import numpy as np
import pytest
from filelock import FileLock

from histoatlas_assets.sources.gdc import client, listing
from histoatlas_assets.sources.gdc.remote import get_staging_path
from histoatlas_assets.study.study import Study
from tests.support.gdc_server import MockGdcServer
from tests.support.studies import get_recomputed_tasks, get_record_times, read_result, run_cli, write_synthetic_slide

NAME = "TCGA-A1-0001-01Z-00-DX1.svs"


def generate_bytes(seed, size=1500):
    return np.random.default_rng(seed).bytes(size)


@pytest.fixture(autouse=True)
def gdc(monkeypatch):
    with MockGdcServer() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        for name in ("HISTOATLAS_GDC_URL", "HISTOATLAS_XENA_URL"):
            monkeypatch.setenv(name, server.url)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(client, "INITIAL_BACKOFF_SECONDS", 0)
        for seed, (key, table) in enumerate(listing.PAN_CANCER_TABLES.items()):
            data = generate_bytes(seed, 1480) + b"\tTCGA-A1-0001-01A-11"
            data = gzip.compress(data) if table.name.endswith(".gz") else data
            server.bodies[table.uuid or table.name] = data
            monkeypatch.setitem(
                listing.PAN_CANCER_TABLES, key, table._replace(md5=table.md5 and hashlib.md5(data).hexdigest())
            )
        yield server
        server.shutdown()


def run_fetch(study, *options, status=0):
    return run_cli("fetch", "tcga", study, *options, status=status)


def fetch_brca(study, *options, status=0):
    return run_fetch(study, "--projects", "BRCA", "--slides-only", *options, status=status)


def read_slide_files(study):
    return {
        p.relative_to(study / "slides").as_posix(): p.read_bytes() for p in study.glob("slides/**/*") if p.is_file()
    }


def test_fetch_downloads_all_pages_and_adds_tables_to_settings(gdc, tmp_path):
    expected = {}
    for index, project in enumerate(["BRCA"] * 5 + ["LUAD"] * 2):
        gdc.add_file(name := f"TCGA-A1-000{index}-01Z-00-DX1.svs", generate_bytes(index), project)
        expected[f"{project}/{name}"] = generate_bytes(index)
    gdc.add_file("frozen.svs", generate_bytes(9), strategy="Tissue Slide")
    gdc.add_file("other.svs", generate_bytes(9), project="KIRC")
    gdc.faults["files"] = [429, None, 503]
    study = tmp_path / "new" / "study"
    output = run_fetch(study, "--projects", "tcga-brca, LUAD")
    assert output.index("12 files, 18.0 kB") < output.index("Fetched")
    assert read_slide_files(study) == expected
    tables = tomllib.loads((study / "histoatlas.toml").read_text())["tables"]
    assert tables == {key: f"tables/{table.name}" for key, table in listing.PAN_CANCER_TABLES.items()}
    assert all((study / path).is_file() for path in tables.values())
    assert {slide.subdirectory for slide in Study(study).slides.values()} == {"BRCA", "LUAD"}

    gdc.requests.clear()
    assert "12 already exist" in run_fetch(study, "--projects", "BRCA,LUAD")
    assert {name for name, _ in gdc.requests} == {"files"}


def test_limit_is_divided_among_projects_and_dry_run_writes_nothing(gdc, tmp_path):
    for index in range(8):
        gdc.add_file(f"{index}.svs", generate_bytes(index), ("BRCA", "LUAD")[index % 2])
    options = "--projects", "BRCA,LUAD", "--slides-only", "--limit"
    assert "3 files, 4.5 kB" in run_fetch(tmp_path / "s", *options, 3, "--dry-run")
    assert not (tmp_path / "s").exists()
    run_fetch(tmp_path / "s", *options, 3)
    assert sorted(name[:4] for name in read_slide_files(tmp_path / "s")) == ["BRCA", "BRCA", "LUAD"]
    assert "3 already exist" in run_fetch(tmp_path / "s", *options, 5)


@pytest.mark.parametrize(
    ("faults", "ranges"),
    [
        ([429, 500, 503], [None] * 4),
        (["cut"], [None, "bytes=100-"]),
        (["cut quietly"], [None, "bytes=100-"]),
        (["cut", "ignore range"], [None, "bytes=100-"]),
        (["cut"] * 12, [None] + [f"bytes={100 * n}-" for n in range(1, 13)]),
        (["corrupt"], [None, None]),
        (["cut", "corrupt"], [None, "bytes=100-", None]),
        (["overlong"], [None, None]),
    ],
)
def test_download_resumes_retries_and_verifies_checksum(gdc, tmp_path, faults, ranges):
    file_id = gdc.add_file(NAME, generate_bytes(0))
    gdc.faults[file_id] = list(faults)
    fetch_brca(tmp_path)
    assert read_slide_files(tmp_path) == {f"BRCA/{NAME}": generate_bytes(0)}
    assert gdc.get_requested_ranges(file_id) == ranges


@pytest.mark.parametrize(
    ("faults", "message", "last_range"),
    [
        (["corrupt"] * 3, "checksum", None),
        (["cut"] + [503] * 8, "503", "bytes=100-"),
        (["cut, and ignore range"] * 9, "could not be fetched", "bytes=100-"),
        ([403], "not open access", None),
    ],
)
def test_failed_download_leaves_no_file_at_target_path(gdc, tmp_path, faults, message, last_range):
    file_id = gdc.add_file(NAME, generate_bytes(0))
    gdc.add_file("good.svs", generate_bytes(1))
    gdc.faults[file_id] = list(faults)
    output = fetch_brca(tmp_path, status=1)
    assert NAME in output
    assert message in output
    assert [slide.name for slide in Study(tmp_path).slides.values()] == ["BRCA/good.svs"]
    fetch_brca(tmp_path)
    assert read_slide_files(tmp_path) == {f"BRCA/{NAME}": generate_bytes(0), "BRCA/good.svs": generate_bytes(1)}
    assert gdc.get_requested_ranges(file_id)[-1] == last_range


def test_table_without_published_checksum_is_verified_by_gzip_crc(gdc, tmp_path):
    name = listing.PAN_CANCER_TABLES["categorical"].name
    gdc.faults[name] = [None] + ["corrupt"] * 3
    assert name in run_fetch(tmp_path, "--tables-only", status=1)
    assert "categorical" not in (tmp_path / "histoatlas.toml").read_text()
    run_fetch(tmp_path, "--tables-only")
    assert (tmp_path / Study(tmp_path).settings.tables.categorical[0].path).read_bytes() == gdc.bodies[name]


@pytest.mark.parametrize(
    ("faults", "message"), [([None, "repeat"], "listed 2 of"), (["portal"], "invalid list"), ([500] * 8, "Try again")]
)
def test_invalid_listing_downloads_nothing(gdc, tmp_path, faults, message):
    for index in range(3):
        gdc.add_file(f"{index}.svs", generate_bytes(index))
    gdc.faults["files"] = list(faults)
    assert message in fetch_brca(tmp_path, status=1)
    assert not list(tmp_path.iterdir())


def test_unreachable_server_error_includes_url(gdc, tmp_path):
    gdc.shutdown()
    gdc.server_close()
    assert f"{gdc.url}/files could not be fetched" in fetch_brca(tmp_path, status=1)


def test_table_is_added_to_settings_only_if_it_matches_a_patient(gdc, tmp_path):
    gdc.add_file("TCGA-ZZ-0002-01Z-00-DX1.svs", generate_bytes(0), "THYM")
    gdc.add_file(NAME, generate_bytes(1))
    assert "none of these patients: purity, categorical" in run_fetch(tmp_path, "--projects", "THYM")
    assert Study(tmp_path).settings.tables.model_fields_set == {"clinical"}
    run_fetch(tmp_path, "--projects", "BRCA")
    assert Study(tmp_path).settings.tables.model_fields_set == set(listing.PAN_CANCER_TABLES)


def test_fetch_preserves_existing_settings_and_files(gdc, tmp_path):
    user_settings = '# mine\r\n[tables]\r\nclinical = "own.csv" # checked\r\n\r\n[slides]\r\nfolder = "scans"\r\n'
    (tmp_path / "histoatlas.toml").write_bytes(user_settings.encode("utf-8-sig"))
    ids = [gdc.add_file(f"{index}.svs", generate_bytes(index)) for index in range(3)]
    user_files = {
        f"{ids[0]}/0.svs": generate_bytes(0),
        "1.svs": generate_bytes(7),
        "BRCA/2.svs": generate_bytes(2)[:50],
    }
    for name, data in user_files.items():
        (tmp_path / "scans" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "scans" / name).write_bytes(data)
    output = run_fetch(tmp_path, "--projects", "BRCA", status=1)
    assert "2.svs differs" in output
    assert "1.svs differs" in run_fetch(tmp_path, "--projects", "BRCA", "--verify", status=1)
    assert {name: (tmp_path / "scans" / name).read_bytes() for name in user_files} == user_files
    assert not any(gdc.get_requested_ranges(file_id) for file_id in [*ids, listing.PAN_CANCER_TABLES["clinical"].uuid])
    lines = (tmp_path / "histoatlas.toml").read_text().splitlines()
    assert [line for line in lines if "tables/" not in line] == user_settings.splitlines()
    assert Study(tmp_path).settings.tables.purity


def write_manifest(path, rows):
    lines = ["\t".join(str(row[name]) for name in ("file_id", "file_name", "md5sum", "file_size")) for row in rows]
    path.write_text("\n".join(["id\tfilename\tmd5\tsize", *lines]) + "\n")
    return path


def test_gdc_manifest_selects_slides(gdc, tmp_path):
    ids = [
        gdc.add_file(name, generate_bytes(seed))
        for seed, name in enumerate([NAME, "twin.svs", "twin.svs", "notes.xml"])
    ]
    manifest = write_manifest(tmp_path / "gdc_manifest.txt", gdc.rows)
    assert "1 files of gdc_manifest.txt are not slides" in run_fetch(tmp_path, "--manifest", manifest, "--slides-only")
    assert read_slide_files(tmp_path) == {
        NAME: generate_bytes(0),
        f"{ids[1]}/twin.svs": generate_bytes(1),
        f"{ids[2]}/twin.svs": generate_bytes(2),
    }


def test_real_gdc_manifests_are_read(shared_data):
    paths = sorted(shared_data.glob("tcga/gdc/gdc_manifest*"))
    brca, lusc, frozen = (listing.read_gdc_manifest(path) for path in paths)
    assert (len(brca), len(lusc)) == (1140, 513)
    assert (frozen[0].uuid[:8], frozen[0].size_bytes) == ("0000b231", 85_417_075)


@pytest.mark.parametrize(
    "change",
    [{"file_name": name} for name in ("../../x.svs", "..\\x.svs", "{tmp}/x.svs", "C:x.svs", ".x.svs")]
    + [{"file_id": "../files"}],
)
def test_fetch_rejects_path_traversal(gdc, tmp_path, change):
    gdc.add_file(NAME, generate_bytes(0))
    gdc.rows[0] |= {field: value.format(tmp=tmp_path) for field, value in change.items()}
    manifest = write_manifest(tmp_path / "manifest.txt", gdc.rows)
    assert "cannot be" in fetch_brca(tmp_path / "study", status=1)
    assert "row 1" in run_fetch(tmp_path / "study", "--manifest", manifest, status=2)
    assert list(tmp_path.iterdir()) == [manifest]


def test_invalid_request_is_rejected_before_download(gdc, tmp_path, monkeypatch):
    gdc.add_file(NAME, generate_bytes(0))
    assert "Did you mean BRCA" in run_fetch(tmp_path, "--projects", "BRAC", status=2)
    assert "--projects" in run_fetch(tmp_path, status=2)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=1000))
    assert "--stream" in fetch_brca(tmp_path, status=2)
    assert not list(tmp_path.iterdir())


def test_locked_download_is_not_written_concurrently(gdc, tmp_path):
    gdc.add_file(NAME, generate_bytes(0))
    with FileLock(get_staging_path(tmp_path / "slides" / "BRCA" / NAME).with_name(".lock")):
        assert "another HistoAtlas command" in fetch_brca(tmp_path, status=1)


def test_streamed_study_deletes_downloads_and_stays_up_to_date(gdc, tmp_path):
    study, local_slide = tmp_path / "study", tmp_path / "study" / "slides" / "BRCA" / "own.svs"
    write_synthetic_slide(tmp_path / "generated.tiff", side_um=256)
    write_synthetic_slide(local_slide, seed=1, side_um=256)
    file_id = gdc.add_file(NAME, (tmp_path / "generated.tiff").read_bytes())
    gdc.add_file(local_slide.name, local_slide.read_bytes())
    settings = "[qc]\nmin_tissue_mm2 = 0.001\n"

    def run_features(extra_settings="", status=0):
        (study / "histoatlas.toml").write_text(settings + extra_settings)
        return run_cli("run", study, "--only", "features", status=status)

    fetch_brca(study, "--stream")
    assert not gdc.get_requested_ranges(file_id)
    gdc.faults[file_id] = ["cut"]
    run_features()
    assert set(read_slide_files(study)) == {"BRCA/own.svs", f"BRCA/{NAME}.receipt.json"}
    features = read_result(study, "features.parquet")
    assert features["patient", "cancer_type"].rows() == [("TCGA-A1-0001", "BRCA"), ("own", "BRCA")]
    fetch_brca(study, "--stream")
    assert "Nothing to do" in run_features()

    before = get_record_times(study)
    run_features("[bands]\nfront_um = 30\n[slides]\nmpp = 0.25\n")
    assert "bands" in {asset_name for asset_name, _ in get_recomputed_tasks(study, before)}
    assert len(gdc.get_requested_ranges(file_id)) == 2

    gdc.faults[file_id] = [404]
    assert "could not be downloaded" in run_features("artefacts = false\n", status=1)
    run_features("artefacts = false\n")
    assert len(gdc.get_requested_ranges(file_id)) == 4
    assert set(read_slide_files(study)) == {"BRCA/own.svs", f"BRCA/{NAME}.receipt.json"}

    fetch_brca(study)
    assert "Nothing to do" in run_features("artefacts = false\n")
    assert f"BRCA/{NAME}" in read_slide_files(study)
