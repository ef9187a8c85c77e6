"""PNG plots of asset tables for the Dagster UI. matplotlib is imported only when there is a plot to draw."""

from collections.abc import Callable

import polars as pl

from histoatlas_assets.reporting import formatting
from histoatlas_assets.reporting.chart_builders import (
    PlotRow,
    build_reference_line,
    build_scatter_mark,
    count_cancer_types,
    plot_bars,
    plot_cluster_embedding,
)
from histoatlas_assets.reporting.chart_data import GREY, VERMILION, AxisOptions, Chart, build_chart

_WIDTH_PX, _HEIGHT_PX = 520, 260
_Q_THRESHOLD = 0.05
_MAX_BARS, _MAX_LABEL_LENGTH = 30, 24


def _plot_patient_counts(patients: pl.DataFrame) -> Chart:
    rows = [
        PlotRow(formatting.format_cohort_name(name)[:_MAX_LABEL_LENGTH], count, note=formatting.format_count(count))
        for name, count in count_cancer_types(patients)[:_MAX_BARS]
    ]
    return plot_bars(rows, AxisOptions("Patients", integer=True))


def _plot_volcano(tests: pl.DataFrame) -> Chart:
    significant = pl.col("q_value").fill_null(1) < _Q_THRESHOLD
    points = tests.select(x="effect", y=-pl.col("p_value").log10(), significant=significant)
    marks = [
        build_reference_line(1),
        build_scatter_mark(points.filter(significant=False), GREY, points.height),
        build_scatter_mark(points.filter(significant=True), VERMILION, points.height),
    ]
    x, y = AxisOptions("Hazard ratio", log=True), AxisOptions("−log₁₀ p", from_zero=True)
    return build_chart(marks, x, y, _HEIGHT_PX, {f"q < {_Q_THRESHOLD}": VERMILION, "Other tests": GREY})


_PLOTS: dict[str, tuple[Callable[[pl.DataFrame], Chart], tuple[str, ...]]] = {
    "cohort": (_plot_patient_counts, ("cancer_type",)),
    "clusters": (lambda patients: plot_cluster_embedding(patients, _HEIGHT_PX), ("umap_x", "umap_y", "l1")),
    "cox": (_plot_volcano, ("effect", "p_value", "q_value")),
}
"""For each asset name, the chart builder and the columns that it reads."""


def render_asset_plot(asset_name: str, table: pl.LazyFrame) -> bytes | None:
    """Render an asset's table as a PNG. Return None if the asset has no plot or the table has no value to draw."""
    if asset_name not in _PLOTS:
        return None
    plot_table, columns = _PLOTS[asset_name]
    values = table.select(columns).drop_nulls(columns[0]).collect()
    if values.is_empty():
        return None
    from histoatlas_assets.reporting.matplotlib_renderer import render_chart

    return render_chart(plot_table(values), _WIDTH_PX, "png")
