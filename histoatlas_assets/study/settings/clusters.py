"""The ``[clusters]`` and ``[gsea]`` settings sections."""

from histoatlas_assets.strict_toml import StrictModel
from histoatlas_core.statistics.clustering.config import ClusterConfig
from histoatlas_core.statistics.enrichment.config import GseaConfig


class ClusterSettings(StrictModel, ClusterConfig):
    """The core's configuration, with unknown keys rejected."""


class GseaSettings(StrictModel, GseaConfig):
    """The core's configuration, with unknown keys rejected."""
