"""The asset graph, and the events that its runs emit."""

import dagster as dg
import pytest

from histoatlas_assets.definitions import defs
from histoatlas_assets.execution.local_pool import InProcessPool
from histoatlas_assets.orchestration.home import STUDY_VARIABLE
from histoatlas_assets.orchestration.metadata import escape_markdown
from histoatlas_assets.study.study import Study
from tests.support.dagster_runs import execute_job, get_latest_materialization, write_manifest
from tests.support.operations import get_slide_key, replace_in_file
from tests.support.studies import get_recomputed_tasks, get_record_times, read_result

SLIDE_KEY = get_slide_key("s0")


def add_settings(study, text):
    replace_in_file(study / "histoatlas.toml", "[automation]", f"{text}\n[automation]")


def list_log_messages(instance, run):
    return [entry.user_message for entry in instance.all_logs(run.run_id) if not entry.is_dagster_event]


@pytest.mark.parametrize(
    ("asset_name", "source_term"),
    [("slide_qc", "slide"), ("cells", "weights"), ("tissue_mask", "weights"), ("cohort", "clinical")],
)
def test_inputs_are_external_assets_in_lineage(asset_name, source_term):
    graph = defs.resolve_asset_graph()
    sources = [
        key.to_user_string() for key in graph.get(dg.AssetKey(asset_name)).parent_keys & graph.external_asset_keys
    ]
    assert any(source_term in name for name in sources), sources


def test_every_asset_has_kinds_and_description():
    assert not [spec.key for spec in defs.resolve_all_asset_specs() if not (spec.kinds and spec.description)]


def test_study_resource_directory_overrides_environment(study, instance, monkeypatch):
    monkeypatch.delenv(STUDY_VARIABLE)
    run_config = {"resources": {"study": {"config": {"directory": str(study)}}}}
    assert execute_job(instance, "refresh_cohort", asset_names=["slide_table"], run_config=run_config).success


def test_up_to_date_asset_is_reported_with_previews_and_not_recomputed(study, instance):
    before = get_record_times(study)
    run = execute_job(instance, "refresh_cohort", asset_names=["features"])
    assert not get_recomputed_tasks(study, before)
    assert any("features is up to date" in message for message in list_log_messages(instance, run))
    metadata = run.asset_materializations_for_node("features")[0].metadata
    assert metadata["dagster/row_count"].value == 1
    assert metadata["first_rows"].records[0].data["slide"] == "s0.svs"
    assert {column.type for column in metadata["dagster/column_schema"].schema.columns} == {"String", "Float64"}


def test_recomputed_dependencies_emit_materializations_and_checks(study, instance):
    write_manifest(study, 2)
    before = get_record_times(study)
    run = execute_job(instance, "refresh_cohort", asset_names=["cohort"])
    assert run.success
    events = [entry.asset_materialization for entry in instance.all_logs(run.run_id) if entry.asset_materialization]
    assert [event.asset_key.to_user_string() for event in events] == ["slide_table", "features", "cohort"]
    assert {name for name, _ in get_recomputed_tasks(study, before)} >= {"slide_table", "features"}
    data_version = Study(study).store.read_record("features", "").data_version
    assert get_latest_materialization(instance, "features").tags["dagster/data_version"] == data_version
    check_key = dg.AssetCheckKey(dg.AssetKey("slide_table"), "mixed_models")
    assert len(instance.event_log_storage.get_asset_check_execution_history(check_key, limit=10)) == 2
    assert any("Computing features" in message for message in list_log_messages(instance, run))


def test_integrity_checks_have_error_severity(instance):
    run = execute_job(instance, "refresh_cohort", asset_names=["cohort"])
    severities = {check.check_name: check.severity.value for check in run.get_asset_check_evaluations()}
    assert severities["clinical_contract"] == severities["cohort_contract"] == "ERROR"


def test_outdated_slide_does_not_reach_cohort(study, instance):
    add_settings(study, "[bands]\nfront_um = 80")
    assert not execute_job(instance, "process_slide", SLIDE_KEY, ["slide_features"]).success
    (cancer_type_key,) = instance.get_dynamic_partitions("cancer_types")
    assert not execute_job(instance, "analyse_cancer_type", cancer_type_key, ["cox"]).success
    assert execute_job(instance, "refresh_cohort", asset_names=["cohort"]).success
    outcome = read_result(study, "slides.parquet")["status", "reason"].row(0)
    assert outcome == ("failed", "not processed yet: bands is out of date")
    assert read_result(study, "features.parquet").is_empty()


def test_failed_qc_check_warns_without_blocking_and_excludes_slide(study, instance):
    add_settings(study, "[qc]\nmin_tissue_mm2 = 100")
    run = execute_job(instance, "process_slide", SLIDE_KEY)
    assert run.success
    failed_checks = [check for check in run.get_asset_check_evaluations() if not check.passed]
    assert [(check.check_name, check.severity.value) for check in failed_checks] == [("tissue_area", "WARN")]
    assert "skipped" in run.asset_materializations_for_node("slide_features")[0].metadata
    execute_job(instance, "refresh_cohort")
    assert read_result(study, "slides.parquet")["status"].to_list() == ["excluded"]
    assert read_result(study, "features.parquet").is_empty()


def test_update_study_job_finishes_other_work_and_reports_failed_slide(study, instance, monkeypatch):
    report = study / "results" / "report.html"
    report.unlink()
    monkeypatch.setattr("histoatlas_assets.execution.update_job.LocalPool", lambda worker_count: InProcessPool())
    write_manifest(study, 2)
    replace_in_file(study / "imports" / "s1.csv", "fibroblast", "fibroblst")
    (failure,) = execute_job(instance, "update_study").get_step_failure_events()
    assert "fibroblst" in failure.step_failure_data.error.message
    assert read_result(study, "slides.parquet")["status"].to_list() == ["ok", "failed"]
    assert report.exists()


def test_escape_markdown_neutralizes_links_and_emphasis():
    assert escape_markdown("a_b ![i](y) _c_ <b>") == r"a_b !\[i\](y) \_c\_ \<b>"
