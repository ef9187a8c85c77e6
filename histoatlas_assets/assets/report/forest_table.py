"""A table of estimates with a forest plot in one column."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from histoatlas_assets.reporting.chart_builders import PlotRow, plot_intervals
from histoatlas_assets.reporting.chart_data import GREY, AxisOptions, Chart, build_mark


@dataclass(frozen=True)
class ForestTable:
    """Each row has ``title``, ``subtitle``, ``effect``, ``ci_low``, ``ci_high``, ``n`` and maybe ``unadjusted``."""

    effect_label: str
    rows: Sequence[Mapping[str, Any]]
    null_value: float
    log: bool = False

    def build_chart(self) -> Chart:
        rows = [PlotRow(row["title"], row["effect"], row["ci_low"], row["ci_high"]) for row in self.rows]
        unadjusted: list[Any] = [row.get("unadjusted") for row in self.rows]
        # A small white point on a larger grey point draws a ring.
        rings = [
            build_mark("points", colour, unadjusted, range(len(rows)), size_px=size_px)
            for colour, size_px in ((GREY, 8), ("#ffffff", 5.4))
        ]
        return plot_intervals(
            rows, AxisOptions(log=self.log, max_intervals=6 if self.log else 4), self.null_value, extra_marks=rings
        )
