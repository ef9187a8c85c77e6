"""The prognostic analysis of one cancer type."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import polars as pl

from histoatlas_core.array_types import BoolArray
from histoatlas_core.cohort.preprocessing import preprocess_features
from histoatlas_core.prediction.prognosis.associations import run_clinical_tests, run_roc_tests
from histoatlas_core.prediction.prognosis.config import PrognosisConfig
from histoatlas_core.prediction.prognosis.cutpoints import run_cutpoint_tests
from histoatlas_core.prediction.prognosis.models import fit_prognostic_model
from histoatlas_core.prediction.prognosis.outcomes import has_outcome, split_dataset
from histoatlas_core.statistics.inference.config import AssociationConfig
from histoatlas_core.statistics.inference.results import build_results_table

_EXTRA_FAMILY_COLUMNS = {"cutpoints": ("split",), "roc": ("split",), "clinical": ()}


class PrognosisCohort(NamedTuple):
    cancer_type: str
    patients: pl.DataFrame
    features: pl.DataFrame
    """Raw feature values, one row per patient."""
    definitions: pl.DataFrame
    """One row per ``feature``, with its ``family`` and whether it is ``logged``."""
    external: BoolArray
    """Mask of the patients in the external validation cohort."""
    recompute_features: Callable[[BoolArray], Sequence[pl.DataFrame]] | None = None
    """For features with fitted parameters: a function from training masks (sets, patients) to one ``features`` per set.
    """


def compute_prognosis_tables(
    cohort: PrognosisCohort,
    prognosis_config: PrognosisConfig,
    config: AssociationConfig,
    winsorize_percent: float,
    threads: int = 1,
) -> dict[str, pl.DataFrame]:
    """Fit and evaluate a prognostic model for each target and feature family, and test single features.

    Parameters
    ----------
    cohort : PrognosisCohort
        The patients and their features.
    prognosis_config : PrognosisConfig
        Targets, test fraction and tuning grid. A target that no development patient has is skipped.
    config : AssociationConfig
        Significance level, minimum sample sizes, resample counts and seed.
    winsorize_percent : float
        Percentage of each tail that is clipped, at limits taken from the training split.
    threads : int
        Number of threads. It does not affect the results.

    Returns
    -------
    dict of str to DataFrame
        ``metrics``, ``coefficients``, ``scores``, ``cutpoints``, ``curves``, ``roc`` and ``clinical``. A table that
        applies to no target is absent.
    """
    patients = cohort.patients
    features = cohort.features
    external = cohort.external
    targets = [
        target for target in dict.fromkeys(prognosis_config.targets) if has_outcome(patients, target)[~external].any()
    ]
    datasets = [
        split_dataset(patients, features, external, target, prognosis_config.test_share, config.seed)
        for target in targets
    ]
    training_masks = np.zeros((len(datasets), patients.height), bool)
    for mask, dataset in zip(training_masks, datasets, strict=True):
        mask[has_outcome(patients, dataset.target)] = dataset.split == "train"
    features_by_target = (
        cohort.recompute_features(training_masks) if cohort.recompute_features else [features] * len(datasets)
    )

    parts: dict[str, list[pl.DataFrame]] = defaultdict(list)
    for (family,), definitions in cohort.definitions.group_by("family", maintain_order=True):
        names = definitions["feature"].to_list()
        logged = definitions.filter("logged")["feature"].to_list()
        tests = run_clinical_tests(patients.filter(~external), features[names].filter(~external), config, threads)
        parts["clinical"].append(tests.with_columns(family=pl.lit(family)))
        for dataset, values in zip(datasets, features_by_target, strict=True):
            raw_dataset = replace(dataset, features=values[names].filter(has_outcome(patients, dataset.target)))
            transformed_dataset = replace(
                raw_dataset, features=preprocess_features(raw_dataset.features, logged, winsorize_percent=0)
            )
            model = fit_prognostic_model(
                transformed_dataset,
                winsorize_percent,
                config.get_horizon_days(cohort.cancer_type),
                prognosis_config,
                config,
            )
            tables = model._asdict()
            if dataset.outcome.time_days is None:
                tables["roc"] = run_roc_tests(raw_dataset, config, threads)
            else:
                tables["cutpoints"], tables["curves"] = run_cutpoint_tests(
                    raw_dataset, prognosis_config.cutpoint_min_share, config
                )
            labels = {"target": pl.lit(dataset.target), "family": pl.lit(family)}
            for name, table in tables.items():
                parts[name].append(table.with_columns(**labels).select(*labels, *table.columns))
    return {name: _finalize_table(name, frames, cohort.cancer_type, config) for name, frames in parts.items()}


def _finalize_table(name: str, parts: list[pl.DataFrame], cancer_type: str, config: AssociationConfig) -> pl.DataFrame:
    table = pl.concat(parts, how="diagonal").select(pl.lit(cancer_type).alias("cancer_type"), pl.all())
    if name not in _EXTRA_FAMILY_COLUMNS:
        return table
    labelled = table.with_columns(target_set=pl.lit(name), model=pl.lit("unadjusted"))
    family_columns = ("cancer_type", "target", "family", *_EXTRA_FAMILY_COLUMNS[name])
    return build_results_table(labelled, f"prognosis_{name}", family_columns, config)
