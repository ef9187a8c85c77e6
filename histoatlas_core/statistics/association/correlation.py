"""Spearman correlation of each feature with each target. With covariates, the rank residuals are correlated."""

from collections.abc import Iterator, Sequence

import numpy as np
import polars as pl

from histoatlas_core.array_types import Float64Array, FloatArray, IndexArray
from histoatlas_core.cohort.covariates import Design
from histoatlas_core.statistics.inference.batches import (
    ResultTableBuilder,
    has_within_group_variation,
    iter_batch_tiles,
    iter_test_batches,
)
from histoatlas_core.statistics.inference.config import AssociationConfig
from histoatlas_core.statistics.inference.evidence import EffectMeasure
from histoatlas_core.statistics.inference.power import compute_detectable_correlation
from histoatlas_core.statistics.inference.resampling import (
    PERMUTATION_SCHEMA,
    StratifiedResampler,
    compute_permutation_p_values,
)
from histoatlas_core.statistics.inference.status import EstimateStatus
from histoatlas_core.statistics.linear.kernels import EFFECT_CORRELATION
from histoatlas_core.statistics.linear.model import LinearModel


def run_spearman_tests(
    features: Float64Array,
    targets: FloatArray,
    names: Sequence[str],
    design: Design,
    config: AssociationConfig,
    threads: int = 1,
) -> pl.DataFrame:
    """Compute Spearman's ρ, a bootstrap interval and a permutation p-value for each feature and target.

    Parameters
    ----------
    features : ndarray of shape (patients, features)
        Feature values, NaN where missing.
    targets : ndarray of shape (patients, targets)
        Target values, NaN where missing.
    names : sequence of str
        Target names. A target that is named like a covariate is not adjusted for it.
    design : Design
        The patients, covariates and strata of the model.
    config : AssociationConfig
        Significance level, minimum sample sizes, resample counts and seed.
    threads : int
        Number of threads. It does not affect the results.

    Returns
    -------
    DataFrame
        One correction family: a row per feature and target, with the target changing fastest. Estimates are null unless
        ``status`` is ``ok``.
    """
    builder = ResultTableBuilder((features.shape[1], targets.shape[1]), PERMUTATION_SCHEMA)
    for cases, feature_indices, target_indices in _iter_batch_pairs(features, targets, names, design):
        if len(cases.row_indices) < config.min_patients:
            builder.initialize_cells(cases, feature_indices, target_indices, status=EstimateStatus.few_patients)
            continue
        x = features[np.ix_(cases.row_indices, feature_indices)]
        y = targets[np.ix_(cases.row_indices, target_indices)]
        model = LinearModel(x, y, cases, threads=threads)
        low, high = model.compute_bootstrap_interval(EFFECT_CORRELATION, config)
        builder.initialize_cells(cases, feature_indices, target_indices)
        builder.set_values(
            feature_indices,
            target_indices,
            status=np.where(
                np.isnan(model.variance_explained), EstimateStatus.collinear.value, EstimateStatus.ok.value
            ),
            effect=model.correlation,
            ci_low=low,
            ci_high=high,
            mdes=compute_detectable_correlation(len(cases.row_indices), model.covariate_degrees, config),
            p_analytic=model.compute_analytic_p_values(),
            exceedances=model.count_exceedances(StratifiedResampler(cases.strata, config.seed), config.permutations),
            permutations=config.permutations,
        )
        builder.set_values(
            feature_indices,
            target_indices[~has_within_group_variation(y, cases.cancer_type_codes)],
            status=EstimateStatus.constant_target.value,
        )
        builder.set_values(
            feature_indices[~has_within_group_variation(x, cases.cancer_type_codes)],
            target_indices,
            status=EstimateStatus.constant_feature.value,
        )

    def build_single_test(row: int) -> LinearModel:
        feature, target = divmod(row, targets.shape[1])
        x, y = features[:, [feature]], targets[:, [target]]
        ((cases, _, _),) = _iter_batch_pairs(x, y, [names[target]], design)
        return LinearModel(x[cases.row_indices], y[cases.row_indices], cases)

    tests = builder.build_table().with_columns(effect_name=pl.lit(EffectMeasure.rho.value))
    return compute_permutation_p_values(tests, pl.lit(""), build_single_test, config, threads)


def _iter_batch_pairs(
    features: Float64Array, targets: FloatArray, names: Sequence[str], design: Design
) -> Iterator[tuple[Design, IndexArray, IndexArray]]:
    for feature_cases, feature_indices in iter_test_batches(features, design):
        for cases, target_indices in iter_test_batches(targets, feature_cases, names):
            yield from (
                (cases, *tile) for tile in iter_batch_tiles(feature_indices, target_indices, len(cases.row_indices))
            )
