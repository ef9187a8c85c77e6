"""The interface that worker pools implement."""

from collections.abc import Iterator, Sequence
from typing import Protocol

from histoatlas_assets.execution.messages import PartitionRunRequest, RunOutcome, StageContext


class WorkerPool(Protocol):
    """``worker_count`` is the runner's suggestion. The ``--workers`` option, or a cluster's size, overrides it."""

    def start_workers(self, worker_count: int) -> None:
        """Start workers in the background, ahead of the runs that will need them."""

    def execute_runs(
        self, stage: StageContext, requests: Sequence[PartitionRunRequest], worker_count: int, core_count: int
    ) -> Iterator[RunOutcome]:
        """Execute each request, and yield the outcomes in order of completion. Local workers share ``core_count``."""

    def close(self) -> None:
        """Release the workers. Calling it again has no effect."""
