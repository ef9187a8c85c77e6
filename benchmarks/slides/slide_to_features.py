"""Time the command line from slide file to features, and compare it with the forward pass of MONAI's HoVer-Net.

    python -m benchmarks.slides.slide_to_features IMAGES --mm2 200

IMAGES is a directory of real H&E images at about 0.25 µm/px and at least 1,000 px a side, such as MoNuSeg's. They are
tiled into a JPEG pyramid that shows a disc of tissue on glass. The time includes imports and Dagster.
"""

import argparse
import tempfile
import time
from dataclasses import astuple
from pathlib import Path

import cv2
import imagecodecs
import numpy as np
import polars as pl
import tifffile

from benchmarks.support.timing import time_run

BLOCK_PX, TILE_PX = 4096, 256


def build_mosaic(images: Path) -> np.ndarray:
    """Build a 4,100 px square mosaic of 5 × 5 crops from the images in a directory."""
    crops = [cv2.imread(str(file), cv2.IMREAD_COLOR_RGB)[:820, :820] for file in sorted(images.iterdir())]
    return np.vstack([np.hstack([crops[(5 * y + x) % len(crops)] for x in range(5)]) for y in range(5)])


def write_slide(path: Path, images: Path, mm2: float, scanned_mm2: float, mpp: float) -> None:
    """Write a slide that repeats the mosaic. Each tile is encoded once, but a reader must decode every copy."""
    mosaic = build_mosaic(images)
    count = max(round(mm2 / (BLOCK_PX * mpp / 1000) ** 2), 1)
    side = int(np.sqrt(count * scanned_mm2 / mm2)) + 1
    radius = np.hypot(*np.meshgrid(*[np.arange(side) - (side - 1) / 2] * 2))
    is_tissue = radius.argsort(axis=None, kind="stable").argsort().reshape(side, side) < count
    glass = imagecodecs.jpeg8_encode(np.full((TILE_PX, TILE_PX, 3), 243, np.uint8), level=80)
    with tifffile.TiffWriter(path, bigtiff=True) as tiff:
        for downsample in (1, 4, 16):
            size = BLOCK_PX // downsample
            block = cv2.resize(mosaic[:BLOCK_PX, :BLOCK_PX], (size, size), interpolation=cv2.INTER_AREA)
            n = size // TILE_PX
            tiles = [
                [imagecodecs.jpeg8_encode(tile.copy(), level=80) for tile in np.hsplit(row, n)]
                for row in np.vsplit(block, n)
            ]
            tiff.write(
                (
                    tiles[y % n][x % n] if is_tissue[y // n, x // n] else glass
                    for y, x in np.ndindex(side * n, side * n)
                ),
                shape=(side * size, side * size, 3),
                dtype=np.uint8,
                tile=(TILE_PX, TILE_PX),
                compression="jpeg",
                resolution=(1e4 / (mpp * downsample),) * 2,
                resolutionunit="CENTIMETER",
                subfiletype=int(downsample > 1),
                metadata=None,
            )


def measure_hovernet_seconds_per_mm2() -> float:
    """Return the best time per mm² over two batch sizes and two memory layouts, in float32.

    A 256 px input produces a 164 px output at 0.25 µm/px.
    """
    import torch
    from monai.networks.nets import HoVerNet

    network, best = HoVerNet(mode="fast", out_classes=5, adapt_standard_resnet=True).eval(), np.inf
    for layout in (torch.contiguous_format, torch.channels_last):
        network.to(memory_format=layout)
        for batch in (1, 1, 1, 4):
            tiles, started = torch.rand(batch, 3, 256, 256).to(memory_format=layout), time.perf_counter()
            with torch.inference_mode():
                network(tiles)
            best = min(best, (time.perf_counter() - started) / batch)
    return best / (164 * 0.25 / 1000) ** 2


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("images", type=Path)
    parser.add_argument("--mm2", type=float, default=200, help="tissue area")
    parser.add_argument("--scanned-mm2", type=float, help="area of tissue and glass; twice the tissue area by default")
    parser.add_argument(
        "--mpp", type=float, default=0.2527, help="the default is from a real scanner, and requires resampling"
    )
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        study = Path(directory)
        (study / "slides").mkdir()
        scanned_mm2 = max(arguments.scanned_mm2 or 2 * arguments.mm2, arguments.mm2)
        write_slide(study / "slides" / "mosaic.tiff", arguments.images, arguments.mm2, scanned_mm2, arguments.mpp)
        seconds, peak_gb = astuple(time_run(study, "--only", "features"))
        area_mm2, nuclei = pl.read_parquet(study / "results" / "slides.parquet")["tissue_area_mm2", "n_cells"].row(0)
    histoatlas_seconds, hovernet_seconds = seconds / area_mm2, measure_hovernet_seconds_per_mm2()
    print(f"HistoAtlas: {area_mm2:.1f} mm² of tissue and {nuclei:,} nuclei in {seconds:.1f} s, peak {peak_gb:.2f} GB")
    print(
        f"Seconds per mm²: HistoAtlas {histoatlas_seconds:.3f}, HoVer-Net forward pass {hovernet_seconds:.0f}. "
        f"Ratio: {hovernet_seconds / histoatlas_seconds:,.0f}x"
    )


if __name__ == "__main__":
    main()
