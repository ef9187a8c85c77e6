"""The ``[statistics]`` settings section."""

from typing import Literal

from pydantic import NonNegativeInt

from histoatlas_assets.strict_toml import StrictModel
from histoatlas_core.statistics.inference.config import AssociationConfig


class StatisticsSettings(StrictModel, AssociationConfig):
    """The core's configuration of the association tests, and the selection of target genes."""

    genes: Literal["panel", "all"] | tuple[str, ...] = "panel"
    small_table_genes: NonNegativeInt = 200
    """A table with at most this many genes is treated as a deliberate selection. The panel is not applied to it if it
    contains mutations, or contains none of the panel's genes."""
