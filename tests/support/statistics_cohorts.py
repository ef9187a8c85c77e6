"""Simulated patients and reference computations for the tests of the statistical estimators."""

import numpy as np
import polars as pl
from scipy.stats import rankdata

from histoatlas_core.cohort.covariates import MODEL_COVARIATES, build_design
from histoatlas_core.statistics.inference.config import AssociationConfig
from histoatlas_core.statistics.inference.resampling import StratifiedResampler, compute_expanded_alpha


def simulate_patients(n, types=1):
    rng = np.random.default_rng(1000)  # a seed that no test uses for its features
    return pl.DataFrame(
        {
            "patient": [f"p{index:05}" for index in range(n)],
            "cancer_type": rng.choice(list("ABCDEFGH"[:types]), n),
            "age": rng.normal(62, 10, n).round(),
            "sex": rng.choice(["female", "male"], n),
            "stage": rng.choice(["I", "II", "III", "IV"], n),
            "purity": rng.uniform(0.2, 1, n).round(2),
            "site": rng.choice(["north", "south", "west"], n),
        }
    )


def build_test_design(patients, model):
    return build_design(patients, MODEL_COVARIATES[model])


def simulate_survival(rng, log_hazard, follow_up_days=3000, step_days=1):
    """Return times rounded up to ``step_days``, which creates ties, and 0/1 event indicators."""
    death = rng.exponential(1000 * np.exp(-log_hazard))
    censoring = rng.uniform(0, follow_up_days, len(death))
    return np.ceil(np.minimum(death, censoring) / step_days) * step_days, (death <= censoring).astype(float)


def add_missing_values(rng, values, share=0.08):
    return np.where(rng.random(values.shape) < share, np.nan, values)


def rank_within_types(values, types):
    """Return each column's centred mid-ranks within cancer type, divided by the size of the type."""
    ranks = np.empty(values.shape)
    for code in np.unique(types):
        ranks[types == code] = (rankdata(values[types == code], axis=0) - 0.5) / (types == code).sum() - 0.5
    return ranks


def build_nuisance_matrix(design, rows=slice(None), ranked=True):
    """Return the covariates and one indicator per stratum for the given rows of ``design``."""
    matrix, strata = design.matrix[rows], design.strata[rows]
    return np.hstack(
        [
            rank_within_types(matrix, design.cancer_type_codes[rows]) if ranked else matrix,
            strata[:, None] == np.unique(strata),
        ]
    )


def compute_residuals(values, regressors):
    return values - regressors @ np.linalg.lstsq(regressors, values)[0]


def get_bootstrap_rows(strata, config):
    """Return the product's bootstrap samples as row indices, so that a reference loop gives identical intervals."""
    return [
        np.arange(len(strata)).repeat(counts)
        for counts in StratifiedResampler(strata, config.seed).draw_bootstrap_counts(config.bootstraps)
    ]


def compute_two_group_interval(samples, members):
    (alpha,) = compute_expanded_alpha(members[:, None] * 1.0, 0.05)
    return np.quantile(samples, [alpha / 2, 1 - alpha / 2])


FAST_CONFIG = AssociationConfig(permutations=203, ancova_permutations=203, bootstraps=50, max_permutations=1)
