"""Plot a slide's cells, tissue mask and image together, to check that they are aligned."""

import math
from collections.abc import Mapping, Sequence
from io import BytesIO
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import polars as pl

from histoatlas_assets.api import arguments
from histoatlas_assets.api.arguments import DataFrameLike, PathArgument
from histoatlas_assets.api.segmentations import read_cells
from histoatlas_assets.errors import InputError
from histoatlas_assets.sources.segmentations.masks import TissueMask
from histoatlas_assets.sources.slides.reader import SlideReader, open_slide
from histoatlas_core.array_types import UInt8Array
from histoatlas_core.imaging.tiles import Box, sample_lattice
from histoatlas_core.labels import BAND_COLORS, CELL_COLORS, LATTICE_UM, TISSUE_COLORS, Rgb

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from PIL.Image import Image as PillowImage

_PANEL_INCHES, _DPI = 5, 110
_PANEL_PX = _PANEL_INCHES * _DPI
_MAX_MARKERS = 20_000
_READ_PX = 4096


def _draw_rgb(axes: Axes, rgb: np.ndarray, box: Box, mpp: float) -> None:
    axes.imshow(rgb, extent=(box.left * mpp, box.right * mpp, box.bottom * mpp, box.top * mpp), interpolation="nearest")


def _draw_slide_image(axes: Axes, slide: SlideReader, box: Box, mpp: float) -> None:
    """Read the image in tiles, since a slide may have no low-resolution level."""
    box = box.clip_to(slide.get_shape(mpp))
    if min(box.shape):
        rgb = np.empty((*box.shape, 3), np.uint8)
        for tile in box.split_into_tiles(max(int(_READ_PX * slide.mpp / mpp), 1)):
            rgb[tile.to_relative(box).slices] = slide.read(tile, mpp)
        _draw_rgb(axes, rgb, box, mpp)


def _draw_labels(
    axes: Axes, labels: UInt8Array, colors: Mapping[Any, Rgb], box: Box, mpp: float, opacity: float
) -> None:
    rows, columns = (np.mgrid[box.slices].reshape(2, -1) + 0.5) * mpp
    codes = sample_lattice(labels, columns, rows).reshape(box.shape)
    palette = 1 - opacity * (1 - np.array(list(colors.values())) / 255)
    _draw_rgb(axes, palette[codes], box, mpp)
    for code in colors:
        if code and (codes == code).any():
            axes.scatter([], [], 80, [palette[code]], marker="s", label=code.name)


def _draw_cells(axes: Axes, cells: pl.DataFrame) -> None:
    """Draw the cells in random order, so that no type hides the others."""
    sample = cells.sample(min(cells.height, _MAX_MARKERS), shuffle=True, seed=0)
    size = min(8000 / max(sample.height, 1), 16) + 0.4
    colors = np.array([CELL_COLORS[name] for name in sample["cell_type"]]).reshape(-1, 3) / 255
    axes.scatter(sample["x_um"], sample["y_um"], size, colors, edgecolors="black", linewidths=0.3 if size > 4 else 0)
    for name, count in cells["cell_type"].value_counts().sort("count", "cell_type", descending=True).iter_rows():
        axes.scatter([], [], 30, [np.divide(CELL_COLORS[name], 255)], edgecolors="black", label=f"{name} ({count:,})")


def picture(
    cells: DataFrameLike,
    tissue: TissueMask | None = None,
    *,
    slide: PathArgument | None = None,
    mpp: float | None = None,
    box: Sequence[float] | None = None,
    bands: Mapping[str, Any] | None = None,
) -> PillowImage:
    """Plot the cells over the slide image and over the compartments, next to the bands.

    Parameters
    ----------
    cells : DataFrame
        Nuclei, as ``read_cells`` accepts them.
    tissue : TissueMask, optional
        Adds the panels of compartments and bands.
    slide : path, optional
        The slide image.
    mpp : float, optional
        Overrides the image's µm per pixel.
    box : sequence of 4 floats, optional
        Left, top, right and bottom in µm. By default it contains everything.
    bands : mapping, optional
        Keys of the settings section ``[bands]``.

    Returns
    -------
    PIL.Image.Image
        An RGB image, which a notebook displays.
    """
    from matplotlib.figure import Figure
    from PIL.Image import open as open_image

    cells, frame = read_cells(cells).select("x_um", "y_um", "cell_type"), arguments.build_coordinate_frame(slide, mpp)
    geometry = None if tissue is None else arguments.compute_geometry(tissue, bands)
    if box is None:
        corners = [cells["x_um", "y_um"].to_numpy()]
        if geometry:
            corners.append(np.array([(0, 0), geometry.bands.shape[::-1]]) * LATTICE_UM)
        if frame.size_px and frame.mpp_xy:
            corners.append(np.array([(0, 0), frame.size_px]) * frame.mpp_xy)
        points = np.concatenate(corners) if any(map(len, corners)) else np.zeros((1, 2))
        box = (*points.min(axis=0), *points.max(axis=0) + 1)
    if len(box) != 4 or not (-math.inf < box[0] < box[2] < math.inf and -math.inf < box[1] < box[3] < math.inf):
        raise InputError(f"`box` is {box}. Give left, top, right and bottom in µm.")
    left, top, right, bottom = box
    cells = cells.filter(pl.col("x_um").is_between(left, right), pl.col("y_um").is_between(top, bottom))
    display_mpp = max(right - left, bottom - top) / _PANEL_PX
    box_px = Box(*box).scale_by(1 / display_mpp)  # type: ignore[arg-type]

    titles = ["Cells"] if slide is not None or not geometry else []
    if geometry:
        titles += ["Cells on compartments", "Bands"]
    height = _PANEL_INCHES * min((bottom - top) / (right - left), 1) + 1.8
    figure = Figure((_PANEL_INCHES * len(titles), height), _DPI, layout="constrained")
    panels = figure.subplots(1, len(titles), sharey=True, squeeze=False)[0]
    if slide is not None:
        with open_slide(Path(slide), mpp) as reader:
            _draw_slide_image(panels[0], reader, box_px, display_mpp)
        _draw_cells(panels[0], cells)
    if geometry:
        _draw_labels(panels[-2], geometry.compartments, TISSUE_COLORS, box_px, display_mpp, 0.3)
        _draw_labels(panels[-1], geometry.bands, BAND_COLORS, box_px, display_mpp, 0.8)
    if geometry or slide is None:
        _draw_cells(panels[-2 if geometry else 0], cells)
    for axes, title in zip(panels, titles, strict=True):
        axes.set(title=title, xlim=(left, right), ylim=(bottom, top), aspect="equal", xlabel="µm", anchor="N")
        if axes.get_legend_handles_labels()[0]:
            axes.legend(loc="upper left", bbox_to_anchor=(0, 0), borderaxespad=4, ncols=2, frameon=False, fontsize=9)
    png = BytesIO()
    figure.savefig(png, format="png", bbox_inches="tight")
    return open_image(png).convert("RGB")
