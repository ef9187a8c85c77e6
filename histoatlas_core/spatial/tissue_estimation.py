"""Estimate a tissue mask from nucleus positions, for slides that have none."""

import numpy as np
import polars as pl

from histoatlas_core.array_types import UInt8Array
from histoatlas_core.imaging.morphology import close_mask, dilate_mask
from histoatlas_core.labels import LATTICE_UM, Tissue


def estimate_tissue_mask(
    cells: pl.DataFrame, shape: tuple[int, int], tumor_gap_um: float, tissue_gap_um: float
) -> UInt8Array:
    """Estimate tumour and stroma by morphological closing of the cell positions.

    Tumour fills gaps up to ``tumor_gap_um`` between tumour cells, and stroma fills gaps up to ``tissue_gap_um`` between
    any cells. Tumour takes precedence; otherwise infiltrating lymphocytes would turn tumour into stroma.
    """
    codes = np.zeros(shape, np.uint8)
    cells = cells.filter(pl.col("x_um") >= 0, pl.col("y_um") >= 0)
    layers = (Tissue.stroma, cells, tissue_gap_um), (Tissue.tumor, cells.filter(cell_type="tumor"), tumor_gap_um)
    for code, members, gap_um in layers:
        occupied = np.zeros(shape, bool)
        occupied[tuple((members["y_um", "x_um"].to_numpy() // LATTICE_UM).astype(np.intp).T)] = True
        codes[close_mask(dilate_mask(occupied, LATTICE_UM), gap_um / 2)] = code
    return codes
