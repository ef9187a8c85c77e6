"""Import and export of one slide's nuclei, against a baseline of Python's json and one Shapely polygon each.

python -m benchmarks.interfaces.interchange [--cells 1000000] [--only geojson,geoparquet,masks,xlsx,cellvit,qupath]

Times are CPU seconds. Memory is the peak that a case adds to its process, less the mapped file, which the system may
drop at any time. The baseline runs on the first 20,000 nuclei, and its time is scaled up.
"""

import argparse
import json
import math
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import polars as pl
import psutil
import shapely
from pyarrow.parquet import ParquetWriter
from scipy import ndimage

from histoatlas_assets.exports import geometry, geoparquet, qupath, spreadsheets
from histoatlas_assets.results.ome_zarr import write_labels
from histoatlas_assets.sources.segmentations.cells import read_cells
from histoatlas_assets.sources.segmentations.coordinates import CoordinateFrame, PixelTransform
from histoatlas_core.labels import TISSUE_COLORS
from histoatlas_core.segmentation.nuclei.cell_table import CELL_SCHEMA

MPP, BLOCK, BASELINE_CELLS, VERTICES = 0.25, 10_000, 20_000, 32


def iter_outline_blocks(cells):
    """Yield blocks of JSON outlines in whole pixels. One block is generated, and shifted by prefixing digits to x."""
    rng, angles = np.random.default_rng(0), np.linspace(0, 2 * np.pi, VERTICES, endpoint=False)
    radii = rng.uniform(14, 24, (BLOCK, 1, 2)) * np.stack([np.cos(angles), np.sin(angles)], axis=1)
    outlines = np.rint(rng.uniform((130, 100), (970, 90_000), (BLOCK, 1, 2)) + radii).astype(int).tolist()
    text = "\n".join("[" + ",".join(f"[@{x},{y}]" for x, y in outline) + "]" for outline in outlines)
    return (text.replace("@", str(number)).splitlines() for number in range(1, math.ceil(cells / BLOCK) + 1))


def write_hovernet(path, cells):
    other_fields = '"bbox":[[0,0],[9,9]],"centroid":[1.5,1.5],"type_prob":0.9,"type":1'
    with path.open("w") as file:
        for number, block in enumerate(iter_outline_blocks(cells)):
            file.write("," if number else '{"mag":null,"nuc":{')
            file.write(
                ",".join(f'"{number * BLOCK + n}":{{"contour":{text},{other_fields}}}' for n, text in enumerate(block))
            )
        file.write("}}")


def write_cellvit(path, cells):
    with path.open("w") as file:
        for number, block in enumerate(iter_outline_blocks(cells)):
            file.write("," if number else '[{"type":"Feature","geometry":{"type":"MultiPolygon","coordinates":[')
            file.write(",".join(f"[{text}]" for text in block))
        file.write(']},"properties":{"objectType":"annotation","classification":{"name":"Neoplastic"}}}]')


def import_cells(source, target):
    with ParquetWriter(target, pl.DataFrame(schema=CELL_SCHEMA).to_arrow().schema, compression="zstd") as writer:
        for cells in read_cells(source, CoordinateFrame((MPP, MPP)), {"1": "tumor"}):
            writer.write_table(cells.to_arrow())


def export_cells(source, target):
    writer, unit = (
        (qupath, PixelTransform(MPP, MPP)) if target.suffix == ".geojson" else (geoparquet, PixelTransform(1, 1))
    )
    writer.write_cells(target, geometry.read_cells(source, None), unit)


def export_mask(source, target):
    qupath.write_areas(target, geometry.read_areas(source, "tissue", None, PixelTransform(MPP, MPP)))


def export_sheet(source, target):
    spreadsheets.write_excel([("cells", pl.scan_parquet(source).drop("outline").head(100_000))], target)


def import_baseline(source, target):
    nuclei = json.loads(source.read_bytes())["nuc"].values()
    polygons = [shapely.Polygon(np.array(nucleus["contour"]) * MPP) for nucleus in nuclei]
    pl.DataFrame([(p.centroid.x, p.centroid.y, p.area, p.length) for p in polygons], orient="row").write_parquet(target)


def export_baseline(source, target):
    features = []
    for cell in pl.read_parquet(source, n_rows=BASELINE_CELLS).iter_rows(named=True):
        offsets = np.array([(vertex["dx_um"], vertex["dy_um"]) for vertex in cell.pop("outline")])
        polygon = shapely.Polygon(np.round(np.add(offsets, (cell["x_um"], cell["y_um"])) / MPP, 2))
        geometry = shapely.geometry.mapping(polygon if polygon.is_valid else shapely.make_valid(polygon))
        features.append({"type": "Feature", "geometry": geometry, "properties": cell})
    target.write_text(json.dumps({"type": "FeatureCollection", "features": features}))


def measure_conversion(convert, source, target):
    process, done = psutil.Process(), threading.Event()

    def get_private_memory():
        memory = process.memory_info()
        return memory.rss - getattr(memory, "shared", 0)

    def sample_memory():
        while not done.wait(0.05):
            sizes.append(get_private_memory())

    sizes, started = [get_private_memory()], time.process_time()
    threading.Thread(target=sample_memory, daemon=True).start()
    convert(source, target)
    done.set()
    return time.process_time() - started, (max(sizes) - sizes[0]) / 1e6


def report_conversion(label, convert, source, target, factor=1):
    with ProcessPoolExecutor(1, get_context("fork")) as pool:
        seconds, peak_mb = pool.submit(measure_conversion, convert, source, target).result()
    size_mb = (source if label.startswith("import") else target).stat().st_size / 1e6
    memory = f"{peak_mb:7,.0f} MB" if factor == 1 else ""
    print(f"{label:44}{size_mb * factor:7,.0f} MB file {seconds * factor:7.1f} s {memory}", flush=True)


def write_mask(path, cells):
    """Write a mask of three classes, with the area that ``cells`` nuclei cover at 5,000 per mm²."""
    side = round(math.sqrt(cells / 5000) * 125)
    noise = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=(side, side)), 4)
    codes = np.digitize(noise, np.quantile(noise, [0.05, 0.5, 0.95])).astype(np.uint8)
    with ProcessPoolExecutor(1, get_context("fork")) as pool:  # Zarr's threads must not start before a fork
        pool.submit(write_labels, path, "tissue", codes, TISSUE_COLORS, ["tissue"]).result()


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--cells", type=int, default=1_000_000)
    parser.add_argument("--only", default="geojson,geoparquet,masks,xlsx", help="or cellvit, qupath")
    options = parser.parse_args()
    cells, only = options.cells, options.only.split(",")
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        source, stored, other, geojson = (directory / n for n in ("in.json", "cells.parquet", "other", "out.geojson"))
        print(f"{cells:,} nuclei of {VERTICES} vertices")
        write_hovernet(source, BASELINE_CELLS)
        report_conversion("import HoVer-Net JSON, baseline", import_baseline, source, other, cells / BASELINE_CELLS)
        write_hovernet(source, cells)
        report_conversion("import HoVer-Net JSON", import_cells, source, stored)
        if "cellvit" in only:
            write_cellvit(source, cells)
            report_conversion("import CellViT GeoJSON, one MultiPolygon", import_cells, source, other)
        if {"geojson", "qupath"} & set(only):
            report_conversion(
                "export QuPath GeoJSON, baseline", export_baseline, stored, geojson, cells / BASELINE_CELLS
            )
            report_conversion("export QuPath GeoJSON", export_cells, stored, geojson)
        if "qupath" in only:
            report_conversion("import that QuPath GeoJSON", import_cells, geojson, other)
        if "geoparquet" in only:
            report_conversion("export GeoParquet", export_cells, stored, other)
        if "masks" in only:
            write_mask(directory / "masks", cells)
            report_conversion(
                f"export {cells / 5000:g} mm² of tissue as GeoJSON", export_mask, directory / "masks", geojson
            )
        if "xlsx" in only:
            report_conversion("export up to 100,000 rows of 7 to Excel", export_sheet, stored, directory / "out.xlsx")


if __name__ == "__main__":
    main()
