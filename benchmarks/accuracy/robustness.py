"""Measure how much the features change when the same tissue has a lower resolution or a paler stain.

    python -m benchmarks.accuracy.robustness IMAGES

IMAGES is a directory of real H&E images at about 0.25 µm/px, as for slide_to_features.py. Each version of their mosaic
is one slide.
"""

import argparse
import tempfile
from pathlib import Path

import cv2
import numpy as np
import polars as pl

from benchmarks.slides.slide_to_features import build_mosaic
from benchmarks.support.timing import time_run
from histoatlas_assets.demo.pyramid import write_pyramid


def scale_optical_density(rgb: np.ndarray, factor: float) -> np.ndarray:
    """Multiply the optical density of the image by ``factor``."""
    return cv2.LUT(rgb, np.rint(255 * (np.arange(256) / 255) ** factor).astype(np.uint8))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("images", type=Path)
    tissue = np.pad(build_mosaic(parser.parse_args().images), [(254, 254), (254, 254), (0, 0)], constant_values=245)
    versions = {
        "as_scanned": (tissue, 0.25),
        "half_resolution": (cv2.resize(tissue, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA), 0.5),
        "blur_0.75_um": (cv2.GaussianBlur(tissue, (0, 0), 0.75 / 0.25), 0.25),
        "stain_80": (scale_optical_density(tissue, 0.8), 0.25),
        "stain_60": (scale_optical_density(tissue, 0.6), 0.25),
    }
    with tempfile.TemporaryDirectory() as directory:
        study = Path(directory)
        (study / "histoatlas.toml").write_text("[qc]\nmin_tissue_mm2 = 0.1\n")
        for name, (rgb, mpp) in versions.items():
            write_pyramid(study / "slides" / f"{name}.tiff", rgb, mpp)
        time_run(study, "--only", "features")
        features = pl.read_parquet(study / "results" / "features.parquet").drop("slide", "cancer_type")
    values = features.transpose(include_header=True, header_name="feature", column_names="patient").drop_nulls()
    changes = values.filter(pl.col("as_scanned") > 0).with_columns(
        pl.col(list(versions)[1:]) / pl.col("as_scanned") - 1
    )
    with pl.Config(tbl_rows=-1, fmt_str_lengths=50, float_precision=3):
        print(changes)
    for name in list(versions)[1:]:
        magnitudes = changes[name].abs()
        print(f"{name}: median change {magnitudes.median():.1%}, 90th percentile {magnitudes.quantile(0.9):.1%}")


if __name__ == "__main__":
    main()
