"""``histoatlas fetch tcga``: print the download size, download with progress bars, and report the outcome."""

import shutil
import sys
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import typer
from rich.filesize import decimal
from rich.progress import BarColumn, DownloadColumn, Progress, TextColumn, TimeRemainingColumn, TransferSpeedColumn

from histoatlas_assets.cli.terminal import console, error_console
from histoatlas_assets.errors import InputError
from histoatlas_assets.sources.gdc.client import GdcClient
from histoatlas_assets.sources.gdc.remote import FetchError
from histoatlas_assets.study.scaffold.tcga import (
    DownloadPlan,
    FetchRequest,
    FileDownload,
    add_tables_to_settings,
    plan_downloads,
    write_receipts,
)
from histoatlas_assets.study.settings import SETTINGS_FILE


def _format_download_size(files: list[FileDownload]) -> str:
    unknown_size_count = sum(file.remote.size_bytes is None for file in files)
    known_size = decimal(sum(file.missing_bytes for file in files))
    return f"{len(files):,} files, {known_size}" + (
        f", not counting {unknown_size_count} of unknown size" if unknown_size_count else ""
    )


def _print_download_summary(plan: DownloadPlan) -> None:
    existing_count = sum(file.path.exists() for file in (*plan.slides, *plan.tables.values()))
    console.print(
        f"{len(plan.slides):,} slides and {len(plan.tables)} tables, of which {existing_count:,} already exist."
    )
    console.print(f"To download now: {_format_download_size(plan.downloads)}.")
    if plan.receipts:
        largest = decimal(max(file.remote.size_bytes or 0 for file in plan.receipts))
        console.print(
            f"To fetch and delete one by one in a run: {_format_download_size(plan.receipts)}. The largest is "
            f"{largest}."
        )
    for note in plan.notes:
        console.print(note)


def _check_disk_space(plan: DownloadPlan) -> None:
    """Raise InputError if a device lacks the space for its downloads. Slides and tables can be on different ones."""
    needed_bytes, directories = dict[int, int](), dict[int, Path]()
    for file in plan.downloads:
        directory = next(parent for parent in file.path.absolute().parents if parent.exists())
        device = directory.stat().st_dev
        needed_bytes[device], directories[device] = needed_bytes.get(device, 0) + file.missing_bytes, directory
    for device, directory in directories.items():
        if (free_bytes := shutil.disk_usage(directory).free) < needed_bytes[device]:
            raise InputError(
                f"{directory} has {decimal(free_bytes)} free, and {decimal(needed_bytes[device])} are needed. "
                "Free disk space, or use --stream or --limit."
            )


def _download_files(client: GdcClient, files: list[FileDownload], connections: int) -> int:
    """Download ``files`` concurrently, and return the number of failures."""
    name = TextColumn("{task.description:.32}", markup=False)
    columns = name, BarColumn(), DownloadColumn(), TransferSpeedColumn(), "ETA", TimeRemainingColumn()
    with Progress(*columns, console=console, refresh_per_second=2) as bars, ThreadPoolExecutor(connections) as pool:
        total_bar = bars.add_task("All files", total=sum(file.missing_bytes for file in files))

        def download_file(number: int, file: FileDownload) -> bool:
            counted_bytes = (file.remote.size_bytes or 0) - file.missing_bytes
            bar = bars.add_task(file.path.name, total=file.remote.size_bytes, completed=counted_bytes)

            def update_progress(received_bytes: int) -> None:
                nonlocal counted_bytes
                bars.update(bar, completed=received_bytes)
                bars.advance(total_bar, received_bytes - counted_bytes)
                counted_bytes = received_bytes

            try:
                client.download_file(file.remote, file.path, persist=True, on_progress=update_progress)
            except FetchError as error:
                error_console.print(f"Failed: {file.path.name}: {error}")
                return False
            finally:
                bars.remove_task(bar)
            console.print(f"Fetched {file.path.name} ({number:,} of {len(files):,})")
            return True

        try:
            futures = [pool.submit(download_file, number, file) for number, file in enumerate(files, start=1)]
            while wait(futures, timeout=0.5).not_done:  # Ctrl-C does not interrupt a wait without a timeout
                pass
            return sum(not future.result() for future in futures)
        finally:
            client.cancel_downloads()
            pool.shutdown(cancel_futures=True)


def fetch_tcga(root: Path, request: FetchRequest, connections: int, dry_run: bool, yes: bool) -> bool:
    """Download the requested files into the study in ``root``. Return whether all of them are present."""
    with GdcClient() as client:
        try:
            plan = plan_downloads(client, root, request)
        except FetchError as error:
            error_console.print(f"Error: {error}")
            return False
        _print_download_summary(plan)
        for message in plan.errors:
            error_console.print(f"Failed: {message}")
        if dry_run or not (plan.slides or plan.tables):
            return not plan.errors
        _check_disk_space(plan)
        if plan.downloads and not yes and sys.stdin.isatty():
            typer.confirm("Start?", default=True, abort=True)
        try:
            write_receipts(plan)
            failure_count = len(plan.errors) + (
                _download_files(client, plan.downloads, connections) if plan.downloads else 0
            )
            added_kinds, unmatched_kinds = add_tables_to_settings(root, plan)
        except OSError as error:
            raise InputError(f"{error.filename} cannot be written: {error.strerror}.") from error
    if added_kinds:
        console.print(f"Added to {root / SETTINGS_FILE}: {', '.join(added_kinds)}.")
    if unmatched_kinds:
        console.print(f"Not added to the settings, as they have none of these patients: {', '.join(unmatched_kinds)}.")
    if failure_count:
        error_console.print(f"Files that are missing: {failure_count:,}. Repeat the command to resume.")
    else:
        console.print(f"Next: histoatlas run {root}" if plan.slides else "Next: add slides, or precomputed features.")
    return not failure_count
