"""Parsing of TCGA barcodes: project, tissue source site, participant, and optionally the sample and slide."""

import re
import unicodedata
from typing import NamedTuple

_BARCODE = re.compile(
    r"(?<![A-Z0-9])TCGA[-._]([A-Z0-9]{2})[-._]([A-Z0-9]{4})(?![A-Z0-9])"
    r"(?:(?<=[-.]....)[-.](\d\d)[A-Z]?(?![A-Z0-9])(?:[-.]\d\d[A-Z]?[-.](DX|TS|BS|MS))?"
    r"|(?<=_....)_(\d\d)[A-Z]?(?![A-Z0-9])(?:_\d\d[A-Z]?_(DX|TS|BS|MS))?)?",
    re.IGNORECASE | re.ASCII,
)


class Barcode(NamedTuple):
    patient: str
    site: str
    sample_type: int | None
    """TCGA sample type code: 1 is a primary tumour, 6 a metastasis, and 10 or above normal tissue."""
    is_frozen: bool

    @property
    def is_normal(self) -> bool:
        return (self.sample_type or 0) >= 10

    @property
    def is_primary(self) -> bool:
        """Whether this is a primary tumour (solid, blood or bone marrow).

        A barcode without a sample type counts as one.
        """
        return self.sample_type in (None, 1, 3, 9)


def find_barcode(text: str) -> Barcode | None:
    """Return the first TCGA barcode in ``text``, or None if there is none."""
    if not (match := _BARCODE.search(text)):
        return None
    site, participant, *parts = (part.upper() for part in match.groups(""))
    sample, section = parts[0] or parts[2], parts[1] or parts[3]
    return Barcode(f"TCGA-{site}-{participant}", site, int(sample) if sample else None, section in ("TS", "BS", "MS"))


def normalize_patient_id(text: str) -> str:
    """Return the join key of tables and slides: a barcode's patient, or else the stripped ``text`` in NFC form."""
    barcode = find_barcode(text)
    return barcode.patient if barcode else unicodedata.normalize("NFC", text.strip())
