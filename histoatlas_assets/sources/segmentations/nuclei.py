"""Stream nuclei from the output files of HistoPLUS, HoVer-Net, CellViT, QuPath, ASAP and ImageScope."""

import math
from collections.abc import Iterator
from enum import IntEnum
from functools import partial
from pathlib import Path
from typing import Any

import shapely
from msgspec import Raw, Struct
from msgspec.json import Decoder, decode, encode

from histoatlas_assets.errors import SlideError
from histoatlas_assets.sources.segmentations.annotations import read_annotations
from histoatlas_assets.sources.segmentations.class_mapping import UNCLASSIFIED
from histoatlas_assets.sources.segmentations.coordinates import CoordinateFrame, PixelTransform
from histoatlas_assets.sources.segmentations.documents import detect_syntax, map_json
from histoatlas_assets.sources.segmentations.geojson import FeatureCollection

NUCLEUS_FORMATS = "JSON of HistoPLUS, HoVer-Net or CellViT, GeoJSON of QuPath or CellViT, or XML of ASAP or ImageScope"
_MPP_AT_1X, _MPP_TOLERANCE = 10, 0.17
_MAX_NUCLEUS_PARTS = 10

Point = tuple[float, float]


class OutlineKind(IntEnum):
    """The structure that an outline encloses."""

    nucleus = 0
    whole_cell = 1
    unknown = 2
    """An annotation, which is treated as a nucleus if it is small enough."""


ParsedNucleus = tuple[Raw | bytes, PixelTransform, str, OutlineKind, float | None]
"""The raw JSON list of points in pixels, their transform, the class name, the outline kind and the score."""


class _Nucleus(Struct, gc=False):
    centroid: Point
    contour: Raw = Raw()
    type: int | str | None = None
    type_prob: float | None = None


class _Mask(Struct, gc=False):
    cell_type: str
    centroid: Point
    coordinates: Raw
    confidence: float | None = None


class _Tile(Struct, gc=False):
    level: int
    x: float
    y: float
    width: int
    height: int
    masks: list[_Mask]


class _Root(Struct):
    """The top-level keys that identify each program's format."""

    cell_masks: list[Raw] | None = None
    nuc: dict[str, Raw] | None = None
    mag: float | None = None
    cells: list[Raw] | None = None
    type_map: dict[str, Any] = {}


_NUCLEUS_DECODER, _TILE_DECODER, _RINGS_DECODER = Decoder(_Nucleus), Decoder(_Tile), Decoder(list[Raw])


def _get_outline_or_centroid(outline: Raw, centroid: Point) -> Raw | bytes:
    return outline if len(outline) > len("null") else encode([centroid])


def _parse_histoplus(
    tiles: list[Raw], path: Path, frame: CoordinateFrame, mpp: float | None
) -> Iterator[ParsedNucleus]:
    """Parse HistoPLUS tiles. Coordinates are tile-relative pixels of a DeepZoom level, and not of ``inference_mpp``."""
    for tile in map(_TILE_DECODER.decode, tiles):
        x, y = (mpp, mpp) if mpp else _compute_deepzoom_mpp(tile.level, path, frame)
        transform = PixelTransform(x, y, tile.x * tile.width * x, tile.y * tile.height * y)
        for mask in tile.masks:
            points = _get_outline_or_centroid(mask.coordinates, mask.centroid)
            yield points, transform, mask.cell_type, OutlineKind.nucleus, mask.confidence


def _compute_deepzoom_mpp(level: int, path: Path, frame: CoordinateFrame) -> tuple[float, float]:
    x, y, *_ = frame.get_transform(path, from_scanned_corner=False)
    size_px = frame.size_px or frame.mask_size_px
    top_level = (max(size_px) - 1).bit_length() if size_px else None
    if top_level is None or top_level < level:
        raise SlideError(
            f"{path} is in pixels of DeepZoom level {level}, and the size of its slide is unknown or too small for "
            "that. Check that the file belongs to this slide, or give those pixels' µm/px as `cells_mpp`."
        )
    return x * 2 ** (top_level - level), y * 2 ** (top_level - level)


def _scale_to_magnification(magnification: float, path: Path, level_0: PixelTransform) -> PixelTransform:
    """Return the transform for HoVer-Net output at ``magnification``.

    HoVer-Net rescales a slide by the ratio of objective powers, so the slide's power is inferred from its µm/px.
    """
    halvings = math.log2(level_0.mpp_x * 40 / _MPP_AT_1X)
    if abs(halvings - round(halvings)) > math.log2(1 + _MPP_TOLERANCE) or magnification <= 0:
        raise SlideError(
            f"{path} is in pixels at {magnification:g}×, and the slide's {level_0.mpp_x:.3g} µm/px does not match a "
            "standard objective such as 20× or 40×. Give those pixels' µm/px as `cells_mpp`."
        )
    ratio = 40 / 2 ** round(halvings) / magnification
    return PixelTransform(level_0.mpp_x * ratio, level_0.mpp_y * ratio)


def _parse_nucleus_list(
    texts: list[Raw], transform: PixelTransform, type_map: dict[str, Any]
) -> Iterator[ParsedNucleus]:
    """Parse HoVer-Net or CellViT nuclei. ``type_map`` maps numbers to names or, in older CellViT, the reverse."""
    names = dict((key, str(value)) if key.isdigit() else (str(value), key) for key, value in type_map.items())
    for nucleus in map(_NUCLEUS_DECODER.decode, texts):
        name = UNCLASSIFIED if nucleus.type is None else str(nucleus.type)
        points = _get_outline_or_centroid(nucleus.contour, nucleus.centroid)
        yield points, transform, names.get(name, name), OutlineKind.nucleus, nucleus.type_prob


def _parse_geojson(features: FeatureCollection, transform: PixelTransform) -> Iterator[ParsedNucleus]:
    """Parse QuPath's cells and detections or, if there are none, the annotations.

    CellViT stores all nuclei of one class in a single annotation.
    """
    kinds = {"detection", "cell"}
    use_annotations = not any(feature.kind in kinds for feature in features)
    if use_annotations:
        kinds = {"annotation"}
    for feature in features:
        kind, geometry = feature.kind, feature.nucleusGeometry or feature.geometry
        if kind not in kinds or not geometry:
            continue
        if use_annotations and geometry.type == "Point" and not feature.class_name:  # a landmark
            continue
        name = feature.class_name or UNCLASSIFIED
        if use_annotations:
            outline = OutlineKind.unknown
        elif kind == "cell" and not feature.nucleusGeometry:
            outline = OutlineKind.whole_cell
        else:
            outline = OutlineKind.nucleus
        parts = list(geometry.iter_parts())
        if not use_annotations and 1 < len(parts) <= _MAX_NUCLEUS_PARTS and geometry.type != "MultiPoint":
            parts = [max(parts, key=_compute_part_area)]
        for part, text in parts:
            if part == "Point":
                yield b"[%b]" % text, transform, name, OutlineKind.nucleus, None
            elif part == "Polygon" and (rings := _RINGS_DECODER.decode(text)):
                yield rings[0], transform, name, outline, None


def _compute_part_area(part: tuple[str, Raw]) -> float:
    return float(shapely.Polygon(decode(part[1])[0]).area) if part[0] == "Polygon" else 0.0


def _parse_annotations(path: Path, frame: CoordinateFrame, mpp: float | None) -> Iterator[ParsedNucleus]:
    annotation_set = read_annotations(path)
    transform = frame.get_transform(path, annotation_set.from_scanned_corner, annotation_set.stated_mpp, mpp)
    for shape in annotation_set.annotations:
        for part in () if shape.is_exclusion else shapely.get_parts(shape.geometry):
            points = encode(shapely.get_coordinates(part).tolist())
            yield points, transform, shape.class_name or UNCLASSIFIED, OutlineKind.unknown, None


def iter_nuclei(path: Path, frame: CoordinateFrame, mpp: float | None) -> Iterator[ParsedNucleus]:
    """Detect the file's format and iterate over its nuclei. ``mpp``, if set, overrides the inferred pixel size."""
    get_transform = partial(frame.get_transform, path, override_mpp=mpp)
    if detect_syntax(path) == "xml":
        return _parse_annotations(path, frame, mpp)
    data = map_json(path)
    root: _Root | list[Raw] = decode(data, type=_Root | list[Raw])
    if isinstance(root, _Root):
        if root.cell_masks is not None:
            return _parse_histoplus(root.cell_masks, path, frame, mpp)
        if root.nuc is not None:
            transform = (
                get_transform(False)
                if mpp or root.mag is None
                else _scale_to_magnification(root.mag, path, get_transform(False))
            )
            return _parse_nucleus_list(list(root.nuc.values()), transform, {})
        if root.cells is not None:
            return _parse_nucleus_list(root.cells, get_transform(True), root.type_map)
    return _parse_geojson(FeatureCollection(data), get_transform(True))
