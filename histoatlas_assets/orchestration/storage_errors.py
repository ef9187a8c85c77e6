"""Translate failures of Dagster's databases into one-line errors with a remedy."""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from sqlalchemy.exc import OperationalError

from histoatlas_assets.errors import StorageError, get_disk_full_message, is_read_only_error

_WRITE_ERROR_CODES = (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR, sqlite3.SQLITE_CANTOPEN, sqlite3.SQLITE_READONLY)
_CORRUPTION_ERROR_CODES = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)


def _find_sqlite_error(error: BaseException | None, error_codes: tuple[int, ...]) -> sqlite3.Error | None:
    """Return the SQLite error with one of the primary ``error_codes`` in the chain of ``error``, if there is one."""
    while error:
        if isinstance(error, sqlite3.Error) and getattr(error, "sqlite_errorcode", 0) & 0xFF in error_codes:
            return error
        error = error.__cause__ or error.__context__
    return None


def is_file_error(error: BaseException) -> bool:
    """Return whether the cause of ``error`` is a full disk, or a file that is corrupt or cannot be written."""
    sqlite_error = _find_sqlite_error(error, _WRITE_ERROR_CODES + _CORRUPTION_ERROR_CODES)
    return bool(sqlite_error or get_disk_full_message(error) or is_read_only_error(error))


@contextmanager
def wrap_storage_errors(home: Path) -> Iterator[None]:
    """Raise StorageError if a database of the Dagster instance in ``home`` is corrupt, full or unreachable."""
    try:
        yield
    except StorageError:
        raise
    except Exception as error:
        if sqlite_error := _find_sqlite_error(error, _CORRUPTION_ERROR_CODES):
            raise StorageError(
                f"A Dagster database in {home} is corrupt ({sqlite_error}). Delete {home / 'history'} and "
                f"{home / 'schedules'}, and run again: they hold only the run history, and no result is lost."
            ) from None
        is_unreachable = isinstance(error, OperationalError) or isinstance(error.__cause__, OperationalError)
        if not (is_unreachable or is_file_error(error)):
            raise
        cause = get_disk_full_message(error) or str(error).splitlines()[0]
        raise StorageError(
            f"Dagster cannot record runs in {home}: {cause}. Free disk space, or restore write access to its storage, "
            "and run again: finished work is kept."
        ) from None
