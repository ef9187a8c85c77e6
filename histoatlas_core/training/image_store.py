"""Training images in one flat buffer on the device, and random affine crops of them.

Every tensor has a static shape and nothing synchronises with the host, so sampling can be captured in a CUDA graph.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from histoatlas_core.array_types import UInt8Array

_MAX_LOG_ANISOTROPY = 0.06
_FREE_ROTATION_PROBABILITY = 0.6


def sample_uniform(like: Tensor, *shape: int, low: float = 0, high: float = 1) -> Tensor:
    """Sample uniform values of ``shape`` on the device of ``like``."""
    return torch.rand(shape, device=like.device) * (high - low) + low


def sample_normal(like: Tensor, *shape: int) -> Tensor:
    """Sample standard normal values of ``shape`` on the device of ``like``."""
    return torch.randn(shape, device=like.device)


class Crops(NamedTuple):
    """The geometry of a batch of square crops. Coordinates are (x, y) from the corner of the first pixel."""

    image_indices: Tensor
    centres_px: Tensor
    """(batch, 2) source position of each crop's centre."""
    transforms: Tensor
    """(batch, 2, 2) linear maps from an offset in the crop to an offset in the source image."""
    side_px: int

    def compute_offsets(self, stride: int) -> Tensor:
        """Return the (batch, y, x, 2) source offset of the centre of each cell of ``stride`` pixels."""
        axis = (torch.arange(self.side_px // stride, device=self.transforms.device) + 0.5) * stride - self.side_px / 2
        x_step, y_step = self.transforms[:, None, None].unbind(-1)
        return axis[:, None] * x_step + axis[:, None, None] * y_step

    def to_crop_offsets(self, source_offsets: Tensor) -> Tensor:
        """Apply the inverse transforms to (batch, rows, columns, 2) offsets."""
        a, b, c, d = self.transforms.reshape(-1, 1, 1, 4).unbind(-1)
        x, y = source_offsets.unbind(-1)
        return torch.stack([d * x - b * y, a * y - c * x], dim=-1) / (a * d - b * c)[..., None]


class ImageStore:
    """RGB images of any size, each with one integer code per pixel. Images are mirrored beyond their edges."""

    def __init__(
        self, images: Sequence[UInt8Array], codes: Sequence[np.ndarray], max_log_scale: float, device: torch.device
    ) -> None:
        sizes = np.array([image.shape[1::-1] for image in images])
        self.max_log_scale = max_log_scale
        self.sizes = torch.from_numpy(sizes).to(device)
        self._starts = torch.from_numpy(np.cumsum([0, *sizes.prod(axis=1)])).to(device)
        self._pixels = torch.from_numpy(np.concatenate([image.reshape(-1, 3) for image in images])).to(device)
        self._codes = torch.from_numpy(np.concatenate([image_codes.ravel() for image_codes in codes])).to(device)

    def sample_crops(self, image_indices: Tensor, side_px: int, zoom: Tensor | float = 1.0) -> Crops:
        """Sample a flip, rotation, scale and position for each image. ``zoom`` (at least 1) magnifies the crops.

        An image that is barely larger than the crop is rotated by right angles only, to limit mirrored pixels.
        """
        count, sizes = len(image_indices), self.sizes[image_indices].float()
        log_scales = self.max_log_scale * sample_uniform(sizes, count, 1, low=-1)
        scales = (log_scales + _MAX_LOG_ANISOTROPY * sample_uniform(sizes, count, 2, low=-1)).exp() / zoom
        quarter_turns = sample_uniform(sizes, count, high=4)
        rotates_freely = (sizes.amin(1) > 1.3 * side_px) & (sample_uniform(sizes, count) < _FREE_ROTATION_PROBABILITY)
        angles = torch.where(rotates_freely, quarter_turns, quarter_turns.floor()) * (math.pi / 2)
        flips = torch.where(sample_uniform(sizes, count) < 0.5, -1.0, 1.0)
        rotations = torch.stack([angles.cos() * flips, -angles.sin(), angles.sin() * flips, angles.cos()], dim=1)
        transforms = rotations.view(-1, 2, 2) * scales[:, None]
        margins = (sizes / 2 - 0.4 * side_px * transforms.abs().sum(2)).clamp(min=8)
        centres = (sizes / 2 + sample_uniform(sizes, count, 2, low=-1) * margins).round()
        return Crops(image_indices, centres, transforms, side_px)

    def _to_flat_indices(self, image_indices: Tensor, x: Tensor, y: Tensor) -> Tensor:
        width, height = self.sizes[image_indices].view(-1, 1, 1, 2).unbind(-1)
        x, y = x % (2 * width), y % (2 * height)
        x, y = torch.minimum(x, 2 * width - 1 - x), torch.minimum(y, 2 * height - 1 - y)
        return self._starts[image_indices].view(-1, 1, 1) + y * width + x

    def read_pixels(self, crops: Crops) -> Tensor:
        """Return (batch, 3, y, x) values from 0 to 255, by bicubic interpolation."""
        radius = math.ceil(crops.side_px / math.sqrt(2) * math.exp(self.max_log_scale + _MAX_LOG_ANISOTROPY))
        axis = torch.arange(-radius, radius, device=self._pixels.device)
        centre_x, centre_y = crops.centres_px.long().view(-1, 1, 1, 2).unbind(-1)
        indices = self._to_flat_indices(crops.image_indices, centre_x + axis, centre_y + axis[:, None])
        windows = self._pixels[indices].permute(0, 3, 1, 2).float()
        grid = crops.compute_offsets(1) / radius
        return functional.grid_sample(windows, grid, "bicubic", "border", align_corners=False).clamp(0, 255)

    def read_codes(self, crops: Crops, stride: int) -> tuple[Tensor, Tensor]:
        """Return the code and the source position at the centre of each cell of ``stride`` pixels."""
        positions = crops.centres_px[:, None, None] + crops.compute_offsets(stride)
        indices = self._to_flat_indices(crops.image_indices, *positions.floor().long().unbind(-1))
        return self._codes[indices].long(), positions
