"""The model of ``histoatlas.toml``. Paths in it are relative to the study directory."""

from histoatlas_assets.strict_toml import StrictModel
from histoatlas_assets.study.settings.automation import AutomationSettings
from histoatlas_assets.study.settings.classifier import ClassifierSettings
from histoatlas_assets.study.settings.clusters import ClusterSettings, GseaSettings
from histoatlas_assets.study.settings.imaging import BandSettings, FeatureSettings, ModelSettings, QcSettings
from histoatlas_assets.study.settings.imports import ImportSettings
from histoatlas_assets.study.settings.landscape import LandscapeSettings
from histoatlas_assets.study.settings.nuclear import NuclearSettings
from histoatlas_assets.study.settings.prognosis import PrognosisSettings
from histoatlas_assets.study.settings.slides import SlideSettings
from histoatlas_assets.study.settings.statistics import StatisticsSettings
from histoatlas_assets.study.settings.structural import StructuralSettings
from histoatlas_assets.study.settings.tables import CohortSettings, TableSettings
from histoatlas_assets.study.settings.transport import TransportSettings

SETTINGS_FILE = "histoatlas.toml"


class Settings(StrictModel):
    slides: SlideSettings = SlideSettings()
    qc: QcSettings = QcSettings()
    models: ModelSettings = ModelSettings()
    imports: ImportSettings = ImportSettings()
    bands: BandSettings = BandSettings()
    features: FeatureSettings = FeatureSettings()
    landscape: LandscapeSettings = LandscapeSettings()
    nuclear: NuclearSettings = NuclearSettings()
    structural: StructuralSettings = StructuralSettings()
    tables: TableSettings = TableSettings()
    cohort: CohortSettings = CohortSettings()
    statistics: StatisticsSettings = StatisticsSettings()
    clusters: ClusterSettings = ClusterSettings()
    gsea: GseaSettings = GseaSettings()
    prognosis: PrognosisSettings | None = None
    classifier: ClassifierSettings | None = None
    transport: TransportSettings | None = None
    automation: AutomationSettings = AutomationSettings()

    @property
    def unused_cancer_types(self) -> tuple[str, ...]:
        """The cancer types whose slides contribute no features. Only histomics depend on the cell models' domain."""
        return self.cohort.out_of_domain if set(self.features.families) == {"histomics"} else ()
