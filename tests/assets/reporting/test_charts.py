"""Chart data, and its rendering as SVG and PNG."""

import io
import json
import subprocess
import sys
from xml.etree import ElementTree

import matplotlib as mpl
import numpy as np
import polars as pl
import pytest
from PIL import Image, ImageColor

from histoatlas_assets.reporting.chart_builders import (
    PlotRow,
    plot_bars,
    plot_cluster_embedding,
    plot_histogram,
    plot_intervals,
    plot_survival_curves,
)
from histoatlas_assets.reporting.chart_data import (
    ACCENT,
    BLUE,
    VERMILION,
    AxisOptions,
    build_axis,
    build_mark,
    serialize_chart,
)
from histoatlas_assets.reporting.inline_svg import render_inline_svg, render_row_strips
from histoatlas_assets.reporting.static_charts import render_asset_plot
from histoatlas_core.statistics.survival.kaplan_meier import build_curve_table

SPECIAL_LABELS = ["$x^2$", r"$\frac$", "<b>&amp;", "肺腺癌"]


def get_svg_texts(svg):
    return [text.text for text in ElementTree.fromstring(svg).iter("text")]


def count_pixels(png, colour):
    pixels = np.array(Image.open(io.BytesIO(png)).convert("RGB")).astype(int)
    return (np.abs(pixels - ImageColor.getrgb(colour)).max(axis=2) < 55).sum()


@pytest.mark.parametrize("values", [[0, 0], [5, 5], [-0.3, 0.31], [0.5, 0.97], [0, 3261], [1e-7, 3e-7, None, np.inf]])
def test_linear_axis_contains_values_and_has_distinct_ticks(values):
    axis = build_axis(AxisOptions(), values)
    low, high = axis.limits
    assert low < values[0] <= values[1] < high < np.inf
    assert 2 <= len(set(axis.tick_labels)) == len(axis.ticks) <= 8
    assert all(low <= tick <= high for tick in axis.ticks)


@pytest.mark.parametrize(
    ("options", "values", "expected"),
    [
        (AxisOptions(max_intervals=4), [-0.3, 0.31], ["−0.2", "0", "0.2"]),
        (AxisOptions(percent=True, limits=(0, 1), max_intervals=2), [], ["0%", "50%", "100%"]),
        (AxisOptions(integer=True, from_zero=True), [1], ["0", "1"]),
        (AxisOptions(log=True), [0.25, 4, 0, None], ["0.25", "0.5", "1", "2", "4"]),
        (AxisOptions(log=True), [0.1, 1000], ["0.1", "1", "10", "100", "1,000"]),
        (AxisOptions(log=True), [0.8, 1.2], ["0.8", "0.9", "1", "1.1", "1.2"]),
        (AxisOptions(max_intervals=0), [1, 2], []),
    ],
)
def test_tick_labels(options, values, expected):
    assert build_axis(options, values).tick_labels == expected


def test_unbounded_interval_extends_to_edges_without_changing_limits():
    rows = [PlotRow("a", 2, 0.5, 4), PlotRow("b", 1, 0, np.inf), PlotRow("c", 1, 1e-9, 1e9), PlotRow("d", None)]
    chart = plot_intervals(rows, AxisOptions(log=True), 1)
    low, high = chart.x.limits
    _, intervals, estimates = chart.marks
    assert chart.x == plot_intervals(rows[:1], AxisOptions(log=True), 1).x
    assert (intervals.x.tolist(), intervals.x_end.tolist()) == ([0.5, low, low], [4, high, high])
    assert (estimates.y.tolist(), len(chart.rows)) == ([0, 1, 2], 4)
    assert json.loads(json.dumps(serialize_chart(chart), allow_nan=False))["marks"][2]["x"] == [2, 1, 1]


def test_missing_point_is_dropped_with_its_tooltip():
    mark = build_mark("points", BLUE, [1, None, 3], [1, 2, 3], tooltips=["a", "b", "c"], links=["/a", "/b", None])
    assert (mark.x.tolist(), mark.tooltips, mark.links) == ([1, 3], ["a", "c"], ["/a", None])


def test_histogram_counts_all_finite_values():
    (bars,) = plot_histogram(pl.Series([0.1 + 0.2, 0.3, 0.3, np.inf, np.nan, None]), AxisOptions(), "Slides").marks
    assert bars.y_end.tolist() == [3]


def test_survival_chart_has_numbers_at_risk_at_each_tick():
    days, events = np.array([0.5, 1, 2.5, 4.5]) * 365.25, np.array([True, False, True, False])
    (curve,) = build_curve_table(days, events, np.ones((4, 1), bool)).to_dicts()
    chart = plot_survival_curves([curve | {"label": "Low", "colour": BLUE}], "Survival")
    steps, censoring = chart.marks
    assert (chart.x.label, chart.x.ticks) == ("Years", [0, 1, 2, 3, 4])
    assert chart.risk_table[0].counts == ["4", "3", "2", "1", "1"]
    assert steps.y.tolist() == pytest.approx([1, 0.75, 0.75, 0.375, 0.375])
    assert censoring.x.tolist() == [1, 4.5]


def test_svg_labels_are_literal_text():
    rows = [PlotRow(label, 1) for label in [*SPECIAL_LABELS, "a\x01\nb"]]
    svg = render_inline_svg(plot_bars(rows, AxisOptions("$n$")), 400, "chart")
    assert {*SPECIAL_LABELS, "a  b", "$n$"} <= set(get_svg_texts(svg))
    assert "http" not in svg
    assert "<style" not in svg


def test_svg_is_independent_of_user_matplotlib_settings():
    chart = plot_intervals([PlotRow("a", 1, 0, 2)], AxisOptions("Effect"), 0)
    expected = render_inline_svg(chart, 400, "chart")
    with mpl.rc_context({"text.usetex": True, "savefig.bbox": "tight", "grid.linewidth": 9}):
        assert render_inline_svg(chart, 400, "chart") == expected
        assert mpl.rcParams["grid.linewidth"] == 9


def test_row_strips_are_centred_on_their_estimates():
    chart = plot_intervals([PlotRow("a", 0.25), PlotRow("b", 0.75)], AxisOptions(limits=(0, 1)), 0)
    strips = render_row_strips(chart, 232, "chart")
    points = [point for point in ElementTree.fromstring(strips.svg).iter("use") if ACCENT in point.get("style")]
    for point, view_box, expected_x in zip(points, strips.row_view_boxes, (66, 166), strict=True):
        _, top, _, height = map(float, view_box.split())
        assert (float(point.get("x")), float(point.get("y"))) == pytest.approx((expected_x, top + height / 2))


def test_large_scatter_plot_is_embedded_as_compact_image():
    x, y = np.random.default_rng(0).normal(size=(2, 9000))
    patients = pl.DataFrame({"umap_x": x, "umap_y": y, "l1": 1 + (x > 0)})
    svg = render_inline_svg(plot_cluster_embedding(patients, 320), 380, "chart")
    assert ElementTree.fromstring(svg).find(".//image").get("href").startswith("data:image/png")
    assert {"1", "2"} <= set(get_svg_texts(svg))
    assert len(svg) < 400_000


@pytest.mark.parametrize(
    ("asset_name", "columns", "colour"),
    [
        ("cohort", {"cancer_type": SPECIAL_LABELS}, ACCENT),
        ("clusters", {"umap_x": [0.0, 1, 2], "umap_y": [0.0, 2, 1], "l1": [1, 1, None]}, BLUE),
        ("cox", {"effect": [0.5, 2, None], "p_value": [1e-5, 0.0, None], "q_value": [1e-4, 0.0, None]}, VERMILION),
    ],
)
def test_asset_plot_is_rendered_as_png(asset_name, columns, colour):
    assert count_pixels(render_asset_plot(asset_name, pl.LazyFrame(columns)), colour) > 60
    assert render_asset_plot(asset_name, pl.LazyFrame(columns).clear()) is None


def test_planning_and_assets_without_plots_do_not_import_matplotlib():
    code = (
        "import sys, polars, histoatlas_assets.assets.registry\n"
        "from histoatlas_assets.reporting.static_charts import render_asset_plot\n"
        "print(render_asset_plot('rmst', polars.LazyFrame()), 'matplotlib' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["None", "False"]
