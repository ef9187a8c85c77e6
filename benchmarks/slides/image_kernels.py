"""Compare the CPU time of the hand-written image kernels with the equivalent library functions.

    python -m benchmarks.slides.image_kernels

The input is a synthetic section of 1,088 px. Each time is the minimum of five calls on one thread. The filters of
the structural axes are covered by structural_axes.py.
"""

import time
import timeit

import cv2
import numpy as np
from skimage.feature import graycomatrix, graycoprops
from skimage.filters import threshold_multiotsu
from skimage.morphology import reconstruction
from threadpoolctl import threadpool_limits

from histoatlas_core.features.structural.baselines import GREY_LEVELS, _measure_cooccurrence
from histoatlas_core.features.structural.definitions import GLCM_DISTANCES_PX
from histoatlas_core.imaging.interpolation import interpolate_image
from histoatlas_core.imaging.synthetic import Morphology, generate_section
from histoatlas_core.segmentation.threshold import compute_lowest_otsu_thresholds, compute_reconstruction


def compare_functions(label, function, library_name, library_function):
    seconds, library_seconds = (
        min(timeit.repeat(candidate, timer=time.process_time, repeat=5, number=1))
        for candidate in (function, library_function)
    )
    print(
        f"{label}: {1000 * seconds:.1f} ms, {library_name} {1000 * library_seconds:.1f} ms, "
        f"{library_seconds / seconds:.1f} times as fast"
    )


def compare_interpolation(rgb, method, label):
    positions = np.round(np.arange(2, len(rgb) - 3, 1.07) * 32) / 32
    grid = np.meshgrid(np.float32(positions), np.float32(positions))
    compare_functions(
        label,
        lambda: interpolate_image(rgb, positions, positions, cubic=method == cv2.INTER_CUBIC),
        "cv2.remap",
        lambda: cv2.remap(rgb, *grid, method),
    )


def measure_haralick_with_scikit_image(grey):
    angles = np.arange(4) * np.pi / 4
    levels = grey // (256 // GREY_LEVELS)
    matrix = graycomatrix(levels, GLCM_DISTANCES_PX, angles, GREY_LEVELS, symmetric=True, normed=True)
    return [graycoprops(matrix, name) for name in ("contrast", "homogeneity", "energy", "correlation", "entropy")]


def main():
    cv2.setNumThreads(1)
    threadpool_limits(1)
    rgb = generate_section(544, Morphology(), np.random.default_rng(0)).rgb
    grey = cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY)
    compare_interpolation(rgb, cv2.INTER_CUBIC, "Cubic interpolation")
    compare_interpolation(rgb, cv2.INTER_LINEAR, "Linear interpolation")

    marker = cv2.erode(grey, np.ones((7, 7), np.uint8))
    compare_functions(
        "Greyscale reconstruction",
        lambda: compute_reconstruction(marker, grey),
        "scikit-image",
        lambda: reconstruction(marker, grey),
    )
    histogram = np.bincount(grey.ravel(), minlength=256)
    compare_functions(
        "Multi-Otsu for 2 to 11 classes",
        lambda: compute_lowest_otsu_thresholds(histogram),
        "scikit-image for 4 classes only",
        lambda: threshold_multiotsu(classes=4, hist=histogram),
    )
    field = grey[256:768, 256:768].copy()
    compare_functions(
        "Haralick measures of a 512 px field",
        lambda: _measure_cooccurrence(field),
        "scikit-image",
        lambda: measure_haralick_with_scikit_image(field),
    )


if __name__ == "__main__":
    main()
