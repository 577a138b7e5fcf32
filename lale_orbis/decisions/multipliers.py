"""Solve for the benefit of a favorable decision in each (group, outcome) intersection.

Performance and every group's rate are linear in P(group, outcome | x). So the best decisions under a
constraint follow the outcomes' benefits plus one Lagrange multiplier for each pair of groups (Menon and
Williamson, 2018). The multipliers are adjusted on the groups' observed rates, so the constraint holds even
where the probabilities are poorly calibrated. A parity rule decides by these benefits, and relabeling trains
a learner on them.
"""

from dataclasses import dataclass, replace

import numpy as np

from ..fairness.counts import KNOWN_OUTCOMES, UNFAVORABLE, SelectionCounts
from .calibration import fit_platt_scaling
from .config import CONFIG
from .evaluator import CandidateEvaluator, PairMeasures
from .scores import Scores

_MAX_ITERATIONS = 32
_INITIAL_STEP, _STEP_GROWTH, _STEP_DECAY, _MAX_STEP, _MIN_STEP = 0.2, 1.3, 0.5, 10, 0.002
_MAX_QUANTILE_ROW_COUNT = 100_000


@dataclass(frozen=True)
class FairnessTarget:
    """A fairness level that multipliers are solved for.

    Attributes
    ----------
    fairness : float or ndarray
        One level, or one for each pair of groups.
    max_margin : float, default=0
        The cap on a judged pair's margin, which is the distance from its estimate to its lower bound.
    margin_factor : float, default=1
        Multiplies the margin, to allow for a model that will be refitted.
    includes_small_groups : bool, default=False
        Whether a pair with a small group must reach the level by `noise_upper`, not only `violation_upper`.
    """

    fairness: float | np.ndarray
    max_margin: float = 0
    margin_factor: float = 1
    includes_small_groups: bool = False

    def compute_slack(self, measures: PairMeasures, is_judged: np.ndarray) -> np.ndarray:
        """Compute by how much each pair exceeds the target. It is negative where the pair fails."""
        estimate = measures.estimate.clip(max=2)
        judged_fairness = estimate - self.margin_factor * np.minimum(
            estimate - measures.lower, self.max_margin
        )
        small_fairness = measures.noise_upper if self.includes_small_groups else measures.violation_upper
        return np.where(is_judged, judged_fairness, small_fairness) - self.fairness


def list_goal_targets(evaluator: CandidateEvaluator, margin_factor: float = 1) -> list[FairnessTarget]:
    """List the requirement with its full margin and with smaller ones, and the `frontier_levels`."""
    min_fairness = evaluator.goal.min_fairness
    targets = [FairnessTarget(min_fairness, 1, margin_factor)]
    if not evaluator.pairs.judged.all():
        targets.insert(0, replace(targets[0], includes_small_groups=True))
    targets += [FairnessTarget(min_fairness, cap * (1 - min_fairness)) for cap in CONFIG.margin_caps]
    targets += [
        FairnessTarget(min_fairness + level * (1 - min_fairness)) for level in evaluator.frontier_levels
    ]
    return targets


def compute_error_costs(evaluator: CandidateEvaluator, log_odds: np.ndarray) -> np.ndarray:
    """Compute the costs of a false positive and a false negative under the goal's performance metric."""
    metric, totals = evaluator.goal.performance, evaluator.counts.weight_by_outcome
    if evaluator.counts.costs is not None:
        return compute_mean_costs(evaluator)
    unfavorable_share = totals[UNFAVORABLE] / totals[KNOWN_OUTCOMES].sum()
    # Selecting at the base rate approximates the best attainable score.
    decisions = log_odds > np.quantile(log_odds[:_MAX_QUANTILE_ROW_COUNT], unfavorable_share)
    best_score = float(metric.compute_score(evaluator.population.count_selected(decisions)))
    return metric.compute_error_costs(totals, min(max(best_score, 0.01), 0.99))


def compute_mean_costs(evaluator: CandidateEvaluator) -> np.ndarray:
    """Compute the mean row cost of a false positive and of a false negative."""
    counts = evaluator.counts
    assert counts.costs is not None
    return (counts.costs.sum(axis=0)[KNOWN_OUTCOMES] / counts.weight_by_outcome[KNOWN_OUTCOMES]).clip(
        min=1e-30
    )


def normalize_costs(costs: np.ndarray, class_totals: np.ndarray) -> np.ndarray:
    """Convert error costs to the benefit of selecting each outcome, scaled so that multipliers are near 1."""
    return [-1, 1] * costs / np.sqrt(np.prod(costs * class_totals / class_totals.sum()))


def compute_unconstrained_benefits(
    evaluator: CandidateEvaluator, scores: Scores, costs: np.ndarray
) -> np.ndarray:
    """Compute, for each column of `scores.joint`, the benefit that minimizes `costs` after calibration.

    `scores.log_odds` must be the log-odds that `scores.joint` implies.
    """
    slope, intercept = fit_platt_scaling(scores.log_odds, evaluator.population)
    threshold = (np.log(costs[0] / costs[1]) - intercept) / slope
    threshold = np.clip(threshold, *np.quantile(scores.log_odds, [0, 1]))
    class_totals = evaluator.counts.weight_by_outcome[KNOWN_OUTCOMES]
    class_benefits = normalize_costs(np.array([np.exp(threshold), 1]), class_totals)
    if (is_probability := scores.is_probability_column).all():
        return np.tile(class_benefits, len(is_probability) // 2)
    return np.append(np.zeros(is_probability.sum()), class_benefits / compute_mean_costs(evaluator))


def solve_benefits(
    evaluator: CandidateEvaluator,
    scores: Scores,
    unconstrained: np.ndarray,
    targets: list[FairnessTarget],
    *,
    offsets: np.ndarray | None = None,
    is_monotone: bool = False,
) -> np.ndarray:
    """Search for the benefits with the highest expected value that reach each target.

    A pair's multiplier rises while the pair fails and falls while it passes. Its step grows until it
    overshoots and then halves, which is a bisection for all pairs at once.

    Parameters
    ----------
    evaluator : CandidateEvaluator
        The goal and the rows.
    scores : Scores
        Predictions that include `joint`.
    unconstrained : ndarray
        The benefits without a constraint, for each column of `scores.joint`.
    targets : list of FairnessTarget
        The levels to reach. They are solved independently.
    offsets : ndarray of shape (group, outcome), optional
        Added to the selected weight, to anticipate a model that deviates from these benefits.
    is_monotone : bool, default=False
        Whether a higher probability of the favorable outcome must never lower a row's expected benefit.

    Returns
    -------
    ndarray of shape (target, column of `scores.joint`)
        For an unreachable target, the benefits that came closest.
    """
    joint, population = scores.get_joint(), evaluator.population
    best_benefits = np.tile(unconstrained, (len(targets), 1))
    if not len(evaluator.pairs):
        return best_benefits
    row_values = (joint @ unconstrained * population.row_weights * population.is_eligible).astype(np.float32)
    first_gradients, second_gradients = _compute_rate_gradients(evaluator, scores)
    slopes = np.array([_compute_slopes(evaluator, target) for target in targets])
    scales = _compute_multiplier_scales(evaluator)

    multipliers = np.zeros((len(targets), len(evaluator.pairs)))
    steps, previous_directions = multipliers + _INITIAL_STEP * scales, np.zeros_like(multipliers)
    best_shortfall, best_value = np.full(len(targets), np.inf), np.full(len(targets), -np.inf)
    for _ in range(_MAX_ITERATIONS):
        benefits = unconstrained + multipliers @ first_gradients - (slopes * multipliers) @ second_gradients
        if is_monotone:
            benefits[:, 1::2] = np.maximum(benefits[:, 1::2], benefits[:, 0::2])
        decisions = _select_rows(evaluator, joint, benefits)
        slack = _compute_slack(
            evaluator, targets, shift_counts(population.count_selected(decisions), offsets)
        )

        shortfall, value = -slack.min(axis=1, initial=0), row_values @ decisions
        is_better = (shortfall < best_shortfall) | ((shortfall == best_shortfall) & (value > best_value))
        best_benefits[is_better] = benefits[is_better]
        best_shortfall[is_better], best_value[is_better] = shortfall[is_better], value[is_better]

        directions = np.where(slack < 0, 1, -1 * (multipliers > 0))
        if not (np.abs(directions) * steps > _MIN_STEP * scales).any():
            break
        agreement = directions * previous_directions
        step_factors = np.select([agreement > 0, agreement < 0], [_STEP_GROWTH, _STEP_DECAY], 1)
        steps = np.minimum(steps * step_factors, _MAX_STEP * scales)
        multipliers, previous_directions = (multipliers + directions * steps).clip(min=0), directions
    return best_benefits


def shift_counts(selection_counts: SelectionCounts, offsets: np.ndarray | None) -> SelectionCounts:
    """Add `offsets` to the selected weight, within each cell's total weight."""
    if offsets is None:
        return selection_counts
    selected = (selection_counts.selected + offsets).clip(0, selection_counts.counts.weight)
    return replace(selection_counts, selected=selected)


def _compute_rate_gradients(evaluator: CandidateEvaluator, scores: Scores) -> tuple[np.ndarray, np.ndarray]:
    """Compute how a selection changes each pair's first and second rate, as (pair, column of joint)."""
    assert scores.classes is not None
    group_shares = scores.classes.compute_group_shares(evaluator.population)
    blocks = []
    for comparison in evaluator.comparisons:
        class_gradients = evaluator.counts.weight.sum() * comparison.coefficients @ group_shares.T
        blocks.append(np.kron(class_gradients, comparison.outcome_mask[KNOWN_OUTCOMES]))
    side_gradients = np.pad(np.vstack(blocks), [(0, 0), (0, int(np.sum(~scores.is_probability_column)))])
    return side_gradients[evaluator.pairs.first], side_gradients[evaluator.pairs.second]


def _compute_slopes(evaluator: CandidateEvaluator, target: FairnessTarget) -> np.ndarray:
    """Compute, for each pair, the derivative of the minimum first rate with respect to the second rate."""
    compute_min_rate = evaluator.goal.constraint.compute_min_rate
    slope = compute_min_rate(1, target.fairness) - compute_min_rate(0, target.fairness)
    return np.broadcast_to(slope, len(evaluator.pairs))


def _compute_multiplier_scales(evaluator: CandidateEvaluator) -> np.ndarray:
    """Compute each pair's step scale: the smaller side's share, divided by the first side's pair count."""
    first, second = evaluator.pairs.first, evaluator.pairs.second
    side_weights = np.concatenate([comparison.weight for comparison in evaluator.comparisons])
    shares = side_weights / evaluator.counts.weight.sum()
    return np.minimum(shares[first], shares[second]) / np.bincount(first)[first]


def _select_rows(evaluator: CandidateEvaluator, joint: np.ndarray, benefits: np.ndarray) -> np.ndarray:
    """Return the decisions under each row of `benefits`, with shape (row, target)."""
    scores = joint @ benefits.T.astype(np.float32)
    if (rate := evaluator.goal.selection_rate) is None:
        return scores > 0
    scores, weights = evaluator.population.apply_eligibility(scores), evaluator.population.weights
    return scores > np.quantile(scores, 1 - rate.share, axis=0, method="inverted_cdf", weights=weights)


def _compute_slack(
    evaluator: CandidateEvaluator, targets: list[FairnessTarget], selection_counts: SelectionCounts
) -> np.ndarray:
    """Compute each target's slack under its own decisions, with shape (target, pair)."""
    measures = evaluator.measure_pairs(selection_counts)
    return np.array(
        [
            target.compute_slack(PairMeasures(*arrays), evaluator.pairs.judged)
            for target, *arrays in zip(targets, *measures, strict=True)
        ]
    )
