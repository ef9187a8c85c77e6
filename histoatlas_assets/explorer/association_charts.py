"""Links to association tests, and the charts that show them."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import polars as pl

from histoatlas_assets.explorer.pages import build_url
from histoatlas_assets.reporting import formatting
from histoatlas_assets.reporting.chart_builders import (
    PlotRow,
    build_reference_line,
    build_scatter_mark,
    plot_bars,
    plot_intervals,
)
from histoatlas_assets.reporting.chart_data import BLUE, GREY, LIGHT_GREY, VERMILION, AxisOptions, Chart, build_chart
from histoatlas_core.statistics.inference.findings import EVIDENCE_TIERS, HYPOTHESIS_COLUMNS

type AssociationRow = Mapping[str, Any]

MODEL_CHOICES = {"": "Most adjusted"} | formatting.MODEL_LABELS
TIER_RANK = pl.col("evidence").cast(pl.Enum(EVIDENCE_TIERS)).to_physical()

_TIER_COLOURS = dict(zip(EVIDENCE_TIERS, ("#2d1e78", "#b0419a", "#f0a070", LIGHT_GREY), strict=True))
"""From dark to light, so that the order is visible without hue. ``explorer.css`` repeats these colours."""
_VOLCANO_GRID = 180, 70
"""The volcano plot draws only the strongest test in each cell of this grid. A cell is smaller than a point."""


def build_finding_url(test: AssociationRow) -> str:
    parameters = {name: test[name] for name in ("analysis", *HYPOTHESIS_COLUMNS, "model")}
    group = test["group"] if test["analysis"] == "cluster_enrichment" else None
    return build_url("/finding", **parameters, group=group)


def to_linked_rows(tests: pl.DataFrame) -> list[AssociationRow]:
    """Convert tests to dicts, and add the ``href`` of each test's page."""
    return [test | {"href": build_finding_url(test)} for test in tests.iter_rows(named=True)]


def _format_forest_note(test: AssociationRow, with_symbol: bool) -> str:
    note = formatting.format_estimate_or_status(test)
    if with_symbol:
        note = f"{formatting.get_effect_symbol(test['effect_name'])} {note}".strip()
    return note if test["q_value"] is None else f"{note}, q {formatting.format_p_value(test['q_value'])}"


def plot_forest(tests: Sequence[AssociationRow], labels: Iterable[str]) -> Chart:
    """Plot the interval of each test, coloured by evidence tier. Each label links to its test."""
    estimated = [test for test in tests if test["effect"] is not None]
    effect_names = list(dict.fromkeys(test["effect_name"] for test in estimated))
    colours = _TIER_COLOURS | {EVIDENCE_TIERS[-1]: GREY}
    rows = [
        PlotRow(
            label,
            test["effect"],
            test["ci_low"],
            test["ci_high"],
            _format_forest_note(test, with_symbol=len(effect_names) > 1),
            build_finding_url(test),
            colours[test["evidence"]],
        )
        for test, label in zip(tests, labels, strict=True)
    ]
    tiers = {test["evidence"] for test in estimated}
    legend = {formatting.to_sentence_case(tier): colour for tier, colour in colours.items() if tier in tiers}
    is_ratio = bool(effect_names) and effect_names[0] in formatting.RATIO_EFFECTS
    x = AxisOptions(" or ".join(map(formatting.get_effect_label, effect_names)), log=is_ratio)
    return plot_intervals(rows, x, 1 if is_ratio else 0, legend)


def plot_enrichment_scores(tests: Sequence[AssociationRow], labels: Sequence[str]) -> Chart:
    rows = [
        PlotRow(
            label,
            test["effect"],
            note=f"FDR {formatting.format_p_value(test['q_value'])}",
            href=build_finding_url(test),
            colour=(VERMILION if test["effect"] > 0 else BLUE) if test["significant"] else LIGHT_GREY,
        )
        for test, label in zip(tests, labels, strict=True)
    ]
    legend = {"Higher": VERMILION, "Lower": BLUE, "Not significant": LIGHT_GREY}
    return plot_bars(rows, AxisOptions(formatting.get_effect_label(tests[0]["effect_name"])), legend)


def _downsample_volcano(all_tests: pl.DataFrame, selected: pl.DataFrame, is_ratio: bool) -> pl.DataFrame:
    """Keep the test of the best evidence tier in each grid cell."""
    coordinates = (pl.col("effect").log() if is_ratio else pl.col("effect"), pl.col("p_value").log10())
    column, row = (
        ((value - value.min()) / (value.max() - value.min() + 1e-12) * cell_count).cast(pl.Int32, strict=False)
        for value, cell_count in zip(coordinates, _VOLCANO_GRID, strict=True)
    )
    # One integer encodes the tier and the row index, so that a minimum selects the row.
    priority = TIER_RANK.cast(pl.Int64) * all_tests.height + pl.col("index")
    cells = selected.select(cell=column * (_VOLCANO_GRID[1] + 1) + row, priority=priority)
    return all_tests[cells.group_by("cell").agg(index=pl.col("priority").min() % all_tests.height)["index"].sort()]


def _format_tooltip(test: AssociationRow) -> str:
    return (
        f"{formatting.format_feature_name(test['feature'])}\n"
        f"{formatting.format_target(test)} · {formatting.format_cohort_name(test['cancer_type'])}\n"
        f"{formatting.format_effect(test)}, q = {formatting.format_p_value(test['q_value'])}, {test['model']}"
    )


def plot_volcano(all_tests: pl.DataFrame, selected: pl.DataFrame, effect_name: str) -> Chart:
    """Plot p against the effect for the ``selected`` tests, whose ``index`` column refers to ``all_tests``."""
    is_ratio = effect_name in formatting.RATIO_EFFECTS
    tests = _downsample_volcano(all_tests, selected, is_ratio)
    rows = tests.to_dicts()
    points = tests.select(
        "evidence",
        x="effect",
        y=-pl.col("p_value").log10(),
        tooltip=pl.Series(map(_format_tooltip, rows)),
        link=pl.Series(map(build_finding_url, rows)),
    )
    tiers = [tier for tier in EVIDENCE_TIERS if tier in points["evidence"]]
    marks = [build_reference_line(1 if is_ratio else 0)]
    for tier in reversed(tiers):
        marks.append(build_scatter_mark(points.filter(evidence=tier), _TIER_COLOURS[tier], points.height, 0.85))
    x, y = AxisOptions(formatting.get_effect_label(effect_name), log=is_ratio), AxisOptions("−log₁₀ p", from_zero=True)
    return build_chart(marks, x, y, 250, {formatting.to_sentence_case(tier): _TIER_COLOURS[tier] for tier in tiers})
