"""Select the classes that a network has labels for, and adapt the head of its parent network to them."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from histoatlas_core.segmentation.networks.inference import NucleusDetector
from histoatlas_core.segmentation.networks.model_card import ModelCard
from histoatlas_core.segmentation.networks.unet import UNet
from histoatlas_core.segmentation.networks.vit import VitNetwork
from histoatlas_core.training.batches import NucleusBatch, Sampler
from histoatlas_core.training.examples import Example, encode_classes
from histoatlas_core.training.losses import compute_partial_cross_entropy, gather_sites, mix_labels
from histoatlas_core.training.metrics import score_nuclei

MIN_NUCLEI, MIN_AREA_UM2 = 10, 1000
_NEW_CLASS_LOGIT_PENALTY = 2.0
_MAX_CHECKED_IMAGES = 100
_PROBE_BATCH_SIZE, _PROBE_L2_PENALTY = 12, 3e-4


def count_class_labels(example: Example, task: str, classes: Sequence[str]) -> np.ndarray:
    """Count, for each class, the nuclei or pixels that are known to have it."""
    labels = example.types if task == "cells" else example.tissue
    if labels is None:
        return np.zeros(len(classes))
    if example.minimum_shares:
        return np.array([example.minimum_shares.get(name, 0) * labels.size for name in classes])
    return np.array([np.count_nonzero(labels == 1 << bit) for bit in range(len(classes))])


def get_labelled_classes(examples: Iterable[Example], card: ModelCard) -> tuple[str, ...]:
    """Return the card's classes that have at least ``MIN_NUCLEI`` nuclei or ``MIN_AREA_UM2`` of tissue labelled."""
    totals = np.sum([count_class_labels(example, card.task, card.classes) for example in examples], axis=0)
    min_count = MIN_NUCLEI if card.task == "cells" else MIN_AREA_UM2 / card.mpp**2
    return tuple(name for name, total in zip(card.classes, totals, strict=True) if total >= min_count)


def find_unlearned_types(card: ModelCard, network: UNet, training_examples: Sequence[Example]) -> list[str]:
    """Return the cell types that the network never predicts correctly, on validation or on training examples.

    If the model declared such a type, its count would be reported as 0 instead of null. If no type is ever correct,
    the network detects no nuclei at all, and the list is empty.
    """
    nonzero_metrics = {key.partition("/")[2] for key, score in card.scores.items() if score}
    unconfirmed = [index for index, name in enumerate(card.classes) if f"{name}_f1" not in nonzero_metrics]
    examples = [
        example
        for example in training_examples
        if count_class_labels(example, "cells", card.classes)[unconfirmed].any()
    ]
    if examples:
        training_scores = score_nuclei(NucleusDetector(card, network), examples[:_MAX_CHECKED_IMAGES])
        nonzero_metrics |= {metric for metric, score in training_scores.items() if score}
    unlearned = [name for name in card.classes if f"{name}_f1" not in nonzero_metrics]
    return unlearned if len(unlearned) < len(card.classes) else []


def find_inaccurate_types(card: ModelCard, min_f1: float) -> list[str]:
    """Return the types that were scored on held-out patients, and whose F1 is below ``min_f1`` in every set."""
    scores = {name: [f1 for key, f1 in card.scores.items() if key.endswith(f"/{name}_f1")] for name in card.classes}
    return [name for name, values in scores.items() if values and max(values) < min_f1]


def relabel_examples(examples: Iterable[Example], card: ModelCard, classes: Sequence[str]) -> None:
    """Re-encode labels in place from ``card.classes`` to ``classes``. A label that allows none of those becomes 0."""
    old_labels = np.arange(1 << len(card.classes))
    new_labels = sum((old_labels >> bit & 1) * encode_classes([name], classes) for bit, name in enumerate(card.classes))
    lookup_table = np.asarray(new_labels, np.uint16)
    for example in examples:
        example.allowed_types = int(lookup_table[example.allowed_types])
        if card.task == "tissue":
            example.tissue = lookup_table[example.tissue]
        elif example.types is not None:
            example.types = lookup_table[example.types]


def _get_class_rows(card: ModelCard) -> slice:
    """Return the rows of the head that hold class logits. In a nucleus network, row 0 is the detection logit."""
    start = 1 if card.task == "cells" else 0
    return slice(start, start + len(card.classes))


def resize_head[Network: UNet | VitNetwork](network: Network, card: ModelCard, classes: Sequence[str]) -> Network:
    """Change the network's head in place from ``card.classes`` to ``classes``, matching them by name.

    A new class is initialised to the mean of the old ones with a lower bias, so it is not predicted before training.
    """
    class_rows = _get_class_rows(card)
    for parameter_name, penalty in (("weight", 0.0), ("bias", _NEW_CLASS_LOGIT_PENALTY)):
        values = getattr(network.head, parameter_name).data
        leading_rows, old_rows, trailing_rows = values.tensor_split([class_rows.start, class_rows.stop])
        row_by_class = dict(zip(card.classes, old_rows, strict=True))
        initial_row = old_rows.mean(dim=0) - penalty
        new_rows = torch.stack([row_by_class.get(name, initial_row) for name in classes])
        setattr(network.head, parameter_name, nn.Parameter(torch.cat([leading_rows, new_rows, trailing_rows])))
    network.head.out_features = len(network.head.bias)
    return network


def _sample_labelled_embeddings(
    network: UNet, sampler: Sampler[Any], batch_count: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the (n, channels) embeddings and (n,) labels of the labelled nuclei or pixels in sampled batches."""
    embeddings, targets = [], []
    network.eval()
    with torch.no_grad():
        for _ in range(batch_count):
            batch = sampler.sample_batch(_PROBE_BATCH_SIZE)
            if isinstance(batch, NucleusBatch):
                embedding, labels = gather_sites(network.embed_pixels(batch.rgb), batch), batch.types
            else:
                embedding, labels = network.embed_pixels(batch.rgb)[:, ::2, ::2], mix_labels(batch)[:, ::2, ::2]
            embeddings.append(embedding[labels > 0].cpu())
            targets.append(labels[labels > 0].cpu())
    network.train()
    return torch.cat(embeddings), torch.cat(targets)


def fit_class_rows(network: UNet, sampler: Sampler[Any], batch_count: int) -> None:
    """Fit only the class rows of the head, by logistic regression on the body's embedding (a linear probe).

    At the learning rate that suits the body, a new class would take hundreds of steps to be predicted at all.
    """
    embeddings, labels = _sample_labelled_embeddings(network, sampler, batch_count)
    class_rows = _get_class_rows(sampler.card)
    weight, bias = network.head.weight.data[class_rows], network.head.bias.data[class_rows]
    initial_logits = nn.functional.linear(embeddings, weight.cpu(), bias.cpu())
    mean_embedding = embeddings.mean(dim=0)
    update = nn.Linear(len(mean_embedding), len(bias))
    optimiser = torch.optim.LBFGS(map(nn.init.zeros_, update.parameters()), max_iter=60, line_search_fn="strong_wolfe")

    def compute_loss() -> torch.Tensor:
        optimiser.zero_grad()
        logits = initial_logits + update(embeddings - mean_embedding)
        loss = compute_partial_cross_entropy(logits, labels) + _PROBE_L2_PENALTY * update.weight.square().sum()
        loss.backward()  # type: ignore[no-untyped-call]
        return loss.detach()

    optimiser.step(compute_loss)
    weight += update.weight.detach().to(weight.device)
    bias += update(-mean_embedding).detach().to(bias.device)
