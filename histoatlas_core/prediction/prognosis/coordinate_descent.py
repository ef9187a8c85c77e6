"""Penalised Cox and logistic regression by coordinate descent (Friedman et al. 2010; Simon et al. 2011).

For Cox, rows are sorted by time, and ``tie_edges`` bounds the runs of equal time, which use Efron's method. An empty
``tie_edges`` selects the logistic model.
"""

from functools import partial

import numpy as np

from histoatlas_core.array_types import Float64Array, IndexArray
from histoatlas_core.jit import compile_function

_MAX_SWEEPS = 8


@compile_function
def compute_log_likelihood(
    linear_predictor: Float64Array,
    events: Float64Array,
    tie_edges: IndexArray,
    residuals: Float64Array,
    weights: Float64Array,
) -> float:
    """Return the log-likelihood at ``linear_predictor``.

    Fills ``residuals`` with its first derivative for each row, and ``weights`` with a bound on the negative second one.
    """
    total = 0.0
    if not len(tie_edges):
        for row in range(len(linear_predictor)):
            probability = 1 / (1 + np.exp(-linear_predictor[row]))
            residuals[row] = events[row] - probability
            weights[row] = probability * (1 - probability)
            total += np.log(probability if events[row] else 1 - probability)
        return total
    risk = 0.0
    hazard_increments = np.zeros((len(tie_edges), 2))
    for tie in range(len(tie_edges) - 2, -1, -1):
        event_count, tied_risk = 0.0, 0.0
        for row in range(tie_edges[tie], tie_edges[tie + 1]):
            weights[row] = np.exp(linear_predictor[row])
            risk += weights[row]
            event_count += events[row]
            tied_risk += events[row] * weights[row]
            total += events[row] * linear_predictor[row]
        for event in range(int(event_count)):
            remaining_risk = risk - event / event_count * tied_risk
            total -= np.log(remaining_risk)
            hazard_increments[tie, 0] += 1 / remaining_risk
            hazard_increments[tie, 1] += (1 - event / event_count) / remaining_risk
    hazard = 0.0
    for tie in range(len(tie_edges) - 1):
        for row in range(tie_edges[tie], tie_edges[tie + 1]):
            weights[row] *= hazard + hazard_increments[tie, int(events[row])]
            residuals[row] = events[row] - weights[row]
        hazard += hazard_increments[tie, 0]
    return total


@partial(compile_function, fastmath={"reassoc", "contract"})
def run_coordinate_descent(
    terms: Float64Array,
    events: Float64Array,
    tie_edges: IndexArray,
    lasso: Float64Array,
    ridge: Float64Array,
    coefficients: Float64Array,
    tolerance: float,
    max_iterations: int,
) -> bool:
    """Update ``coefficients`` in place to maximise log-likelihood − Σ (lasso |β| + ridge β² / 2).

    ``terms`` has shape (terms, rows). The fit has converged when no single coefficient can improve the objective by
    half of ``tolerance``. Returns whether that happened within ``max_iterations`` quadratic approximations.
    """
    term_count, row_count = terms.shape
    linear_predictor = np.zeros(row_count)
    residuals = np.zeros(row_count)
    weights = np.zeros(row_count)
    predictor_changes = np.zeros(row_count)
    curvatures = np.zeros(term_count)
    changes = np.zeros(term_count)
    for j in range(term_count):
        if coefficients[j]:
            for row in range(row_count):
                linear_predictor[row] += coefficients[j] * terms[j, row]
    for _ in range(max_iterations):
        compute_log_likelihood(linear_predictor, events, tie_edges, residuals, weights)
        curvatures.fill(0.0)
        changes.fill(0.0)
        predictor_changes.fill(0.0)
        converged = False
        for sweep in range(_MAX_SWEEPS):
            max_improvement = 0.0
            for j in range(term_count):
                current = coefficients[j] + changes[j]
                term = terms[j]
                gradient = 0.0
                if sweep and not current:
                    continue
                for row in range(row_count):
                    gradient += term[row] * residuals[row]
                if not current and abs(gradient) <= lasso[j]:
                    continue
                if not curvatures[j]:
                    curvature = 1e-12
                    for row in range(row_count):
                        curvature += term[row] * term[row] * weights[row]
                    curvatures[j] = curvature
                unpenalized = gradient + curvatures[j] * current
                updated = (unpenalized - min(max(unpenalized, -lasso[j]), lasso[j])) / (curvatures[j] + ridge[j])
                changes[j], step = updated - coefficients[j], updated - current
                for row in range(row_count):
                    predictor_changes[row] += step * term[row]
                    residuals[row] -= step * term[row] * weights[row]
                max_improvement = max(max_improvement, (curvatures[j] + ridge[j]) * step * step)
            if max_improvement < tolerance:
                converged = not sweep
                break
        damping = 1.0  # the quadratic approximation holds only for predictor changes up to about 1
        for row in range(row_count):
            damping = max(damping, abs(predictor_changes[row]))
        for j in range(term_count):
            coefficients[j] += changes[j] / damping
        for row in range(row_count):
            linear_predictor[row] += predictor_changes[row] / damping
        if converged:
            return True
    return False
