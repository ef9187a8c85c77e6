"""List remote files: a project's diagnostic slides, the rows of a GDC manifest, and the pan-cancer tables."""

import difflib
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, NamedTuple

from pydantic import AliasChoices, AliasPath, BaseModel, Field, StringConstraints, ValidationError

from histoatlas_assets.errors import InputError
from histoatlas_assets.sources.gdc.client import GdcClient
from histoatlas_assets.sources.gdc.remote import FetchError, RemoteFile
from histoatlas_assets.sources.tables.parsing.text import read_text_table
from histoatlas_core.cohort.selection import TCGA_TYPES

_PAGE_ROWS = 1000


class PanCancerTable(NamedTuple):
    name: str
    uuid: str | None
    """None for a file on the Xena hub."""
    md5: str | None

    def to_remote_file(self, gdc_url: str, xena_url: str) -> RemoteFile:
        return RemoteFile(
            f"{gdc_url}/data/{self.uuid}" if self.uuid else f"{xena_url}/download/{self.name}", md5=self.md5
        )


PAN_CANCER_TABLES = {
    "clinical": PanCancerTable(
        "TCGA-CDR-SupplementalTableS1.xlsx", "1b5f413e-a8d1-4d10-92eb-7c4ae739ed81", "a4591b2dcee39591f59e5e25a6ce75fa"
    ),
    "purity": PanCancerTable(
        "TCGA_mastercalls.abs_tables_JSedit.fixed.txt",
        "4f277128-f793-4354-a13d-30cc7fe9f6b5",
        "8ea2ca92c8ae58350538999dfa1174da",
    ),
    "categorical": PanCancerTable("Subtype_Immune_Model_Based.txt.gz", None, None),
    "mutations": PanCancerTable(
        "mc3.v0.2.8.PUBLIC.maf.gz", "1c8cfe5f-e52d-41ba-94da-f15ea1337efc", "639ad8f8386e98dacc22e439188aa8fa"
    ),
    "expression": PanCancerTable(
        "EBPlusPlusAdjustPANCAN_IlluminaHiSeq_RNASeqV2.geneExp.tsv",
        "3586c0da-64d0-4b74-a449-5ff4d9136611",
        "02e72c33071307ff6570621480d3c90b",
    ),
}
"""The tables, by their key under [tables]."""


class GdcFileEntry(BaseModel, frozen=True):
    """A file entry from the GDC API or a manifest. Its name and UUID are validated for use in a path and a URL."""

    uuid: Annotated[
        str,
        StringConstraints(pattern=r"^[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}$", to_lower=True),
        Field(validation_alias=AliasChoices("file_id", "id")),
    ]
    name: Annotated[
        str,
        StringConstraints(pattern=r"^[A-Za-z0-9][A-Za-z0-9 ._,+()-]*$", max_length=200),
        Field(validation_alias=AliasChoices("file_name", "filename")),
    ]
    md5: Annotated[
        str,
        StringConstraints(pattern=r"^[0-9a-fA-F]{32}$", to_lower=True),
        Field(validation_alias=AliasChoices("md5sum", "md5")),
    ]
    size_bytes: Annotated[int, Field(gt=0, validation_alias=AliasChoices("file_size", "size"))]

    def to_remote_file(self, gdc_url: str) -> RemoteFile:
        return RemoteFile(f"{gdc_url}/data/{self.uuid}", self.size_bytes, self.md5)


class _FilesPage(BaseModel):
    hits: list[GdcFileEntry] = Field(validation_alias=AliasPath("data", "hits"))
    total: int = Field(validation_alias=AliasPath("data", "pagination", "total"))


def _describe_validation_error(error: ValidationError) -> str:
    detail = error.errors()[0]
    location = f"`{detail['loc'][-1]}`" if detail["loc"] else "the response"
    return (
        f"{location} is missing"
        if detail["type"] == "missing"
        else f"{location} cannot be {str(detail['input'])[:80]!r}"
    )


def parse_projects(text: str) -> list[str]:
    """Parse a list such as ``BRCA, tcga-luad``, or ``all``, into distinct project codes."""
    codes = [code.removeprefix("TCGA-") for code in text.upper().replace(",", " ").split()]
    if codes == ["ALL"]:
        return [code for code in TCGA_TYPES if code != "LAML"]  # LAML is a leukaemia and has no diagnostic slides
    for code in codes:
        if code not in TCGA_TYPES:
            nearest = difflib.get_close_matches(code, TCGA_TYPES, n=1, cutoff=0)[0]
            raise InputError(f"{code} is not a TCGA project. Did you mean {nearest}? Known: {', '.join(TCGA_TYPES)}.")
    return list(dict.fromkeys(codes))


def list_diagnostic_slides(client: GdcClient, gdc_url: str, project: str) -> list[GdcFileEntry]:
    """Return the project's open-access diagnostic slides, sorted by UUID."""
    required_values = {
        "cases.project.project_id": f"TCGA-{project}",
        "data_type": "Slide Image",
        "experimental_strategy": "Diagnostic Slide",
        "access": "open",
    }
    filters = [{"op": "in", "content": {"field": field, "value": [value]}} for field, value in required_values.items()]
    query = {
        "filters": {"op": "and", "content": filters},
        "fields": "file_id,file_name,file_size,md5sum",
        "sort": "file_id:asc",
        "format": "JSON",
        "size": _PAGE_ROWS,
    }
    url, rows = f"{gdc_url}/files", list[GdcFileEntry]()
    while True:
        try:
            page = _FilesPage.model_validate_json(client.post_json(url, {**query, "from": len(rows)}))
        except ValidationError as error:
            raise FetchError(
                f"{url} returned an invalid list of files: {_describe_validation_error(error)}. "
                "Check the URL, or try again later."
            ) from error
        rows += page.hits
        if not page.hits or len(rows) >= page.total:
            break
    distinct = {row.uuid: row for row in rows}
    if len(distinct) != page.total:
        raise FetchError(f"{url} listed {len(distinct)} of TCGA-{project}'s {page.total} slides. Try again.")
    return sorted(distinct.values(), key=lambda row: row.uuid)


def read_gdc_manifest(path: Path) -> Sequence[GdcFileEntry]:
    """Return the distinct entries of a manifest exported from the GDC portal."""
    entries = []
    for number, row in enumerate(read_text_table(path, required=["id", "filename", "md5", "size"]).to_dicts(), start=1):
        try:
            entries.append(GdcFileEntry.model_validate(row))
        except ValidationError as error:
            raise InputError(
                f"{path}, row {number}: {_describe_validation_error(error)}. "
                "Use the manifest unmodified, as the GDC portal exports it."
            ) from error
    return list(dict.fromkeys(entries))
