"""Map a dataset's own label names and mask codes to bit masks over a model's classes."""

import math
import unicodedata
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from histoatlas_assets.errors import InputError
from histoatlas_assets.sources.segmentations.class_mapping import resolve_class_name
from histoatlas_assets.sources.tables.parsing.column_names import format_names, normalize_name
from histoatlas_core.labels import CELL_TYPES, Tissue
from histoatlas_core.segmentation.mini_patches import MINI_PATCH_CLASSES
from histoatlas_core.training.examples import LabelBitmasks, encode_classes

CLASSES_BY_TASK = {"cells": CELL_TYPES, "tissue": tuple(Tissue.__members__), "mini_patches": MINI_PATCH_CLASSES}
# The tissue and mini-patch tasks share labels. For each, this translates the classes that only the other has.
_CLASS_ALIASES = {"tissue": {"fat": "other", "immune": "tils"}, "mini_patches": {"tils": "immune"}}


def select_evenly_spaced[T](items: list[T], max_count: int) -> list[T]:
    """Return at most ``max_count`` of ``items``, taken at a constant stride."""
    return items[:: max(math.ceil(len(items) / max_count), 1)]


def _normalize_label(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


class LabelTarget(NamedTuple):
    """The task, classes and resolution (µm/px) of the model that labels are read for."""

    task: str
    classes: tuple[str, ...]
    mpp: float


class LabelMapping(NamedTuple):
    """A mapping from a dataset's label names to the classes that each allows.

    A name that the segmentation importers recognise, such as ``Tumour``, needs no entry.
    """

    mapping: dict[str, list[str]]
    source: str
    """The file or dataset that contains the labels, for error messages."""
    error_hint: str
    """A sentence that tells the user where to add a missing entry."""

    def _resolve_classes(self, name: str, task: str) -> list[str] | None:
        """Return the classes that ``name`` allows: an empty list if it means unlabelled, and None if it is unknown."""
        section = "cells" if task == "cells" else "tissue"
        classes_by_label = {_normalize_label(label): classes for label, classes in self.mapping.items()}
        if _normalize_label(name) in classes_by_label:
            return classes_by_label[_normalize_label(name)]
        if normalize_name(name) in ("", "unclassified", "unknown", "ignore"):
            return []
        if section == "tissue" and normalize_name(name) in ("fat", "adipose"):
            return ["fat"]
        class_name = resolve_class_name(section, name, {})
        return [class_name] if class_name else None

    def encode_names(self, names: Sequence[Any], task: str, classes: Sequence[str]) -> LabelBitmasks:
        """Return a bit mask over ``classes`` for each of ``names``. Raise InputError if a name is not mapped."""
        classes_by_name = {name: self._resolve_classes(name, task) for name in set(map(str, names))}
        valid_classes = set(CELL_TYPES) if task == "cells" else {*CLASSES_BY_TASK["tissue"], *MINI_PATCH_CLASSES}
        unmapped_names = sorted(
            name for name, allowed in classes_by_name.items() if allowed is None or set(allowed) - valid_classes
        )
        if unmapped_names:
            raise InputError(
                f"The label {format_names(unmapped_names, 20)} of {self.source} is not mapped to a {task} class. "
                f"Map it to one or more of {', '.join(CLASSES_BY_TASK[task])}, or to none to leave it unlabelled. "
                f"{self.error_hint}"
            )
        aliases = _CLASS_ALIASES.get(task, {})
        bitmasks = {
            name: encode_classes([aliases.get(class_name, class_name) for class_name in allowed or ()], classes)
            for name, allowed in classes_by_name.items()
        }
        return np.array([bitmasks[str(name)] for name in names], np.uint16)

    def encode_mask(self, mask: np.ndarray, target: LabelTarget) -> LabelBitmasks:
        """Return a bit mask over ``target.classes`` for each pixel of an image of codes or names."""
        codes, code_indices = np.unique(mask, return_inverse=True)
        return self.encode_names(codes.tolist(), target.task, target.classes)[code_indices]
