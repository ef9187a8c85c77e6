"""The overlay layers of a slide. The viewer shows one at a time."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import zarr

from histoatlas_assets.reporting.chart_data import COLOUR_RAMP
from histoatlas_assets.results.images import load_image
from histoatlas_assets.results.ome_zarr import read_labels
from histoatlas_assets.results.paths import SlidePaths
from histoatlas_core.array_types import UInt8Array
from histoatlas_core.labels import (
    BAND_COLORS,
    LATTICE_UM,
    SURFACE_COLORS,
    TISSUE_COLORS,
    TISSUE_OVERLAY_COLORS,
    OverlayCode,
    Rgb,
)

_CLASS_ALPHA, _RAMP_ALPHA = 120, 170
LAYER_COLORS: dict[str, Mapping[Any, Rgb]] = {"tissue": TISSUE_COLORS, "bands": BAND_COLORS, "quality": SURFACE_COLORS}
"""The class colours of each categorical layer."""
_FRACTION_TITLES = {"tumor": "Tumour share", "stroma": "Stroma share", "immune": "Immune share"}


class LabelGrid(NamedTuple):
    codes: UInt8Array
    """Code 0 is transparent."""
    pixel_um: float


@dataclass(frozen=True)
class Layer:
    title: str
    colors: Mapping[Any, Rgb] | None
    """The colour of each IntEnum member. If None, codes 1 to 255 represent a fraction from 0 to 1."""
    load: Callable[[], LabelGrid]

    def build_palette(self, hidden: Collection[str]) -> UInt8Array:
        """Build the RGBA colour of each code, with shape (256, 4). The ``hidden`` classes are transparent."""
        palette = np.zeros((256, 4), np.uint8)
        if self.colors is None:
            stops = np.array([[*bytes.fromhex(colour[1:]), _RAMP_ALPHA] for colour in COLOUR_RAMP])
            palette[1:] = np.column_stack(
                [np.interp(range(255), np.linspace(0, 254, len(COLOUR_RAMP)), channel) for channel in stops.T]
            )
        else:
            for code, rgb in self.colors.items():
                palette[code] = *rgb, _CLASS_ALPHA if code and code.name not in hidden else 0
        return palette


def _load_label_grid(slide_paths: SlidePaths, name: str) -> LabelGrid:
    return LabelGrid(read_labels(slide_paths.masks, name), LATTICE_UM)


def _load_tissue_and_domain_grid(slide_paths: SlidePaths) -> LabelGrid:
    codes = read_labels(slide_paths.masks, "tissue")
    codes[read_labels(slide_paths.masks, "out_of_domain") > 0] = OverlayCode.out_of_domain
    return LabelGrid(codes, LATTICE_UM)


def _load_fraction_grid(slide_paths: SlidePaths, channel: int) -> LabelGrid:
    group: Any = zarr.open_group(slide_paths.landscape, mode="r")
    full_resolution = group.attrs["ome"]["multiscales"][0]["datasets"][0]
    codes = np.nan_to_num(1 + np.rint(254 * group["0"][channel])).astype(np.uint8)
    return LabelGrid(codes, full_resolution["coordinateTransformations"][0]["scale"][-1])


def list_layers(
    slide_paths: SlidePaths, has_image: bool, is_segmented: bool, families: Collection[str]
) -> dict[str, Layer]:
    """Return the slide's available layers, by their name in a URL."""
    layers = {}
    for name in ("tissue", "bands"):
        if is_segmented and (slide_paths.masks / "labels" / name).exists():
            layers[name] = Layer(name.title(), LAYER_COLORS[name], partial(_load_label_grid, slide_paths, name))
    if "tissue" in layers and (slide_paths.masks / "labels" / "out_of_domain").exists():
        layers["tissue"] = Layer("Tissue", TISSUE_OVERLAY_COLORS, partial(_load_tissue_and_domain_grid, slide_paths))
    if has_image:
        layers["quality"] = Layer(
            "Quality", SURFACE_COLORS, lambda: LabelGrid(load_image(slide_paths.qc_mask), LATTICE_UM)
        )
    if is_segmented and "landscape" in families and slide_paths.landscape.exists():
        for channel, (name, title) in enumerate(_FRACTION_TITLES.items()):
            layers[name] = Layer(title, None, partial(_load_fraction_grid, slide_paths, channel))
    return layers
