"""Segment a whole slide, tile by tile, with a result that does not depend on the tiles.

A tile is read with a halo that covers the receptive field, and only its interior is kept. A nucleus belongs
to the one tile whose interior holds its anchor, so nothing has to be merged.
"""

from collections.abc import Callable, Iterator

import numpy as np
import polars as pl

from histoatlas_core.array_types import BoolArray, UInt8Array
from histoatlas_core.imaging.scan import PixelSource, map_tiles, map_tiles_to_lattice
from histoatlas_core.imaging.tiles import TILE_UM, Box, compute_covering_tiles, sample_lattice
from histoatlas_core.labels import LATTICE_UM
from histoatlas_core.segmentation.interface import NucleusModel, Segmenter, TissueModel
from histoatlas_core.segmentation.nuclei.cell_table import build_cell_table
from histoatlas_core.segmentation.out_of_domain import ScoresNovelty, TissueMask, mask_out_of_domain
from histoatlas_core.segmentation.stain_scaling import RequiresStainScaling, build_slide_stain_scaler
from histoatlas_core.segmentation.windows import MappedSlide, WindowedModel


def _get_source_and_predictor[Prediction](
    slide: PixelSource, usable: BoolArray, model: Segmenter[Prediction], predict: Callable[[UInt8Array], Prediction]
) -> tuple[PixelSource, Callable[[UInt8Array], Prediction]]:
    """Return the source of the tiles and the function to apply to each, which for most models wraps ``predict``."""
    if isinstance(model, WindowedModel):
        return MappedSlide(slide, usable, model), model.decode_maps
    if isinstance(model, RequiresStainScaling) and usable.any():
        scale_stain = build_slide_stain_scaler(slide, usable, model.mpp)
        return slide, lambda rgb: predict(scale_stain(rgb))
    return slide, predict


def _plan_tiles(usable: BoolArray, mpp: float, tile_um: int | None) -> list[Box]:
    """Use larger tiles for a coarser model, to reduce the share of halo."""
    return compute_covering_tiles(usable, tile_um or TILE_UM + TILE_UM // 2 * ((mpp >= 0.5) + (mpp >= 1)))


def segment_tissue(
    slide: PixelSource, usable: BoolArray, model: TissueModel, threads: int, tile_um: int | None = None
) -> TissueMask:
    """Classify a slide's tissue on the lattice.

    Parameters
    ----------
    slide
        The slide's pixels.
    usable
        (rows, columns) mask on the lattice. Everything outside it is whitespace.
    model
        The tissue model. If it scores novelty, unfamiliar regions are marked out of domain.
    threads
        The number of tiles processed at once.
    tile_um
        The side of a tile, which does not change the result. The default depends on the model's scale.
    """
    tiles = _plan_tiles(usable, model.mpp, tile_um)
    if isinstance(model, ScoresNovelty):
        source, segment = _get_source_and_predictor(slide, usable, model, model.segment_with_novelty)
        values = map_tiles_to_lattice(source, tiles, model.mpp, model.halo_px, segment, threads, channels=(2,))
        return mask_out_of_domain(values * usable[..., None])
    source, segment = _get_source_and_predictor(slide, usable, model, model)
    return TissueMask(map_tiles_to_lattice(source, tiles, model.mpp, model.halo_px, segment, threads) * usable)


def detect_cells(
    slide: PixelSource, usable: BoolArray, model: NucleusModel, threads: int, tile_um: int | None = None, skip: int = 0
) -> Iterator[pl.DataFrame]:
    """Yield each tile's table of the nuclei centred on usable pixels, in a fixed order, after ``skip`` tiles."""
    source, detect = _get_source_and_predictor(slide, usable, model, model)

    def detect_tile_cells(pixels: UInt8Array, read_box: Box, tile: Box) -> pl.DataFrame:
        nuclei = detect(pixels)
        nuclei = nuclei._replace(anchor_um=nuclei.anchor_um + np.array(read_box[:2]) * model.mpp)
        positions = nuclei.anchor_um / LATTICE_UM
        is_in_tile = ((positions >= tile[:2]) & (positions < tile[2:])).all(axis=1)
        cells = build_cell_table(*nuclei.select_rows(is_in_tile & sample_lattice(usable, *nuclei.anchor_um.T)))
        return cells.filter(sample_lattice(usable, cells["x_um"].to_numpy(), cells["y_um"].to_numpy()))

    return map_tiles(
        source, _plan_tiles(usable, model.mpp, tile_um)[skip:], model.mpp, model.halo_px, detect_tile_cells, threads
    )
