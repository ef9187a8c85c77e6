"""Wrap a pretrained image encoder for the ViT tissue model and the mini-patch classifier."""

import hashlib
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn

_MAX_CACHE_BYTES = 3 << 30


class Encoder(nn.Module):
    """An encoder of (batch, y, x, 3) images with values from 0 to 255. ``body`` is a ``transformers`` vision model."""

    mean: Tensor
    std: Tensor

    def __init__(self, body: Any, mean: list[float], std: list[float]) -> None:
        super().__init__()
        self.body = body
        self.patch_px: int | None = getattr(body.config, "patch_size", None) if self.width else None
        """The patch size of a plain vision transformer, or None for any other architecture."""
        self.register_buffer("mean", torch.tensor(mean)[:, None, None], persistent=False)
        self.register_buffer("std", torch.tensor(std)[:, None, None], persistent=False)
        self._feature_cache: dict[bytes, Tensor] | None = None

    @property
    def width(self) -> int:
        """The token width of a plain vision transformer, or 0 for a network whose width differs between stages."""
        config = self.body.config
        return 0 if hasattr(config, "depths") else int(getattr(config, "hidden_size", 0))

    def _run_body(self, rgb: Tensor, **options: bool) -> Any:
        if self.body.config.model_type == "vit":  # other types interpolate position embeddings by default
            options["interpolate_pos_encoding"] = True
        return self.body((rgb.permute(0, 3, 1, 2) / 255 - self.mean) / self.std, **options)

    def embed_images(self, rgb: Tensor) -> Tensor:
        """Return one vector per image: a plain transformer's class token, or else the pooled last feature map."""
        output = self._run_body(rgb)
        vectors: Tensor = output.last_hidden_state[:, 0] if self.patch_px else output.pooler_output.flatten(1)
        return vectors

    def _compute_feature_maps(self, rgb: Tensor) -> Tensor:
        assert self.patch_px
        layers = self._run_body(rgb, output_hidden_states=True).hidden_states[1:]
        side = rgb.shape[1] // self.patch_px
        tokens = torch.stack([layers[(len(layers) * quarter - 1) // 4][:, -(side**2) :] for quarter in (1, 2, 3, 4)], 1)
        return torch.unflatten(nn.functional.layer_norm(tokens, [self.width]), 2, (side, side))

    def get_feature_maps(self, rgb: Tensor) -> Tensor:
        """Return the patch tokens of square images after each quarter of the layers, as (batch, 4, y, x, width)."""
        if self._feature_cache is None:
            return self._compute_feature_maps(rgb)
        return torch.stack([self._get_cached_feature_maps(image) for image in rgb])

    def freeze_weights(self) -> None:
        """Freeze the weights, and cache each image's feature maps until the cache reaches ``_MAX_CACHE_BYTES``."""
        self.requires_grad_(False).eval()
        self._feature_cache = {}

    def _get_cached_feature_maps(self, image: Tensor) -> Tensor:
        assert self._feature_cache is not None
        key = hashlib.sha256(image.cpu().numpy().tobytes()).digest()
        if (maps := self._feature_cache.get(key)) is None:
            maps = self._compute_feature_maps(image[None])[0].half().cpu()
            if len(self._feature_cache) * maps.nbytes < _MAX_CACHE_BYTES:
                self._feature_cache[key] = maps
        return maps.to(image.device).float()

    def __deepcopy__(self, memo: dict[int, Any]) -> Encoder:
        """Copy a trainable encoder. A frozen encoder and its cache are shared between copies of a network."""
        if self._feature_cache is not None:
            return self
        encoder = Encoder(deepcopy(self.body, memo), self.mean.flatten().tolist(), self.std.flatten().tolist())
        return encoder.to(self.mean.device)
