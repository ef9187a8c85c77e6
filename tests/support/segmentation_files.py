"""The same three nuclei in the output format of each segmentation program."""

import json

import numpy as np

from tests.support.in_process_runner import update_results

CORNERS = np.array([(-1, -1), (1, -1), (1, 1), (-1, 1)])
CENTRES = np.array([(100, 300), (700, 140), (520, 460)])
OUTLINES = CENTRES[:, None] + CORNERS * np.array([(12, 6), (8, 8), (4, 16)])[:, None]
"""Rectangles, in pixels of level 0."""
TYPES = ["tumor", "lymphocyte", "fibroblast"]
NAMES = ["Neoplastic", "Inflammatory", "Connective"]


def build_polygon(outline):
    points = np.asarray(outline).tolist()
    return {"type": "Polygon", "coordinates": [points + points[:1]]}


def build_box(left, top, right, bottom):
    return build_polygon([(left, top), (right, top), (right, bottom), (left, bottom)])


def build_feature(geometry, name=None, kind="annotation", **members):
    classification = {"classification": {"name": name, "color": [0, 0, 0]}} if name else {}
    return {"type": "Feature", "geometry": geometry, "properties": {"objectType": kind, **classification}, **members}


def build_feature_collection(*features):
    return {"type": "FeatureCollection", "features": list(features)}


def build_cellvit_document(downsample=1):
    return [
        {"bbox": [[0, 0], [1, 1]], "centroid": points.mean(0).tolist(), "contour": points.tolist(), "type": number}
        for number, points in enumerate(OUTLINES / downsample, start=1)
    ]


def build_hovernet_document(mag=None, downsample=1):
    return {"mag": mag, "nuc": {str(number): cell for number, cell in enumerate(build_cellvit_document(downsample))}}


def build_histoplus_document(level, downsample):
    tiles = []
    for points, name in zip(OUTLINES / downsample, ["Cancer cell", "Lymphocytes", "Fibroblasts"], strict=True):
        column, row = (points.mean(0) // 112).tolist()
        local = points - (column * 112, row * 112)
        mask = {"cell_type": name, "confidence": 0.5, "coordinates": local.tolist(), "centroid": local.mean(0).tolist()}
        tiles.append({"level": level, "x": column, "y": row, "width": 112, "height": 112, "masks": [mask]})
    return {"model_name": "any", "inference_mpp": 0.125, "cell_masks": tiles}


def write_json(path, document):
    path.write_text(json.dumps(document), encoding="utf-8")
    return path


def materialize_in_process(root, *results):
    """Update the named results with the product's runner, without Dagster, and return the final plan."""
    return update_results(root, results)
