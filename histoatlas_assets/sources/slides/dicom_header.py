"""Read the series UID from a DICOM header."""

import warnings
from pathlib import Path

from pydicom.filereader import read_partial

warnings.filterwarnings("ignore", module="pydicom")

_SERIES_UID = 0x0020000E


def read_series_uid(path: Path) -> str | None:
    """Return the SeriesInstanceUID, or None if the header is unreadable or ends at that element."""
    try:
        with path.open("rb") as file:
            header = read_partial(file, stop_when=lambda tag, *_: tag > _SERIES_UID)
            return str(header.SeriesInstanceUID) if file.read(1) else None
    except Exception:  # pydicom raises many exception types for a corrupt file
        return None
