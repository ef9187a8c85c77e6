"""``histoatlas fetch``."""

from pathlib import Path
from typing import Annotated

import typer

from histoatlas_assets.cli.exit_handling import handle_user_errors

app = typer.Typer(help="Download public data into a study.", no_args_is_help=True, rich_markup_mode=None)


def _create_flag_option(name: str, description: str) -> typer.models.OptionInfo:
    option: typer.models.OptionInfo = typer.Option(name, help=description)
    return option


@app.command()
def tcga(
    study: Annotated[Path, typer.Argument(help="The study directory. It is created if it does not exist.")],
    projects: Annotated[str, typer.Option(metavar="A,B", help="TCGA projects, such as BRCA,LUAD; or all.")] = "",
    manifest: Annotated[Path | None, typer.Option(help="A GDC manifest that lists slides.")] = None,
    limit: Annotated[
        int | None, typer.Option(min=1, help="The total number of slides, divided among the projects.")
    ] = None,
    tables_only: Annotated[bool, _create_flag_option("--tables-only", "Fetch no slides.")] = False,
    slides_only: Annotated[bool, _create_flag_option("--slides-only", "Fetch no tables.")] = False,
    stream: Annotated[
        bool, _create_flag_option("--stream", "Let `run` fetch each slide, process it and delete it.")
    ] = False,
    verify: Annotated[
        bool, _create_flag_option("--verify", "Verify the checksums of files that already exist.")
    ] = False,
    dry_run: Annotated[bool, _create_flag_option("--dry-run", "Print the download size, and exit.")] = False,
    yes: Annotated[bool, _create_flag_option("--yes", "Do not ask before starting.")] = False,
    connections: Annotated[int, typer.Option(min=1, max=16, help="The number of concurrent downloads.")] = 4,
    gdc_url: Annotated[str, typer.Option(envvar="HISTOATLAS_GDC_URL")] = "https://api.gdc.cancer.gov",
    xena_url: Annotated[str, typer.Option(envvar="HISTOATLAS_XENA_URL")] = "https://pancanatlas.xenahubs.net",
) -> None:
    """Download TCGA's diagnostic slides and pan-cancer tables, and write the settings. Repeat it to resume.

    Exit status: 0, all files are present; 1, a download failed; 2, the request is invalid and nothing was changed.
    """
    from histoatlas_assets.cli.fetch_tcga import fetch_tcga
    from histoatlas_assets.study.scaffold.tcga import FetchRequest

    with handle_user_errors():
        request = FetchRequest(
            projects=projects,
            manifest=manifest,
            limit=limit,
            slides=not tables_only,
            tables=not slides_only,
            stream=stream,
            verify=verify,
            gdc_url=gdc_url.rstrip("/"),
            xena_url=xena_url.rstrip("/"),
        )
        raise typer.Exit(0 if fetch_tcga(study, request, connections, dry_run, yes) else 1)
