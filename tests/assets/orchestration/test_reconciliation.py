"""Reporting stored results that Dagster's event log lacks."""

import shutil

import dagster as dg

from histoatlas_assets.assets.slides.slide_qc import slide_qc
from histoatlas_assets.incremental.planner import Plan
from histoatlas_assets.orchestration import reconciliation
from histoatlas_assets.orchestration.instance import open_instance
from histoatlas_assets.study.study import Study
from tests.support.dagster_runs import get_latest_materialization, write_manifest
from tests.support.in_process_runner import update_asset
from tests.support.operations import get_slide_key, open_study_instance, replace_in_file
from tests.support.studies import get_record_times

SLIDE_KEY = get_slide_key("s0")


def reconcile_study(study):
    with open_instance(study / ".dagster") as instance:
        return reconciliation.reconcile_event_log(instance, Plan(Study(study)))


def get_check_status(instance, asset_name, check_name):
    record = instance.get_latest_asset_check_evaluation_record(dg.AssetCheckKey(dg.AssetKey(asset_name), check_name))
    return record and record.status.value


def test_complete_event_log_gets_no_events(study):
    assert reconcile_study(study) == 0


def test_deleted_instance_is_restored_from_store_once(study):
    shutil.rmtree(study / ".dagster")
    record_times = get_record_times(study)
    assert reconcile_study(study) == len(record_times)
    assert reconcile_study(study) == 0
    assert get_record_times(study) == record_times
    with open_study_instance(study) as instance:
        assert instance.get_materialized_partitions(dg.AssetKey("cells")) == {SLIDE_KEY}
        assert "data:image/" in get_latest_materialization(instance, "bands", SLIDE_KEY).metadata["overlay"].value
        assert instance.get_latest_materialization_event(dg.AssetKey("report"))
        assert get_check_status(instance, "cohort", "cohort_contract") == "SUCCEEDED"


def test_results_computed_elsewhere_replace_logged_versions(study, instance):
    write_manifest(study, 2)
    update_asset(study, "features")
    reconciliation.reconcile_event_log(instance, Plan(Study(study)))  # Dagster's own storage class
    assert instance.get_materialized_partitions(dg.AssetKey("bands")) == {SLIDE_KEY, get_slide_key("s1")}
    assert get_latest_materialization(instance, "features").metadata["dagster/row_count"].value == 2
    assert len(instance.fetch_materializations(dg.AssetKey("bands"), limit=10).records) == 2


def test_outdated_results_are_not_reported(study):
    shutil.rmtree(study / ".dagster")
    replace_in_file(study / "histoatlas.toml", "[automation]", "[bands]\nfront_um = 80\n[automation]")
    reconcile_study(study)
    with open_study_instance(study) as instance:
        assert {key.to_user_string() for key in instance.get_asset_keys()} == {"slide_qc", "tissue_mask", "cells"}


def test_large_backlog_omits_previews_and_passed_checks(study, monkeypatch):
    shutil.rmtree(study / ".dagster")
    replace_in_file(study / "histoatlas.toml", "[automation]", "[qc]\nmin_tissue_mm2 = 100\n[automation]")
    monkeypatch.setattr(reconciliation, "MAX_DETAILED_PARTITIONS", 0)
    reconcile_study(study)
    with open_study_instance(study) as instance:
        metadata = get_latest_materialization(instance, "tissue_mask", SLIDE_KEY).metadata
        assert "overlay" not in metadata
        assert metadata["slide"].value == "s0.svs"
        assert get_check_status(instance, "tissue_mask", "tissue_area") == "FAILED"
        assert not instance.fetch_materializations(dg.AssetKey("bands"), limit=1).records
        slide_qc_checks = slide_qc.checks
        assert {get_check_status(instance, "slide_qc", check.name) for check in slide_qc_checks} == {None}
