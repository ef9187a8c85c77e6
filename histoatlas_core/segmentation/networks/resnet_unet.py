"""The architecture of the BCSS weights: MONAI's ResNet-50 encoder, and a decoder with additive skip connections."""

from itertools import pairwise

from monai.networks.nets.resnet import ResNetFeatures
from torch import Tensor, nn

from histoatlas_core.segmentation.networks.window_runner import trim_margin

WINDOW_PX, CENTRE_PX = 1024, 512
_WIDTHS = (1024, 512, 256, 64, 64)
_DECODER_MARGIN_PX = 64


def _build_preactivation_layers(inputs: int, outputs: int) -> list[nn.Module]:
    return [nn.BatchNorm2d(inputs), nn.ReLU(inplace=True), nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)]


class ResNetUNet(nn.Module):
    """Attribute names match the keys of the published state dict."""

    def __init__(self, classes: int) -> None:
        super().__init__()
        self.backbone = ResNetFeatures("resnet50", pretrained=False, spatial_dims=2, in_channels=3)
        self.conv1x1 = nn.Conv2d(2 * _WIDTHS[0], _WIDTHS[0], 1, bias=False)
        self.uplist = nn.ModuleList(
            nn.Sequential(
                *_build_preactivation_layers(in_width, out_width), *_build_preactivation_layers(out_width, out_width)
            )
            for in_width, out_width in pairwise(_WIDTHS)
        )
        self.clf = nn.Conv2d(_WIDTHS[-1], classes, 1)

    def forward(self, rgb: Tensor) -> Tensor:
        """Return half-resolution logits for the centre of each window, decoding only their receptive field."""
        trimmed_px = (WINDOW_PX - CENTRE_PX) // 2 - _DECODER_MARGIN_PX
        *skips, deepest = (
            trim_margin(maps, trimmed_px * maps.shape[-1] // WINDOW_PX) for maps in self.backbone(rgb / 255)
        )
        x = self.conv1x1(deepest)
        for stage in self.uplist:
            x = stage(nn.functional.interpolate(x, scale_factor=2) + skips.pop())
        return trim_margin(self.clf(x), _DECODER_MARGIN_PX // 2)
