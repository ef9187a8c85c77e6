"""Import a tissue mask from a label image or from classified annotations."""

import math
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
import shapely
from shapely.affinity import affine_transform

from histoatlas_assets.errors import SlideError
from histoatlas_assets.sources.limits import MAX_SLIDE_MM2, MAX_UNTILED_PIXELS
from histoatlas_assets.sources.segmentations.annotations import merge_polygons, read_annotations
from histoatlas_assets.sources.segmentations.class_mapping import (
    UNCLASSIFIED,
    WILDCARD_CLASS,
    build_unmapped_classes_error,
    resolve_class_name,
)
from histoatlas_assets.sources.segmentations.coordinates import CoordinateFrame
from histoatlas_core.array_types import UInt8Array
from histoatlas_core.imaging.polygons import rasterize_polygon
from histoatlas_core.imaging.tiles import get_bounds, resample_labels_to_lattice
from histoatlas_core.labels import LATTICE_PIXEL_MM2, LATTICE_UM, Tissue

_CLASSES_METADATA_KEY = "histoatlas_tissue_classes"
_UNMAPPED = 255


class TissueMask(NamedTuple):
    codes: UInt8Array
    """A ``Tissue`` code for each lattice pixel."""
    classes: list[str]
    """The classes that the mask can distinguish."""

    def __repr__(self) -> str:
        areas = (f"{name} {np.sum(self.codes == Tissue[name]) * LATTICE_PIXEL_MM2:.3g}" for name in self.classes)
        height, width = (side * LATTICE_UM for side in self.codes.shape)
        return f"<TissueMask of {width:,.0f} × {height:,.0f} µm. In mm²: {', '.join(areas)}>"

    def save(self, path: Path) -> None:
        """Write the mask as a PNG, with ``classes`` in its metadata."""
        from PIL import Image, PngImagePlugin

        metadata = PngImagePlugin.PngInfo()
        metadata.add_text(_CLASSES_METADATA_KEY, " ".join(self.classes))
        Image.fromarray(self.codes).save(path, "PNG", pnginfo=metadata, compress_level=1)


def _read_labels(path: Path) -> np.ndarray:
    from tifffile import TiffFile

    from histoatlas_assets.sources.slides.formats.raster import open_image

    def check_size(shape: tuple[int, ...]) -> None:
        if math.prod(shape) > MAX_UNTILED_PIXELS:
            raise SlideError(
                f"{path} has {math.prod(shape):,} px, over the limit of {MAX_UNTILED_PIXELS:,}. "
                f"Save it at a lower resolution: masks are used at {LATTICE_UM:g} µm/px."
            )

    if path.suffix.lower() in (".tif", ".tiff"):
        with TiffFile(path) as tiff:
            check_size(tiff.series[0].shape)
            return tiff.asarray()
    with open_image(path) as image:
        check_size(image.size)
        return np.asarray(image)


def read_label_image(path: Path) -> np.ndarray:
    """Read a label image. For a palette image, the labels are the palette indices."""
    try:
        return _read_labels(path)
    except (OSError, ValueError, RuntimeError, IndexError, SyntaxError) as error:
        raise SlideError(f"{path} cannot be read as a label image: {error}") from error


def _read_declared_classes(path: Path) -> list[str]:
    """Return the classes in the metadata that ``TissueMask.save`` writes; empty for any other image."""
    from histoatlas_assets.sources.slides.formats.raster import open_image

    if path.suffix != ".png":
        return []
    with open_image(path) as image:
        return [name for name in image.info.get(_CLASSES_METADATA_KEY, "").split() if name in Tissue.__members__]


def _validate_tissue_codes(source: Path | str, labels: np.ndarray) -> UInt8Array:
    if labels.min() < 0 or labels.max() > max(Tissue) or (labels.dtype.kind == "f" and (labels % 1 != 0).any()):
        invalid_value = labels[~np.isin(labels, list(Tissue))][0]
        raise SlideError(
            f"{source} holds the value {invalid_value}, which is not a tissue code: "
            f"{', '.join(f'{code.value} {code.name}' for code in Tissue)}. "
            "Name each of its values under [imports.tissue] in histoatlas.toml, or in Python in `classes`."
        )
    return labels.astype(np.uint8, copy=False)


def _map_to_tissue_codes(source: Path | str, labels: np.ndarray, class_by_value: Mapping[str, str]) -> UInt8Array:
    codes = np.full(
        labels.shape,
        Tissue[class_by_value[WILDCARD_CLASS]] if WILDCARD_CLASS in class_by_value else _UNMAPPED,
        np.uint8,
    )
    for value, name in {"0": "whitespace", **class_by_value}.items():
        if value != WILDCARD_CLASS:
            codes[labels == int(value)] = Tissue[name]
    values, counts = np.unique(labels[codes == _UNMAPPED], return_counts=True)
    if len(values):
        raise build_unmapped_classes_error(
            source, "tissue", {f"{value:g}": count for value, count in zip(values, counts, strict=True)}
        )
    return codes


def compute_lattice_shape(path: Path | str, shape: tuple[int, ...], mpp: float, column: str) -> tuple[int, int]:
    area_mm2 = shape[0] * shape[1] * mpp**2 / 1e6
    if area_mm2 > MAX_SLIDE_MM2:
        raise SlideError(
            f"{path} covers {area_mm2:,.0f} mm², over the limit of {MAX_SLIDE_MM2:,} mm². Correct `{column}`."
        )
    return get_bounds(shape).scale_by(mpp / LATTICE_UM).shape


def _rasterize_annotations(
    path: Path, frame: CoordinateFrame, class_mapping: Mapping[str, str], shape: tuple[int, int] | None
) -> TissueMask:
    """Rasterise classified annotations, with smaller areas on top of larger ones.

    Annotations that are unclassified or have QuPath's class Region* are ignored unless they are mapped explicitly.
    """
    annotation_set = read_annotations(path)
    transform = frame.get_transform(path, annotation_set.from_scanned_corner, annotation_set.stated_mpp)
    explicit_mapping = {name: target for name, target in class_mapping.items() if name != WILDCARD_CLASS}
    areas, unmapped = [], Counter[str]()
    for annotation in annotation_set.annotations:
        name = annotation.class_name or UNCLASSIFIED
        area = affine_transform(merge_polygons([annotation.geometry]), transform.matrix)
        if area.is_empty or (
            name in (UNCLASSIFIED, "Region*") and not resolve_class_name("tissue", name, explicit_mapping)
        ):
            continue
        target = "junk" if annotation.is_exclusion else resolve_class_name("tissue", name, class_mapping)
        if target:
            areas += [(part, Tissue[target], annotation.is_exclusion) for part in shapely.get_parts(area)]
        else:
            unmapped[name] += 1
    if unmapped:
        raise build_unmapped_classes_error(path, "tissue", unmapped)
    if not areas:
        raise SlideError(f"{path} contains no annotation with an area and a class. Classify them, and export it again.")
    right, bottom = np.maximum(shapely.total_bounds([area for area, *_ in areas])[2:], 1)
    codes = np.zeros(shape or compute_lattice_shape(path, (math.ceil(bottom), math.ceil(right)), 1, "mpp"), np.uint8)
    for area, code, _ in sorted(areas, key=lambda area: (area[2], -shapely.Polygon(area[0].exterior).area)):
        rasterize_polygon(codes, area, code)
    if not codes.any():
        raise SlideError(f"{path} does not overlap its slide. Check that it was drawn on this slide.")
    supported_classes = {*class_mapping.values(), *(code.name for _, code, _ in areas)}
    return TissueMask(codes, [code.name for code in Tissue if code.name in supported_classes])


def convert_label_image(
    source: Path | str,
    labels: np.ndarray,
    mpp: float,
    class_mapping: Mapping[str, str],
    shape: tuple[int, int] | None = None,
) -> TissueMask:
    """Convert a label image at ``mpp`` to a tissue mask.

    Values are ``Tissue`` codes unless ``class_mapping`` has numeric keys. In that case the mask distinguishes only the
    mapped classes.
    """
    if labels.ndim == 3 and labels.shape[2] in (3, 4) and (labels[..., :3] == labels[..., :1]).all():
        labels = labels[..., 0]
    if labels.ndim != 2 or not labels.size:
        raise SlideError(
            f"{source} is a colour image, a stack or empty. Save one channel, with a number for each class."
        )
    shape = shape or compute_lattice_shape(source, labels.shape, mpp, "tissue_mpp")
    class_by_value = {
        value: name for value, name in class_mapping.items() if value.isdecimal() or value == WILDCARD_CLASS
    }
    if class_by_value.keys() <= {WILDCARD_CLASS}:
        return TissueMask(
            resample_labels_to_lattice(_validate_tissue_codes(source, labels), mpp, shape), list(Tissue.__members__)
        )
    supported_classes = [code.name for code in Tissue if code.name in class_by_value.values()]
    return TissueMask(
        resample_labels_to_lattice(_map_to_tissue_codes(source, labels, class_by_value), mpp, shape), supported_classes
    )


def read_tissue(
    path: Path,
    mpp: float | None,
    frame: CoordinateFrame,
    classes: Mapping[str, str],
    shape: tuple[int, int] | None = None,
) -> TissueMask:
    """Read a label image at ``mpp`` or, if ``mpp`` is None, annotations in level-0 pixels.

    ``classes`` is the user's class mapping. The lattice has ``shape`` if given, and otherwise the extent of the file.
    """
    if mpp is None:
        return _rasterize_annotations(path, frame, classes, shape)
    labels = read_label_image(path)
    if declared_classes := _read_declared_classes(path):
        return convert_label_image(path, labels, mpp, {}, shape)._replace(classes=declared_classes)
    return convert_label_image(path, labels, mpp, classes, shape)


def infer_slide_size_px(path: Path, mask_mpp: float, slide_mpp: float) -> tuple[int, int] | None:
    """Return the level-0 width and height that a label image covers.

    Return None if the size is so near a power of two that rounding makes the number of DeepZoom levels ambiguous.
    """
    downsample = mask_mpp / slide_mpp
    height, width = (round(side * downsample) for side in read_label_image(path).shape[:2])
    longer = max(width, height)
    distance_to_power_of_two = abs(longer - 2 ** round(math.log2(max(longer, 1))))
    return None if 0 < distance_to_power_of_two < downsample else (width, height)
