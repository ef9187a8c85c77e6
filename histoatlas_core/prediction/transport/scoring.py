"""AUROC and balanced accuracy of held-out scores, per slide or per patient, with bootstrap intervals."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl
from numpy.typing import NDArray
from scipy.special import expit, ndtr, stdtrit

from histoatlas_core.array_types import Float64Array, IndexArray
from histoatlas_core.prediction.roc import compute_auc, compute_roc_curve
from histoatlas_core.prediction.transport.splits import encode_groups
from histoatlas_core.statistics.inference.batches import find_run_boundaries
from histoatlas_core.statistics.inference.resampling import (
    StratifiedResampler,
    compute_expanded_alpha,
    compute_percentile_interval,
)

MIN_UNITS = 5
"""Minimum number of slides that contain both classes, or of patients in each class."""

_CHUNK_VALUES = 200_000
_FPR_GRID = np.linspace(0, 1, 101)


@dataclass(frozen=True)
class BootstrapEstimate:
    """An estimate and its resamples.

    All estimates of a test share their bootstrap samples, so differences are paired.
    """

    value: float
    resamples: Float64Array
    alpha: float

    def __sub__(self, other: BootstrapEstimate) -> BootstrapEstimate:
        return BootstrapEstimate(
            self.value - other.value, self.resamples - other.resamples, min(self.alpha, other.alpha)
        )

    @cached_property
    def interval(self) -> list[float]:
        return list(
            map(float, compute_percentile_interval(self.resamples.astype(np.float32)[None], self.alpha).ravel())
        )

    def is_significantly_above(self, threshold: float) -> bool:
        """Return whether the value is at least ``threshold`` and the interval is above 0."""
        return bool(self.value >= threshold) and self.interval[0] > 0

    def is_significantly_below(self, threshold: float) -> bool:
        return bool(self.value <= -threshold) and self.interval[1] < 0


class GroupedScores:
    """Scored cases in groups that contain both classes. Cases are compared only within their group."""

    def __init__(
        self,
        scores: Float64Array,
        labels: IndexArray,
        groups: IndexArray,
        by_pairs: bool,
        offsets: Float64Array | float = 0,
    ) -> None:
        """Rank by ``scores - offsets``. Groups have equal weights, or van Elteren's if ``by_pairs`` is True."""
        self.log_odds = scores
        self.labels = labels.astype(bool)
        self.scores = scores = scores - offsets
        rows = np.flatnonzero(~np.isnan(scores))
        rows = rows[np.lexsort((scores[rows], groups[rows]))]
        parts = np.split(rows, find_run_boundaries(groups[rows])[1:-1])
        self.groups = [part for part in parts if 0 < labels[part].sum() < len(part)]
        self.rows = np.concatenate([rows[:0], *self.groups])
        self.weights = np.array([len(part) * labels[part].var() if by_pairs else 1 for part in self.groups])
        self.group_aucs = np.array([compute_auc(scores[part], self.labels[part]) for part in self.groups])

    @property
    def auc(self) -> float:
        return float(self.weights @ self.group_aucs / self.weights.sum())

    def compute_mean_roc_curve(self) -> pl.DataFrame:
        """Return the mean of the groups' ROC curves, with the same weights as ``auc``."""
        points = (compute_roc_curve(self.scores[part], self.labels[part]) for part in self.groups)
        curves = [np.interp(_FPR_GRID, 1 - curve["specificity"], curve["sensitivity"]) for curve in points]
        return pl.DataFrame({"fpr": _FPR_GRID, "tpr": np.average(curves, axis=0, weights=self.weights)})

    @cached_property
    def correctness(self) -> Float64Array:
        """1 for each case whose log odds have the correct sign, 0 for the wrong sign, and 0.5 for log odds of 0."""
        return np.asarray((np.sign(self.log_odds) * (2 * self.labels - 1) + 1) / 2)


class SlideScorer:
    """Mean of the per-slide AUROCs. Slides are resampled within site."""

    unit = "slide"

    def __init__(self, samples: pl.DataFrame, alpha: float, bootstrap_count: int, seed: int) -> None:
        self.cases = samples
        self._alpha = alpha
        self._bootstrap_count = bootstrap_count
        self._seed = seed
        self._labels = samples["label"].to_numpy()
        self._slides = encode_groups(samples, "slide")
        mixed_slides = GroupedScores(np.zeros(samples.height), self._labels, self._slides, by_pairs=False).groups
        first = np.array([part[0] for part in mixed_slides], np.intp)
        # A site with one slide would be the same in every resample, so such sites are pooled.
        sites = encode_groups(samples, "site")[first]
        sites[np.bincount(sites)[sites] == 1] = -1
        if np.count_nonzero(sites == -1) == 1:
            sites[sites == -1] = sites.max()
        self._strata = np.sort(sites)
        self._order = self._slides[first][sites.argsort(kind="stable")]
        self.unit_count = len(mixed_slides)

    def group_scores(self, scores: Float64Array, slide_means: Float64Array | float = 0) -> GroupedScores | None:
        """Group the scores by slide after subtracting ``slide_means``. Return None if there are too few slides.

        When five models each score a part of a slide, each has its own offset, which is lower if its test part has more
        of the positives. Without the subtraction, even noise would have an AUROC below 0.5.
        """
        scored = GroupedScores(scores, self._labels, self._slides, by_pairs=False, offsets=slide_means)
        return scored if len(scored.groups) >= MIN_UNITS else None

    def count_scored_units(self, scored: GroupedScores) -> int:
        return len(scored.groups)

    @cached_property
    def _counts(self) -> Float64Array:
        counts = StratifiedResampler(self._strata, self._seed).draw_bootstrap_counts(self._bootstrap_count)
        return np.vstack([np.ones(self.unit_count), counts], dtype=np.float64)

    def estimate_metrics(self, scored: GroupedScores) -> tuple[BootstrapEstimate, BootstrapEstimate]:
        """Return the AUROC and the balanced accuracy."""
        table = np.zeros((self._slides.max() + 1, 3))
        for part, auc in zip(scored.groups, scored.group_aucs, strict=True):
            correctness, labels = scored.correctness[part], scored.labels[part]
            table[self._slides[part[0]]] = auc, (correctness[labels].mean() + correctness[~labels].mean()) / 2, 1
        table = table[self._order]
        sums = self._counts @ table
        with np.errstate(invalid="ignore"):
            aucs, accuracies = (sums[:, :2] / sums[:, 2:]).T
        # Hesterberg's (2015) expanded percentiles: plain ones undercover when there are few slides.
        slide_count = len(scored.groups)
        degrees = max(slide_count - len(np.unique(self._strata[table[:, 2] > 0])), 1)
        expanded_alpha = 2 * ndtr(np.sqrt(slide_count / degrees) * stdtrit(degrees, self._alpha / 2))
        return BootstrapEstimate(aucs[0], aucs[1:], expanded_alpha), BootstrapEstimate(
            accuracies[0], accuracies[1:], expanded_alpha
        )


class PatientScorer:
    """AUROC over patients, who are resampled within class.

    Probabilities are averaged over a slide's fields, then over a patient's slides. Patients are compared within their
    ``stratum``, and also within their site if sites are held out. Otherwise a feature that only identifies the site
    would score according to which sites happen to have more positives.
    """

    unit = "patient"

    def __init__(self, samples: pl.DataFrame, alpha: float, bootstrap_count: int, seed: int) -> None:
        self._alpha = alpha
        self._bootstrap_count = bootstrap_count
        self._seed = seed
        self._patients = encode_groups(samples, "label", "patient")
        slides = encode_groups(samples, "label", "patient", "slide")
        self._field_weights = 1 / np.bincount(slides)[slides]
        first = np.unique(self._patients, return_index=True)[1]
        self.cases = samples[first].with_columns(sample="patient", slide=pl.lit(None, pl.String))
        self._labels = self.cases["label"].to_numpy()
        self.unit_count = len(first)
        self._strata = {
            "patient": encode_groups(self.cases, "stratum"),
            "site": encode_groups(self.cases, "stratum", "site"),
        }

    def group_scores(self, scores: Float64Array, split: str) -> GroupedScores | None:
        is_scored = ~np.isnan(scores)
        # Sum both p and 1 - p, because a probability near 1 has too little precision for ranking.
        weighted_probabilities = (
            self._field_weights[is_scored] * expit(side * scores[is_scored].clip(-700, 700)) for side in (1, -1)
        )
        with np.errstate(divide="ignore", invalid="ignore"):
            positive, negative = (
                np.log(np.bincount(self._patients[is_scored], side, self.unit_count)) for side in weighted_probabilities
            )
            scored = GroupedScores(positive - negative, self._labels, self._strata[split], by_pairs=True)
        return scored if np.bincount(self._labels[scored.rows], minlength=2).min() >= MIN_UNITS else None

    def count_scored_units(self, scored: GroupedScores) -> int:
        return len(scored.rows)

    def estimate_metrics(self, scored: GroupedScores) -> tuple[BootstrapEstimate, BootstrapEstimate]:
        """Return the AUROC and the balanced accuracy."""
        positives, negatives = (scored.rows[scored.labels[scored.rows] == label] for label in (True, False))
        # For each positive, four indices into the negatives: group start, tie start, tie end and group end.
        boundaries, weights, offset = [], [], 0
        for part in scored.groups:
            positive_values, negative_values = (
                scored.scores[part][scored.labels[part] == label] for label in (True, False)
            )
            ties = [
                negative_values.searchsorted(positive_values, "left"),
                negative_values.searchsorted(positive_values, "right"),
            ]
            boundaries.append(
                offset
                + np.array(
                    [np.zeros(len(positive_values), int), *ties, np.full(len(positive_values), len(negative_values))]
                )
            )
            weights.append(np.full(len(positive_values), 1 / len(part)))
            offset += len(negative_values)
        start, tie_start, tie_end, end = np.hstack(boundaries)
        weight = np.hstack(weights)

        def compute_metrics(counts: NDArray[np.int32]) -> Float64Array:
            positive_values = counts[positives]
            negative_values = counts[negatives]
            cumulative = np.zeros((len(negative_values) + 1, counts.shape[1]), np.int32)
            np.cumsum(negative_values, axis=0, out=cumulative[1:])
            preceding = cumulative[start]
            wins = positive_values * (cumulative[tie_start] + cumulative[tie_end] - 2 * preceding)
            pairs = 2 * positive_values * (cumulative[end] - preceding)
            rates = (
                scored.correctness[rows] @ n / n.sum(axis=0)
                for rows, n in ((positives, positive_values), (negatives, negative_values))
            )
            return np.array([weight @ wins / (weight @ pairs), sum(rates) / 2])

        resampler = StratifiedResampler(self._labels.astype(np.intp), self._seed)
        step = max(_CHUNK_VALUES // self.unit_count, 1)
        chunks = (
            resampler.draw_bootstrap_counts(min(step, self._bootstrap_count - first), first).T
            for first in range(0, self._bootstrap_count, step)
        )
        with np.errstate(invalid="ignore"):
            aucs, accuracies = np.hstack(
                [compute_metrics(np.ones((self.unit_count, 1), np.int32)), *map(compute_metrics, chunks)]
            )
        expanded_alpha = float(compute_expanded_alpha(scored.labels[scored.rows].astype(float), self._alpha))
        return BootstrapEstimate(aucs[0], aucs[1:], expanded_alpha), BootstrapEstimate(
            accuracies[0], accuracies[1:], expanded_alpha
        )
