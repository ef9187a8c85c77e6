"""Parameters of the association tests and their defaults. The field names are keys of the [statistics] settings."""

from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveFloat, PositiveInt

OpenUnitInterval = Annotated[float, Field(gt=0, lt=1)]
Ratio = Annotated[float, Field(ge=1)]
SampleSize = Annotated[int, Field(ge=3)]


class EvidenceConfig(BaseModel):
    """Thresholds for minimum detectable effects and evidence tiers."""

    model_config = ConfigDict(frozen=True)

    alpha: OpenUnitInterval = 0.05
    """Significance level. Confidence intervals have coverage 1 - alpha."""
    power: Annotated[float, Field(ge=0.5, lt=1)] = 0.8
    strong_q: OpenUnitInterval = 0.01
    moderate_q: OpenUnitInterval = 0.05
    suggestive_q: OpenUnitInterval = 0.10
    strong_n: PositiveInt = 100
    moderate_n: PositiveInt = 50
    suggestive_n: PositiveInt = 30
    strong_ratio: Ratio = 1.5
    moderate_ratio: Ratio = 1.18
    strong_rho: OpenUnitInterval = 0.3
    moderate_rho: OpenUnitInterval = 0.1
    strong_delta: OpenUnitInterval = 0.3
    moderate_delta: OpenUnitInterval = 0.15
    strong_eta_squared: OpenUnitInterval = 0.06
    moderate_eta_squared: OpenUnitInterval = 0.01
    narrow_ratio: Ratio = 2.0
    wide_ratio: Ratio = 4.0
    narrow_width: PositiveFloat = 0.3
    wide_width: PositiveFloat = 0.6


class AssociationConfig(EvidenceConfig):
    """Resample counts, minimum sample sizes and survival parameters."""

    seed: NonNegativeInt = 42
    permutations: PositiveInt = 5000
    ancova_permutations: PositiveInt = 1000
    max_permutations: PositiveInt = 100_000_000
    """Upper limit for tests that get more permutations because the p-value's floor would decide their tier."""
    bootstraps: Annotated[int, Field(ge=40)] = 1000
    power_simulations: Annotated[int, Field(ge=100)] = 2000

    max_covariate_missing: Annotated[float, Field(ge=0, lt=1)] = 0.5
    min_site_patients: PositiveInt = 10
    min_patients: SampleSize = 30
    min_events: PositiveInt = 10
    min_group_patients: Annotated[int, Field(ge=2)] = 5
    max_groups: SampleSize = 100
    rmst_min_patients: SampleSize = 20

    wald_patients_per_term: NonNegativeInt = 12
    """An adjusted Cox model with fewer patients per coefficient has its standard error inflated."""
    ph_warn_p: OpenUnitInterval = 0.05
    ph_fail_p: OpenUnitInterval = 0.01
    horizon_days: PositiveFloat = 1095.0
    horizon_days_by_type: dict[str, PositiveFloat] = Field(
        default=dict.fromkeys(("GBM", "PAAD", "MESO"), 730.0) | dict.fromkeys(("LGG", "THCA", "PRAD"), 1825.0)
    )

    def get_horizon_days(self, cancer_type: str) -> float:
        """Return the RMST horizon of ``cancer_type``, ignoring case and a ``TCGA-`` prefix."""

        def normalize_code(name: str) -> str:
            return name.upper().removeprefix("TCGA-")

        by_code = {normalize_code(name): days for name, days in self.horizon_days_by_type.items()}
        return by_code.get(normalize_code(cancer_type), self.horizon_days)
