"""Write GeoParquet 1.1, in µm from the origin of level 0."""

import json
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import polars as pl
import pyarrow as pa
import shapely
from pyarrow.parquet import ParquetWriter

from histoatlas_assets.exports.geometry import ClassRegion, GeometryArray, build_cell_geometries
from histoatlas_assets.sources.segmentations.coordinates import PixelTransform
from histoatlas_core.segmentation.nuclei.cell_table import CELL_SCHEMA

_TYPE_NAMES = {0: "Point", 3: "Polygon", 6: "MultiPolygon"}
_AREA_SCHEMA = pl.Schema({"name": pl.String, "area_mm2": pl.Float64})


def _write_geoparquet(path: Path, columns: pl.DataFrame, batches: Iterable[tuple[pl.DataFrame, GeometryArray]]) -> None:
    """Write the metadata into the footer instead of the Arrow schema, since the geometry types are known only last."""
    schema, type_ids = columns.to_arrow().schema.append(pa.field("geometry", pa.binary())), set[int]()
    with ParquetWriter(path, schema, compression="zstd", store_schema=False, use_dictionary=columns.columns) as writer:
        for table, geometries in batches:
            type_ids.update(np.unique(shapely.get_type_id(geometries)))
            writer.write_table(
                table.to_arrow().append_column("geometry", pa.array(shapely.to_wkb(geometries), "binary"))
            )
        # Without a "crs" key, readers would interpret the coordinates as longitude and latitude.
        column = {
            "encoding": "WKB",
            "geometry_types": sorted(_TYPE_NAMES[type_id] for type_id in type_ids),
            "crs": None,
        }
        geo = {"version": "1.1.0", "primary_column": "geometry", "columns": {"geometry": column}}
        writer.add_key_value_metadata({"geo": json.dumps(geo)})


def write_cells(path: Path, batches: Iterable[pl.DataFrame], transform: PixelTransform) -> None:
    columns = pl.DataFrame(schema=CELL_SCHEMA).drop("outline")
    _write_geoparquet(
        path, columns, ((cells[columns.columns], build_cell_geometries(cells, transform)) for cells in batches)
    )


def write_areas(path: Path, areas: Iterable[ClassRegion]) -> None:
    rows = ((pl.DataFrame([[area.name], [area.area_mm2]], _AREA_SCHEMA), np.array([area.geometry])) for area in areas)
    _write_geoparquet(path, pl.DataFrame(schema=_AREA_SCHEMA), rows)
