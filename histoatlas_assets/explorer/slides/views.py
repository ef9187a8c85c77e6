"""The slide list and the page of one slide."""

import math
from collections.abc import Mapping
from typing import Any

import polars as pl
from starlette.background import BackgroundTask
from starlette.requests import Request
from starlette.responses import Response

from histoatlas_assets.explorer.pages import (
    RUN_COMMAND,
    build_search_filter,
    get_pagination,
    get_query_choice,
    get_results,
    render_empty_page,
    render_page,
)
from histoatlas_assets.explorer.slides.canvas import SlideCanvas
from histoatlas_assets.explorer.slides.layers import LAYER_COLORS
from histoatlas_assets.explorer.slides.tiles import TILE_PX, ZOOM_LEVELS, get_canvas, get_slide_row
from histoatlas_assets.queries.patients import load_patients, load_slides
from histoatlas_assets.queries.slide_comparison import compute_feature_percentiles, find_similar_slides
from histoatlas_assets.queries.snapshot import ResultsSnapshot
from histoatlas_assets.reporting import formatting
from histoatlas_assets.reporting.chart_data import COLOUR_RAMP
from histoatlas_core.imaging.privacy import MARGIN_UM
from histoatlas_core.imaging.tiles import Box
from histoatlas_core.labels import CELL_COLORS, LATTICE_UM, TISSUE_OVERLAY_COLORS, Rgb

_TAB = "Slides"
_STATUS_LABELS = {"ok": "Passed", "unused": "Not used", "excluded": "Excluded", "failed": "Failed"}
_STATUS_FILTERS = {
    "": ("All", tuple(_STATUS_LABELS)),
    "ok": ("Used", ("ok",)),
    "out": ("Left out", ("unused", *formatting.UNUSABLE_STATUS_LABELS)),
}
_STATUS_FILTERS |= {status: (_STATUS_LABELS[status], (status,)) for status in formatting.UNUSABLE_STATUS_LABELS}
_LAYER_CHOICES = {"": "H&E"} | {name: name.title() for name in LAYER_COLORS}
_CLASS_LABELS = {"tumor": "Tumour", "tils": "TILs", "core": "Tumour core", "front": "Tumour front"}
_CLASS_LABELS |= {"near": "Near the tumour", "far": "Farther out", "tissue": "Usable tissue", "junk": "Artefact"}
_CLASS_LABELS |= {"out_of_domain": "Unfamiliar to the model (not counted)"}


def render_slide_list(request: Request) -> Response:
    if (table := load_slides(get_results(request))) is None:
        message = "Run the study to see them."
        return render_empty_page(request, _TAB, "No slide has been processed yet", message, RUN_COMMAND)
    if table.is_empty():
        message = "Its features were imported from tables. To trace a finding to tissue, add slides to the study."
        return render_empty_page(request, _TAB, "This study has no slides", message)
    cancer_types = {"": "Any"} | {name: name for name in table["cancer_type"].unique().sort()}
    cancer_type, status = (
        get_query_choice(request, "cancer_type", cancer_types),
        get_query_choice(request, "status", _STATUS_FILTERS),
    )
    table = table.filter(
        build_search_filter(request, ("slide", "patient", "reason")),
        (pl.col("cancer_type") == cancer_type) | (not cancer_type),
    )
    matches = table.filter(pl.col("status").is_in(_STATUS_FILTERS[status][1]))
    layer = get_query_choice(request, "layer", _LAYER_CHOICES)
    pagination = get_pagination(request, matches.height)
    rows = pagination.get_rows(matches)
    shows_domain = layer == "tissue" and any(row.get("out_of_domain_fraction") for row in rows)
    return render_page(
        request,
        "slides.html",
        tab=_TAB,
        status_filters={
            name: (label, table["status"].is_in(statuses).sum()) for name, (label, statuses) in _STATUS_FILTERS.items()
        },
        status_filter=status,
        status_labels=_STATUS_LABELS,
        cancer_types=cancer_types,
        layers=_LAYER_CHOICES,
        layer=layer,
        legend=_build_class_legend(TISSUE_OVERLAY_COLORS if shows_domain else LAYER_COLORS.get(layer, {})),
        rows=rows,
        pagination=pagination,
    )


def _build_legend(colors: Mapping[str, Rgb]) -> list[dict[str, str]]:
    return [
        {
            "name": name,
            "label": _CLASS_LABELS.get(name, formatting.to_sentence_case(name.replace("_", " "))),
            "colour": f"#{bytes(rgb).hex()}",
        }
        for name, rgb in colors.items()
    ]


def _build_class_legend(colors: Mapping[Any, Rgb]) -> list[dict[str, str]]:
    return _build_legend({code.name: rgb for code, rgb in colors.items() if code})


def _build_viewer_config(
    results: ResultsSnapshot, canvas: SlideCanvas, row: dict[str, Any], bounds: Box
) -> dict[str, Any]:
    """Build the configuration that ``static/slide.js`` reads."""
    has_source_file = canvas.has_image and not isinstance(canvas.open_source_slide(), str)
    counts = results.get_measures("cells", row["key"])
    layers = {
        name: {"title": layer.title}
        | ({"entries": _build_class_legend(layer.colors)} if layer.colors else {"colourRamp": COLOUR_RAMP})
        for name, layer in canvas.layers.items()
    }
    detected_types = {name: rgb for name, rgb in CELL_COLORS.items() if counts.get(f"n_{name}")}
    nuclei = [entry | {"count": counts[f"n_{entry['name']}"]} for entry in _build_legend(detected_types)]
    image_mpp = row["mpp"] if has_source_file else LATTICE_UM
    return {
        "name": row["slide"],
        "tileUrl": f"/api/slides/{row['key']}",
        "version": results.version,
        "tilePx": TILE_PX,
        "minZoom": ZOOM_LEVELS[0],
        "maxZoom": ZOOM_LEVELS[-1],
        "bounds": list(bounds),
        "background": f"#{bytes(canvas.load_overview().background_colour).hex()}" if canvas.has_image else "#ffffff",
        "imageZoom": math.ceil(-math.log2(1.05 * image_mpp)) if canvas.has_image else None,
        "layers": layers,
        "defaultLayer": "tissue" if not canvas.has_image else "quality" if row["status"] == "excluded" else "none",
        "nuclei": nuclei if canvas.has_nuclei else [],
    }


def _get_cluster_label(results: ResultsSnapshot, key: str) -> str | None:
    """Return the L1 cluster of the patient whom the slide represents in the cohort."""
    patients = load_patients(results)
    cluster = patients.filter(key=key)["l1"].first() if patients is not None and "l1" in patients else None
    return None if cluster is None else f"L1-{cluster!s}"


def render_slide_page(request: Request) -> Response:
    results = get_results(request)
    row = get_slide_row(results, request.path_params["key"])
    canvas = get_canvas(results, row["key"])
    bounds = canvas.get_bounds_um()
    source = canvas.open_source_slide() if bounds and canvas.has_image else None
    response = render_page(
        request,
        "slide.html",
        tab=_TAB,
        slide=row,
        status_labels=_STATUS_LABELS,
        viewer=_build_viewer_config(results, canvas, row, bounds) if bounds else None,
        has_image=canvas.has_image,
        overview_only_reason=source if isinstance(source, str) else None,
        margin_um=MARGIN_UM,
        cluster=_get_cluster_label(results, row["key"]),
        features=compute_feature_percentiles(results, row["slide"]),
        similar=find_similar_slides(results, row["slide"]),
    )
    if canvas.has_nuclei:  # load them while the browser lays out the page
        response.background = BackgroundTask(lambda: canvas.load_nuclei().warm_cache())
    return response
