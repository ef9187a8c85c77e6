import numpy as np
import polars as pl
import pytest
import shapely
from scipy import stats
from scipy.spatial import Delaunay
from sklearn.cluster import KMeans

from histoatlas_core.features.nuclear import MEASURES, NUCLEAR, color
from histoatlas_core.features.nuclear.distributions import (
    BINNED_FEATURES,
    compute_binned_features,
    compute_moments,
    compute_shape_measures,
    count_values,
    fit_bins,
    normalize_counts,
)
from histoatlas_core.features.nuclear.spacing import measure_spacing
from histoatlas_core.imaging.stains.vahadane import normalize_stains
from histoatlas_core.imaging.synthetic import MPP, Morphology, generate_section
from histoatlas_core.segmentation.nuclei.cell_table import build_cell_table, extract_outlines
from histoatlas_core.segmentation.nuclei.outlines import DIRECTIONS
from tests.support.array_slide import ArraySlide


def build_nuclei(values):
    return pl.DataFrame(dict.fromkeys(MEASURES, values))


def test_feature_names_and_order_match_paper(shared_data):
    header = pl.read_csv(shared_data / "papers" / "tfe3" / "features.csv", n_rows=1).columns
    assert [feature.name for feature in NUCLEAR] == header[5:]


def test_shape_measures_recover_ellipse_axes():
    angles = np.linspace(0, 2 * np.pi, 400, endpoint=False)
    outline = np.column_stack([6 * np.cos(angles), 2 * np.sin(angles)]) @ [[0.6, 0.8], [-0.8, 0.6]]
    cells = build_cell_table(np.zeros((1, 2)), outline[None], np.zeros(1, np.uint8), np.ones(1))
    assert compute_shape_measures(cells).row(0) == pytest.approx((12 * np.pi, 12, 4, 3), rel=1e-3)


def test_moments_match_paper_definitions():
    values = np.random.default_rng(0).gamma(3, 2, 50)
    expected = values.mean(), values.std(ddof=1), stats.skew(values), stats.kurtosis(values) + 3
    assert list(compute_moments(pl.Series("area", values)).values()) == pytest.approx(expected)
    assert list(compute_moments(pl.Series("area", [0.1] * 20)).values()) == [pytest.approx(0.1), 0, None, None]


@pytest.mark.parametrize("tail", [0.2, 0.8])
def test_bins_match_k_means_and_histograms_use_nearest_centre(tail):
    values = np.random.default_rng(0).lognormal(3, tail, 2000).astype(np.float16).astype(float)
    counts = count_values(build_nuclei(values))
    centres = fit_bins(normalize_counts(counts))
    distances = np.abs(values[:, None] - centres[0])
    assert (np.diff(centres[0]) > 0).all()
    reference = KMeans(10, n_init=3, random_state=0).fit(values[:, None])
    assert (distances.min(axis=1) ** 2).sum() < 1.03 * reference.inertia_
    expected = np.bincount(distances.argmin(axis=1)) / len(values)
    actual = dict(zip(BINNED_FEATURES, compute_binned_features(counts, centres), strict=True))
    assert [actual[f"ratio_bin{bin_number}"] for bin_number in range(1, 11)] == pytest.approx(expected)
    assert actual["ratio_entropy"] == pytest.approx(stats.entropy(expected, base=2))


def test_histogram_is_nan_for_few_nuclei_and_single_bin_for_constant_values():
    few, equal = count_values(build_nuclei(np.arange(9.0))), count_values(build_nuclei(np.full(30, 5.0)))
    centres = fit_bins(normalize_counts(few) + normalize_counts(equal))
    assert np.isnan(compute_binned_features(few, centres)).all()
    assert compute_binned_features(equal, centres)[:10].tolist() == [1] + [0] * 9
    assert np.isnan(compute_binned_features(equal, fit_bins(normalize_counts(few)))).all()


def test_spacing_matches_delaunay_edges_for_any_block_size():
    points = np.random.default_rng(0).uniform(0, 800, (3000, 2))
    starts, neighbours = Delaunay(points).vertex_neighbor_vertices
    edges = [
        np.hypot(*(points[neighbours[a:b]] - point).T) for point, a, b in zip(points, starts, starts[1:], strict=False)
    ]
    expected = np.array([[lengths.mean(), lengths.max(), lengths.min()] for lengths in edges])
    assert measure_spacing(points, 1e9).to_numpy() == pytest.approx(expected, rel=1e-5)
    assert measure_spacing(points, 60, 2, block_nuclei=200).to_numpy() == pytest.approx(
        measure_spacing(points, 60).to_numpy(), nan_ok=True
    )


def test_spacing_ignores_edges_between_separate_fragments():
    piece = np.random.default_rng(0).uniform(0, 300, (300, 2))
    combined = measure_spacing(np.vstack([piece, piece + 2000, [[9000, 0]]]), 250)
    assert combined[:300].to_numpy() == pytest.approx(measure_spacing(piece, 250).to_numpy())
    assert combined.row(-1) == (None, None, None)
    for degenerate in (piece[:0], piece[:2], np.arange(20.0).reshape(10, 2), np.ones((5, 2))):
        assert measure_spacing(degenerate, 250)["distMean"].count() == 0


def test_colour_is_mean_of_normalised_pixels_in_outline():
    section = generate_section(192, Morphology(), np.random.default_rng(0))
    slide, points = ArraySlide(section.rgb, MPP), section.cells["x_um", "y_um"].to_numpy()
    cells = build_cell_table(
        points, np.tile(3.0 * DIRECTIONS, (len(points), 1, 1)), np.zeros(len(points), np.uint8), points[:, 0]
    )
    sample = color.sample_fields(points, slide.build_full_mask().shape, 0.1)
    stains = color.estimate_slide_stains(slide, slide.build_full_mask(), sample.fields, 1)
    actual = color.measure_mean_colors(
        slide, stains, sample.fields, cells.with_columns(field=sample.field_indices).with_row_index("row"), 1
    )
    normalised, (y, x) = normalize_stains(section.rgb, stains), (np.indices(section.rgb.shape[:2]) + 0.5) * MPP
    expected = [
        normalised[shapely.contains_xy(shapely.Polygon(outline), x, y)].mean(axis=0)
        for outline in extract_outlines(cells[::8])
    ]
    assert actual.height == len(points)
    assert np.abs(actual.sort("row")[::8, 1:].to_numpy() - expected).mean() < 1
    assert color.estimate_slide_stains(slide, ~slide.build_full_mask(), sample.fields, 1) is None


def test_large_slide_is_sampled_uniformly():
    points = np.vstack([np.random.default_rng(0).uniform(0, 8192, (60_000, 2)), [[-5, 5], [9000, 5]]])
    sample = color.sample_fields(points, (1024, 1024), 0.1)
    assert len(sample.fields) == pytest.approx(410, abs=8)
    is_sampled = sample.field_indices >= 0
    assert not is_sampled[-2:].any()
    assert np.histogram2d(*points[is_sampled].T, bins=2)[0] == pytest.approx(np.full((2, 2), 1500), rel=0.2)
    boxes = np.array(sample.fields)[sample.field_indices[is_sampled]] * 8
    assert ((points[is_sampled] >= boxes[:, :2]) & (points[is_sampled] < boxes[:, 2:])).all()
