"""Check that optional dependencies are installed."""

from importlib.util import find_spec

from histoatlas_assets.errors import InputError


def require_extra(required_by: str, extra: str, *packages: str) -> None:
    """Raise InputError if any of ``packages``, which the extra named ``extra`` installs, is missing."""
    if missing := [name for name in packages if not find_spec(name)]:
        raise InputError(
            f"{required_by} requires the package {missing[0]}, which is not installed. "
            f'In the HistoAtlas directory, run: pip install ".[{extra}]"'
        )
