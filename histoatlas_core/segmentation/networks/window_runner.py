"""Run networks with a fixed window size: the published models and ViTs."""

from abc import abstractmethod
from collections.abc import Callable
from contextlib import nullcontext
from threading import Lock
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from histoatlas_core.array_types import UInt8Array
from histoatlas_core.labels import LATTICE_UM
from histoatlas_core.segmentation.interface import to_tissue_codes
from histoatlas_core.segmentation.networks.unet import select_device
from histoatlas_core.segmentation.windows import WindowedModel, WindowGrid

_CUDA_BATCH_PIXELS = 1 << 21


class WindowNetwork(NamedTuple):
    module: nn.Module
    forward: Callable[[Tensor], Tensor]
    """Maps (n, 3, y, x) values from 0 to 255 to (n, channels, y, x) outputs for the central region."""
    input_px: int
    output_px: int
    """The side of the central region."""
    overlap_px: int = 0
    """The overlap between the central regions of adjacent windows."""


def trim_margin(maps: Tensor, margin: int) -> Tensor:
    return maps[..., margin:-margin, margin:-margin]


class WindowRunner[Prediction](WindowedModel[Prediction]):
    """On a CPU, each thread runs one window at a time. With CUDA, threads share a lock and run batches in float16."""

    def __init__(
        self, network: WindowNetwork, mpp: float, names: tuple[str, ...], channels: int, cell_px: int = 1
    ) -> None:
        self.device = select_device()
        cuda = self.device.type == "cuda"
        self.precision = torch.float16 if cuda else torch.float32
        self.batch_size = _CUDA_BATCH_PIXELS // network.input_px**2 if cuda else 1
        self.mpp, self.names, self.classes = mpp, names, tuple(dict.fromkeys(names))
        self.grid = WindowGrid(
            network.input_px, network.output_px, network.output_px - network.overlap_px, channels, cell_px
        )
        self._device_lock = Lock() if cuda else nullcontext()
        self._forward = network.forward
        network.module.eval().to(self.device)

    @abstractmethod
    def _convert_outputs(self, outputs: Tensor) -> Tensor:
        """Convert the network's raw outputs to the maps that are stitched."""

    def predict(self, windows: UInt8Array) -> np.ndarray:
        with self._device_lock, torch.inference_mode():
            with torch.autocast(self.device.type, self.precision, enabled=self.precision != torch.float32):
                outputs = self._forward(torch.from_numpy(windows).to(self.device).permute(0, 3, 1, 2).float())
            if not outputs.isfinite().all():
                raise FloatingPointError(f"The network's outputs are not finite at precision {self.precision}.")
            return self._convert_outputs(outputs.float()).permute(0, 2, 3, 1).cpu().numpy()


class PixelClassifier(WindowRunner[UInt8Array]):
    """Run a network that outputs logits for ``names`` at any resolution finer than the lattice.

    A lattice pixel takes the class with the highest mean probability. With ``vote``, it takes the most frequent argmax
    class among the outputs of all windows that cover it.
    """

    def __init__(self, network: WindowNetwork, mpp: float, names: tuple[str, ...], vote: bool = False) -> None:
        super().__init__(network, mpp, names, len(names), cell_px=round(LATTICE_UM / mpp))
        self.vote = vote

    def _convert_outputs(self, outputs: Tensor) -> Tensor:
        if self.vote:
            probabilities = torch.zeros_like(outputs).scatter_(1, outputs.argmax(1, keepdim=True), 1)
        else:
            probabilities = outputs.softmax(1)
        return nn.functional.adaptive_avg_pool2d(probabilities, self.grid.output_px // self.grid.cell_px)

    def decode_maps(self, maps: np.ndarray) -> UInt8Array:
        return to_tissue_codes(self.names, maps.argmax(axis=2))
