"""The pass rule of the transport test. The defaults are those of the paper, and the field names are settings keys."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

Condition = Literal["gain", "ladder", "unequal_degradation", "rank_swap", "strong_gain", "survives_site"]
AucDifference = Annotated[float, Field(ge=0, le=0.5)]
Confidence = Annotated[float, Field(ge=0.5, lt=1)]


class PassRuleConfig(BaseModel):
    model_config = ConfigDict(frozen=True)

    pass_if: Annotated[tuple[Condition, ...], Field(min_length=1)] = (
        "gain",
        "ladder",
        "unequal_degradation",
        "rank_swap",
        "strong_gain",
    )
    """The test passes if any of these conditions is met."""
    min_gain: AucDifference = 0.03
    """The smallest AUROC difference that counts as an effect."""
    min_strong_gain: AucDifference = 0.02
    max_loss: AucDifference = 0.01
    """For ``strong_gain``, the largest AUROC loss that the block may cause in the plain baseline."""
    slide_confidence: Confidence = 0.99
    patient_confidence: Confidence = 0.95
    bootstraps: Annotated[int, Field(ge=100, le=1_000_000)] = 20_000
    shuffles: Annotated[int, Field(ge=0, le=10_000)] = 20
