"""Map scores to probabilities of the favorable outcome, monotonically.

A calibration is JSON data: `[slope, intercept]` on log-odds, or a list of `[score, probability]` knots.
"""

import numpy as np
from scipy.special import expit, logit

from ..fairness.counts import FAVORABLE, NO_OUTCOME, Population

_MIN_PROBABILITY = 1e-7
_MAX_ROW_COUNT = 200_000
_MIN_SLOPE = 1e-3
_MAX_NEWTON_ITERATIONS, _MAX_NEWTON_STEP = 30, 2
_MAX_BIN_COUNT, _MIN_BIN_SIZE = 24, 25
# The weight, in rows, of the learner's own probabilities in each bin's rate.
_PRIOR_WEIGHT = 100


def compute_log_odds(probabilities: np.ndarray) -> np.ndarray:
    return logit(np.clip(probabilities, _MIN_PROBABILITY, 1 - _MIN_PROBABILITY, dtype=float))


def sample_labeled_rows(population: Population) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Take the rows that have an outcome, or a fixed sample of them if they are many.

    Returns their indices, whether each is favorable, and their weights scaled to a mean of 1.
    """
    rows = np.flatnonzero((population.outcomes != NO_OUTCOME) & (population.row_weights > 0))
    if len(rows) > _MAX_ROW_COUNT:
        rows = rows[np.random.default_rng(0).random(len(rows)) < _MAX_ROW_COUNT / len(rows)]
    weights = population.row_weights[rows]
    return rows, population.outcomes[rows] == FAVORABLE, weights / weights.mean()


def compute_log_loss(log_odds: np.ndarray, is_favorable: np.ndarray, weights: np.ndarray) -> float:
    return float(np.logaddexp(0, np.where(is_favorable, -log_odds, log_odds)) @ weights / len(weights))


def fit_platt_scaling(scores: np.ndarray, population: Population) -> list[float]:
    """Fit `[slope, intercept]` by Newton's method. The slope is positive, which preserves the ranking."""
    rows, is_favorable, weights = sample_labeled_rows(population)
    mean, scale = scores[rows].mean(dtype=float), scores[rows].std(dtype=float) or 1.0
    design = np.column_stack([(scores[rows] - mean) / scale, np.ones(len(rows))])
    base_rate = (is_favorable @ weights + 0.5) / (len(rows) + 1)
    coefficients, ridge = np.array([0, logit(base_rate)]), np.diag([0.1, 1e-6])
    for _ in range(_MAX_NEWTON_ITERATIONS):
        probabilities = expit(design @ coefficients)
        gradient = design.T @ (weights * (is_favorable - probabilities)) - ridge @ coefficients
        hessian = (design.T * (weights * probabilities * (1 - probabilities))) @ design + ridge
        step = np.linalg.solve(hessian, gradient)
        coefficients += step / max(np.abs(step).max() / _MAX_NEWTON_STEP, 1)
        if np.abs(step).max() < 1e-5:
            break
    if coefficients[0] < _MIN_SLOPE:
        coefficients = np.array([_MIN_SLOPE, logit(base_rate)])
    slope = coefficients[0] / scale
    return [float(slope), float(coefficients[1] - slope * mean)]


def fit_isotonic_knots(scores: np.ndarray, prior: np.ndarray, population: Population) -> list[list[float]]:
    """Fit knots by isotonic regression on binned outcomes, shrunk toward each row's `prior` probability."""
    from scipy.optimize import isotonic_regression  # slow to import, and prediction does not need it

    rows, is_favorable, weights = sample_labeled_rows(population)
    order = np.argsort(scores[rows], kind="stable")
    bin_count = int(np.clip(len(rows) // (4 * _MIN_BIN_SIZE), 2, _MAX_BIN_COUNT))
    # Bins are narrower at both ends, where the probability changes most.
    edges = (1 - np.cos(np.linspace(0, np.pi, bin_count + 1)[:-1])) / 2 * len(rows)
    # Offsets are multiples of _MIN_BIN_SIZE, and the last bin is merged if it would be smaller.
    offsets = np.unique(edges.astype(np.intp) // _MIN_BIN_SIZE * _MIN_BIN_SIZE)
    offsets = offsets[(offsets == 0) | (offsets <= len(rows) - _MIN_BIN_SIZE)]

    sizes = np.add.reduceat(weights[order], offsets)
    mean_scores, observed_rates, prior_rates = (
        np.add.reduceat((values * weights)[order], offsets) / sizes
        for values in (scores[rows], is_favorable, prior[rows])
    )
    rates = (sizes * observed_rates + _PRIOR_WEIGHT * prior_rates) / (sizes + _PRIOR_WEIGHT)
    is_distinct = np.append(True, np.diff(mean_scores) > 1e-9)
    return np.column_stack([mean_scores, isotonic_regression(rates, weights=sizes).x])[is_distinct].tolist()


def has_knots(calibration: list | None) -> bool:
    return calibration is not None and np.ndim(calibration) == 2


def apply_calibration(scores: np.ndarray, calibration: list | None) -> np.ndarray:
    """Compute probabilities that increase strictly with `scores`. Uncalibrated scores are log-odds."""
    if calibration is None:
        return expit(scores)
    if not has_knots(calibration):
        return expit(calibration[0] * scores + calibration[1])
    knot_scores, rates = np.array(calibration, dtype=float).T
    # A small increasing term preserves the ranking between knots with equal rates.
    tie_breaker = 0.01 * np.arcsinh((scores - knot_scores.mean()) / (np.ptp(knot_scores) or 1))
    return expit(np.interp(scores, knot_scores, compute_log_odds(rates)) + tie_breaker)
