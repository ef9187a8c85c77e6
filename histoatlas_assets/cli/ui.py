"""``histoatlas ui``."""

import os
import sys
from pathlib import Path

from histoatlas_assets.assets.model_validation import validate_models
from histoatlas_assets.cli.exit_handling import reduce_gc_frequency
from histoatlas_assets.cli.view import LOOPBACK, open_listening_socket
from histoatlas_assets.errors import InputError
from histoatlas_assets.execution.local_pool import configure_allocator
from histoatlas_assets.incremental.planner import Plan
from histoatlas_assets.orchestration.dagster_internals import is_valid_cron_expression
from histoatlas_assets.orchestration.home import STUDY_VARIABLE, get_dagster_home, get_glob_safe_path, use_hash_cache
from histoatlas_assets.orchestration.instance import open_instance
from histoatlas_assets.orchestration.orphaned_runs import clean_up_orphaned_runs
from histoatlas_assets.orchestration.partitions import sync_study_partitions
from histoatlas_assets.orchestration.reconciliation import reconcile_event_log
from histoatlas_assets.orchestration.storage_errors import wrap_storage_errors
from histoatlas_assets.study.settings import SETTINGS_FILE
from histoatlas_assets.study.study import Study
from histoatlas_assets.study.validation import validate_study

_WORKSPACE = Path(__file__).parents[1] / "orchestration" / "workspace.yaml"


def serve_ui(root: Path, port: int) -> None:
    """Prepare the Dagster instance, and replace this process with Dagster's web server and daemon, on loopback."""
    reduce_gc_frequency()
    study = Study(root)
    study.store.check_writable()
    home = get_dagster_home(study.root)
    with use_hash_cache(home):
        validate_study(study)
        validate_models(study)
        _validate_cron_expression(study.settings.automation.nightly_cron)
        open_listening_socket(port).close()
        _prepare_instance(study, home)
    print(
        f"Starting on http://{LOOPBACK}:{port}, which takes a few seconds. New slides are processed while it runs.\n"
        "To update everything at once, launch the job update_study. Ctrl-C stops the UI.",
        flush=True,
    )
    configure_allocator()
    os.chdir(home)
    command = [sys.executable, "-W", "ignore:Function `dev_command`", "-m", "dagster", "dev", "--log-level", "warning"]
    environment = os.environ | {STUDY_VARIABLE: str(study.root), "DAGSTER_HOME": str(get_glob_safe_path(home))}
    environment["DAGSTER_DISABLE_TELEMETRY"] = "1"  # also with a dagster.yaml that the user wrote
    options = ["--workspace", str(_WORKSPACE), "--host", LOOPBACK, "--port", str(port)]
    os.execve(sys.executable, [*command, *options], environment)


def _validate_cron_expression(expression: str) -> None:
    if not is_valid_cron_expression(expression):
        raise InputError(
            f"{SETTINGS_FILE}: [automation] nightly_cron={expression!r} is not a valid cron expression. "
            "Expected five fields, such as '0 2 * * *'."
        )


def _prepare_instance(study: Study, home: Path) -> None:
    """Bring the instance's runs, partitions and event log into line with the study and its stored results."""
    clean_up_orphaned_runs(study, home)
    with wrap_storage_errors(home), open_instance(home) as instance:
        plan = Plan(study)
        sync_study_partitions(instance, plan)
        if reported_count := reconcile_event_log(instance, plan):
            print(f"Added {reported_count:,} stored results to Dagster's event log.")
