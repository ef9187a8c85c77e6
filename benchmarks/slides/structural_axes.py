"""Compare the CPU time of the 42 structural axes with a direct scikit-image implementation of their formulas.

    python -m benchmarks.slides.structural_axes [--slide FILE] [--fields 8]

Fields are 512 px at 0.5 µm/px and stain-normalised. They come from a synthetic section unless a slide is given. A slide
without a resolution is assumed to be at 0.5 µm/px.
"""

import argparse
import time
from itertools import islice
from pathlib import Path

import cv2
import numpy as np
from threadpoolctl import threadpool_limits

from histoatlas_assets.sources.slides.reader import open_slide
from histoatlas_core.features import structural_axes
from histoatlas_core.features.structural.fields import FIELD_MPP, measure_field
from histoatlas_core.imaging.stains.macenko import normalise
from histoatlas_core.imaging.synthetic import MPP, Morphology, generate_section
from histoatlas_core.imaging.tiles import Box
from tests.support.reference_structural_axes import compute_reference_axes


def sample_fields(path, count):
    rng = np.random.default_rng(0)
    if path is None:
        rgb = generate_section(768, Morphology(), rng).rgb
        rgb = cv2.resize(rgb, None, fx=MPP / FIELD_MPP, fy=MPP / FIELD_MPP, interpolation=cv2.INTER_AREA)
        return [rgb[y : y + 512, x : x + 512].copy() for y, x in rng.integers(256, 768, (count, 2))]
    with open_slide(path, fallback_mpp=FIELD_MPP) as slide:
        corners = rng.integers(0, np.array(slide.get_shape(FIELD_MPP)) - 511, (50 * count, 2)).tolist()
        candidates = (slide.read(Box(x, y, x + 512, y + 512), FIELD_MPP) for y, x in corners)
        return list(islice((field for field in candidates if np.median(field) < 200), count))  # mostly tissue


def time_per_image(measure, images):
    """Return the CPU seconds per image after one warm-up call, and the results."""
    measure(images[0])
    started = time.process_time()
    results = [measure(image) for image in images]
    return (time.process_time() - started) / len(images), results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--slide", type=Path)
    parser.add_argument("--fields", type=int, default=8)
    arguments = parser.parse_args()
    cv2.setNumThreads(1)
    threadpool_limits(1)
    raw = sample_fields(arguments.slide, arguments.fields)
    normalised = [normalise(image) for image in raw]
    reference_seconds, expected = time_per_image(compute_reference_axes, normalised)
    seconds, actual = time_per_image(structural_axes, normalised)
    error = max(
        abs(actual_axes[name] - value) / (abs(value) or 1)
        for actual_axes, expected_axes in zip(actual, expected, strict=True)
        for name, value in expected_axes.items()
    )
    speedup = reference_seconds / seconds
    print(f"scikit-image: {reference_seconds * 1000:.0f} ms per field")
    print(f"HistoAtlas:   {seconds * 1000:.0f} ms per field, {speedup:.1f}×; largest relative difference {error:.1e}")
    total_seconds, _ = time_per_image(measure_field, raw)
    print(
        f"With normalisation and baselines: {total_seconds * 1000:.0f} ms per field, "
        f"{64 * total_seconds:.1f} s per slide of 64 fields"
    )


if __name__ == "__main__":
    main()
