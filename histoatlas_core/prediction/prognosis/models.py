"""The model of one feature family and one outcome, fitted on the training split and evaluated on the others."""

from typing import Any, NamedTuple

import numpy as np
import polars as pl

from histoatlas_core.prediction.prognosis.config import PrognosisConfig
from histoatlas_core.prediction.prognosis.elastic_net import ElasticNetFit, Predictors, fit_elastic_net
from histoatlas_core.prediction.prognosis.metrics import (
    ESTIMATE_COLUMNS,
    PROGNOSIS_MODELS,
    compare_risk_scores,
    get_metric_names,
)
from histoatlas_core.prediction.prognosis.outcomes import PrognosisDataset, build_clinical_terms
from histoatlas_core.prediction.prognosis.refit import fit_unpenalized_model
from histoatlas_core.statistics.inference.config import AssociationConfig
from histoatlas_core.statistics.inference.status import EstimateStatus

_EVENTS_PER_FEATURE = 10
_METRICS_SCHEMA: dict[str, Any] = (
    dict.fromkeys(("split", "metric"), pl.String)
    | dict.fromkeys(("n", "n_events"), pl.Int64)
    | dict.fromkeys((*ESTIMATE_COLUMNS, "horizon_days", "l1_ratio", "penalty"), pl.Float64)
    | dict.fromkeys(("n_features", "n_chosen"), pl.Int64)
    | {"converged": pl.Boolean}
    | dict.fromkeys(("covariates", "status"), pl.String)
    | {f"{model}_{axis}": pl.List(pl.Float32) for model in PROGNOSIS_MODELS for axis in ("fpr", "tpr")}
)
_COEFFICIENTS_SCHEMA: dict[str, Any] = (
    {"split": pl.String, "term": pl.String, "clinical": pl.Boolean, "penalised_coefficient": pl.Float64}
    | {"n": pl.Int64, "n_events": pl.Int64, "effect_name": pl.String}
    | dict.fromkeys(("effect", "ci_low", "ci_high", "p_value"), pl.Float64)
    | {"status": pl.String}
)
_SCORES_SCHEMA: dict[str, Any] = dict.fromkeys(("split", "patient"), pl.String) | dict.fromkeys(
    PROGNOSIS_MODELS, pl.Float64
)


class PrognosticModelTables(NamedTuple):
    metrics: pl.DataFrame
    coefficients: pl.DataFrame
    scores: pl.DataFrame


def fit_prognostic_model(
    dataset: PrognosisDataset,
    winsorize_percent: float,
    horizon_days: float,
    prognosis_config: PrognosisConfig,
    config: AssociationConfig,
) -> PrognosticModelTables:
    """Fit and evaluate the clinical and combined models. Patients with none of the features are excluded from both."""
    dataset = dataset.select_rows(
        dataset.features.select(pl.any_horizontal(pl.all().is_not_null())).to_series().to_numpy()
    )
    status = dataset.get_sample_size_status(config)
    scores = None
    model_info: dict[str, Any] = {"n_features": dataset.features.width}
    coefficients = pl.DataFrame(schema=_COEFFICIENTS_SCHEMA)
    score_table = pl.DataFrame(schema=_SCORES_SCHEMA)
    if status is EstimateStatus.ok:
        covariates, clinical = build_clinical_terms(dataset, config.max_covariate_missing)
        predictors = Predictors(clinical, dataset.features, winsorize_percent, config.max_covariate_missing)
        fit = fit_elastic_net(predictors, dataset.outcome, dataset.split == "train", prognosis_config, config.seed)
        scores = np.array([(weights[:, None] * fit.terms).sum(axis=0) for weights in (fit.clinical, fit.combined)])
        model_info |= {"covariates": ", ".join(covariates), "l1_ratio": fit.l1_ratio, "penalty": fit.penalty}
        model_info["converged"] = fit.converged
        model_info["n_chosen"] = np.count_nonzero(fit.combined[1 + clinical.width :])
        coefficients = _build_coefficient_table(dataset, clinical.columns, fit, config)
        score_table = pl.DataFrame([dataset.split, dataset.patients["patient"], *scores], _SCORES_SCHEMA, orient="col")
    metrics = []
    for split in dataset.held_out_splits:
        rows = dataset.split == split
        outcome = dataset.outcome.select_rows(rows)
        metric_rows: Any = [
            {"status": (EstimateStatus.few_events if status is EstimateStatus.ok else status).value}
        ] * 2
        if scores is not None and outcome.is_scorable:
            metric_rows = compare_risk_scores(scores[:, rows], outcome, horizon_days, config)
        for metric, row in zip(get_metric_names(outcome), metric_rows, strict=True):
            metrics.append({"split": split, "metric": metric} | outcome.counts | model_info | row)
    return PrognosticModelTables(pl.DataFrame(metrics, _METRICS_SCHEMA), coefficients, score_table)


def _build_coefficient_table(
    dataset: PrognosisDataset, clinical: list[str], fit: ElasticNetFit, config: AssociationConfig
) -> pl.DataFrame:
    """Tabulate the clinical terms and the selected features, largest first, with an unpenalised refit in each split.

    The refit includes one feature per ``_EVENTS_PER_FEATURE`` training events.
    """
    names = [*clinical, *dataset.features.columns]
    penalised = fit.combined[1:]
    terms = fit.terms[1:]
    clinical_indices = [index for index in range(len(clinical)) if terms[index].any()]
    feature_indices = [index for index in (-np.abs(penalised)).argsort() if index >= len(clinical) and penalised[index]]
    max_feature_count = max(
        dataset.outcome.select_rows(dataset.split == "train").effective_event_count // _EVENTS_PER_FEATURE, 1
    )
    labels = pl.DataFrame(
        [(names[index], index < len(clinical), penalised[index]) for index in clinical_indices + feature_indices],
        {name: _COEFFICIENTS_SCHEMA[name] for name in ("term", "clinical", "penalised_coefficient")},
        orient="row",
    )
    tables = [pl.DataFrame(schema=_COEFFICIENTS_SCHEMA)]
    for split, rows in dataset.iter_split_masks():
        outcome = dataset.outcome.select_rows(rows)
        refit = fit_unpenalized_model(
            terms[clinical_indices + feature_indices[:max_feature_count]][:, rows], outcome, config
        )
        table = pl.concat([labels[: refit.height].hstack(refit), labels[refit.height :]], how="diagonal")
        counts = (pl.lit(count, pl.Int64).alias(name) for name, count in outcome.counts.items())
        tables.append(table.with_columns(*counts, pl.col("status").fill_null("not refitted"), split=pl.lit(split)))
    return pl.concat(tables, how="diagonal")
