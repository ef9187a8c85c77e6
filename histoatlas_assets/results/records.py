"""The record stored with each result."""

from dataclasses import dataclass, field
from typing import Any

from pydantic import TypeAdapter


@dataclass(slots=True)
class Record:
    """The provenance of one result or failure. The field names are part of the stored format."""

    fingerprint: str
    """A hash of the inputs, the code version and the upstream data versions. It is empty during a commit."""
    data_version: str
    """The version that downstream fingerprints use: the asset's output digest, or else the fingerprint."""
    code_version: int
    release: str
    inputs: dict[str, Any]
    outputs: list[str] = field(default_factory=list)
    """The output files and directories, relative to the results directory."""
    measures: dict[str, Any] = field(default_factory=dict)
    finished_at: str = ""
    error: str | None = None
    attempts: int = 0
    """For a failure, the number of consecutive attempts."""
    stamp: str | None = None
    """For the failure of a slide, a hash of the sizes and modification times of its files."""
    files: dict[str, tuple[int, str]] | None = None
    """The size in bytes and the content hash of each output file, by relative path. Format 1 records have none."""


_RECORD_ADAPTER = TypeAdapter(Record)


def parse_record(text: bytes) -> Record:
    """Parse a record from JSON. Raise ValueError if it is malformed, lacks a field or has a field of the wrong type."""
    return _RECORD_ADAPTER.validate_json(text)
