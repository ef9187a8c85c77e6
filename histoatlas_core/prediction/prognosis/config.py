"""Parameters of the prognostic models and their defaults. The field names are settings keys."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

from histoatlas_core.labels import Proportion

PrognosisTarget = Literal["os", "pfs", "dss", "dfs", "n_stage", "m_stage"]


class PrognosisConfig(BaseModel):
    model_config = ConfigDict(frozen=True)

    targets: Annotated[tuple[PrognosisTarget, ...], Field(min_length=1)] = ("os", "pfs", "n_stage", "m_stage")
    test_share: Annotated[float, Field(ge=0.1, le=0.5)] = 0.3
    folds: Annotated[int, Field(ge=2, le=20)] = 5
    l1_ratios: Annotated[tuple[Proportion, ...], Field(min_length=1)] = tuple(tenths / 10 for tenths in range(11))
    cutpoint_min_share: Annotated[float, Field(gt=0, lt=0.5)] = 0.1
    """Minimum fraction of the patients on each side of a cutpoint."""
