"""Read and write the images stored with a slide's results."""

from pathlib import Path

import numpy as np
from PIL import Image as Pillow

from histoatlas_assets.results.paths import PREVIEW_SUFFIX
from histoatlas_core.array_types import UInt8Array


def save_image(path: Path, pixels: UInt8Array) -> None:
    jpeg_quality = 80 if path.name.endswith(PREVIEW_SUFFIX) else 95
    Pillow.fromarray(pixels).save(path, quality=jpeg_quality, compress_level=1)


def load_image(path: Path) -> UInt8Array:
    with Pillow.open(path) as image:
        return np.array(image)
