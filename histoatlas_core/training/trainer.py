"""The optimisation of one network: its losses, optimisers, learning-rate schedule and moving average."""

import math
from collections.abc import Callable, Mapping
from copy import deepcopy
from typing import Any, NamedTuple

import torch
from torch import Tensor

from histoatlas_core.segmentation.networks.unet import UNet
from histoatlas_core.segmentation.networks.vit import VitNetwork
from histoatlas_core.segmentation.nuclei.outlines import RAYS
from histoatlas_core.training.batches import NucleusBatch, Sampler
from histoatlas_core.training.cuda_graph import GraphedStep
from histoatlas_core.training.distillation import Distiller
from histoatlas_core.training.examples import encode_classes
from histoatlas_core.training.losses import compute_nucleus_loss, compute_tissue_loss
from histoatlas_core.training.muon import Muon, is_muon_parameter
from histoatlas_core.training.repeating_sampler import RepeatingSampler

_ENCODER_RATE_FACTOR, _ADAPTER_RATE_FACTOR = 0.01, 0.3
_WEIGHT_DECAY, _MAX_GRADIENT_NORM = 0.05, 2.0
_WARM_UP_STEPS, _AVERAGE_INTERVAL = 100, 4


class Hyperparameters(NamedTuple):
    steps: int
    batch_size: int
    learning_rate: float
    class_weights: Mapping[str, float]
    seed: int
    cuda_graph: bool = False


def _has_bfloat16(device: torch.device) -> bool:
    """Report hardware support only: emulated bfloat16 is slower than float32."""
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    capabilities = torch.cpu.get_capabilities()
    return bool(capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"))


def _get_rate_factor(parameter_name: str) -> float:
    """Return the learning rate of a parameter relative to the recipe's."""
    if not parameter_name.startswith("encoder."):
        return 1
    return _ADAPTER_RATE_FACTOR if ".parametrizations." in parameter_name else _ENCODER_RATE_FACTOR


class Trainer:
    """A step's batch depends only on the seed and the step number, so a resumed run equals an uninterrupted one."""

    def __init__(
        self,
        sampler: Sampler[Any],
        hyperparameters: Hyperparameters,
        network: UNet | VitNetwork | None = None,
        teacher: UNet | VitNetwork | None = None,
    ) -> None:
        torch.manual_seed(hyperparameters.seed)
        card, device = sampler.card, sampler.device
        self.sampler, self.hyperparameters, self.completed_steps = sampler, hyperparameters, 0
        self.network = network or card.build_network()
        if card.task == "cells" and not network:  # priors: centres are rare, and radii are about 3.5 µm
            self.network.head.weight.data *= 0.2
            self.network.head.bias.data[0], self.network.head.bias.data[-RAYS:] = -2.5, math.log(3.5)
        self._distiller = Distiller(teacher, self.network.head.in_features) if teacher else None
        for module in filter(None, (self.network, self._distiller)):
            module.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.averaged_network = deepcopy(self.network)
        self._class_weights = torch.tensor([hyperparameters.class_weights.get(name, 1.0) for name in card.classes])
        self._class_weights = self._class_weights.to(device)
        self._uses_bfloat16 = _has_bfloat16(device)
        # The average spans twice the warm-up. Both shrink for a short run, which would otherwise learn nothing.
        self._warm_up_steps = min(_WARM_UP_STEPS, hyperparameters.steps / 3)
        self._build_optimisers(device)
        is_static = hyperparameters.cuda_graph and device.type == "cuda" and not isinstance(sampler, RepeatingSampler)
        self._run_step: Callable[[], Tensor] = GraphedStep(self._update_weights) if is_static else self._update_weights

    def _build_optimisers(self, device: torch.device) -> None:
        """Learning rates are tensors, so that they can change between replays of a CUDA graph."""
        named = dict(self.network.named_parameters())
        if self._distiller:
            named |= dict(self._distiller.projection.named_parameters("projection"))
        self._parameters = [weight for weight in named.values() if weight.requires_grad]
        muon_weights, adam_weights = [], {factor: [] for factor in map(_get_rate_factor, named)}  # type: ignore[var-annotated]
        for name, weight in named.items():
            factor = _get_rate_factor(name)
            if weight.requires_grad:
                (muon_weights if factor == 1 and is_muon_parameter(weight) else adam_weights[factor]).append(weight)
        groups = [
            {"params": weights, "rate_factor": factor, "lr": torch.zeros((), device=device)}
            for factor, weights in adam_weights.items()
        ]
        self._optimisers = [
            torch.optim.AdamW(groups, weight_decay=_WEIGHT_DECAY, fused=True, capturable=device.type == "cuda"),
            Muon(muon_weights, torch.zeros((), device=device), _WEIGHT_DECAY),
        ]

    def _compute_loss(self, batch: Any) -> Tensor:
        embedding = self.network.embed_pixels(batch.rgb)
        outputs = self.network.apply_head(embedding)
        if isinstance(batch, NucleusBatch):
            loss = compute_nucleus_loss(outputs, batch, self._class_weights)
            return loss + self._distiller.compute_nucleus_loss(outputs, batch) if self._distiller else loss
        whitespace_label = encode_classes(["whitespace"], self.sampler.card.classes)
        loss = compute_tissue_loss(outputs, batch, self._class_weights, whitespace_label)
        return loss + self._distiller.compute_tissue_loss(embedding, outputs, batch) if self._distiller else loss

    def _update_weights(self) -> Tensor:
        batch = self.sampler.sample_batch(self.hyperparameters.batch_size)
        with torch.autocast(self.sampler.device.type, torch.bfloat16, self._uses_bfloat16, cache_enabled=False):
            loss = self._compute_loss(batch)
        for optimiser in self._optimisers:
            optimiser.zero_grad()
        loss.backward()  # type: ignore[no-untyped-call]
        torch.nn.utils.clip_grad_norm_(self._parameters, _MAX_GRADIENT_NORM, foreach=True)
        for optimiser in self._optimisers:
            optimiser.step()
        return loss.detach()

    @torch.no_grad()
    def _update_average(self) -> None:
        weight = min(_AVERAGE_INTERVAL / (2 * self._warm_up_steps), 1) if self.completed_steps > 1 else 1
        averages, values = (
            [tensor for tensor in network.get_trained_tensors().values() if tensor.is_floating_point()]
            for network in (self.averaged_network, self.network)
        )
        torch.optim.swa_utils.get_ema_multi_avg_fn(1 - weight)(averages, values, None)

    def run_step(self) -> Tensor:
        """Learn from one batch, on a cosine schedule with a linear warm-up. Return the loss, without synchronising."""
        steps, _, learning_rate, _, seed, _ = self.hyperparameters
        torch.manual_seed(hash((seed, self.completed_steps)))
        self.completed_steps += 1
        learning_rate *= min(self.completed_steps / self._warm_up_steps, 1)
        learning_rate *= (1 + math.cos(math.pi * self.completed_steps / (steps + 1))) / 2
        for optimiser in self._optimisers:
            for group in optimiser.param_groups:
                group["lr"].fill_(learning_rate * group.get("rate_factor", 1))
        loss = self._run_step().clone()
        if self.completed_steps % _AVERAGE_INTERVAL == 1:
            self._update_average()
        return loss

    def get_state(self) -> dict[str, Any]:
        """Return a checkpoint. It omits the frozen weights of an encoder or a teacher."""
        return {
            "completed_steps": self.completed_steps,
            "network": self.network.get_trained_tensors(),
            "average": self.averaged_network.get_trained_tensors(),
            "projection": self._distiller.projection.state_dict() if self._distiller else None,
            "optimisers": [optimiser.state_dict() for optimiser in self._optimisers],
        }

    def restore_state(self, state: dict[str, Any]) -> None:
        """Load a checkpoint whose tensors are on the training device."""
        self.completed_steps = state["completed_steps"]
        self.network.load_state_dict(state["network"], strict=False)
        self.averaged_network.load_state_dict(state["average"], strict=False)
        if self._distiller:
            self._distiller.projection.load_state_dict(state["projection"])
        for optimiser, optimiser_state in zip(self._optimisers, state["optimisers"], strict=True):
            optimiser.load_state_dict(optimiser_state)
