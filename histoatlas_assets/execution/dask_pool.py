"""A worker pool on a Dask cluster. Workers share the study directory, so no slide or result crosses Dask's network."""

import logging
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError

from histoatlas_assets.errors import InputError, StorageError
from histoatlas_assets.execution.messages import PartitionRunRequest, RunOutcome, StageContext
from histoatlas_assets.execution.worker import execute_run

_CONNECT_TIMEOUT_S = 10


def _execute_on_worker(request: PartitionRunRequest, stage: StageContext) -> str | None:
    from distributed import get_worker
    from joblib import cpu_count

    return execute_run(stage, request, max(cpu_count() // get_worker().state.nthreads, 1))


def _get_shared_context(stage: StageContext) -> StageContext:
    return stage


class DaskPool:
    """Submit runs to the Dask scheduler at ``address``."""

    def __init__(self, address: str, log_message: Callable[[str], None]) -> None:
        try:
            from distributed import Client
        except ImportError:
            raise InputError("--scheduler requires Dask. Install HistoAtlas with its `cluster` extra.") from None
        logging.getLogger("distributed.client").setLevel(logging.CRITICAL)  # it logs tracebacks of errors it raises
        try:
            self._client = Client(address, timeout=_CONNECT_TIMEOUT_S, set_as_default=False)
        except (OSError, ValueError) as error:
            raise InputError(
                f"Cannot connect to a Dask scheduler at {address}: {error}. Start one, or correct --scheduler."
            ) from None
        self._address, self._log_message = address, log_message

    def start_workers(self, worker_count: int) -> None:
        pass

    def execute_runs(
        self, stage: StageContext, requests: Sequence[PartitionRunRequest], worker_count: int, core_count: int
    ) -> Iterator[RunOutcome]:
        """Execute the runs. Dask retries the run of a dead worker on another, up to its ``allowed-failures``."""
        from distributed import KilledWorker, as_completed
        from distributed.comm.core import CommClosedError

        if not self._client.nthreads():
            self._log_message(f"Waiting for a worker to join {self._address}.")
        # Unlike scattered data, the result of a task is recomputed if the worker that holds it dies.
        shared_stage = self._client.submit(_get_shared_context, stage, pure=False)
        futures = self._client.map(_execute_on_worker, requests, stage=shared_stage, key="histoatlas", pure=False)
        requests_by_future = dict(zip(futures, requests, strict=True))
        del futures
        for future in as_completed(requests_by_future, loop=self._client.loop):
            request = requests_by_future.pop(future)
            try:
                outcome = RunOutcome(request, future.result())
            except KilledWorker:
                outcome = RunOutcome(request, "on several Dask workers in a row", worker_crashed=True)
            except CancelledError, CommClosedError:
                raise StorageError(
                    f"The connection to the Dask cluster at {self._address} was lost. "
                    "Restart the cluster and run again: finished work is kept."
                ) from None
            future.release()  # otherwise Dask repeats the run if the worker that holds its result dies
            yield outcome

    def close(self) -> None:
        self._client.close()
