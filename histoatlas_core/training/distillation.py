"""Knowledge distillation (Hinton et al. 2015): the teacher sees each crop in its original colours and focus.

The student sees the augmented crop, so it also learns to be invariant to stain and blur, on unlabelled images too.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from histoatlas_core.segmentation.networks.unet import UNet
from histoatlas_core.segmentation.networks.vit import VitNetwork
from histoatlas_core.segmentation.nuclei.outlines import RAYS
from histoatlas_core.training.batches import NucleusBatch, TissueBatch, mix_with_previous
from histoatlas_core.training.losses import (
    CENTRE_WEIGHT,
    OUTLINE_WEIGHT,
    TYPE_WEIGHT,
    compute_weighted_mean,
    unpack_labels,
)

_CLASS_WEIGHT, _FEATURE_WEIGHT = 1.5, 3.0


def _resize_maps(maps: Tensor, side: int) -> Tensor:
    """Average (batch, rows, columns, channels) maps to ``side`` rows and columns."""
    return functional.adaptive_avg_pool2d(maps.permute(0, 3, 1, 2), side).permute(0, 2, 3, 1)


def _compute_soft_cross_entropy(logits: Tensor, teacher_logits: Tensor) -> Tensor:
    return -(teacher_logits.softmax(dim=-1) * logits.log_softmax(dim=-1)).sum(dim=-1)


def _restrict_logits(logits: Tensor, labels: Tensor) -> Tensor:
    """Exclude the classes that ``labels`` (bit masks) rule out, so that a teacher's error cannot override a label."""
    return logits.masked_fill(~unpack_labels(labels, logits.shape[-1]), -1e4)


class Distiller(nn.Module):
    """Its only trainable weights project the student's embedding onto the patch tokens of a transformer teacher."""

    def __init__(self, teacher: UNet | VitNetwork, student_width: int) -> None:
        super().__init__()
        self.teacher = teacher.eval().requires_grad_(False)
        self.projection = nn.Linear(student_width, teacher.encoder.width if isinstance(teacher, VitNetwork) else 1)

    def compute_tissue_loss(self, embedding: Tensor, logits: Tensor, batch: TissueBatch) -> Tensor:
        """Match the teacher's class probabilities and, for a transformer, the direction of its centred tokens."""
        feature_loss: Tensor | float = 0
        if isinstance(self.teacher, VitNetwork):
            maps = self.teacher.encoder.get_feature_maps(batch.source_rgb)
            teacher_logits = self.teacher.apply_head(self.teacher.decode_maps(maps, batch.source_rgb))
            tokens = mix_with_previous(maps[:, -1] - maps[:, -1].mean(dim=(0, 1, 2)), batch.is_mixed)
            projected = self.projection(_resize_maps(embedding, tokens.shape[1]))
            feature_loss = 1 - functional.cosine_similarity(projected.float(), tokens.float(), dim=-1).mean()
        else:
            teacher_logits = self.teacher(batch.source_rgb)
        teacher_logits = _restrict_logits(_resize_maps(teacher_logits, logits.shape[1]), batch.labels)
        class_loss = _compute_soft_cross_entropy(logits, mix_with_previous(teacher_logits, batch.is_mixed)).mean()
        return _CLASS_WEIGHT * class_loss + _FEATURE_WEIGHT * feature_loss

    def compute_nucleus_loss(self, outputs: Tensor, batch: NucleusBatch) -> Tensor:
        """Match the teacher's centre scores everywhere, and its types and outlines near its centres."""
        targets = self.teacher(batch.source_rgb)
        centre_scores = targets[..., 0].sigmoid()
        type_targets = _restrict_logits(targets[..., 1:-RAYS], batch.allowed_types.view(-1, 1, 1))
        type_losses = _compute_soft_cross_entropy(outputs[..., 1:-RAYS], type_targets)
        outline_losses = (outputs[..., -RAYS:] - targets[..., -RAYS:]).abs().mean(dim=-1)
        weights = torch.relu(centre_scores - 0.2) ** 2
        return (
            CENTRE_WEIGHT * functional.binary_cross_entropy_with_logits(outputs[..., 0], centre_scores)
            + TYPE_WEIGHT * compute_weighted_mean(type_losses, weights)
            + OUTLINE_WEIGHT * compute_weighted_mean(outline_losses, weights)
        )
