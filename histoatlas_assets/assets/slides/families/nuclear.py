"""The nuclear family: the size, shape, colour and spacing of nuclei, and the cohort's histogram bins for them."""

import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from histoatlas_assets.assets.external_inputs import SLIDE_FILES
from histoatlas_assets.assets.slides.cells import cells
from histoatlas_assets.assets.slides.families.family import FeatureFamily, build_disabled_reason_getter
from histoatlas_assets.assets.slides.model_provenance import save_unreadable_mask
from histoatlas_assets.assets.slides.slide_qc import get_qc_exclusion, load_qc_mask, open_image, slide_qc
from histoatlas_assets.assets.slides.tissue_mask import tissue_mask
from histoatlas_assets.incremental.definition import SLIDES, AssetContext, AssetOutput, incremental_asset
from histoatlas_assets.results.paths import ResultPaths, SlidePaths
from histoatlas_core.array_types import Float64Array
from histoatlas_core.features.nuclear import BINS, MEASURES, NUCLEAR, color, distributions
from histoatlas_core.features.nuclear.distributions import BINNED_FEATURES
from histoatlas_core.features.nuclear.spacing import measure_spacing
from histoatlas_core.imaging.tiles import sample_lattice
from histoatlas_core.labels import Surface


def _scan_cells(context: AssetContext) -> pl.LazyFrame:
    return pl.scan_parquet(context.slide_paths.cells, glob=False, row_index_name="row")


def _measure_colors(
    context: AssetContext, outputs: SlidePaths, nuclei: pl.DataFrame
) -> tuple[pl.DataFrame, dict[str, Any]]:
    """Return the colours of a sample of ``nuclei`` by ``row``, and measures: the ``stains``, or ``no_color``."""
    no_colors = pl.DataFrame(schema={"row": nuclei["row"].dtype} | dict.fromkeys(color.COLORS, pl.Float64))
    surface = load_qc_mask(context) if context.slide.has_image else None
    if surface is None:
        return no_colors, {"no_color": "the slide has no image"}
    points, usable = nuclei["x_um", "y_um"].to_numpy(), surface == Surface.tissue
    sample = color.sample_fields(points, surface.shape, context.inputs["color_share"])
    is_sampled = (sample.field_indices >= 0) & sample_lattice(usable, *points.T)
    sampled = nuclei.select("row", field=sample.field_indices).filter(is_sampled)
    outlined = (
        _scan_cells(context)
        .select("row", "x_um", "y_um", "outline")
        .filter(pl.col("row").is_in(sampled["row"].implode()), pl.col("outline").is_not_null())
        .collect(engine="streaming")
        .join(sampled, "row", validate="1:1", maintain_order="left")
    )
    if outlined.is_empty():
        return no_colors, {"no_color": "no nucleus on usable tissue has an outline"}
    with open_image(context) as slide:
        stains = color.estimate_slide_stains(slide, usable, sample.fields, context.study.threads)
        if not stains:
            return no_colors, {"no_color": "haematoxylin and eosin could not be told apart"}
        colors = color.measure_mean_colors(slide, stains, sample.fields, outlined, context.study.threads)
    save_unreadable_mask(context, outputs, slide)
    if slide.unreadable_mask.any():
        unreadable_rows = nuclei["row"].filter(sample_lattice(slide.unreadable_mask, *points.T))
        colors = colors.filter(~pl.col("row").is_in(unreadable_rows.implode()))
    return colors, {"stains": {name: values.tolist() for name, values in stains._asdict().items()}}


def _compute_moments(values: pl.DataFrame, no_color_reason: str | None) -> dict[str, Any]:
    """Return the ``moments`` of each measure that has enough nuclei, and why the others are ``unmeasured``."""
    moments: dict[str, float | None] = {}
    null_reasons = {}
    for name in MEASURES:
        if values[name].count() >= distributions.MIN_NUCLEI:
            moments |= distributions.compute_moments(values[name])
        elif no_color_reason and name in color.COLORS:
            null_reasons[name] = no_color_reason
        else:
            null_reasons[name] = f"under {distributions.MIN_NUCLEI} nuclei have a value of {name}"
    return {"moments": moments, "unmeasured": null_reasons}


@incremental_asset(
    partitions=SLIDES,
    deps=[slide_qc, tissue_mask, cells],
    external_inputs=[SLIDE_FILES],
    group_name="slides",
    kinds={"numpy", "parquet"},
    code_version=1,
    fingerprint_inputs=lambda context: context.settings.nuclear.model_dump(mode="json"),
    get_disabled_reason=build_disabled_reason_getter("nuclear"),
    skip_if=get_qc_exclusion,
    columns={"row": "The nucleus's row in cells.parquet, from 0"}
    | {name: f"{text[0].upper()}{text[1:]} ({unit})" for name, (unit, text) in MEASURES.items()},
)
def nuclear(context: AssetContext, output_directory: Path) -> AssetOutput:
    """One row is a nucleus, with its size, shape, normalised colour and distances to its neighbours."""
    outputs = SlidePaths.create_directory(output_directory, context.key)
    nuclei = (
        _scan_cells(context)
        .filter(pl.col("cell_type").is_in(context.inputs["cell_types"]))
        .select("row", "x_um", "y_um", "area_um2", "eccentricity")
        .collect()
    )
    colors, color_measures = _measure_colors(context, outputs, nuclei)
    spacing = measure_spacing(nuclei["x_um", "y_um"].to_numpy(), context.inputs["max_gap_um"], context.study.threads)
    values = (
        pl.concat([nuclei.select("row"), distributions.compute_shape_measures(nuclei), spacing], how="horizontal")
        .join(colors, "row", "left", validate="1:1", maintain_order="left")
        .select("row", pl.col(*MEASURES).cast(pl.Float32))
    )
    values.write_parquet(outputs.nuclear_values)
    np.savez_compressed(outputs.nuclear_histograms, counts=distributions.count_values(values))
    counts = {"n_nuclei": values.height, "n_with_color": values["rMean"].count()}
    moments = _compute_moments(values, color_measures.get("no_color"))
    return AssetOutput(outputs.list_outputs(), counts | color_measures | moments)


def _load_histograms(context: AssetContext, key: str) -> NDArray[np.uint32]:
    with np.load(context.paths.get_slide_paths(key).nuclear_histograms) as archive:
        return np.asarray(archive["counts"])


def fit_nuclear_bins(
    context: AssetContext, keys: Iterable[str | None], membership: NDArray[np.bool_]
) -> list[Float64Array]:
    """Fit bins to several subsets of the slides ``keys``, reading each once. ``membership`` is (subsets, slides)."""
    pooled_histograms = np.zeros((len(membership), *distributions.VALUE_COUNTS_SHAPE))
    for key, in_subset in zip(keys, membership.T, strict=True):
        if key and in_subset.any():
            frequencies = distributions.normalize_counts(_load_histograms(context, key))
            for subset_index in np.flatnonzero(in_subset):
                pooled_histograms[subset_index] += frequencies
    return [distributions.fit_bins(histograms) for histograms in pooled_histograms]


def compute_rebinned_features(
    context: AssetContext, keys: pl.Series, features: pl.DataFrame, bins: Sequence[Float64Array]
) -> list[Float64Array]:
    """Return ``features`` as one matrix for each set of ``bins``, with the binned features recomputed in those bins."""
    matrices, centers = np.array([features.to_numpy()] * len(bins)), np.array(bins)
    binned_indices = [index for index, name in enumerate(BINNED_FEATURES) if name in features]
    column_indices = [features.get_column_index(BINNED_FEATURES[index]) for index in binned_indices]
    for row_index, key in keys.to_frame().with_row_index().drop_nulls().iter_rows():
        binned = distributions.compute_binned_features(_load_histograms(context, key), centers)
        matrices[:, row_index, column_indices] = binned[:, binned_indices]
    return list(matrices)


@incremental_asset(
    fan_in_deps=[nuclear],
    group_name="cohort",
    kinds={"numpy", "parquet"},
    code_version=1,
    get_disabled_reason=build_disabled_reason_getter("nuclear"),
    columns={
        "measure": "The nuclear measure",
        "bin": "From 1, low to high",
        "centre": "A nucleus is counted in the bin with the nearest centre",
    },
)
def nuclear_bins(context: AssetContext, output_directory: Path) -> AssetOutput:
    """One row is a bin of a nuclear measure, fitted by k-means to the nuclei of all slides."""
    keys = [slide.key for slide in context.list_upstream(nuclear) if slide.record]
    (centers,) = fit_nuclear_bins(context, keys, np.ones((1, len(keys)), bool))
    table = pl.DataFrame(
        {
            "measure": np.repeat(list(MEASURES), BINS),
            "bin": np.tile(np.arange(BINS) + 1, len(MEASURES)),
            "centre": pl.Series(centers.ravel(), nan_to_null=True),
        }
    )
    outputs = ResultPaths(output_directory)
    table.write_parquet(outputs.nuclear_bins)
    measures = {"slides": len(keys), "centres": table["centre"].to_list()}
    return AssetOutput(outputs.to_relative_paths(outputs.nuclear_bins), measures)


def _read_feature_values(context: AssetContext, slide: AssetContext) -> Mapping[str, Any]:
    centers = np.array(context.get_upstream(nuclear_bins).measures["centres"], float).reshape(-1, BINS)
    binned = distributions.compute_binned_features(_load_histograms(context, slide.key), centers).tolist()
    values = slide.measures["moments"] | {
        name: value for name, value in zip(BINNED_FEATURES, binned, strict=True) if not math.isnan(value)
    }
    reasons_by_measure = slide.measures["unmeasured"]
    null_reasons = {
        feature.name: reasons_by_measure.get(feature.name.partition("_")[0], "every nucleus has the same value")
        for feature in NUCLEAR
        if values.get(feature.name) is None
    }
    return {"values": values, "null_reasons": null_reasons}


FAMILY = FeatureFamily("nuclear", NUCLEAR, nuclear, (nuclear_bins,), _read_feature_values)
