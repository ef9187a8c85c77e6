"""The transport test, from a table of samples to its result tables."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from histoatlas_core.array_types import Float64Array
from histoatlas_core.prediction.transport import splits
from histoatlas_core.prediction.transport.conditions import (
    GAIN_CONTRASTS,
    Contrast,
    compute_contrasts,
    evaluate_conditions,
    evaluate_kleene_or,
)
from histoatlas_core.prediction.transport.config import PassRuleConfig
from histoatlas_core.prediction.transport.lda import predict_held_out_scores
from histoatlas_core.prediction.transport.scoring import MIN_UNITS, GroupedScores, PatientScorer, SlideScorer
from histoatlas_core.prediction.transport.splits import Fold, encode_groups
from histoatlas_core.statistics.inference.resampling import StratifiedResampler


class InsufficientSamplesError(ValueError):
    """There are too few samples to score any split."""


class BlockComparison(NamedTuple):
    blocks: Mapping[str, Sequence[str]]
    """The columns of each block. Each block is also scored by itself."""
    baseline: tuple[str, ...]
    """Names of the baseline's blocks. If there are none, ``block`` is compared with chance."""
    block: tuple[str, ...]
    strong_baseline: tuple[str, ...] = ()
    strong_block: tuple[str, ...] = ()

    @property
    def roles(self) -> dict[str, tuple[str, ...]]:
        roles = {"baseline": self.baseline, "block": self.block, "both": self.baseline + self.block}
        strong = {"strong_baseline": self.strong_baseline, "strong_both": self.strong_baseline + self.strong_block}
        return roles | (strong if self.strong_block else {})

    def get_columns(self, blocks: Sequence[str]) -> list[str]:
        return list(dict.fromkeys(column for block in blocks for column in self.blocks[block]))


class TransportResult(NamedTuple):
    summary: dict[str, Any]
    tables: dict[str, pl.DataFrame]


def _format_representation_name(blocks: Sequence[str]) -> str:
    return " + ".join(blocks) or "chance"


def _build_table(rows: Sequence[Sequence[Any]], **types: type) -> pl.DataFrame:
    return pl.DataFrame(rows, types, orient="row").fill_nan(None)


class _TransportEvaluator:
    def __init__(
        self,
        samples: pl.DataFrame,
        features: pl.DataFrame,
        comparison: BlockComparison,
        rule: PassRuleConfig,
        seed: int,
    ):
        self.samples = samples
        self.features = features
        self.comparison = comparison
        self.rule = rule
        self.seed = seed
        self.labels = samples["label"].to_numpy()
        self.names = {role: _format_representation_name(blocks) for role, blocks in comparison.roles.items()}
        self.slides = encode_groups(samples, "slide")
        self.scorer: SlideScorer | PatientScorer = SlideScorer(
            samples, 1 - rule.slide_confidence, rule.bootstraps, seed
        )
        if self.scorer.unit_count < MIN_UNITS:
            self.scorer = PatientScorer(samples, 1 - rule.patient_confidence, rule.bootstraps, seed)
        self.folds, self.not_run = self._build_splits()

    def _build_splits(self) -> tuple[dict[str, list[Fold]], dict[str, str]]:
        """Return the folds of each split, from easiest to hardest, and the reason for each split that is skipped.

        If labels belong to patients, there is no split within a patient, because it would leak the label.
        """
        samples = self.samples
        rng = np.random.default_rng(self.seed)
        folds = {}
        not_run = {}
        if self.scorer.unit == "patient":
            folds["patient"] = splits.split_by_patient(
                samples, encode_groups(samples, "label", "stratum"), rng, buffer=False
            )
        else:
            folds["random"] = splits.split_randomly(samples, rng)
            if samples.drop_nulls(["x", "y"]).height:
                folds["region"] = splits.split_by_region(samples)
            else:
                not_run["region"] = "the patches have no positions"
            folds["slide"] = splits.split_by_patient(samples, encode_groups(samples, "site"), rng, buffer=True)
        if samples["site"].drop_nulls().n_unique() > 1:
            return folds | {"site": splits.split_by_site(samples)}, not_run
        return folds, not_run | {"site": "under two sites are known"}

    def get_feature_matrix(self, columns: Sequence[str]) -> Float64Array:
        return self.features[columns].to_numpy(order="c").astype(float) if columns else np.empty((len(self.labels), 0))

    def score_split(self, values: Float64Array, split: str) -> GroupedScores | None:
        scores, slide_means = predict_held_out_scores(values, self.labels, self.folds[split], self.slides)
        if isinstance(self.scorer, SlideScorer):
            return self.scorer.group_scores(scores, slide_means)
        return self.scorer.group_scores(scores, split)

    def score_all_splits(self) -> dict[tuple[str, tuple[str, ...]], GroupedScores]:
        """Return scores keyed by split and blocks. A split that cannot be scored is moved to ``not_run``."""
        roles = self.comparison.roles
        scored: dict[tuple[str, tuple[str, ...]], GroupedScores] = {}
        for split in list(self.folds):
            representations = dict.fromkeys([*roles.values(), *((block,) for block in self.comparison.blocks)])
            split_scores = {
                blocks: self.score_split(self.get_feature_matrix(self.comparison.get_columns(blocks)), split)
                for blocks in representations
            }
            if all(split_scores[blocks] for blocks in roles.values()):
                scored |= {
                    (split, blocks): grouped_scores for blocks, grouped_scores in split_scores.items() if grouped_scores
                }
                continue
            del self.folds[split]
            requirement = (
                "slides hold both classes" if self.scorer.unit == "slide" else "patients of a class can be compared"
            )
            qualifier = " within a site" if split == "site" and self.scorer.unit == "patient" else ""
            self.not_run[split] = f"under {MIN_UNITS} {requirement}{qualifier}, or a class is missing from training"
        return scored

    def iter_permutation_controls(
        self, scored: Mapping[tuple[str, tuple[str, ...]], GroupedScores]
    ) -> Iterator[tuple[str, str, int, float]]:
        """Yield each gain recomputed with every added column permuted independently within site."""
        sites = encode_groups(self.samples, "site")
        roles = self.comparison.roles
        order = sites.argsort(kind="stable")
        resampler = StratifiedResampler(sites[order], self.seed, stream=1)
        for name, (reference_role, extended_role) in (
            (name, pair) for name, pair in GAIN_CONTRASTS.items() if pair[1] in roles
        ):
            values = self.get_feature_matrix(self.comparison.get_columns(roles[extended_role]))
            reference_width = len(self.comparison.get_columns(roles[reference_role]))
            added = values[order, reference_width:]
            for shuffle in range(self.rule.shuffles):
                permutations = resampler.draw_permutations(added.shape[1], shuffle * added.shape[1]).T
                values[order, reference_width:] = np.take_along_axis(added, permutations, axis=0)
                for split in self.folds:
                    if shuffled := self.score_split(values, split):
                        yield name, split, shuffle, shuffled.auc - scored[split, roles[reference_role]].auc

    def iter_site_aucs(self, scored: GroupedScores) -> Iterator[tuple[str, int, float]]:
        sites = self.scorer.cases["site"]
        group_sites = sites.gather([part[0] for part in scored.groups]).to_numpy()
        sizes = np.array([1 if self.scorer.unit == "slide" else len(part) for part in scored.groups])
        for site in sites.drop_nulls().unique().sort():
            is_in_site = group_sites == site
            auc = (
                np.average(scored.group_aucs[is_in_site], weights=scored.weights[is_in_site])
                if is_in_site.any()
                else np.nan
            )
            yield site, int(sizes[is_in_site].sum()), float(auc)


def run_transport_test(
    samples: pl.DataFrame, features: pl.DataFrame, comparison: BlockComparison, rule: PassRuleConfig, seed: int
) -> TransportResult:
    """Score a baseline with and without a feature block on increasingly hard splits, and apply the pass rule.

    Scores are per slide if at least five slides contain both classes, and otherwise per patient.

    Parameters
    ----------
    samples : DataFrame
        Columns ``sample``, ``patient`` and a Boolean ``label``; and, null where missing, ``slide``, ``x``, ``y`` and
        the patient's ``site`` and ``stratum``.
    features : DataFrame
        Feature values with the same rows. A sample that lacks a whole compared block is dropped from every
        representation.
    comparison : BlockComparison
        The blocks and their roles.
    rule : PassRuleConfig
        Conditions, thresholds and resample counts.
    seed : int
        Seed of the folds and resamples.

    Returns
    -------
    TransportResult
        The summary, and the tables ``metrics``, ``contrasts``, ``conditions``, ``controls``, ``roc``, ``sites`` and
        ``predictions``.

    Raises
    ------
    InsufficientSamplesError
        If a class is absent, or the easiest split cannot be scored.
    """
    compared_blocks = {block for blocks in comparison.roles.values() for block in blocks}
    has_block = (
        pl.any_horizontal(pl.selectors.by_name(comparison.blocks[block]).is_not_nan()) for block in compared_blocks
    )
    is_complete = features.select(pl.all_horizontal(has_block)).to_series().fill_null(False)
    samples = samples.filter(is_complete)
    features = features.filter(is_complete)
    if samples["label"].n_unique() < 2:
        raise InsufficientSamplesError(
            f"{samples.height} of {len(is_complete)} samples have every block, and they do not include both classes"
        )
    evaluator = _TransportEvaluator(samples, features, comparison, rule, seed)
    scorer = evaluator.scorer
    scored = evaluator.score_all_splits()
    if not {"random", "patient"} & evaluator.folds.keys():
        raise InsufficientSamplesError(evaluator.not_run.get("patient") or evaluator.not_run["random"])
    estimates = {key: scorer.estimate_metrics(grouped_scores) for key, grouped_scores in scored.items()}
    aucs = {
        (split_name, role): estimates[split_name, blocks][0]
        for split_name in evaluator.folds
        for role, blocks in comparison.roles.items()
    }
    contrasts = compute_contrasts(aucs, evaluator.names, list(evaluator.folds), rule)
    condition_results = evaluate_conditions(contrasts, scorer.unit, bool(comparison.strong_block), rule)
    controls = _build_table(
        list(evaluator.iter_permutation_controls(scored)), contrast=str, split=str, shuffle=int, effect=float
    )

    metrics, curves, predictions, sites = [], [], [], []
    for (split, blocks), grouped_scores in scored.items():
        numbers = (number for estimate in estimates[split, blocks] for number in (estimate.value, *estimate.interval))
        metrics.append(
            (
                split,
                _format_representation_name(blocks),
                len(comparison.get_columns(blocks)),
                scorer.count_scored_units(grouped_scores),
                *numbers,
            )
        )
        key_columns = pl.lit(split).alias("split"), pl.lit(_format_representation_name(blocks)).alias("representation")
        curves.append(grouped_scores.compute_mean_roc_curve().select(*key_columns, "fpr", "tpr"))
        cases = scorer.cases.select(*key_columns, "sample", "slide", "patient", "site", "label")
        cases = cases.with_columns(log_odds=grouped_scores.log_odds, score=grouped_scores.scores)
        predictions.append(cases.drop_nans("score"))
        if split == "site":
            sites += [
                (site, _format_representation_name(blocks), *row)
                for site, *row in evaluator.iter_site_aucs(grouped_scores)
            ]
    metric_columns = (
        "auc",
        "ci_low",
        "ci_high",
        *(f"balanced_accuracy{suffix}" for suffix in ("", "_ci_low", "_ci_high")),
    )
    conditions = [
        (name, description, name in rule.pass_if, met) for name, (met, description) in condition_results.items()
    ]
    tables = {
        "metrics": _build_table(
            metrics, split=str, representation=str, n_features=int, n=int, **dict.fromkeys(metric_columns, float)
        ),
        "contrasts": _build_contrast_table(contrasts, controls),
        "conditions": _build_table(conditions, condition=str, description=str, in_rule=bool, met=bool),
        "controls": controls,
        "roc": pl.concat(curves),
        "sites": _build_table(sites, site=str, representation=str, n=int, auc=float),
        "predictions": pl.concat(predictions),
    }
    summary = {
        "passed": evaluate_kleene_or(met for name, (met, _) in condition_results.items() if name in rule.pass_if),
        "survives_site": condition_results["survives_site"].met,
        "unit": scorer.unit,
        "confidence": rule.slide_confidence if scorer.unit == "slide" else rule.patient_confidence,
        "min_gain": rule.min_gain,
        "baseline": evaluator.names["baseline"],
        "block": evaluator.names["block"],
        "samples": samples.height,
        "dropped": len(is_complete) - samples.height,
        "units": scorer.unit_count,
        "sites": samples["site"].drop_nulls().n_unique(),
        "splits_not_run": evaluator.not_run,
    }
    return TransportResult(summary, tables)


def _build_contrast_table(contrasts: Mapping[tuple[str, str], Contrast], controls: pl.DataFrame) -> pl.DataFrame:
    rows = []
    for (name, split), (estimate, description, threshold) in contrasts.items():
        shuffled = controls.filter(contrast=name, split=split)["effect"].to_numpy()
        p_value = (np.sum(shuffled >= estimate.value - 1e-12) + 1) / (len(shuffled) + 1) if len(shuffled) else None
        rows.append((name, split, description, estimate.value, *estimate.interval, threshold, p_value))
    numbers = dict.fromkeys(("effect", "ci_low", "ci_high", "threshold", "control_p_value"), float)
    return _build_table(rows, contrast=str, split=str, description=str, **numbers)
