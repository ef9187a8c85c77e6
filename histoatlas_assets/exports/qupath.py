"""Write GeoJSON for QuPath, in level 0 pixels from the origin of the scanned area."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import polars as pl
import shapely

from histoatlas_assets.exports.geometry import ClassRegion, GeometryArray, build_cell_geometries
from histoatlas_assets.sources.segmentations.coordinates import PixelTransform
from histoatlas_core.labels import CELL_COLORS
from histoatlas_core.segmentation.nuclei.cell_table import SHAPE_COLUMNS

_CLASSES = {name: json.dumps({"name": name, "color": color}) for name, color in CELL_COLORS.items()}


def _write_collection(path: Path, features: Iterable[str]) -> None:
    with path.open("w", encoding="utf-8") as file:
        file.write('{"type":"FeatureCollection","features":[')
        for index, text in enumerate(features):
            file.write((",\n" if index else "\n") + text)
        file.write("\n]}\n")


def _serialize_geometries(geometries: GeometryArray) -> pl.Series:
    """Serialise to GeoJSON. Polygons without holes, the usual case, use Polars, which is several times faster."""
    is_simple = shapely.get_type_id(geometries) == shapely.GeometryType.POLYGON
    is_simple &= shapely.get_num_interior_rings(geometries) == 0
    vertices, polygon_indices = shapely.get_coordinates(geometries[is_simple], return_index=True)
    texts = (
        pl.DataFrame({"polygon": polygon_indices, "x": vertices[:, 0], "y": vertices[:, 1]})
        .select(pl.col("polygon").set_sorted(), pair=pl.format("[{},{}]", "x", "y"))
        .group_by("polygon", maintain_order=True)
        .agg("pair")
        .select(
            pl.concat_str(pl.lit('{"type":"Polygon","coordinates":[['), pl.col("pair").list.join(","), pl.lit("]]}"))
        )
    )
    other_texts = pl.Series(shapely.to_geojson(geometries[~is_simple]).tolist(), dtype=pl.String)
    return texts.to_series().append(other_texts).gather(np.argsort(np.argsort(~is_simple, kind="stable")))


def _serialize_detections(batches: Iterable[pl.DataFrame], transform: PixelTransform) -> Iterator[str]:
    measurements = (
        pl.when(pl.col(name).is_finite()).then(pl.format(f'"{name}":{{}}', pl.col(name).cast(pl.Float64).round(4)))
        for name in (*SHAPE_COLUMNS, "score")
    )
    feature = pl.concat_str(
        pl.lit('{"type":"Feature","geometry":'),
        "geometry",
        pl.lit(',"properties":{"objectType":"detection","classification":'),
        pl.col("cell_type").replace_strict(_CLASSES),
        pl.lit(',"measurements":{'),
        pl.concat_str(measurements, separator=",", ignore_nulls=True),
        pl.lit("}}}"),
    )
    for cells in batches:
        yield (
            cells.with_columns(geometry=_serialize_geometries(build_cell_geometries(cells, transform)))
            .select(feature.str.join(",\n"))
            .item()
        )


def write_cells(path: Path, batches: Iterable[pl.DataFrame], transform: PixelTransform) -> None:
    _write_collection(path, _serialize_detections(batches, transform))


def write_areas(path: Path, areas: Iterable[ClassRegion]) -> None:
    def serialize_area(area: ClassRegion) -> str:
        properties = {
            "objectType": "annotation",
            "classification": {"name": area.name, "color": area.color},
            "isLocked": True,
            "measurements": {"area_mm2": area.area_mm2},
        }
        return (
            f'{{"type":"Feature","geometry":{shapely.to_geojson(area.geometry)},"properties":{json.dumps(properties)}}}'
        )

    _write_collection(path, map(serialize_area, areas))
