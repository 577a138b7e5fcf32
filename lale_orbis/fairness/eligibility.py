"""Measure the disparity that eligibility rules cause on their own, before any model.

In each function, `descriptions` has one phrase for each column of `population.rule_failures`.
"""

from dataclasses import replace

import numpy as np
import pandas as pd

from .comparisons import Comparison, list_comparisons, list_guarded_partitions
from .constraints import DisparateImpactConstraint
from .counts import FAVORABLE, Population, SelectionCounts
from .goal import Goal
from .inference import compute_wilson_interval, compute_z_score
from .verdict import compute_verdict

ALL_RULES = "all rules together"
_TABLE_CONFIDENCE = 0.975


def build_rule_table(goal: Goal, population: Population, descriptions: list[str]) -> pd.DataFrame:
    """Tabulate the impact ratio of each rule and, if there are several, of all together.

    The columns are rule, pass_rate, lowest, highest, impact_ratio, low and high (a 95% interval).
    """
    if not isinstance(goal.constraint, DisparateImpactConstraint):
        goal = replace(goal, constraint=Goal.from_parameters().constraint)
    records = []
    for description, _, passing_counts in _count_passing_rows(population, descriptions):
        verdict = compute_verdict(goal.with_confidence(_TABLE_CONFIDENCE), passing_counts)
        worst, pass_rate = verdict.find_worst_result(verdict.guarded_results), passing_counts.favorable_rate
        records.append(
            (description, pass_rate, worst.lowest, worst.highest, worst.estimate, worst.low, worst.high)
        )
    return pd.DataFrame(
        records, columns=["rule", "pass_rate", "lowest", "highest", "impact_ratio", "low", "high"]
    )


def explain_rules(goal: Goal, population: Population, descriptions: list[str], min_performance: float) -> str:
    """Return `Verdict.rule_note`, which names the rules that prevent "met". It is empty if none does.

    A model can offset a rule's disparity by selecting fewer rows of the other groups. So the requirement is
    unreachable only if that leaves too few rows for the goal's selection rate, or for `min_performance`.
    """
    unreachable, missed = {}, {}
    for description, is_passing, passing_counts in _count_passing_rows(population, descriptions):
        verdict = compute_verdict(goal, passing_counts)
        subject = f"The eligibility rule “{description}” alone"
        if description == ALL_RULES:
            subject = (
                f"The combination of the eligibility rules {', '.join(f'“{name}”' for name in descriptions)}"
            )
        disparity = ""
        if results := [result for results in verdict.missed_results for result in results]:
            worst = verdict.find_worst_result(results)
            clause = goal.constraint.describe_disparity(
                worst.lowest, worst.highest, worst.estimate, worst.rate
            )
            disparity = f" If every eligible row is selected, {clause}."
            missed[description] = f"{subject} misses the requirement.{disparity}"
        if limit := _explain_limit(goal, population, is_passing, passing_counts, min_performance):
            unreachable[description] = f"{subject} makes the requirement unreachable: {limit}.{disparity}"
    sentences = unreachable or missed
    if len(sentences) > 1:  # the combination adds nothing to a single rule with the same effect
        sentences.pop(ALL_RULES, None)
    return " ".join(sentences.values())


def _count_passing_rows(
    population: Population, descriptions: list[str]
) -> list[tuple[str, np.ndarray, SelectionCounts]]:
    """Return the description, mask and counts of the rows that pass each rule, and then all rules."""
    failures = () if population.rule_failures is None else population.rule_failures.T
    masks = [(description, ~fails) for description, fails in zip(descriptions, failures, strict=True)]
    if len(masks) > 1:
        masks.append((ALL_RULES, population.is_eligible))
    unrestricted = replace(population, rule_failures=None)
    return [(description, mask, unrestricted.count_selected(mask)) for description, mask in masks]


def _explain_limit(
    goal: Goal,
    population: Population,
    is_passing: np.ndarray,
    passing: SelectionCounts,
    min_performance: float,
) -> str:
    """Explain why no model among the passing rows can meet the goal, or return an empty string."""
    counts = passing.counts
    comparisons = list_comparisons(goal, counts, list_guarded_partitions(goal, counts.groups))
    losses = pd.DataFrame(
        {"partition": item.partition.name, "rate": item.rate} | _bound_losses(goal, item, passing)
        for item in comparisons
    )
    # Both estimators of an estimated group must agree, and then the strictest comparison binds.
    lost_weight, lost_favorable_weight = losses.groupby(["partition", "rate"]).min().max()
    max_rate = (passing.selected.sum() - lost_weight) / counts.weight.sum()
    limit = f"at most {max_rate:.1%} of the rows can be selected"
    if (rate := goal.selection_rate) is not None and max_rate < rate.share and not rate.is_met_by(max_rate):
        return f"{limit}, and the goal is {rate.requirement}"

    # No model outperforms an oracle that selects only favorable rows, the costliest first.
    rows = np.flatnonzero(is_passing & (population.outcomes == FAVORABLE))
    if population.costs is not None:
        rows = rows[np.argsort(-population.error_costs[rows])]
    weights, decisions = population.row_weights[rows], np.zeros(len(population), dtype=bool)
    decisions[rows] = weights.cumsum() - weights < weights.sum() - lost_favorable_weight
    oracle_counts = replace(population, rule_failures=None).count_selected(decisions)
    is_useless = goal.performance.compute_score(oracle_counts) < min_performance
    return f"{limit}, which is too few for a useful model" if is_useless else ""


def _bound_losses(goal: Goal, comparison: Comparison, passing: SelectionCounts) -> dict[str, float]:
    """Bound from below the passing weight, and its favorable part, that a fair model must leave unselected.

    No side's rate exceeds its pass rate, and that caps the rate of each side that it is compared with.
    """
    constraint, is_used = goal.constraint, comparison.judged & comparison.measurable
    rates, sizes = (values[is_used] for values in comparison.compute_rates(passing))
    max_rates = compute_wilson_interval(rates, sizes, compute_z_score(goal.confidence)).high
    intercept, value_at_one = (constraint.compute_min_rate(rate, goal.min_fairness) for rate in (0, 1))
    is_compared = comparison.partition.is_compared[np.ix_(is_used, is_used)]
    caps = np.where(is_compared, (max_rates[:, None] - intercept) / (value_at_one - intercept), 1)
    weight = comparison.weight[is_used]
    max_weight = caps.min(axis=0, initial=1) * weight
    favorable_weight = comparison.coefficients[is_used] @ passing.selected[:, FAVORABLE] * weight
    return {
        "weight": (rates * weight - max_weight).clip(min=0).sum(),
        "favorable": (favorable_weight * comparison.outcome_mask[FAVORABLE] - max_weight).clip(min=0).sum(),
    }
