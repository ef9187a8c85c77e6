"""Every settings key and manifest column of format 1 is still read."""

import tomllib

import pytest

from histoatlas_assets.sources.tables.manifest import read_manifest
from histoatlas_assets.sources.tables.parsing.spec import TableSpec
from histoatlas_assets.study.study import Study


def flatten_settings(value, prefix=""):
    """Return each leaf value by its dotted path."""
    if not isinstance(value, dict | list):
        return {prefix: value}
    children = value.items() if isinstance(value, dict) else enumerate(value)
    return {path: leaf for key, child in children for path, leaf in flatten_settings(child, f"{prefix}.{key}").items()}


@pytest.mark.parametrize("name", ["all_keys", "exclusive_keys"])
def test_every_settings_key_keeps_its_value(format_1, name):
    study = format_1 / "settings" / name
    written = flatten_settings(tomllib.loads((study / "histoatlas.toml").read_text(encoding="utf-8")))
    loaded = flatten_settings(Study(study).settings.model_dump(mode="json", by_alias=True))
    assert {path: loaded.get(path) for path in written} == written


def test_every_manifest_column_is_read(tmp_path):
    row = {
        "slide": "a.svs",
        "patient": "p1",
        "cancer_type": "SYNTH",
        "site": "north",
        "mpp": 0.5,
        "region": "region.geojson",
        "cells": "cells.csv",
        "cells_mpp": 0.25,
        "tissue": "tissue.png",
        "tissue_mpp": 8.0,
    }
    (tmp_path / "manifest.csv").write_text(f"{','.join(row)}\n{','.join(map(str, row.values()))}\n")
    (loaded,) = read_manifest(tmp_path, TableSpec(path="manifest.csv")).rows
    assert {column: getattr(loaded, column) for column in row} == row
