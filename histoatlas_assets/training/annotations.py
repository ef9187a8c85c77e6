"""Crop training examples from the regions of a slide that were annotated in QuPath, ASAP or ImageScope."""

from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import shapely
from shapely.affinity import affine_transform
from shapely.geometry.base import BaseGeometry

from histoatlas_assets.errors import InputError
from histoatlas_assets.sources.segmentations.annotations import Annotation, merge_polygons, read_annotations
from histoatlas_assets.sources.segmentations.coordinates import CoordinateFrame
from histoatlas_assets.sources.slides.reader import SlideReader
from histoatlas_assets.training.label_mapping import LabelMapping, LabelTarget, select_evenly_spaced
from histoatlas_core.imaging.polygons import rasterize_polygon
from histoatlas_core.imaging.tiles import Box
from histoatlas_core.labels import CELL_TYPES, LATTICE_UM
from histoatlas_core.training.examples import Example, LabelBitmasks
from histoatlas_core.training.nucleus_examples import build_nucleus_example

_CROP_PX = 768
_MAX_NUCLEUS_UM2 = 400
_MIN_NUCLEI_PER_MM2 = 100


def _read_shapes_in_pixels(path: Path, slide: SlideReader, target: LabelTarget) -> list[Annotation]:
    """Return one annotation for each point and each polygon in the file, in pixels at ``target.mpp``."""
    annotation_set = read_annotations(path, include_detections=target.task == "cells")
    transform = CoordinateFrame.from_slide(slide).get_transform(path, annotation_set.from_scanned_corner)
    matrix = np.divide(transform.matrix, target.mpp).tolist()
    shapes = []
    for shape in annotation_set.annotations:
        geometry = affine_transform(shape.geometry, matrix)
        parts = shapely.get_parts(geometry if shapely.get_dimensions(geometry) == 0 else merge_polygons([geometry]))
        shapes += [shape._replace(geometry=part) for part in parts if not part.is_empty and shape.kind != "tile"]
    return shapes


def _compute_crop_boxes(regions: list[BaseGeometry], image_shape: tuple[int, int]) -> list[Box]:
    """Tile the regions with a square grid, and return the bounding box of the regions within each tile."""
    if not regions:
        return []
    union = shapely.union_all(regions)
    tiles = Box(*union.bounds).scale_by(1).clip_to(image_shape).split_into_tiles(_CROP_PX)
    intersections = (union & shapely.box(*tile) for tile in tiles)
    return [Box(*intersection.bounds).scale_by(1) for intersection in intersections if intersection.area > 0]


def _rasterize_regions(labelled_regions: list[tuple[BaseGeometry, int]], box: Box) -> np.ndarray:
    """Return the label image of ``box``. A later region overwrites an earlier one."""
    labels = np.zeros(box.shape, np.uint16)
    # rasterize_polygon expects µm and assumes pixels of LATTICE_UM, so the coordinates are scaled by that size.
    matrix = [LATTICE_UM, 0, 0, LATTICE_UM, -box.left * LATTICE_UM, -box.top * LATTICE_UM]
    for region, label in labelled_regions:
        if region.intersects(shapely.box(*box)):
            rasterize_polygon(labels, affine_transform(region, matrix), label)
    return labels


def _is_nucleus(shape: Annotation, mpp: float) -> bool:
    is_small = shape.geometry.area * mpp**2 <= _MAX_NUCLEUS_UM2
    return shape.kind in ("detection", "cell") or (is_small and not shape.is_exclusion)


def _get_class_name(shape: Annotation) -> str:
    """Return the annotation's class name, or an empty string if it is unclassified or an exclusion."""
    return "" if shape.is_exclusion or shape.class_name in (None, "Region*") else shape.class_name


def _iter_tissue_examples(
    shapes: list[Annotation],
    slide: SlideReader,
    patient: str,
    mapping: LabelMapping,
    target: LabelTarget,
    max_crops_per_class: int,
) -> Iterator[Example]:
    regions = [
        shape
        for shape in shapes
        if not _is_nucleus(shape, target.mpp) and (shape.is_exclusion or _get_class_name(shape))
    ]
    # Smaller regions overwrite larger ones, and exclusions overwrite all.
    regions.sort(key=lambda shape: (shape.is_exclusion, -shapely.Polygon(shape.geometry.exterior).area))
    labels = mapping.encode_names([_get_class_name(shape) for shape in regions], target.task, target.classes).tolist()
    labelled_regions = [(shape.geometry, label) for shape, label in zip(regions, labels, strict=True)]
    boxes = _compute_crop_boxes([region for region, label in labelled_regions if label], slide.get_shape(target.mpp))
    if any(labels) and not boxes:
        raise InputError(
            f"The annotations in {mapping.source} lie outside their image. Check that they were drawn on that image."
        )
    boxes_by_label = defaultdict(list)
    for box in boxes:
        for label in {label for region, label in labelled_regions if label and region.intersects(shapely.box(*box))}:
            boxes_by_label[label].append(box)
    selected_boxes = {
        box for label_boxes in boxes_by_label.values() for box in select_evenly_spaced(label_boxes, max_crops_per_class)
    }
    for box in sorted(selected_boxes):
        tissue = _rasterize_regions(labelled_regions, box)
        if tissue.any():
            yield Example(slide.read(box, target.mpp), patient, tissue)


def _merge_points_into_outlines(nuclei: np.ndarray, types: LabelBitmasks) -> tuple[np.ndarray, LabelBitmasks]:
    """Remove each point that lies within an outlined nucleus, and give the point's type, if any, to that nucleus."""
    areas = shapely.area(nuclei)
    point_indices, outline_indices = np.flatnonzero(areas == 0), np.flatnonzero(areas > 0)
    point_matches, outline_matches = shapely.STRtree(nuclei[outline_indices]).query(nuclei[point_indices], "within")
    inner_points, enclosing_outlines = point_indices[point_matches], outline_indices[outline_matches]
    types = types.copy()
    types[enclosing_outlines] = np.where(types[inner_points], types[inner_points], types[enclosing_outlines])
    return np.delete(nuclei, inner_points), np.delete(types, inner_points)


def _find_annotated_region(
    regions: list[Annotation], centroid_tree: shapely.STRtree, image_shape: tuple[int, int]
) -> BaseGeometry:
    """Return the region in which every nucleus is assumed to be marked.

    It is the union of the smallest annotation around each nucleus, or the whole image if no annotation contains a
    nucleus. Exclusions are subtracted.
    """
    regions = sorted(regions, key=lambda shape: shape.geometry.area)
    enclosing_regions, is_enclosed = [], np.zeros(len(centroid_tree), bool)
    for geometry in (shape.geometry for shape in regions if not shape.is_exclusion):
        nucleus_indices = centroid_tree.query(geometry, "contains")
        if not is_enclosed[nucleus_indices].all():
            enclosing_regions.append(geometry)
            is_enclosed[nucleus_indices] = True
    height, width = image_shape
    exclusions = shapely.union_all([shape.geometry for shape in regions if shape.is_exclusion])
    return shapely.union_all(enclosing_regions or [shapely.box(0, 0, width, height)]) - exclusions


def iter_nucleus_examples(
    shapes: list[Annotation],
    slide: SlideReader,
    patient: str,
    mapping: LabelMapping,
    target: LabelTarget,
    max_crops_per_class: int,
) -> Iterator[Example]:
    """Yield crops of the region in which every nucleus is marked. ``shapes`` are in pixels at ``target.mpp``.

    Crops are not grouped by cell type, so their total is limited to four times ``max_crops_per_class``.
    """
    nucleus_shapes = [shape for shape in shapes if _is_nucleus(shape, target.mpp)]
    if not nucleus_shapes:
        return
    nuclei, types = _merge_points_into_outlines(
        np.array([shape.geometry for shape in nucleus_shapes], object),
        mapping.encode_names([_get_class_name(shape) for shape in nucleus_shapes], "cells", target.classes),
    )
    centroid_tree, image_shape = shapely.STRtree(shapely.centroid(nuclei)), slide.get_shape(target.mpp)
    regions = [shape for shape in shapes if not _is_nucleus(shape, target.mpp)]
    annotated_region = _find_annotated_region(regions, centroid_tree, image_shape)
    crop_boxes = _compute_crop_boxes([annotated_region], image_shape)
    boxes = [box for box in crop_boxes if len(centroid_tree.query(shapely.box(*box)))]
    if not boxes:
        raise InputError(
            f"No nucleus in {mapping.source} lies within its image. Check that the coordinates are in pixels of that "
            "image."
        )
    area_mm2 = annotated_region.area * target.mpp**2 / 1e6
    if len(nuclei) < _MIN_NUCLEI_PER_MM2 * area_mm2:
        raise InputError(
            f"{mapping.source} marks {len(nuclei)} nuclei in {area_mm2:.2g} mm², fewer than {_MIN_NUCLEI_PER_MM2} per "
            "mm². Most nuclei must be unmarked, and the model would learn to miss them. Draw a small annotation and "
            "mark every nucleus in it, or pass --only tissue."
        )
    for box in select_evenly_spaced(boxes, 4 * max_crops_per_class):
        annotated_mask = _rasterize_regions([(annotated_region, 1)], box) > 0
        if annotated_mask.any():
            indices = np.sort(centroid_tree.query(shapely.box(*box)))
            nuclei_px = shapely.transform(nuclei[indices], partial(np.add, (-box.left, -box.top)))
            yield build_nucleus_example(slide.read(box, target.mpp), annotated_mask, nuclei_px, types[indices], patient)


def read_annotated_examples(
    path: Path, slide: SlideReader, patient: str, mapping: LabelMapping, target: LabelTarget, max_crops_per_class: int
) -> Iterator[Example]:
    """Yield the examples for ``target.task`` from the annotation file at ``path``.

    ``max_crops_per_class`` bounds memory use, because annotations can cover most of a whole slide.
    """
    shapes = _read_shapes_in_pixels(path, slide, target)
    if target.task != "cells":
        yield from _iter_tissue_examples(shapes, slide, patient, mapping, target, max_crops_per_class)
        return
    class_names = [_get_class_name(shape) for shape in shapes if _is_nucleus(shape, target.mpp)]
    # If no nucleus has a class, the file is assumed to be unreviewed output of a detector, and is skipped.
    if mapping.encode_names(class_names, "cells", CELL_TYPES).any():
        yield from iter_nucleus_examples(shapes, slide, patient, mapping, target, max_crops_per_class)
