"""Store a slide's masks as OME-Zarr 0.5: an RGB overview and its label images. Level 0 is the 8 µm lattice."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import zarr
from numpy.typing import NDArray

from histoatlas_core.array_types import UInt8Array
from histoatlas_core.labels import LATTICE_UM, Rgb

_CHUNK_PX = 1024
_OME_VERSION = "0.5"


def _write_pyramid(
    path: Path,
    pixels: NDArray[Any],
    axes: str,
    downsample: Callable[[UInt8Array], UInt8Array],
    ome_metadata: dict[str, Any],
    pixel_um: float = LATTICE_UM,
) -> zarr.Group:
    levels = [pixels]
    while max(levels[-1].shape[:2]) > _CHUNK_PX:
        levels.append(downsample(levels[-1]))
    multiscale = {
        "name": path.name,
        "axes": [
            {"name": axis, "type": "channel"} if axis == "c" else {"name": axis, "type": "space", "unit": "micrometer"}
            for axis in axes
        ],
        "datasets": [
            {
                "path": str(level),
                "coordinateTransformations": [
                    {"type": "scale", "scale": [1.0 if axis == "c" else pixel_um * 2**level for axis in axes]}
                ],
            }
            for level in range(len(levels))
        ],
    }
    group = zarr.create_group(
        path, attributes={"ome": {"version": _OME_VERSION, "multiscales": [multiscale], **ome_metadata}}
    )
    for level, values in enumerate(levels):
        data = np.moveaxis(values, -1, 0) if "c" in axes else values
        chunks = tuple(min(size, _CHUNK_PX) for size in data.shape)
        group.create_array(str(level), data=data, chunks=chunks, dimension_names=tuple(axes))
    return group


def write_overview(path: Path, rgb: UInt8Array) -> None:
    def resize_by_half(image: UInt8Array) -> UInt8Array:
        padded = cv2.copyMakeBorder(image, 0, image.shape[0] % 2, 0, image.shape[1] % 2, cv2.BORDER_REPLICATE)
        return np.asarray(cv2.resize(padded, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA), np.uint8)

    window = {"min": 0, "max": 255, "start": 0, "end": 255}
    channels = [
        {"label": label, "color": color, "active": True, "window": window}
        for label, color in (("red", "FF0000"), ("green", "00FF00"), ("blue", "0000FF"))
    ]
    _write_pyramid(path, rgb, "cyx", resize_by_half, {"omero": {"channels": channels, "rdefs": {"model": "color"}}})


def write_labels(
    path: Path, name: str, labels: UInt8Array, colors: Mapping[Any, Rgb], label_names: Sequence[str]
) -> None:
    """Write ``labels/<name>`` of the image at ``path``, and the label index. ``colors`` is keyed by an IntEnum."""
    zarr.open_group(path / "labels", mode="a").attrs.update(
        {"ome": {"version": _OME_VERSION, "labels": list(label_names)}}
    )
    description = {
        "colors": [{"label-value": int(code), "rgba": [*rgb, 255 if code else 0]} for code, rgb in colors.items()],
        "properties": [{"label-value": int(code), "name": code.name} for code in colors],
        "source": {"image": "../../"},
    }
    _write_pyramid(path / "labels" / name, labels, "yx", lambda image: image[::2, ::2], {"image-label": description})


def write_fraction_maps(
    path: Path, fractions: NDArray[np.floating], colors: Mapping[str, Rgb], pixel_um: float, attributes: dict[str, Any]
) -> None:
    """Write (channels, y, x) values from 0 to 1, or NaN, as a separate image. ``colors`` names the channels."""
    window = {"min": 0, "max": 1, "start": 0, "end": 1}
    channels = [
        {"label": label, "color": bytes(rgb).hex().upper(), "active": True, "window": window}
        for label, rgb in colors.items()
    ]
    pixels, ome_metadata = np.moveaxis(fractions, 0, -1).astype(np.float32), {"omero": {"channels": channels}}
    _write_pyramid(path, pixels, "cyx", lambda image: image[::2, ::2], ome_metadata, pixel_um).attrs.update(attributes)


def read_labels(path: Path, name: str) -> UInt8Array:
    return np.asarray(zarr.open_array(path / "labels" / name / "0", mode="r")[:], np.uint8)
