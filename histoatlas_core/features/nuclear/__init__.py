"""The size, shape, colour and spacing of nuclei (Cheng et al., Nature Communications 2020)."""

from histoatlas_core.features.registry import FeatureDefinition

BINS = 10
MEASURES = {
    "area": ("µm²", "area"),
    "major": ("µm", "major axis"),
    "minor": ("µm", "minor axis"),
    "ratio": ("ratio", "major over minor axis"),
    "rMean": ("0-255", "mean normalised red"),
    "gMean": ("0-255", "mean normalised green"),
    "bMean": ("0-255", "mean normalised blue"),
    "distMean": ("µm", "mean distance to their Delaunay neighbours"),
    "distMax": ("µm", "greatest distance to a Delaunay neighbour"),
    "distMin": ("µm", "least distance to a Delaunay neighbour"),
}
"""The unit and description of each per-nucleus measure."""

_STATISTICS = {
    "mean": (None, "Mean of the nuclei's {}"),
    "std": (None, "Standard deviation of the nuclei's {}"),
    "skewness": ("ratio", "Skewness of the nuclei's {}"),
    "kurtosis": ("ratio", "Kurtosis (3 for a normal distribution) of the nuclei's {}"),
    "entropy": ("bits", "Entropy of the histogram of the nuclei's {}"),
}

NUCLEAR = (
    *(
        FeatureDefinition(
            f"{name}_bin{bin_number}",
            "fraction",
            f"Share of nuclei in bin {bin_number} of {BINS}, low to high, by {description}",
            tissue=(),
        )
        for name, (_, description) in MEASURES.items()
        for bin_number in range(1, BINS + 1)
    ),
    *(
        FeatureDefinition(f"{name}_{statistic}", statistic_unit or unit, template.format(description), tissue=())
        for statistic, (statistic_unit, template) in _STATISTICS.items()
        for name, (unit, description) in MEASURES.items()
    ),
)
"""The 150 features, in the order of the paper."""
