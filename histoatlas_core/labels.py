"""Class names, mask codes and colours shared by masks, cell tables and overlays."""

from enum import IntEnum
from typing import Annotated

from pydantic import Field

Proportion = Annotated[float, Field(ge=0, le=1)]

LATTICE_UM = 8.0
"""Pixel size in µm of the lattice, the grid on which every mask is stored."""

LATTICE_PIXEL_MM2 = (LATTICE_UM / 1000) ** 2

VALID_MPP_RANGE = (0.1, 50.0)
"""Plausible slide resolutions in µm/px. A value outside this range is treated as a placeholder in the metadata."""


class Surface(IntEnum):
    """Codes of a QC mask."""

    glass = 0
    tissue = 1
    pen = 2
    blur = 3
    unreadable = 4
    outside_region = 5


class Tissue(IntEnum):
    """Codes of a tissue mask."""

    whitespace = 0
    tumor = 1
    stroma = 2
    necrosis = 3
    normal_epithelium = 4
    tils = 5
    blood = 6
    junk = 7
    other = 8


class Domain(IntEnum):
    """Codes of an out-of-domain mask."""

    in_domain = 0
    out_of_domain = 1


class OverlayCode(IntEnum):
    """A code that is drawn over a tissue mask, and never stored in one."""

    out_of_domain = 255


class Band(IntEnum):
    """Codes of a band mask: the position of tissue relative to the tumour boundary."""

    none = 0
    core = 1
    front = 2
    near = 3
    far = 4


CELL_TYPES = (
    "tumor",
    "lymphocyte",
    "fibroblast",
    "plasmocyte",
    "neutrophil",
    "eosinophil",
    "red_blood_cell",
    "apoptotic_body",
    "mitotic_figure",
    "other",
)

Rgb = tuple[int, int, int]

# Okabe and Ito's colour-blind-safe palette, plus greys.
TISSUE_COLORS: dict[Tissue, Rgb] = {
    Tissue.whitespace: (255, 255, 255),
    Tissue.tumor: (213, 94, 0),
    Tissue.stroma: (0, 158, 115),
    Tissue.necrosis: (40, 40, 40),
    Tissue.normal_epithelium: (86, 180, 233),
    Tissue.tils: (0, 114, 178),
    Tissue.blood: (204, 121, 167),
    Tissue.junk: (130, 130, 130),
    Tissue.other: (240, 228, 66),
}
BAND_COLORS: dict[Band, Rgb] = {
    Band.none: (255, 255, 255),
    Band.core: (213, 94, 0),
    Band.front: (240, 228, 66),
    Band.near: (86, 180, 233),
    Band.far: (0, 114, 178),
}
CELL_COLORS: dict[str, Rgb] = {
    "tumor": (213, 94, 0),
    "lymphocyte": (86, 180, 233),
    "fibroblast": (0, 158, 115),
    "plasmocyte": (0, 114, 178),
    "neutrophil": (240, 228, 66),
    "eosinophil": (230, 159, 0),
    "red_blood_cell": (204, 121, 167),
    "apoptotic_body": (40, 40, 40),
    "mitotic_figure": (255, 255, 255),
    "other": (130, 130, 130),
}
SURFACE_COLORS: dict[Surface, Rgb] = {
    Surface.glass: (255, 255, 255),
    Surface.tissue: (0, 158, 115),
    Surface.pen: (213, 94, 0),
    Surface.blur: (240, 228, 66),
    Surface.unreadable: (40, 40, 40),
    Surface.outside_region: (130, 130, 130),
}
OUT_OF_DOMAIN_COLOR: Rgb = (170, 60, 230)
TISSUE_OVERLAY_COLORS: dict[IntEnum, Rgb] = dict(
    [*TISSUE_COLORS.items(), (OverlayCode.out_of_domain, OUT_OF_DOMAIN_COLOR)]
)
DOMAIN_COLORS: dict[Domain, Rgb] = {Domain.in_domain: (255, 255, 255), Domain.out_of_domain: OUT_OF_DOMAIN_COLOR}
