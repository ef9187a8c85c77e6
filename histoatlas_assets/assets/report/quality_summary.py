"""The report's slide quality section: QC histograms, unusable slides and an example field of nuclei."""

import base64
import io
from collections import Counter
from typing import Any, NamedTuple

import polars as pl

from histoatlas_assets.assets.cohort.slide_table import SLIDE_ASSETS
from histoatlas_assets.assets.report.context import ReportContext, get_display_name
from histoatlas_assets.assets.slides.cells import cells
from histoatlas_assets.reporting.chart_builders import plot_histogram
from histoatlas_assets.reporting.chart_data import AxisOptions, Chart

_MAX_LISTED_SLIDES = 25
_FIELD_WIDTH_PX = 640
_HISTOGRAM_HEIGHT_PX = 72


class QualityHistogram(NamedTuple):
    title: str
    chart: Chart
    median: Any
    threshold: float | None


def _build_histogram(title: str, values: pl.Series, threshold: float | None = None) -> QualityHistogram | None:
    measured = values.cast(pl.Float64).drop_nulls().drop_nans()
    if measured.is_empty():
        return None
    x = AxisOptions(limits=(0, 1.05 * max(*measured, threshold or 0) or 1), max_intervals=4)
    chart = plot_histogram(measured, x, "", _HISTOGRAM_HEIGHT_PX, threshold)
    return QualityHistogram(title, chart, measured.median(), threshold)


def summarize_slide_quality(report: ReportContext) -> dict[str, Any] | None:
    slides = report.read_table("slide_table", report.paths.slide_table)
    if slides is None or slides.is_empty():
        return None
    limits, passed = report.settings.qc, slides.filter(status="ok")
    unusable = slides.filter(pl.col("status") != "ok").sort("status", "slide")
    out_of_domain = slides.get_column("out_of_domain_fraction", default=pl.Series(dtype=pl.Float64))
    histograms = (
        _build_histogram("Tissue, mm²", slides["tissue_area_mm2"], limits.min_tissue_mm2),
        _build_histogram("Nuclei per mm² of tissue", passed["n_cells"] / passed["tissue_area_mm2"]),
        _build_histogram("Under ink, %", 100 * slides["pen_fraction"], 100 * limits.max_pen_fraction),
        _build_histogram("Out of focus, %", 100 * slides["blur_fraction"], 100 * limits.max_blur_fraction),
        _build_histogram("Unfamiliar to the model, %", 100 * out_of_domain, 100 * limits.max_out_of_domain_fraction),
    )
    return {
        "slide_count": slides.height,
        "status_counts": Counter(slides["status"]),
        "nucleus_count": passed["n_cells"].sum(),
        "histograms": [histogram for histogram in histograms if histogram],
        "unusable_slides": [
            (get_display_name(name), status, report.strip_directories(reason))
            for name, status, reason in unusable["slide", "status", "reason"].head(_MAX_LISTED_SLIDES).iter_rows()
        ],
        "unlisted_count": max(unusable.height - _MAX_LISTED_SLIDES, 0),
        "warning_counts": _count_failed_checks(report, passed["key"].to_list()),
        "example_field": _load_example_field(report, passed),
    }


def _count_failed_checks(report: ReportContext, slide_keys: list[str]) -> Counter[str]:
    """Count the slides that fail each non-blocking check, by the check's description."""
    return Counter(
        check.description
        for asset in SLIDE_ASSETS
        for check in asset.checks
        for key in slide_keys
        if (partition := report.context.get_upstream(asset, key)).record and not check.evaluate(partition).passed
    )


def _load_example_field(report: ReportContext, passed: pl.DataFrame) -> dict[str, str] | None:
    """Load the nuclei preview of the slide with the median count. An overview image could show the slide's label."""
    ranked = passed.sort("n_cells", "slide")["slide", "key"].rows()
    for name, key in ranked[len(ranked) // 2 :]:
        path = report.paths.get_slide_paths(key).get_preview_path(cells.name)
        if path.exists():
            from PIL import Image

            jpeg = io.BytesIO()
            with Image.open(path) as image:
                image.thumbnail((_FIELD_WIDTH_PX, 2 * _FIELD_WIDTH_PX), Image.Resampling.BILINEAR)
                image.save(jpeg, "jpeg", quality=75)
            return {"slide": get_display_name(name), "jpeg": base64.b64encode(jpeg.getvalue()).decode()}
    return None
