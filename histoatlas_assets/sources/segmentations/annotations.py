"""Read QuPath, ASAP and ImageScope annotations, in level-0 pixels."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple
from xml.etree.ElementTree import Element

import numpy as np
import shapely
from defusedxml import ElementTree
from msgspec.json import decode
from shapely import affinity
from shapely.geometry.base import BaseGeometry

from histoatlas_assets.sources.segmentations.documents import detect_syntax, map_json, open_bytes, translate_read_errors
from histoatlas_assets.sources.segmentations.geojson import FeatureCollection, Geometry

ANNOTATION_FORMATS = "QuPath GeoJSON, ASAP XML or ImageScope XML"
_POLYGON, _RECTANGLE, _ELLIPSE = "0", "1", "2"


class Annotation(NamedTuple):
    geometry: BaseGeometry
    """For a QuPath cell, this is its nucleus if it has one."""
    class_name: str | None
    """QuPath's class, ASAP's group, or ImageScope's region text (its layer name if the text is empty)."""
    kind: str = "annotation"
    """The QuPath object type, such as ``annotation``, ``detection`` or ``cell``."""
    is_exclusion: bool = False
    """True for QuPath's class Ignore* and ImageScope's negative pen."""


class AnnotationSet(NamedTuple):
    annotations: list[Annotation]
    from_scanned_corner: bool
    """True if the origin is the corner of the scanned area (QuPath), and False if it is the corner of level 0."""
    stated_mpp: float | None = None


def _to_shapely(geometry: Geometry) -> BaseGeometry:
    if geometry.type == "GeometryCollection":
        return shapely.GeometryCollection([_to_shapely(part) for part in geometry.geometries])
    return shapely.geometry.shape({"type": geometry.type, "coordinates": decode(geometry.coordinates)})


def _parse_qupath(path: Path, include_detections: bool) -> Iterator[Annotation]:
    for feature in FeatureCollection(map_json(path)):
        geometry = feature.nucleusGeometry or feature.geometry
        if geometry and (include_detections or feature.kind not in ("detection", "cell", "tile")):
            yield Annotation(_to_shapely(geometry), feature.class_name, feature.kind, feature.class_name == "Ignore*")


def _parse_vertices(vertices: list[Element]) -> np.ndarray:
    """Parse XML vertices as an (n, 2) array. ASAP and ImageScope write the decimal mark of the system locale."""
    return np.array([[float(vertex.attrib[axis].replace(",", ".")) for axis in "XY"] for vertex in vertices])


def _parse_asap(root: Element) -> Iterator[Annotation]:
    for annotation in root.iter("Annotation"):
        vertices = sorted(annotation.iter("Coordinate"), key=lambda vertex: int(vertex.get("Order", 0)))
        kind, group = annotation.get("Type"), annotation.get("PartOfGroup")
        name = None if group == "None" else group
        if kind in ("Polygon", "Spline", "Rectangle") and len(vertices) >= 3:
            yield Annotation(shapely.Polygon(_parse_vertices(vertices)), name)
        elif kind in ("Dot", "PointSet") and vertices:
            yield Annotation(shapely.MultiPoint(_parse_vertices(vertices)), name)


def _parse_imagescope(root: Element) -> Iterator[Annotation]:
    regions = [(layer, region) for layer in root.iter("Annotation") for region in layer.iter("Region")]
    for layer, region in regions:
        kind, points = region.get("Type", _POLYGON), _parse_vertices(list(region.iter("Vertex")))
        if kind == _POLYGON and len(points) >= 3:
            shape = shapely.Polygon(points)
        elif kind == _RECTANGLE and len(points) >= 2:
            shape = shapely.Polygon(points) if len(points) > 2 else shapely.box(*points.ravel())
        elif kind == _ELLIPSE and len(points) >= 2:
            circle = shapely.Point(points.min(axis=0) + np.ptp(points, axis=0) / 2).buffer(1, quad_segs=64)
            shape = affinity.scale(circle, *np.ptp(points, axis=0) / 2)
        else:
            continue
        yield Annotation(
            shape, region.get("Text") or layer.get("Name") or None, is_exclusion=region.get("NegativeROA") == "1"
        )


def read_annotations(path: Path, include_detections: bool = False) -> AnnotationSet:
    """Read the annotations in a file. With ``include_detections``, also read QuPath's cells, detections and tiles."""
    with translate_read_errors(path, ANNOTATION_FORMATS):
        if detect_syntax(path) == "json":
            return AnnotationSet(list(_parse_qupath(path, include_detections)), True)
        with open_bytes(path) as file:
            root = ElementTree.parse(file).getroot()
        assert root is not None
        shapes = list(_parse_asap(root) if root.tag == "ASAP_Annotations" else _parse_imagescope(root))
        return AnnotationSet(shapes, False, float((root.get("MicronsPerPixel") or "0").replace(",", ".")) or None)


def merge_polygons(geometries: list[BaseGeometry]) -> BaseGeometry:
    """Return the union of the polygons, ignoring points and lines, and repairing self-intersections."""
    parts = shapely.get_parts(np.array(geometries, object))
    areas = parts[shapely.get_dimensions(parts) == 2]
    return shapely.union_all(shapely.make_valid(areas, method="structure", keep_collapsed=False))
