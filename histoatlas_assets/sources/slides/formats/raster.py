"""Read PNG and JPEG images, which are decoded into memory in one piece."""

from pathlib import Path

import numpy as np
from PIL import Image as Pillow

from histoatlas_assets.sources.limits import MAX_UNTILED_PIXELS
from histoatlas_assets.sources.slides.formats.levels import (
    Pyramid,
    Shape,
    UnsupportedFormatError,
    create_empty_level,
    create_untiled_level,
    flatten_alpha,
)

UM_PER_INCH = 25_400


def check_untiled_size(shape: Shape) -> None:
    if shape[0] * shape[1] > MAX_UNTILED_PIXELS:
        raise UnsupportedFormatError(
            f"has {shape[1]:,} × {shape[0]:,} px, over the limit of {MAX_UNTILED_PIXELS:,} for an untiled "
            "image. Save it as a tiled TIFF, as `vips tiffsave IN OUT.tif --tile --pyramid` does."
        )


def open_image(path: Path) -> Pillow.Image:
    """Open an image without decoding it. The caller checks the size, because Pillow's limit is too low for slides."""
    Pillow.MAX_IMAGE_PIXELS = None
    return Pillow.open(path)


def open_raster_image(path: Path, header_only: bool) -> Pyramid:
    with open_image(path) as image:
        shape = image.height, image.width
        check_untiled_size(shape)
        x, y = (float(dpi) for dpi in image.info.get("dpi", (0, 0)))
        mpp = (UM_PER_INCH / x, UM_PER_INCH / y) if x > 0 and y > 0 else None
        is_color = Pillow.getmodebase(image.mode) != "L"
        mode = "RGBA" if image.has_transparency_data else "RGB"
        if header_only or not is_color:
            return Pyramid([create_empty_level(shape)], mpp, is_color)
        image.load()
    return Pyramid(
        [create_untiled_level(shape, lambda tile: flatten_alpha(np.asarray(image.crop(tile).convert(mode))))], mpp
    )
