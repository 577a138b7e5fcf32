"""Define which groups are compared, and estimate the fairness of each pair.

A `Partition` divides the groups into *sides*, such as the values of one attribute. A `Comparison` measures
one rate on each side, and `GroupPairs` holds the ordered pairs of sides. A side is *judged* if it is large
enough that a verdict of "met" requires evidence for it. A smaller side can only establish a violation.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress
from typing import Any, NamedTuple, Self

import numpy as np

from ..groups import MIN_DISCLOSURE_COUNT, MONITORED, REFERENCE, UNKNOWN, Groups
from ..groups.attributes import Attribute
from .constraints import RATE_OUTCOMES, Constraint
from .counts import GroupCounts, SelectionCounts, compute_ratio
from .goal import Goal
from .inference import RateInterval, compute_wilson_interval, compute_z_score

ATTRIBUTE, CORNER, INTERSECTION = "attribute", "corner", "intersection"
# Two estimators of a group's rate from membership probabilities: the mean decision weighted by them, and the
# regression of the decisions on them. The true rate tends to lie between the two.
WEIGHTED, REGRESSION = "weighted", "regression"
_MIN_JUDGED_SHARE = 0.02
# With at least this many sides that are too small to judge, their union is compared as one more side.
_MIN_POOLED_GROUP_COUNT = 5
_MIN_JUDGED_POOL_SHARE = 0.1
# The minimum confidence at which a side that is too small to judge establishes a violation.
_MIN_SMALL_GROUP_CONFIDENCE = 0.975


@dataclass(frozen=True)
class Partition:
    """Disjoint sets of groups whose rates should be similar."""

    name: str
    kind: str  # ATTRIBUTE, CORNER or INTERSECTION
    sides: list[str]
    members: np.ndarray  # (side, group): the groups on each side
    possible_members: np.ndarray  # (side, group): the groups with an unknown value that could be on it
    is_compared: np.ndarray  # (side, side): whether the first side's rate is tested against the second's
    has_pool: bool = False  # whether an extra last side is the union of the sides too small to judge

    def is_guarded(self, goal: Goal) -> bool:
        """Return whether this partition counts toward the verdict."""
        return self.kind in (ATTRIBUTE, INTERSECTION if goal.intersectional else CORNER)


def _build_partition(
    name: str, kind: str, sides: list[tuple[str, Any]], attributes: list[Attribute], group_levels: np.ndarray
) -> Partition:
    """Build a partition. `sides` has each side's name, and its level of each of `attributes`."""
    side_levels = np.reshape([levels for _, levels in sides], (len(sides), len(attributes)))
    is_equal = group_levels == side_levels[:, None]
    members, is_compatible = is_equal.all(axis=2), (is_equal | (group_levels == UNKNOWN)).all(axis=2)
    # A side in a one-sided attribute's reference group may have a lower rate than a side outside it.
    in_reference = (side_levels == REFERENCE)[:, [attribute.is_one_sided for attribute in attributes]]
    is_compared = ~(np.eye(len(sides), dtype=bool) | in_reference @ ~in_reference.T)
    return Partition(name, kind, [side for side, _ in sides], members, is_compatible & ~members, is_compared)


def partition_by_attribute(groups: Groups, index: int, levels: Iterable[int] | None = None) -> Partition:
    """Make one side for each value of the attribute at `index`, or for each of `levels`."""
    attribute = groups.attributes[index]
    levels = attribute.compared_levels if levels is None else levels
    sides = [(attribute.format_level(level), level) for level in levels]
    return _build_partition(attribute.name, ATTRIBUTE, sides, [attribute], groups.levels[:, [index]])


def partition_by_corner(groups: Groups, as_lale: bool = False) -> Partition:
    """Make the paper's two sides: the rows in no reference group, and those in all reference groups.

    With `as_lale`, a missing value is outside the reference group unless there is a monitored group.
    """
    indices = [index for index, attribute in enumerate(groups.attributes) if attribute.has_reference]
    attributes, roles = [groups.attributes[index] for index in indices], groups.get_roles()[:, indices]
    if as_lale:
        lacks_monitored = np.array([not attribute.has_remainder for attribute in attributes])
        roles = np.where((roles == UNKNOWN) & lacks_monitored, MONITORED, roles)
    unprivileged = ", ".join(
        attribute.format_level(MONITORED)
        if len(attribute.compared_levels) == 2
        else f"{attribute.name}=not {attribute.level_names[REFERENCE]}"
        for attribute in attributes
    )
    privileged = ", ".join(attribute.format_level(REFERENCE) for attribute in attributes)
    name = " and ".join(attribute.name for attribute in attributes) + " (corner)"
    sides = [(unprivileged, [MONITORED] * len(indices)), (privileged, [REFERENCE] * len(indices))]
    return _build_partition(name, CORNER, sides, attributes, roles)


def list_partitions(groups: Groups) -> list[Partition]:
    """List a partition for each attribute and, if there are several, the corner and the intersections."""
    partitions = [partition_by_attribute(groups, index) for index in range(len(groups.attributes))]
    if sum(attribute.has_reference for attribute in groups.attributes) > 1:
        partitions.append(partition_by_corner(groups))
    if len(groups.attributes) > 1:
        name = " by ".join(attribute.name for attribute in groups.attributes)
        sides = list(compress(zip(groups.names, groups.levels, strict=True), groups.compared))
        partitions.append(_build_partition(name, INTERSECTION, sides, groups.attributes, groups.levels))
    return partitions


def list_guarded_partitions(goal: Goal, groups: Groups) -> list[Partition]:
    """List the partitions that count toward the verdict."""
    return [partition for partition in list_partitions(groups) if partition.is_guarded(goal)]


@dataclass(frozen=True)
class Comparison:
    """One rate on each side of a partition. The array properties have one entry for each side."""

    partition: Partition
    counts: GroupCounts
    rate: str  # a key of RATE_OUTCOMES, which gives the outcomes of the rows in the denominator
    min_group_size: int  # the minimum number of persons on a judged side
    estimator: str = ""  # WEIGHTED or REGRESSION if group membership is estimated

    @property
    def outcome_mask(self) -> np.ndarray:
        return RATE_OUTCOMES[self.rate]

    @cached_property
    def rows(self) -> np.ndarray:
        """Row counts over all outcomes."""
        return self.partition.members @ self.counts.rows.sum(axis=1)

    @cached_property
    def people(self) -> np.ndarray:
        """Person counts, rounded so that floating-point error cannot put one below a minimum size."""
        return (self.partition.members @ self.counts.people).round(6)

    @cached_property
    def weight(self) -> np.ndarray:
        """The denominators of the rates."""
        return self.partition.members @ (self.counts.weight @ self.outcome_mask)

    @cached_property
    def measurable(self) -> np.ndarray:
        """A mask of the sides whose denominator has enough persons for the rate to be reported."""
        person_counts = self.partition.members @ (self.counts.people_by_outcome @ self.outcome_mask)
        min_person_count = min(MIN_DISCLOSURE_COUNT, self.min_group_size)
        return (np.minimum(person_counts.round(6), self.people) >= min_person_count) & (self.weight > 0)

    @cached_property
    def _shares(self) -> np.ndarray:
        """Each side's fraction of the rows or of the weight, whichever is larger."""
        weight = self.partition.members @ self.counts.weight.sum(axis=1)
        return np.maximum(self.rows / self.counts.rows.sum(), weight / self.counts.weight.sum()).round(12)

    @cached_property
    def is_pool(self) -> np.ndarray:
        side_count = len(self.partition.sides)
        return (np.arange(side_count) == side_count - 1) & self.partition.has_pool

    @cached_property
    def judged(self) -> np.ndarray:
        """A mask of the judged sides. It always includes the two largest values of an attribute."""
        min_shares = np.where(self.is_pool, _MIN_JUDGED_POOL_SHARE, _MIN_JUDGED_SHARE)
        judged = (self._shares >= min_shares) & (self.people >= self.min_group_size)
        if self.partition.kind == ATTRIBUTE:
            judged[np.argsort(-self.people[~self.is_pool], kind="stable")[:2]] = True
        return judged & (self.rows > 0)

    @cached_property
    def is_benchmark(self) -> np.ndarray:
        """A mask of the sides that are large enough to be the denominator of a published impact ratio."""
        return (self._shares >= _MIN_JUDGED_SHARE) & self.measurable & ~self.is_pool

    @property
    def is_testable(self) -> bool:
        """Whether every judged side is measurable, and an attribute has at least two judged sides."""
        has_pair = self.has_judged_pair or self.partition.kind != ATTRIBUTE
        return bool(has_pair and self.measurable[self.judged].all())

    @property
    def has_judged_pair(self) -> bool:
        return bool(self.partition.is_compared[np.ix_(self.judged, self.judged)].any())

    def find_benchmarks(self, values: np.ndarray) -> np.ndarray:
        """Return, for each side, the index of the highest value among itself and the sides compared with it.

        Benchmark sides take precedence, or judged sides if there are none.
        """
        is_preferred = self.is_benchmark if self.is_benchmark.any() else self.judged
        ranks = np.lexsort([np.nan_to_num(values), is_preferred, self.measurable]).argsort()
        is_candidate = self.partition.is_compared | np.eye(len(ranks), dtype=bool)
        return np.where(is_candidate, ranks, -1).argmax(axis=1) if len(ranks) else ranks

    def pool_small_groups(self) -> Self:
        """Append the union of the sides that are too small to judge, if there are many of them."""
        partition, is_small = self.partition, ~self.judged & (self.rows > 0)
        if is_small.sum() < _MIN_POOLED_GROUP_COUNT:
            return self

        def append_union(mask: np.ndarray) -> np.ndarray:
            return np.vstack([mask, mask[is_small].any(axis=0)])

        # A pair with the pool is exempt if it is for any pooled side.
        is_exempt = ~partition.is_compared & ~np.eye(len(is_small), dtype=bool)
        is_exempt = append_union(append_union(is_exempt).T).T
        pooled_partition = replace(
            partition,
            sides=[*partition.sides, f"{partition.name}: {is_small.sum():,} small groups together"],
            members=append_union(partition.members),
            possible_members=append_union(partition.possible_members),
            is_compared=~is_exempt & ~np.eye(len(is_exempt), dtype=bool),
            has_pool=True,
        )
        return replace(self, partition=pooled_partition)

    @cached_property
    def coefficients(self) -> np.ndarray:
        """The (side, group) matrix that maps each group's selected weight to each side's rate."""
        members = self.partition.members.astype(float)
        if self.estimator == REGRESSION:
            assert self.counts.weight_overlap is not None
            inverse_overlap = np.linalg.pinv(self.counts.weight_overlap @ self.outcome_mask, hermitian=True)
            members = (members * (self.counts.weight @ self.outcome_mask)) @ inverse_overlap
        return members / np.where(self.weight > 0, self.weight, np.inf)[:, None]

    @cached_property
    def _covariance(self) -> np.ndarray:
        """The covariance of the rates of estimated groups, divided by the variance of one decision."""
        overlap = self.counts.squared_weight_overlap
        assert overlap is not None
        return self.coefficients @ (overlap @ self.outcome_mask) @ self.coefficients.T

    @cached_property
    def effective_rows(self) -> np.ndarray:
        """The number of independent, unweighted rows that would estimate each rate equally precisely."""
        if self.counts.is_estimated:
            variance = np.diag(self._covariance)
        else:
            variance = self.coefficients**2 @ (self.counts.squared_weights @ self.outcome_mask)
        return np.where(variance > 0, compute_ratio(1, variance), 0)

    def compute_correlation(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """Compute the correlation of the rates at two arrays of side indices. It is 0 for known groups."""
        if not self.counts.is_estimated:
            return np.zeros(len(first))
        sizes = self.effective_rows
        return self._covariance[first, second] * np.sqrt(sizes[first] * sizes[second])

    def compute_rates(self, selection_counts: SelectionCounts) -> tuple[np.ndarray, np.ndarray]:
        """Compute each side's rate and its effective sample size."""
        rates = (selection_counts.selected @ self.outcome_mask @ self.coefficients.T).clip(0, 1)
        if selection_counts.squared_weights is None:
            return rates, np.broadcast_to(self.effective_rows, rates.shape)
        # If the rarer decision goes to the heavier rows, Kish's sample size overstates the precision.
        # These two terms split the sum of squared normalized weights by decision.
        selected = selection_counts.squared_weights @ self.outcome_mask @ self.coefficients.T**2
        unselected = compute_ratio(1, self.effective_rows) - selected
        with np.errstate(invalid="ignore"):
            variance = selected * (1 - rates) ** 2 + unselected * rates**2
        has_both_decisions = (rates > 1e-9) & (rates < 1 - 1e-9)
        empirical_sizes = np.where(has_both_decisions, compute_ratio(rates * (1 - rates), variance), np.inf)
        return rates, np.fmin(self.effective_rows, empirical_sizes)


def list_estimators(counts: GroupCounts) -> list[str]:
    """List the estimators of a group's rate. Known groups have one, whose name is empty."""
    return [WEIGHTED, REGRESSION] if counts.is_estimated else [""]


def list_comparisons(goal: Goal, counts: GroupCounts, partitions: list[Partition]) -> list[Comparison]:
    """List a comparison for each partition, constrained rate and estimator."""
    return [
        Comparison(partition, counts, rate, goal.min_group_size, estimator).pool_small_groups()
        for partition in partitions
        for rate in goal.constraint.rates
        for estimator in list_estimators(counts)
    ]


class SideRates(NamedTuple):
    """Rates and effective sample sizes, with the sides of all comparisons concatenated on the last axis."""

    rates: np.ndarray
    effective_rows: np.ndarray


@dataclass(frozen=True)
class GroupPairs:
    """The compared ordered pairs of measurable sides. Each array has one entry for each pair.

    A pair's reverse is absent if it is exempt, so the fairness of every pair can exceed 1.
    """

    constraint: Constraint
    comparisons: list[Comparison]
    first: np.ndarray  # indices into the last axis of SideRates
    second: np.ndarray
    judged: np.ndarray  # whether both sides are judged
    correlation: np.ndarray  # of the two rates
    comparison_indices: np.ndarray
    family_sizes: np.ndarray  # the number of unordered pairs with the same comparison and `judged`

    @classmethod
    def from_comparisons(
        cls, constraint: Constraint, comparisons: list[Comparison], max_side_count: int | None = None
    ) -> Self:
        """Pair each comparison's judged sides, and its largest other sides up to `max_side_count` in all."""
        blocks, offset = [], 0
        for index, comparison in enumerate(comparisons):
            sides = np.flatnonzero(comparison.measurable)
            if max_side_count is not None:
                ranked_sides = sides[np.lexsort((-comparison.people[sides], ~comparison.judged[sides]))]
                sides = np.sort(ranked_sides[: max(max_side_count, comparison.judged.sum())])
            is_compared = comparison.partition.is_compared
            first, second = sides[np.argwhere(is_compared[np.ix_(sides, sides)])].T
            judged = comparison.judged[first] & comparison.judged[second]
            is_distinct = (first < second) | ~is_compared[second, first]
            family_sizes = np.where(judged, is_distinct[judged].sum(), is_distinct[~judged].sum())
            correlation, indices = comparison.compute_correlation(first, second), np.full_like(first, index)
            blocks.append((first + offset, second + offset, judged, correlation, indices, family_sizes))
            offset += len(comparison.partition.sides)
        return cls(constraint, comparisons, *map(np.concatenate, zip(*blocks, strict=True)))

    def __len__(self) -> int:
        return len(self.first)

    def take(self, indices: np.ndarray) -> Self:
        """Select pairs by index or mask."""
        names = "first", "second", "judged", "correlation", "comparison_indices", "family_sizes"
        return replace(self, **{name: getattr(self, name)[indices] for name in names})

    def get_side_names(self, pair_index: int | np.integer) -> tuple[str, str]:
        """Return the names of one pair's first and second side."""
        names = [name for comparison in self.comparisons for name in comparison.partition.sides]
        return names[self.first[pair_index]], names[self.second[pair_index]]

    def compute_side_rates(self, selection_counts: SelectionCounts) -> SideRates:
        blocks = [comparison.compute_rates(selection_counts) for comparison in self.comparisons]
        return SideRates(*(np.concatenate(arrays, axis=-1) for arrays in zip(*blocks, strict=True)))

    def estimate_fairness(self, sides: SideRates) -> np.ndarray:
        """Compute each pair's point estimate of the fairness."""
        return self.constraint.compute_fairness(sides.rates[..., self.first], sides.rates[..., self.second])

    def compute_lower_bounds(self, sides: SideRates, z: np.ndarray | float) -> np.ndarray:
        """Compute lower bounds of the fairness at the critical value `z`, which may differ by pair."""
        first, second = self._compute_intervals(sides, z)
        return self.constraint.compute_lower_bound(first, second, self.correlation)

    def compute_upper_bounds(self, sides: SideRates, z: np.ndarray | float) -> np.ndarray:
        """Compute upper bounds of the fairness at the critical value `z`, which may differ by pair."""
        first, second = self._compute_intervals(sides, z)
        return self.constraint.compute_upper_bound(first, second, self.correlation)

    def compute_familywise_z(self, significance_levels: np.ndarray) -> np.ndarray:
        """Compute each pair's critical value with a Bonferroni correction for its family."""
        levels, inverse = np.unique(significance_levels / self.family_sizes, return_inverse=True)
        return np.array([compute_z_score(1 - level) for level in levels])[inverse]

    def compute_violation_z(self, confidence: float) -> np.ndarray:
        """Compute each pair's critical value for the upper bound that establishes a violation."""
        small_group_confidence = max(confidence, _MIN_SMALL_GROUP_CONFIDENCE)
        return self.compute_familywise_z(1 - np.where(self.judged, confidence, small_group_confidence))

    def _compute_intervals(self, sides: SideRates, z: np.ndarray | float) -> tuple[RateInterval, ...]:
        return tuple(
            compute_wilson_interval(sides.rates[..., indices], sides.effective_rows[..., indices], z)
            for indices in (self.first, self.second)
        )
