"""Validate the API's arguments, and convert them to the types that the readers and the core use."""

import math
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, Union

import polars as pl

from histoatlas_assets.errors import InputError
from histoatlas_assets.sources.segmentations.coordinates import CoordinateFrame
from histoatlas_assets.sources.segmentations.masks import TissueMask
from histoatlas_assets.sources.slides.reader import MissingResolutionError, open_slide
from histoatlas_assets.strict_toml import validate_model
from histoatlas_core.spatial.bands import BandGeometry, measure_geometry

if TYPE_CHECKING:
    import pandas as pd

    from histoatlas_assets.study.settings import Settings

PathArgument = str | PathLike[str]
DataFrameLike = Union[pl.DataFrame, "pd.DataFrame"]
ClassMapping = Mapping[Any, str]
"""Maps another program's class names or numbers to HistoAtlas class names."""


def validate_settings(**sections: Any) -> Settings:
    """Validate settings sections in the same way as histoatlas.toml."""
    from histoatlas_assets.study.settings import Settings

    return validate_model({name: value for name, value in sections.items() if value}, Settings, "The settings")


def validate_class_mapping(section: str, classes: ClassMapping | None) -> dict[str, str]:
    mapping = {str(source_class): target_class for source_class, target_class in (classes or {}).items()}
    return mapping and getattr(validate_settings(imports={section: mapping}).imports, section)


def check_positive(**values: float | None) -> None:
    for name, value in values.items():
        if value is not None and not 0 < value < math.inf:
            raise InputError(f"`{name}` is {value}. Give a finite number above 0.")


def build_coordinate_frame(slide: PathArgument | None, mpp: float | None) -> CoordinateFrame:
    check_positive(mpp=mpp)
    if slide is None:
        return CoordinateFrame((mpp, mpp) if mpp else None)
    try:
        with open_slide(Path(slide), mpp) as reader:
            return CoordinateFrame.from_slide(reader)
    except MissingResolutionError as error:
        raise InputError(f"{slide} states no µm/px, or an impossible one. Give `mpp`.") from error


def to_polars(table: DataFrameLike) -> pl.DataFrame:
    if not hasattr(table, "columns"):
        raise InputError(
            f"Cells must be a Polars or pandas frame, not {type(table).__name__}. For an array, use `read_instances`."
        )
    try:
        return table if isinstance(table, pl.DataFrame) else pl.DataFrame(table)
    except (TypeError, ValueError) as error:
        raise InputError(f"The frame cannot be read ({error}). Drop the columns that are not needed.") from error


def compute_geometry(tissue: TissueMask | None, bands: Mapping[str, Any] | None) -> BandGeometry:
    if not isinstance(tissue, TissueMask):
        raise InputError(
            "`tissue` must be a TissueMask from `read_tissue`, or if there is no mask, from `estimate_tissue`."
        )
    return measure_geometry(tissue.codes, validate_settings(bands=bands).bands)
