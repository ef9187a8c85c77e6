"""Read PanopTILs (Liu et al. 2024) in its published layout: ``rgbs``, ``masks`` and ``csv``, at 0.25 µm/px."""

from pathlib import Path

import numpy as np
import polars as pl
import shapely
from PIL import Image

from histoatlas_assets.errors import InputError
from histoatlas_assets.sources.tables.parsing.text import read_text_table
from histoatlas_assets.training.indexed_sets import read_image, resize_mask
from histoatlas_assets.training.label_mapping import LabelMapping, LabelTarget
from histoatlas_core.cohort.barcodes import normalize_patient_id
from histoatlas_core.training.examples import Example
from histoatlas_core.training.nucleus_examples import build_nucleus_example

_MPP = 0.25
_CLASSES_BY_LABEL = {
    "0": [],
    "1": ["tumor"],
    "2": ["stroma"],
    "3": ["tils"],
    "4": ["normal_epithelium"],
    "5": ["necrosis"],  # includes debris, secretions and mucin
    "6": ["blood"],
    "7": ["other"],
    "8": ["whitespace"],  # includes fat
    "CancerEpithelium": ["tumor"],
    "StromalCellNOS": ["fibroblast"],
    "ActiveStromalCellNOS": ["fibroblast", "other"],  # plump fibroblasts and macrophages
    "TILsCell": ["lymphocyte"],
    "ActiveTILsCell": ["plasmocyte"],
    "NormalEpithelium": ["other"],
    "OtherCell": ["other", "neutrophil", "eosinophil"],
    "UnknownOrAmbiguousCell": [],
}
"""The keys are the region codes in a mask's first channel, and the values of a nucleus table's ``group`` column."""
_NON_NUCLEUS_CODES = (0, 9)
"""In a mask's second channel: excluded from annotation, and background between nuclei."""


def find_releases(directory: Path) -> list[Path]:
    """Return the release directories under ``directory``.

    A download contains one release or both. The larger is nested one level deeper, in ``tcga``.
    """
    candidates = (path.parent for depth in range(4) for path in sorted(directory.glob("*/" * depth + "rgbs")))
    return [release for release in candidates if (release / "masks").is_dir()]


def _parse_nuclei(table: pl.DataFrame, scale: float) -> np.ndarray:
    """Return a polygon for each outlined nucleus, and a centre point for each that has only a bounding box."""
    shapes = []
    for shape_type, *coordinates in table["type", "coords_x", "coords_y"].iter_rows():
        points = (np.array([axis.split(",") for axis in coordinates], float).T + 0.5) * scale
        is_outlined = shape_type == "polyline" and shapely.MultiPoint(points).convex_hull.area > 0
        shapes.append(shapely.Polygon(points) if is_outlined else shapely.Point((points.min(0) + points.max(0)) / 2))
    return np.array(shapes, object)


def _read_example(image_path: Path, mapping: LabelMapping, target: LabelTarget) -> Example | None:
    """Read one image and its labels. Return None if it has no labels for ``target.task``."""
    release, scale = image_path.parents[1], _MPP / target.mpp
    patient = normalize_patient_id(image_path.name.partition("_")[0])
    rgb = read_image(image_path, scale)
    mask = np.asarray(Image.open(release / "masks" / image_path.name).convert("RGB"))
    region_codes, nucleus_codes = mask[..., 0], mask[..., 1]
    if target.task != "cells":
        labels = mapping.encode_mask(resize_mask(region_codes, rgb.shape), target)
        return Example(rgb, patient, labels) if labels.any() else None
    annotated_mask = resize_mask(nucleus_codes, rgb.shape) > 0
    if not annotated_mask.any():
        return None
    table_path = release / "csv" / f"{image_path.stem}.csv"
    if not table_path.exists() and np.isin(nucleus_codes, _NON_NUCLEUS_CODES).all():
        return build_nucleus_example(rgb, annotated_mask, np.array([], object), np.array([], np.uint16), patient)
    table = read_text_table(table_path, required=["group", "type", "coords_x", "coords_y"])
    types = mapping.encode_names(table["group"].to_list(), "cells", target.classes)
    return build_nucleus_example(rgb, annotated_mask, _parse_nuclei(table, scale), types, patient)


def read_panoptils(directory: Path, recipe_labels: dict[str, list[str]], target: LabelTarget) -> list[Example]:
    """Read every release under ``directory``. ``recipe_labels`` overrides the default class of a code or group."""
    mapping = LabelMapping(_CLASSES_BY_LABEL | recipe_labels, str(directory), "Add it to `labels` in a recipe.")
    examples = []
    for release in find_releases(directory):
        for image_path in sorted(release.glob("rgbs/[!.]*.png")):
            try:
                examples.append(_read_example(image_path, mapping, target))
            except (OSError, ValueError) as error:
                raise InputError(
                    f"{image_path}, its mask or its CSV file cannot be read: {error}. Download it again."
                ) from error
    return [example for example in examples if example]
