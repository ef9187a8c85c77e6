"""Draw a ``Chart`` with matplotlib. This module imports matplotlib, so its callers import it lazily."""

import io
import warnings
from collections.abc import Iterable
from threading import Lock
from typing import Any, Literal

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure
from matplotlib.transforms import blended_transform_factory

from histoatlas_assets.reporting.chart_data import FOREGROUND, Chart, Mark

TOP_MARGIN_PX, LINE_HEIGHT_PX = 8, 18

_SIDE_MARGIN_PX, _CHARACTER_WIDTH_PX = 16, 7
_DPI = 72
"""At this resolution, a point, a pixel and an SVG unit are equal."""
_MAX_VECTOR_POINTS = 500
"""Above this number, an SVG holds its points as an embedded PNG, which is much smaller."""
_MUTED, _GRID, _SPINE = "#666379", "#eeedf3", "#b9b6c8"
_STYLE: dict[str, Any] = {
    "text.parse_math": False,  # "$" in a label is a character, not the start of a formula
    "svg.fonttype": "none",
    "font.family": "DejaVu Sans",
    "font.size": 11,
    "text.color": FOREGROUND,
    "axes.labelcolor": _MUTED,
    "axes.edgecolor": _SPINE,
    "axes.facecolor": "none",
    "axes.axisbelow": True,
    "axes.grid": True,
    "axes.spines.left": False,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "grid.color": _GRID,
    "xtick.bottom": False,
    "xtick.labelcolor": _MUTED,
    "xtick.major.pad": 1,
    "ytick.left": False,
    "ytick.labelcolor": _MUTED,
}
_settings_lock = Lock()  # matplotlib's settings are global


def _clean_text(text: str) -> str:
    """Replace line breaks and control characters, which XML cannot represent, with spaces."""
    return "".join(character if character.isprintable() else " " for character in text)


def _estimate_width_px(texts: Iterable[str]) -> int:
    return _CHARACTER_WIDTH_PX * max(map(len, texts), default=0)


def _draw_mark(axes: Axes, mark: Mark, rasterize_points: bool) -> None:
    style: dict[str, Any] = {"color": mark.colour, "alpha": mark.opacity, "clip_on": False, "zorder": 2}
    if mark.kind == "rectangles":
        corners = np.array([[mark.x, mark.x_end, mark.x_end, mark.x], [mark.y, mark.y, mark.y_end, mark.y_end]])
        axes.add_collection(PolyCollection(list(corners.T), linewidths=0.6, **style), autolim=False)
        return
    x, y = mark.x, mark.y
    style |= {"linewidth": mark.line_width_px, "linestyle": (0, (4, 4)) if mark.dashed else "-"}
    marker = {"linestyle": "none", "markersize": mark.size_px}
    match mark.kind:
        case "points":
            style |= marker | {"marker": "o", "markeredgewidth": 0, "rasterized": rasterize_points}
        case "ticks":
            style |= marker | {"marker": "|", "markeredgewidth": mark.line_width_px}
        case "steps":
            style["drawstyle"] = "steps-post"
        case "segments":
            gaps = np.full(len(x), np.nan)  # NaN breaks the line between two segments
            x, y = np.array([[x, mark.x_end, gaps], [y, mark.y_end, gaps]]).transpose(0, 2, 1).reshape(2, -1)
    axes.plot(x, y, **style)


def _create_axes(chart: Chart, width_px: int) -> tuple[Figure, Axes]:
    """Create the figure with margins estimated from the label lengths, which avoids matplotlib's slow layout pass."""
    left_labels = [*chart.y.tick_labels, *(row.label for row in chart.rows)]
    left_px = _estimate_width_px(left_labels) + _SIDE_MARGIN_PX + (LINE_HEIGHT_PX if chart.y.label else 0)
    if chart.risk_table:
        left_px = max(left_px, _estimate_width_px(row.label for row in chart.risk_table) + 2 * _SIDE_MARGIN_PX)
    right_px = _estimate_width_px(row.note for row in chart.rows) + _SIDE_MARGIN_PX
    bottom_px = LINE_HEIGHT_PX * (sum(map(bool, (chart.x.ticks, chart.x.label))) + len(chart.risk_table)) + 4
    height_px = TOP_MARGIN_PX + (LINE_HEIGHT_PX if chart.legend else 0) + chart.height_px + bottom_px
    figure = Figure((width_px / _DPI, height_px / _DPI), _DPI)
    plot_width_px = width_px - left_px - right_px
    return figure, figure.add_axes(
        (left_px / width_px, bottom_px / height_px, plot_width_px / width_px, chart.height_px / height_px)
    )


def _configure_axes(axes: Axes, chart: Chart) -> None:
    for target, axis in ((axes.xaxis, chart.x), (axes.yaxis, chart.y)):
        if axis.log:
            axes.set(**{f"{target.axis_name}scale": "log"})
        target.set_ticks([], minor=True)
        target.set_ticks(axis.ticks, axis.tick_labels)
        target.set_label_text(_clean_text(axis.label))
    axes.set(xlim=chart.x.limits, ylim=chart.y.limits)
    axes.spines["bottom"].set_visible(bool(chart.x.ticks))


def _draw_labels(figure: Figure, axes: Axes, chart: Chart) -> None:
    def draw_text(text: str, x: float, y: float, transform: Any, **style: Any) -> None:
        axes.text(x, y, _clean_text(text), transform=transform, va="center", **style)

    for index, row in enumerate(chart.rows):
        draw_text(row.label, -0.02, index, axes.get_yaxis_transform(), ha="right")
        draw_text(row.note, 1.02, index, axes.get_yaxis_transform(), color=_MUTED)
    background = {"boxstyle": "round,pad=0.15", "facecolor": "white", "linewidth": 0, "alpha": 0.8}
    for label in chart.annotations:
        draw_text(label.text, label.x, label.y, axes.transData, ha="center", weight="bold", bbox=background)
    tick_transform = blended_transform_factory(axes.transData, figure.dpi_scale_trans)
    for index, group in enumerate(reversed(chart.risk_table)):
        y_inches = (index + 0.5) * LINE_HEIGHT_PX / _DPI
        draw_text(group.label, 0, y_inches, figure.dpi_scale_trans, color=group.colour, weight="bold")
        for tick, count in zip(chart.x.ticks, group.counts, strict=True):
            draw_text(count, tick, y_inches, tick_transform, ha="center", color=group.colour)
    if chart.legend:
        handles = [axes.plot([], [], "o", color=entry.colour)[0] for entry in chart.legend]
        labels = [_clean_text(entry.label) for entry in chart.legend]
        figure.legend(handles, labels, loc="upper center", ncols=len(labels), frameon=False, borderaxespad=0)


def render_chart(chart: Chart, width_px: int, image_format: Literal["svg", "png"], id_salt: str = "") -> bytes:
    """Render a chart. The output depends on neither the time nor the user's ``matplotlibrc``.

    ``id_salt`` determines the element ids of an SVG, so it must differ between the charts of one page.
    """
    settings: Any = {name: value for name, value in mpl.rcParamsDefault.items() if name != "backend"}
    with _settings_lock, mpl.rc_context(settings | _STYLE | {"svg.hashsalt": id_salt}), warnings.catch_warnings():
        # A PNG shows a placeholder for a character that the bundled font lacks. An SVG uses the viewer's fonts.
        warnings.filterwarnings("ignore", r"Glyph \d+ .*missing from font", UserWarning)
        figure, axes = _create_axes(chart, width_px)
        point_count = sum(len(mark.x) for mark in chart.marks if mark.kind == "points")
        for mark in chart.marks:
            _draw_mark(axes, mark, rasterize_points=point_count > _MAX_VECTOR_POINTS)
        _configure_axes(axes, chart)
        _draw_labels(figure, axes, chart)
        output = io.BytesIO()
        if image_format == "svg":
            metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
            figure.savefig(output, format="svg", dpi=2 * _DPI, transparent=True, metadata=metadata)
        else:
            figure.savefig(output, format="png")
    return output.getvalue()
