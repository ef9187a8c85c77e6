"""Write an image in a scanner's format: a tiled JPEG pyramid with resolution tags."""

from pathlib import Path

import cv2
import tifffile

from histoatlas_assets.atomic_io import write_atomically
from histoatlas_core.array_types import UInt8Array


def write_pyramid(path: Path, rgb: UInt8Array, mpp: float, downsamples: tuple[int, ...] = (1, 4, 16)) -> None:
    """Write ``rgb`` (height, width, 3), at ``mpp`` µm per pixel, as a TIFF with one level per downsample factor."""
    with write_atomically(path) as staging_path, tifffile.TiffWriter(staging_path) as tiff:
        for downsample in downsamples:
            size = rgb.shape[1] // downsample, rgb.shape[0] // downsample
            tiff.write(
                cv2.resize(rgb, size, interpolation=cv2.INTER_AREA),
                tile=(256, 256),
                compression="jpeg",
                compressionargs={"level": 85},
                resolution=(1e4 / (mpp * downsample),) * 2,
                resolutionunit="CENTIMETER",
                subfiletype=int(downsample > 1),
                metadata=None,
            )
