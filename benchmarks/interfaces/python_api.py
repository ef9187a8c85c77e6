"""Time the import and each call of the Python API, on the slide of a finished study that has the most nuclei.

python -m benchmarks.interfaces.python_api STUDY

The study is only read. Memory is the peak of the whole process, including what earlier calls allocated.
"""

import contextlib
import io
import sys
import tempfile
from pathlib import Path

from benchmarks.support.timing import measure_resources

_INSTANCES_UM, _INSTANCES_MPP = 1000, 0.25


def draw_densest_instances(cells):
    """Return a label image of the square millimetre with the most nuclei, each drawn as a disc, and their classes."""
    import cv2
    import numpy as np
    import polars as pl

    square = [(pl.col(axis) // _INSTANCES_UM).alias(axis[0]) for axis in ("x_um", "y_um")]
    x, y, _ = cells.group_by(square).len().sort("len", "x", "y").row(-1)
    nuclei = cells.select("x_um", "y_um", "cell_type", *square).filter(x=x, y=y)
    labels = np.zeros([round(_INSTANCES_UM / _INSTANCES_MPP)] * 2, np.int32)
    for number, centre in enumerate(nuclei["x_um", "y_um"].to_numpy() % _INSTANCES_UM / _INSTANCES_MPP, start=1):
        cv2.circle(labels, centre.astype(int).tolist(), 12, number, cv2.FILLED)
    return labels, dict(enumerate(nuclei["cell_type"], start=1))


def main(study_directory, output_directory):
    with measure_resources(label="import"):
        from histoatlas_assets import api
    with measure_resources(label="open_study"):
        study = api.open_study(study_directory)
    if "regions" not in study.tables or not study.table("regions").height:
        sys.exit(f"{study_directory} has no current features of slides. Run it first.")
    with measure_resources(label="table('features')"):
        study.table("features")

    import polars as pl

    from histoatlas_assets.exports import geometry, qupath
    from histoatlas_assets.queries.current_results import find_slide
    from histoatlas_assets.sources.segmentations.coordinates import PixelTransform
    from histoatlas_assets.study.study import Study

    counts = study.scan("regions").filter(region="tissue").drop("region", "area_mm2")
    name = counts.sort(pl.sum_horizontal(pl.exclude("slide"))).collect()["slide"][-1]
    slide, mpp = find_slide(Study(study_directory), name), study.table("slides").filter(slide=name)["mpp"].item()
    with measure_resources(label="cells(slide)"):
        cells = study.cells(name)
    with measure_resources(label="tissue(slide)"):
        tissue = study.tissue(name)
    print(f"  {name}: {cells.height:,} nuclei, {tissue}")

    with measure_resources(label="features"):
        api.features(cells, tissue)
    with measure_resources(label="picture"):
        api.picture(cells, tissue)
    if slide.path.exists():
        with measure_resources(label="picture, over the image"):
            api.picture(cells, tissue, slide=slide.path, mpp=mpp)
    with measure_resources(label="estimate_tissue"):
        api.estimate_tissue(cells)

    frame = cells.select("cell_type", x_px=pl.col("x_um") * 4, y_px=pl.col("y_um") * 4).to_pandas()
    with measure_resources(label="read_cells, a pandas frame"):
        api.read_cells(frame, mpp=0.25)
    cells.drop("outline").write_csv(output_directory / "cells.csv")
    with measure_resources(label="read_cells, CSV"):
        api.read_cells(output_directory / "cells.csv")
    qupath.write_cells(
        output_directory / "cells.geojson", cells.iter_slices(geometry.BATCH_CELLS), PixelTransform(0.25, 0.25)
    )
    with measure_resources(label="read_cells, QuPath GeoJSON"):
        api.read_cells(output_directory / "cells.geojson", mpp=0.25)
    labels, classes = draw_densest_instances(cells)
    with measure_resources(label=f"read_instances, {len(classes):,} in 4000 × 4000 px"):
        api.read_instances(labels, classes, mpp=_INSTANCES_MPP)
    tissue.save(output_directory / "tissue.png")
    with measure_resources(label="read_tissue, PNG"):
        api.read_tissue(output_directory / "tissue.png", mpp=8)
    rgb = (labels[:512, :512, None] * (61, 97, 151) % 256).astype("uint8")
    with measure_resources(label="structural_axes, 512 × 512 px"):
        api.structural_axes(rgb)

    families = {"families": ["histomics", "landscape", "nuclear"]}
    with measure_resources(label="write_study, this slide"):
        rows = [{"slide": "a", "cells": cells, "tissue": tissue}]
        api.write_study(output_directory / "study", rows, features=families, qc={"min_tissue_mm2": 0.001})
    for label in ("run, three families", "run, nothing to do"):
        with measure_resources(label=label), contextlib.redirect_stdout(io.StringIO()):
            api.run(output_directory / "study", only="features").table("features")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(sys.argv[1]), Path(temporary))
