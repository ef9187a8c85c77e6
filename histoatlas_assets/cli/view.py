"""``histoatlas view``."""

import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Annotated

import typer

from histoatlas_assets.cli.arguments import StudyDirectoryArgument
from histoatlas_assets.cli.exit_handling import handle_user_errors
from histoatlas_assets.errors import InputError

LOOPBACK = "127.0.0.1"


def open_listening_socket(port: int) -> socket.socket:
    """Listen on ``port`` of the loopback interface. Raise InputError if it is unavailable."""
    try:
        return socket.create_server((LOOPBACK, port))
    except OSError as error:
        raise InputError(f"Port {port} cannot be used: {error.strerror}. Choose another with --port.") from None


def view(
    study: StudyDirectoryArgument,
    port: Annotated[int, typer.Option(min=0, max=65535, help="The port. 0 selects a free one.")] = 8050,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Show the results of `run --dry-run`.")] = False,
) -> None:
    """Explore the results in a browser, from a finding down to the cells. The server listens on loopback only."""
    import uvicorn

    from histoatlas_assets.explorer.server import create_app, warm_caches
    from histoatlas_assets.study.study import Study

    with handle_user_errors():
        app = create_app(Study(study, dry_run=dry_run))  # rejects invalid settings and newer result formats
        listener = open_listening_socket(port)
    with listener, suppress(KeyboardInterrupt), ThreadPoolExecutor(1) as background:
        server = uvicorn.Server(uvicorn.Config(app, log_level="warning", ws="none"))
        typer.echo(f"Open http://{LOOPBACK}:{listener.getsockname()[1]} in a browser. Ctrl-C stops it.")
        background.submit(warm_caches, app)
        server.run([listener])
