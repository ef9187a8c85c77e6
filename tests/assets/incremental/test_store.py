"""The planner, the executor and the store, with minimal assets."""

import itertools
import logging
import os
import shutil
import threading
import time

import pytest

from histoatlas_assets import hashing
from histoatlas_assets.errors import SlideError, StorageError
from histoatlas_assets.incremental.definition import (
    CANCER_TYPES,
    AssetDefinition,
    AssetOutput,
    Scope,
    TaskState,
    incremental_asset,
)
from histoatlas_assets.incremental.executor import execute_task
from histoatlas_assets.incremental.planner import Plan
from histoatlas_assets.study.study import Study
from tests.support.operations import TIMEOUT_SECONDS, get_slide_key


def build_asset(compute_output, inputs=lambda task: {}, name="toy", scope=Scope.study, deps=()):
    return AssetDefinition(name, "", "", scope, 1, compute_output, inputs, deps)


def build_writer_asset(text, *names):
    def compute_output(task, output_directory):
        for name in names:
            (output_directory / name).parent.mkdir(parents=True, exist_ok=True)
            (output_directory / name).write_text(text)
        return AssetOutput(sorted({name.split("/")[0] for name in names}))

    return build_asset(compute_output, lambda task: {"text": text})


def get_task(root, asset, key=""):
    return Plan(Study(root, threads=1)).get_task(asset, key)


def read_outputs(root):
    results = root / "results"
    return {path.relative_to(results).as_posix(): path.read_text() for path in results.glob("[!.]*/**/*.txt")} | {
        path.name: path.read_text() for path in results.glob("*.txt")
    }


class SimulatedKill(BaseException):
    pass


def test_commit_interrupted_at_any_rename_leaves_no_partial_result(tmp_path, monkeypatch):
    versions = {
        "old": ("a.txt", "directory/b.txt", "only-old.txt"),
        "new": ("a.txt", "directory/c.txt", "only-new.txt"),
        "third": ("a.txt",),
    }
    assets = {text: build_writer_asset(text, *names) for text, names in versions.items()}
    for kill_index in itertools.count():
        (root := tmp_path / str(kill_index)).mkdir()
        execute_task(get_task(root, assets["old"]))
        renames = itertools.count()

        def rename_or_kill(source, target, kill_index=kill_index, renames=renames, original=os.replace):
            if next(renames) == kill_index:
                raise SimulatedKill
            original(source, target)

        with monkeypatch.context() as patch:
            patch.setattr(os, "rename", rename_or_kill)
            patch.setattr(os, "replace", rename_or_kill)
            try:
                execute_task(get_task(root, assets["new"]))
                break
            except SimulatedKill:
                pass
        for text, asset in assets.items():
            if get_task(root, asset).state is TaskState.done:
                assert read_outputs(root) == dict.fromkeys(versions[text], text)
        execute_task(get_task(root, assets["third"]))
        assert read_outputs(root) == {"a.txt": "third"}
    assert kill_index >= 8


def test_full_disk_keeps_previous_result_and_is_not_a_failure(tmp_path):
    def fill_disk(task, output_directory):
        (output_directory / "a.txt").write_text("half")
        raise SlideError("cannot be read") from OSError(28, os.strerror(28))

    execute_task(get_task(tmp_path, build_writer_asset("old", "a.txt")))
    with pytest.raises(StorageError, match="No space left"):
        execute_task(get_task(tmp_path, build_asset(fill_disk)))
    assert read_outputs(tmp_path) == {"a.txt": "old"}
    assert get_task(tmp_path, build_asset(fill_disk)).state is TaskState.stale
    assert not list(tmp_path.glob("results/.work/scratch/*"))


def test_concurrent_executions_compute_once(tmp_path):
    calls, barrier = [], threading.Barrier(2, timeout=TIMEOUT_SECONDS)
    asset = build_asset(lambda task, output_directory: calls.append(1) or AssetOutput([]))

    def run_task():
        task = get_task(tmp_path, asset)
        assert task.is_pending
        barrier.wait()
        return execute_task(task)

    other = threading.Thread(target=run_task)
    other.start()
    assert run_task().state is TaskState.done
    other.join()
    assert calls == [1]


def test_task_is_repeated_after_concurrent_upstream_update(tmp_path):
    text, read_values = ["first"], []

    def write_text(task, output_directory):
        (output_directory / "a.txt").write_text(text[0])
        return AssetOutput(["a.txt"], {"cancer_types": {"x": "X"}})

    def read_text(task, output_directory):
        read_values.append((task.paths.results_directory / "a.txt").read_text())
        text[0] = "second"
        execute_task(get_task(tmp_path, cohort))
        return AssetOutput([], {"read": read_values[-1]})

    cohort = build_asset(write_text, lambda task: {"text": text[0]}, "cohort")
    execute_task(get_task(tmp_path, cohort))
    done = execute_task(get_task(tmp_path, build_asset(read_text, scope=Scope.cancer_type, deps=(cohort,)), "x"))
    assert (read_values, done.measures) == (["first", "second"], {"read": "second"})


def test_task_is_not_runnable_behind_pending_earlier_stage(tmp_path):
    def compute_output(task, output_directory):
        return AssetOutput([], {"cancer_types": {"x": "X"}})

    version = [1]
    cohort = build_asset(compute_output, lambda task: {"version": version[0]}, "cohort")
    first = build_asset(compute_output, name="first", scope=Scope.cancer_type, deps=(cohort,))
    second = build_asset(compute_output, name="second", scope=Scope.cancer_type, deps=(first,))
    summary = build_asset(compute_output, name="summary", deps=(second,))
    assert [asset.stage for asset in (cohort, first, second, summary)] == [1, 2, 2, 3]
    execute_task(get_task(tmp_path, cohort))
    assert get_task(tmp_path, second, "x").is_runnable
    version[0] = 2
    assert not get_task(tmp_path, second, "x").is_runnable


@pytest.fixture
def slide(tmp_path):
    """A slide large enough to be hashed by samples, which omit byte 100,000."""
    (tmp_path / "slides").mkdir()
    (path := tmp_path / "slides" / "s.svs").write_bytes(bytes(1 << 23))
    return path


def patch_byte(path, offset=100_000):
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(b"x")
    os.utime(path, ns=(0, path.stat().st_mtime_ns + 1_000_000_000))


def build_slide_asset(compute_output):
    return build_asset(
        compute_output, lambda task: {"slide": hashing.hash_file_samples(task.slide.path)}, scope=Scope.slide
    )


def test_corrupt_slide_is_recomputed_after_repair_but_not_after_copy(slide, tmp_path):
    asset = build_slide_asset(
        lambda task, _: AssetOutput([], {"unreadable_area_mm2": float(b"x" not in slide.read_bytes())})
    )
    inputs = execute_task(get_task(tmp_path, asset, get_slide_key("s"))).inputs
    shutil.copyfile(slide, tmp_path / "copy")
    (tmp_path / "copy").replace(slide)
    assert get_task(tmp_path, asset, get_slide_key("s")).state is TaskState.done
    patch_byte(slide)
    repaired = get_task(tmp_path, asset, get_slide_key("s"))
    assert (repaired.inputs, repaired.state) == (inputs, TaskState.stale)
    assert execute_task(repaired).measures == {"unreadable_area_mm2": 0}
    assert get_task(tmp_path, asset, get_slide_key("s")).state is TaskState.done


def test_slide_with_exhausted_retries_is_runnable_after_modification(slide, tmp_path):
    asset = build_slide_asset(lambda task, output_directory: 1 / 0)
    for _ in range(3):
        assert get_task(tmp_path, asset, get_slide_key("s")).is_runnable
        with pytest.raises(ZeroDivisionError):
            execute_task(get_task(tmp_path, asset, get_slide_key("s")))
    assert not get_task(tmp_path, asset, get_slide_key("s")).is_runnable
    patch_byte(slide)
    assert get_task(tmp_path, asset, get_slide_key("s")).is_runnable


def test_slide_modified_during_read_stores_no_result(slide, tmp_path):
    asset = build_slide_asset(lambda task, output_directory: patch_byte(slide) or AssetOutput([]))
    with pytest.raises(SlideError, match="changed while it was read"):
        execute_task(get_task(tmp_path, asset, get_slide_key("s")))
    assert get_task(tmp_path, asset, get_slide_key("s")).state is TaskState.stale


def test_hash_cache_detects_write_with_restored_mtime(tmp_path, monkeypatch):
    reads, original, cache = [], hashing._compute_hash, tmp_path / "hashes.json"
    monkeypatch.setattr(hashing, "_compute_hash", lambda *arguments: reads.append(1) or original(*arguments))
    (path := tmp_path / "table.csv").write_text("1")

    def hash_in_a_new_run():
        hashing.load_hash_cache(cache)
        digest = hashing.hash_file(path)
        hashing.save_hash_cache(cache)
        return digest

    monkeypatch.setattr(hashing, "_CLOCK_TICK_S", TIMEOUT_SECONDS)
    assert (hash_in_a_new_run(), len(reads)) == (hash_in_a_new_run(), 1)
    assert len(reads) == 2  # modified too recently to be cached

    monkeypatch.setattr(hashing, "_CLOCK_TICK_S", -1)
    first = hash_in_a_new_run()
    assert (hash_in_a_new_run(), len(reads)) == (first, 3)
    before = path.stat()
    while path.stat().st_ctime_ns == before.st_ctime_ns:
        time.sleep(0.001)
        path.write_text("2")
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert hash_in_a_new_run() != first
    cache.write_text("{")
    assert hash_in_a_new_run() != first


def test_callback_and_logger_are_used_only_when_the_task_is_computed(tmp_path, caplog):
    def log_message(context, output_directory):
        context.log.warning("from the asset")
        return AssetOutput([])

    asset, states = build_asset(log_message), []
    for _ in range(2):
        task = get_task(tmp_path, asset)
        execute_task(task, log=logging.getLogger("custom"), on_computed=lambda done: states.append(done.state))
    assert states == [TaskState.done]
    assert caplog.record_tuples == [("custom", logging.WARNING, "from the asset")]


def test_asset_cannot_read_an_undeclared_dependency(tmp_path):
    other = build_asset(lambda *_: AssetOutput([]), name="other")
    with pytest.raises(LookupError, match="toy reads other"):
        execute_task(get_task(tmp_path, build_asset(lambda context, _: context.get_upstream(other))))


def test_decorator_takes_name_and_description_from_the_function():
    @incremental_asset(partitions=CANCER_TYPES, group_name="tests", kinds={"parquet"}, code_version=1)
    def write_rows(context, output_directory):
        """One row is
        a patient."""

    assert (write_rows.name, write_rows.description) == ("write_rows", "One row is a patient.")
    with pytest.raises(ValueError, match=r"fan_in_deps must list .* \['write_rows'\]"):
        incremental_asset(deps=[write_rows], group_name="tests", kinds=(), code_version=1)(write_rows.compute)
