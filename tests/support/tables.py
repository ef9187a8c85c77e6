"""Helpers that write tables and read them through ``StudyTables``."""

import json

import numpy as np
import pytest

from histoatlas_assets.errors import InputError
from histoatlas_assets.study.settings.tables import TableSettings
from histoatlas_assets.study.tables import StudyTables


def create_study_tables(directory, **specs):
    return StudyTables(directory, TableSettings.model_validate(specs))


def write_and_read_tables(directory, kind, *contents, name="table.csv", **options):
    """Write each of ``contents`` (text or bytes) to a file, and return the tables of a study that has only those."""
    specs = []
    for index, content in enumerate(contents):
        path = directory / (f"{index}{name}" if index else name)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        specs.append({"path": path.name, **options})
    return create_study_tables(directory, **{kind: specs})


def get_error_message(directory, kind, *contents, **options):
    """Return the message with which the tables are rejected, and assert that it names the file."""
    with pytest.raises(InputError) as error:
        write_and_read_tables(directory, kind, *contents, **options).validate_tables([])
    assert options.get("name", "table.csv") in str(error.value)
    return str(error.value)


def convert_matrix_to_dict(matrix):
    """Return the rounded values keyed by patient and then by name, with None for NaN."""
    return {
        patient: {
            name: None if np.isnan(value) else round(float(value), 4)
            for name, value in zip(matrix.names, row, strict=True)
        }
        for patient, row in zip(matrix.patients, matrix.values, strict=True)
    }


def format_toml(value):
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{json.dumps(name)} = {format_toml(item)}" for name, item in value.items()) + " }"
    return "[" + ", ".join(map(format_toml, value)) + "]" if isinstance(value, list) else json.dumps(value)
