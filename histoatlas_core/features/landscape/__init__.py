"""Definitions of the landscape features: the spatial distribution of tumour, stroma and immune cells."""

from histoatlas_core.features.registry import FeatureDefinition

COMPONENTS = {"tumor": "tumour", "stroma": "stroma", "immune": "immune"}
"""The three maps in channel order, each with the word used for it in descriptions."""

MONONUCLEAR = ("lymphocyte", "plasmocyte")

PARAMETERS = {
    "mean": ("fraction", "Mean of the patches' {} share."),
    "variance": ("fraction²", "Variance of the {} share, with n - 1."),
    "skewness": ("unitless", "Skewness of the {} share."),
    "kurtosis": ("unitless", "Excess kurtosis of the {} share."),
    "dirichlet_alpha": ("unitless", "The {} concentration of a Dirichlet fitted to the three shares."),
    "p5": ("fraction", "5th percentile of the {} share."),
    "p95": ("fraction", "95th percentile of the {} share."),
    "morans_i": ("unitless", "Moran's I of the {} share among touching patches."),
    "length_scale_um": ("µm", "Length scale of a Gaussian process fitted to the {} map."),
    "gini": ("unitless", "Gini index of the {} share."),
}
_LOG_TRANSFORMED = ("dirichlet_alpha", "length_scale_um")


def _define_feature(name: str, unit: str, description: str, log: bool = False) -> FeatureDefinition:
    return FeatureDefinition(name, unit, description, cells=(("lymphocyte",),), tissue=("tumor", "stroma"), log=log)


LANDSCAPE: tuple[FeatureDefinition, ...] = (
    *(
        _define_feature(f"{component}_share_{parameter}", unit, description.format(word), parameter in _LOG_TRANSFORMED)
        for component, word in COMPONENTS.items()
        for parameter, (unit, description) in PARAMETERS.items()
    ),
    _define_feature("tumor_stroma_ratio", "fraction", "Tumour mini-patches over tumour, stroma and immune ones."),
    _define_feature("stromal_tils", "fraction", "Immune mini-patches over stroma and immune ones."),
)
