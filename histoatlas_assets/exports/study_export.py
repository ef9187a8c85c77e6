"""Export the requested results, and report those that were omitted."""

from collections.abc import Callable, Collection, Sequence
from pathlib import Path

from histoatlas_assets.errors import InputError, SlideError, StorageError, get_disk_full_message, is_read_only_error
from histoatlas_assets.exports.output_directory import ExportDirectory
from histoatlas_assets.exports.writers import ExportRegion, FileWriters, build_slide_writers, build_table_writers
from histoatlas_assets.incremental.planner import Plan
from histoatlas_assets.queries.current_results import (
    describe_missing_result,
    find_slide,
    is_outdated,
    list_outdated_results,
    scan_current_tables,
    select_table,
)
from histoatlas_assets.sources.segmentations.regions import read_region


def _validate_region(keys: Sequence[str], region: ExportRegion) -> None:
    if len(keys) != 1:
        raise InputError("A region or a box is part of one slide. Name it with --slide.")
    if isinstance(region.source, Path):
        try:
            read_region(region.source)
        except SlideError as error:
            raise InputError(str(error)) from error


def _write_files(directory: ExportDirectory, writers: FileWriters, on_written: Callable[[Path], None]) -> list[str]:
    """Write every file, and return the distinct errors of the slides that could not be exported."""
    directory.check_writable(writers)
    slide_errors = []
    for name, write in writers.items():
        try:
            with directory.write_file(name) as temporary_path:
                write(temporary_path)
            on_written(directory.path / name)
        except SlideError as error:
            slide_errors.append(str(error))
        except Exception as error:
            if message := get_disk_full_message(error):
                raise StorageError(f"{directory.path / name} cannot be written: {message}. Make room.") from error
            if is_read_only_error(error):
                raise InputError(f"{directory.path} is read-only. Choose another directory with --out.") from error
            raise
    return list(dict.fromkeys(slide_errors))


def export_study(
    plan: Plan,
    output_directory: Path,
    formats: Collection[str],
    tables: Sequence[str] = (),
    slides: Sequence[str] = (),
    region: ExportRegion | None = None,
    on_file_written: Callable[[Path], None] = lambda path: None,
) -> list[str]:
    """Export the named ``tables`` and ``slides``, or by default all. Return a message for each omitted result."""
    study = plan.study
    writers: FileWriters = {}
    omitted: list[str] = []
    region_files = [region.source] if region and isinstance(region.source, Path) else []
    directory = ExportDirectory(study, output_directory, region_files)
    if {"csv", "xlsx"} & set(formats):
        current_tables = scan_current_tables(plan)
        selected_tables = {name: select_table(plan, current_tables, name) for name in tables}
        writers |= build_table_writers(selected_tables or current_tables, formats)
        omitted += list_outdated_results(plan)
    if {"geojson", "geoparquet"} & set(formats):
        keys = [find_slide(study, name).key for name in slides] or list(study.slides)
        if region:
            _validate_region(keys, region)
        for key in keys:
            slide_writers, missing_tasks = build_slide_writers(plan, key, formats, region)
            writers |= slide_writers
            reported_tasks = missing_tasks[:1] if slides and not slide_writers else filter(is_outdated, missing_tasks)
            omitted += map(describe_missing_result, reported_tasks)
    if not writers:
        reason = f": {omitted[0]}" if omitted else ""
        raise InputError(f"{study.root} has no current results of that kind{reason}. Use `histoatlas run` first.")
    omitted += _write_files(directory, writers, on_file_written)
    if "csv" in formats and not tables:
        directory.remove_stale_files("tables", writers)
    return list(dict.fromkeys(omitted))
