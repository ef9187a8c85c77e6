"""``histoatlas export``."""

from pathlib import Path
from typing import Annotated

import typer

from histoatlas_assets.cli.arguments import StudyDirectoryArgument
from histoatlas_assets.cli.exit_handling import handle_user_errors
from histoatlas_assets.errors import InputError

_TABLE_FORMATS, _SLIDE_FORMATS = ("csv", "xlsx"), ("geojson", "geoparquet")
_FORMAT_ALIASES = {"excel": "xlsx", "qupath": "geojson"}
_MAX_COORDINATE_UM = 1e7


def _parse_formats(arguments: list[str], has_tables: bool, has_slides: bool) -> list[str]:
    names = [name.strip().lower() for argument in arguments for name in argument.split(",")]
    formats = [_FORMAT_ALIASES.get(name, name) for name in names]
    if not formats:
        formats = [*(_TABLE_FORMATS if has_tables or not has_slides else ()), *(["geojson"] if has_slides else ())]
    known_formats = _TABLE_FORMATS + _SLIDE_FORMATS
    if unknown_formats := [name for name in formats if name not in known_formats]:
        raise InputError(f"--format does not know {unknown_formats[0]!r}. Choose from {', '.join(known_formats)}.")
    if has_tables and set(_TABLE_FORMATS).isdisjoint(formats):
        raise InputError(f"--table needs --format {' or '.join(_TABLE_FORMATS)}.")
    if has_slides and set(_SLIDE_FORMATS).isdisjoint(formats):
        raise InputError(f"A slide needs --format {' or '.join(_SLIDE_FORMATS)}.")
    return formats


def _parse_box(text: str) -> tuple[float, float, float, float]:
    try:
        left, top, right, bottom = map(float, text.split(","))
    except ValueError:
        left = top = right = bottom = 0
    limit = _MAX_COORDINATE_UM
    if not (-limit < left < right < limit and -limit < top < bottom < limit):
        raise InputError(f"--box {text} is not left,top,right,bottom in µm, such as 1000,2000,1500,2500.")
    return left, top, right, bottom


def export(
    study: StudyDirectoryArgument,
    formats: Annotated[
        list[str] | None,
        typer.Option(
            "--format",
            metavar="A,B",
            help="csv or xlsx for the tables; geojson (QuPath) or geoparquet for nuclei, tissue and bands. "
            "By default csv and xlsx, or with --slide, geojson.",
        ),
    ] = None,
    out: Annotated[Path | None, typer.Option(help="The output directory. By default STUDY/exports.")] = None,
    table: Annotated[list[str] | None, typer.Option(metavar="NAME", help="Only this table. Can be repeated.")] = None,
    slide: Annotated[list[str] | None, typer.Option(metavar="NAME", help="Only this slide. Can be repeated.")] = None,
    region: Annotated[Path | None, typer.Option(help="Only inside this QuPath, ASAP or ImageScope annotation.")] = None,
    box: Annotated[str | None, typer.Option(metavar="L,T,R,B", help="Only inside this box, in µm.")] = None,
) -> None:
    """Write the current results for QuPath, GIS tools and spreadsheets.

    Exit status: 0, all written; 1, some results were stale or damaged and the rest were written; 2, nothing written.
    """
    from histoatlas_assets.cli.terminal import console, error_console
    from histoatlas_assets.exports.study_export import export_study
    from histoatlas_assets.exports.writers import ExportRegion
    from histoatlas_assets.orchestration.home import get_dagster_home, use_hash_cache
    from histoatlas_assets.queries.staleness import describe_reading_caveats, truncate_lines
    from histoatlas_assets.queries.stored_results import build_reading_plan
    from histoatlas_assets.study.study import Study

    with handle_user_errors():
        if region and box:
            raise InputError("Give --region or --box, and not both.")
        region_source = _parse_box(box) if box else region
        export_region = ExportRegion(region_source) if region_source else None
        format_names = _parse_formats(formats or [], bool(table), bool(slide or export_region))
        opened_study, output_directory = Study(study), out or study / "exports"
        with use_hash_cache(get_dagster_home(opened_study.root)):
            plan = build_reading_plan(opened_study)
            for caveat in describe_reading_caveats(plan):
                error_console.print(f"Note: {caveat}")
            omitted = export_study(
                plan, output_directory, format_names, table or (), slide or (), export_region, console.print
            )
    if omitted:
        for line in truncate_lines([f"Left out: {reason}" for reason in omitted]):
            error_console.print(line)
        error_console.print(f"{len(omitted)} left out in all. `histoatlas run` recomputes stale and damaged results.")
        raise typer.Exit(1)
