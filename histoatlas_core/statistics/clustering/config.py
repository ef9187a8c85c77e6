"""Parameters of clustering and their defaults. The field names are settings keys."""

from typing import Annotated, Self

from pydantic import BaseModel, ConfigDict, Field, NonNegativeFloat, PositiveInt, model_validator

from histoatlas_core.statistics.inference.config import OpenUnitInterval

AtLeastTwo = Annotated[int, Field(ge=2)]


class ClusterConfig(BaseModel):
    model_config = ConfigDict(frozen=True)

    min_patients: Annotated[int, Field(ge=4)] = 10
    """Minimum size of the cohort for the embedding and L1, and of a cancer type for L2."""
    umap_neighbors: AtLeastTwo = 15
    umap_min_dist: Annotated[float, Field(ge=0, le=1)] = 0.1
    umap_epochs: PositiveInt = 500
    starts: PositiveInt = 10
    l1_k: AtLeastTwo = 10
    l1_patients_per_cluster: PositiveInt = 10
    """``l1_k`` is reduced, to no less than 2, until the mean cluster size reaches this."""
    l1_compared_k: tuple[AtLeastTwo, ...] = (5, 10, 15, 20)
    l2_min_k: AtLeastTwo = 2
    l2_max_k: AtLeastTwo = 8
    subsamples: PositiveInt = 50
    subsample_fraction: OpenUnitInterval = 0.8
    stable_jaccard: OpenUnitInterval = 0.6
    name_features: PositiveInt = 3
    name_min_z: NonNegativeFloat = 0.5
    name_max_correlation: Annotated[float, Field(ge=0, le=1)] = 0.7
    max_site_share: OpenUnitInterval = 0.25

    @model_validator(mode="after")
    def _validate_l2_k_range(self) -> Self:
        if self.l2_min_k > self.l2_max_k:
            raise ValueError(f"l2_min_k must not be more than l2_max_k (got {self.l2_min_k} and {self.l2_max_k})")
        return self
