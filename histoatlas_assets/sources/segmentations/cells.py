"""Import cells from a table or from another program's output, and map their classes."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, islice
from pathlib import Path

import numpy as np
import polars as pl
from msgspec import Raw
from numpy.typing import NDArray

from histoatlas_assets.errors import SlideError
from histoatlas_assets.sources.segmentations.cell_tables import MAX_POSITION_UM, convert_cell_table, read_cell_table
from histoatlas_assets.sources.segmentations.class_mapping import (
    UNCLASSIFIED,
    WILDCARD_CLASS,
    build_unmapped_classes_error,
    resolve_class_name,
)
from histoatlas_assets.sources.segmentations.coordinates import CoordinateFrame
from histoatlas_assets.sources.segmentations.documents import detect_syntax, translate_read_errors
from histoatlas_assets.sources.segmentations.nuclei import NUCLEUS_FORMATS, OutlineKind, ParsedNucleus, iter_nuclei
from histoatlas_core.segmentation.nuclei.cell_table import SHAPE_COLUMNS
from histoatlas_core.segmentation.nuclei.imported_outlines import measure_imported_outlines

_BATCH_CELLS = 8192
_MAX_NUCLEUS_UM2 = 1000
_MAX_OUTSIDE_FRACTION, _MARGIN_UM = 0.02, 20


def _parse_points(texts: Iterable[Raw | bytes]) -> tuple[NDArray[np.float64], NDArray[np.intp]]:
    """Parse JSON lists of [x, y] points, and return all points as (n, 2) and the length of each list.

    Parsing them as one CSV column creates no Python object per point, which halves the import time.
    """
    text = b"|".join(texts).translate(None, b" \t\r\n")
    brackets = text.translate(None, b"0123456789.+-eE")
    lengths = np.fromiter(map(len, brackets.split(b"|")), np.intp) // len(b"[,],")
    if not lengths.all() or brackets != b"|".join(b"[%b[,]]" % (b"[,]," * (n - 1)) for n in lengths.tolist()):
        raise ValueError("an outline is not a list of [x, y]")
    lines = text.translate(bytes.maketrans(b",|", b"\n\n"), b"[]")
    return pl.read_csv(lines, has_header=False, schema={"px": pl.Float64}).to_numpy().reshape(-1, 2), lengths


def _measure_nuclei(batch: list[ParsedNucleus]) -> pl.DataFrame:
    outlines, transforms, names, outline_kinds, scores = zip(*batch, strict=True)
    pixels, lengths = _parse_points(outlines)
    coefficients = np.fromiter(chain.from_iterable(transforms), float).reshape(-1, 4).repeat(lengths, axis=0)
    vertices_um = pixels * coefficients[:, :2] + coefficients[:, 2:]
    if not (np.abs(vertices_um) < MAX_POSITION_UM).all():
        raise ValueError(f"a position is {MAX_POSITION_UM / 1e6:g} or more metres from the slide origin")
    kind = pl.Series(np.array(outline_kinds))
    cells = measure_imported_outlines(vertices_um, lengths).with_columns(
        pl.when(kind != OutlineKind.whole_cell).then(pl.col(SHAPE_COLUMNS)),
        cell_type=pl.Series(names),
        score=pl.Series(scores, dtype=pl.Float32),
    )
    return cells.filter((kind != OutlineKind.unknown) | (cells["area_um2"].fill_null(0) <= _MAX_NUCLEUS_UM2))


def _read_outlines(path: Path, frame: CoordinateFrame, mpp: float | None) -> Iterator[pl.DataFrame]:
    parsed_count = kept_count = 0
    with translate_read_errors(path, NUCLEUS_FORMATS):
        nuclei = iter_nuclei(path, frame, mpp)
        while batch := list(islice(nuclei, _BATCH_CELLS)):
            cells = _measure_nuclei(batch)
            parsed_count, kept_count = parsed_count + len(batch), kept_count + cells.height
            yield cells
    if parsed_count > 2 * kept_count:
        raise SlideError(
            f"{path} has no cells or detections, and most of its annotations are too large for nuclei. "
            "Export the cells, or use the file as `tissue` or `region`."
        )


def read_cells(
    source: Path | pl.DataFrame, frame: CoordinateFrame, types: Mapping[str, str], mpp: float | None = None
) -> Iterator[pl.DataFrame]:
    """Yield cell tables in batches. Errors that concern the whole file are raised after the last batch.

    ``types`` is the user's class mapping. ``mpp`` is the resolution of the file's pixels, if the user has set it.
    """
    path = source if isinstance(source, Path) else Path("The frame")
    if isinstance(source, Path) and detect_syntax(path):
        batches: Iterable[pl.DataFrame] = _read_outlines(path, frame, mpp)
    else:
        batches = [
            convert_cell_table(read_cell_table(source) if isinstance(source, Path) else source, path, frame, mpp)
        ]
    counts, outside_count = Counter[str](), 0
    resolved_types: dict[str, str | None] = {}
    for cells in batches:
        if frame.size_px and frame.mpp_xy:
            xy_um, size_um = cells["x_um", "y_um"].to_numpy(), np.multiply(frame.size_px, frame.mpp_xy)
            outside_count += int(((xy_um < -_MARGIN_UM) | (xy_um > size_um + _MARGIN_UM)).any(axis=1).sum())
        counts.update(dict(cells["cell_type"].value_counts().iter_rows()))
        resolved_types |= {
            name: resolve_class_name("cells", name, types) for name in counts.keys() - resolved_types.keys()
        }
        if all(resolved_types.values()):
            yield cells.with_columns(pl.col("cell_type").replace(resolved_types))
    if outside_count > _MAX_OUTSIDE_FRACTION * counts.total():
        raise SlideError(
            f"{path}: {outside_count:,} of {counts.total():,} cells lie beyond the slide's edges. "
            "Check their unit, and that they belong to this slide. "
            "For pixels that are not at full resolution, give their µm/px as `cells_mpp`."
        )
    if unmapped := {name: count for name, count in counts.items() if not resolved_types[name]}:
        raise build_unmapped_classes_error(path, "cells", unmapped)
    if counts.keys() == {UNCLASSIFIED} and not {UNCLASSIFIED, WILDCARD_CLASS} & {name.casefold() for name in types}:
        raise build_unmapped_classes_error(path, "cells", counts)
