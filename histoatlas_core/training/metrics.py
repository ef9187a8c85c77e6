"""Score a model on labelled examples."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import Any

import numpy as np
import polars as pl
import shapely
from numpy.typing import NDArray
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist

from histoatlas_core.array_types import FloatArray, UInt8Array
from histoatlas_core.labels import CELL_TYPES, LATTICE_UM, Tissue
from histoatlas_core.segmentation.interface import NucleusModel, Segmenter, TissueModel
from histoatlas_core.segmentation.nuclei.outlines import measure_polygons
from histoatlas_core.segmentation.out_of_domain import ScoresNovelty, mask_out_of_domain
from histoatlas_core.segmentation.stain_scaling import RequiresStainScaling, build_stain_scaler
from histoatlas_core.training.examples import Example

MATCH_UM = 3.0
_MIN_SHARE = 0.02
_MIN_IMAGES_TO_RANK = 5


def match_points(found: FloatArray, true: FloatArray, radius: float) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Return the largest one-to-one matching within ``radius``, as indices into each array."""
    distance = cdist(found, true)
    rows, columns = linear_sum_assignment(np.where(distance <= radius, distance, 1e6))
    close = distance[rows, columns] <= radius
    return rows[close], columns[close]


def _scale_stain(model: Segmenter[Any], rgb: UInt8Array) -> UInt8Array:
    """Treat each image as a slide of its own."""
    return build_stain_scaler([rgb])(rgb) if isinstance(model, RequiresStainScaling) else rgb


def _predict_tissue(segmenter: TissueModel, rgb: UInt8Array) -> UInt8Array:
    """Return the tissue codes. Tissue on which the model abstains is ``junk``, so it is never counted as found."""
    if isinstance(segmenter, ScoresNovelty):
        return mask_out_of_domain(segmenter.segment_with_novelty(_scale_stain(segmenter, rgb))).codes
    return segmenter(_scale_stain(segmenter, rgb))


def compute_matched_ious(found: FloatArray, true: FloatArray) -> FloatArray:
    """Return the IoU of each one-to-one pair of (n, vertices, 2) outlines whose IoU is over 0.5."""
    predicted, expected = (
        shapely.make_valid(shapely.polygons(each[np.isfinite(each).all(axis=(1, 2))])) for each in (found, true)
    )
    first, second = shapely.STRtree(expected).query(predicted, "intersects")
    intersections = shapely.area(shapely.intersection(predicted[first], expected[second]))
    iou = intersections / (shapely.area(predicted[first]) + shapely.area(expected[second]) - intersections)
    pairs = pl.DataFrame({"first": first, "second": second, "iou": iou}).filter(pl.col("iou") > 0.5).sort("iou")
    return pairs.unique("first", keep="last").unique("second", keep="last")["iou"].to_numpy()


def score_nuclei(detector: NucleusModel, examples: Sequence[Example], complete: bool = True) -> dict[str, float]:
    """Compute detection F1, F1 by type (position and type must both be right) and panoptic quality.

    PQ is the mean over images. In a set that is not ``complete`` only some nuclei are labelled, so detections that
    match none are not counted as false positives.
    """
    bits = np.array([1 << detector.classes.index(name) if name in detector.classes else 0 for name in CELL_TYPES])
    found, true, pairs, found_areas, true_areas, qualities = [], [], [], [], [], []
    for example in examples:
        assert example.centres_px is not None
        assert example.types is not None
        nuclei = detector(_scale_stain(detector, example.rgb))
        shapes = measure_polygons(nuclei.outline_um)
        rows, columns = match_points(nuclei.anchor_um + shapes.centroid, example.centres_px * detector.mpp, MATCH_UM)
        found.append(bits[nuclei.cell_type if complete else nuclei.cell_type[rows]])
        true.append(example.types)
        pairs.append(np.stack([bits[nuclei.cell_type[rows]], example.types[columns]]))
        if complete and example.outlines_px is not None:
            found_areas.append(shapes.area)
            true_areas.append(measure_polygons(example.outlines_px * detector.mpp).area)
            overlaps = compute_matched_ious(
                nuclei.anchor_um[:, None] + nuclei.outline_um, example.outlines_px * detector.mpp
            )
            qualities.append(2 * overlaps.sum() / max(len(found[-1]) + len(true[-1]), 1))
    all_found, all_true, paired = np.concatenate(found), np.concatenate(true), np.concatenate(pairs, axis=1)
    if not len(all_true):
        return {}
    scores = (
        {"detection_f1": 2 * paired.shape[1] / (len(all_found) + len(all_true))}
        if complete
        else {"detection_recall": paired.shape[1] / len(all_true)}
    )
    by_type = {}
    for index, name in enumerate(detector.classes):
        if count := (all_true == 1 << index).sum():
            true_positives = (paired == 1 << index).all(axis=0).sum()
            by_type[f"{name}_f1"] = float(2 * true_positives / (count + (all_found == 1 << index).sum()))
    scores |= by_type
    if len(by_type) > 1:
        scores["type_f1_mean"] = fmean(by_type.values())
    if complete and "lymphocyte_f1" in by_type and len(examples) >= _MIN_IMAGES_TO_RANK:
        counts = ([(types == bits[CELL_TYPES.index("lymphocyte")]).sum() for types in each] for each in (found, true))
        scores["lymphocyte_count_spearman"] = float(
            pl.select(pl.corr(*map(pl.Series, counts), method="spearman")).item()
        )
    if true_areas:
        scores["pq"] = float(np.mean(qualities))
    if sum(map(len, found_areas)):
        scores["area_ratio"] = float(np.median(np.concatenate(found_areas)) / np.nanmedian(np.concatenate(true_areas)))
    return {name: value for name, value in scores.items() if np.isfinite(value)}


def score_tissue(segmenter: TissueModel, examples: Sequence[Example]) -> dict[str, float]:
    """Compute the IoU of each class that is labelled alone. Any class that a partial label allows is right.

    TILs count as stroma, as they do in the features. Pixels labelled whitespace count only towards its own IoU, as in
    the WSSS4LUAD challenge. Where each image has one label, ``tile_accuracy`` is how often it is the commonest class.
    """
    stride = round(LATTICE_UM / segmenter.mpp)
    bits = np.array([1 << segmenter.classes.index(c.name) if c.name in segmenter.classes else 0 for c in Tissue])
    found_parts, true_parts, tile_matches = [], [], []
    for example in examples:
        assert example.tissue is not None
        (height, width), codes = example.tissue.shape, _predict_tissue(segmenter, example.rgb)
        found_parts.append(bits[codes].repeat(stride, 0).repeat(stride, 1)[:height, :width].ravel())
        true_parts.append(example.tissue.ravel().astype(int))
        if (label := example.tissue.max()) == example.tissue.min():
            tile_matches.append(bool(label & bits[np.bincount(codes.ravel()).argmax()]))
    found, true = (
        np.where(labels & bits[Tissue.tils], labels & ~bits[Tissue.tils] | bits[Tissue.stroma], labels)
        for labels in (np.concatenate(found_parts), np.concatenate(true_parts))
    )
    found, true = found[true > 0], true[true > 0]
    scored_classes = [name for name in segmenter.classes if (true == bits[Tissue[name]]).mean() > _MIN_SHARE]
    on_tissue = true != bits[Tissue.whitespace]
    true = np.where(found & true, found, true)
    scores = {}
    for name in scored_classes:
        predicted, expected = (
            (labels == bits[Tissue[name]]) & (on_tissue | (name == "whitespace")) for labels in (found, true)
        )
        scores[f"{name}_iou"] = float((predicted & expected).sum() / (predicted | expected).sum())
    return scores | ({"tile_accuracy": fmean(tile_matches)} if len(tile_matches) == len(examples) else {})


def score_class_shares(segmenter: TissueModel, examples: Sequence[Example]) -> dict[str, float]:
    """Score images that have one label each, by the share of their tissue that is assigned to a class.

    ``<class>_share_in_<stratum>`` is given for tumour in every stratum, and for each class that a stratum's label
    bounds from below. Strata that contain tumour are also scored by cancer type, which follows a colon.
    """
    totals: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(2))
    for example in examples:
        counts = np.bincount(_predict_tissue(segmenter, example.rgb).ravel(), minlength=len(Tissue))
        measures = {f"{name}_share_in_{example.stratum}": name for name in ("tumor", *example.minimum_shares)}
        if example.cancer_type and "tumor" in example.minimum_shares:
            measures[f"tumor_share_in_{example.stratum}:{example.cancer_type}"] = "tumor"
        for measure, name in measures.items():
            if name in segmenter.classes:
                totals[measure] += counts[Tissue[name]], counts.sum() - counts[Tissue.whitespace]
    return {measure: float(count / total) for measure, (count, total) in sorted(totals.items()) if total}
