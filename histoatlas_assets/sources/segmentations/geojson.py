"""Parse GeoJSON from QuPath or CellViT. Coordinates are decoded lazily."""

from collections.abc import Iterator
from typing import Any

import msgspec
from msgspec import Raw, Struct
from msgspec.json import decode

_KIND_BY_LEGACY_ID = {
    "PathDetectionObject": "detection",
    "PathCellObject": "cell",
    "PathTileObject": "tile",
    "PathRootObject": "root",
    "TMACoreObject": "tmaCore",
}
"""Up to version 0.2, QuPath stored the object type in the id."""


class Geometry(Struct, gc=False):
    type: str
    coordinates: Raw = Raw(b"[]")
    geometries: list[Geometry] = []

    def iter_parts(self) -> Iterator[tuple[str, Raw]]:
        """Yield the type and the raw coordinates of each point, line or polygon."""
        if self.type.startswith("Multi"):
            kind = self.type.removeprefix("Multi")
            yield from ((kind, part) for part in decode(self.coordinates, type=list[Raw]))
        elif self.type == "GeometryCollection":
            yield from (part for geometry in self.geometries for part in geometry.iter_parts())
        else:
            yield self.type, self.coordinates


class _Properties(Struct, gc=False):
    objectType: str | None = None
    object_type: str | None = None
    classification: dict[str, Any] | list[str] | str | int | None = None


class Feature(Struct, gc=False):
    id: Any = None
    geometry: Geometry | None = None
    nucleusGeometry: Geometry | None = None
    properties: _Properties | None = None

    @property
    def kind(self) -> str:
        """``annotation``, ``detection``, ``cell``, or another of QuPath's object types."""
        object_type = self.properties and (self.properties.objectType or self.properties.object_type)
        return object_type or _KIND_BY_LEGACY_ID.get(str(self.id), "annotation")

    @property
    def class_name(self) -> str | None:
        """The classification. A derived class is formatted as QuPath displays it: ``Tumor: Positive``."""
        name = self.properties.classification if self.properties else None
        if isinstance(name, dict):
            name = name.get("name") or name.get("names")
        return None if name is None else ": ".join(name) if isinstance(name, list) else str(name)


class _Root(Struct):
    type: str | None = None
    features: list[Raw] | None = None


_FEATURE_DECODER = msgspec.json.Decoder(Feature)


class FeatureCollection:
    """A re-iterable sequence of features, from a FeatureCollection, a list, one feature or one geometry."""

    def __init__(self, data: memoryview) -> None:
        root: _Root | list[Raw] = decode(data, type=_Root | list[Raw])
        if isinstance(root, list):
            self._texts = root
        elif root.features is not None:
            self._texts = root.features
        elif root.type:
            self._texts = [Raw(data if root.type == "Feature" else b'{"geometry":%b}' % bytes(data))]
        else:
            raise ValueError("the top-level object has no recognised key")

    def __iter__(self) -> Iterator[Feature]:
        return map(_FEATURE_DECODER.decode, self._texts)
