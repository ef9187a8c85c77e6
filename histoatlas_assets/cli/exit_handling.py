"""How commands exit: without a traceback on errors that the user can fix, and without a final garbage collection."""

import atexit
import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import typer

from histoatlas_assets.errors import InputError, StorageError


def reduce_gc_frequency() -> None:
    """Run the garbage collector less often, and not at exit.

    Imports and a large study's plan create millions of long-lived objects. Scanning them takes a fifth of the time.
    """
    gc.set_threshold(200_000)
    atexit.register(lambda: None if "triton" in sys.modules else gc.freeze())  # triton would report leaks


@contextmanager
def handle_user_errors() -> Iterator[None]:
    """Print a user error as one line, and exit with status 2 for invalid input or 1 for a storage error."""
    try:
        yield
    except (InputError, StorageError) as error:
        typer.echo(f"Error: {error}", err=True)
        raise typer.Exit(2 if isinstance(error, InputError) else 1) from None
    except PermissionError as error:
        typer.echo(f"Error: {error.filename}: {error.strerror}. Grant this user access to it.", err=True)
        raise typer.Exit(1) from None
