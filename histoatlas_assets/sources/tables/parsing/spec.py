"""The options of a table in ``histoatlas.toml``."""

import codecs
import re
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, StringConstraints, field_validator

from histoatlas_assets.strict_toml import StrictModel

NonEmptyString = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]


class TableSpec(StrictModel):
    path: str
    id: str | None = None
    """The name of the patient ID column."""
    columns: str | None = None
    """A regular expression that selects the columns to use."""
    rename: dict[str, NonEmptyString] = {}  # noqa: RUF012
    """Maps the file's column names to HistoAtlas column names."""
    values: dict[str, dict[str, str]] = {}  # noqa: RUF012
    """For each column, maps the file's codes to the values that they represent."""
    sheet: str | None = None
    decimal: Literal[".", ","] | None = None
    encoding: str | None = None
    """The Python codec for a text file without a byte order mark. The default is UTF-8."""
    separator: Literal["\t", ";", ",", "|"] | None = None
    """By default, the character that splits the header row."""

    @field_validator("path")
    @classmethod
    def _normalize_path(cls, path: str) -> str:
        return path.replace("\\", "/")

    @field_validator("columns")
    @classmethod
    def _validate_pattern(cls, pattern: str | None) -> str | None:
        try:
            re.compile(pattern or "")
        except re.error as error:
            raise ValueError(f"{pattern!r} is not a valid regular expression: {error}") from error
        return pattern

    @field_validator("encoding")
    @classmethod
    def _validate_encoding(cls, encoding: str | None) -> str | None:
        if not encoding:
            return encoding
        try:
            "a".encode(encoding)  # Unlike codecs.lookup, this rejects binary codecs such as base64.
        except (LookupError, UnicodeError) as error:
            raise ValueError(f"unknown text encoding {encoding!r}. Use a name such as cp1252 or shift_jis") from error
        return codecs.lookup(encoding).name


class FeatureSpec(TableSpec):
    cancer_type: NonEmptyString | None = None
    """The cancer type of every patient in this table."""
    log1p: bool = False


class MatrixSpec(TableSpec):
    patients: Literal["rows", "columns"] | None = None
    """Whether patients are the rows or the columns. Detected by default."""


class ExpressionSpec(MatrixSpec):
    scale: Literal["counts", "linear", "log"] | None = None
    gene_ids: str | None = None
    """The path of a table of gene IDs and symbols, which takes precedence over the built-in mapping."""


class ContinuousSpec(MatrixSpec):
    name: NonEmptyString | None = None
    """The name of the target set. Tables with the same name are merged."""


class CategoricalSpec(TableSpec):
    name: NonEmptyString | None = None


def ensure_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def _expand_paths(value: Any) -> Iterator[Any]:
    for item in ensure_list(value):
        if isinstance(item, dict) and item.get("path"):
            yield from (item | {"path": path} for path in ensure_list(item["path"]))
        else:
            yield {"path": item} if isinstance(item, str) else item


ONE_OR_MANY = BeforeValidator(lambda value: list(_expand_paths(value)))
"""Accepts a path, an inline table, or a list of either. An inline table may list several paths with shared options."""
