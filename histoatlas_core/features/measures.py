"""The formulas of the histomic features. Each raises UndefinedFeatureError if the slide leaves it undefined."""

import cv2
import numpy as np
import polars as pl
from numpy.typing import NDArray

from histoatlas_core.features.context import CellTypes, FeatureContext, UndefinedFeatureError
from histoatlas_core.imaging.morphology import compute_distance_map, dilate_one_pixel, label_components
from histoatlas_core.imaging.tiles import sample_lattice
from histoatlas_core.labels import LATTICE_PIXEL_MM2, LATTICE_UM

TUMOR: CellTypes = ("tumor",)
LYMPHOCYTE: CellTypes = ("lymphocyte",)
FIBROBLAST: CellTypes = ("fibroblast",)
NEUTROPHIL: CellTypes = ("neutrophil",)
EOSINOPHIL: CellTypes = ("eosinophil",)
MITOSIS: CellTypes = ("mitotic_figure",)
APOPTOSIS: CellTypes = ("apoptotic_body",)
MYELOID = NEUTROPHIL + EOSINOPHIL
IMMUNE = LYMPHOCYTE + MYELOID


def compute_area_fraction(context: FeatureContext, region: str, reference_region: str) -> float:
    return float(context.areas_mm2[region] / context.require_area_mm2(reference_region))


def compute_largest_component_fraction(context: FeatureContext) -> float:
    return float(label_components(context.get_mask("tumor"))[1].max() / 1e6 / context.require_area_mm2("tumor"))


def compute_solidity(context: FeatureContext) -> float:
    """Return the tumour area over its convex hull area. The hull uses pixel corners, so a rectangle has solidity 1."""
    area_mm2, tumor = context.require_area_mm2("tumor"), context.get_mask("tumor")
    rows = np.flatnonzero(tumor.any(axis=1))
    left, right = tumor.argmax(axis=1)[rows], tumor.shape[1] - tumor[:, ::-1].argmax(axis=1)[rows]
    corners = np.concatenate([np.column_stack([x, y]) for x in (left, right) for y in (rows, rows + 1)])
    return float(area_mm2 / (cv2.contourArea(cv2.convexHull(corners.astype(np.int32))) * LATTICE_PIXEL_MM2))


def compute_contact_fraction(context: FeatureContext, region: str) -> float:
    if not context.geometry.boundary.any():
        raise UndefinedFeatureError("there is no tumour boundary")
    return float(dilate_one_pixel(context.get_mask(region))[context.geometry.boundary].mean())


def compute_density(context: FeatureContext, types: CellTypes, region: str) -> float:
    return context.count_cells(types, region) / context.require_area_mm2(region)


def compute_count_ratio(context: FeatureContext, numerator: int, denominator: int) -> float:
    """Return the ratio of two counts with a pseudocount. It is undefined if their sum is below ``ratio_min_cells``."""
    if numerator + denominator < context.parameters.ratio_min_cells:
        raise UndefinedFeatureError(f"fewer than {context.parameters.ratio_min_cells} cells in the ratio")
    return (numerator + context.parameters.ratio_pseudocount) / (denominator + context.parameters.ratio_pseudocount)


def compute_type_ratio(context: FeatureContext, numerator: CellTypes, denominator: CellTypes, region: str) -> float:
    return compute_count_ratio(
        context, context.count_cells(numerator, region), context.count_cells(denominator, region)
    )


def compute_density_ratio(context: FeatureContext, types: CellTypes, numerator: str, denominator: str) -> float:
    ratio = compute_count_ratio(context, context.count_cells(types, numerator), context.count_cells(types, denominator))
    return ratio * context.require_area_mm2(denominator) / context.require_area_mm2(numerator)


def compute_core_lymphocyte_fraction(context: FeatureContext) -> float:
    in_tumor = context.require_cells(LYMPHOCYTE, "tumor")
    return float(sample_lattice(context.get_mask("core"), *context.xy_um[in_tumor].T).mean())


def compute_immune_richness(context: FeatureContext) -> float:
    context.require_cells(IMMUNE, "near")
    counts = np.array([context.count_cells((name,), "near") for name in IMMUNE])
    counts = counts[counts > 0]
    return float(counts @ np.log(counts.sum() / counts) / counts.sum())


def compute_desert_fraction(context: FeatureContext) -> float:
    """Return the fraction of the tumour that is further than ``immune_desert_um`` from every immune cell.

    A distance transform on the lattice classifies most pixels. Exact distances are computed only for those within one
    pixel of the threshold.
    """
    context.require_area_mm2("tumor")
    tumor, radius_um = context.get_mask("tumor"), context.parameters.immune_desert_um
    column, row = (context.xy_um[context.select_cells(IMMUNE, "tissue")] // LATTICE_UM).astype(np.intp).T
    occupied = np.zeros_like(tumor)
    occupied[row, column] = True
    approximate_um = compute_distance_map(occupied)
    desert_pixels = np.count_nonzero(tumor & (approximate_um > radius_um + LATTICE_UM))
    borderline = np.argwhere(
        tumor & (approximate_um > radius_um - LATTICE_UM) & (approximate_um <= radius_um + LATTICE_UM)
    )
    if len(borderline):
        desert_pixels += np.count_nonzero(
            context.compute_nearest_distances_um((borderline[:, ::-1] + 0.5) * LATTICE_UM, IMMUNE) > radius_um
        )
    return float(desert_pixels / np.count_nonzero(tumor))


def compute_immune_pressure(context: FeatureContext) -> float:
    if not context.interface_mm:
        raise UndefinedFeatureError("tumour and stroma do not meet")
    return (context.count_cells(IMMUNE, "front") + context.count_cells(IMMUNE, "near")) / context.interface_mm


def compute_invasion_depth(context: FeatureContext) -> float:
    depths_um = -sample_lattice(context.geometry.distance_um, *context.xy_um[context.require_cells(TUMOR, "stroma")].T)
    if not np.isfinite(depths_um).all():
        raise UndefinedFeatureError("there is no tumour boundary")
    return float(np.percentile(depths_um.astype(np.float64), 75))


def compute_median_distance(context: FeatureContext, source: CellTypes, region: str, target: CellTypes) -> float:
    return float(
        np.median(context.compute_nearest_distances_um(context.xy_um[context.require_cells(source, region)], target))
    )


def count_per_thousand_tumor_cells(context: FeatureContext, types: CellTypes) -> float:
    return float(1000 * context.count_cells(types, "tumor") / np.count_nonzero(context.require_cells(TUMOR, "tumor")))


def compute_heterogeneity(context: FeatureContext, types: CellTypes, region: str) -> float:
    """Return the coefficient of variation (population SD) of cell density across tiles.

    Each density is measured in the part of a tile that lies in ``region``. The grid starts at the slide's origin.
    """
    side, mask = round(context.parameters.heterogeneity_tile_um / LATTICE_UM), context.get_mask(region)
    column, row = (context.xy_um[context.require_cells(types, region)] // (side * LATTICE_UM)).astype(np.intp).T
    padded = np.pad(mask, [(0, -size % side) for size in mask.shape])
    tile_areas_px = padded.reshape(len(padded) // side, side, -1, side).sum(axis=(1, 3))
    counts = np.bincount(row * tile_areas_px.shape[1] + column, minlength=tile_areas_px.size).reshape(
        tile_areas_px.shape
    )
    is_eligible = tile_areas_px >= max(context.parameters.heterogeneity_min_share * side**2, 1)
    if is_eligible.sum() < 2 or not counts[is_eligible].any():
        raise UndefinedFeatureError(f"fewer than two tiles lie in {region}, or they hold none of these cells")
    densities = counts[is_eligible] / tile_areas_px[is_eligible]
    return float(densities.std() / densities.mean())


def _get_tumor_nuclei_values(context: FeatureContext, column: str) -> NDArray[np.float64]:
    selected = context.require_cells(TUMOR, "tumor")
    values = context.cells[column].filter(selected).drop_nulls().drop_nans() if column in context.cells else pl.Series()
    if not len(values):
        raise UndefinedFeatureError(f"the cells have no {column}")
    return np.asarray(values, np.float64)


def compute_nuclear_median(context: FeatureContext, column: str) -> float:
    return float(np.median(_get_tumor_nuclei_values(context, column)))


def compute_nuclear_iqr(context: FeatureContext, column: str) -> float:
    return float(np.ptp(np.percentile(_get_tumor_nuclei_values(context, column), [25, 75])))


def compute_pleomorphism(context: FeatureContext) -> float:
    median = compute_nuclear_median(context, "area_um2")
    if not median:
        raise UndefinedFeatureError("the median nuclear area is 0")
    return compute_nuclear_iqr(context, "area_um2") / median
