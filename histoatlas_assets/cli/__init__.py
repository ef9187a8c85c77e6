"""The ``histoatlas`` command. Each command imports what it needs when it runs, so that ``--help`` is fast."""

from pathlib import Path
from typing import Annotated

import typer

from histoatlas_assets import get_version
from histoatlas_assets.cli import evaluate, export, fetch, train, view
from histoatlas_assets.cli.arguments import StudyDirectoryArgument
from histoatlas_assets.cli.exit_handling import handle_user_errors

app = typer.Typer(
    help="From H&E slides and a clinical table to spatial features and survival results.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.add_typer(fetch.app, name="fetch")


def _print_version(is_requested: bool) -> None:
    if is_requested:
        typer.echo(f"histoatlas {get_version()}")
        raise typer.Exit


@app.callback()
def _define_global_options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the version.")] = False,
) -> None:
    pass


@app.command()
def demo(
    directory: Annotated[Path, typer.Argument(help="The directory in which to create the study.")] = Path("demo-study"),
    full: Annotated[bool, typer.Option("--full", help="Add the companion methods.")] = False,
) -> None:
    """Generate a synthetic study, run it, and print its findings."""
    from histoatlas_assets.cli.demo import run_demo

    with handle_user_errors():
        raise typer.Exit(0 if run_demo(directory, full) else 1)


@app.command()
def init(study: StudyDirectoryArgument) -> None:
    """Write histoatlas.toml from the files in the study directory, and list the remaining problems."""
    from histoatlas_assets.cli.init import write_settings

    with handle_user_errors():
        write_settings(study)


@app.command()
def run(
    study: StudyDirectoryArgument,
    only: Annotated[
        str | None, typer.Option(metavar="A,B", help="Update only these results and their dependencies.")
    ] = None,
    workers: Annotated[
        int | None, typer.Option(min=1, help="The number of worker processes, which share the cores.")
    ] = None,
    scheduler: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Run on the Dask cluster at this address.")
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Run 3 cancer types, 10 features and 500 patients, into results-dry-run/.")
    ] = False,
    retry_failed: Annotated[
        bool, typer.Option("--retry-failed", help="Retry tasks that have reached max_attempts.")
    ] = False,
) -> None:
    """Bring the results up to date.

    Exit status: 0, success; 1, some slides or assets failed and the rest finished; 2, invalid settings or tables.
    """
    from histoatlas_assets.cli.run import run_study

    with handle_user_errors():
        raise typer.Exit(0 if run_study(study, only, workers, scheduler, dry_run, retry_failed) else 1)


@app.command()
def status(study: StudyDirectoryArgument) -> None:
    """Show what is done, stale, excluded or failed, and why."""
    from histoatlas_assets.cli.status import print_status

    with handle_user_errors():
        print_status(study)


@app.command()
def prune(
    study: StudyDirectoryArgument,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="List the results without deleting them.")] = False,
) -> None:
    """Delete the results of slides that were removed from the study."""
    from histoatlas_assets.cli.prune import prune_study

    with handle_user_errors():
        prune_study(study, dry_run)


@app.command()
def ui(study: StudyDirectoryArgument, port: Annotated[int, typer.Option(min=1, max=65535)] = 3000) -> None:
    """Open the study in the Dagster UI, on loopback. While it runs, new slides are processed automatically."""
    from histoatlas_assets.cli.ui import serve_ui

    with handle_user_errors():
        serve_ui(study, port)


for command in (view.view, export.export, train.train, evaluate.evaluate):
    app.command()(command)
