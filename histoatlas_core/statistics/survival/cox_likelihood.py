"""Cox partial likelihood with Efron's method for ties, batched over predictors that share their covariates."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from histoatlas_core.array_types import BoolArray, Float64Array, IndexArray
from histoatlas_core.jit import compile_kernel


class LikelihoodTerms(NamedTuple):
    log_likelihood: Float64Array
    """Shape (fits,)."""
    information: Float64Array
    """Shape (fits, terms, terms)."""
    residuals: Float64Array
    """Shape (fits, 2, terms): sums of Schoenfeld residuals, unweighted (the score) and weighted by ``contrasts``."""


class CoxPartialLikelihood:
    """The likelihood of one data set, evaluated for a batch of predictors.

    Rows must be sorted by stratum, then by descending time, with censored rows first among ties. ``covariates`` has
    shape (rows, terms - 1).
    """

    def __init__(
        self,
        covariates: Float64Array,
        time_days: Float64Array,
        events: BoolArray,
        strata: IndexArray,
        contrasts: Float64Array | float = 0.0,
    ) -> None:
        self._covariates = np.ascontiguousarray(covariates)
        self._covariate_products = (covariates[:, :, None] * covariates[:, None]).reshape(len(events), -1)
        self._event_weights = np.array([events, events * contrasts])
        self._event_row_weights = self._event_weights[:, events]
        self._observed_sums = self._event_weights @ covariates
        continues_stratum = np.append(False, strata[1:] == strata[:-1])
        event_rows = np.flatnonzero(events)
        tie_groups = np.cumsum(~continues_stratum | np.append(True, time_days[1:] != time_days[:-1]))[event_rows]
        first = tie_groups.searchsorted(tie_groups)
        stop = tie_groups.searchsorted(tie_groups, "right")
        # Efron's risk sets interpolate linearly between the set without the tied events and the set with all of them.
        tie_fractions = (np.arange(len(event_rows)) + 1 - first) / (stop - first)
        tie_bounds = np.column_stack(
            [(event_rows * continues_stratum[event_rows])[first], event_rows[stop - 1] + 1]
        ).astype(np.uint32)
        self._risk_sets = continues_stratum * 1.0, tie_bounds, tie_fractions

    def __call__(self, predictors: Float64Array, coefficients: Float64Array) -> LikelihoodTerms:
        """Evaluate at ``coefficients`` (fits, terms), whose last column belongs to ``predictors`` (fits, rows)."""
        fit_count, term_count = coefficients.shape
        covariates = self._covariates
        event_count = self._event_row_weights.shape[1]
        linear_predictor = coefficients[:, -1:] * predictors
        if term_count > 1:
            linear_predictor += coefficients[:, :-1] @ covariates.T
        risks = np.empty((fit_count, event_count))
        means = np.empty((fit_count, event_count, term_count))
        information = np.empty((fit_count, term_count, term_count))
        with np.errstate(all="ignore"):  # an overshooting Newton step overflows, and the caller halves it
            weights = np.exp(linear_predictor)
            scratch = np.zeros((len(covariates) + 1, term_count + 2))
            _accumulate_risk_sets(predictors, covariates, *self._risk_sets, scratch, weights, risks, means)
            # The sum of the risk sets' second moments is one product, with rows weighted by expected event count.
            weighted = weights * predictors
            information[:, :-1, :-1] = (weights @ self._covariate_products).reshape(
                fit_count, term_count - 1, term_count - 1
            )
            information[:, -1, :-1] = information[:, :-1, -1] = weighted @ covariates
            information[:, -1, -1] = np.vecdot(weighted, predictors)
            information -= means.swapaxes(1, 2) @ means
            residuals = -self._event_row_weights @ means
            residuals[..., :-1] += self._observed_sums
            residuals[..., -1] += predictors @ self._event_weights.T
            return LikelihoodTerms(
                linear_predictor @ self._event_weights[0] - np.log(risks).sum(axis=1), information, residuals
            )


@compile_kernel
def _accumulate_risk_sets(
    predictors: Float64Array,
    covariates: Float64Array,
    continues_stratum: Float64Array,
    tie_bounds: NDArray[np.uint32],
    tie_fractions: Float64Array,
    sums: Float64Array,
    hazards: Float64Array,
    risks: Float64Array,
    means: Float64Array,
) -> None:
    """Fill ``risks`` and ``means`` with each risk set's total hazard and term means.

    ``hazards`` is overwritten with each row's expected event count. ``sums[row + 1]`` is scratch space for the baseline
    hazard of the risk sets that end at the row, followed by the stratum's cumulative sums of the hazard, hazard ×
    predictor and hazard × each covariate.
    """
    row_count, covariate_count = covariates.shape
    for fit in range(len(predictors)):
        risk = moment = 0.0
        for row in range(row_count):
            hazard, carry = hazards[fit, row], continues_stratum[row]
            risk = carry * risk + hazard
            moment = carry * moment + hazard * predictors[fit, row]
            sums[row + 1, 0] = 0.0
            sums[row + 1, 1] = risk
            sums[row + 1, 2] = moment
            for term in range(covariate_count):
                sums[row + 1, 3 + term] = carry * sums[row, 3 + term] + hazard * covariates[row, term]
        for event in range(len(tie_fractions)):
            before = tie_bounds[event, 0]
            after = tie_bounds[event, 1]
            tie_fraction = tie_fractions[event]
            risks[fit, event] = risk = (1 - tie_fraction) * sums[before, 1] + tie_fraction * sums[after, 1]
            weight_before = (1 - tie_fraction) / risk
            weight_after = tie_fraction / risk
            sums[before, 0] += weight_before
            sums[after, 0] += weight_after
            means[fit, event, covariate_count] = weight_before * sums[before, 2] + weight_after * sums[after, 2]
            for term in range(covariate_count):
                means[fit, event, term] = weight_before * sums[before, 3 + term] + weight_after * sums[after, 3 + term]
        baseline = 0.0
        for row in range(row_count - 1, -1, -1):
            baseline += sums[row + 1, 0]
            hazards[fit, row] *= baseline
            baseline *= continues_stratum[row]
