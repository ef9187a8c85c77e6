"""The report's prediction section: the results and methods of prognosis, the classifier and the transport test."""

from dataclasses import dataclass
from typing import Any

import polars as pl

from histoatlas_assets.assets.report.context import ReportContext
from histoatlas_assets.assets.report.forest_table import ForestTable
from histoatlas_assets.reporting import formatting
from histoatlas_assets.reporting.formatting import SPLIT_LABELS, format_count, format_estimate

_MAX_MODELS = 24


@dataclass(frozen=True)
class PredictionSection:
    title: str
    summary: str
    forest: ForestTable
    note: str
    methods: str


def _build_gain_row(metric: dict[str, Any], cancer_type: str) -> dict[str, Any]:
    scores = f"{format_estimate(metric['clinical'])} → {format_estimate(metric['combined'])}"
    subtitle = (
        f"{formatting.format_family_name(metric['family'])} · {SPLIT_LABELS[metric['split']]} · "
        f"{formatting.METRIC_LABELS[metric['metric']]} {scores}"
    )
    return {
        "title": f"{formatting.OUTCOME_LABELS[metric['target']]} · {formatting.format_cohort_name(cancer_type)}",
        "subtitle": formatting.append_convergence_warning(subtitle, metric),
        "effect": metric["gain"],
        "ci_low": metric["gain_low"],
        "ci_high": metric["gain_high"],
        "n": metric["n"],
    }


def _summarize_prognosis(report: ReportContext) -> PredictionSection:
    """List the models by cancer type. Sorting them by gain would select on the held-out scores."""
    partitions = report.list_completed_tasks("prognosis")
    rows = [
        _build_gain_row(metric, partition.cancer_type)
        for partition in partitions
        for metric in partition.measures["headline"]
        if (metric["gain_low"], metric["gain_high"]) != (0, 0) or metric.get("converged") is False
    ]
    model_count, scored_count, gain_count = (
        sum(partition.measures[name] for partition in partitions) for name in ("models", "scored", "gains")
    )
    summary = (
        f"Of {format_count(model_count, 'model')}, {scored_count:,} could be scored on held-out patients. The interval "
        f"of what the features add to the clinical variables lies above 0 in {gain_count or 'none'}."
    )
    if scored_count > len(rows):
        summary += f" In {scored_count - len(rows):,}, the features change nothing; those are not drawn."
    note = (
        "The score with the clinical variables alone, and then with the features. Intervals are not corrected for the "
        "number of models."
    )
    if len(rows) > _MAX_MODELS:
        note += f" The other {len(rows) - _MAX_MODELS:,} are in prognosis/metrics."
    settings = partitions[0].inputs
    methods = (
        "Elastic-net Cox and logistic models of the clinical variables, alone and with each family of features, were "
        f"tuned by {settings['folds']}-fold cross-validation over "
        f"{format_count(len(settings['l1_ratios']), 'L1 ratio')}, and scored on the {100 * settings['test_share']:g}% "
        f"of patients who were held out{' and on a second cohort' if settings['external'] else ''}."
    )
    return PredictionSection("Prognosis", summary, ForestTable("Gain", rows[:_MAX_MODELS], 0), note, methods)


def _summarize_classifier(report: ReportContext) -> PredictionSection:
    measures, settings = report.get_measures("classifier"), report.settings.classifier
    assert settings
    metrics = pl.read_parquet(report.paths.get_classifier_table("metrics"), glob=False).drop_nulls("auc")
    rows = metrics.with_columns(
        title=pl.col("model").replace(formatting.CLASSIFIER_LABELS),
        subtitle=pl.col("split").replace(SPLIT_LABELS),
        effect="auc",
    ).to_dicts()
    training_methods = (
        f"Up to {settings.selected} features were chosen by minimum redundancy and maximum relevance for a lasso "
        "logistic regression and for linear and Gaussian support vector machines; a forest of "
        f"{settings.trees:,} trees used all features. Selection, scaling and fitting were repeated in each of "
        f"{settings.folds} folds, by patient."
    )
    methods = "A previously trained classifier was applied without refitting." if settings.saved else training_methods
    return PredictionSection(
        "Classifier",
        f"It distinguishes {measures['positive']} from {measures['negative']} in “{measures['label']}”, and was "
        f"trained on {format_count(measures['n_training'], 'patient')}.",
        ForestTable("AUC", rows, 0.5),
        "No model was scored on a patient that it was trained on. Chance is 0.5." if rows else "No patient was scored.",
        f"{methods} Intervals are DeLong’s, at 95%.",
    )


def _summarize_transport(report: ReportContext) -> PredictionSection:
    measures, settings = report.get_measures("transport"), report.settings.transport
    assert settings
    contrasts, metrics = (
        pl.read_parquet(report.paths.get_transport_table(name), glob=False) for name in ("contrasts", "metrics")
    )
    sample_counts = dict(metrics["split", "n"].iter_rows())
    rows = [
        row | {"title": SPLIT_LABELS[row["split"]], "subtitle": "", "n": sample_counts[row["split"]]}
        for row in contrasts.filter(contrast="gain").to_dicts()
    ]
    return PredictionSection(
        "Transport",
        measures["summary"],
        ForestTable("Gain in AUC", rows, 0),
        f"The gain of {measures['block']} over {measures['baseline']} in predicting “{measures['label']}”, with "
        f"increasingly strict separation of training and test data. The rule requires {measures['min_gain']:g}.",
        "Features were standardised on the training part and classified by shrinkage linear discriminant analysis with "
        f"equal priors. Intervals cover {100 * measures['confidence']:g}%, from {settings.bootstraps:,} bootstraps of "
        f"{measures['unit']}s.",
    )


def summarize_predictions(report: ReportContext) -> list[PredictionSection]:
    builders = {
        "prognosis": _summarize_prognosis,
        "classifier": _summarize_classifier,
        "transport": _summarize_transport,
    }
    return [summarize(report) for name, summarize in builders.items() if report.list_completed_tasks(name)]
