"""Show the progress of a run: bars on a terminal, and otherwise a periodic log line."""

import time
from collections.abc import Callable
from datetime import timedelta

from rich.progress import (
    BarColumn,
    MofNCompleteColumn,
    Progress,
    ProgressColumn,
    Task,
    TimeElapsedColumn,
    TimeRemainingColumn,
)
from rich.text import Text

from histoatlas_assets.cli.terminal import console

_LOG_INTERVAL_S = 30


class _ActiveAssetsColumn(ProgressColumn):
    def __init__(self, get_active_assets: Callable[[], list[str]]) -> None:
        super().__init__()
        self._get_active_assets = get_active_assets

    def render(self, task: Task) -> Text:
        return Text("" if task.finished else ", ".join(self._get_active_assets()), "dim")


class StageProgress(Progress):
    """One progress bar for each stage, with the names of the assets that are being computed."""

    def __init__(self, get_active_assets: Callable[[], list[str]]) -> None:
        columns = (
            BarColumn(24),
            MofNCompleteColumn(),
            TimeElapsedColumn(),
            "ETA",
            TimeRemainingColumn(),
            _ActiveAssetsColumn(get_active_assets),
        )
        super().__init__(
            "{task.description}", *columns, console=console, speed_estimate_period=24 * 3600, refresh_per_second=2
        )
        self._last_log_time = time.monotonic()

    def update_stage(self, title: str, finished: int, total: int) -> None:
        if not finished:
            self.add_task(title, total=total)
        bar = self.tasks[-1]
        self.update(bar.id, completed=finished)
        is_log_due = time.monotonic() - self._last_log_time >= _LOG_INTERVAL_S
        if not console.is_terminal and 0 < finished < total and is_log_due:
            remaining = timedelta(seconds=round((bar.elapsed or 0) * (total - finished) / finished))
            console.print(f"{bar.description}: {finished} of {total}, ETA {remaining}")
            self._last_log_time = time.monotonic()
