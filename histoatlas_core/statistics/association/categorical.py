"""Comparison of each feature between the groups of each categorical variable, by a rank test or a rank ANCOVA."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import polars as pl

from histoatlas_core.array_types import Float64Array, IndexArray
from histoatlas_core.cohort.covariates import Design
from histoatlas_core.statistics.association.rank_power import (
    MIN_PATIENTS_FOR_FORMULA,
    compute_detectable_delta,
    compute_detectable_variance_explained,
    simulate_detectable_variance_explained,
)
from histoatlas_core.statistics.association.rank_tests import compute_multigroup_p_values, compute_two_group_p_values
from histoatlas_core.statistics.association.variables import CategoricalVariables
from histoatlas_core.statistics.inference.batches import (
    ResultTableBuilder,
    compute_group_means,
    has_within_group_variation,
    iter_batch_tiles,
    iter_test_batches,
)
from histoatlas_core.statistics.inference.config import AssociationConfig
from histoatlas_core.statistics.inference.evidence import EffectMeasure
from histoatlas_core.statistics.inference.resampling import (
    PERMUTATION_SCHEMA,
    StratifiedResampler,
    compute_expanded_alpha,
    compute_permutation_p_values,
)
from histoatlas_core.statistics.inference.status import EstimateStatus
from histoatlas_core.statistics.linear.kernels import EFFECT_CORRELATION, EFFECT_SLOPE, EFFECT_VARIANCE_EXPLAINED
from histoatlas_core.statistics.linear.model import LinearModel

_SCHEMA = {
    "effect_name": str,
    "test": str,
    "groups": int,
    "group": str,
    "n_group": int,
    "direction": int,
} | PERMUTATION_SCHEMA


class _Batch(NamedTuple):
    """Features and variables that are tested together on the same patients."""

    cases: Design
    features: IndexArray
    variables: IndexArray
    levels: list[IndexArray]
    """The tested levels of each variable. Either all variables in the batch have two, or all have more."""
    status: EstimateStatus

    def build_indicators(self, codes: Float64Array) -> Float64Array:
        columns = codes[np.ix_(self.cases.row_indices, self.variables)].T
        indicators = [column[:, None] == levels[1:] for column, levels in zip(columns, self.levels, strict=True)]
        return np.hstack(indicators, dtype=float)

    def fit_model(self, features: Float64Array, codes: Float64Array, threads: int = 1) -> LinearModel:
        values = features[np.ix_(self.cases.row_indices, self.features)]
        widths = [len(variable_levels) - 1 for variable_levels in self.levels]
        return LinearModel(values, self.build_indicators(codes), self.cases, np.array(widths), threads=threads)


def _iter_batches(
    features: Float64Array, variables: CategoricalVariables, design: Design, config: AssociationConfig
) -> Iterator[_Batch]:
    """Yield the batches of tests. A group below ``min_group_patients`` is excluded if two other groups remain."""
    for feature_cases, feature_indices in iter_test_batches(features, design):
        codes = variables.codes.copy()
        levels = []
        has_two_groups = []
        for column in codes.T:
            values = column[feature_cases.row_indices]
            sizes = np.bincount(values[np.isfinite(values)].astype(int))
            levels.append(np.flatnonzero(sizes >= config.min_group_patients))
            has_two_groups.append(len(levels[-1]) >= 2)
            if has_two_groups[-1] and len(levels[-1]) < np.count_nonzero(sizes):
                column[~np.isin(column, levels[-1])] = np.nan
        level_counts = np.array([len(variable_levels) for variable_levels in levels], int)
        for cases, variable_indices in iter_test_batches(codes, feature_cases, variables.names):
            group_counts = level_counts[variable_indices]
            status_masks = (
                (group_counts < 2, EstimateStatus.small_group),
                (group_counts == 2, EstimateStatus.ok),
                ((group_counts > 2) & (group_counts <= config.max_groups), EstimateStatus.ok),
                (group_counts > config.max_groups, EstimateStatus.many_groups),
            )
            for mask, status in status_masks:
                for feature_tile, variable_tile in iter_batch_tiles(
                    feature_indices, variable_indices[mask], len(cases.row_indices)
                ):
                    batch_status = (
                        EstimateStatus.few_patients if len(cases.row_indices) < config.min_patients else status
                    )
                    yield _Batch(
                        cases, feature_tile, variable_tile, [levels[index] for index in variable_tile], batch_status
                    )


def run_categorical_tests(
    features: Float64Array, variables: CategoricalVariables, design: Design, config: AssociationConfig, threads: int = 1
) -> pl.DataFrame:
    """Test each feature for a difference between the groups of each variable.

    Without covariates the test is Mann-Whitney (van Elteren if cancer types are pooled) or Kruskal-Wallis. With
    covariates it is a rank ANCOVA with a permutation p-value.

    Parameters
    ----------
    features : ndarray of shape (patients, features)
        Feature values, NaN where missing.
    variables : CategoricalVariables
        The groupings, with the same rows as ``features``.
    design : Design
        The patients, covariates and strata of the model.
    config : AssociationConfig
        Significance level, minimum sample sizes, resample counts and seed.
    threads : int
        Number of threads. It does not affect the results.

    Returns
    -------
    DataFrame
        One row per feature and variable, with the variable changing fastest. Estimates are null unless ``status`` is
        ``ok``.
    """
    builder = ResultTableBuilder((features.shape[1], len(variables.names)), _SCHEMA)
    for batch in _iter_batches(features, variables, design, config):
        cases, feature_indices, variable_indices, levels, status = batch
        builder.initialize_cells(cases, feature_indices, variable_indices, status=status)
        # A test that cannot be run is named after the number of levels that its variable has overall.
        is_binary = [
            len(tested_levels if len(tested_levels) > 1 else variables.levels[variable_index]) <= 2
            for tested_levels, variable_index in zip(levels, variable_indices, strict=True)
        ]
        if cases.covariates:
            builder.set_values(
                feature_indices, variable_indices, test="rank_ancova", effect_name=EffectMeasure.eta_squared.value
            )
        else:
            test = np.where(is_binary, "van_elteren" if design.is_pooled else "mann_whitney", "kruskal_wallis")
            builder.set_values(
                feature_indices,
                variable_indices,
                test=test,
                effect_name=np.where(is_binary, EffectMeasure.delta.value, EffectMeasure.epsilon_squared.value),
            )
        builder.set_values(
            feature_indices, variable_indices, groups=[len(variable_levels) for variable_levels in levels]
        )
        if status is not EstimateStatus.ok:
            continue
        model = batch.fit_model(features, variables.codes, threads)
        indicators = batch.build_indicators(variables.codes)
        if is_binary[0]:
            group_names = [
                variables.levels[variable_index][tested_levels[1]]
                for tested_levels, variable_index in zip(levels, variable_indices, strict=True)
            ]
            builder.set_values(
                feature_indices,
                variable_indices,
                group=group_names,
                n_group=indicators.sum(axis=0),
                direction=np.sign(model.correlation),
            )
        if cases.covariates:
            estimate = _estimate_rank_ancova
        else:
            estimate = _estimate_cliffs_delta if is_binary[0] else _estimate_epsilon_squared
        effect, (low, high), p_values, mdes = estimate(model, indicators, config)
        builder.set_values(
            feature_indices,
            variable_indices,
            effect=effect,
            ci_low=low,
            ci_high=high,
            p_value=p_values,
            p_analytic=p_values,
            mdes=mdes,
        )
        if cases.covariates:
            exceedances = model.count_exceedances(
                StratifiedResampler(cases.strata, config.seed), config.ancova_permutations
            )
            builder.set_values(
                feature_indices, variable_indices, exceedances=exceedances, permutations=config.ancova_permutations
            )
        failure_status = EstimateStatus.collinear if cases.covariates else EstimateStatus.constant_feature
        builder.set_values(
            feature_indices,
            variable_indices,
            status=np.where(np.isnan(effect + p_values), failure_status.value, EstimateStatus.ok.value),
        )
        codes = variables.codes[np.ix_(cases.row_indices, variable_indices)]
        values = features[np.ix_(cases.row_indices, feature_indices)]
        builder.set_values(
            feature_indices,
            variable_indices[~has_within_group_variation(codes, cases.cancer_type_codes)],
            status=EstimateStatus.constant_target.value,
        )
        builder.set_values(
            feature_indices[~has_within_group_variation(values, cases.cancer_type_codes)],
            variable_indices,
            status=EstimateStatus.constant_feature.value,
        )

    def build_single_test(row: int) -> LinearModel:
        feature, variable_index = divmod(row, len(variables.names))
        variable = CategoricalVariables(
            [variables.names[variable_index]], variables.codes[:, [variable_index]], [variables.levels[variable_index]]
        )
        (batch,) = _iter_batches(features[:, [feature]], variable, design, config)
        return batch.fit_model(features[:, [feature]], variable.codes)

    family = pl.concat_str(pl.int_range(pl.len()) % len(variables.names), "test")
    return compute_permutation_p_values(builder.build_table(), family, build_single_test, config, threads)


_Estimates = tuple[Float64Array, Float64Array, Float64Array, Float64Array]
"""Effects, confidence intervals, analytic p-values and minimum detectable effects."""


def _compute_group_balance(indicators: Float64Array, strata: IndexArray) -> Float64Array:
    """Return c(1 - c) for a group with proportion c, averaged over the strata."""
    return np.asarray((indicators - compute_group_means(indicators, strata)).var(axis=0))


def _estimate_cliffs_delta(model: LinearModel, indicators: Float64Array, config: AssociationConfig) -> _Estimates:
    """Estimate Cliff's δ as the slope of feature ranks on group ranks. Pooled cancer types have weights n₁n₀/n."""
    type_codes = model.design.cancer_type_codes
    mdes = compute_detectable_delta(len(type_codes), _compute_group_balance(indicators, type_codes), config)
    interval = model.compute_bootstrap_interval(EFFECT_SLOPE, config, compute_expanded_alpha(indicators, config.alpha))
    return model.slope, interval, compute_two_group_p_values(model.scores, indicators, type_codes), mdes


def _compute_variance_explained_interval(
    model: LinearModel,
    indicators: Float64Array,
    estimate: Float64Array,
    p_values: Float64Array,
    config: AssociationConfig,
) -> Float64Array:
    """Return an interval for a fraction of variance, whose plain bootstrap percentiles exceed 0 even under the null.

    For two groups, the interval of the signed correlation is squared. With more groups, each extra degree of freedom
    adds its null expectation once to the estimate and once more to a bootstrap sample. The percentiles' spread is
    therefore taken on the variance-stabilising square-root scale and centred on the estimate, and the null expectation
    is subtracted.
    """
    if indicators.shape[1] == len(model.variable_degrees):
        signed = model.compute_bootstrap_interval(
            EFFECT_CORRELATION, config, compute_expanded_alpha(indicators, config.alpha)
        )
        low = (signed**2).min(axis=0)
        high = (signed**2).max(axis=0)
        low = np.where(signed.prod(axis=0) <= 0, 0.0, low)
    else:
        null_expectation = (
            (model.variable_degrees - 1) * (1 - model.variance_explained) / np.maximum(model.residual_degrees, 1)
        )
        roots = np.sqrt(model.compute_bootstrap_interval(EFFECT_VARIANCE_EXPLAINED, config)) - np.sqrt(
            np.minimum(model.variance_explained + null_expectation, 1)
        )
        low, high = ((np.sqrt(model.variance_explained) + roots).clip(0) ** 2 - null_expectation).clip(0, 1)
        low = np.where(p_values >= config.alpha, 0.0, low)
    return np.array([np.minimum(low, estimate), np.maximum(high, estimate)])


def _estimate_epsilon_squared(model: LinearModel, indicators: Float64Array, config: AssociationConfig) -> _Estimates:
    """Estimate ε² = (H - k + 1)/(n - k), where H is (n - 1) times the explained fraction of the ranks' variance."""
    statistic = (model.residual_degrees + model.variable_degrees) * model.variance_explained
    effect = (statistic - model.variable_degrees) / np.maximum(model.residual_degrees, 1)
    indicators_by_variable = np.split(indicators, model.variable_offsets[1:-1], axis=1)
    p_values = np.column_stack(
        [
            compute_multigroup_p_values(model.scores, block, model.design.cancer_type_codes)
            for block in indicators_by_variable
        ]
    )
    mdes = compute_detectable_variance_explained(model.variable_degrees, model.residual_degrees, config)
    if len(indicators) < MIN_PATIENTS_FOR_FORMULA:
        sizes = ([*block.sum(axis=0), len(block) - block.sum()] for block in indicators_by_variable)
        mdes = np.array(
            [simulate_detectable_variance_explained(tuple(sorted(map(int, groups))), config) for groups in sizes]
        )
    return effect, _compute_variance_explained_interval(model, indicators, effect, p_values, config), p_values, mdes


def _estimate_rank_ancova(model: LinearModel, indicators: Float64Array, config: AssociationConfig) -> _Estimates:
    mdes = compute_detectable_variance_explained(model.variable_degrees, model.residual_degrees, config)
    if indicators.shape[1] == len(model.variable_degrees):  # between two groups, η² = 3δ²c(1 - c)
        balance = _compute_group_balance(indicators, model.strata)
        mdes = 3 * balance * compute_detectable_delta(len(indicators) - model.covariate_degrees, balance, config) ** 2
    p_values = model.compute_analytic_p_values()
    return (
        model.variance_explained,
        _compute_variance_explained_interval(model, indicators, model.variance_explained, p_values, config),
        p_values,
        mdes,
    )
