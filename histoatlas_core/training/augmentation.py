"""Simulate other laboratories' stains and scanners on (batch, 3, y, x) tensors with values from 0 to 255."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from histoatlas_core.array_types import FloatArray, UInt8Array
from histoatlas_core.training.image_store import sample_normal, sample_uniform

_OPTICAL_DENSITY = -np.log(np.maximum(np.arange(256), 3) / 255).astype(np.float32)
_STAIN_VECTORS = np.array([[0.65, 0.70, 0.29], [0.07, 0.99, 0.11], [0.27, 0.57, 0.78]]).T
_TYPICAL_HUE = np.array([0.80, 1.45, 0.75])
_BLUR_RADIUS_PX, _JPEG_BLOCK_PX = 5, 8


def compute_mean_density(images: list[UInt8Array]) -> FloatArray:
    """Return the mean optical density of the stained pixels, by channel."""
    density = np.concatenate([_OPTICAL_DENSITY[image[::8, ::8]].reshape(-1, 3) for image in images])
    stained = density[density[:, 1] > 0.25]
    return np.asarray(stained.mean(axis=0)) if len(stained) > len(density) / 20 else 0.45 * _TYPICAL_HUE


def _sample_flags(rgb: Tensor, probability: float) -> Tensor:
    return sample_uniform(rgb, len(rgb), 1, 1, 1) < probability


class Augmenter:
    """Holds the constants of the augmentations on the device, since a CUDA graph cannot copy them from the host."""

    def __init__(self, max_blur_px: float, device: torch.device) -> None:
        def to_tensor(values: object) -> Tensor:
            return torch.from_numpy(np.array(values, np.float32)).to(device)

        frequencies = np.arange(_JPEG_BLOCK_PX)
        cosines = np.cos((2 * frequencies + 1) * frequencies[:, None] * np.pi / (2 * _JPEG_BLOCK_PX))
        self._max_blur_px = max_blur_px
        self._stains, self._inverse_stains = to_tensor(_STAIN_VECTORS), to_tensor(np.linalg.inv(_STAIN_VECTORS))
        self._hue_median, self._hue_log_sd = to_tensor(_TYPICAL_HUE * [0.9, 1, 1]), to_tensor([0.3, 0.08, 0.17])
        self._fading_exponents = to_tensor([1, -0.5, 0])
        self._luma_weights = to_tensor([0.299, 0.587, 0.114]).view(3, 1, 1)
        self._dct_basis = to_tensor(cosines / np.linalg.norm(cosines, axis=1, keepdims=True))
        self._quantization_steps = to_tensor(12 + 7 * (frequencies + frequencies[:, None]))

    def augment_stain(self, rgb: Tensor, mean_density: Tensor) -> Tensor:
        """Move each image from its patient's (batch, 3) ``mean_density`` towards a random strength and balance.

        Removing the patient's own colour keeps a network from recognising a class by the laboratory that supplied it.
        """
        count = len(rgb)
        log_target = 0.3 * sample_normal(rgb, count, 1) + self._hue_log_sd * sample_normal(rgb, count, 3)
        gains = (0.5 * self._hue_median * log_target.exp() / mean_density).clamp(0.25, 2.5)
        gains = gains ** sample_uniform(rgb, count, 1, low=0.1, high=1.3).clamp(max=1)
        # Old and frozen sections lose haematoxylin.
        is_faded = sample_uniform(rgb, count, 1) < 0.15
        fading = torch.where(is_faded, sample_uniform(rgb, count, 1, low=0.45, high=0.85), 1.0)
        stain_gains = (0.17 * sample_normal(rgb, count, 3)).exp() * fading**self._fading_exponents
        mixing = gains[..., None] * ((self._stains * stain_gains[:, None]) @ self._inverse_stains)
        mixing = mixing + 0.025 * sample_normal(rgb, count, 3, 3)
        pivot, contrast = mean_density.mean(1).view(-1, 1, 1), (0.15 * sample_normal(rgb, count, 1, 1)).exp()
        density = (-(rgb.flatten(2).clamp(3, 254.9) / 255).log() / pivot) ** contrast * pivot
        background = sample_uniform(rgb, count, 1, 1, low=-0.04, high=0.1) + 0.012 * sample_normal(rgb, count, 3, 1)
        return (255 * (-torch.baddbmm(background, mixing, density)).exp()).clamp(max=255).reshape(rgb.shape)

    def _blur_images(self, rgb: Tensor) -> Tensor:
        sigma = sample_uniform(rgb, len(rgb), 1, low=0.4, high=self._max_blur_px).repeat_interleave(3, dim=0)
        offsets = torch.arange(-_BLUR_RADIUS_PX, _BLUR_RADIUS_PX + 1, device=rgb.device)
        taps = (-0.5 * (offsets / sigma) ** 2).softmax(dim=1)
        planes = functional.pad(rgb, [_BLUR_RADIUS_PX] * 4, "reflect").flatten(0, 1)[None]
        planes = functional.conv2d(planes, taps[:, None, None], groups=len(taps))
        return functional.conv2d(planes, taps[:, None, :, None], groups=len(taps)).view(rgb.shape)

    def _quantize_blocks(self, luma: Tensor) -> Tensor:
        """Round the cosine transform of each block, as JPEG does. A remainder of under one block is unchanged."""
        side = luma.shape[-1] // _JPEG_BLOCK_PX * _JPEG_BLOCK_PX
        shape = (len(luma), side // _JPEG_BLOCK_PX, _JPEG_BLOCK_PX, -1, _JPEG_BLOCK_PX)
        blocks = luma[..., :side, :side].reshape(shape).transpose(2, 3)
        steps = self._quantization_steps * sample_uniform(luma, len(luma), 1, 1, 1, 1, low=0.1)
        coefficients = (self._dct_basis @ blocks @ self._dct_basis.T / steps).round() * steps
        quantized = luma.clone()
        blocks = self._dct_basis.T @ coefficients @ self._dct_basis
        quantized[..., :side, :side] = blocks.transpose(2, 3).reshape(-1, 1, side, side)
        return quantized

    def augment_scanner(self, rgb: Tensor) -> Tensor:
        """Randomly blur or sharpen, halve the chroma resolution, add noise and add JPEG artefacts."""
        sharpening = torch.where(_sample_flags(rgb, 0.5), sample_uniform(rgb, len(rgb), 1, 1, 1, high=1.2), 0.0)
        rgb = torch.lerp(rgb, self._blur_images(rgb), torch.where(_sample_flags(rgb, 0.3), 1.0, -sharpening))
        luma = (rgb * self._luma_weights).sum(1, keepdim=True)
        chroma = rgb - luma
        subsampled = functional.interpolate(functional.avg_pool2d(chroma, 2), rgb.shape[2:], mode="bilinear")
        chroma = torch.where(_sample_flags(rgb, 0.5), subsampled, chroma)
        noise_sd = torch.where(_sample_flags(rgb, 0.2), sample_uniform(rgb, len(rgb), 1, 1, 1, high=6), 0.0)
        luma = luma + noise_sd * torch.randn_like(luma)
        return (torch.where(_sample_flags(rgb, 0.35), self._quantize_blocks(luma), luma) + chroma).clamp(0, 255)
