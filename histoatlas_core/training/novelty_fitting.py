"""Fit a trained tissue network's novelty scorer, and calibrate it on held-out patients."""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import replace

import numpy as np
import torch
from sklearn.cluster import KMeans

from histoatlas_core.labels import Tissue
from histoatlas_core.segmentation.networks.inference import AbstainingTissueSegmenter
from histoatlas_core.segmentation.networks.model_card import ModelCard
from histoatlas_core.segmentation.networks.novelty import DIMENSIONS, PROTOTYPE_COUNT, NoveltyScorer
from histoatlas_core.segmentation.networks.unet import UNet
from histoatlas_core.segmentation.out_of_domain import compute_regional_novelty
from histoatlas_core.segmentation.stain_scaling import build_stain_scaler
from histoatlas_core.training.batches import TissueSampler
from histoatlas_core.training.examples import Example

_CROP_COUNT, _BATCH_SIZE, _CELL_STRIDE = 3000, 50, 7
_WHITENING_EXPONENT = 0.25


@torch.no_grad()
def fit_novelty_scorer(network: UNet, sampler: TissueSampler) -> NoveltyScorer:
    """Cluster the embeddings of augmented training crops, so that other stains and scanners stay in domain."""
    batch_count = -(-min(_CROP_COUNT, 20 * len(sampler.examples)) // _BATCH_SIZE)
    maps = (network.eval().embed_pixels(sampler.sample_batch(_BATCH_SIZE).rgb) for _ in range(batch_count))
    embeddings = torch.cat([each[:, 3::_CELL_STRIDE, 3::_CELL_STRIDE].flatten(0, 2) for each in maps]).cpu()
    scorer = NoveltyScorer(embeddings.shape[1]).requires_grad_(False)
    variances, axes = (each.flip(-1)[..., :DIMENSIONS] for each in torch.linalg.eigh(embeddings.T.cov()))
    scorer.projection.weight.zero_()[: len(variances)] = (axes / variances.clamp(min=1e-6) ** _WHITENING_EXPONENT).T
    scorer.projection.bias.copy_(-scorer.projection.weight @ embeddings.mean(dim=0))
    vectors = np.unique(scorer.project_embedding(embeddings).numpy().round(4), axis=0)
    clusters = KMeans(min(PROTOTYPE_COUNT, -(-len(vectors) // 4)), n_init=1, max_iter=30, random_state=0).fit(vectors)
    centres = torch.nn.functional.normalize(torch.from_numpy(clusters.cluster_centers_), dim=1)
    scorer.prototypes[: len(centres)] = centres
    terms = scorer.compute_terms(embeddings, deepcopy(network.head).cpu()(embeddings))
    # Both terms get the same spread, and the mean score starts at half the threshold, where uint8 can represent it.
    scorer.term_weights /= terms.std(dim=0)
    scorer.term_weights /= 2 * (terms @ scorer.term_weights).mean()
    return scorer


def add_novelty_scorer(
    card: ModelCard, network: UNet, sampler: TissueSampler, held_out: Sequence[Example], quantile: float
) -> tuple[ModelCard, UNet]:
    """Return a copy of the model that abstains on ``1 - quantile`` of the tissue in the ``held_out`` images."""
    card, network = replace(card, scores_novelty=True), deepcopy(network)
    network.novelty = fit_novelty_scorer(network, sampler).to(sampler.device)
    segmenter, scores = AbstainingTissueSegmenter(card, network), []
    for example in held_out:
        values = segmenter.segment_with_novelty(build_stain_scaler([example.rgb])(example.rgb))
        scores.append(compute_regional_novelty(values)[values[..., 0] != Tissue.whitespace])
    network.novelty.term_weights /= float(np.quantile(np.concatenate(scores), quantile))
    return card, network
