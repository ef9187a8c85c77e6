"""A tissue model in the style of CellViT (Hörst et al. 2024): a convolutional decoder on a vision transformer."""

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from histoatlas_core.segmentation.networks.encoder import Encoder
from histoatlas_core.segmentation.networks.model_card import ModelCard
from histoatlas_core.segmentation.networks.unet import RGB_CENTRE, RGB_SCALE, SegmentationNetwork
from histoatlas_core.segmentation.networks.window_runner import PixelClassifier, WindowNetwork

WINDOW_PX, OVERLAP_PX = 224, 32


def _build_conv_block(in_channels: int, out_channels: int, kernel: int = 3, stride: int = 1) -> nn.Module:
    convolution = nn.Conv2d(in_channels, out_channels, kernel, stride, (kernel - stride + 1) // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(out_channels), nn.ReLU(inplace=True))


def _resize_maps(maps: Tensor, side_px: int) -> Tensor:
    return functional.interpolate(maps, side_px, mode="bilinear")


class VitNetwork(SegmentationNetwork):
    """A decoder that upsamples the last layer's tokens to stride 4, with skips from earlier layers and from the image.

    ``widths`` are the channel counts at strides 4, 8 and 16, regardless of the encoder's patch size.
    """

    def __init__(self, encoder: Encoder, widths: tuple[int, ...], output_count: int) -> None:
        super().__init__()
        fine, middle, coarse = widths
        self.encoder = encoder
        stages = (coarse, coarse, middle, fine)
        self.skips = nn.ModuleList(_build_conv_block(encoder.width, width, kernel=1) for width in stages)
        self.joins = nn.ModuleList(
            _build_conv_block(deeper_width + width, width) for deeper_width, width in pairwise(stages)
        )
        self.pixels = _build_conv_block(3, fine, kernel=4, stride=4)
        self.last = _build_conv_block(2 * fine, fine)
        self.head = nn.Linear(fine, output_count)

    def embed_pixels(self, rgb: Tensor) -> Tensor:
        """Map (batch, y, x, 3) square images to (batch, y / 4, x / 4, channels) vectors."""
        return self.decode_maps(self.encoder.get_feature_maps(rgb), rgb)

    def decode_maps(self, maps: Tensor, rgb: Tensor) -> Tensor:
        """Map the encoder's feature maps of the images ``rgb`` to (batch, y / 4, x / 4, channels) vectors."""
        deepest_first = maps.permute(1, 0, 4, 2, 3).unbind()[::-1]
        x, *skips = (skip(tokens) for skip, tokens in zip(self.skips, deepest_first, strict=True))
        for join, skip, stride in zip(self.joins, skips, (16, 8, 4), strict=True):
            side_px = rgb.shape[1] // stride
            x = join(torch.cat([_resize_maps(x, side_px), _resize_maps(skip, side_px)], dim=1))
        x = self.last(torch.cat([x, self.pixels((rgb.permute(0, 3, 1, 2).float() - RGB_CENTRE) / RGB_SCALE)], dim=1))
        embedding: Tensor = x.permute(0, 2, 3, 1)
        return embedding


def build_vit_segmenter(card: ModelCard, network: VitNetwork) -> PixelClassifier:
    """Wrap ``network`` as a tissue model that takes a majority vote over overlapping windows."""

    def forward(rgb: Tensor) -> Tensor:
        return network.forward(rgb.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)

    return PixelClassifier(
        WindowNetwork(network, forward, WINDOW_PX, WINDOW_PX, OVERLAP_PX), card.mpp, card.classes, vote=True
    )
