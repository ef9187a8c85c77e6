"""Messages between the runner and its worker processes."""

import socket
import uuid
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from histoatlas_assets import get_version


@dataclass(frozen=True)
class StageContext:
    """The state that the runs of one stage share. A worker reuses its plan until the context changes."""

    pickled_study: bytes = field(repr=False, compare=False)
    """A snapshot, so that every worker has the same settings and slides even if the user edits them."""
    home: Path
    """The directory of the Dagster instance."""
    command_id: uuid.UUID = field(default_factory=uuid.uuid4)
    """Shared by all stages of one command, during which a worker keeps the Dagster instance open."""
    host: str = field(default_factory=socket.gethostname)
    release: str = field(default_factory=get_version)
    stage_id: uuid.UUID = field(default_factory=uuid.uuid4)


class PartitionRunRequest(NamedTuple):
    """One Dagster run: the names of the assets to materialize for one partition key."""

    key: str
    asset_names: tuple[str, ...]


class RunOutcome(NamedTuple):
    """The result of a run. If ``worker_crashed`` is True, ``error`` describes how the process exited."""

    request: PartitionRunRequest
    error: str | None = None
    worker_crashed: bool = False
