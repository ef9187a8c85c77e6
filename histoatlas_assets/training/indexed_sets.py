"""Read a dataset that has an ``index.csv``, the layout of the public datasets that the compact model is trained on."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import polars as pl
from PIL import Image

from histoatlas_assets.errors import InputError
from histoatlas_assets.sources.tables.parsing.text import parse_numeric_column, read_text_table
from histoatlas_assets.training.label_mapping import LabelMapping, LabelTarget
from histoatlas_assets.training.recipe import LabelledSet
from histoatlas_core.labels import CELL_TYPES
from histoatlas_core.segmentation.nuclei.outlines import trace_instances
from histoatlas_core.training.examples import Example, infer_tissue_labels

INDEX_FILE_NAME, NUCLEI_FILE_NAME = "index.csv", "nuclei.csv"


def read_image(path: Path, scale: float) -> np.ndarray:
    """Read an image as RGB, and resize it by the factor ``scale``."""
    rgb = np.asarray(Image.open(path).convert("RGB"))
    if scale == 1:
        return rgb
    return cv2.resize(rgb, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA if scale < 1 else cv2.INTER_CUBIC)


def resize_mask(mask: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Resize a label image to the height and width in ``shape``, by nearest-neighbour sampling."""
    rows, columns = (
        ((np.arange(new_size) + 0.5) * old_size / new_size).astype(int)
        for old_size, new_size in zip(mask.shape, shape[:2], strict=True)
    )
    return np.asarray(mask[np.ix_(rows, columns)])


def parse_required_numbers(column: pl.Series, path: Path) -> pl.Series:
    """Parse a text column of the table at ``path`` as floats. Raise InputError if a cell is blank."""
    values = parse_numeric_column(column, path)
    if values.has_nulls():
        row_number = values.is_null().arg_true()[0] + 1
        raise InputError(f"{path}, row {row_number}: `{column.name}` is blank. Enter a number, or remove the row.")
    return values.alias(column.name)


def _read_index(directory: Path, file_column: str, other_columns: list[str]) -> list[dict[str, Any]]:
    """Return the rows of the index. ``um_per_px`` is a float, and every other cell is text or None."""
    path = directory / INDEX_FILE_NAME
    index = read_text_table(path, required=[file_column, *other_columns, "um_per_px"])
    rows = index.with_columns(parse_required_numbers(index["um_per_px"], path)).to_dicts()
    for row_number, row in enumerate(rows, start=1):
        if not row[file_column] or row["um_per_px"] <= 0:
            raise InputError(f"{path}, row {row_number}: `{file_column}` and a positive `um_per_px` are required.")
    return rows


def read_nuclei(directory: Path, mapping: LabelMapping, target: LabelTarget) -> list[Example]:
    """Read images whose nuclei are listed in ``nuclei.csv``. For a tissue task, infer the labels from the nuclei."""
    path = directory / NUCLEI_FILE_NAME
    has_outlines = target.task == "cells" and any(directory.glob("instances/*.png"))
    table = read_text_table(path, required=["id", "type", "x", "y", *(["instance"] if has_outlines else [])])
    table = table.with_columns(parse_required_numbers(table[axis], path) for axis in "xy")
    if has_outlines:
        table = table.with_columns(instance=parse_numeric_column(table["instance"], path).cast(pl.Int64))
    cell_types = target.classes if target.task == "cells" else CELL_TYPES
    examples = []
    for row in _read_index(directory, "id", ["patient"]):
        scale = row["um_per_px"] / target.mpp
        rgb = read_image(directory / "images" / f"{row['id']}.jpg", scale)
        nuclei = table.filter(pl.col("id") == row["id"])
        example = Example(rgb, row["patient"] or row["id"], centres_px=(nuclei["x", "y"].to_numpy() + 0.5) * scale)
        example.types = mapping.encode_names(nuclei["type"].to_list(), "cells", cell_types)
        instances_path = directory / "instances" / f"{row['id']}.png"
        if target.task != "cells":
            example.tissue = infer_tissue_labels(example, target.mpp, target.classes, CELL_TYPES)
        elif instances_path.exists():
            instances = np.asarray(Image.open(instances_path))
            example.outlines_px = trace_instances(instances, nuclei["instance"].to_numpy()) * scale
        examples.append(example)
    return examples


def read_tiles(directory: Path, spec: LabelledSet, mapping: LabelMapping, target: LabelTarget) -> list[Example]:
    """Read images that have a mask or one class each. For nuclei, the class limits the types that an image contains."""
    class_overrides = {}
    if spec.relabel:
        columns = ["file", "model_label"]
        class_overrides = dict(read_text_table(directory / spec.relabel, required=columns)[columns].iter_rows())

    def read_tile(row: dict[str, Any]) -> Example:
        stratum = class_overrides.get(row["file"], row["class"]) or ""
        mask = np.asarray(Image.open(directory / row["label_file"])) if row["label_file"] else np.array([[stratum]])
        labels = mapping.encode_mask(mask, target)
        rgb = read_image(directory / row["file"], row["um_per_px"] / target.mpp)
        example = Example(rgb, row["patient_id"] or row["file"], stratum=stratum, cancer_type=row.get("cancer_type"))
        if target.task == "cells":
            example.allowed_types = int(np.bitwise_or.reduce(labels, axis=None))
        else:
            example.tissue = resize_mask(labels, rgb.shape)
            example.minimum_shares = spec.minimum_shares.get(stratum, {})
        return example

    with ThreadPoolExecutor() as pool:
        return list(pool.map(read_tile, _read_index(directory, "file", ["label_file", "class", "patient_id"])))
