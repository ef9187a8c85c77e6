"""Draw a slide and its overlays. All slide pixels pass through ``SlideCanvas.draw_layer``, which masks labels."""

import math
import weakref
from collections.abc import Collection
from contextlib import ExitStack
from typing import Any, NamedTuple

import cv2
import numpy as np

from histoatlas_assets.assets.slides.slide_qc import slide_qc
from histoatlas_assets.errors import InputError, SlideError
from histoatlas_assets.explorer.slides.layers import LabelGrid, list_layers
from histoatlas_assets.explorer.slides.nuclei import NucleiLayer
from histoatlas_assets.incremental.planner import Plan
from histoatlas_assets.queries.caching import cache_result
from histoatlas_assets.queries.snapshot import ResultsSnapshot
from histoatlas_assets.queries.stored_results import build_reading_plan
from histoatlas_assets.results.images import load_image
from histoatlas_assets.sources.gdc.remote import get_receipt_path
from histoatlas_assets.sources.slides.formats.levels import Pyramid, create_array_level
from histoatlas_assets.sources.slides.reader import SlideReader, open_slide
from histoatlas_assets.study.study import Study
from histoatlas_core.array_types import BoolArray, UInt8Array
from histoatlas_core.imaging.overlay import draw_regions, sample_grid
from histoatlas_core.imaging.privacy import DISPLAY_MASK_UM, PointCoordinates, compute_display_mask
from histoatlas_core.imaging.tiles import Box, get_bounds
from histoatlas_core.labels import LATTICE_UM, Surface

IMAGE_LAYER, NUCLEI_LAYER = "image", "nuclei"


class Overview(NamedTuple):
    reader: SlideReader
    visible_mask: BoolArray
    """The pixels that may be displayed, at a resolution of ``DISPLAY_MASK_UM``."""
    background_colour: UInt8Array
    """The colour that replaces all other pixels."""


@cache_result
def _open_study(results: ResultsSnapshot) -> Study:
    study = Study(results.root, dry_run=results.dry_run)
    build_reading_plan(study)  # lists the slides, from the stored results if their files are absent
    return study


class SlideCanvas:
    """The lazily loaded image and overlays of one slide. ``row`` is its row from ``load_slides``."""

    def __init__(self, results: ResultsSnapshot, row: dict[str, Any]) -> None:
        self._results, self._key = results, row["key"]
        self._paths = paths = results.paths.get_slide_paths(self._key)
        self._qc_record = results.store.read_record(slide_qc.name, self._key)
        definitions = results.read_table(results.paths.feature_definitions)
        # Files from an earlier run remain on disk. The row shows whether they are valid for the last run.
        self.has_image = row["mpp"] is not None and paths.overview.exists()
        self.has_nuclei = row["n_cells"] is not None and paths.cells.exists()
        is_segmented = self.has_nuclei or row["status"] in ("ok", "unused")
        families = () if definitions is None else set(definitions["family"])
        self.layers = list_layers(paths, self.has_image, is_segmented, families)

    @cache_result
    def load_label_grid(self, layer: str) -> LabelGrid:
        return self.layers[layer].load()

    @cache_result
    def load_nuclei(self) -> NucleiLayer:
        return NucleiLayer(self._paths.cells)

    def _get_centroids(self) -> PointCoordinates:
        return self.load_nuclei().load_centroids()[:2] if self.has_nuclei else (np.empty(0), np.empty(0))

    @cache_result
    def load_overview(self) -> Overview:
        rgb, surface = load_image(self._paths.overview), self.load_label_grid("quality").codes
        visible = compute_display_mask(rgb, surface, self._get_centroids)
        step = round(DISPLAY_MASK_UM / LATTICE_UM)
        glass = rgb[::step, ::step][visible & (surface[::step, ::step] == Surface.glass)]
        background = np.median(glass, axis=0) if glass.size and glass.mean() > 180 else np.full(3, 255)
        reader = SlideReader(Pyramid([create_array_level(rgb)], None), (LATTICE_UM,) * 2)
        return Overview(reader, visible, background.astype(np.uint8))

    @cache_result
    def open_source_slide(self) -> SlideReader | str:
        """Open the slide file if it is the one that was analysed, or return the reason. It is never downloaded."""
        try:
            study = _open_study(self._results)
            if (slide := study.slides.get(self._key)) is None:
                return "It is no longer in the study."
            if not slide.path.exists() and get_receipt_path(slide.path).exists():
                return "Its download was deleted after the analysis. Fetch it again without --stream to zoom in."
            if not slide.path.exists():
                return "Its file has been moved or deleted."
            record = Plan(study).get_task(slide_qc, self._key).record
            if record is None or record != self._qc_record:
                return "Its file or its settings have changed since the analysis. Run the study again to zoom in."
            open_files = ExitStack()
            weakref.finalize(self, open_files.close)
            return open_files.enter_context(open_slide(slide.path, slide.mpp, study.settings.slides.mpp))
        except (InputError, SlideError) as error:
            return str(error)

    def get_bounds_um(self) -> Box | None:
        """Return the bounding box of the displayable content, or None if there is none."""
        if self.has_image:
            left, top, width, height = cv2.boundingRect(self.load_overview().visible_mask.view(np.uint8))
            bounds = Box(left, top, left + width, top + height).scale_by(DISPLAY_MASK_UM)
            return bounds.clip_to(self.load_overview().reader.get_shape(1)) if width else None
        if "tissue" in self.layers:
            return get_bounds(self.load_label_grid("tissue").codes.shape).scale_by(LATTICE_UM)
        if self._get_centroids()[0].size:
            return Box(0, 0, *(math.ceil(um.max()) + 1 for um in self._get_centroids()))
        return None

    def _draw_image(self, box: Box, mpp: float, visible: BoolArray) -> UInt8Array:
        reader, _, background = self.load_overview()
        pixels = np.full((*box.shape, 3), background, np.uint8)
        if visible.any():
            if mpp < LATTICE_UM and isinstance(source := self.open_source_slide(), SlideReader):
                reader = source
            clipped_box = box.clip_to(reader.get_shape(mpp))
            if min(clipped_box.shape):
                slices = clipped_box.to_relative(box).slices
                cv2.copyTo(reader.read(clipped_box, mpp), visible[slices].view(np.uint8), pixels[slices])
        return pixels

    def draw_layer(self, layer: str, box: Box, mpp: float, hidden: Collection[str] = ()) -> UInt8Array:
        """Draw the image as RGB or an overlay as RGBA. Overlays are masked too, since they can reveal a label."""
        visible = (
            sample_grid(self.load_overview().visible_mask, DISPLAY_MASK_UM, box, mpp)
            if self.has_image
            else np.ones(box.shape, bool)
        )
        if layer == IMAGE_LAYER:
            return self._draw_image(box, mpp, visible)
        if layer == NUCLEI_LAYER:
            pixels = self.load_nuclei().draw_nuclei(box, mpp, hidden)
        else:
            overlay = self.layers[layer]
            pixels = draw_regions(
                *self.load_label_grid(layer), box, mpp, overlay.build_palette(hidden), edges=overlay.colors is not None
            )
        pixels[~visible] = 0
        return pixels

    def can_draw(self, layer: str) -> bool:
        return {IMAGE_LAYER: self.has_image, NUCLEI_LAYER: self.has_nuclei}.get(layer, layer in self.layers)
