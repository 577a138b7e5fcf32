"""Test one comparison against the constraint, over all rows or within strata.

The result names the worst pair of groups, with a confidence interval and a status. If it is inconclusive,
it also estimates the number of additional rows that would make it conclusive.
"""

import math
from bisect import bisect_left
from collections import defaultdict
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ..groups import MIN_DISCLOSURE_COUNT
from .comparisons import (
    ATTRIBUTE,
    Comparison,
    GroupPairs,
    SideRates,
    list_comparisons,
    list_guarded_partitions,
)
from .counts import SelectionCounts, compute_ratio
from .goal import Goal
from .inference import compute_z_score

MET, INCONCLUSIVE, NOT_MET = "met", "inconclusive", "not met"
STRATIFIED = "stratified"
# The effective sample sizes that are searched, in steps of about 2%.
_SAMPLE_SIZES = np.geomspace(1, 1e8, 1000)
# Selection counts are integers, so a larger sample reproduces the rates only approximately.
_SAMPLE_SIZE_MARGIN = 1.1


def compute_status(is_satisfied: Any, is_violated: Any) -> np.ndarray:
    """Map the outcomes of both one-sided tests to a status. A violation takes precedence."""
    return np.where(is_violated, NOT_MET, np.where(is_satisfied, MET, INCONCLUSIVE))


@dataclass(frozen=True)
class ComparisonResult:
    """The worst pair of one comparison. The fields are the columns of `Audit.comparisons`."""

    comparison: str
    kind: str
    rate: str
    estimator: str
    lowest: str = ""  # the names of the pair's sides
    highest: str = ""
    estimate: float = math.nan  # the ratio or gap, and its confidence interval
    low: float = math.nan
    high: float = math.nan
    verdict: str = INCONCLUSIVE  # the status of this comparison alone
    guarded: bool = False  # whether it counts toward the overall verdict
    note: str = ""  # why there is no estimate, or why the status cannot be "met"
    rows_needed: dict[str, int] = field(default_factory=dict)  # by side, to be conclusive at these rates

    @property
    def title(self) -> str:
        phrases = [self.comparison.replace(" (corner)", " together")]
        if self.rate != "favorable_rate":
            phrases.append(self.rate.replace("_", " "))
        if self.estimator:
            phrases.append(f"{self.estimator} estimate")
        return ", ".join(phrases)


def evaluate_comparison(
    goal: Goal, comparison: Comparison, selection_counts: SelectionCounts
) -> ComparisonResult:
    """Test every pair of sides, and report the worst.

    This is an intersection-union test, so the lower bounds need no correction for multiple comparisons:
    their minimum is at most the bound of the truly worst pair.
    """
    partition, constraint = comparison.partition, goal.constraint
    pairs = GroupPairs.from_comparisons(constraint, [comparison])
    is_guarded = partition.is_guarded(goal) and (comparison.has_judged_pair or partition.kind == ATTRIBUTE)
    identity = partition.name, partition.kind, comparison.rate, comparison.estimator
    result = ComparisonResult(*identity, guarded=is_guarded, note=_explain_untestable(comparison))
    if not len(pairs):
        return result
    sides = pairs.compute_side_rates(selection_counts)
    if not constraint.needs_outcomes and not sides.rates.any():
        return replace(result, note=f"0 of {comparison.rows.sum():,.0f} rows are favorable")

    estimates = pairs.estimate_fairness(sides)
    lower_bounds = pairs.compute_lower_bounds(sides, compute_z_score(goal.confidence))
    upper_bounds = pairs.compute_upper_bounds(sides, pairs.compute_violation_z(goal.confidence))
    is_violated = upper_bounds < goal.min_fairness
    # A pair with a small side counts if it establishes a violation, or if a published impact ratio with
    # that side as its denominator misses the requirement.
    is_counted = pairs.judged | is_violated
    if not constraint.needs_outcomes:
        is_published = comparison.judged[pairs.first] & comparison.is_benchmark[pairs.second]
        is_counted |= is_published & (estimates < goal.min_fairness)
    if not is_counted.any():
        return result

    # Report a violated pair if there is one, and preferably one whose higher side is judged.
    preferences = is_violated & comparison.judged[pairs.second], is_violated, is_counted
    indices = np.flatnonzero(next(mask for mask in preferences if mask.any()))
    worst_index = indices[estimates[indices].argmin()]
    low, high = lower_bounds[indices].min(), upper_bounds[indices].min()
    status = str(compute_status(comparison.is_testable and low >= goal.min_fairness, is_violated.any()))
    rows_needed = {}
    if status == INCONCLUSIVE:
        is_proportional = comparison.counts.is_estimated  # each row belongs to several estimated groups
        growth = _estimate_growth(goal, pairs.take(is_counted), sides, is_proportional)
        rows_needed = _count_additional_rows(comparison, growth)
    lowest, highest = pairs.get_side_names(worst_index)
    return replace(
        result,
        lowest=lowest,
        highest=highest,
        **_convert_to_measures(goal, estimates[worst_index], low, high),
        verdict=status,
        guarded=partition.is_guarded(goal),
        rows_needed=rows_needed,
    )


def _convert_to_measures(goal: Goal, estimate: float, low: float, high: float) -> dict[str, Any]:
    """Convert fairness, capped at parity, to the fields `estimate`, `low` and `high`."""
    measure, *bounds = goal.constraint.to_measure(np.minimum([estimate, low, high], 1)).tolist()
    return {"estimate": measure, "low": min(bounds), "high": max(bounds)}


def _explain_untestable(comparison: Comparison) -> str:
    """Explain why no decisions could make the comparison "met", or return an empty string."""
    if comparison.judged.sum() < 2:
        return "fewer than two groups have enough rows"
    if not comparison.has_judged_pair:
        return "one-sided attributes exempt every pair of groups with enough rows"
    unmeasurable_sides = np.flatnonzero(comparison.judged & ~comparison.measurable)
    if not len(unmeasurable_sides):
        return ""
    side = unmeasurable_sides[0]
    if comparison.people[side] < MIN_DISCLOSURE_COUNT:
        return f"a group has under {MIN_DISCLOSURE_COUNT} people"
    denominator = "none" if comparison.weight[side] == 0 else f"under {MIN_DISCLOSURE_COUNT}"
    return (
        f"“{comparison.partition.sides[side]}” has no {comparison.rate.replace('_', ' ')}: "
        f"{denominator} of its {comparison.rows[side]:,.0f} rows have the outcome that defines this rate"
    )


def _estimate_growth(goal: Goal, pairs: GroupPairs, sides: SideRates, is_proportional: bool) -> np.ndarray:
    """Estimate the factor by which each side must grow to make `pairs` conclusive at the current rates.

    With `is_proportional`, all sides grow by one factor. Otherwise the smallest grow to a common size.
    All factors are 1 if no sample size is sufficient.
    """
    (comparison,) = pairs.comparisons
    estimates, z = pairs.estimate_fairness(sides), compute_z_score(goal.confidence)
    is_missed = estimates.min() < goal.min_fairness
    if is_missed:
        pairs = pairs.take(estimates.argmin(keepdims=True))
        # A side that grows may become judged, so the correction covers all sides that could.
        pair_count = max(math.comb((comparison.judged | comparison.is_benchmark).sum(), 2), 1)
        corrected_z = compute_z_score(1 - (1 - goal.confidence) / pair_count)
        z = max(pairs.compute_violation_z(goal.confidence)[0], corrected_z)
    else:
        pairs = pairs.take(pairs.compute_lower_bounds(sides, z) < goal.min_fairness)
    indices = np.union1d(pairs.first, pairs.second)
    sizes = sides.effective_rows[indices]

    def compute_growth(sample_size: float) -> np.ndarray:
        growth = np.ones(len(sides.rates))
        growth[indices] = np.maximum(sample_size / (sizes.min() if is_proportional else sizes), 1)
        return growth

    def is_conclusive(sample_size: float) -> bool:
        enlarged_sides = SideRates(sides.rates, sides.effective_rows * compute_growth(sample_size))
        if is_missed:
            return bool(pairs.compute_upper_bounds(enlarged_sides, z)[0] < goal.min_fairness)
        return bool((pairs.compute_lower_bounds(enlarged_sides, z) >= goal.min_fairness).all())

    if not len(pairs) or not sizes.all() or not is_conclusive(_SAMPLE_SIZES[-1]):
        return np.ones(len(sides.rates))
    min_sample_size = _SAMPLE_SIZES[bisect_left(_SAMPLE_SIZES, True, key=is_conclusive)]
    return compute_growth(_SAMPLE_SIZE_MARGIN * min_sample_size)


def _count_additional_rows(comparison: Comparison, growth: np.ndarray) -> dict[str, int]:
    """Convert each side's growth factor to a number of additional rows."""
    sides = zip(comparison.partition.sides, comparison.rows * (growth - 1), strict=True)
    return {name: round_up_row_count(row_count) for name, row_count in sides if row_count > 0}


def round_up_row_count(row_count: float) -> int:
    """Round up to two significant digits, and to at least 10."""
    unit = 10 ** (int(math.log10(max(row_count, 10))) - 1)
    return math.ceil(max(row_count, 10) / unit) * unit


def compare_within_strata(
    goal: Goal, overall: SelectionCounts, strata: list[SelectionCounts], unit: str, violations_only: bool
) -> tuple[ComparisonResult, ...]:
    """Compare the judged sides within each stratum, and pool the strata by the Mantel-Haenszel method.

    The overall rates can be equal although one group is behind in every stratum (Simpson's paradox).
    `overall` determines the judged sides, and `unit` names a stratum, such as "month". `violations_only`
    omits the comparisons whose estimates all meet the requirement.
    """
    if len(strata) < 2:
        return ()
    estimator_results = defaultdict(list)
    partitions = list_guarded_partitions(goal, overall.counts.groups)
    for comparison in list_comparisons(goal, overall.counts, partitions):
        result = _evaluate_strata(goal, comparison, overall, strata, unit, violations_only)
        estimator_results[comparison.partition.name, comparison.rate].append(result)
    # For estimated groups, a comparison counts only if both estimators have a result.
    return tuple(
        result for results in estimator_results.values() if all(results) for result in results if result
    )


def _evaluate_strata(
    goal: Goal,
    comparison: Comparison,
    overall: SelectionCounts,
    strata: list[SelectionCounts],
    unit: str,
    violations_only: bool,
) -> ComparisonResult | None:
    constraint, partition = goal.constraint, comparison.partition
    pairs = GroupPairs.from_comparisons(constraint, [comparison], max_side_count=0)
    side_indices = np.stack([pairs.first, pairs.second])
    records = []
    for stratum in strata:
        stratum_comparison = replace(comparison, counts=stratum.counts)
        stratum_rates = stratum_comparison.compute_rates(stratum)
        records.append((*stratum_rates, stratum_comparison.weight, stratum_comparison.people))
    # Each array has shape (stratum, first or second side, pair).
    rates, effective_rows, weights, people = (
        np.array(column)[:, side_indices] for column in zip(*records, strict=True)
    )

    # Two rates averaged with these weights give the Mantel-Haenszel ratio and difference.
    is_shared = (effective_rows > 0).all(axis=1, keepdims=True)
    stratum_weights = compute_ratio(weights.prod(axis=1), weights.sum(axis=1))[:, None]
    stratum_weights = np.where(is_shared, stratum_weights, 0)
    stratum_weights = compute_ratio(stratum_weights, stratum_weights.sum(axis=0))
    variances = np.where(is_shared, compute_ratio(stratum_weights**2, effective_rows), 0).sum(axis=0)
    # A person can be in several strata, so the sample size is capped at that of the whole table.
    sizes = np.minimum(compute_ratio(1, variances), comparison.compute_rates(overall)[1][side_indices])
    sides = SideRates((stratum_weights * rates).sum(axis=0).ravel(), sizes.ravel())

    shared_person_counts = (people * is_shared).sum(axis=0).min(axis=0)
    has_overlap = shared_person_counts >= max(goal.min_group_size, MIN_DISCLOSURE_COUNT)
    # Each pair has its own two averages, so it indexes `sides` by its own index.
    pairs = replace(pairs, first=np.arange(len(pairs)), second=len(pairs) + np.arange(len(pairs)))
    pairs = pairs.take(pairs.judged & has_overlap & sides.rates.reshape(2, -1).any(axis=0))
    estimates = pairs.estimate_fairness(sides)
    if not len(pairs) or (violations_only and estimates.min() >= goal.min_fairness):
        return None

    first, second = side_indices[:, pairs.first[estimates.argmin()]]
    low = pairs.compute_lower_bounds(sides, compute_z_score(goal.confidence)).min()
    high = pairs.compute_upper_bounds(sides, pairs.compute_violation_z(goal.confidence)).min()
    status = str(compute_status(low >= goal.min_fairness, high < goal.min_fairness))
    growth = np.ones(len(partition.sides))
    if status == INCONCLUSIVE:
        pair_growth = _estimate_growth(goal, pairs, sides, is_proportional=True)
        np.maximum.at(growth, side_indices.ravel(), pair_growth)
    return ComparisonResult(
        f"{partition.name} within {unit}s",
        STRATIFIED,
        comparison.rate,
        f"{comparison.estimator} Mantel-Haenszel".strip(),
        lowest=partition.sides[first],
        highest=partition.sides[second],
        **_convert_to_measures(goal, estimates.min(), low, high),
        verdict=status,
        guarded=True,
        rows_needed=_count_additional_rows(comparison, growth),
    )
