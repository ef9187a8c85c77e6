"""Sample augmented batches and their targets from weighted pools of examples, on the training device.

Random numbers come from torch's global generator, which the trainer seeds before each step.
"""

import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from histoatlas_core.segmentation.networks.model_card import ModelCard
from histoatlas_core.segmentation.nuclei.outlines import DIRECTIONS, TRACED_VERTICES
from histoatlas_core.training.augmentation import Augmenter, compute_mean_density
from histoatlas_core.training.examples import Example
from histoatlas_core.training.image_store import Crops, ImageStore, sample_normal, sample_uniform

type Pools = Sequence[tuple[float, list[Example]]]

_CENTRE_SIGMA_UM, _SITE_RADIUS_UM = 1.7, 1.3
_CELLS_PER_SITE = 12
_ZOOM, _ZOOM_PROBABILITY = 1.4, 0.2
_MIXING_PROBABILITY = 0.7


class TissueBatch(NamedTuple):
    """Where ``is_mixed`` is set, image ``i`` of ``rgb`` shows crop ``i - 1``. The other fields are not mixed."""

    rgb: Tensor
    """(batch, y, x, 3) uint8, augmented and mixed."""
    source_rgb: Tensor
    """The crops in their original colours, for a teacher."""
    labels: Tensor
    """(batch, rows, columns) bit masks of the allowed classes, at the output stride."""
    minimum_shares: Tensor
    """(batch, classes) lower bounds on the share of each class in the crop's tissue."""
    is_mixed: Tensor


class NucleusBatch(NamedTuple):
    rgb: Tensor
    source_rgb: Tensor
    centre_scores: Tensor
    """(batch, rows, columns) targets; negative where nuclei were not labelled."""
    site_indices: Tensor
    """(batch, sites) flat indices of the output cells nearest to a nucleus's centre."""
    types: Tensor
    """(batch, sites) bit masks of the allowed types; 0 for an untyped nucleus or an unused site."""
    radii_um: Tensor
    """(batch, sites, RAYS); infinite where there is no outline."""
    allowed_types: Tensor
    """(batch,) bit masks of the types that an image can contain; 0 if unrestricted."""


def mix_with_previous(values: Tensor, is_mixed: Tensor) -> Tensor:
    """Replace the (batch, rows, columns, channels) ``values`` under a mask of any resolution by the previous item's."""
    mask = functional.interpolate(is_mixed[:, None].float(), values.shape[1:3], mode="bilinear")[:, 0, ..., None]
    return torch.where(mask > 0.5, values.roll(1, 0), values)


def _to_uint8_images(rgb: Tensor) -> Tensor:
    return rgb.round().to(torch.uint8).permute(0, 2, 3, 1).contiguous()


class Sampler[Batch: (TissueBatch, NucleusBatch)](ABC):
    """Selects a pool by its weight, then an example in proportion to its area."""

    max_log_scale: float
    max_blur_px: float

    def __init__(self, pools: Pools, card: ModelCard, crop_px: int, device: torch.device) -> None:
        self.card, self.crop_px, self.device = card, crop_px, device
        self.examples = [example for _, pool in pools for example in pool]
        areas = [np.array([example.rgb.size for example in pool], float) for _, pool in pools]
        weights = np.concatenate([weight * area / area.sum() for (weight, _), area in zip(pools, areas, strict=True)])
        self._cumulative_weights = self._to_tensor(np.cumsum(weights / weights.sum())[:-1])
        images_by_patient = defaultdict(list)
        for example in self.examples:
            images_by_patient[example.patient].append(example.rgb)
        densities = {patient: compute_mean_density(images) for patient, images in images_by_patient.items()}
        self._mean_densities = self._to_tensor([densities[example.patient] for example in self.examples])
        images = [example.rgb for example in self.examples]
        self._store = ImageStore(images, self._build_pixel_codes(), self.max_log_scale, device)
        self._augmenter = Augmenter(self.max_blur_px, device)

    @abstractmethod
    def _build_pixel_codes(self) -> list[np.ndarray]:
        """Return an integer array of each example's height and width, from which its targets are derived."""

    @abstractmethod
    def sample_batch(self, size: int) -> Batch: ...

    def _to_tensor(self, values: object, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.from_numpy(np.array(values)).to(self.device, dtype)

    def _sample_image_indices(self, size: int) -> Tensor:
        return torch.searchsorted(self._cumulative_weights, torch.rand(size, device=self.device))

    def _read_images(self, crops: Crops) -> tuple[Tensor, Tensor]:
        """Return the crops with and without colour and scanner augmentation."""
        source = self._store.read_pixels(crops)
        restained = self._augmenter.augment_stain(source, self._mean_densities[crops.image_indices])
        return _to_uint8_images(self._augmenter.augment_scanner(restained)), _to_uint8_images(source)


class TissueSampler(Sampler[TissueBatch]):
    """Pastes parts of each even crop into the next, because few labelled sets show the borders between classes."""

    max_log_scale, max_blur_px = 0.28, 1.3

    def __init__(self, pools: Pools, card: ModelCard, crop_px: int, device: torch.device) -> None:
        super().__init__(pools, card, crop_px, device)
        self._minimum_shares = self._to_tensor(
            [[example.minimum_shares.get(name, 0) for name in card.classes] for example in self.examples]
        )

    def _build_pixel_codes(self) -> list[np.ndarray]:
        return [np.asarray(example.tissue).view(np.int16) for example in self.examples]

    def sample_batch(self, size: int) -> TissueBatch:
        crops = self._store.sample_crops(self._sample_image_indices(size), self.crop_px)
        rgb, source_rgb = self._read_images(crops)
        labels, _ = self._store.read_codes(crops, self.card.architecture.output_stride)
        noise = functional.interpolate(sample_normal(rgb, size, 1, 3, 3), labels.shape[1:], mode="bicubic")[:, 0]
        is_mixed = (noise > 0.2) & (sample_uniform(rgb, size, 1, 1) < _MIXING_PROBABILITY)
        is_mixed[::2].fill_(False)
        shares = self._minimum_shares[crops.image_indices]
        return TissueBatch(mix_with_previous(rgb, is_mixed), source_rgb, labels, shares, is_mixed)


def _map_nearest_nuclei(example: Example, first_row: int) -> np.ndarray:
    """Return the row of the nearest nucleus for each pixel, counting from ``first_row``; 0 if the image has none."""
    height, width = example.rgb.shape[:2]
    rows = np.zeros((height, width), np.int32)
    if example.centres_px is None or not len(example.centres_px):
        return rows
    x, y = example.centres_px.astype(int).clip(0, [width - 1, height - 1]).T
    rows[y, x] = first_row + np.arange(len(x))
    # OpenCV numbers the zero pixels from 1 in raster order, which is the order of boolean indexing.
    _, nearest = cv2.distanceTransformWithLabels(
        (rows == 0).view(np.uint8), cv2.DIST_L2, 5, labelType=cv2.DIST_LABEL_PIXEL
    )
    return np.asarray(rows[rows > 0][nearest - 1])


def cast_rays(vertices: Tensor, directions: Tensor) -> Tensor:
    """Return the distance from the origin to (..., vertices, 2) polygons along (rays, 2) directions; inf for a miss."""
    x, y = vertices[..., None].unbind(-2)
    edge_x, edge_y = x.roll(-1, -2) - x, y.roll(-1, -2) - y
    ray_x, ray_y = directions.unbind(-1)
    determinant = edge_y * ray_x - edge_x * ray_y
    edge_fraction, distance = (x * ray_y - y * ray_x) / determinant, (x * edge_y - y * edge_x) / determinant
    intersects = ((edge_fraction - 0.5).abs() <= 0.5001) & (distance > 0)
    return torch.where(intersects, distance, math.inf).amin(-2)


class NucleusSampler(Sampler[NucleusBatch]):
    """Keeps all nuclei in one table, whose row 0 is a placeholder far outside every image."""

    max_log_scale, max_blur_px = 0.2, 2.0

    def __init__(self, pools: Pools, card: ModelCard, crop_px: int, device: torch.device) -> None:
        super().__init__(pools, card, crop_px, device)
        centres, types = [np.full((1, 2), -1e4)], [np.zeros(1, np.uint16)]
        outlines = [np.full((1, TRACED_VERTICES, 2), np.nan)]
        for example in self.examples:
            if example.centres_px is not None and example.types is not None:
                centres.append(example.centres_px)
                types.append(example.types)
                missing = np.full((len(example.types), TRACED_VERTICES, 2), np.nan)
                outlines.append(missing if example.outlines_px is None else example.outlines_px)
        self._centres, self._outlines = (self._to_tensor(np.concatenate(part)) for part in (centres, outlines))
        self._types = self._to_tensor(np.concatenate(types), torch.long)
        self._directions = self._to_tensor(DIRECTIONS)
        self._is_labelled = self._to_tensor([each.centres_px is not None for each in self.examples], torch.bool)
        self._has_outlines = self._to_tensor([each.outlines_px is not None for each in self.examples], torch.bool)
        self._allowed_types = self._to_tensor([each.allowed_types for each in self.examples], torch.long)

    def _build_pixel_codes(self) -> list[np.ndarray]:
        counts = [0 if example.centres_px is None else len(example.centres_px) for example in self.examples]
        return [_map_nearest_nuclei(*pair) for pair in zip(self.examples, np.cumsum([1, *counts[:-1]]), strict=True)]

    def sample_batch(self, size: int) -> NucleusBatch:
        image_indices = self._sample_image_indices(size)
        # The outlined sets hold few large nuclei, so some crops are magnified. Size predicts type: these are untyped.
        is_zoomed = (self._has_outlines[image_indices] & (sample_uniform(self._types, size) < _ZOOM_PROBABILITY))[
            :, None
        ]
        crops = self._store.sample_crops(image_indices, self.crop_px, torch.where(is_zoomed, _ZOOM, 1.0))
        rows, positions = self._store.read_codes(crops, self.card.architecture.output_stride)
        is_inside = ((positions >= 0) & (positions < self._store.sizes[image_indices][:, None, None])).all(-1)
        distances_um = crops.to_crop_offsets(self._centres[rows] - positions).norm(dim=-1) * self.card.mpp
        centre_scores = (-0.5 * (distances_um / _CENTRE_SIGMA_UM) ** 2).exp()

        candidates = torch.where(is_inside, distances_um, math.inf).flatten(1)
        site_distances, site_indices = candidates.topk(candidates.shape[1] // _CELLS_PER_SITE, largest=False)
        site_rows = torch.where(site_distances < _SITE_RADIUS_UM, rows.flatten(1).gather(1, site_indices), 0)
        origins = positions.flatten(1, 2).take_along_dim(site_indices[..., None], dim=1)
        vertices_um = crops.to_crop_offsets(self._outlines[site_rows] - origins[:, :, None]) * self.card.mpp
        return NucleusBatch(
            *self._read_images(crops),
            torch.where(is_inside & self._is_labelled[image_indices].view(-1, 1, 1), centre_scores, -1.0),
            site_indices,
            torch.where(is_zoomed, 0, self._types[site_rows]),
            cast_rays(vertices_um, self._directions),
            self._allowed_types[image_indices],
        )
