"""Enrichment of a binary trait, such as a mutation or subtype, in a cluster relative to the other patients."""

from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np
import polars as pl
from scipy.special import chdtrc, gammaln

from histoatlas_core.array_types import Float64Array, IndexArray
from histoatlas_core.statistics.association.variables import CategoricalVariables
from histoatlas_core.statistics.enrichment.contrasts import NO_CONTRAST_STATUS
from histoatlas_core.statistics.inference.config import AssociationConfig
from histoatlas_core.statistics.inference.evidence import EffectMeasure
from histoatlas_core.statistics.inference.power import compute_critical_z, compute_detectable_z
from histoatlas_core.statistics.inference.status import EstimateStatus

_MANTEL_FLEISS_MINIMUM = 5
"""The χ² test is valid if the count can deviate this far from its expectation both ways (Mantel and Fleiss 1980)."""


class ContingencyTables(NamedTuple):
    """2 × 2 tables. Each cell has shape (strata, tests). A stratum without members or without non-members is all 0."""

    a: Float64Array
    """Members with the trait."""
    b: Float64Array
    """Members without the trait."""
    c: Float64Array
    """Non-members with the trait."""
    d: Float64Array
    """Non-members without the trait."""

    @property
    def size(self) -> Float64Array:
        """The table total, at least 2 so that it is a safe divisor."""
        return np.maximum(self.a + self.b + self.c + self.d, 2)

    @property
    def expected(self) -> Float64Array:
        """The expectation of ``a`` given the margins."""
        return (self.a + self.b) * (self.a + self.c) / self.size

    @property
    def variance(self) -> Float64Array:
        return self.expected * (self.c + self.d) * (self.b + self.d) / (self.size * (self.size - 1))

    @property
    def deviation_limits(self) -> tuple[Float64Array, Float64Array]:
        """The largest possible deviations of ``a`` below and above its expectation."""
        a, b, c, d = self
        return self.expected - np.maximum(a - d, 0), a + np.minimum(b, c) - self.expected


def _build_contingency_tables(is_member: Float64Array, traits: Float64Array, strata: IndexArray) -> ContingencyTables:
    """Build one table per cluster and trait, with the trait changing fastest."""
    cells = []
    for stratum in np.unique(strata):
        memberships = is_member[strata == stratum].T
        has_trait = traits[strata == stratum] == 1
        lacks_trait = traits[strata == stratum] == 0
        cells.append(
            [(group @ trait).ravel() for group in (memberships, 1 - memberships) for trait in (has_trait, lacks_trait)]
        )
    a, b, c, d = np.moveaxis(np.array(cells), 1, 0)
    has_contrast = (a + b > 0) & (c + d > 0)
    return ContingencyTables(a * has_contrast, b * has_contrast, c * has_contrast, d * has_contrast)


def _compute_exact_p_value(tables: ContingencyTables, test: int, log_factorial: Float64Array) -> float:
    """Return the probability, given all margins, of a total ``a`` no more likely than the observed one.

    With one stratum this is Fisher's exact test.
    """
    distributions, observed = [], 0
    for a, b, c, d in np.array([cell[:, test] for cell in tables], dtype=int).T:
        shift = np.arange(-min(a, d), min(b, c) + 1)
        log_probabilities = -(
            log_factorial[a + shift] + log_factorial[b - shift] + log_factorial[c - shift] + log_factorial[d + shift]
        )
        distributions.append(np.exp(log_probabilities - log_probabilities.max()))
        observed += min(a, d)
    distribution = reduce(np.convolve, (distribution / distribution.sum() for distribution in distributions))
    return float(distribution[distribution <= distribution[observed] * (1 + 1e-7)].sum())


def _compute_log_odds_ratio(tables: ContingencyTables) -> tuple[Float64Array, Float64Array]:
    """Return the Mantel-Haenszel log odds ratio and its Robins-Breslow-Greenland variance (Woolf's for one stratum).

    If the ratio would be 0 or infinite, a correction of 0.5, divided among the strata, is added to each cell. It is
    smaller if the empty cell's expectation is below 1, because it could otherwise reverse the ratio's direction.
    """
    a, b, c, d = tables
    is_ratio_zero = (a * d).sum(axis=0) == 0
    is_ratio_infinite = (b * c).sum(axis=0) == 0
    max_deviations = np.where(is_ratio_zero, *tables.deviation_limits)
    correction = np.where(
        is_ratio_zero | is_ratio_infinite, max_deviations / (2 * np.maximum(max_deviations.sum(axis=0), 1)), 0
    )
    a, b, c, d = tables = ContingencyTables(a + correction, b + correction, c + correction, d + correction)
    r, s, p = a * d / tables.size, b * c / tables.size, (a + d) / tables.size
    all_r = r.sum(axis=0)
    all_s = s.sum(axis=0)
    terms = p * r / all_r**2 + (p * s + (1 - p) * r) / (all_r * all_s) + (1 - p) * s / all_s**2
    return np.log(all_r / all_s), terms.sum(axis=0) / 2


def run_enrichment_tests(
    labels: IndexArray, clusters: Sequence[int], traits: Float64Array, strata: IndexArray, config: AssociationConfig
) -> pl.DataFrame:
    """Test each binary trait for enrichment in each cluster.

    One stratum uses Fisher's exact test. Several use the Cochran-Mantel-Haenszel test without continuity correction, in
    its exact form if the counts are too small for χ².

    Parameters
    ----------
    labels : ndarray of shape (patients,)
        Cluster label of each patient.
    clusters : sequence of int
        The labels to test, each against all other patients.
    traits : ndarray of shape (patients, traits)
        1, 0, or NaN where missing.
    strata : ndarray of shape (patients,)
        Integer code of each patient's cancer type.
    config : AssociationConfig
        Significance level, power and minimum group size.

    Returns
    -------
    DataFrame
        One row per cluster and trait, with the trait changing fastest and the odds ratio as ``effect``.
    """
    is_member = labels[:, None] == np.asarray(clusters)
    tables = _build_contingency_tables(is_member.astype(float), traits, strata)
    a, b, c, d = (cell.sum(axis=0) for cell in tables)
    is_pooled = len(tables.a) > 1
    variance = tables.variance.sum(axis=0)
    is_observed = np.isfinite(traits)
    status = np.select(
        [
            is_pooled & (a + b + c + d == 0) & (is_member.T @ is_observed & ~is_member.T @ is_observed).ravel(),
            np.minimum.reduce([a + b, c + d, a + c, b + d]) < config.min_group_patients,
            variance == 0,
        ],
        [NO_CONTRAST_STATUS, EstimateStatus.small_group.value, EstimateStatus.constant_target.value],
        EstimateStatus.ok.value,
    )
    is_ok = status == EstimateStatus.ok.value
    is_exact = (np.minimum(*(side.sum(axis=0) for side in tables.deviation_limits)) < _MANTEL_FLEISS_MINIMUM) | (
        not is_pooled
    )
    with np.errstate(all="ignore"):  # in tests that have no estimate
        log_ratio, log_variance = _compute_log_odds_ratio(tables)
        low, effect, high = np.exp(log_ratio + np.outer([-1, 0, 1], compute_critical_z(config) * np.sqrt(log_variance)))
        p_value = chdtrc(1, (a - tables.expected.sum(axis=0)) ** 2 / variance)
        mdes = np.exp(compute_detectable_z(config) / np.sqrt(variance))
    log_factorial = gammaln(np.arange(len(labels) + 1) + 1)
    for test in np.flatnonzero(is_ok & is_exact).tolist():
        p_value[test] = _compute_exact_p_value(tables, test, log_factorial)
    estimates = {"effect": effect, "ci_low": low, "ci_high": high, "p_value": p_value, "mdes": mdes}
    counts = {"n": a + b + c + d, "n_members": a + b, "n_with_target": a + c, "n_members_with_target": a}
    return pl.DataFrame(
        {name: values.astype(int) for name, values in counts.items()}
        | {name: np.where(is_ok, values, np.nan) for name, values in estimates.items()}
        | {"status": status, "test": np.where(is_exact, "exact_cmh" if is_pooled else "fisher", "cmh")},
        nan_to_null=True,
    ).with_columns(effect_name=pl.lit(EffectMeasure.odds_ratio.value))


def run_categorical_enrichment_tests(
    labels: IndexArray,
    clusters: Sequence[int],
    variables: CategoricalVariables,
    strata: IndexArray,
    config: AssociationConfig,
) -> pl.DataFrame:
    """Run ``run_enrichment_tests`` for each level (``group``) of each variable (``target``) against its other levels.

    Of two levels only the second is tested, because both tests are equivalent. A variable with no levels, or more than
    ``max_groups``, gets one row per cluster with a null group.
    """
    planned_tests: list[tuple[int, int | None]] = []
    for variable_index, levels in enumerate(variables.levels):
        first_level = 1 if len(levels) == 2 else 0
        tested = range(first_level, len(levels)) if len(levels) <= config.max_groups else ()
        planned_tests += [(variable_index, level) for level in tested or (None,)]
    traits = np.full((len(labels), len(planned_tests)), np.nan)
    for column, (variable_index, level) in enumerate(planned_tests):
        is_observed = np.isfinite(variables.codes[:, variable_index])
        traits[is_observed, column] = variables.codes[is_observed, variable_index] == level
    rows = [
        (
            variables.names[variable_index],
            None if level is None else variables.levels[variable_index][level],
            len(variables.levels[variable_index]),
        )
        for variable_index, level in planned_tests
    ]
    names = pl.DataFrame(
        rows * len(clusters), {"target": pl.String, "group": pl.String, "groups": pl.Int64}, orient="row"
    )
    return (
        names.hstack(run_enrichment_tests(labels, clusters, traits, strata, config))
        .with_columns(
            status=pl.when(pl.col("groups") > config.max_groups)
            .then(pl.lit(EstimateStatus.many_groups.value))
            .otherwise("status")
        )
        .drop("groups")
    )
