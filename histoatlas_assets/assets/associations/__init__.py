"""Assets that test each feature against survival and molecular data."""

from histoatlas_assets.assets.associations import molecular, survival, target_values
from histoatlas_assets.incremental.definition import AssetDefinition

ASSETS = (
    survival.cox,
    survival.rmst,
    survival.kaplan_meier,
    molecular.spearman,
    molecular.categorical,
    target_values.target_values,
)
RESULTS: dict[str, tuple[AssetDefinition, ...]] = {
    "cox": (survival.cox, survival.kaplan_meier),
    "rmst": (survival.rmst, survival.kaplan_meier),
    "spearman": (molecular.spearman, target_values.target_values),
    "categorical": (molecular.categorical, target_values.target_values),
}
