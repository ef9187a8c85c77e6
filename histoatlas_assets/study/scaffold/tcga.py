"""Plan the download of TCGA slides and tables into a study, and add the tables to its settings."""

import gzip
import os
import re
from collections import Counter
from dataclasses import dataclass, field, replace
from itertools import chain, zip_longest
from pathlib import Path
from typing import NamedTuple

import tomlkit

from histoatlas_assets.atomic_io import write_atomically
from histoatlas_assets.errors import InputError
from histoatlas_assets.sources.gdc import listing
from histoatlas_assets.sources.gdc.client import GdcClient, is_intact
from histoatlas_assets.sources.gdc.remote import FetchError, RemoteFile, get_staging_path, read_receipt, write_receipt
from histoatlas_assets.sources.slides.discovery import SLIDE_SUFFIXES, find_slides
from histoatlas_assets.strict_toml import read_toml
from histoatlas_assets.study.settings import SETTINGS_FILE, Settings
from histoatlas_assets.text_decoding import read_text_file

_TABLES_DIRECTORY = "tables"
_PATIENT_BARCODE = re.compile(rb"TCGA-\w\w-\w{4}")


@dataclass(frozen=True)
class FetchRequest:
    projects: str
    manifest: Path | None
    limit: int | None
    slides: bool
    tables: bool
    stream: bool
    verify: bool
    gdc_url: str
    xena_url: str


class FileDownload(NamedTuple):
    path: Path
    remote: RemoteFile

    @property
    def missing_bytes(self) -> int:
        received_bytes = sum(part.stat().st_size for part in get_staging_path(self.path).parent.glob("*"))
        return max((self.remote.size_bytes or 0) - received_bytes, 0)


@dataclass
class DownloadPlan:
    """The files to fetch. Building a plan does not modify the study."""

    slides_directory: Path
    slides: list[FileDownload] = field(default_factory=list)
    tables: dict[str, FileDownload] = field(default_factory=dict)
    """The tables, by their key under [tables]."""
    downloads: list[FileDownload] = field(default_factory=list)
    receipts: list[FileDownload] = field(default_factory=list)
    """The streamed slides, which are downloaded only while a run needs them."""
    notes: list[str] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)


def _plan_slide_downloads(client: GdcClient, request: FetchRequest, plan: DownloadPlan) -> list[FileDownload]:
    projects = listing.parse_projects(request.projects)
    if bool(projects) == bool(request.manifest):
        raise InputError("Select the slides with either --projects, such as BRCA,LUAD, or --manifest.")
    if request.manifest:
        rows = listing.read_gdc_manifest(request.manifest)
        groups = {"": [row for row in rows if row.name.lower().endswith(SLIDE_SUFFIXES)]}
        if not groups[""]:
            raise InputError(
                f"{request.manifest} lists no slides. In the GDC portal, choose the data type Slide Image."
            )
        if other_file_count := len(rows) - len(groups[""]):
            plan.notes.append(f"{other_file_count:,} files of {request.manifest.name} are not slides, and are skipped.")
    else:
        groups = {project: listing.list_diagnostic_slides(client, request.gdc_url, project) for project in projects}
        if empty_projects := [name for name, rows in groups.items() if not rows]:
            plan.notes.append(f"There are no open diagnostic slides of {', '.join(empty_projects)}.")
    directory = plan.slides_directory
    name_counts = Counter(row.name.lower() for rows in groups.values() for row in rows)
    existing_paths = {Path(name).name: directory / name for name in find_slides(directory)}

    def get_destination_path(project: str, row: listing.GdcFileEntry) -> Path:
        if name_counts[row.name.lower()] > 1:
            return directory / project / row.uuid / row.name
        return existing_paths.get(row.name, directory / project / row.name)

    downloads_per_project = (
        [FileDownload(get_destination_path(name, row), row.to_remote_file(request.gdc_url)) for row in rows]
        for name, rows in groups.items()
    )
    # Interleave the projects, so that a limit takes slides from each of them.
    return [slide for slide in chain(*zip_longest(*downloads_per_project)) if slide][: request.limit]


def _plan_table_downloads(
    client: GdcClient, request: FetchRequest, root: Path, settings: Settings, plan: DownloadPlan
) -> dict[str, FileDownload]:
    tables = {}
    for key, table in listing.PAN_CANCER_TABLES.items():
        path, remote = root / _TABLES_DIRECTORY / table.name, table.to_remote_file(request.gdc_url, request.xena_url)
        configured_paths = [root / spec.path for spec in getattr(settings.tables, key)]
        if key in settings.tables.model_fields_set and path not in configured_paths:
            plan.notes.append(f"{SETTINGS_FILE} has its own `{key}`, so {table.name} is not fetched.")
            continue
        try:
            size_bytes = None if path.exists() else client.fetch_size_bytes(remote.url)
        except FetchError as error:
            plan.errors.append(f"{table.name}: {error}")
        else:
            tables[key] = FileDownload(path, replace(remote, size_bytes=size_bytes))
    return tables


def plan_downloads(client: GdcClient, root: Path, request: FetchRequest) -> DownloadPlan:
    """List the requested files, and determine which are missing or differ from the published ones."""
    if not (request.slides or request.tables):
        raise InputError("--tables-only and --slides-only leave nothing to fetch. Remove one.")
    if root.exists() and not root.is_dir():
        raise InputError(f"{root} is a file. Specify the study directory.")
    settings = read_toml(root / SETTINGS_FILE, Settings) if (root / SETTINGS_FILE).exists() else Settings()
    plan = DownloadPlan(root / settings.slides.folder)
    if request.slides:
        plan.slides = _plan_slide_downloads(client, request, plan)
        if settings.slides.manifest:
            plan.notes.append(f"Only slides with a row in {settings.slides.manifest.path} are analysed. Add these.")
    if request.tables:
        plan.tables = _plan_table_downloads(client, request, root, settings, plan)
    for files, is_streamed in ((plan.tables.values(), False), (plan.slides, request.stream)):
        for file in files:
            path, remote = file
            if not path.exists():
                (plan.receipts if is_streamed else plan.downloads).append(file)
            elif not is_intact(path, remote, checksum=request.verify):
                plan.errors.append(f"{path} differs from the published file. Move or delete it to fetch it again.")
    return plan


def write_receipts(plan: DownloadPlan) -> None:
    """Write a receipt for each streamed slide, and update the existing receipts of slides that are now downloaded."""
    for files, is_required in ((plan.receipts, True), (plan.downloads, False)):
        for path, remote in files:
            existing_receipt = read_receipt(path)
            sampled_hash = (
                existing_receipt.sampled_hash if existing_receipt and existing_receipt.md5 == remote.md5 else None
            )
            receipt = replace(remote, sampled_hash=sampled_hash)
            if (is_required or existing_receipt) and existing_receipt != receipt:
                write_receipt(path, receipt)


def _contains_any_patient(table: Path, patients: set[bytes]) -> bool:
    """Search the raw bytes and stop at the first match, because parsing these tables takes minutes."""
    if not patients or table.suffix == ".xlsx":  # The clinical workbook includes every TCGA patient.
        return True
    with gzip.open(table) if table.suffix == ".gz" else table.open("rb") as file:
        return any(not patients.isdisjoint(_PATIENT_BARCODE.findall(line)) for line in file)


def add_tables_to_settings(root: Path, plan: DownloadPlan) -> tuple[list[str], list[str]]:
    """Add the downloaded tables to the settings, preserving the existing content.

    Return the keys that were added, and the keys that were skipped because the table has none of the study's patients,
    which would make a run fail.
    """
    path = (root / SETTINGS_FILE).resolve()
    default_content = "# HistoAtlas settings. Paths are relative to this file.\n"
    document = tomlkit.parse(read_text_file(path) if path.exists() else default_content)
    configured_tables = document.get("tables", {})
    available_tables = {
        key: file.path for key, file in plan.tables.items() if key not in configured_tables and file.path.exists()
    }
    patients = {
        patient
        for name in find_slides(plan.slides_directory)
        for patient in _PATIENT_BARCODE.findall(os.fsencode(name.upper()))
    }
    added = {key: table for key, table in available_tables.items() if _contains_any_patient(table, patients)}
    for key, table in added.items():
        document.setdefault("tables", {})[key] = table.relative_to(root).as_posix()
    if added or not path.exists():
        with write_atomically(path) as staging_path:
            staging_path.write_bytes(tomlkit.dumps(document).encode())
    return list(added), [key for key in available_tables if key not in added]
