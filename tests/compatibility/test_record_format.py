"""Results that this release stores must open in every later one."""

import json

import pytest

from histoatlas_assets.hashing import hash_file_samples
from histoatlas_assets.incremental.definition import AssetDefinition, AssetOutput, Scope, TaskState
from histoatlas_assets.incremental.executor import execute_task
from histoatlas_assets.incremental.planner import Plan
from histoatlas_assets.study.slides import make_partition_key
from histoatlas_assets.study.study import Study
from tests.support.studies import create_imported_study, run_cli

TOY = AssetDefinition("toy", "", "", Scope.study, 1, lambda *_: AssetOutput([]), lambda _: {"width_µm": 0.5})


def test_a_record_of_the_first_release_is_current(tmp_path):
    record = {
        "fingerprint": "497e7554629c6e1c8fcd",
        "data_version": "497e7554629c6e1c8fcd",
        "code_version": 1,
        "release": "0.1.0",
        "inputs": {"width_µm": 0.5},
        "outputs": [],
        "measures": {"count": 3},
        "finished_at": "2027-01-04T12:00:00+00:00",
        "error": None,
        "attempts": 0,
        "stamp": None,
    }
    (directory := tmp_path / "results" / "records" / "toy").mkdir(parents=True)
    (directory / "study.json").write_text(json.dumps(record))
    (tmp_path / "results" / "format.json").write_text('{"version": 1}')
    task = Plan(Study(tmp_path)).get_task(TOY)
    assert (task.state, task.measures) == (TaskState.done, {"count": 3})


def test_slides_keep_the_keys_and_identities_of_the_first_release(tmp_path):
    (slide := tmp_path / "s.svs").write_bytes(bytes(range(251)) * 20_000)
    assert (make_partition_key("Lung/é 1.svs"), hash_file_samples(slide)) == (
        "Lung-e-1-svs-2c575f3e",
        "1e18b16994f9ff43251e",
    )


def test_the_first_result_records_the_format(tmp_path):
    execute_task(Plan(Study(tmp_path)).get_task(TOY))
    assert json.loads((tmp_path / "results" / "format.json").read_text()) == {"version": 2}


@pytest.mark.parametrize(
    ("text", "advice"),
    [('{"version": 3}', "Upgrade"), *((text, "Restore it") for text in ("", "[]", "{}", '{"version": "1b"}'))],
)
def test_a_newer_or_unknown_format_is_refused_and_nothing_changes(tmp_path, text, advice):
    study = create_imported_study(tmp_path, slides=1)
    (study / "results").mkdir()
    (study / "results" / "format.json").write_text(text)
    before = sorted(study.rglob("*"))
    for command in ("run", "status", "prune"):
        assert advice in run_cli(command, study, status=2)
    assert sorted(study.rglob("*")) == before
