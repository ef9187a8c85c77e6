"""An oracle HoVer network for testing the post-processing: its output maps are encoded in the input image."""

from pathlib import Path

import cv2
import numpy as np
import polars as pl
import torch
from scipy import ndimage

from histoatlas_assets.sources.models.published.catalog import MODELS_BY_FILE_NAME
from histoatlas_core.segmentation.networks.hover import HoverDetector
from histoatlas_core.segmentation.networks.window_runner import WindowNetwork, trim_margin

TYPES = MODELS_BY_FILE_NAME["model.pt"].class_names
_CONSEP_TYPES = {"other": 1, "inflammatory": 2, "healthy_epithelial": 3, "dysplastic_malignant_epithelial": 3}


def read_consep(directory: Path, name: str) -> tuple[np.ndarray, np.ndarray]:
    """Return a tile's label image, and an array that maps each label to its HoVer-Net type code."""
    labels = cv2.imread(str(directory / "instances" / f"{name}.png"), cv2.IMREAD_UNCHANGED).astype(np.int32)
    rows = pl.read_csv(directory / "nuclei.csv").filter(id=name)
    type_codes = np.zeros(max(labels.max(), rows["instance"].max()) + 1, np.uint8)
    type_codes[rows["instance"]] = rows["type"].replace_strict(_CONSEP_TYPES, default=4)
    return labels, type_codes


def encode_maps(labels: np.ndarray, type_codes: np.ndarray, blur_px: float = 0) -> np.ndarray:
    """Encode the type code in the red channel, and the horizontal and vertical maps in green and blue."""
    maps = np.zeros((*labels.shape, 2), np.float32)
    for label, box in enumerate(ndimage.find_objects(labels), start=1):
        if box:
            rows, columns = np.nonzero(labels[box] == label)
            offsets = np.column_stack([columns - columns.mean(), rows - rows.mean()])
            extent = np.where(offsets < 0, -offsets.min(axis=0), offsets.max(axis=0))
            maps[box][rows, columns] = offsets / np.maximum(extent, 0.5)
    maps = cv2.GaussianBlur(maps, (0, 0), blur_px) if blur_px else maps
    return np.dstack([type_codes[labels], np.rint(maps * 127 + 127)]).astype(np.uint8)


def decode_maps(rgb: torch.Tensor) -> tuple[torch.Tensor, ...]:
    types = torch.nn.functional.one_hot(rgb[:, 0].long(), 1 + len(TYPES)).permute(0, 3, 1, 2) * 10.0
    return torch.cat([types[:, :1], 10 - types[:, :1]], dim=1), rgb[:, 1:] / 127 - 1, types


def build_oracle_detector(mpp: float = 0.25, forward=decode_maps) -> HoverDetector:
    network = WindowNetwork(torch.nn.Identity(), lambda rgb: trim_margin(torch.cat(forward(rgb), dim=1), 46), 256, 164)
    return HoverDetector(network, mpp, TYPES)
