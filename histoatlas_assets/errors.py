"""Errors that a user can fix. Each message names the file, the cause and the fix, and is shown without a traceback."""

import errno
import os
from collections.abc import Iterable
from typing import TypeGuard

_DISK_FULL_MESSAGES = tuple(os.strerror(code) for code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG))


class _UserError(Exception):
    def _render_traceback_(self) -> list[str]:
        """Return the lines that IPython shows instead of a traceback."""
        return [f"{type(self).__name__}: {self}"]


class InputError(_UserError):
    """The settings, a table or a model are invalid. Nothing was changed."""


class SlideError(_UserError):
    """One slide cannot be processed; the others can."""


class StorageError(_UserError):
    """The results cannot be written. The run stops, and no task is counted as failed."""


def get_disk_full_message(error: BaseException | None) -> str | None:
    """Return the system's disk-full message if it is in the exception chain. Libraries keep the text but not errno."""
    while error:
        for message in _DISK_FULL_MESSAGES:
            if message in str(error):
                return message
        error = error.__cause__ or error.__context__
    return None


def is_read_only_error(error: BaseException) -> TypeGuard[OSError]:
    return isinstance(error, OSError) and error.errno in (errno.EACCES, errno.EPERM, errno.EROFS)


def format_truncated_list(names: Iterable[str], max_count: int = 5, separator: str = ", ") -> str:
    """Format names for a message, as in ``a, b, c and 1,200 more``."""
    all_names = list(names)
    text, hidden_count = separator.join(all_names[:max_count]), len(all_names) - max_count
    return f"{text} and {hidden_count:,} more" if hidden_count > 0 else text
