"""Declarations of the structural axes and their baselines."""

from histoatlas_core.features.registry import FeatureDefinition


def _define_edge_axes(prefix: str, plane: str) -> list[tuple[str, str, str]]:
    return [
        (f"{prefix}_rv", "fraction", f"Share of the field with no {plane}"),
        (f"{prefix}_mu", "fraction", f"Share of the mass of {plane} in the strongest quarter of the pixels"),
        (f"{prefix}_sdi", "fraction", f"Mean distance of {plane} from their centre, over the field's diagonal"),
        (f"{prefix}_rho", "%", f"How much of their convex hull the {plane} fill"),
        (f"{prefix}_xp", "fraction", f"Share of the mass of {plane} in the outer 15% of the field"),
        (f"{prefix}_theta", "index", f"Alignment of {plane}, from 0 to 1"),
        (f"{prefix}_ds", "fraction", f"Thickness of {plane}, over the field's side"),
    ]


_AXES = [
    ("gap_rv", "fraction", "Share of the field with no gaps: edge pixels that Canny's detector does not keep"),
    ("gap_theta", "index", "Alignment of gaps, from 0 to 1"),
    ("gap_delta_vs_baseline", "fraction", "gap_rv less b_rv"),
    ("gap_ds", "fraction", "Thickness of gaps, over the field's side"),
    ("blob_density", "per 10,000 px", "Difference-of-Gaussian blobs in the first stain plane; not a count of nuclei"),
    ("blob_size_mean", "px", "Mean radius of the blobs"),
    ("blob_size_cv", "ratio", "Coefficient of variation of that radius"),
    *_define_edge_axes("k", "colour-confirmed edges"),
    *_define_edge_axes("b", "lightness edges"),
    ("omega", "fraction", "Mean distance between the centres of mass of eleven edge and colour responses"),
    ("gamma", "fraction", "k_rv less the inactive share of the strongest cone response"),
    ("delta_r", "fraction", "k_rv less b_rv"),
    ("beta", "fraction", "Share of the field with a red-green response and no lightness edge"),
    ("g1_len", "fraction", "How far the centre of lightness moves as the field is blurred"),
    ("g1_curv", "rad", "Mean turning angle of that path"),
    ("g2_V", "fraction", "Share of the field in voids: regions hardly lighter, or darker, than their surroundings"),
    ("g2_n", "count", "Number of voids"),
    ("g2_AR", "ratio", "Mean ratio of a void's major axis to its minor"),
    ("g2_cut", "fraction", "Share of the field in the largest void"),
    ("g3_kvar", "rad²", "Variance of the turning angle along the contours of strong edges"),
    ("g3_infl", "per point", "How often that angle crosses its mean"),
    ("g4_s1", "index", "Entropy of gradient direction, from 0 to 5"),
    ("g4_s8", "index", "Entropy of gradient direction after a blur of 8 px"),
    ("g4_s32", "index", "Entropy of gradient direction after a blur of 32 px"),
    ("g4_slope", "index", "Change from g4_s1 to g4_s32 for each unit of log scale"),
    ("sci", "index", "Fixed blend of balance, alignment, steadiness over scales and repetition, from 0 to 5"),
    ("vcli_g", "index", "Fixed blend of the g1 to g4 axes and sci, from 0 to 5"),
    ("rc_f", "index", "Fit of colour-confirmed edges to an exponential decay from the field's centre"),
    ("rc_s", "index", "Fit of colour-confirmed edges to an exponential decay from their own centre"),
    ("drc", "index", "rc_s less rc_f"),
]
STRUCTURAL = tuple(FeatureDefinition(*axis, tissue=()) for axis in _AXES)
AXES = tuple(axis.name for axis in STRUCTURAL)
GLCM_DISTANCES_PX, LBP_RADII_PX = (1, 3, 6), (1, 3)
_CHANNELS = "red", "green", "blue", "od_red", "od_green", "od_blue", "chroma_red", "chroma_blue"
_HARALICK = "contrast", "homogeneity", "energy", "correlation", "entropy"
_EDGES = "density", "pieces", "piece_length", "largest", "ends", "junctions", "direction_entropy", "patchiness"
BASELINES = {
    "colour": tuple(f"{channel}_{summary}" for channel in _CHANNELS for summary in ("mean", "sd", "p10", "p50", "p90")),
    "texture": tuple(f"glcm_{name}_{distance}px" for distance in GLCM_DISTANCES_PX for name in _HARALICK)
    + tuple(f"lbp_{pattern}_{radius}px" for radius in LBP_RADII_PX for pattern in range(10)),
    "edges": tuple(f"edge_{name}" for name in _EDGES),
}
FIELD_BLOCKS = BASELINES | {
    "structural": AXES,
    "optical": AXES[:4] + AXES[7:21],
    "geometry": AXES[4:7] + AXES[25:37],
    "relational": AXES[21:25] + AXES[37:],
}
"""The feature blocks that are measured on a field or a patch, with their columns."""
FIELD_COLUMNS = (*AXES, *(name for names in BASELINES.values() for name in names))
