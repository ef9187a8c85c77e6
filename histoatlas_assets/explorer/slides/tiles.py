"""Serve tiles and thumbnails. At zoom z, a pixel is 2⁻ᶻ µm, and tile (0, 0) starts at the slide's top-left corner."""

import math
from collections.abc import Callable
from functools import lru_cache
from threading import Lock
from typing import Any

import cv2
import numpy as np
import simplejpeg
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from histoatlas_assets.explorer.pages import get_results
from histoatlas_assets.explorer.slides.canvas import IMAGE_LAYER, SlideCanvas
from histoatlas_assets.queries.caching import cache_result
from histoatlas_assets.queries.patients import load_slides
from histoatlas_assets.queries.snapshot import ResultsSnapshot
from histoatlas_core.array_types import UInt8Array
from histoatlas_core.imaging.tiles import Box, resample_region

TILE_PX = 256
ZOOM_LEVELS = range(-9, 5)

_ZOOMS = {str(zoom): zoom for zoom in ZOOM_LEVELS}
_MAX_TILE_INDEX = 1 << 16
_THUMBNAIL_PX = 320
_MAX_OPEN_SLIDES = 3
_canvas_cache_lock = Lock()


@cache_result
def _index_slide_rows(results: ResultsSnapshot) -> dict[str, dict[str, Any]]:
    slides = load_slides(results)
    return {} if slides is None else {row["key"]: row for row in slides.to_dicts()}


def get_slide_row(results: ResultsSnapshot, key: str) -> dict[str, Any]:
    """Return a slide's row. An unknown key raises HTTP 404, so it never becomes part of a file path."""
    rows = _index_slide_rows(results)
    if key not in rows:
        raise HTTPException(404)
    return rows[key]


@cache_result
def _create_canvas_cache(results: ResultsSnapshot) -> Callable[[str], SlideCanvas]:
    return lru_cache(_MAX_OPEN_SLIDES)(lambda key: SlideCanvas(results, get_slide_row(results, key)))


def get_canvas(results: ResultsSnapshot, key: str) -> SlideCanvas:
    """Return a slide's canvas. The most recently used canvases are cached with their open files."""
    with _canvas_cache_lock:
        return _create_canvas_cache(results)(key)


def load_resampling_kernel() -> None:
    """Load the compiled resampling kernel, which takes as long as drawing a hundred tiles."""
    resample_region(lambda box: np.zeros((*box.shape, 3), np.uint8), (16, 16), Box(0, 0, 4, 4), (1.5, 1.5))


def _build_image_response(request: Request, pixels: UInt8Array) -> Response:
    """Encode RGB as JPEG and RGBA as PNG. A browser may cache the response if its URL has the results version."""
    has_current_version = request.query_params.get("v") == get_results(request).version
    headers = {"Cache-Control": "private, max-age=600"} if has_current_version else {}
    if pixels.shape[2] == 3:
        return Response(simplejpeg.encode_jpeg(pixels, 88), 200, headers, "image/jpeg")
    _, data = cv2.imencode(".png", cv2.cvtColor(pixels, cv2.COLOR_RGBA2BGRA))
    return Response(data.tobytes(), 200, headers, "image/png")


def serve_tile(request: Request) -> Response:
    key, layer, zoom, column, row = (request.path_params[name] for name in ("key", "layer", "zoom", "column", "row"))
    canvas = get_canvas(get_results(request), key)
    if not canvas.can_draw(layer) or zoom not in _ZOOMS or max(column, row) > _MAX_TILE_INDEX:
        raise HTTPException(404)
    box = Box(column, row, column + 1, row + 1).scale_by(TILE_PX)
    hidden = request.query_params.get("hide", "").split()
    return _build_image_response(request, canvas.draw_layer(layer, box, 2.0 ** -_ZOOMS[zoom], hidden))


def serve_thumbnail(request: Request) -> Response:
    """Serve a thumbnail, with the ``layer`` overlay on a greyscale image. Without an image, serve the tissue mask."""
    results = get_results(request)
    # This bypasses the canvas cache, so that thumbnails do not evict the slide that is being viewed.
    canvas = SlideCanvas(results, get_slide_row(results, request.path_params["key"]))
    layer = request.query_params.get("layer", "" if canvas.has_image else "tissue")
    if not (canvas.has_image or layer in canvas.layers) or (bounds := canvas.get_bounds_um()) is None:
        raise HTTPException(404)
    mpp = 2.0 ** round(math.log2(max(bounds.shape) / _THUMBNAIL_PX))
    box = bounds.scale_by(1 / mpp)
    pixels = canvas.draw_layer(IMAGE_LAYER, box, mpp) if canvas.has_image else np.full((*box.shape, 3), 255, np.uint8)
    if layer in canvas.layers:
        grey, overlay = pixels.mean(axis=2, keepdims=True), canvas.draw_layer(layer, box, mpp)
        pixels = np.rint(grey + (overlay[..., :3] - grey) * (overlay[..., 3:] / 255)).astype(np.uint8)
    return _build_image_response(request, pixels)
