"""Simulated hospitals, in which what each block knows about the label is planted."""

import numpy as np
import polars as pl

from histoatlas_core.prediction.transport.analysis import BlockComparison, run_transport_test
from histoatlas_core.prediction.transport.config import PassRuleConfig

BLOCKS = {"base": ["b0", "b1", "b2"], "new": ["n0", "n1", "n2", "n3", "n4"]}
QUESTION = BlockComparison(BLOCKS, ("base",), ("new",))


def _simulate_features(rng, labels, slides, sites, real, local, offsets=0.5):
    """``real`` shifts positives alike everywhere. ``local`` shifts them in a column that is each site's own."""
    values = rng.normal(size=(len(labels), 8))
    values += rng.normal(0, 0.5, (slides.max() + 1, 8))[slides] + rng.normal(0, offsets, (sites.max() + 1, 8))[sites]
    values[:, 0] += labels
    values[:, 3] += real * labels
    values[np.arange(len(labels)), 3 + sites % 5] += local * labels
    return pl.DataFrame(values, BLOCKS["base"] + BLOCKS["new"])


def _build_sample_table(labels, slides, patients, sites, **places):
    names = {"sample": np.arange(len(labels)), "slide": slides, "patient": patients, "site": sites}
    nowhere = dict.fromkeys("xy", pl.lit(None, pl.Float64))
    return pl.DataFrame(names).cast(pl.String).with_columns(label=labels, stratum=pl.lit("all"), **nowhere | places)


def simulate_patches(seed, real=0.0, local=0.0, slides=25, each=100):
    """Five sites, and slides on which the label changes from patch to patch."""
    rng, slide = np.random.default_rng(seed), np.repeat(np.arange(slides), each)
    labels = rng.random(len(slide)) < rng.uniform(0.3, 0.7, slides)[slide]
    x, y = rng.uniform(0, [[3000], [1000]], (2, len(slide)))
    return _build_sample_table(labels, slide, slide, slide % 5, x=x, y=y), _simulate_features(
        rng, labels, slide, slide % 5, real, local
    )


def simulate_patients(seed, real=0.0, confounded=False, count=200, fields=3):
    """Five sites, and two slides a patient. If ``confounded``, sites differ in their share of positives and in n0."""
    rng, slide = np.random.default_rng(seed), np.repeat(np.arange(2 * count), fields)
    patient = slide // 2
    shares = np.linspace(0.15, 0.85, 5) if confounded else np.full(5, 0.5)
    labels = (rng.random(count) < shares[np.arange(count) % 5])[patient]
    features = _simulate_features(rng, labels, patient, patient % 5, real, 0)
    return _build_sample_table(labels, slide, patient, patient % 5), features.with_columns(
        pl.col("n0") + 3 * confounded * (patient % 5)
    )


def run_transport_analysis(samples, features, question=QUESTION, **rule):
    return run_transport_test(
        samples, features, question, PassRuleConfig(**{"bootstraps": 2000, "shuffles": 0} | rule), seed=0
    )
