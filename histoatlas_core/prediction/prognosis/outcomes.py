"""Prognostic outcomes, the train/test split and the clinical model terms."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import polars as pl
from numpy.typing import NDArray

from histoatlas_core.array_types import BoolArray, Float64Array, IndexArray
from histoatlas_core.cohort.selection import ENDPOINTS
from histoatlas_core.cohort.stages import STAGES
from histoatlas_core.prediction.folds import draw_stratified_ranks
from histoatlas_core.statistics.inference.config import AssociationConfig
from histoatlas_core.statistics.inference.status import EstimateStatus

_MIN_EVENTS_PER_SPLIT = 2


@dataclass(frozen=True)
class Outcome:
    events: BoolArray
    time_days: Float64Array | None = None
    """None for a binary outcome."""

    def select_rows(self, rows: BoolArray | IndexArray) -> Outcome:
        return Outcome(self.events[rows], None if self.time_days is None else self.time_days[rows])

    @property
    def counts(self) -> dict[str, int]:
        return {"n": len(self.events), "n_events": int(self.events.sum())}

    @property
    def effective_event_count(self) -> int:
        """The number of events or, for a binary outcome, the size of the smaller class."""
        events = int(self.events.sum())
        return min(events, len(self.events) - events) if self.time_days is None else events

    @property
    def is_scorable(self) -> bool:
        return self.effective_event_count >= _MIN_EVENTS_PER_SPLIT


@dataclass(frozen=True)
class PrognosisDataset:
    """The patients with a non-missing outcome. Every frame and array has one row per patient."""

    target: str
    patients: pl.DataFrame
    features: pl.DataFrame
    outcome: Outcome
    split: NDArray[np.str_]
    held_out_splits: tuple[str, ...]
    """``test``, and ``external`` if the study has an external cohort, even if none of its patients remain."""

    def select_rows(self, mask: BoolArray) -> PrognosisDataset:
        frames = (self.patients.filter(mask), self.features.filter(mask))
        return PrognosisDataset(
            self.target, *frames, self.outcome.select_rows(mask), self.split[mask], self.held_out_splits
        )

    def iter_split_masks(self) -> Iterator[tuple[str, BoolArray]]:
        return ((name, self.split == name) for name in ("train", *self.held_out_splits))

    def get_sample_size_status(self, config: AssociationConfig) -> EstimateStatus:
        """Return whether the development cohort has enough patients and events to be split."""
        development = self.outcome.select_rows(self.split != "external")
        if len(development.events) < config.min_patients:
            return EstimateStatus.few_patients
        has_enough_events = (
            development.effective_event_count >= config.min_events
            and self.outcome.select_rows(self.split == "train").is_scorable
        )
        return EstimateStatus.ok if has_enough_events else EstimateStatus.few_events


def encode_stage(column: str) -> pl.Expr:
    """Return an expression for a stage's number. A tumour in situ (Tis, Ta) is 0."""
    if column == "stage":
        return pl.col(column).replace_strict(STAGES, range(1, 5), return_dtype=pl.Float64)
    return pl.col(column).str.slice(1).replace({"is": "0", "a": "0"}).cast(pl.Float64)


def _get_outcome_columns(target: str) -> list[pl.Expr]:
    return [pl.col(f"{target}_event"), pl.col(f"{target}_days")] if target in ENDPOINTS else [encode_stage(target) > 0]


def has_outcome(patients: pl.DataFrame, target: str) -> BoolArray:
    return (
        patients.select(pl.all_horizontal(column.is_not_null() for column in _get_outcome_columns(target)))
        .to_series()
        .to_numpy()
    )


def split_dataset(
    patients: pl.DataFrame, features: pl.DataFrame, external: BoolArray, target: str, test_fraction: float, seed: int
) -> PrognosisDataset:
    """Hold out ``test_fraction`` of the patients, stratified by event. For a stage, the event is any stage above 0."""
    mask = has_outcome(patients, target)
    held_out = ("test", "external") if external.any() else ("test",)
    patients = patients.filter(mask)
    external = external[mask]
    outcome = Outcome(*(column.to_numpy() for column in patients.select(_get_outcome_columns(target))))
    ranks = draw_stratified_ranks(outcome.events[~external], seed)
    split = np.full(len(external), "external")
    split[~external] = np.where(
        np.floor((ranks + 1) * test_fraction) > np.floor(ranks * test_fraction), "test", "train"
    )
    return PrognosisDataset(target, patients, features.filter(mask), outcome, split, held_out)


_CLINICAL_TERMS = {
    "age": {"age, per 10 years": pl.col("age") / 10},
    "sex": {"male": pl.col("sex") == "male"},
    "t_stage": {"T3 or T4": encode_stage("t_stage") >= 3},
    "n_stage": {f"N{n} or more": encode_stage("n_stage") >= n for n in (1, 2)},
    "m_stage": {"M1": encode_stage("m_stage") >= 1},
    "stage": {f"stage {STAGES[n - 1]} or more": encode_stage("stage") >= n for n in (2, 3, 4)},
}


def build_clinical_terms(dataset: PrognosisDataset, max_missing: float) -> tuple[list[str], pl.DataFrame]:
    """Return the clinical variables that are usable in the training split, and their terms for all patients.

    The overall stage is used only if T or N is unusable. It is derived from N and M, so it is never used to predict
    them.
    """
    train = dataset.patients.filter(dataset.split == "train")
    usable = [
        name
        for name in _CLINICAL_TERMS
        if name != dataset.target
        and train[name].null_count() <= max_missing * train.height
        and train[name].drop_nulls().n_unique() > 1
    ]
    if dataset.target not in ENDPOINTS or {"t_stage", "n_stage"} <= set(usable):
        usable = [name for name in usable if name != "stage"]
    terms = {term: value.cast(pl.Float64) for name in usable for term, value in _CLINICAL_TERMS[name].items()}
    return usable, dataset.patients.with_columns(**terms).drop(dataset.patients.columns)
