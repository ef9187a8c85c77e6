"""Read and write model directories: a safetensors file for each network, with its card in the header."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from pydantic import TypeAdapter
from safetensors.torch import load_file, save
from torch import nn

from histoatlas_assets.atomic_io import write_atomically
from histoatlas_assets.sources.models.encoders import load_adapted_encoder, load_saved_encoder
from histoatlas_assets.sources.models.registry import read_card
from histoatlas_core.segmentation.interface import Segmenter
from histoatlas_core.segmentation.networks.adapters import ADAPTER_PREFIX, get_adapter_tensors
from histoatlas_core.segmentation.networks.inference import AbstainingTissueSegmenter, NucleusDetector, TissueSegmenter
from histoatlas_core.segmentation.networks.model_card import ModelCard
from histoatlas_core.segmentation.networks.patch_classifier import PatchCard, PatchClassifier, build_head
from histoatlas_core.segmentation.networks.unet import UNet
from histoatlas_core.segmentation.networks.vit import VitNetwork, build_vit_segmenter


def save_network(path: Path, card: ModelCard | PatchCard, network: nn.Module) -> None:
    """Write a network with its adapters, if any, but without its encoder, which ``save_encoder`` writes."""
    tensors = {
        name: (tensor.half() if tensor.ndim > 2 else tensor).cpu().contiguous()
        for name, tensor in network.state_dict().items()
        if not name.startswith("encoder.")
    }
    tensors |= {name: tensor.cpu() for name, tensor in get_adapter_tensors(network).items()}
    with write_atomically(path) as temporary_path:  # save_file would create a file that only its owner can read
        temporary_path.write_bytes(save(tensors, metadata={"card": json.dumps(asdict(card))}))


def load_card(path: Path) -> ModelCard:
    return TypeAdapter(ModelCard).validate_python(read_card(path))


def load_network(path: Path) -> tuple[ModelCard, UNet | VitNetwork]:
    card, tensors = load_card(path), load_file(path)
    network: UNet | VitNetwork
    if card.encoder:
        if adapters := {name: tensors.pop(name) for name in list(tensors) if name.startswith(ADAPTER_PREFIX)}:
            encoder = load_adapted_encoder(path, card.encoder, adapters)
        else:
            encoder = load_saved_encoder(path, card.encoder)
        network = VitNetwork(encoder, card.architecture.widths, len(card.classes))
        tensors |= network.encoder.state_dict(prefix="encoder.")
    else:
        network = card.build_network()
    network.load_state_dict(tensors)
    return card, network


def build_segmenter(card: ModelCard, network: UNet | VitNetwork) -> Segmenter[Any]:
    if isinstance(network, VitNetwork):
        return build_vit_segmenter(card, network)
    if card.scores_novelty:
        return AbstainingTissueSegmenter(card, network)
    return TissueSegmenter(card, network) if card.task == "tissue" else NucleusDetector(card, network)


def load_segmenter(path: Path) -> Segmenter[Any]:
    torch.set_num_threads(1)  # one thread per tile uses the cores better than intra-op parallelism
    return build_segmenter(*load_network(path))


def load_patch_classifier(path: Path) -> PatchClassifier:
    card = TypeAdapter(PatchCard).validate_python(read_card(path))
    head = build_head(card.features, len(card.classes))
    head.load_state_dict(load_file(path))
    return PatchClassifier(card, load_saved_encoder(path, card.encoder), head)
