"""The entry point of a worker. It keeps one ``RunLauncher`` per thread, and imports Dagster only on first use."""

import threading
from typing import TYPE_CHECKING

from histoatlas_assets.execution.messages import PartitionRunRequest, StageContext

if TYPE_CHECKING:
    from histoatlas_assets.execution.launcher import RunLauncher


class _WorkerState(threading.local):
    launcher: RunLauncher | None = None


_state = _WorkerState()


def execute_run(stage: StageContext, request: PartitionRunRequest, thread_count: int) -> str | None:
    """Execute a Dagster run in this process. Return its error message, or None if it succeeded."""
    from histoatlas_assets.execution.launcher import RunLauncher

    if not _state.launcher or _state.launcher.command_id != stage.command_id:
        close_launcher()
        _state.launcher = RunLauncher(stage.command_id)
    return _state.launcher.launch_run(stage, request, thread_count)


def close_launcher() -> None:
    """Close this thread's Dagster instance, if it has one."""
    if _state.launcher:
        _state.launcher.close()
        _state.launcher = None
