"""Univariate tests of each feature against the clinical variables. No model is trained, so no patients are held out."""

from typing import Any

import numpy as np
import polars as pl

from histoatlas_core.cohort.covariates import build_design
from histoatlas_core.prediction.prognosis.outcomes import PrognosisDataset, encode_stage
from histoatlas_core.prediction.roc import compute_delong_interval, compute_roc_vertices
from histoatlas_core.statistics.association.categorical import run_categorical_tests
from histoatlas_core.statistics.association.correlation import run_spearman_tests
from histoatlas_core.statistics.association.variables import encode_categorical_variables
from histoatlas_core.statistics.inference.config import AssociationConfig
from histoatlas_core.statistics.inference.status import EstimateStatus

ORDINAL_VARIABLES, CATEGORICAL_VARIABLES = ("age", "t_stage", "n_stage", "stage"), ("sex", "m_stage", "msi")
_AUC_COLUMNS = ("auc", "auc_low", "auc_high")
_ROC_SCHEMA = dict.fromkeys(_AUC_COLUMNS, pl.Float64()) | dict.fromkeys(("fpr", "tpr"), pl.List(pl.Float32))


def run_clinical_tests(
    patients: pl.DataFrame, features: pl.DataFrame, config: AssociationConfig, threads: int = 1
) -> pl.DataFrame:
    """Run Spearman tests against age and the ordinal stages, and rank tests between sexes, M stages and MSI groups."""
    values = features.to_numpy()
    design = build_design(patients, ())
    ordinal_values = patients.select("age", *map(encode_stage, ORDINAL_VARIABLES[1:])).to_numpy()
    tables = {
        ORDINAL_VARIABLES: run_spearman_tests(
            values, ordinal_values, ORDINAL_VARIABLES, design, config, threads
        ).with_columns(test=pl.lit("spearman")),
        CATEGORICAL_VARIABLES: run_categorical_tests(
            values, encode_categorical_variables(patients.select(CATEGORICAL_VARIABLES)), design, config, threads
        ),
    }
    labelled = (
        tests.with_columns(feature=np.repeat(features.columns, len(names)), target=np.tile(names, features.width))
        for names, tests in tables.items()
    )
    return pl.concat(labelled, how="diagonal")


def run_roc_tests(dataset: PrognosisDataset, config: AssociationConfig, threads: int = 1) -> pl.DataFrame:
    """Compute each feature's ROC curve and rank-sum test in the development and external cohorts."""
    tables = []
    for split in ("development", *dataset.held_out_splits[1:]):
        subset = dataset.select_rows((dataset.split == "external") == (split == "external"))
        values = subset.features.to_numpy()
        positive = subset.outcome.events
        groups = encode_categorical_variables(pl.DataFrame({dataset.target: np.where(positive, "yes", "no")}))
        tests = run_categorical_tests(values, groups, build_design(subset.patients, ()), config, threads)
        roc_rows: list[dict[str, Any]] = []
        for column, status in zip(values.T, tests["status"], strict=True):
            scores_and_labels = column[np.isfinite(column)], positive[np.isfinite(column)]
            if status == EstimateStatus.ok:
                roc_rows.append(
                    dict(zip(_AUC_COLUMNS, compute_delong_interval(*scores_and_labels, 1 - config.alpha), strict=True))
                    | compute_roc_vertices(*scores_and_labels)
                )
            else:
                roc_rows.append(dict.fromkeys(_ROC_SCHEMA))
        tests = tests.drop("group", "direction").hstack(pl.DataFrame(roc_rows, _ROC_SCHEMA))
        tables.append(tests.with_columns(feature=pl.Series(subset.features.columns), split=pl.lit(split)))
    return pl.concat(tables)
