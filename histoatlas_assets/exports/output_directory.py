"""The export directory. A file in it is replaced only if an export wrote it and it has not been edited since."""

import json
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from histoatlas_assets.atomic_io import write_atomically, write_json
from histoatlas_assets.errors import InputError
from histoatlas_assets.hashing import hash_file
from histoatlas_assets.study.study import Study

_MANIFEST_FILE = ".histoatlas-exports.json"


def _list_input_paths(study: Study) -> set[Path]:
    """Return the study's input files. A file that was once exported may have become one."""
    settings = study.settings
    manifest_path = settings.slides.manifest and settings.slides.manifest.path
    table_paths = [spec.path for _, specs in settings.tables for spec in specs]
    imported_paths = [path for slide in study.slides.values() for path in (slide.region, slide.cells, slide.tissue)]
    return {(study.root / path).resolve() for path in (manifest_path, *table_paths, *imported_paths) if path}


class ExportDirectory:
    """File names are relative to the directory, with forward slashes."""

    def __init__(self, study: Study, path: Path, extra_inputs: Collection[Path] = ()) -> None:
        self.path = path
        self._input_paths = _list_input_paths(study) | {input_path.resolve() for input_path in extra_inputs}
        for results_directory in (study.get_results_directory(False), study.get_results_directory(True)):
            if path.resolve().is_relative_to(results_directory.resolve()):
                raise InputError(
                    f"{path} is inside {results_directory}, which only a run may write to. Choose another --out."
                )
        self._exported_hashes: dict[str, str] = {}
        with suppress(OSError, ValueError):
            self._exported_hashes = json.loads((path / _MANIFEST_FILE).read_bytes())

    def _get_write_conflict(self, name: str) -> str | None:
        path = self.path / name
        if path.resolve() in self._input_paths:
            return "is an input"
        if any(parent.is_file() for parent in path.parents):
            return "has a file as its parent"
        if path.exists() and not (path.is_file() and self._exported_hashes.get(name) == hash_file(path)):
            return "was not written by an export, or has been edited"
        return None

    def check_writable(self, names: Collection[str]) -> None:
        for name in names:
            if conflict := self._get_write_conflict(name):
                raise InputError(f"{self.path / name} {conflict}. Nothing was exported. Choose another --out.")

    @contextmanager
    def write_file(self, name: str) -> Iterator[Path]:
        with write_atomically(self.path / name) as temporary_path:
            yield temporary_path
        self._exported_hashes[name] = hash_file(self.path / name)
        write_json(self.path / _MANIFEST_FILE, self._exported_hashes)

    def remove_stale_files(self, subdirectory: str, current_names: Collection[str]) -> None:
        """Delete the other files that earlier exports wrote in ``subdirectory``, since they are no longer current."""
        for name in self._exported_hashes.keys() - set(current_names):
            if name.startswith(f"{subdirectory}/") and not self._get_write_conflict(name):
                (self.path / name).unlink(missing_ok=True)
