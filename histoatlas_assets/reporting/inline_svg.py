"""Charts as SVG elements to embed in an HTML page. matplotlib is imported on the first call."""

from dataclasses import replace
from typing import NamedTuple
from xml.etree import ElementTree

from markupsafe import Markup

from histoatlas_assets.reporting.chart_data import Chart

_STRIP_HEIGHT_PX = 400
"""The height of one row of ``render_row_strips``. A table cell shows the middle part that fits in it."""


class RowStrips(NamedTuple):
    """One SVG of all rows, and the ``viewBox`` values that select its x axis and each row."""

    svg: Markup
    axis_view_box: str
    row_view_boxes: list[str]


def render_inline_svg(chart: Chart, width_px: int, element_id: str) -> Markup:
    """Render a chart as an ``<svg>`` element that has escaped text and no external reference or global style.

    ``element_id`` must be unique in the page.
    """
    from histoatlas_assets.reporting.matplotlib_renderer import render_chart

    root = ElementTree.fromstring(render_chart(chart, width_px, "svg", element_id))
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2]  # HTML needs no namespaces
        element.attrib = {name.rpartition("}")[2]: value for name, value in element.items()}
        element.attrib.pop("clip-path", None)  # the marks are already clipped to the axes
        if element.tag == "g":
            element.attrib.pop("id", None)  # matplotlib numbers its groups identically in every figure
        if element.tag == "path":
            element.set("d", " ".join(element.get("d", "").split()))
        if element.tag != "text":
            element.text = None
        element.tail = None
    for definitions in root.findall("defs"):  # the global style sheet and the clip paths
        root.remove(definitions)
    for name in ("width", "height"):
        root.set(name, root.attrib[name].removesuffix("pt"))
    root.attrib |= {"id": element_id, "stroke-linejoin": "round"}
    return Markup(ElementTree.tostring(root, encoding="unicode"))


def render_row_strips(chart: Chart, width_px: int, element_id: str) -> RowStrips:
    """Render a chart of rows for an HTML table, in which the browser wraps the labels and sets the row heights."""
    from histoatlas_assets.reporting.matplotlib_renderer import LINE_HEIGHT_PX, TOP_MARGIN_PX

    height_px = _STRIP_HEIGHT_PX * len(chart.rows)
    unlabelled = replace(chart, x=replace(chart.x, label=""), rows=(), legend=(), height_px=height_px)
    return RowStrips(
        render_inline_svg(unlabelled, width_px, element_id),
        f"0 {TOP_MARGIN_PX + height_px + 1} {width_px} {LINE_HEIGHT_PX}",
        [f"0 {TOP_MARGIN_PX + top} {width_px} {_STRIP_HEIGHT_PX}" for top in range(0, height_px, _STRIP_HEIGHT_PX)],
    )
