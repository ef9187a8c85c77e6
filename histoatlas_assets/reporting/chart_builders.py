"""Build the ``Chart`` for each type of plot: intervals, bars, histograms, boxes, scatters and curves."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import polars as pl
from numpy.typing import ArrayLike

from histoatlas_assets.reporting import formatting
from histoatlas_assets.reporting.chart_data import (
    ACCENT,
    BLUE,
    FOREGROUND,
    GREY,
    ORANGE,
    SKY_BLUE,
    VERMILION,
    Annotation,
    AxisOptions,
    Chart,
    Mark,
    RiskTableRow,
    RowLabel,
    build_chart,
    build_mark,
    get_categorical_colour,
)

UMAP_AXES = AxisOptions("UMAP 1", max_intervals=0), AxisOptions("UMAP 2", max_intervals=0)

_ROW_HEIGHT_PX = 26
_BAR_HALF_HEIGHT = 0.33
_DAYS_PER_MONTH, _DAYS_PER_YEAR = 30.4375, 365.25
_MAX_FITTED_RATIO = 1e3
_QUANTILE_GROUP_STYLES = {
    "low": ("Low", BLUE),
    "high": ("High", VERMILION),
    "Q1": ("Q1, lowest", BLUE),
    "Q2": ("Q2", SKY_BLUE),
    "Q3": ("Q3", ORANGE),
    "Q4": ("Q4, highest", VERMILION),
}


class PlotRow(NamedTuple):
    """One row of an interval plot or a bar plot."""

    label: str
    value: float | None
    low: float | None = None
    high: float | None = None
    note: str = ""
    href: str | None = None
    colour: str = ACCENT


def build_estimate_row(
    label: str, estimate: Sequence[Any], colour: str = ACCENT, href: str | None = None, missing_note: str = ""
) -> PlotRow:
    """Build a row from ``estimate = (value, low, high)``. If the value is None, the note is ``missing_note``."""
    value, low, high = estimate
    note = missing_note if value is None else formatting.format_estimate_with_interval(value, low, high)
    return PlotRow(label, value, low, high, note, href, colour)


def build_reference_line(x: float, colour: str = GREY) -> Mark:
    """Build a dashed vertical line that spans the plot."""
    return build_mark("segments", colour, [x], [-math.inf], x_end=[x], y_end=[math.inf], line_width_px=1, dashed=True)


def build_scatter_mark(points: pl.DataFrame, colour: str, total_point_count: int, opacity: float = 0.8) -> Mark:
    """Build points from the columns ``x`` and ``y``, and ``tooltip`` and ``link`` if the table has them.

    The diameter decreases with ``total_point_count``, the number of points in the whole chart.
    """
    size_px = float(np.clip(56 / max(total_point_count, 1) ** (1 / 3), 4, 9))
    interaction = {"tooltips": points["tooltip"], "links": points["link"]} if "tooltip" in points else {}
    return build_mark("points", colour, points["x"], points["y"], size_px=size_px, opacity=opacity, **interaction)


def choose_axis_scale(values: pl.Series, label: str) -> AxisOptions:
    """Choose a logarithmic axis if all values are positive and the maximum exceeds ten times the median."""
    minimum, median, maximum = np.quantile(values.to_numpy(), [0, 0.5, 1])
    return AxisOptions(label, log=bool(minimum > 0 and maximum > 10 * median))


def _build_row_chart(
    rows: Sequence[PlotRow], marks: Sequence[Mark], x: AxisOptions, legend: Mapping[str, str] | None = None
) -> Chart:
    labels = [RowLabel(row.label, row.note, row.href) for row in rows]
    return build_chart(marks, x, labels, _ROW_HEIGHT_PX * len(rows), legend)


def _group_by_colour(rows: Sequence[PlotRow]) -> dict[str, pl.DataFrame]:
    """Group the rows that have a finite value. The column ``y`` is the index in ``rows``."""
    schema = {"value": pl.Float64, "low": pl.Float64, "high": pl.Float64, "colour": pl.String}
    table = pl.DataFrame([(row.value, row.low, row.high, row.colour) for row in rows], schema, orient="row")
    finite = table.with_row_index("y").cast({"y": pl.Float64}).filter(pl.col("value").is_finite())
    return {str(colour): group for (colour,), group in finite.group_by("colour", maintain_order=True)}


def plot_intervals(
    rows: Sequence[PlotRow],
    x: AxisOptions,
    null_value: float,
    legend: Mapping[str, str] | None = None,
    extra_marks: Sequence[Mark] = (),
) -> Chart:
    """Build a forest plot. A row without a value keeps its label and note. ``extra_marks`` lie below the points.

    On a logarithmic axis, an interval bound outside 0.001 to 1,000 extends to the edge and does not affect the limits.
    """
    lines, points = [build_reference_line(null_value)], []
    for colour, group in _group_by_colour(rows).items():
        intervals = group.drop_nulls(["low", "high"]).drop_nans(["low", "high"])
        low, high = bounds = np.array([intervals["low"], intervals["high"]])
        if x.log:
            bounds[bounds > _MAX_FITTED_RATIO] = math.inf
            bounds[bounds < 1 / _MAX_FITTED_RATIO] = -math.inf
        lines.append(build_mark("segments", colour, low, intervals["y"], x_end=high, y_end=intervals["y"]))
        points.append(build_mark("points", colour, group["value"], group["y"], size_px=9))
    return _build_row_chart(rows, [*lines, *extra_marks, *points], x, legend)


def plot_bars(rows: Sequence[PlotRow], x: AxisOptions, legend: Mapping[str, str] | None = None) -> Chart:
    marks = []
    for colour, group in _group_by_colour(rows).items():
        top, bottom = group["y"] - _BAR_HALF_HEIGHT, group["y"] + _BAR_HALF_HEIGHT
        marks.append(build_mark("rectangles", colour, np.zeros(group.height), top, x_end=group["value"], y_end=bottom))
    return _build_row_chart(rows, marks, replace(x, from_zero=all((row.value or 0) >= 0 for row in rows)), legend)


def count_cancer_types(patients: pl.DataFrame) -> list[tuple[Any, ...]]:
    """Return ``(cancer_type, patient_count)`` pairs in descending order of count."""
    return patients["cancer_type"].value_counts().sort("count", "cancer_type", descending=[True, False]).rows()


def plot_histogram(
    values: pl.Series, x: AxisOptions, count_label: str, height_px: int = 220, threshold: float | None = None
) -> Chart:
    """Build a histogram of the finite values, with a vertical line at ``threshold``."""
    # Values that differ only by floating-point error have a range that is too narrow to divide into bins.
    finite = values.filter(values.is_finite()).round_sig_figs(10).to_numpy()
    counts, edges = np.histogram(finite, bins=int(np.clip(2 * len(finite) ** 0.5, 8, 50)), range=x.limits)
    occupied, gap = counts > 0, 0.08 * (edges[1] - edges[0])
    left, right, heights = edges[:-1][occupied] + gap, edges[1:][occupied] - gap, counts[occupied]
    marks = [build_mark("rectangles", ACCENT, left, np.zeros(len(left)), x_end=right, y_end=heights, opacity=0.85)]
    if threshold is not None:
        marks.append(build_reference_line(threshold, VERMILION))
    y = AxisOptions(count_label, from_zero=True, integer=True, max_intervals=max(height_px // 40, 2))
    return build_chart(marks, x, y, height_px)


def plot_boxes(points: pl.DataFrame, groups: Sequence[str], label: str) -> Chart:
    """Build a box plot of ``x`` by ``group``, over jittered points. Groups without points are omitted."""
    rows, marks, rng = [], [], np.random.default_rng(0)
    points_by_group = points.partition_by("group", as_dict=True)
    for index, name in enumerate(group for group in groups if (group,) in points_by_group):
        members = points_by_group[name,]
        low, median, high = np.quantile(members["x"].to_numpy(), [0.25, 0.5, 0.75])
        jittered = members.with_columns(y=index + rng.uniform(-0.25, 0.25, members.height))
        top, bottom = index - _BAR_HALF_HEIGHT, index + _BAR_HALF_HEIGHT
        box_x, box_y = [low, high, high, low, low], [top, top, bottom, bottom, top]
        marks += [
            build_scatter_mark(jittered, get_categorical_colour(index), points.height, 0.55),
            build_mark("line", FOREGROUND, box_x, box_y, line_width_px=1),
            build_mark("line", FOREGROUND, [median, median], [top, bottom], line_width_px=2.5),
        ]
        rows.append(RowLabel(name, f"n = {members.height:,}", None))
    return build_chart(marks, choose_axis_scale(points["x"], label), rows, max(320, _ROW_HEIGHT_PX * len(rows)))


def plot_cluster_embedding(patients: pl.DataFrame, height_px: int) -> Chart:
    """Build the UMAP scatter plot, coloured by the ``l1`` cluster and annotated with the cluster numbers."""
    points = patients.drop_nulls("umap_x").select("l1", x="umap_x", y="umap_y").sort("l1", maintain_order=True)
    marks, annotations = [], []
    for (cluster,), members in points.group_by("l1", maintain_order=True):
        colour = GREY if cluster is None else get_categorical_colour(cluster - 1)
        marks.append(build_scatter_mark(members, colour, points.height))
        if cluster is not None:
            annotations.append(Annotation(str(cluster), *members.select(pl.median("x", "y")).row(0)))
    return replace(build_chart(marks, *UMAP_AXES, height_px), annotations=annotations)


def label_quantile_curves(curves: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """Sort Kaplan-Meier rows by their quantile ``group``, and add the group's ``label`` and ``colour``."""
    curves_by_group = {curve["group"]: curve for curve in curves}
    return [
        {**curves_by_group[group], "label": label, "colour": colour}
        for group, (label, colour) in _QUANTILE_GROUP_STYLES.items()
        if group in curves_by_group
    ]


def plot_survival_curves(
    curves: Sequence[Mapping[str, Any]], label: str, height_px: int = 280, compact: bool = False
) -> Chart:
    """Build Kaplan-Meier curves with the numbers at risk.

    Each curve has ``label``, ``colour``, and the list columns of the ``kaplan_meier`` table. A ``compact`` chart has
    fewer ticks, no censoring marks and no legend.
    """
    last_day = max(*(curve["time_days"][-1] for curve in curves), 1)
    unit, days_per_unit = ("Years", _DAYS_PER_YEAR) if last_day > 3 * _DAYS_PER_YEAR else ("Months", _DAYS_PER_MONTH)
    times = [np.array(curve["time_days"]) / days_per_unit for curve in curves]
    marks = []
    for curve, time in zip(curves, times, strict=True):
        survival, censored, colour = np.array(curve["survival"]), np.array(curve["censored"]) > 0, curve["colour"]
        marks.append(build_mark("steps", colour, np.append(0, time), np.append(1, survival)))
        if not compact:
            marks.append(build_mark("ticks", colour, time[censored], survival[censored], line_width_px=1, opacity=0.7))
    x = AxisOptions(unit, integer=True, limits=(0, 1.02 * last_day / days_per_unit), max_intervals=5 if compact else 7)
    y = AxisOptions(label, percent=True, limits=(0, 1), max_intervals=2 if compact else 5)
    legend = None if compact else {curve["label"]: curve["colour"] for curve in curves}
    chart = build_chart(marks, x, y, height_px, legend)
    risk_table = []
    for curve, time in zip(curves, times, strict=True):
        counts = np.append(curve["at_risk"], 0)[np.searchsorted(time, chart.x.ticks)]
        risk_table.append(RiskTableRow(curve["label"], curve["colour"], [f"{count:,}" for count in counts]))
    return replace(chart, risk_table=risk_table)


def plot_roc_curves(curves: Mapping[str, tuple[ArrayLike, ArrayLike]]) -> Chart:
    """Build ROC curves. ``curves`` maps each label to its false positive rates and true positive rates."""
    colours = {label: get_categorical_colour(index) for index, label in enumerate(curves)}
    diagonal = build_mark("line", GREY, [0, 1], [0, 1], line_width_px=1, dashed=True)
    lines = [build_mark("line", colours[label], *rates) for label, rates in curves.items()]
    x, y = (AxisOptions(f"{kind} positive rate", percent=True, limits=(0, 1)) for kind in ("False", "True"))
    return build_chart([diagonal, *lines], x, y, 320, colours)
