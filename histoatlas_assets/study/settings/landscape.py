"""The ``[landscape]`` settings section."""

from histoatlas_assets.sources.tables.parsing.spec import NonEmptyString
from histoatlas_assets.strict_toml import StrictModel
from histoatlas_core.features.landscape.maps import LandscapeParameters


class LandscapeSettings(StrictModel, LandscapeParameters):
    model: NonEmptyString | None = None
    """The directory of a mini-patch classifier to use instead of the tissue mask and the nuclei."""
