"""The location of a study's Dagster instance, and of the files that HistoAtlas keeps in it."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from histoatlas_assets.hashing import compute_fingerprint, load_hash_cache, save_hash_cache

STUDY_VARIABLE = "HISTOATLAS_STUDY"


def get_default_home(study_root: Path) -> Path:
    return (study_root / ".dagster").resolve()


def get_dagster_home(study_root: Path) -> Path:
    """Return ``DAGSTER_HOME`` if it is set, and otherwise ``STUDY/.dagster``. ``run`` and ``ui`` share it."""
    return Path(os.environ.get("DAGSTER_HOME") or get_default_home(study_root)).expanduser().resolve()


def get_glob_safe_path(home: Path) -> Path:
    """Return a path to ``home`` without glob characters: ``home`` itself, or a symbolic link in the user's cache.

    Dagster treats paths as glob patterns and URLs. Under ``study [2]`` it would ignore ``dagster.yaml``, and so enable
    its telemetry. Each such home has one link, which every process reuses.
    """
    if set("[*?").isdisjoint(str(home)):
        return home
    cache_directory = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute()
    link = cache_directory / "histoatlas" / "dagster-homes" / compute_fingerprint(str(home))
    link.parent.mkdir(parents=True, exist_ok=True)
    with suppress(FileExistsError):
        link.symlink_to(home, target_is_directory=True)
    return link


def get_state_directory(home: Path) -> Path:
    return home / "histoatlas"


def get_hash_cache_path(home: Path) -> Path:
    return get_state_directory(home) / "hashes.json"


@contextmanager
def use_hash_cache(home: Path) -> Iterator[None]:
    """Load the file hash cache, and save it on exit, so that unmodified slides and tables are not read again."""
    load_hash_cache(get_hash_cache_path(home))
    try:
        yield
    finally:
        if home.is_dir():
            save_hash_cache(get_hash_cache_path(home))
