"""Kaplan-Meier curves, restricted means and jackknife pseudo-values."""

from typing import NamedTuple

import numpy as np
import polars as pl

from histoatlas_core.array_types import BoolArray, Float64Array, IndexArray


class SurvivalCurve(NamedTuple):
    """A curve with one entry per distinct time. Patients censored at a time are at risk for the events at that time."""

    time_days: Float64Array
    at_risk: IndexArray
    events: IndexArray
    survival: Float64Array


def fit_kaplan_meier(time_days: Float64Array, events: BoolArray) -> SurvivalCurve:
    """Compute the product-limit estimate of survival."""
    times, time_indices, exit_counts = np.unique(time_days, return_inverse=True, return_counts=True)
    event_counts = np.bincount(time_indices[events], minlength=len(times))
    at_risk = exit_counts[::-1].cumsum()[::-1]
    return SurvivalCurve(times, at_risk, event_counts, np.cumprod(1 - event_counts / at_risk))


def _aggregate_by_time(
    time_days: Float64Array, events: BoolArray, members: BoolArray
) -> tuple[Float64Array, Float64Array, Float64Array, Float64Array]:
    """Return the distinct times, and (times, groups) counts of patients at risk, exits and events."""
    order = time_days.argsort()
    times, starts = np.unique(time_days[order], return_index=True)
    exit_counts, event_counts = (
        np.add.reduceat(mask[order] * 1.0, starts) for mask in (members, members & events[:, None])
    )
    return times, exit_counts[::-1].cumsum(axis=0)[::-1], exit_counts, event_counts


def compute_restricted_means(
    time_days: Float64Array, events: BoolArray, members: BoolArray, horizon_days: Float64Array
) -> tuple[Float64Array, Float64Array]:
    """Return each group's area under the curve up to its horizon, and Irwin's variance of that area.

    ``members`` is a Boolean matrix of shape (rows, groups).
    """
    times, at_risk, _, event_counts = _aggregate_by_time(time_days, events, members)
    survival = np.cumprod(1 - event_counts / np.maximum(at_risk, 1), axis=0)
    clipped = np.minimum(np.append(times, np.inf)[:, None], horizon_days)
    remaining_areas = (survival * np.diff(clipped, axis=0))[::-1].cumsum(axis=0)[::-1]
    variance = event_counts / np.maximum(at_risk * (at_risk - event_counts), 1) * remaining_areas**2
    return clipped[0] + remaining_areas[0], variance.sum(axis=0)


def compute_pseudo_values(time_days: Float64Array, events: BoolArray, horizon_days: float) -> Float64Array:
    """Return each patient's jackknife pseudo-value of the restricted mean (Andersen, Hansen and Klein 2004).

    One pass is enough, because omitting a patient shrinks the risk sets up to their time by one and changes none after
    it.
    """
    times, at_risk, event_counts, survival = fit_kaplan_meier(time_days, events)
    widths = np.diff(np.minimum(np.append(times, np.inf), horizon_days))
    remaining_areas = (survival * widths)[::-1].cumsum()[::-1]
    conditional_areas = np.divide(remaining_areas, survival, out=widths.copy(), where=survival > 0)
    others_at_risk = np.maximum(at_risk - 1, 1)
    reduced_survival = np.concatenate(([1], np.cumprod(1 - event_counts / others_at_risk)[:-1]))
    areas_before = np.concatenate(([0], (reduced_survival[1:] * widths[:-1]).cumsum()))
    time_indices = np.searchsorted(times, time_days)
    leave_one_out_areas = (
        areas_before[time_indices]
        + reduced_survival[time_indices]
        * (1 - (event_counts[time_indices] - events) / others_at_risk[time_indices])
        * conditional_areas[time_indices]
    )
    return np.asarray(
        min(times[0], horizon_days)
        + len(time_indices) * remaining_areas[0]
        - (len(time_indices) - 1) * leave_one_out_areas
    )


def build_curve_table(time_days: Float64Array, events: BoolArray, members: BoolArray) -> pl.DataFrame:
    """Return one row per non-empty column of ``members``, with list entries for each event or censoring time."""
    times, at_risk, exit_counts, event_counts = _aggregate_by_time(time_days, events, members)
    survival = np.cumprod(1 - event_counts / np.maximum(at_risk, 1), axis=0)
    group, time = np.nonzero(exit_counts.T)
    counts = {"at_risk": at_risk, "events": event_counts, "censored": exit_counts - event_counts}
    points = pl.DataFrame(
        {"index": group, "time_days": times[time], "survival": survival[time, group].astype(np.float32)}
        | {name: values[time, group].astype(np.int32) for name, values in counts.items()}
    )
    return points.group_by("index", maintain_order=True).agg(pl.col("at_risk").first().alias("n"), pl.all())
