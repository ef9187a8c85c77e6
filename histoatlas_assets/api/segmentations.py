"""Read one slide's cells and tissue mask, and compute their features."""

import warnings
from collections.abc import Collection, Mapping
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import ArrayLike

from histoatlas_assets.api import arguments
from histoatlas_assets.api.arguments import ClassMapping, DataFrameLike, PathArgument
from histoatlas_assets.errors import InputError
from histoatlas_assets.sources.segmentations import cells as cell_files
from histoatlas_assets.sources.segmentations import masks
from histoatlas_assets.sources.segmentations.instances import extract_instance_cells
from histoatlas_assets.sources.segmentations.masks import TissueMask
from histoatlas_assets.sources.tables.manifest import is_annotation
from histoatlas_core.features import HISTOMICS, compute_histomics
from histoatlas_core.features.catalogue import MIN_FRACTION_ON_TISSUE
from histoatlas_core.segmentation.nuclei.cell_table import CELL_SCHEMA
from histoatlas_core.spatial.tissue_estimation import estimate_tissue_mask


def read_cells(
    source: PathArgument | DataFrameLike,
    *,
    slide: PathArgument | None = None,
    mpp: float | None = None,
    cells_mpp: float | None = None,
    classes: ClassMapping | None = None,
) -> pl.DataFrame:
    """Read nuclei, converting them to µm and to the HistoAtlas cell types.

    Parameters
    ----------
    source : path or DataFrame
        A Polars or pandas frame, a table file, or the output of HistoPLUS, HoVer-Net, CellViT or QuPath. A frame or
        table has ``cell_type``, and either ``x_um`` and ``y_um`` or ``x_px`` and ``y_px``.
    slide : path, optional
        The slide image. Pixel coordinates need either it or ``mpp``.
    mpp : float, optional
        The slide's µm per pixel at full resolution.
    cells_mpp : float, optional
        The µm per pixel of the coordinates, if they are not at full resolution.
    classes : mapping, optional
        Maps the source's class names or numbers to cell types.

    Returns
    -------
    polars.DataFrame
        One row for each nucleus, with the columns of ``cells.parquet``.
    """
    arguments.check_positive(cells_mpp=cells_mpp)
    table_or_path = Path(source) if isinstance(source, str | PathLike) else arguments.to_polars(source)
    frame, class_mapping = (
        arguments.build_coordinate_frame(slide, mpp),
        arguments.validate_class_mapping("cells", classes),
    )
    return pl.concat(
        [pl.DataFrame(schema=CELL_SCHEMA), *cell_files.read_cells(table_or_path, frame, class_mapping, cells_mpp)]
    )


def _load_label_array(source: PathArgument | ArrayLike) -> np.ndarray:
    return masks.read_label_image(Path(source)) if isinstance(source, str | PathLike) else np.asarray(source)


def read_instances(
    instances: PathArgument | ArrayLike,
    labels: Mapping[int, Any] | PathArgument | ArrayLike,
    *,
    mpp: float,
    classes: ClassMapping | None = None,
) -> pl.DataFrame:
    """Read nuclei from an instance label image.

    Parameters
    ----------
    instances : path or array of shape (height, width)
        Each nucleus has its own positive integer, and the background is 0.
    labels : mapping, pandas Series, path or array of shape (height, width)
        The class of each instance number, or an image of classes.
    mpp : float
        The µm per pixel of ``instances``.
    classes : mapping, optional
        Maps the class names or numbers in ``labels`` to cell types.

    Returns
    -------
    polars.DataFrame
        One row for each nucleus, as from ``read_cells``.
    """
    arguments.check_positive(mpp=mpp)
    class_mapping = dict(labels.items()) if hasattr(labels, "items") else _load_label_array(labels)
    return read_cells(extract_instance_cells(_load_label_array(instances), class_mapping, mpp), classes=classes)


def read_tissue(
    source: PathArgument | ArrayLike,
    *,
    mpp: float | None = None,
    slide: PathArgument | None = None,
    classes: ClassMapping | None = None,
) -> TissueMask:
    """Read a tissue mask from a label image or from annotations.

    Parameters
    ----------
    source : path or array of shape (height, width)
        A label image, or an annotation file in the slide's pixels.
    mpp : float, optional
        The µm per pixel of the label image, which requires it, or of the annotated slide.
    slide : path, optional
        The slide image. Annotations need either it or ``mpp``.
    classes : mapping, optional
        Maps annotation names, or label values that are not HistoAtlas tissue codes, to tissue classes.

    Returns
    -------
    TissueMask
        The tissue codes at 8 µm per pixel, and the classes that the source distinguishes.
    """
    frame, class_mapping = (
        arguments.build_coordinate_frame(slide, mpp),
        arguments.validate_class_mapping("tissue", classes),
    )
    if isinstance(source, str | PathLike) and is_annotation(Path(source).name):
        return masks.read_tissue(Path(source), None, frame, class_mapping)
    if mpp is None:
        raise InputError("Give `mpp`, the µm per pixel of the label image.")
    if isinstance(source, str | PathLike):
        return masks.read_tissue(Path(source), mpp, frame, class_mapping)
    return masks.convert_label_image("The array", np.asarray(source), mpp, class_mapping)


def estimate_tissue(cells: DataFrameLike, *, tumor_gap_um: float = 16, tissue_gap_um: float = 128) -> TissueMask:
    """Estimate a tissue mask from nuclei: tumour around the tumour cells, and stroma around the others.

    Parameters
    ----------
    cells : DataFrame
        Nuclei, as ``read_cells`` accepts them. Each covers 8 µm on every side.
    tumor_gap_um, tissue_gap_um : float
        The widest remaining gaps that are filled in the tumour and in the tissue, in µm.

    Returns
    -------
    TissueMask
        A substitute for a segmented mask, at 8 µm per pixel.
    """
    arguments.check_positive(tumor_gap_um=tumor_gap_um, tissue_gap_um=tissue_gap_um)
    cells = read_cells(cells)
    height_um, width_um = cells["y_um", "x_um"].to_numpy().max(axis=0, initial=0).astype(int) + 1
    shape = masks.compute_lattice_shape("The frame", (height_um, width_um), 1, "mpp")
    tissue_classes = ["tumor", "stroma"] if "tumor" in cells["cell_type"] else ["stroma"]
    return TissueMask(estimate_tissue_mask(cells, shape, tumor_gap_um, tissue_gap_um), tissue_classes)


def features(
    cells: DataFrameLike,
    tissue: TissueMask | None = None,
    *,
    cell_types: Collection[str] | None = None,
    bands: Mapping[str, Any] | None = None,
    parameters: Mapping[str, Any] | None = None,
) -> pl.DataFrame:
    """Compute the 40 histomic features of one slide.

    Parameters
    ----------
    cells : DataFrame
        Nuclei, as ``read_cells`` accepts them.
    tissue : TissueMask
        From ``read_tissue`` or ``estimate_tissue``.
    cell_types : collection of str, optional
        The types that the segmentation classifies; by default, those that occur. A feature that needs another type
        is null, not 0.
    bands, parameters : mapping, optional
        Keys of the settings sections ``[bands]`` and ``[features]``.

    Returns
    -------
    polars.DataFrame
        One row for each feature: ``feature``, ``value``, ``unit``, and the ``reason`` for a null value.
    """
    cells = read_cells(cells)
    settings = arguments.validate_settings(models={"cell_types": cell_types}, features=parameters)
    if settings.features.families != ["histomics"]:
        raise InputError(
            "`features` computes only the histomics family. For the other families, use `write_study` and `run`."
        )
    measures = compute_histomics(
        arguments.compute_geometry(tissue, bands), cells, settings.features, settings.models.cell_types
    )
    fraction_on_tissue = measures["share_of_cells_on_tissue"]
    if fraction_on_tissue is not None and fraction_on_tissue < MIN_FRACTION_ON_TISSUE:
        warnings.warn(
            f"Only {fraction_on_tissue:.0%} of the nuclei lie on tissue. Look at `picture`, and check `mpp`.",
            stacklevel=2,
        )
    assert tissue
    classified_types, rows = set(cells["cell_type"].unique()) if cell_types is None else cell_types, []
    for feature in HISTOMICS:
        reason = feature.get_unsupported_reason(classified_types, tissue.classes) or measures["null_reasons"].get(
            feature.name
        )
        rows.append((feature.name, None if reason else measures["values"][feature.name], feature.unit, reason))
    schema = {"feature": pl.String, "value": pl.Float64, "unit": pl.String, "reason": pl.String}
    return pl.DataFrame(rows, schema, orient="row")
