"""Subsampling of patients and features for a dry run."""

import hashlib
from collections.abc import Iterable
from itertools import zip_longest

import polars as pl

MAX_CANCER_TYPES, MAX_FEATURES, MAX_PATIENTS = 3, 10, 500


def _shuffle_by_hash(names: Iterable[str], seed: int) -> list[str]:
    """Shuffle ``names`` so that the relative order of any two depends only on ``seed``, not on the other names."""
    return sorted(names, key=lambda name: hashlib.sha256(f"{seed} {name}".encode()).digest())


def sample_patients(patients: Iterable[tuple[str, str]], seed: int) -> set[str]:
    """Sample from (patient, cancer type) pairs, round-robin over the ``MAX_CANCER_TYPES`` largest cancer types."""
    patients_by_type: dict[str, set[str]] = {}
    for patient, cancer_type in patients:
        patients_by_type.setdefault(cancer_type, set()).add(patient)
    largest = sorted(patients_by_type, key=lambda name: (-len(patients_by_type[name]), name))[:MAX_CANCER_TYPES]
    batches = zip_longest(*(_shuffle_by_hash(patients_by_type[name], seed) for name in largest))
    return set([patient for batch in batches for patient in batch if patient is not None][:MAX_PATIENTS])


def sample_features(features: pl.DataFrame, seed: int) -> list[str]:
    """Sample column names, preferring features that vary and are mostly non-null. The column order is kept."""

    def is_uninformative(name: str) -> bool:
        return features[name].drop_nulls().n_unique() < 2 or 2 * features[name].null_count() > features.height

    selected = sorted(_shuffle_by_hash(features.columns, seed), key=is_uninformative)[:MAX_FEATURES]
    return [name for name in features.columns if name in selected]
