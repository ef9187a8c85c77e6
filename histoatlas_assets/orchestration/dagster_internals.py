"""Every use of Dagster's private modules and methods. Review this module when upgrading Dagster.

Most of it is a faster implementation of Dagster's SQLite storage, on the same files, for a process that launches
many runs. Dagster builds an engine, compiles the statement and syncs the disk for every query, and migrates a new
database for every run, which is most of the orchestration cost of a slide. The subclasses here keep their connections
open, and copy an empty database.
"""

import logging
import sqlite3
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Self

import dagster as dg
import sqlalchemy as db
from dagster._core.definitions.data_version import CODE_VERSION_TAG, DATA_VERSION_TAG
from dagster._core.events import StepMaterializationData
from dagster._core.instance import InstanceRef
from dagster._core.instance.utils import RUNLESS_JOB_NAME, RUNLESS_RUN_ID
from dagster._core.storage.event_log import SqliteEventLogStorage
from dagster._core.storage.event_log.schema import SqlEventLogStorageTable
from dagster._core.storage.event_log.sqlite.sqlite_event_log import INDEX_SHARD_NAME
from dagster._core.storage.noop_compute_log_manager import NoOpComputeLogManager
from dagster._core.storage.runs import SqliteRunStorage
from dagster._utils.schedules import is_valid_cron_string

from histoatlas_assets.atomic_io import write_atomically

NO_COMPUTE_LOGS = {"module": NoOpComputeLogManager.__module__, "class": NoOpComputeLogManager.__name__}
"""The ``compute_logs`` setting that leaves a run's standard output uncaptured."""

_BUSY_TIMEOUT_S = 60
_STATEMENT_TIMEOUT_MS, _POOL_RECYCLE_S, _MAX_OVERFLOW_CONNECTIONS = 600_000, 60, 4


def is_valid_cron_expression(expression: str) -> bool:
    return is_valid_cron_string(expression)


def create_instance(home: Path, overrides: Mapping[str, Any]) -> dg.DagsterInstance:
    """Open the instance in ``home``. The top-level keys of ``overrides`` replace those of its ``dagster.yaml``."""
    return dg.DagsterInstance.from_ref(InstanceRef.from_dir(str(home), overrides=overrides))


def enable_connection_pooling(instance: dg.DagsterInstance) -> None:
    """Keep connections to Postgres open, instead of making one for each query."""
    instance.optimize_for_webserver(_STATEMENT_TIMEOUT_MS, _POOL_RECYCLE_S, _MAX_OVERFLOW_CONNECTIONS)


def is_sqlite(instance: dg.DagsterInstance) -> bool:
    return isinstance(instance.event_log_storage, SqliteEventLogStorage)


def build_version_tags(code_version: str, data_version: str) -> dict[str, str]:
    """Build the tags in which Dagster stores the versions of a materialization."""
    return {CODE_VERSION_TAG: code_version, DATA_VERSION_TAG: data_version}


def get_logged_data_versions(instance: dg.DagsterInstance, asset_name: str, is_partitioned: bool) -> dict[str, str]:
    """Return the data version of the latest materialization by partition key, which is "" if there are none."""
    asset_key = dg.AssetKey(asset_name)
    if is_partitioned:
        tags_by_key = instance.event_log_storage.get_latest_tags_by_partition(
            asset_key, dg.DagsterEventType.ASSET_MATERIALIZATION, [DATA_VERSION_TAG]
        )
        return {key: tags[DATA_VERSION_TAG] for key, tags in tags_by_key.items()}
    event = instance.get_latest_materialization_event(asset_key)
    tags = event.asset_materialization.tags if event and event.asset_materialization else None
    return {"": tags[DATA_VERSION_TAG]} if tags and DATA_VERSION_TAG in tags else {}


def store_materializations(instance: dg.DagsterInstance, materializations: Sequence[dg.AssetMaterialization]) -> None:
    """Store runless materializations of one asset: a batched ``instance.report_runless_asset_event``."""
    entries = [
        dg.EventLogEntry(  # type: ignore[no-untyped-call]
            error_info=None,
            level=logging.INFO,
            user_message="",
            run_id=RUNLESS_RUN_ID,
            timestamp=time.time(),
            job_name=RUNLESS_JOB_NAME,
            dagster_event=dg.DagsterEvent(
                dg.DagsterEventType.ASSET_MATERIALIZATION.value,
                RUNLESS_JOB_NAME,
                event_specific_data=StepMaterializationData(materialization),
            ),
        )
        for materialization in materializations
    ]
    storage = instance.event_log_storage
    if isinstance(storage, PooledSqliteEventLogStorage):
        storage.store_runless_materializations(entries)
    else:
        storage.store_event_batch(entries)


def _create_engine(get_path: Callable[[], str]) -> db.Engine:
    def open_connection() -> sqlite3.Connection:
        connection = sqlite3.connect(get_path(), timeout=_BUSY_TIMEOUT_S, check_same_thread=False)
        try:
            connection.execute("PRAGMA synchronous = NORMAL")  # with a write-ahead log, power loss cannot corrupt it
        except sqlite3.Error:
            connection.close()
            raise
        return connection

    return db.create_engine("sqlite://", creator=open_connection, poolclass=db.QueuePool)


class PooledSqliteRunStorage(SqliteRunStorage):
    """Run storage that keeps its connection open."""

    @classmethod
    def from_config_value(cls, inst_data: Any, config_value: Mapping[str, Any]) -> Self:
        return cls.from_local(inst_data=inst_data, **config_value)

    @cached_property
    def _pooled_engine(self) -> db.Engine:
        return _create_engine(lambda: self._conn_string.removeprefix("sqlite:///"))

    @contextmanager
    def connect(self) -> Iterator[db.Connection]:
        with self._pooled_engine.begin() as connection:
            yield connection

    def dispose(self) -> None:
        self._pooled_engine.dispose()


class PooledSqliteEventLogStorage(SqliteEventLogStorage):
    """Event log storage that keeps connections open to the index shard and to the latest run's shard."""

    def __init__(self, base_dir: str, inst_data: Any = None) -> None:
        self._open_shard = INDEX_SHARD_NAME
        self._index_engine = _create_engine(lambda: self.path_for_shard(INDEX_SHARD_NAME))
        self._run_engine = _create_engine(lambda: self.path_for_shard(self._open_shard))
        self._known_tables: set[str] = set()
        super().__init__(base_dir, inst_data)

    @classmethod
    def from_config_value(cls, inst_data: Any, config_value: Mapping[str, Any]) -> Self:
        return cls(inst_data=inst_data, **config_value)

    @cached_property
    def _empty_database(self) -> bytes:
        with TemporaryDirectory() as directory:
            path = Path(directory, "empty.db")
            self._initdb(db.create_engine(f"sqlite:///{path}", poolclass=db.NullPool))
            with closing(sqlite3.connect(path)) as connection:
                connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")
            return path.read_bytes()

    @contextmanager
    def _connect(self, shard: str) -> Iterator[db.Connection]:
        with self._db_lock:
            if shard not in (INDEX_SHARD_NAME, self._open_shard):
                self._run_engine.dispose()
                path = Path(self.path_for_shard(shard))
                if not path.exists():
                    with write_atomically(path) as staging_path:
                        staging_path.write_bytes(self._empty_database)
                self._open_shard = shard
            engine = self._index_engine if shard == INDEX_SHARD_NAME else self._run_engine
            with engine.begin() as connection:
                yield connection

    def store_runless_materializations(self, entries: Sequence[dg.EventLogEntry]) -> None:
        """Store materializations of one asset in one transaction. Asset queries read only the index shard."""
        table = SqlEventLogStorageTable
        statement = table.insert().returning(table.c.id, sort_by_parameter_order=True)
        rows = [self._event_to_row(entry) for entry in entries]
        with self.index_transaction() as connection:
            event_ids = connection.execute(statement, rows).scalars().all()
            self._store_asset_event_tags(connection, entries, event_ids)
            self._store_asset_event(connection, entries[-1], event_ids[-1])

    def has_table(self, table_name: str) -> bool:
        if table_name not in self._known_tables and super().has_table(table_name):
            self._known_tables.add(table_name)
        return table_name in self._known_tables

    def dispose(self) -> None:
        self._index_engine.dispose()
        self._run_engine.dispose()
        super().dispose()
