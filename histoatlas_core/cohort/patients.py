"""Matching of sample and patient ids, and the choice of each patient's samples for all molecular tables."""

import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from histoatlas_core.cohort.barcodes import find_barcode, normalize_patient_id


class SampleSelection(NamedTuple):
    by_patient: dict[str, list[int]]
    """Indices of the selected samples, sorted by patient and then by sample id."""
    excluded_by_reason: dict[str, list[str]]
    """Ids of the excluded samples, keyed by the reason."""


def select_samples(ids: Sequence[str], slides: bool = False) -> SampleSelection:
    """Select each patient's primary tumour samples, or else the tumour samples with the lowest sample type code.

    If ``slides`` is True, the ids name slides, and only normal tissue and frozen sections are excluded.
    """
    candidates: dict[str, list[tuple[int, str, int]]] = {}
    excluded: dict[str, list[str]] = {}
    for index, text in enumerate(ids):
        barcode = find_barcode(text)
        if barcode and barcode.is_normal:
            excluded.setdefault("samples of normal tissue", []).append(text)
        elif barcode and barcode.is_frozen and slides:
            excluded.setdefault("frozen sections", []).append(text)
        else:
            rank = 0 if slides or not barcode or barcode.is_primary else barcode.sample_type or 0
            patient = barcode.patient if barcode else normalize_patient_id(text)
            candidates.setdefault(patient, []).append((rank, text.upper().replace(".", "-"), index))
    by_patient = {}
    for patient, samples in sorted(candidates.items()):
        samples.sort()
        by_patient[patient] = [index for rank, _, index in samples if rank == samples[0][0]]
        for _, _, index in samples[len(by_patient[patient]) :]:
            excluded.setdefault("samples of a later tumour than the one used", []).append(ids[index])
    return SampleSelection(by_patient, excluded)


def match_patients(requested_ids: Sequence[str], available_ids: Sequence[str]) -> NDArray[np.int64]:
    """Return the index in ``available_ids`` of each requested id, or -1 if it is absent.

    Ids are compared as text, so ``007`` does not match ``7``. Letter case is ignored only where that is unambiguous.
    """
    index_by_id = {text: index for index, text in enumerate(available_ids)}
    matches = np.array([index_by_id.get(text, -1) for text in requested_ids], np.int64)
    if index_by_id and (matches < 0).any():
        requested_counts = Counter(map(_normalize_case, set(requested_ids)))
        available_counts = Counter(map(_normalize_case, available_ids))
        index_by_folded_id = {_normalize_case(text): index for text, index in index_by_id.items()}
        for row in np.flatnonzero(matches < 0).tolist():
            folded = _normalize_case(requested_ids[row])
            if requested_counts[folded] == available_counts[folded] == 1:
                matches[row] = index_by_folded_id[folded]
    return matches


def harmonize_patient_ids(tables: Iterable[Sequence[str]]) -> list[list[str]]:
    """Return each table's ids, using for every patient the spelling of the first table that lists them."""
    known_ids: list[str] = []
    harmonized = []
    for ids in tables:
        rows = match_patients(ids, known_ids).tolist()
        harmonized.append([known_ids[row] if row >= 0 else text for text, row in zip(ids, rows, strict=True)])
        known_ids = list(dict.fromkeys(known_ids + harmonized[-1]))
    return harmonized


def _normalize_case(text: str) -> str:
    return unicodedata.normalize("NFC", text).casefold()
