"""The selection rule, which every search and classifier uses to pick one candidate, and its evaluation."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..fairness.counts import NO_OUTCOME, Population
from ..fairness.eligibility import explain_rules
from ..fairness.verdict import (
    LOW_GAIN_REASON,
    MET,
    NO_SIGNAL_REASON,
    Verdict,
    compute_verdict,
    is_better_than_chance,
)
from .candidates import measure_rules, take_candidates
from .config import CONFIG
from .evaluator import CandidateEvaluator, CandidateMeasures
from .policy import DecisionPolicy, add_own_share, find_fair_shares
from .rules import Rule
from .scores import Scores


@dataclass(frozen=True)
class SelectionContext:
    """The baselines of a selection.

    `performance` and `expected_performance` are those of the most accurate candidate without a repair.
    """

    evaluator: CandidateEvaluator
    performance: float
    expected_performance: float
    incumbent_performance: float | None = None

    @property
    def gain(self) -> float:
        """The baseline's expected performance above chance. Rewards are fractions of it."""
        return max(self.expected_performance - self.evaluator.chance_performance, 0)

    def is_useful(self, candidates: CandidateMeasures) -> np.ndarray:
        """Return a mask of the non-constant candidates that keep `min_gain` of the gain.

        If the goal has a selection rate, they must also meet it.
        """
        rates, fixed_rate = candidates["favorable_rate"], self.evaluator.goal.selection_rate
        min_performance = self.evaluator.compute_min_useful_performance(self.expected_performance)
        is_useful = (candidates["expected_performance"] >= min_performance) & (rates > 0) & (rates < 1)
        return is_useful if fixed_rate is None else is_useful & fixed_rate.is_met_by(rates)


def select_candidate(candidates: CandidateMeasures, context: SelectionContext) -> int:
    """Return the index of the eligible candidate with the highest utility.

    The utility is the expected performance, minus any "penalty", plus two rewards: one for the probability
    that every group meets the requirement, and one for each of the estimate, the lower bound and the widened
    lower bound that meets it.

    The eligible candidates are the first of these sets that is not empty:

    1. Those that are useful (see `SelectionContext.is_useful`) and feasible: no group misses the requirement
       by more than sampling noise.
    2. The useful ones whose estimate for the judged groups meets the requirement, or else comes closest.
    3. The feasible ones.
    4. All candidates.
    """
    fairness, min_fairness = candidates["fairness"], context.evaluator.goal.min_fairness
    reward = CONFIG.evidence_reward * np.exp(candidates["log_probability_fair"])
    passed_check_count = np.sum(
        [fairness >= min_fairness, candidates["is_satisfied"], candidates["has_margin"]], axis=0
    )
    reward += CONFIG.requirement_reward * passed_check_count
    utility = candidates["expected_performance"] - candidates.get("penalty", 0) + context.gain * reward
    is_useful, is_feasible = context.is_useful(candidates), candidates["is_feasible"]
    if is_useful.any() and not (is_useful & is_feasible).any():
        is_feasible = fairness >= min(min_fairness, fairness[is_useful].max())
    return find_best_index(utility, is_useful, is_feasible)


def find_best_index(values: np.ndarray, *requirements: Any) -> int:
    """Return the argmax of `values` within the masks `requirements`.

    The masks apply in order. One that would leave no element is skipped.
    """
    is_eligible = np.full(len(values), True)
    for requirement in requirements:
        if (is_eligible & requirement).any():
            is_eligible &= requirement
    return int(np.flatnonzero(is_eligible)[values[is_eligible].argmax()])


@dataclass(frozen=True)
class RuleSelection:
    """A selected rule and its verdict.

    `fair_shares` are the `[low, high]` ranges of the favorable rate at which its ranking meets the goal.
    """

    rule: Rule
    verdict: Verdict
    fair_shares: list[list[float]]


def select_rule(
    evaluator: CandidateEvaluator,
    scores: Scores,
    rule_classes: list[type[Rule]],
    is_monotone: bool,
    policy: DecisionPolicy,
) -> RuleSelection:
    """Select among the rules that `rule_classes` propose. All but the first class have a penalty."""
    rules = [rule for cls in rule_classes for rule in cls.propose_rules(evaluator, scores, is_monotone)]
    measures, _ = measure_rules(evaluator, scores, rules)
    baseline_index = find_best_index(measures["expected_performance"], measures["is_eligible"])
    context = SelectionContext(
        evaluator, measures["performance"][baseline_index], measures["expected_performance"][baseline_index]
    )
    candidates = take_candidates(measures, measures["is_eligible"])
    is_penalized = np.array([type(rule) is not rule_classes[0] for rule in rules])[candidates["rule"]]
    candidates["penalty"] = is_penalized * CONFIG.complexity_penalty * evaluator.estimate_standard_error()
    best_index = select_candidate(candidates, context)
    baseline = rules[measures["rule"][baseline_index]].shift_threshold(measures["threshold"][baseline_index])
    return evaluate_rule(
        context,
        policy,
        scores,
        rules[candidates["rule"][best_index]].shift_threshold(candidates["threshold"][best_index]),
        is_useful=context.is_useful(candidates)[best_index],
        has_learned=has_signal(evaluator.population, baseline.score(scores)),
    )


def has_signal(population: Population, scores: np.ndarray) -> bool:
    """Test the scores against chance at 0 and at the median. An extreme threshold has little power."""
    if population.scale != 1:  # A sample's counts are scaled up to the full table.
        population = replace(population, scale=1)
    labeled_scores = scores[population.is_eligible & (population.outcomes != NO_OUTCOME)]
    thresholds = [0, np.median(labeled_scores)] if len(labeled_scores) else [0]
    return any(is_better_than_chance(population.count_selected(scores > value)) for value in thresholds)


def evaluate_rule(
    context: SelectionContext,
    policy: DecisionPolicy,
    scores: Scores,
    rule: Rule,
    *,
    is_useful: bool,
    has_learned: bool,
    failure_reason: str = "",
    inconclusive_reason: str = "",
) -> RuleSelection:
    """Compute a selected rule's verdict and fair shares. The reasons are passed to `compute_verdict`."""
    evaluator = context.evaluator
    selection_counts = evaluator.population.count_selected(rule.score(scores) > 0)
    rate = evaluator.goal.selection_rate
    if not has_learned:
        failure_reason = NO_SIGNAL_REASON
    elif rate is not None and not rate.is_met_by(selection_counts.favorable_rate):
        failure_reason = (
            f"Too many rows have equal scores for {rate.requirement}. Add columns that separate them."
        )
    elif not is_useful:
        failure_reason = LOW_GAIN_REASON
    verdict = compute_verdict(evaluator.goal, selection_counts, failure_reason, inconclusive_reason)
    if descriptions := [rule.describe() for rule in policy.eligibility]:
        min_performance = evaluator.compute_min_useful_performance(context.performance)
        note = explain_rules(evaluator.goal, evaluator.population, descriptions, min_performance)
        verdict = replace(verdict, rule_note=note)
    if failure_reason or inconclusive_reason:
        return RuleSelection(rule, verdict, [])
    candidates, _ = measure_rules(evaluator, scores, [rule])
    shares = find_fair_shares(candidates)
    return RuleSelection(rule, verdict, add_own_share(shares, verdict) if verdict.status == MET else shares)
