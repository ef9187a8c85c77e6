"""The chart description shared by the report, the Dagster UI and the explorer.

A ``Chart`` has final axis limits, ticks and tick labels, and marks that are clipped to those limits. A renderer only
converts it to pixels: ``matplotlib_renderer`` for static output, and the explorer's ``chart.js`` for interaction.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import msgspec
import numpy as np
import polars as pl
from numpy.typing import ArrayLike

from histoatlas_core.array_types import Float64Array

FOREGROUND, ACCENT, GREY, LIGHT_GREY = "#1d1b2a", "#4b3b94", "#8b889c", "#cfcdd9"
BLUE, VERMILION, SKY_BLUE, ORANGE = "#0072b2", "#d55e00", "#56b4e9", "#e69f00"
CATEGORICAL_COLOURS = (
    *(BLUE, VERMILION, "#009e73", "#cc79a7", ORANGE, SKY_BLUE),
    *("#332288", "#225522", "#555555", "#f0e442"),
)
"""Seven Okabe-Ito colours, and three dark colours that remain distinct from them in simulated colour blindness."""
COLOUR_RAMP = ("#440154", "#472d7b", "#3b528b", "#2c728e", "#21918c", "#28ae80", "#5ec962", "#addc30", "#fde725")
"""Nine samples of the viridis colour map."""

_PADDING_FRACTION = 0.05

type MarkKind = Literal["points", "line", "steps", "ticks", "segments", "rectangles"]


@dataclass(frozen=True)
class AxisOptions:
    """The options from which ``build_axis`` computes an axis."""

    label: str = ""
    log: bool = False
    percent: bool = False
    integer: bool = False
    from_zero: bool = False
    limits: tuple[float, float] | None = None
    """By default, the range of the finite values with 5% padding."""
    max_intervals: int = 7
    """The maximum number of intervals between ticks. With 0, the axis has no ticks."""


@dataclass(frozen=True)
class Axis:
    label: str
    limits: tuple[float, float]
    """The values at the left and right edges, or at the bottom and top edges."""
    log: bool = False
    ticks: Sequence[float] = ()
    tick_labels: Sequence[str] = ()


@dataclass(frozen=True)
class Mark:
    """Shapes of one kind and colour, in data coordinates. An infinite coordinate means the edge of the plot."""

    kind: MarkKind
    colour: str
    x: Float64Array
    y: Float64Array
    x_end: Float64Array | None = None
    """With ``y_end``, the opposite end of each segment or the opposite corner of each rectangle."""
    y_end: Float64Array | None = None
    size_px: float = 6
    """The diameter of a point or the length of a tick."""
    line_width_px: float = 2
    opacity: float = 1
    dashed: bool = False
    tooltips: Sequence[str] = ()
    """With ``links``, one entry per point. Only interactive charts use them."""
    links: Sequence[str | None] = ()


@dataclass(frozen=True)
class RowLabel:
    label: str
    note: str
    href: str | None


@dataclass(frozen=True)
class LegendEntry:
    label: str
    colour: str


@dataclass(frozen=True)
class ColourBar:
    label: str
    low_label: str
    high_label: str
    colours: Sequence[str] = COLOUR_RAMP


@dataclass(frozen=True)
class RiskTableRow:
    """The formatted number of patients at risk in one group, at each tick of the x axis."""

    label: str
    colour: str
    counts: Sequence[str]


@dataclass(frozen=True)
class Annotation:
    text: str
    x: float
    y: float


@dataclass(frozen=True)
class Chart:
    x: Axis
    y: Axis
    height_px: int
    """The height of the plot area, without the legend and the axis labels."""
    marks: Sequence[Mark]
    rows: Sequence[RowLabel] = ()
    """The labels of a categorical y axis. Row ``i`` is at ``y = i``, counted from the top."""
    legend: Sequence[LegendEntry] = ()
    risk_table: Sequence[RiskTableRow] = ()
    colour_bar: ColourBar | None = None
    """Drawn only in interactive charts."""
    annotations: Sequence[Annotation] = ()
    """Drawn only in static charts, which have no tooltips."""


def get_categorical_colour(index: int) -> str:
    return CATEGORICAL_COLOURS[index % len(CATEGORICAL_COLOURS)]


def build_mark(kind: MarkKind, colour: str, x: ArrayLike, y: ArrayLike, **options: Any) -> Mark:
    """Build a mark from array-like coordinates. ``options`` are the other fields of ``Mark``.

    A shape whose ``x`` or ``y`` is null or NaN is dropped.
    """
    coordinates = {"x": x, "y": y} | {name: options.pop(name) for name in ("x_end", "y_end") if name in options}
    arrays = {name: np.asarray(values, np.float64) for name, values in coordinates.items()}
    indices = np.flatnonzero(~np.isnan(arrays["x"]) & ~np.isnan(arrays["y"]))
    options |= {name: values[indices] for name, values in arrays.items()}
    for name in options.keys() & {"tooltips", "links"}:
        options[name] = pl.Series(options[name], dtype=pl.String).gather(indices).to_list()
    return Mark(kind, colour, **options)


def _compute_limits(options: AxisOptions, values: Float64Array) -> tuple[float, float]:
    scaled = np.log(values[values > 0]) if options.log else values
    finite = scaled[np.isfinite(scaled)]
    low, high = (float(finite.min()), float(finite.max())) if finite.size else (0.0, 1.0)
    if options.from_zero:
        low = 0.0
    padding = (high - low or abs(high) or 1) * _PADDING_FRACTION
    if options.log:
        return math.exp(low - padding), math.exp(high + padding)
    return 0.0 if options.from_zero else low - padding, high + padding


def _locate_ticks(low: float, high: float, max_intervals: int, integer: bool) -> list[float]:
    from matplotlib.ticker import MaxNLocator  # imported lazily, so that planning does not load matplotlib

    locator = MaxNLocator(max_intervals, steps=[1, 2, 2.5, 5, 10], integer=integer, min_n_ticks=1 if integer else 2)
    tolerance = (high - low) * 1e-9
    ticks = (float(tick) if abs(tick) > tolerance else 0.0 for tick in locator.tick_values(low, high))
    return [tick for tick in ticks if low - tolerance <= tick <= high + tolerance]


def _format_tick(value: float, percent: bool) -> str:
    return (f"{100 * value:.7g}%" if percent else f"{value:,.7g}").replace("-", "−")


def build_axis(options: AxisOptions, values: ArrayLike = ()) -> Axis:
    """Compute the limits and ticks of an axis that shows ``values``.

    A logarithmic axis has ticks at powers of 2, or of 10 if it spans more than a factor of 100. If it spans a factor
    of 4 or less, it could contain only one such power, so it has the ticks of a linear axis.
    """
    low, high = options.limits or _compute_limits(options, np.asarray(values, np.float64))
    if not options.max_intervals:
        ticks = []
    elif options.log and high > 4 * low:
        base = 10.0 if high > 100 * low else 2.0
        exponents = _locate_ticks(math.log(low, base), math.log(high, base), options.max_intervals, integer=True)
        ticks = [base**exponent for exponent in exponents]
    else:
        ticks = _locate_ticks(low, high, options.max_intervals, options.integer)
    return Axis(options.label, (low, high), options.log, ticks, [_format_tick(tick, options.percent) for tick in ticks])


def _concatenate_coordinates(marks: Sequence[Mark], name: str) -> Float64Array:
    arrays = (getattr(mark, field) for mark in marks for field in (name, f"{name}_end"))
    return np.concatenate([np.empty(0), *(array for array in arrays if array is not None)])


def _clip_mark(mark: Mark, x: Axis, y: Axis) -> Mark:
    clipped = {
        name: np.clip(values, min(axis.limits), max(axis.limits))
        for name, axis in (("x", x), ("x_end", x), ("y", y), ("y_end", y))
        if (values := getattr(mark, name)) is not None
    }
    return replace(mark, **clipped)


def build_chart(
    marks: Sequence[Mark],
    x: AxisOptions,
    y: AxisOptions | Sequence[RowLabel],
    height_px: int,
    legend: Mapping[str, str] | None = None,
) -> Chart:
    """Fit the axes to ``marks`` and clip the marks to the axes.

    ``y`` is a numeric axis or the rows of a categorical axis. ``legend`` maps labels to colours.
    """
    x_axis = build_axis(x, _concatenate_coordinates(marks, "x"))
    rows: Sequence[RowLabel] = ()
    if isinstance(y, AxisOptions):
        y_axis = build_axis(y, _concatenate_coordinates(marks, "y"))
    else:
        y_axis, rows = Axis("", (max(len(y), 1) - 0.5, -0.5)), y
    entries = [LegendEntry(label, colour) for label, colour in (legend or {}).items()]
    return Chart(x_axis, y_axis, height_px, [_clip_mark(mark, x_axis, y_axis) for mark in marks], rows, entries)


def serialize_chart(chart: Chart) -> Any:
    """Convert a chart to JSON-compatible values, with coordinates rounded to 7 significant digits."""
    return msgspec.to_builtins(chart, enc_hook=lambda array: pl.Series(array).round_sig_figs(7).to_list())
