"""The public Python API: features of imported segmentations, and studies. See docs/python.md.

Bad input raises InputError or SlideError, whose message names the file, the cause and the fix.
"""

from histoatlas_assets.api.segmentations import estimate_tissue, features, read_cells, read_instances, read_tissue
from histoatlas_assets.api.studies import open_study, run, write_study
from histoatlas_assets.api.visualization import picture
from histoatlas_assets.errors import InputError, SlideError
from histoatlas_assets.sources.segmentations.masks import TissueMask
from histoatlas_core.features import structural_axes

__all__ = [
    "InputError",
    "SlideError",
    "TissueMask",
    "estimate_tissue",
    "features",
    "open_study",
    "picture",
    "read_cells",
    "read_instances",
    "read_tissue",
    "run",
    "structural_axes",
    "write_study",
]
