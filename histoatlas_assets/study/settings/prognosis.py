"""The ``[prognosis]`` settings section."""

from histoatlas_assets.strict_toml import StrictModel
from histoatlas_assets.study.settings.labels import ExternalCohortSettings
from histoatlas_core.prediction.prognosis.config import PrognosisConfig


class PrognosisSettings(StrictModel, PrognosisConfig):
    enabled: bool = True
    external: ExternalCohortSettings | None = None

    @property
    def columns(self) -> tuple[str, ...]:
        """The clinical columns that this section uses."""
        return (self.external.column,) if self.external else ()
