"""Run a frozen U-Net in 8-bit integers, on oneDNN's kernels.

Per-channel activation scales are folded into the adjacent weights, so the kernels operate on unscaled bytes.
Weights get seven bits: without VNNI instructions, the sum of two full 8-bit products can overflow.
"""

from typing import Any, NamedTuple

import cv2
import torch
from torch import Tensor, nn

from histoatlas_core.segmentation.networks.unet import RGB_CENTRE, RGB_SCALE, UNet

_LARGEST_WEIGHT = 63
_HEADROOM = 1.3
_SIGNED_ZERO = 128


def has_int8_kernels() -> bool:
    return bool(torch.backends.mkldnn.is_available() and torch.cpu.get_capabilities().get("avx2"))  # type: ignore[no-untyped-call]


class _QuantizationParameters(NamedTuple):
    """For each channel, a byte represents ``(byte - zero) * step``; ``mean`` is the mean of those values."""

    step: Tensor
    zero: int
    mean: Tensor


def _compute_quantization_step(peak: Tensor) -> Tensor:
    return peak.clamp(min=float(peak.mean()) / 8) * (_HEADROOM / 255)


class _QuantizedConvolution:
    """A uint8 convolution. Saturation at a zero point of 0 acts as the ReLU. A residual one keeps its input scales."""

    def __init__(
        self, conv: nn.Conv2d, source: _QuantizationParameters, target: _QuantizationParameters, residual: bool = False
    ) -> None:
        weight = conv.weight * source.step[:, None, None] / target.step[:, None, None, None]
        scale = (weight.abs().amax(dim=(1, 2, 3)) / _LARGEST_WEIGHT).clamp(min=1e-9)
        integer_weight = _round_preserving_sums(weight / scale[:, None, None, None])
        # Bias correction: compensate for the rounding error of the weights on the mean input.
        bias = (weight - integer_weight * scale[:, None, None, None]).sum(dim=(2, 3)) @ (source.mean / source.step)
        bias += 0 if conv.bias is None else conv.bias / target.step
        if residual:
            bias -= source.zero
        shape = (list(conv.stride), list(conv.padding), [1, 1], 1)
        packed = torch.ops.onednn.qconv_prepack(integer_weight, scale, 1.0, source.zero, *shape, None)
        self.inputs = (1.0, source.zero, packed, scale, torch.zeros(len(scale), dtype=torch.int64))
        self.outputs = (bias, *shape, 1.0, target.zero, None)
        self.residual = residual

    def __call__(self, x: Tensor) -> Tensor:
        kernel = torch.ops.onednn.qconv2d_pointwise
        y: Tensor = (
            kernel.binary(x, *self.inputs, x.clone(), *self.outputs, 1.0, 0, "sum", None, None, [], None)
            if self.residual
            else kernel(x, *self.inputs, *self.outputs, "none", [], None)
        )
        return y


def _round_preserving_sums(weight: Tensor) -> Tensor:
    """Round each kernel so that its sum is also rounded: errors would accumulate over correlated neighbours."""
    taps = weight.flatten(2)
    floor = taps.floor()
    rank = (floor - taps).argsort(dim=2, stable=True).argsort(dim=2)
    raised = rank < (taps - floor).sum(dim=2, keepdim=True).round()
    return (floor + raised).clamp(-_LARGEST_WEIGHT, _LARGEST_WEIGHT).view(weight.shape).to(torch.int8)


class QuantizedUNet:
    """Provides ``embed_pixels``, ``head`` and ``novelty`` like the frozen float32 network that it consumes."""

    def __init__(self, frozen: UNet) -> None:
        network: Any = frozen
        # A level has one step for each channel, through its residual layers and the decoder's sum.
        peaks = [[layer.gauge.peak for layer in level] for level in network.down]
        for level, joined, layer in zip(peaks[-2::-1], network.joined, network.up, strict=False):
            level += [joined.peak * (255 / (255 - _SIGNED_ZERO)), layer.gauge.peak]
        steps = [_compute_quantization_step(torch.stack(level).amax(dim=0)) for level in peaks]
        parameters = _QuantizationParameters(torch.full((3,), 1 / RGB_SCALE), RGB_CENTRE, torch.zeros(3))
        self.down: list[list[_QuantizedConvolution]] = []
        for level, step in zip(network.down, steps, strict=True):
            self.down.append([])
            for layer in level:
                source, parameters = parameters, _QuantizationParameters(step, 0, layer.gauge.mean)
                self.down[-1].append(_QuantizedConvolution(layer.conv, source, parameters, layer.residual))
        self.up: list[tuple[_QuantizedConvolution, _QuantizedConvolution]] = []
        for narrow, joined, layer, step in zip(network.narrow, network.joined, network.up, steps[-2::-1], strict=False):
            source, signed = parameters, _QuantizationParameters(step, _SIGNED_ZERO, joined.mean)
            parameters = _QuantizationParameters(step, 0, layer.gauge.mean)
            self.up.append(
                (
                    _QuantizedConvolution(narrow, source, signed),
                    _QuantizedConvolution(layer.conv, signed, parameters, True),
                )
            )
        # The embedding stays in bytes, so the layers that read it absorb its scale.
        self.head, self.novelty = frozen.head, frozen.novelty
        self.head.weight *= parameters.step
        if self.novelty:
            self.novelty.projection.weight *= parameters.step

    def embed_pixels(self, rgb: Tensor) -> Tensor:
        x, skips = rgb.permute(0, 3, 1, 2), []
        for level in self.down:
            for convolution in level:
                x = convolution(x)
            skips.append(x)
        for (narrow, convolution), skip in zip(self.up, skips[-2::-1], strict=False):
            for fine, coarse in zip(
                skip.permute(0, 2, 3, 1).numpy(), narrow(x).permute(0, 2, 3, 1).numpy(), strict=True
            ):
                # OpenCV's addition saturates. The rows are flattened because it accepts at most 128 channels.
                rows = fine.reshape(len(fine), -1, copy=False)
                cv2.add(rows, coarse.repeat(2, axis=1).repeat(2, axis=0).reshape(rows.shape), rows)
            x = convolution(skip)
        return x.permute(0, 2, 3, 1)
