"""Generate synthetic H&E sections: tumour nests in fibrous stroma, with a given lymphocyte density."""

from typing import NamedTuple

import cv2
import numpy as np
import polars as pl
from numpy.typing import NDArray
from scipy.spatial import KDTree

from histoatlas_core.array_types import Float32Array, UInt8Array

MPP = 0.5


_STAINS = np.array([[0.68, 0.08], [0.92, 0.80], [0.40, 0.26]], np.float32)  # optical density of haematoxylin, eosin


class Morphology(NamedTuple):
    """The parameters of a synthetic section."""

    tumor_share: float = 0.5
    lymphocytes_per_mm2: float = 500.0
    """Lymphocyte density in the tumour."""
    stromal_lymphocytes_per_mm2: float = 500.0
    nuclear_radius_um: float = 4.6


class SyntheticSection(NamedTuple):
    """A generated image at ``MPP`` µm/px, with its ground truth."""

    rgb: UInt8Array
    tumor: NDArray[np.bool_]
    cells: pl.DataFrame
    """The ``x_um``, ``y_um`` and ``cell_type`` of each generated nucleus."""


def generate_noise(side: int, grain_um: tuple[float, float], rng: np.random.Generator) -> Float32Array:
    """Generate a smooth (side, side) random field with a standard deviation near 1."""
    coarse = rng.standard_normal([int(side * MPP / grain) + 2 for grain in grain_um], np.float32)
    return np.asarray(cv2.resize(coarse, (side, side), interpolation=cv2.INTER_CUBIC), np.float32)


def render_stains(haematoxylin: np.ndarray, eosin: np.ndarray, rng: np.random.Generator) -> UInt8Array:
    """Render maps of haematoxylin and eosin concentration as RGB, with a small random gain for each stain."""
    concentrations = cv2.GaussianBlur(np.dstack([haematoxylin, eosin]).astype(np.float32), (0, 0), 0.7)
    density = cv2.transform(concentrations, -_STAINS * np.exp(rng.normal(0, 0.08, 2)).astype(np.float32))
    return np.asarray(cv2.convertScaleAbs(cv2.exp(density), alpha=244), np.uint8)


def _sample_points(region: NDArray[np.bool_], per_mm2: float, rng: np.random.Generator) -> NDArray[np.float64]:
    """Sample points in ``region``, in pixels, from a jittered grid, so that dense points do not overlap."""
    step = 1000 / np.sqrt(per_mm2) / MPP
    x, y = np.meshgrid(*[np.arange(-step, len(region) + step, step)] * 2)
    x[::2] += step / 2
    points = np.column_stack([x.ravel(), y.ravel()]) + rng.uniform(0, step, 2)
    points += rng.uniform(-1, 1, points.shape) * max(step / 2 - 9, 2)
    points = points[((points >= 0) & (points < len(region))).all(axis=1)]
    return np.asarray(points[region[points[:, 1].astype(int), points[:, 0].astype(int)]])


def _draw_ellipses(
    canvas: Float32Array, points_px: NDArray[np.float64], axes_um: NDArray[np.float64], angles: np.ndarray, value: float
) -> None:
    centres, axes = np.rint((points_px - 0.5) * 8).astype(int).tolist(), np.rint(axes_um / MPP * 8).astype(int).tolist()
    for centre, size, angle in zip(centres, axes, angles.tolist(), strict=True):
        cv2.ellipse(canvas, centre, size, angle, 0, 360, (value,), cv2.FILLED, shift=3)


def generate_section(side_um: float, morphology: Morphology, rng: np.random.Generator) -> SyntheticSection:
    """Generate a square section with sides of ``side_um``."""
    side = round(side_um / MPP)
    axis = np.linspace(-1, 1, side, dtype=np.float32) ** 4
    tissue = axis[:, None] + axis + 0.07 * generate_noise(side, (150, 150), rng) < 0.7
    nests = generate_noise(side, (130, 130), rng) + 0.15 * generate_noise(side, (30, 30), rng)
    tumor = tissue & (nests > np.quantile(nests[::8, ::8][tissue[::8, ::8]], 1 - morphology.tumor_share))
    stroma = tissue & ~tumor

    # Stromal fibres are horizontal, and displaced by a smooth random field.
    columns, rows = np.meshgrid(*[np.arange(side, dtype=np.float32)] * 2)
    waves = 22 * generate_noise(side, (90, 70), rng) + 2 * generate_noise(side, (20, 12), rng)
    fibres = cv2.remap(
        generate_noise(side, (1.6, 16), rng), columns, rows + waves, cv2.INTER_LINEAR, None, cv2.BORDER_REFLECT
    )
    grain, mottle = generate_noise(side, (0.9, 0.9), rng), generate_noise(side, (4, 4), rng)
    eosin = np.where(tumor, 0.52 + 0.07 * mottle + 0.05 * grain, np.maximum(0.5 + 0.22 * fibres + 0.03 * grain, 0.04))
    haematoxylin = np.where(tumor, 0.42 + 0.05 * mottle + 0.04 * grain, 0.2 * eosin)

    lymphocytes = np.concatenate(
        [
            _sample_points(tumor, morphology.lymphocytes_per_mm2, rng),
            _sample_points(stroma, morphology.stromal_lymphocytes_per_mm2, rng),
        ]
    )
    tumor_cells, fibroblasts = (
        points[KDTree(lymphocytes).query(points)[0] * MPP > 8.5]
        for points in (_sample_points(tumor, 4800, rng), _sample_points(stroma, 1100, rng))
    )
    chromatin = np.zeros((side, side), np.float32)
    radius = morphology.nuclear_radius_um * np.exp(rng.normal(0, 0.11, (len(tumor_cells), 1)))
    axes = radius * rng.uniform([1, 0.75], [1.3, 1], (len(tumor_cells), 2))
    angles = rng.uniform(0, 180, len(tumor_cells))
    _draw_ellipses(chromatin, tumor_cells, axes, angles, 1.0)
    _draw_ellipses(chromatin, tumor_cells, axes - 0.8, angles, 0.55)
    _draw_ellipses(chromatin, tumor_cells + rng.normal(0, 1.5, tumor_cells.shape), axes * 0.2, angles, 1.2)
    slope = np.gradient(waves, axis=1)[fibroblasts[:, 1].astype(int), fibroblasts[:, 0].astype(int)]
    _draw_ellipses(
        chromatin, fibroblasts, rng.uniform([5, 1.3], [8, 2], fibroblasts.shape), -np.degrees(np.arctan(slope)), 1.15
    )
    axes, angles = rng.uniform(2.4, 3, lymphocytes.shape), np.zeros(len(lymphocytes))
    _draw_ellipses(eosin, lymphocytes, axes + 1.1, angles, 0.25)
    _draw_ellipses(haematoxylin, lymphocytes, axes + 1.1, angles, 0.2)
    _draw_ellipses(chromatin, lymphocytes, axes, angles, 1.75)

    rgb = render_stains((haematoxylin + chromatin * (1 + 0.2 * grain)) * tissue, eosin * tissue, rng)
    points_by_type = {"tumor": tumor_cells, "lymphocyte": lymphocytes, "fibroblast": fibroblasts}
    cells = pl.concat(
        pl.DataFrame({"x_um": points_px[:, 0] * MPP, "y_um": points_px[:, 1] * MPP}).with_columns(
            cell_type=pl.lit(name)
        )
        for name, points_px in points_by_type.items()
    )
    return SyntheticSection(rgb, tumor, cells)
