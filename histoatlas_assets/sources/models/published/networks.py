"""Build the published networks and load their weights. Only tensors are unpickled, so no code in a file runs."""

import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from histoatlas_assets.errors import InputError
from histoatlas_assets.sources.models.published.catalog import MODELS_BY_FILE_NAME, PublishedModel
from histoatlas_core.segmentation.networks.window_runner import (
    PixelClassifier,
    WindowNetwork,
    WindowRunner,
    trim_margin,
)

StateDict = dict[str, Tensor]
_HISTOPLUS_WINDOW_UM, _HISTOPLUS_MARGIN_PX = 112, 32


def _build_histoplus(model: PublishedModel, tensors: StateDict) -> tuple[WindowNetwork, StateDict]:
    from lazyslide_models.segmentation.cellvit_family import histoplus

    side = round(_HISTOPLUS_WINDOW_UM / model.mpp)
    module = histoplus.HistoPLUSModel(backbone_tile_size=side)
    mean, std = torch.tensor([histoplus.BIOPTIMUS_MEAN, histoplus.BIOPTIMUS_STD])[..., None, None] * 255

    def forward(rgb: Tensor) -> Tensor:
        branches, _ = module((rgb - mean.to(rgb.device)) / std.to(rgb.device))
        return trim_margin(torch.cat([branches[name] for name in ("np", "hv", "tp")], dim=1), _HISTOPLUS_MARGIN_PX)

    return WindowNetwork(module, forward, side, side - 2 * _HISTOPLUS_MARGIN_PX), histoplus.remap_state_dict(tensors)


def _build_hovernet(model: PublishedModel, tensors: StateDict) -> tuple[WindowNetwork, StateDict]:
    from monai.networks.nets.hovernet import HoVerNet

    module = HoVerNet(mode="fast", out_classes=1 + len(model.class_names), adapt_standard_resnet=True)

    def forward(rgb: Tensor) -> Tensor:
        branches = module(rgb / 255)
        return torch.cat(
            [branches[name] for name in ("nucleus_prediction", "horizontal_vertical", "type_prediction")], 1
        )

    return WindowNetwork(module, forward, 256, 164), tensors


def _build_bcss(model: PublishedModel, tensors: StateDict) -> tuple[WindowNetwork, StateDict]:
    from histoatlas_core.segmentation.networks.resnet_unet import CENTRE_PX, WINDOW_PX, ResNetUNet

    module = ResNetUNet(len(model.class_names))
    unused_prefixes = ("backbone.fc.", "upsample2x.")  # ResNet's own classifier, and a constant
    tensors = {key: tensor for key, tensor in tensors.items() if not key.startswith(unused_prefixes)}
    return WindowNetwork(module, module, WINDOW_PX, CENTRE_PX), tensors


BUILDERS = {"histoplus": _build_histoplus, "hovernet": _build_hovernet, "bcss": _build_bcss}
"""Builders by extra. Each returns an untrained network, and the state dict with keys converted to that network's."""


def _build_invalid_weights_error(model: PublishedModel, path: Path, cause: str) -> InputError:
    return InputError(f"{path} {cause}. Delete it, and fetch {model.file} from {model.repository} on Hugging Face.")


def _read_tensors(model: PublishedModel, path: Path) -> StateDict:
    try:
        checkpoint: Any = torch.load(path, map_location="cpu", weights_only=True)
    except PermissionError:
        raise
    except Exception as error:  # the unpickler raises many exception types for an invalid file
        if pickled_global := re.search(r"GLOBAL ([\w.]+)", str(error)):
            cause = (
                f"contains a pickled object ({pickled_global[1]}), and is rejected because loading it could run code"
            )
        else:
            cause = "is incomplete, or is not a file of PyTorch weights"
        raise _build_invalid_weights_error(model, path, cause) from error
    tensors = checkpoint.get("model", checkpoint) if isinstance(checkpoint, dict) else None
    if not isinstance(tensors, dict) or not all(isinstance(k, str) and torch.is_tensor(v) for k, v in tensors.items()):
        raise _build_invalid_weights_error(model, path, "does not contain a state dict of tensors")
    return tensors


def build_network(path: Path) -> WindowNetwork:
    """Build the published network that ``path`` is named after, and load its weights on the CPU."""
    model = MODELS_BY_FILE_NAME[path.name]
    model.check_installed()
    tensors = _read_tensors(model, path)
    try:
        network, tensors = BUILDERS[model.extra](model, tensors)
    except Exception as error:  # a package that is incompatible with the installed torch can raise anything on import
        raise InputError(
            f"The packages of {model.name} are installed but do not load: {error}. "
            f'Install them in a new environment: pip install ".[{model.extra}]"'
        ) from error
    actual = {key: tensor.shape for key, tensor in tensors.items()}
    expected = {key: tensor.shape for key, tensor in network.module.state_dict().items()}
    mismatched = [
        key for key in expected | actual if actual.get(key) != expected.get(key) and "num_batches_tracked" not in key
    ]
    if mismatched:
        cause = (
            f"is not the weights of {model.name}: {len(mismatched)} tensors are missing, unexpected or of the wrong "
            f"shape, such as {mismatched[0]}"
        )
        raise _build_invalid_weights_error(model, path, cause)
    network.module.load_state_dict(tensors, strict=False)
    return network


def load_segmenter(path: Path) -> WindowRunner[Any]:
    model, network = MODELS_BY_FILE_NAME[path.name], build_network(path)
    torch.set_num_threads(1)  # tiles are processed in parallel threads
    if model.task == "tissue":
        return PixelClassifier(network, model.mpp, model.class_names)
    from histoatlas_core.segmentation.networks.hover import HoverDetector  # imports scikit-image

    return HoverDetector(network, model.mpp, model.class_names)
