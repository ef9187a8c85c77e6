"""Tiny encoders with random weights, saved in the format of a Hub repository."""

import torch

from histoatlas_assets.sources.models.encoders import load_encoder, save_encoder
from histoatlas_assets.sources.models.mini_patches import MINI_PATCH_MODEL_FILE
from histoatlas_assets.sources.models.weights import save_network
from histoatlas_core.segmentation.mini_patches import MINI_PATCH_CLASSES
from histoatlas_core.segmentation.networks.patch_classifier import PatchCard, build_head


def save_tiny_encoder(directory, patch_px=16):
    """Save an encoder with Phikon's architecture if ``patch_px`` is 16, and with DINOv2's otherwise."""
    from transformers import AutoConfig, AutoModel

    torch.manual_seed(0)
    shape = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 1, "intermediate_size": 16}
    config = AutoConfig.for_model("vit" if patch_px == 16 else "dinov2", patch_size=patch_px, **shape)
    AutoModel.from_config(config).save_pretrained(directory)
    return str(directory)


def save_mini_patch_model(directory):
    """Save an untrained classifier of every mini-patch class."""
    model_path = directory / MINI_PATCH_MODEL_FILE
    encoder_card = save_encoder(model_path, "tiny", load_encoder(save_tiny_encoder(directory / "source")))
    save_network(
        model_path, PatchCard(MINI_PATCH_CLASSES, 32, 16, encoder_card), build_head(16, len(MINI_PATCH_CLASSES))
    )
    return directory
