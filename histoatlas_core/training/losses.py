"""Supervised losses for partial labels. They use masks instead of indexing, so that every shape is static."""

import torch
from torch import Tensor
from torch.nn import functional

from histoatlas_core.segmentation.nuclei.outlines import RAYS
from histoatlas_core.training.batches import NucleusBatch, TissueBatch

CENTRE_WEIGHT, TYPE_WEIGHT, OUTLINE_WEIGHT = 10, 0.7, 2.5


def compute_weighted_mean(values: Tensor, weights: Tensor) -> Tensor:
    """Return the weighted mean, which is 0 if all ``weights`` are."""
    return (values * weights).sum() / weights.sum().clamp(min=1)


def unpack_labels(labels: Tensor, class_count: int) -> Tensor:
    """Expand bit masks to a last axis of booleans. An unlabelled item (0) allows every class."""
    bits = (labels[..., None] >> torch.arange(class_count, device=labels.device)) & 1
    return (bits == 1) | (labels[..., None] == 0)


def compute_partial_cross_entropy(
    logits: Tensor, labels: Tensor, smoothing: float = 0.03, class_weights: Tensor | None = None
) -> Tensor:
    """Return the mean negative log probability of the allowed classes (a bit mask), over the labelled items."""
    log_probabilities, is_allowed = logits.log_softmax(dim=-1), unpack_labels(labels, logits.shape[-1])
    losses = -log_probabilities.masked_fill(~is_allowed, -1e4).logsumexp(dim=-1)
    weights = (labels > 0).float()
    if class_weights is not None:
        weights = weights * torch.where(is_allowed, class_weights, torch.inf).amin(dim=-1)
    return compute_weighted_mean((1 - smoothing) * losses - smoothing * log_probabilities.mean(dim=-1), weights)


def compute_share_loss(logits: Tensor, is_counted: Tensor, minimum_shares: Tensor) -> Tensor:
    """Return the multiple-instance loss of images that are labelled only by lower bounds on their class shares.

    For a bound of 0.8, the 80% of the counted cells in which the class is most probable are its positive examples.
    ``logits`` is (batch, rows, columns, classes), and ``minimum_shares`` is (batch, classes).
    """
    losses = -logits.log_softmax(dim=-1).flatten(1, 2).transpose(1, 2)
    is_counted = is_counted.flatten(1)[:, None]
    sorted_losses = losses.masked_fill(~is_counted, 1e4).sort(dim=-1).values
    positive_counts = (minimum_shares * is_counted.sum(dim=-1)).floor()
    is_positive = torch.arange(losses.shape[-1], device=logits.device) < positive_counts[..., None]
    return (sorted_losses * is_positive).sum() / is_counted.numel()


def mix_labels(batch: TissueBatch) -> Tensor:
    """Return the labels of the mixed images."""
    return torch.where(batch.is_mixed, batch.labels.roll(1, 0), batch.labels)


def compute_tissue_loss(logits: Tensor, batch: TissueBatch, class_weights: Tensor, whitespace_label: int) -> Tensor:
    """Cells whose label includes the bit ``whitespace_label`` can be glass, so they do not count towards a share."""
    labels = mix_labels(batch)
    is_tissue = (labels > 0) & (labels & whitespace_label == 0)
    return (
        compute_partial_cross_entropy(logits, labels, class_weights=class_weights)
        + compute_share_loss(logits, is_tissue & ~batch.is_mixed, batch.minimum_shares)
        + compute_share_loss(logits, is_tissue & batch.is_mixed, batch.minimum_shares.roll(1, 0))
    )


def gather_sites(maps: Tensor, batch: NucleusBatch) -> Tensor:
    """Select the (batch, sites, channels) values of (batch, rows, columns, channels) maps."""
    return maps.flatten(1, 2).take_along_dim(batch.site_indices[..., None], dim=1)


def compute_nucleus_loss(outputs: Tensor, batch: NucleusBatch, class_weights: Tensor) -> Tensor:
    """Return the sum of the centre, type and outline losses. Nuclei labelled as points contribute to the first two."""
    centre_losses = functional.binary_cross_entropy_with_logits(
        outputs[..., 0], batch.centre_scores.clamp(min=0), reduction="none"
    )
    values = gather_sites(outputs, batch)
    outline_losses = (values[..., -RAYS:] - batch.radii_um.clamp(0.5, 30).log()).abs().mean(dim=-1)
    return (
        CENTRE_WEIGHT * compute_weighted_mean(centre_losses, batch.centre_scores >= 0)
        + TYPE_WEIGHT * compute_partial_cross_entropy(values[..., 1:-RAYS], batch.types, class_weights=class_weights)
        + OUTLINE_WEIGHT * compute_weighted_mean(outline_losses, batch.radii_um.isfinite().all(dim=-1))
    )
