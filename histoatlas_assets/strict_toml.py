"""Read a TOML file into a model in which an unknown key is an error that suggests the nearest one."""

import difflib
import tomllib
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator
from pydantic_core import ErrorDetails

from histoatlas_assets.errors import InputError
from histoatlas_assets.text_decoding import read_text_file


class StrictModel(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _reject_unknown_keys(cls, values: Any) -> Any:
        for key in values if isinstance(values, dict) else ():
            if key not in cls.model_fields:
                nearest = difflib.get_close_matches(key.lower(), cls.model_fields, n=1, cutoff=0)[0]
                raise ValueError(f"unknown key {key!r}. Did you mean {nearest!r}? Known: {', '.join(cls.model_fields)}")
        return values


def read_toml[S: StrictModel](path: Path, model: type[S]) -> S:
    try:
        values = tomllib.loads(read_text_file(path))
    except (OSError, tomllib.TOMLDecodeError) as error:
        raise InputError(f"{path} cannot be read as TOML: {error}") from error
    return validate_model(values, model, path)


def validate_model[S: StrictModel](values: Any, model: type[S], source: object) -> S:
    """Validate ``values``, or raise InputError with a message that starts with ``source``."""
    try:
        return model.model_validate(values)
    except ValidationError as error:
        raise InputError(f"{source}: " + "\n".join(map(_format_error, error.errors()))) from error


def _format_error(details: ErrorDetails) -> str:
    location = ".".join(map(str, details["loc"])) or "top level"
    if details["type"] in ("value_error", "missing"):
        return f"{location}: {details['msg'].removeprefix('Value error, ')}"
    return f"{location}: {details['msg']}, not {details['input']!r}"
