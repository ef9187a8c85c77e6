"""The definitions of the 40 histomic features, and the function that computes them."""

from collections.abc import Collection
from typing import TypedDict

import polars as pl

from histoatlas_core.features import measures
from histoatlas_core.features.context import COUNTED_TYPES, FeatureContext, FeatureParameters, UndefinedFeatureError
from histoatlas_core.features.measures import (
    APOPTOSIS,
    EOSINOPHIL,
    FIBROBLAST,
    IMMUNE,
    LYMPHOCYTE,
    MITOSIS,
    MYELOID,
    NEUTROPHIL,
    TUMOR,
)
from histoatlas_core.features.registry import HistomicFeature
from histoatlas_core.spatial.bands import BandGeometry

MIN_FRACTION_ON_TISSUE = 0.5
"""If a smaller fraction of the nuclei lies on tissue, the nuclei and the mask are considered misaligned."""

STROMA = ("stroma",)
TUMOR_AND_STROMA = ("tumor", "stroma")

HISTOMICS = (
    HistomicFeature(
        "tumor_area_fraction",
        "fraction",
        "Tumour area over tissue area.",
        lambda context: measures.compute_area_fraction(context, "tumor", "tissue"),
    ),
    HistomicFeature(
        "stroma_area_fraction",
        "fraction",
        "Stroma area over tissue area.",
        lambda context: measures.compute_area_fraction(context, "stroma", "tissue"),
        tissue=STROMA,
    ),
    HistomicFeature(
        "normal_epithelium_area_fraction",
        "fraction",
        "Normal epithelium area over tissue area.",
        lambda context: measures.compute_area_fraction(context, "normal_epithelium", "tissue"),
        tissue=("normal_epithelium",),
    ),
    HistomicFeature(
        "largest_tumor_component_share",
        "fraction",
        "Share of the tumour area that is in its largest connected piece.",
        measures.compute_largest_component_fraction,
    ),
    HistomicFeature(
        "tumor_region_solidity", "fraction", "Tumour area over the area of its convex hull.", measures.compute_solidity
    ),
    HistomicFeature(
        "tumor_stroma_interface_density",
        "mm/mm²",
        "Length of the tumour-stroma interface over tumour area.",
        lambda context: context.interface_mm / context.require_area_mm2("tumor"),
        tissue=TUMOR_AND_STROMA,
    ),
    HistomicFeature(
        "tumor_front_fraction",
        "fraction",
        "Share of the tumour area that is front.",
        lambda context: measures.compute_area_fraction(context, "front", "tumor"),
    ),
    HistomicFeature(
        "tumor_contact_fraction_stroma",
        "fraction",
        "Share of the tumour boundary that touches stroma.",
        lambda context: measures.compute_contact_fraction(context, "stroma"),
        tissue=TUMOR_AND_STROMA,
    ),
    HistomicFeature(
        "tumor_contact_fraction_normal",
        "fraction",
        "Share of the tumour boundary that touches normal epithelium.",
        lambda context: measures.compute_contact_fraction(context, "normal_epithelium"),
        tissue=("tumor", "normal_epithelium"),
    ),
    HistomicFeature(
        "intratumoral_cancer_cell_density",
        "cells/mm²",
        "Tumour cells in tumour.",
        lambda context: measures.compute_density(context, TUMOR, "tumor"),
        cells=(TUMOR,),
        log=True,
    ),
    HistomicFeature(
        "intratumoral_lymphocyte_density",
        "cells/mm²",
        "Lymphocytes in tumour.",
        lambda context: measures.compute_density(context, LYMPHOCYTE, "tumor"),
        cells=(LYMPHOCYTE,),
        log=True,
    ),
    HistomicFeature(
        "intratumoral_neutrophil_density",
        "cells/mm²",
        "Neutrophils in tumour.",
        lambda context: measures.compute_density(context, NEUTROPHIL, "tumor"),
        cells=(NEUTROPHIL,),
        log=True,
    ),
    HistomicFeature(
        "intratumoral_eosinophil_density",
        "cells/mm²",
        "Eosinophils in tumour.",
        lambda context: measures.compute_density(context, EOSINOPHIL, "tumor"),
        cells=(EOSINOPHIL,),
        log=True,
    ),
    HistomicFeature(
        "stromal_lymphocyte_density",
        "cells/mm²",
        "Lymphocytes in stroma.",
        lambda context: measures.compute_density(context, LYMPHOCYTE, "stroma"),
        cells=(LYMPHOCYTE,),
        tissue=STROMA,
        log=True,
    ),
    HistomicFeature(
        "fibroblast_density_stroma",
        "cells/mm²",
        "Fibroblasts in stroma.",
        lambda context: measures.compute_density(context, FIBROBLAST, "stroma"),
        cells=(FIBROBLAST,),
        tissue=STROMA,
        log=True,
    ),
    HistomicFeature(
        "lymphocyte_infiltration_ratio_front",
        "ratio",
        "Lymphocyte density in the front over that in the near band.",
        lambda context: measures.compute_density_ratio(context, LYMPHOCYTE, "front", "near"),
        cells=(LYMPHOCYTE,),
        log=True,
    ),
    HistomicFeature(
        "myeloid_infiltration_ratio_front",
        "ratio",
        "Myeloid cell density in the front over that in the near band.",
        lambda context: measures.compute_density_ratio(context, MYELOID, "front", "near"),
        cells=(MYELOID,),
        log=True,
    ),
    HistomicFeature(
        "deep_intratumoral_lymphocyte_fraction",
        "fraction",
        "Share of the tumour's lymphocytes that are in its core.",
        measures.compute_core_lymphocyte_fraction,
        cells=(LYMPHOCYTE,),
    ),
    HistomicFeature(
        "peritumoral_immune_richness",
        "nats",
        "Shannon entropy of lymphocytes, neutrophils and eosinophils in the near band.",
        measures.compute_immune_richness,
        cells=(LYMPHOCYTE, NEUTROPHIL, EOSINOPHIL),
    ),
    HistomicFeature(
        "immune_desert_fraction",
        "fraction",
        "Share of the tumour area that is far (over 200 µm) from every immune cell.",
        measures.compute_desert_fraction,
        cells=(IMMUNE,),
    ),
    HistomicFeature(
        "intratumoral_myeloid_lymphoid_tilt",
        "ratio",
        "Myeloid cells over lymphocytes, in tumour.",
        lambda context: measures.compute_type_ratio(context, MYELOID, LYMPHOCYTE, "tumor"),
        cells=(MYELOID, LYMPHOCYTE),
        log=True,
    ),
    HistomicFeature(
        "interface_normalized_immune_pressure",
        "cells/mm",
        "Immune cells in the front and near bands, per length of tumour-stroma interface.",
        measures.compute_immune_pressure,
        cells=(IMMUNE,),
        tissue=TUMOR_AND_STROMA,
        log=True,
    ),
    HistomicFeature(
        "invasion_depth_p75",
        "µm",
        "75th percentile of the distance from tumour cells in stroma to the tumour boundary.",
        measures.compute_invasion_depth,
        cells=(TUMOR,),
        tissue=TUMOR_AND_STROMA,
    ),
    HistomicFeature(
        "tumor_fibroblast_coupling_front",
        "µm",
        "Median distance from a tumour cell in the front to the nearest fibroblast.",
        lambda context: measures.compute_median_distance(context, TUMOR, "front", FIBROBLAST),
        cells=(TUMOR, FIBROBLAST),
        log=True,
    ),
    HistomicFeature(
        "peritumoral_fibroblast_enrichment",
        "ratio",
        "Fibroblast density in the near band over that in the far band.",
        lambda context: measures.compute_density_ratio(context, FIBROBLAST, "near", "far"),
        cells=(FIBROBLAST,),
        log=True,
    ),
    HistomicFeature(
        "stromal_inflammatory_tilt",
        "ratio",
        "Immune cells over fibroblasts, in stroma.",
        lambda context: measures.compute_type_ratio(context, IMMUNE, FIBROBLAST, "stroma"),
        cells=(IMMUNE, FIBROBLAST),
        tissue=STROMA,
        log=True,
    ),
    HistomicFeature(
        "fibroblast_lymphocyte_proximity_stroma",
        "µm",
        "Median distance from a fibroblast in stroma to the nearest lymphocyte.",
        lambda context: measures.compute_median_distance(context, FIBROBLAST, "stroma", LYMPHOCYTE),
        cells=(FIBROBLAST, LYMPHOCYTE),
        tissue=STROMA,
        log=True,
    ),
    HistomicFeature(
        "eosinophil_neutrophil_ratio_peritumoral",
        "ratio",
        "Eosinophils over neutrophils, in the near band.",
        lambda context: measures.compute_type_ratio(context, EOSINOPHIL, NEUTROPHIL, "near"),
        cells=(EOSINOPHIL, NEUTROPHIL),
        log=True,
    ),
    HistomicFeature(
        "mitotic_index_tumor",
        "per 1,000",
        "Mitotic figures per 1,000 tumour cells, in tumour.",
        lambda context: measures.count_per_thousand_tumor_cells(context, MITOSIS),
        cells=(MITOSIS, TUMOR),
        log=True,
    ),
    HistomicFeature(
        "apoptotic_index_tumor",
        "per 1,000",
        "Apoptotic bodies per 1,000 tumour cells, in tumour.",
        lambda context: measures.count_per_thousand_tumor_cells(context, APOPTOSIS),
        cells=(APOPTOSIS, TUMOR),
        log=True,
    ),
    HistomicFeature(
        "apoptosis_mitosis_ratio_tumor",
        "ratio",
        "Apoptotic bodies over mitotic figures, in tumour.",
        lambda context: measures.compute_type_ratio(context, APOPTOSIS, MITOSIS, "tumor"),
        cells=(APOPTOSIS, MITOSIS),
        log=True,
    ),
    HistomicFeature(
        "tumor_cell_density_heterogeneity",
        "CV",
        "Variation of tumour cell density between tiles of tumour.",
        lambda context: measures.compute_heterogeneity(context, TUMOR, "tumor"),
        cells=(TUMOR,),
        log=True,
    ),
    HistomicFeature(
        "lymphocyte_density_heterogeneity_tumor",
        "CV",
        "Variation of lymphocyte density between tiles of tumour.",
        lambda context: measures.compute_heterogeneity(context, LYMPHOCYTE, "tumor"),
        cells=(LYMPHOCYTE,),
        log=True,
    ),
    HistomicFeature(
        "stromal_cellularity_heterogeneity",
        "CV",
        "Variation of the density of all cells between tiles of stroma.",
        lambda context: measures.compute_heterogeneity(context, COUNTED_TYPES, "stroma"),
        tissue=STROMA,
        log=True,
    ),
    HistomicFeature(
        "tumor_lymphocyte_nn_distance_front",
        "µm",
        "Median distance from a tumour cell in the front to the nearest lymphocyte.",
        lambda context: measures.compute_median_distance(context, TUMOR, "front", LYMPHOCYTE),
        cells=(TUMOR, LYMPHOCYTE),
        log=True,
    ),
    HistomicFeature(
        "tumor_nuclear_area_median",
        "µm²",
        "Median area of the tumour nuclei in tumour.",
        lambda context: measures.compute_nuclear_median(context, "area_um2"),
        cells=(TUMOR,),
    ),
    HistomicFeature(
        "tumor_nuclear_eccentricity_median",
        "0 to 1",
        "Median eccentricity of the tumour nuclei in tumour; 0 is a circle.",
        lambda context: measures.compute_nuclear_median(context, "eccentricity"),
        cells=(TUMOR,),
    ),
    HistomicFeature(
        "tumor_pleomorphism_index",
        "ratio",
        "Interquartile range of the tumour nuclei's areas over the median.",
        measures.compute_pleomorphism,
        cells=(TUMOR,),
    ),
    HistomicFeature(
        "tumor_nuclear_irregularity_median",
        "ratio",
        "Median of a tumour nucleus's perimeter over that of its best-fit ellipse.",
        lambda context: measures.compute_nuclear_median(context, "irregularity"),
        cells=(TUMOR,),
    ),
    HistomicFeature(
        "tumor_nuclear_irregularity_iqr",
        "ratio",
        "Interquartile range of the tumour nuclei's irregularity.",
        lambda context: measures.compute_nuclear_iqr(context, "irregularity"),
        cells=(TUMOR,),
    ),
)


class HistomicsResult(TypedDict):
    values: dict[str, float | None]
    null_reasons: dict[str, str]
    regions: dict[str, dict[str, float]]
    share_of_cells_on_tissue: float | None


def compute_histomics(
    geometry: BandGeometry,
    cells: pl.DataFrame,
    parameters: FeatureParameters,
    cell_types: Collection[str] | None = None,
) -> HistomicsResult:
    """Compute the 40 histomic features of one slide.

    Parameters
    ----------
    geometry : BandGeometry
        The slide's compartments and bands.
    cells : polars.DataFrame
        One row per cell, with ``x_um``, ``y_um`` and ``cell_type``. The nuclear features also need ``area_um2``,
        ``eccentricity`` and ``irregularity``.
    parameters : FeatureParameters
        Distances in µm, and the thresholds for ratios and tiles.
    cell_types : collection of str, optional
        The types to distinguish. Any other type counts as "other". The default is all types.

    Returns
    -------
    HistomicsResult
        The value of each feature, the reason for each null, and the area and cell counts of each region.

    Notes
    -----
    A class that does not occur has a count of 0. ``FeatureDefinition.get_unsupported_reason`` reports whether the
    models can detect that class at all.
    """
    cells = cells.filter(pl.col("cell_type").is_in(COUNTED_TYPES))
    if cell_types is not None:
        cells = cells.with_columns(
            pl.col("cell_type").replace({name: "other" for name in COUNTED_TYPES if name not in cell_types})
        )
    context = FeatureContext(geometry, cells, parameters)
    on_tissue_fraction = context.cells.height / cells.height if cells.height else None
    result = HistomicsResult(
        values={}, null_reasons={}, regions=context.summarize_regions(), share_of_cells_on_tissue=on_tissue_fraction
    )
    for feature in HISTOMICS:
        try:
            result["values"][feature.name] = float(feature.measure(context))
        except UndefinedFeatureError as reason:
            result["values"][feature.name], result["null_reasons"][feature.name] = None, str(reason)
    return result
