"""Generate candidates by trying each rule at a grid of thresholds, and prune them."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from scipy.special import expit

from ..fairness.counts import NO_OUTCOME, SelectionCounts, sum_above_thresholds
from .calibration import compute_log_odds
from .config import CONFIG
from .evaluator import CandidateEvaluator, CandidateMeasures
from .multipliers import shift_counts
from .rules import Rule
from .scores import Scores

# The quantiles of the score that are tried: even steps, and finer ones at both ends for rare outcomes.
_THRESHOLD_QUANTILES = np.unique(np.r_[np.linspace(0, 1, 81), expit(np.linspace(-8, 8, 41))])
_MAX_QUANTILE_ROW_COUNT = 50_000
_TIE_TOLERANCE = 1e-5
_PRUNING_CRITERIA = "fairness", "bound", "is_feasible", "has_margin", "log_probability_fair"


def measure_rules(
    evaluator: CandidateEvaluator, scores: Scores, rules: list[Rule], calibration: list | None = None
) -> tuple[CandidateMeasures, SelectionCounts]:
    """Call `measure_thresholds` on each rule's scores. `calibration` applies to `scores.log_odds`."""
    probabilities = scores.estimate_outcome_probabilities(evaluator.population, calibration)
    return measure_thresholds(evaluator, (rule.score(scores) for rule in rules), probabilities)


def measure_thresholds(
    evaluator: CandidateEvaluator,
    row_scores: Iterable[np.ndarray],
    outcome_probabilities: np.ndarray,
    *,
    tries_all_thresholds: bool = True,
    corrects_bias: bool = True,
    offsets: np.ndarray | None = None,
) -> tuple[CandidateMeasures, SelectionCounts]:
    """Measure each array of scores at a grid of thresholds.

    Parameters
    ----------
    evaluator : CandidateEvaluator
        The goal and the rows.
    row_scores : iterable of ndarray
        For each rule, a score for each row.
    outcome_probabilities : ndarray
        Each row's calibrated probability of the favorable outcome.
    tries_all_thresholds : bool, default=True
        If false, only the default threshold is tried: 0, or the one that gives the goal's selection rate.
    corrects_bias : bool, default=True
        Whether to shift the expected performance by its smoothed difference from the observed one.
    offsets : ndarray, optional
        As in `solve_benefits`.

    Returns
    -------
    candidates : dict of ndarray
        The measures of `CandidateEvaluator.measure_candidates`, and:

        - "rule", "threshold": the index into `row_scores`, and the threshold.
        - "is_eligible": false if the goal has a selection rate, and the threshold is not the one for it.
        - "expected_performance": computed from `outcome_probabilities`. It is less noisy than "performance".
    selection_counts : SelectionCounts
        The candidates' decisions.
    """
    population, goal = evaluator.population, evaluator.goal
    weights = population.row_weights * (population.outcomes != NO_OUTCOME)
    expected_weights = np.array([weights * (1 - outcome_probabilities), weights * outcome_probabilities])
    if population.costs is not None:
        expected_weights *= population.costs.T

    count_batches, measure_batches = [], []
    for rule_index, scores in enumerate(row_scores):
        rate, scores = goal.selection_rate, population.apply_eligibility(scores)
        default_threshold = evaluator.compute_quota_threshold(scores)
        grid = _list_thresholds(scores[population.is_eligible]) if tries_all_thresholds else np.empty(0)
        thresholds = np.unique(np.append(grid, default_threshold))
        bins = np.searchsorted(thresholds, scores)
        selection_counts = shift_counts(population.count_by_threshold(bins, len(thresholds)), offsets)
        totals = np.column_stack(
            [np.bincount(bins, values, len(thresholds) + 1) for values in expected_weights]
        )
        expected_performance = goal.performance.score_totals(sum_above_thresholds(totals), totals.sum(axis=0))
        if corrects_bias:
            expected_performance += _estimate_bias(evaluator, selection_counts, expected_performance)
        count_batches.append(selection_counts)
        measure_batches.append(
            {
                "expected_performance": expected_performance,
                "rule": np.full(len(thresholds), rule_index),
                "threshold": thresholds,
                "is_eligible": (thresholds == default_threshold) | (rate is None),
            }
        )
    selection_counts = SelectionCounts.from_batches(count_batches)
    candidates = concatenate_candidates(measure_batches)
    best_index = np.where(candidates["is_eligible"], candidates["expected_performance"], -np.inf).argmax()
    typical_rate = selection_counts.favorable_rate[best_index]
    return evaluator.measure_candidates(selection_counts, typical_rate) | candidates, selection_counts


def _list_thresholds(scores: np.ndarray) -> np.ndarray:
    """List the midpoints between distinct scores at `_THRESHOLD_QUANTILES`, so that no tie is split."""
    stride = 1 + len(scores) // _MAX_QUANTILE_ROW_COUNT
    sorted_scores = np.sort(scores[::stride]).astype(float)
    last_index = len(sorted_scores) - 1
    below = sorted_scores[(_THRESHOLD_QUANTILES * last_index).astype(np.intp)]
    next_indices = np.searchsorted(sorted_scores, below + _TIE_TOLERANCE, side="right")
    return (below + sorted_scores[next_indices.clip(max=last_index)]) / 2


def _estimate_bias(
    evaluator: CandidateEvaluator, selection_counts: SelectionCounts, expected_performance: np.ndarray
) -> np.ndarray:
    """Smooth the observed minus the expected performance over the thresholds, by a Gaussian kernel."""
    residuals = evaluator.goal.performance.compute_score(selection_counts) - expected_performance
    rates = selection_counts.favorable_rate
    positions = compute_log_odds(rates.clip(1e-4, 1 - 1e-4))
    bandwidth = CONFIG.smoothing_bandwidth * (3000 / evaluator.counts.effective_rows) ** 0.25
    kernel = np.exp(-0.5 * ((positions[:, None] - positions) / bandwidth) ** 2)
    # The residual of a constant decision is 0, so the bias is proportional to the decisions' variance.
    variances = rates * (1 - rates)
    return variances * (kernel @ residuals) / (kernel @ variances).clip(min=np.finfo(float).tiny)


def take_candidates(candidates: CandidateMeasures, indices: np.ndarray) -> CandidateMeasures:
    return {name: values[indices] for name, values in candidates.items()}


def concatenate_candidates(batches: Sequence[Mapping[str, Any]]) -> CandidateMeasures:
    """Concatenate the measures that every batch has."""
    names = [name for name in batches[0] if all(name in batch for batch in batches)]
    return {name: np.concatenate([batch[name] for batch in batches]) for name in names}


def find_pareto_front(performance: np.ndarray, fairness: np.ndarray) -> np.ndarray:
    """Return the indices of the non-dominated points, by descending `performance`."""
    order = np.lexsort((-fairness, -performance))
    running_max = np.append(-np.inf, np.maximum.accumulate(fairness[order])[:-1])
    return order[fairness[order] > running_max]


def prune_candidates(candidates: CandidateMeasures, *extra_criteria: str) -> np.ndarray:
    """Return the eligible indices on the Pareto front of expected performance and any selection criterion."""
    indices = np.flatnonzero(candidates["is_eligible"])
    performance = candidates["expected_performance"][indices]
    fronts = [
        find_pareto_front(performance, candidates[name][indices].astype(float))
        for name in (*_PRUNING_CRITERIA, *extra_criteria)
    ]
    return indices[np.unique(np.concatenate(fronts))]
