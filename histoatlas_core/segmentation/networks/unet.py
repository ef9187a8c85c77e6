"""The small U-Net of the compact model's tissue and nucleus networks."""

import copy
from abc import ABC, abstractmethod
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from histoatlas_core.segmentation.networks.novelty import NoveltyScorer

RGB_CENTRE, RGB_SCALE = 160, 64


@dataclass(frozen=True)
class Architecture:
    """Level ``i`` has stride ``2 ** (i + 1)``, ``widths[i]`` channels and ``depths[i]`` residual layers."""

    widths: tuple[int, ...]
    depths: tuple[int, ...]
    output_level: int

    @property
    def output_stride(self) -> int:
        return int(2 ** (self.output_level + 1))

    @property
    def alignment_px(self) -> int:
        """The total stride. The network is equivariant to shifts of the input by multiples of it."""
        return int(2 ** len(self.widths))

    @property
    def receptive_radius_px(self) -> int:
        """The distance that the receptive field extends beyond an output cell."""
        strides = [2 ** (level + 1) for level in range(len(self.widths))]
        encoder_radius = sum(stride // 2 + stride * depth for stride, depth in zip(strides, self.depths, strict=True))
        return int(encoder_radius + sum(2 * stride for stride in strides[self.output_level : -1]))


class ActivationObserver(nn.Module):
    """An identity layer that tracks each channel's running mean and peak magnitude in training, for quantization."""

    mean: Tensor
    peak: Tensor

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(channels))
        self.register_buffer("peak", torch.full((channels,), 6.0))

    def forward(self, x: Tensor) -> Tensor:
        if self.training:
            sample = x.detach()[:, :, ::2, ::2].permute(0, 2, 3, 1).flatten(0, 2).float()
            self.mean.lerp_(sample.mean(dim=0), 0.05)
            self.peak.lerp_(sample.abs().amax(dim=0), 0.05)
        return x


class ConvBlock(nn.Module):
    """Convolution, batch norm and ReLU, with a skip connection where the shapes allow one."""

    def __init__(self, in_channels: int, out_channels: int, stride: int = 1, kernel: int = 3) -> None:
        super().__init__()
        self.conv = nn.Conv2d(in_channels, out_channels, kernel, stride, padding=1, bias=False)
        self.norm: nn.Module = nn.BatchNorm2d(out_channels)
        self.gauge = ActivationObserver(out_channels)  # the attribute name is a key in saved weights
        self.residual = stride == 1 and in_channels == out_channels

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.norm(self.conv(x))
        output: Tensor = self.gauge((y.add_(x) if self.residual else y).relu_())
        return output


class SegmentationNetwork(nn.Module, ABC):
    """A body that embeds each output cell, and a linear head on that embedding."""

    head: nn.Linear

    @abstractmethod
    def embed_pixels(self, rgb: Tensor) -> Tensor:
        """Map (batch, y, x, 3) uint8 images to (batch, y, x, channels) vectors at the output stride."""

    def apply_head(self, embedding: Tensor) -> Tensor:
        """Return (batch, y, x, outputs) values, in float32 whatever the precision of the body."""
        with torch.autocast(embedding.device.type, enabled=False):
            values: Tensor = self.head(embedding.float())
        return values

    def forward(self, rgb: Tensor) -> Tensor:
        return self.apply_head(self.embed_pixels(rgb))

    def get_trained_tensors(self) -> dict[str, Tensor]:
        """Return the state without the frozen parameters."""
        frozen_names = {name for name, weight in self.named_parameters() if not weight.requires_grad}
        return {name: tensor for name, tensor in self.state_dict().items() if name not in frozen_names}


class UNet(SegmentationNetwork):
    """A fully convolutional U-Net. Inference uses no whole-image statistic, so tiles join without seams."""

    def __init__(self, architecture: Architecture, output_count: int) -> None:
        super().__init__()
        widths, output_level = architecture.widths, architecture.output_level
        self.down = nn.ModuleList(
            nn.Sequential(
                ConvBlock(in_channels, width, stride=2, kernel=4 if in_channels == 3 else 3),
                *(ConvBlock(width, width) for _ in range(depth)),
            )
            for (in_channels, width), depth in zip(pairwise((3, *widths)), architecture.depths, strict=True)
        )
        width_pairs = list(pairwise(widths[output_level:][::-1]))
        self.narrow = nn.ModuleList(nn.Conv2d(deep, shallow, 1, bias=False) for deep, shallow in width_pairs)
        self.joined = nn.ModuleList(ActivationObserver(shallow) for _, shallow in width_pairs)
        self.up = nn.ModuleList(ConvBlock(shallow, shallow) for _, shallow in width_pairs)
        self.head = nn.Linear(widths[output_level], output_count)
        self.novelty: NoveltyScorer | None = None

    def embed_pixels(self, rgb: Tensor) -> Tensor:
        x = rgb.permute(0, 3, 1, 2).to(next(self.down.parameters()).dtype).sub_(RGB_CENTRE).div_(RGB_SCALE)
        skips = []
        for level in self.down:
            x = level(x)
            skips.append(x)
        for narrow, observer, layer, skip in zip(self.narrow, self.joined, self.up, skips[-2::-1], strict=False):
            # Broadcasting adds each coarse cell to its four fine cells without allocating an upsampled copy.
            coarse = narrow(x).permute(0, 2, 3, 1)[:, :, None, :, None]
            fine = skip.permute(0, 2, 3, 1).unflatten(2, (-1, 2)).unflatten(1, (-1, 2))
            joined = fine + coarse if torch.is_grad_enabled() else fine.add_(coarse)
            x = layer(observer(joined.flatten(3, 4).flatten(1, 2).permute(0, 3, 1, 2)))
        return x.permute(0, 2, 3, 1)


def select_device() -> torch.device:
    """Return the CUDA device if there is one, and otherwise the CPU."""
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def freeze_network(network: UNet, device: torch.device, precision: torch.dtype) -> UNet:
    """Copy a network for inference, with its batch norms folded into the convolutions."""
    frozen = copy.deepcopy(network).eval()
    for layer in list(frozen.modules()):
        if isinstance(layer, ConvBlock) and isinstance(layer.norm, nn.BatchNorm2d):
            layer.conv, layer.norm = fuse_conv_bn_eval(layer.conv, layer.norm), nn.Identity()
    for body in (frozen.down, frozen.narrow, frozen.up):
        body.to(dtype=precision, memory_format=torch.channels_last)  # type: ignore[call-overload]
    return frozen.to(device).requires_grad_(False)
