"""The metadata that the Dagster UI shows for a result: measures, columns, first rows and a preview image."""

import base64
import io
import math
import re
from pathlib import Path
from typing import Any

import dagster as dg
import polars as pl
from PIL import Image

from histoatlas_assets.incremental.definition import AssetDefinition, Scope
from histoatlas_assets.incremental.planner import Task
from histoatlas_assets.reporting.static_charts import render_asset_plot
from histoatlas_assets.results.paths import PREVIEW_SUFFIX

_SCHEMA_KEY = "dagster/column_schema"
_PREVIEW_ROWS, _PREVIEW_COLUMNS, _MAX_LISTED_FILES = 10, 12, 50
_THUMBNAIL_PX = 640
_MARKDOWN_SYNTAX = re.compile(r"[\\`*\[\]<~|&]|\b_|_\b")
_ASSOCIATION_COLUMNS = ("feature", "target", "model", "effect", "p_value", "q_value", "evidence")


def escape_markdown(message: str) -> str:
    """Escape text that Dagster renders as Markdown, so that a name from a user's file cannot become a link or image."""
    return _MARKDOWN_SYNTAX.sub(r"\\\g<0>", message).replace("\n", "  \n")


def build_definition_metadata(asset: AssetDefinition) -> dict[str, Any]:
    """Describe the asset's columns. Their types are unknown until it is materialized."""
    columns = [dg.TableColumn(name, type="unknown", description=text) for name, text in asset.columns.items()]
    return {_SCHEMA_KEY: dg.TableSchema(columns)} if columns else {}


def build_record_metadata(task: Task) -> dict[str, Any]:
    """Build the metadata that the task's record provides, without reading any output file."""
    metadata: dict[str, Any] = {task.asset.scope.name: task.name} if task.key else {}
    if not task.record:
        return metadata | {"skipped": task.reason}
    metadata |= {name: value for name, value in task.measures.items() if isinstance(value, int | float | str)}
    metadata["files"] = dg.MetadataValue.json(task.record.outputs[:_MAX_LISTED_FILES])
    metadata["made_with"] = dg.MetadataValue.json(task.inputs)
    return metadata


def build_materialization_metadata(task: Task) -> dict[str, Any]:
    """Build the record's metadata, and previews of the output files."""
    metadata = build_record_metadata(task)
    if not task.record:
        return metadata
    for output in task.record.outputs:
        if output.endswith(PREVIEW_SUFFIX):
            metadata["overlay"] = _to_markdown_image(_encode_thumbnail(task.study.store.directory / output), "jpeg")
    table = _scan_main_table(task)
    return metadata if table is None else metadata | _describe_table(task, table)


def _encode_thumbnail(path: Path) -> bytes:
    """Encode a small JPEG, because Dagster stores each image three times, and reads it back for each check."""
    buffer = io.BytesIO()
    with Image.open(path) as image:
        image.thumbnail((_THUMBNAIL_PX, _THUMBNAIL_PX), Image.Resampling.BILINEAR)
        image.save(buffer, "jpeg", quality=60)
    return buffer.getvalue()


def _to_markdown_image(data: bytes, image_format: str) -> dg.MarkdownMetadataValue:
    return dg.MetadataValue.md(f"![](data:image/{image_format};base64,{base64.b64encode(data).decode()})")


def _scan_main_table(task: Task) -> pl.LazyFrame | None:
    """Scan the output that has the most of the asset's described columns, with all files of the same columns."""
    assert task.record
    values = task.measures.get("values")
    if values and not task.record.outputs:
        return pl.LazyFrame([values], dict.fromkeys(values, pl.Float64))
    tables_by_columns: dict[tuple[str, ...], list[pl.LazyFrame]] = {}
    for output in task.record.outputs:
        path = task.study.store.directory / output
        nested_files = sorted(path.rglob("*.parquet")) if path.suffix != ".zarr" else []
        for file in [path] if path.suffix == ".parquet" else nested_files:
            table = pl.scan_parquet(file, glob=False)
            tables_by_columns.setdefault(tuple(table.collect_schema()), []).append(table)
    if not tables_by_columns:
        return None
    main_columns = max(
        tables_by_columns,
        key=lambda names: (len(task.asset.columns.keys() & names), "cancer_type" in names, len(names)),
    )
    return pl.concat(tables_by_columns[main_columns], how="vertical_relaxed")


def _describe_table(task: Task, table: pl.LazyFrame) -> dict[str, Any]:
    schema = table.collect_schema()
    columns = [dg.TableColumn(name, str(dtype), task.asset.columns.get(name)) for name, dtype in schema.items()]
    metadata = {_SCHEMA_KEY: dg.TableSchema(columns), "dagster/row_count": table.select(pl.len()).collect().item()}
    if task.asset.scope is Scope.slide:
        return metadata
    has_associations = set(_ASSOCIATION_COLUMNS) <= set(schema)
    preview = table.select(_ASSOCIATION_COLUMNS).drop_nulls("p_value").sort("p_value") if has_associations else table
    head = preview.head(_PREVIEW_ROWS).collect()
    rows = pl.DataFrame([column for column in head if column.count()][:_PREVIEW_COLUMNS]).to_dicts()
    if rows:
        records = [dg.TableRecord({name: _format_cell(value) for name, value in row.items()}) for row in rows]
        preview_schema = dg.TableSchema([dg.TableColumn(name) for name in rows[0]])
        preview_key = "smallest_p_values" if has_associations else "first_rows"
        metadata[preview_key] = dg.MetadataValue.table(records, preview_schema)
    if plot := render_asset_plot(task.asset.name, table):
        metadata["plot"] = _to_markdown_image(plot, "png")
    return metadata


def _format_cell(value: Any) -> str:
    if isinstance(value, float) and math.isfinite(value):
        return f"{value:.4g}"
    return "" if value is None else str(value)
