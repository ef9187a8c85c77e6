"""Import cells from an instance label image, in which each nucleus has a distinct integer label."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import polars as pl

from histoatlas_assets.errors import SlideError, format_truncated_list
from histoatlas_core.segmentation.interface import extract_nuclei
from histoatlas_core.segmentation.nuclei.cell_table import build_cell_table

_MIN_OUTLINED_FRACTION = 0.5


def _compute_majority_classes(instances: np.ndarray, classes: np.ndarray) -> dict[int, Any]:
    if classes.shape != instances.shape:
        raise SlideError(
            f"The classes have the shape {classes.shape}, and the instances {instances.shape}. "
            "Give an image of the same shape, or a dict from each instance's number to its class."
        )
    pixels = pl.DataFrame({"instance": instances[instances > 0], "class": classes[instances > 0]})
    return dict(pixels.group_by("instance").agg(pl.col("class").mode().min()).iter_rows())


def extract_instance_cells(instances: np.ndarray, classes: Mapping[int, Any] | np.ndarray, mpp: float) -> pl.DataFrame:
    """Build the cell table in order of instance label, without mapping the class names."""
    is_integer = instances.dtype.kind in "iu" or (instances.dtype.kind == "f" and not (instances % 1).any())
    if instances.ndim != 2 or not is_integer or instances.min(initial=0) < 0:
        raise SlideError(
            "The instances must be one channel of whole numbers: 0 for background, and a distinct number for each "
            f"nucleus. The array has shape {instances.shape} and dtype {instances.dtype}."
        )
    labels, on_nuclei = np.zeros(instances.shape, np.int32), instances > 0
    instance_ids, indices = np.unique(instances[on_nuclei].astype(np.int64), return_inverse=True)
    labels[on_nuclei] = indices + 1
    cells = build_cell_table(*extract_nuclei(labels, mpp))
    if cells["area_um2"].sum() < _MIN_OUTLINED_FRACTION * len(indices) * mpp**2:
        raise SlideError("Separate nuclei share a number. Give each its own, as scipy.ndimage.label does.")
    class_by_id = _compute_majority_classes(instances, classes) if isinstance(classes, np.ndarray) else classes
    if unclassified := [str(instance_id) for instance_id in instance_ids.tolist() if instance_id not in class_by_id]:
        raise SlideError(f"The instances {format_truncated_list(unclassified)} have no class. Add them to `classes`.")
    return cells.with_columns(
        area_um2=pl.Series(np.bincount(indices) * mpp**2, dtype=cells.schema["area_um2"]),
        cell_type=pl.Series([class_by_id[instance_id] for instance_id in instance_ids.tolist()], strict=False),
    )
