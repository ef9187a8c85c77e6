"""Train one network of a recipe, with checkpoints, and keep the weights that validate best."""

import time
from collections.abc import Callable, Iterable
from copy import deepcopy
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import torch

from histoatlas_assets.atomic_io import write_atomically
from histoatlas_assets.errors import InputError
from histoatlas_assets.hashing import compute_fingerprint
from histoatlas_assets.sources.models.encoders import load_encoder, save_encoder
from histoatlas_assets.sources.models.weights import build_segmenter, load_network, save_network
from histoatlas_assets.training.datasets import TrainingData
from histoatlas_assets.training.evaluation import score_sets
from histoatlas_assets.training.recipe import NetworkRecipe
from histoatlas_core.segmentation.networks.adapters import add_adapters
from histoatlas_core.segmentation.networks.model_card import EncoderCard, ModelCard
from histoatlas_core.segmentation.networks.unet import UNet, select_device
from histoatlas_core.segmentation.networks.vit import VitNetwork
from histoatlas_core.training.batches import NucleusSampler, Sampler, TissueSampler
from histoatlas_core.training.heads import (
    find_inaccurate_types,
    find_unlearned_types,
    fit_class_rows,
    relabel_examples,
    resize_head,
)
from histoatlas_core.training.novelty_fitting import add_novelty_scorer
from histoatlas_core.training.repeating_sampler import RepeatingSampler
from histoatlas_core.training.trainer import Hyperparameters, Trainer

_CHECKPOINT_SECONDS = 30
_LINEAR_PROBE_BATCHES = 20
_THRESHOLDS = (0.2, 0.25, 0.3, 0.35, 0.4)


class SourceModel(NamedTuple):
    """A model to start from or to distil. A teacher's file can be the output of an earlier run of the same command."""

    card: ModelCard
    path: Path
    identity: str

    def load_network(self, classes: tuple[str, ...]) -> UNet | VitNetwork:
        card, network = load_network(self.path)
        if isinstance(network, UNet):
            network.novelty = None  # its prototypes are invalid once the embedding changes
        return resize_head(network, card, classes)


class TrainingRun:
    """The constructor validates every input and writes nothing; ``train_network`` does the work."""

    def __init__(
        self,
        recipe: NetworkRecipe,
        data: TrainingData,
        output_directory: Path,
        log_message: Callable[[str], None],
        parent: SourceModel | None = None,
        teacher: SourceModel | None = None,
    ) -> None:
        self.recipe, self._data, self._parent, self._teacher = recipe, data, parent, teacher
        self.card = replace(recipe.build_model_card(data.task), classes=data.classes, trained_on=data.patient_hashes)
        self._log_message = log_message
        self.path = output_directory / f"{data.task}.safetensors"
        self._checkpoint_path = self.path.with_suffix(".checkpoint")
        if self.path.exists() and not self._checkpoint_path.exists():
            raise InputError(f"{output_directory} already holds a {data.task} model. Choose another --out directory.")
        self._encoder = load_encoder(recipe.encoder) if recipe.encoder and not parent else None
        if self._encoder and not self._encoder.patch_px:
            raise InputError(f"The encoder {recipe.encoder} is not a plain vision transformer. Name one that is.")
        tunes_encoder = torch.cuda.is_available() if recipe.train_encoder is None else recipe.train_encoder
        self._freezes_encoder = bool(recipe.encoder and not (tunes_encoder or recipe.adapter_rank))
        self.identity = compute_fingerprint(
            recipe.model_dump(exclude={"unseen", "start_from", "teacher"}),
            [source and source.identity for source in (parent, teacher)],
            [data.seed, data.label_checksum, self._freezes_encoder],
        )
        self._checkpoint = self._read_checkpoint()
        self._best_score = self._checkpoint["best"] if self._checkpoint else -1.0

    def _read_checkpoint(self) -> dict[str, Any] | None:
        if not self._checkpoint_path.exists():
            return None
        state: dict[str, Any] = torch.load(self._checkpoint_path, map_location=select_device(), weights_only=True)
        if state["recipe"] != self.identity and self.path.exists():
            raise InputError(f"{self.path} was trained with other options or labels. Choose another --out directory.")
        return state if state["recipe"] == self.identity else None

    def _save_checkpoint(self, trainer: Trainer) -> None:
        with write_atomically(self._checkpoint_path) as temporary_path:
            torch.save({**trainer.get_state(), "recipe": self.identity, "best": self._best_score}, temporary_path)

    def _build_initial_network(self) -> UNet | VitNetwork | None:
        """Return None for a U-Net that is trained from scratch."""
        network = self._parent.load_network(self.card.classes) if self._parent else None
        if self._encoder:
            network = VitNetwork(self._encoder, self.recipe.widths, len(self.card.classes))
            if self.recipe.adapter_rank:
                add_adapters(network.encoder, self.recipe.adapter_rank)
        if isinstance(network, VitNetwork) and self._freezes_encoder:
            network.encoder.freeze_weights()
        return network

    def _build_sampler(self) -> Sampler[Any]:
        pools = self._data.select_pools(include_unlabelled=self._teacher is not None)
        arguments = (pools, self.card, self.recipe.crop_px, select_device())
        if self._freezes_encoder:
            return RepeatingSampler(*arguments, self.recipe.frozen_crops, self._data.seed)
        return NucleusSampler(*arguments) if self.card.task == "cells" else TissueSampler(*arguments)

    def _build_trainer(self) -> Trainer:
        recipe, seed = self.recipe, self._data.seed
        torch.manual_seed(seed)
        trainer = Trainer(
            self._build_sampler(),
            Hyperparameters(
                recipe.steps, recipe.batch_size, recipe.learning_rate, recipe.class_weights, seed, recipe.cuda_graph
            ),
            self._build_initial_network(),
            self._teacher.load_network(self.card.classes) if self._teacher else None,
        )
        if self._checkpoint:
            trainer.restore_state(self._checkpoint)
            self._log_message(f"{self.card.task}: resuming after step {trainer.completed_steps}")
        # The first checkpoint precedes the model: a model with no checkpoint is never overwritten.
        self._save_checkpoint(trainer)
        has_new_classes = self._parent and set(self.card.classes) - set(self._parent.card.classes)
        if has_new_classes and not trainer.completed_steps and isinstance(trainer.network, UNet):
            torch.manual_seed(seed)
            fit_class_rows(trainer.network, trainer.sampler, min(_LINEAR_PROBE_BATCHES, recipe.steps))
        return trainer

    def _drop_unsupported_types(self, card: ModelCard, network: UNet) -> tuple[ModelCard, UNet]:
        """Remove the types that the network cannot find, so that they are null and not 0, and score what remains."""
        unlearned = find_unlearned_types(card, network, self._data.examples)
        inaccurate = find_inaccurate_types(card, self.recipe.min_type_f1)
        classes = tuple(name for name in card.classes if name not in (*unlearned, *inaccurate))
        if classes in ((), card.classes):
            return card, network
        if unlearned:
            self._log_message(
                f"cells: it finds no {', '.join(unlearned)} even in its training images, so the saved model does not "
                "declare them, and features that need one will be null. More steps or more labels may help."
            )
        if inaccurate:
            limit = f"min_type_f1 = {self.recipe.min_type_f1:g}"
            self._log_message(f"cells: {', '.join(inaccurate)} scored under {limit}, and will not be declared.")
        validation = deepcopy(self._data.validation)
        relabel_examples([example for _, examples in validation for example in examples], card, classes)
        card, network = replace(card, classes=classes), resize_head(deepcopy(network), card, classes)
        return replace(card, scores=score_sets(build_segmenter(card, network), "cells", validation)), network

    def _save_model(self, card: ModelCard, network: UNet | VitNetwork) -> None:
        if isinstance(network, VitNetwork):
            name = str(self.recipe.encoder)
            is_adapted = self.recipe.adapter_rank is not None
            encoder_card = EncoderCard(name, None) if is_adapted else save_encoder(self.path, name, network.encoder)
            card = replace(card, encoder=encoder_card)
        elif card.task == "cells":
            card, network = self._drop_unsupported_types(card, network)
        save_network(self.path, card, network)
        self._log_message(f"{card.task}: saved {self.path}")

    def _validate_model(self, network: UNet | VitNetwork, sampler: Sampler[Any]) -> None:
        """Score ``network``, at each detection threshold for nuclei, and save it if it is the best so far."""
        task, validation = self.card.task, self._data.validation
        cards = [replace(self.card, threshold=each) for each in _THRESHOLDS] if task == "cells" else [self.card]
        quantile = self.recipe.out_of_domain_quantile
        if quantile is not None and isinstance(network, UNet) and isinstance(sampler, TissueSampler):
            held_out = [example for _, examples in validation for example in examples]
            cards[0], network = add_novelty_scorer(self.card, network, sampler, held_out, quantile)
        scored = [replace(card, scores=score_sets(build_segmenter(card, network), task, validation)) for card in cards]
        card = max(scored, key=_compute_validation_score)
        for name, scores in groupby(card.scores.items(), lambda item: item[0].partition("/")[0]):
            measures = ", ".join(f"{key.partition('/')[2]} {value:.3f}" for key, value in scores)
            self._log_message(f"  {name}: {measures}")
        if _compute_validation_score(card) >= self._best_score:
            self._best_score = _compute_validation_score(card)
            self._save_model(card, network)

    def train_network(self, track_progress: Callable[[range], Iterable[int]]) -> None:
        """Run the steps that remain. ``track_progress`` wraps their range, for a progress bar."""
        if self._checkpoint and self._checkpoint["completed_steps"] == self.recipe.steps:
            return
        trainer, steps, losses = self._build_trainer(), self.recipe.steps, []
        checkpoint_deadline = time.monotonic() + _CHECKPOINT_SECONDS
        for step in track_progress(range(trainer.completed_steps + 1, steps + 1)):
            losses.append(trainer.run_step())
            is_validated = step % self.recipe.validation_steps == 0 or step == steps
            if is_validated:
                self._log_message(f"{self.card.task}: step {step}/{steps}, loss {torch.stack(losses).mean():.3f}")
                self._validate_model(trainer.averaged_network, trainer.sampler)
                losses.clear()
            if is_validated or time.monotonic() >= checkpoint_deadline:
                self._save_checkpoint(trainer)
                checkpoint_deadline = time.monotonic() + _CHECKPOINT_SECONDS


def _compute_validation_score(card: ModelCard) -> float:
    return fmean([value for name, value in card.scores.items() if name.endswith(("_f1", "_iou"))] or [0])
