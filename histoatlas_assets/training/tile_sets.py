"""Cut the model-labelled training tiles out of clones of their public repositories.

    python -m histoatlas_assets.training.tile_sets CLONES DATA

``model_labels/`` holds the coordinates and classes, and no pixels. A repository ``owner/name`` is expected at
``CLONES/owner/name``. Tiles that exist are kept, so the clones can be processed and deleted a few at a time.
"""

from pathlib import Path
from typing import Annotated, Any, NamedTuple

import cv2
import numpy as np
import polars as pl
import typer
from PIL import Image

from histoatlas_assets.atomic_io import write_atomically
from histoatlas_assets.training.deep_zoom import DeepZoomPyramid
from histoatlas_core.array_types import UInt8Array

LABELS_DIRECTORY = Path(__file__).with_name("model_labels")
TILE_UM, JPEG_QUALITY = 224, 82


class TileSet(NamedTuple):
    directory: str
    mpp: float
    side_px: int
    """The side of the central part of the labelled square that is stored."""
    row_filter: pl.Expr


TILE_SETS = (
    TileSet("tissue/pan_cancer", 1.0, 224, pl.lit(True)),
    TileSet("nuclei/pan_cancer_unlabelled", 0.5, 224, pl.col("for_nuclei") == 1),
)


def read_model_labels() -> pl.DataFrame:
    """Return a row for each tile, with the columns of its source image and the tile's path within a set."""
    tiles, sources = (pl.read_csv(LABELS_DIRECTORY / f"{name}.csv") for name in ("tiles", "sources"))
    return tiles.join(sources, on="source", validate="m:1", maintain_order="left").with_columns(
        file=pl.format("images/{}_{}_{}.jpg", "source", "x", "y")
    )


def _read_square(path: Path, rows: list[dict[str, Any]], side_px: int) -> list[UInt8Array]:
    if path.suffix == ".dzi":
        pyramid = DeepZoomPyramid(path)
        return [pyramid.read_square(row["x"], row["y"], row["side"], side_px) for row in rows]
    with Image.open(path) as image:
        rgb = np.asarray(image.convert("RGB"))
    return [rgb[row["y"] : row["y"] + row["side"], row["x"] : row["x"] + row["side"]] for row in rows]


def write_tile(path: Path, square: UInt8Array, tile_set: TileSet) -> None:
    """Resample a labelled square to the set's scale, and write its central part."""
    full_px = round(TILE_UM / tile_set.mpp)
    interpolation = cv2.INTER_AREA if len(square) > full_px else cv2.INTER_CUBIC
    centre = slice((full_px - tile_set.side_px) // 2, (full_px + tile_set.side_px) // 2)
    with write_atomically(path) as temporary_path:
        resized = cv2.resize(square, (full_px, full_px), interpolation=interpolation)
        Image.fromarray(resized[centre, centre]).save(temporary_path, "JPEG", quality=JPEG_QUALITY, optimize=True)


def write_index(directory: Path, labels: pl.DataFrame, tile_set: TileSet) -> None:
    """List the tiles that exist in ``directory``, in the layout that a recipe's set has."""
    present = labels.filter(pl.Series([(directory / name).exists() for name in labels["file"]]))
    index = present.select("file", "class", "patient_id", "cancer_type", label_file=None, um_per_px=tile_set.mpp)
    if len(index):
        with write_atomically(directory / "index.csv") as temporary_path:
            index.write_csv(temporary_path)


def cut_tile_sets(
    clones: Annotated[Path, typer.Argument(exists=True, file_okay=False, help="Holds owner/name for each clone.")],
    data: Annotated[Path, typer.Argument(file_okay=False, help="The data directory to write the sets in.")],
) -> None:
    """Cut the tiles whose source is cloned, and list the repositories that are still needed."""
    missing_repositories: set[str] = set()
    for tile_set in TILE_SETS:
        labels, directory = read_model_labels().filter(tile_set.row_filter), data / tile_set.directory
        for (repository, name), tiles in labels.group_by("repository", "path"):
            if not (rows := [row for row in tiles.to_dicts() if not (directory / row["file"]).exists()]):
                continue
            if not (source_path := clones / repository / name).exists():
                missing_repositories.add(repository)
                continue
            for row, square in zip(rows, _read_square(source_path, rows, round(TILE_UM / tile_set.mpp)), strict=True):
                write_tile(directory / row["file"], square, tile_set)
        write_index(directory, labels, tile_set)
    for repository in sorted(missing_repositories):
        typer.echo(f"Not cloned: https://github.com/{repository}")


if __name__ == "__main__":
    typer.run(cut_tile_sets)
