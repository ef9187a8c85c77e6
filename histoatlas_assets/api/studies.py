"""Write a study from data frames, run it, and open its results."""

import json
import os
import sys
import warnings
from collections.abc import Iterable, Mapping, Sequence
from os import PathLike
from pathlib import Path
from subprocess import PIPE, STDOUT, Popen
from typing import TYPE_CHECKING, Any

import polars as pl

from histoatlas_assets.api import arguments
from histoatlas_assets.api.arguments import DataFrameLike, PathArgument
from histoatlas_assets.atomic_io import write_atomically
from histoatlas_assets.errors import InputError
from histoatlas_assets.sources.segmentations.masks import TissueMask
from histoatlas_assets.sources.tables.manifest import ManifestRow
from histoatlas_core.labels import LATTICE_UM

if TYPE_CHECKING:
    from histoatlas_assets.api.results import Results

_INPUT_DIRECTORY = "from-python"
_GENERATED_HEADER = "# Written by api.write_study, which replaces it. Delete this line to protect your edits.\n"


def _write_table(path: Path, table: DataFrameLike) -> None:
    """Write CSV, which accepts pandas columns of mixed types. An index is kept unless it is only row numbers."""
    if isinstance(table, pl.DataFrame):
        table.write_csv(path)
    else:
        table.to_csv(path, index=table.index.name is not None or table.index.dtype.kind != "i")


def _write_slide(input_directory: Path, slides_directory: Path, values: Mapping[str, Any]) -> dict[str, str | None]:
    """Save a row's in-memory segmentations, and return its row of the manifest."""
    from histoatlas_assets.study.slides import make_partition_key

    if not isinstance(values, Mapping) or "slide" not in values or values.keys() - set(ManifestRow._fields):
        raise InputError(f"Each row is a dict with `slide`, and any of {', '.join(ManifestRow._fields[1:])}.")
    row, name = {name: value for name, value in values.items() if value is not None}, str(values["slide"])
    if Path(name).is_file():
        row["slide"] = Path(name).absolute()
    elif not (slides_directory / name).exists() and not row.keys() >= {"cells", "tissue"}:
        raise InputError(f"There is no image {name}. Give its path, or both `cells` and `tissue`.")
    for column in row.keys() & {"region", "cells", "tissue"}:
        value, stem = row[column], make_partition_key(name)
        if isinstance(value, str | PathLike):
            row[column] = Path(value).absolute()
        elif column == "cells":
            arguments.to_polars(value).write_parquet(input_directory / f"{stem}.parquet")
            row[column] = f"{_INPUT_DIRECTORY}/{stem}.parquet"
        elif column == "tissue" and isinstance(value, TissueMask):
            value.save(input_directory / f"{stem}.png")
            row |= {column: f"{_INPUT_DIRECTORY}/{stem}.png", "tissue_mpp": LATTICE_UM}
        else:
            raise InputError(f"{name}: `{column}` is {type(value).__name__}. Give a path, or use `read_tissue`.")
    return {column: str(row[column]) if column in row else None for column in ManifestRow._fields}


def _serialize_path_setting(value: object) -> str:
    if not isinstance(value, PathLike):
        raise InputError(
            f'A {type(value).__name__} is not a valid setting. Give a frame as in tables={{"clinical": frame}}.'
        )
    return str(os.fspath(value))


def _is_replaceable(settings_path: Path) -> bool:
    """Return whether ``write_study`` wrote this study, or the directory holds nothing that it would replace."""
    if settings_path.exists():
        return settings_path.read_bytes().startswith(_GENERATED_HEADER.strip().encode())
    return not settings_path.with_name(_INPUT_DIRECTORY).exists()


def write_study(
    folder: PathArgument, rows: Iterable[Mapping[str, Any]] | None = None, **settings: Mapping[str, Any]
) -> Path:
    """Write a study for ``run``, or rewrite one that this function wrote. Existing results are kept.

    Parameters
    ----------
    folder : path
        The study directory.
    rows : iterable of mappings, optional
        The rows of the manifest. ``cells`` may be a data frame, and ``tissue`` a TissueMask.
    **settings : mapping
        Each is a section of histoatlas.toml. A table under ``tables`` may be a data frame.

    Returns
    -------
    pathlib.Path
        The study directory.
    """
    import tomlkit

    from histoatlas_assets.study.settings import SETTINGS_FILE

    root = Path(folder)
    path = root / SETTINGS_FILE
    if not _is_replaceable(path):
        raise InputError(f"{root} is a study that `write_study` did not write. Nothing was changed. Choose another.")
    frames = {name: table for name, table in settings.get("tables", {}).items() if hasattr(table, "columns")}
    if frames:
        settings["tables"] = {**settings["tables"], **{name: f"{_INPUT_DIRECTORY}/{name}.csv" for name in frames}}
    if rows is not None:
        settings["slides"] = {**settings.get("slides", {}), "manifest": f"{_INPUT_DIRECTORY}/slides.csv"}
    toml_values = json.loads(
        json.dumps(settings, default=_serialize_path_setting),
        object_hook=lambda section: {key: value for key, value in section.items() if value is not None},
    )
    validated = arguments.validate_settings(**toml_values)
    with write_atomically(root / _INPUT_DIRECTORY) as input_directory, write_atomically(path) as settings_path:
        input_directory.mkdir()
        if rows is not None:
            manifest_rows = [_write_slide(input_directory, root / validated.slides.folder, row) for row in rows]
            frames["slides"] = pl.DataFrame(manifest_rows, dict.fromkeys(ManifestRow._fields, pl.String))
            if "folder" not in validated.slides.model_fields_set:
                (root / validated.slides.folder).mkdir(exist_ok=True)
        for name, table in frames.items():
            _write_table(input_directory / f"{name}.csv", table)
        settings_path.write_text(_GENERATED_HEADER + tomlkit.dumps(toml_values), encoding="utf-8")
    return root


def run(folder: PathArgument, *, only: str | Sequence[str] = (), workers: int | None = None) -> Results:
    """Bring a study up to date as ``histoatlas run`` does, and open it. Warn if some task fails.

    Parameters
    ----------
    folder : path
        The study directory.
    only : str or sequence of str, optional
        The results to compute, as for ``--only``.
    workers : int, optional
        The number of worker processes, as for ``--workers``.

    Returns
    -------
    Results
        As from ``open_study``.
    """
    # Use a subprocess, because spawned workers import their parent's main module and would run a script again.
    command = [sys.executable, "-X", "utf8", "-u", "-m", "histoatlas_assets", "run", str(Path(folder).absolute())]
    if only:
        command.append(f"--only={only if isinstance(only, str) else ','.join(only)}")
    if workers is not None:
        command.append(f"--workers={workers}")
    environment = os.environ | {"TTY_COMPATIBLE": "0"}  # a notebook kernel requests colour but cannot redraw bars
    error = ""
    with Popen(command, env=environment, stdout=PIPE, stderr=STDOUT, encoding="utf-8", errors="replace") as process:
        assert process.stdout
        try:
            for line in process.stdout:
                if error or line.startswith("Error: "):
                    error += line
                else:
                    print(line, end="", flush=True)
        except BaseException:
            process.terminate()
            raise
    error = error.removeprefix("Error: ").strip()
    if process.returncode == 2:
        raise InputError(error)
    if process.returncode:
        warnings.warn(f"The run did not finish everything. {error or 'The reasons are printed above.'}", stacklevel=2)
    return open_study(folder)


def open_study(folder: PathArgument) -> Results:
    """Open a study's current results, without computing or changing any.

    Parameters
    ----------
    folder : path
        The study directory. Its slides, and any tables or models outside it, may be absent.

    Returns
    -------
    Results
        Its ``outdated`` attribute lists the results that are omitted as stale, damaged or failed.
    """
    from histoatlas_assets.api.results import Results

    return Results(Path(folder))
