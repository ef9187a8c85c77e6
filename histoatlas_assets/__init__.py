"""The application layer: file formats, the Dagster graph, the commands and the explorer."""

from functools import cache


@cache
def get_version() -> str:
    """Return the installed version of HistoAtlas."""
    from importlib.metadata import version

    return version("histoatlas")
