"""Compare the CPU time of the TIFF and DICOM readers with OpenSlide, at the resolutions that a run reads.

    python -m benchmarks.slides.slide_reading [--side-um 1536] [--slide FILE]

The default input is a synthetic 40× scan with 256 px JPEG tiles and a second level at a quarter of the size. It is
written as a generic TIFF, an SVS and a DICOM series. Both readers use the same tiling and resampling code. Each time
is the minimum of three runs on one thread.
"""

import argparse
import tempfile
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import cv2
import numpy as np
import openslide

from histoatlas_assets.sources.slides.discovery import list_slide_files
from histoatlas_assets.sources.slides.reader import open_slide
from histoatlas_core.imaging.scan import map_tiles
from histoatlas_core.imaging.synthetic import Morphology, generate_section
from histoatlas_core.imaging.tiles import compute_covering_tiles, resample_region
from histoatlas_core.labels import LATTICE_UM
from tests.support.slide_files import write_dicom, write_tiff

HALO_PX, TILE_PX = 32, 256
SCAN_MPP = 0.2527
"""From a real scanner. Like most real resolutions, it requires interpolation."""


class OpenSlideReader:
    """The baseline: one ``read_region`` per box, from the best stored level, with a 96 MB tile cache."""

    def __init__(self, handle, slide):
        self.handle, self.mpp, self.get_shape = handle, slide.mpp, slide.get_shape
        handle.set_cache(openslide.OpenSlideCache(96 << 20))

    def read(self, box, mpp):
        level = self.handle.get_best_level_for_downsample(1.1 * mpp / self.mpp)
        ratio = mpp / self.mpp / self.handle.level_downsamples[level]
        level_shape = self.handle.level_dimensions[level][::-1]
        return resample_region(partial(self._read_level, level), level_shape, box, (ratio, ratio))

    def _read_level(self, level, box):
        corner = [round(edge * self.handle.level_downsamples[level]) for edge in box[:2]]
        return cv2.cvtColor(np.asarray(self.handle.read_region(corner, level, box.shape[::-1])), cv2.COLOR_RGBA2RGB)


def measure_read_seconds(path, mpp, use_openslide):
    """Return the CPU seconds to read the whole slide at ``mpp``, with empty caches. Opening it is not timed."""
    with ExitStack() as exit_stack:
        reader = slide = exit_stack.enter_context(open_slide(path, fallback_mpp=SCAN_MPP))
        if use_openslide:
            handle = exit_stack.enter_context(openslide.OpenSlide(list_slide_files(path)[0]))
            reader = OpenSlideReader(handle, slide)
        tiles = compute_covering_tiles(np.ones(slide.get_shape(LATTICE_UM), bool))
        started = time.process_time()
        for _ in map_tiles(reader, tiles, mpp, HALO_PX, lambda *_: None, threads=1):
            pass
        return time.process_time() - started


def compare_readers(label, path):
    for mpp in (0.5, 1.0, 2.0, LATTICE_UM):
        seconds, openslide_seconds = (
            min(measure_read_seconds(path, mpp, use_openslide) for _ in range(3)) for use_openslide in (False, True)
        )
        print(
            f"{label} at {mpp:g} µm/px: {seconds:.3f} s, OpenSlide {openslide_seconds:.3f} s, "
            f"{openslide_seconds / seconds:.1f} times as fast"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--side-um", type=int, default=1536, help="side of the synthetic slide")
    parser.add_argument("--slide", type=Path, help="a slide to read instead of the synthetic ones")
    arguments = parser.parse_args()
    cv2.setNumThreads(1)
    if arguments.slide:
        compare_readers(arguments.slide.name, arguments.slide)
        return
    field = cv2.resize(generate_section(512, Morphology(), np.random.default_rng(0)).rgb, None, fx=2, fy=2)
    repeats = max(arguments.side_um // 512, 1)
    rgb = np.tile(field, (repeats, repeats, 1))
    with tempfile.TemporaryDirectory() as directory:
        compare_readers("TIFF", write_tiff(Path(directory, "slide.tiff"), rgb, SCAN_MPP, [4], tile=TILE_PX))
        compare_readers("SVS", write_tiff(Path(directory, "slide.svs"), rgb, SCAN_MPP, [4], svs=True, tile=TILE_PX))
        series = write_dicom(Path(directory, "dicom"), rgb, mpp=SCAN_MPP, downsample=4, tile_px=TILE_PX)
        compare_readers("DICOM", series)


if __name__ == "__main__":
    main()
