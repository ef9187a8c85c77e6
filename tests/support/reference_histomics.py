"""A reference implementation of the 40 histomic features, written directly from their definitions.

It shares no code with the product.
"""

import math
from collections import Counter, defaultdict

import numpy as np
from scipy import ndimage, stats
from scipy.spatial.distance import cdist
from shapely import MultiPoint

PIXEL_MM2 = 64e-6
MYELOID = ["neutrophil", "eosinophil"]
IMMUNE = ["lymphocyte", *MYELOID]


def compute_reference_features(codes, cells):
    """Compute the features. ``codes`` must contain no small islands."""
    code = {(y, x): 2 if value == 5 else value for (y, x), value in np.ndenumerate(codes)}
    tissue = {pixel for pixel, value in code.items() if value in (1, 2, 3, 4, 6)}
    tumor, stroma, normal = ({pixel for pixel in tissue if code[pixel] == value} for value in (1, 2, 4))

    def get_neighbourhood(pixel):
        return {(pixel[0] + dy, pixel[1] + dx) for dy in (-1, 0, 1) for dx in (-1, 0, 1)}

    other_tissue = tissue - tumor
    boundary = [pixel for pixel in tumor if get_neighbourhood(pixel) & other_tissue]
    pixels = sorted(tissue)
    depth = dict(zip(pixels, 8 * cdist(pixels, boundary).min(axis=1), strict=True))
    front = {pixel for pixel in tumor if depth[pixel] <= 50}
    near = {pixel for pixel in other_tissue if depth[pixel] <= 50}
    far = {pixel for pixel in other_tissue if 50 < depth[pixel] <= 200}
    rows = [row | {"pixel": (int(row["y_um"] // 8), int(row["x_um"] // 8))} for row in cells.to_dicts()]
    counted_types = {row["cell_type"] for row in rows} - {"red_blood_cell"}

    def select_cells(types, region):
        types = [types] if isinstance(types, str) else types
        return [row for row in rows if row["cell_type"] in types and row["pixel"] in region]

    def count_cells(types, region):
        return len(select_cells(types, region))

    def compute_density(types, region, pseudocount=0):
        return (count_cells(types, region) + pseudocount) / (len(region) * PIXEL_MM2)

    def get_positions(types, region):
        return [(row["x_um"], row["y_um"]) for row in select_cells(types, region)]

    def compute_median_distance(source, region, target):
        return np.median(cdist(get_positions(source, region), get_positions(target, tissue)).min(axis=1))

    def compute_ratio(numerator, denominator, region):
        return (count_cells(numerator, region) + 0.5) / (count_cells(denominator, region) + 0.5)

    def compute_variation(types, region):
        tiles = defaultdict(set)
        for y, x in region:
            tiles[y // 32, x // 32].add((y, x))
        return stats.variation([compute_density(types, tile) for tile in tiles.values() if len(tile) >= 32 * 32 / 4])

    def get_nuclear_values(column):
        return [row[column] for row in select_cells("tumor", tumor)]

    interface_mm = sum(
        math.pi / 8 * 0.008 / math.hypot(neighbour[0] - pixel[0], neighbour[1] - pixel[1])
        for pixel in tumor
        for neighbour in get_neighbourhood(pixel) & stroma
    )
    component_sizes = Counter(ndimage.label(codes == 1, np.ones((3, 3)))[0][codes == 1])
    hull = MultiPoint([(x + dx, y + dy) for y, x in tumor for dx in (0, 1) for dy in (0, 1)]).convex_hull
    immune_distances = cdist([(8 * x + 4, 8 * y + 4) for y, x in tumor], get_positions(IMMUNE, tissue)).min(axis=1)
    return {
        "tumor_area_fraction": len(tumor) / len(tissue),
        "stroma_area_fraction": len(stroma) / len(tissue),
        "normal_epithelium_area_fraction": len(normal) / len(tissue),
        "largest_tumor_component_share": max(component_sizes.values()) / len(tumor),
        "tumor_region_solidity": len(tumor) / hull.area,
        "tumor_stroma_interface_density": interface_mm / (len(tumor) * PIXEL_MM2),
        "tumor_front_fraction": len(front) / len(tumor),
        "tumor_contact_fraction_stroma": np.mean([bool(get_neighbourhood(pixel) & stroma) for pixel in boundary]),
        "tumor_contact_fraction_normal": np.mean([bool(get_neighbourhood(pixel) & normal) for pixel in boundary]),
        "intratumoral_cancer_cell_density": compute_density("tumor", tumor),
        "intratumoral_lymphocyte_density": compute_density("lymphocyte", tumor),
        "intratumoral_neutrophil_density": compute_density("neutrophil", tumor),
        "intratumoral_eosinophil_density": compute_density("eosinophil", tumor),
        "stromal_lymphocyte_density": compute_density("lymphocyte", stroma),
        "fibroblast_density_stroma": compute_density("fibroblast", stroma),
        "lymphocyte_infiltration_ratio_front": compute_density("lymphocyte", front, 0.5)
        / compute_density("lymphocyte", near, 0.5),
        "myeloid_infiltration_ratio_front": compute_density(MYELOID, front, 0.5) / compute_density(MYELOID, near, 0.5),
        "deep_intratumoral_lymphocyte_fraction": count_cells("lymphocyte", tumor - front)
        / count_cells("lymphocyte", tumor),
        "peritumoral_immune_richness": stats.entropy([count_cells(name, near) for name in IMMUNE]),
        "immune_desert_fraction": np.mean(immune_distances > 200),
        "intratumoral_myeloid_lymphoid_tilt": compute_ratio(MYELOID, "lymphocyte", tumor),
        "interface_normalized_immune_pressure": count_cells(IMMUNE, front | near) / interface_mm,
        "invasion_depth_p75": np.percentile([depth[row["pixel"]] for row in select_cells("tumor", stroma)], 75),
        "tumor_fibroblast_coupling_front": compute_median_distance("tumor", front, "fibroblast"),
        "peritumoral_fibroblast_enrichment": compute_density("fibroblast", near, 0.5)
        / compute_density("fibroblast", far, 0.5),
        "stromal_inflammatory_tilt": compute_ratio(IMMUNE, "fibroblast", stroma),
        "fibroblast_lymphocyte_proximity_stroma": compute_median_distance("fibroblast", stroma, "lymphocyte"),
        "eosinophil_neutrophil_ratio_peritumoral": compute_ratio("eosinophil", "neutrophil", near),
        "mitotic_index_tumor": 1000 * count_cells("mitotic_figure", tumor) / count_cells("tumor", tumor),
        "apoptotic_index_tumor": 1000 * count_cells("apoptotic_body", tumor) / count_cells("tumor", tumor),
        "apoptosis_mitosis_ratio_tumor": compute_ratio("apoptotic_body", "mitotic_figure", tumor),
        "tumor_cell_density_heterogeneity": compute_variation("tumor", tumor),
        "lymphocyte_density_heterogeneity_tumor": compute_variation("lymphocyte", tumor),
        "stromal_cellularity_heterogeneity": compute_variation(counted_types, stroma),
        "tumor_lymphocyte_nn_distance_front": compute_median_distance("tumor", front, "lymphocyte"),
        "tumor_nuclear_area_median": np.median(get_nuclear_values("area_um2")),
        "tumor_nuclear_eccentricity_median": np.median(get_nuclear_values("eccentricity")),
        "tumor_pleomorphism_index": stats.iqr(get_nuclear_values("area_um2"))
        / np.median(get_nuclear_values("area_um2")),
        "tumor_nuclear_irregularity_median": np.median(get_nuclear_values("irregularity")),
        "tumor_nuclear_irregularity_iqr": stats.iqr(get_nuclear_values("irregularity")),
    }
