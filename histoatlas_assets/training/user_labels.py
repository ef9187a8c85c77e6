"""Read a user's ``labels.csv``: a table of images, each with a mask, one class, a nucleus table or annotations."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import polars as pl
import shapely

from histoatlas_assets.errors import InputError, SlideError
from histoatlas_assets.sources.segmentations.annotations import Annotation
from histoatlas_assets.sources.segmentations.masks import read_label_image
from histoatlas_assets.sources.slides.reader import MissingResolutionError, SlideReader, open_slide
from histoatlas_assets.sources.tables.parsing.column_names import split_words
from histoatlas_assets.sources.tables.parsing.text import parse_numeric_column, read_text_table
from histoatlas_assets.training.annotations import iter_nucleus_examples, read_annotated_examples
from histoatlas_assets.training.indexed_sets import parse_required_numbers, resize_mask
from histoatlas_assets.training.label_mapping import CLASSES_BY_TASK, LabelMapping, LabelTarget
from histoatlas_core.cohort.barcodes import normalize_patient_id
from histoatlas_core.imaging.tiles import get_bounds
from histoatlas_core.labels import VALID_MPP_RANGE, Tissue
from histoatlas_core.training.examples import Example

LABELS_FILE_NAME, CLASS_MAP_FILE_NAME = "labels.csv", "classes.csv"
_LABEL_COLUMNS = ("mask", "class", "nuclei", "annotations")
_PATH_COLUMNS = ("image", "mask", "nuclei", "annotations")
_DEFAULT_MASK_CODES: dict[str, list[str]] = {str(code.value): [code.name] for code in Tissue} | {"255": []}
_MAX_CROPS_PER_CLASS = 256
"""For annotations, this limit is divided among the rows, but no row gets less than ``_MIN_CROPS_PER_ROW``."""
_MIN_CROPS_PER_ROW = 4
_MAX_IMAGE_AREA_MM2 = 25
"""An image with a mask or one class is read into memory whole."""


def _read_class_map(path: Path, task: str) -> dict[str, list[str]]:
    """Return the classes that each name allows. A name on several rows allows the class of each.

    Rows with a cell type apply to the cells task, and rows with a tissue class apply to the other tasks.
    """
    classes_by_name: dict[str, list[str]] = defaultdict(list)
    table = read_text_table(path, required=["name", "class"])["name", "class"].cast(pl.String)
    for name, class_text in table.drop_nulls("name").iter_rows():
        class_name = "_".join(split_words(class_text or "")).replace("tumour", "tumor")
        class_tasks = [class_task for class_task, classes in CLASSES_BY_TASK.items() if class_name in classes]
        if class_name and not class_tasks:
            valid_classes = dict.fromkeys(valid for classes in CLASSES_BY_TASK.values() for valid in classes)
            raise InputError(
                f"{path} maps {name!r} to the unknown class {class_text!r}. "
                f"Choose from {', '.join(valid_classes)}, or leave the class blank."
            )
        if not class_name or any((class_task == "cells") == (task == "cells") for class_task in class_tasks):
            classes_by_name[name] += [class_name] if class_name else []
    return classes_by_name


def _read_mask(path: Path, slide: SlideReader) -> np.ndarray:
    """Read an image of class codes. It may have any size, but must have the slide's aspect ratio."""
    mask = read_label_image(path)
    height, width = slide.pyramid.levels[0].shape
    if mask.ndim != 2:
        raise InputError(f"The mask {path} is a colour image or a stack. Save it as one channel of class codes.")
    if abs(mask.shape[1] - mask.shape[0] * width / height) > 1 + width / height:
        raise InputError(
            f"The mask {path} is {mask.shape[1]} × {mask.shape[0]} px, which is not the aspect ratio of its image "
            f"({width} × {height} px). Give a mask that covers the whole image."
        )
    return mask.astype(np.int64)


def _read_points(path: Path, slide: SlideReader, mpp: float) -> list[Annotation]:
    """Read a nucleus table, and convert its coordinates from pixels of the slide to pixels at ``mpp``."""
    table = read_text_table(path, required=["x", "y", "cell_type"])
    coordinates = np.column_stack([parse_required_numbers(table[axis], path) for axis in "xy"])
    points = shapely.points((coordinates + 0.5) * slide.mpp_xy / mpp)
    cell_types = table["cell_type"].cast(pl.String)
    return [Annotation(point, cell_type) for point, cell_type in zip(points, cell_types, strict=True)]


def _iter_row_examples(
    directory: Path,
    row: dict[str, str],
    slide: SlideReader,
    classes_by_label: dict[str, list[str]],
    target: LabelTarget,
    max_crops_per_class: int,
) -> Iterator[Example]:
    def build_label_mapping(source: Path) -> LabelMapping:
        error_hint = f"Add a `name,class` row for it to {directory / CLASS_MAP_FILE_NAME}."
        return LabelMapping(classes_by_label, str(source), error_hint)

    patient, shape = normalize_patient_id(row["patient"]), slide.get_shape(target.mpp)
    if row.get("annotations"):
        path = directory / row["annotations"]
        yield from read_annotated_examples(path, slide, patient, build_label_mapping(path), target, max_crops_per_class)
    if target.task == "cells" and row.get("nuclei"):
        path = directory / row["nuclei"]
        points = _read_points(path, slide, target.mpp)
        yield from iter_nucleus_examples(
            points, slide, patient, build_label_mapping(path), target, _MAX_CROPS_PER_CLASS
        )
    if target.task != "cells" and (row.get("mask") or row.get("class")):
        area_mm2 = shape[0] * shape[1] * target.mpp**2 / 1e6
        if area_mm2 > _MAX_IMAGE_AREA_MM2:
            raise InputError(
                f"{directory / row['image']} covers {area_mm2:.1f} mm², and the limit for an image with a `mask` or "
                f"`class` is {_MAX_IMAGE_AREA_MM2} mm². Crop it, or use `annotations`."
            )
        path = directory / (row.get("mask") or LABELS_FILE_NAME)
        mask = _read_mask(path, slide) if row.get("mask") else np.array([[row["class"]]])
        labels = build_label_mapping(path).encode_mask(mask, target)
        if labels.any():
            yield Example(slide.read(get_bounds(shape), target.mpp), patient, resize_mask(labels, shape))


def _validate_row(directory: Path, row: dict[str, str], mpp: float | None, location: str) -> None:
    if not (row["image"] and row["patient"] and any(row.get(column) for column in _LABEL_COLUMNS)):
        raise InputError(f"{location}: `image`, `patient` and one of {', '.join(_LABEL_COLUMNS)} are required.")
    min_mpp, max_mpp = VALID_MPP_RANGE
    if mpp is not None and not min_mpp <= mpp <= max_mpp:
        raise InputError(f"{location}: mpp = {mpp:g} is not between {min_mpp:g} and {max_mpp:g} µm/px. Correct it.")
    for column in _PATH_COLUMNS:
        if row.get(column) and not (directory / row[column]).exists():
            raise InputError(
                f"{location}: {directory / row[column]} does not exist. Give `{column}` relative to {directory}."
            )


def read_user_labels(directory: Path, recipe_labels: dict[str, list[str]], target: LabelTarget) -> list[Example]:
    """Read the examples that ``labels.csv`` lists. ``recipe_labels`` takes precedence over ``classes.csv``."""
    path, class_map_path = directory / LABELS_FILE_NAME, directory / CLASS_MAP_FILE_NAME
    table = read_text_table(path, required=["image", "patient"])
    mpp_values = parse_numeric_column(table["mpp"], path).to_list() if "mpp" in table else [None] * len(table)
    class_map = _read_class_map(class_map_path, target.task) if class_map_path.is_file() else {}
    # If the user maps any numeric code, the masks use a custom numbering, and the default codes must not fill its gaps.
    has_custom_codes = target.task == "cells" or any(name.isdigit() for name in (*class_map, *recipe_labels))
    classes_by_label = ({} if has_custom_codes else _DEFAULT_MASK_CODES) | class_map | recipe_labels
    examples: list[Example] = []
    patient_by_image: dict[str, str] = {}
    for row_number, (row, mpp) in enumerate(zip(table.cast(pl.String).to_dicts(), mpp_values, strict=True), start=1):
        location = f"{path}, row {row_number}"
        _validate_row(directory, row, mpp, location)
        first_patient = patient_by_image.setdefault(row["image"], row["patient"])
        if first_patient != row["patient"]:
            raise InputError(
                f"{location}: {row['image']} has the patient {row['patient']!r}, but {first_patient!r} in an earlier "
                "row. Correct one of them."
            )
        max_crops_per_class = max(_MAX_CROPS_PER_CLASS // len(table), _MIN_CROPS_PER_ROW)
        try:
            with open_slide(directory / row["image"], mpp) as slide:
                examples += _iter_row_examples(directory, row, slide, classes_by_label, target, max_crops_per_class)
                if slide.unreadable_mask.any():
                    raise SlideError(f"{row['image']} is corrupt within its labelled region. Copy it again.")
        except MissingResolutionError as error:
            raise InputError(
                f"{location}: {row['image']} states no valid resolution. Give its µm/px in the column `mpp`."
            ) from error
        except SlideError as error:
            raise InputError(f"{location}: {error}") from error
    return examples
