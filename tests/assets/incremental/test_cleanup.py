"""A decision to delete or archive a result is repeated under the lock."""

import shutil

import pytest

from histoatlas_assets.assets.cleanup import remove_obsolete_results
from histoatlas_assets.assets.registry import ASSETS_BY_NAME
from histoatlas_assets.incremental.executor import execute_task, record_task_crash
from histoatlas_assets.incremental.planner import Plan
from histoatlas_assets.study.study import Study
from tests.support.in_process_runner import update_results
from tests.support.operations import create_survival_study, replace_in_file


@pytest.fixture(scope="module")
def finished_study(tmp_path_factory):
    study = create_survival_study(tmp_path_factory.mktemp("cleanup") / "study", slides=2)
    update_results(study, ["cox"])
    return study


@pytest.fixture
def study(finished_study, tmp_path):
    return shutil.copytree(finished_study, tmp_path / "study")


def clean_up_after_concurrent_update(study, monkeypatch, update):
    """Call ``update`` after the cleanup has chosen its candidates, and before it takes its first lock."""
    plan, pending_updates = Plan(Study(study)), [update]
    get_partition_lock = plan.study.store.get_partition_lock

    def get_lock_after_update(key):
        if pending_updates:
            pending_updates.pop()()
        return get_partition_lock(key)

    monkeypatch.setattr(plan.study.store, "get_partition_lock", get_lock_after_update)
    remove_obsolete_results(plan)
    assert not pending_updates


def count_cox_tables(study):
    return len(list(study.glob("results/associations/cox/*.parquet")))


def test_cancer_type_that_returns_before_the_lock_is_kept(study, monkeypatch):
    def restore_cancer_type():
        replace_in_file(study / "clinical.csv", "s1,A,", "s1,B,")
        update_results(study, ["cox"])

    replace_in_file(study / "clinical.csv", "s1,B,", "s1,A,")
    plan = Plan(Study(study))
    for name in ("slide_table", "features", "cohort"):
        execute_task(plan.get_task(ASSETS_BY_NAME[name]))
    clean_up_after_concurrent_update(study, monkeypatch, restore_cancer_type)
    assert count_cox_tables(study) == 3


def test_failed_result_that_succeeds_before_the_lock_is_not_archived(study, monkeypatch):
    replace_in_file(study / "histoatlas.toml", "[tables]", "[statistics]\nmin_events = 7\n[tables]")
    record_task_crash(Plan(Study(study)).list_tasks(ASSETS_BY_NAME["cox"])[0], "out of memory")
    clean_up_after_concurrent_update(study, monkeypatch, lambda: update_results(study, ["cox"]))
    assert count_cox_tables(study) == 3
    assert not (study / "results" / "outdated").exists()


def test_result_that_the_settings_enable_again_before_the_lock_is_kept(study, monkeypatch):
    update_results(study, ["prognosis"], requested=["prognosis"])
    settings = (study / "histoatlas.toml").read_text()
    paths = list(study.glob("results/prognosis/*/*.parquet"))
    (study / "histoatlas.toml").write_text(f"{settings}[prognosis]\nenabled = false\n")
    clean_up_after_concurrent_update(study, monkeypatch, lambda: (study / "histoatlas.toml").write_text(settings))
    assert paths
    assert all(path.exists() for path in paths)
