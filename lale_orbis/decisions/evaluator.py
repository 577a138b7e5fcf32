"""Measure the performance and fairness of many candidates at once.

A *candidate* is one set of decisions, such as one rule at one threshold. These vectorized measures guide
the selection. The selected candidate's verdict comes from `fairness.verdict.compute_verdict`.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from scipy.special import log_ndtr

from ..fairness.comparisons import (
    ATTRIBUTE,
    Comparison,
    GroupPairs,
    Partition,
    SideRates,
    list_comparisons,
    list_guarded_partitions,
)
from ..fairness.counts import GroupCounts, Population, SelectionCounts
from ..fairness.disparity import compute_finite_impact
from ..fairness.goal import BALANCED_ACCURACY, Goal
from ..fairness.inference import compute_z_score
from ..groups import MIN_DISCLOSURE_COUNT
from ..utils.errors import Parameter, ParameterError
from ..utils.validation import format_values
from .config import CONFIG

# A table of candidates: each measure's name, and its value for each candidate.
CandidateMeasures = dict[str, np.ndarray]

# Selection ignores a comparison's smallest sides beyond this number. The verdict includes them all.
_MAX_SIDE_COUNT = 24
# The maximum number of candidates times pairs in one array.
_MAX_BATCH_ELEMENTS = 200_000
# These limits keep z-scores finite where a rate is 0.
_MAX_ESTIMATE, _MIN_STANDARD_ERROR = 1e6, 1e-4


class PairMeasures(NamedTuple):
    """Each pair's fairness, with pairs on the last axis. The upper bounds apply to small groups only.

    Attributes
    ----------
    lower : ndarray
        The lower confidence bound, widened if many groups are judged.
    estimate : ndarray
        The point estimate.
    noise_upper : ndarray
        An upper bound that allows for ordinary sampling noise.
    violation_upper : ndarray
        An upper bound slightly below the one that establishes a violation.
    """

    lower: np.ndarray
    estimate: np.ndarray
    noise_upper: np.ndarray
    violation_upper: np.ndarray


@dataclass(frozen=True)
class CandidateEvaluator:
    """Measures candidates against a goal, on one population.

    Attributes
    ----------
    partitions : list of Partition, optional
        The partitions to compare. By default, those that count toward the verdict.
    frontier_levels : tuple of float
        Further fairness levels that benefits are solved for, where 0 is the requirement and 1 is parity.
    """

    goal: Goal
    population: Population
    partitions: list[Partition] | None = None
    frontier_levels: tuple[float, ...] = (-1, 0.5, 0.85)

    @property
    def counts(self) -> GroupCounts:
        return self.population.counts

    @cached_property
    def comparisons(self) -> list[Comparison]:
        partitions = self.partitions or list_guarded_partitions(self.goal, self.counts.groups)
        return list_comparisons(self.goal, self.counts, partitions)

    @cached_property
    def pairs(self) -> GroupPairs:
        return GroupPairs.from_comparisons(self.goal.constraint, self.comparisons, _MAX_SIDE_COUNT)

    @cached_property
    def chance_performance(self) -> float:
        """The performance of the best constant or random decisions, under the rules if those lower it."""
        rate, population = self.goal.selection_rate, self.population
        shares = np.array([0, 1] if rate is None else [rate.share])[:, None, None]
        totals = [(shares, self.counts.weight, self.counts.costs)]
        if population.rule_failures is not None:
            eligible = population.count_selected(population.is_eligible)
            eligible_shares = shares if rate is None else shares / max(eligible.favorable_rate, rate.share)
            totals.append((eligible_shares, eligible.selected, eligible.costs))
        baselines = (
            SelectionCounts(self.counts, factors * weight, costs=None if costs is None else factors * costs)
            for factors, weight, costs in totals
        )
        return min(float(self.goal.performance.compute_score(counts).max()) for counts in baselines)

    def compute_min_useful_performance(self, unmitigated_performance: float) -> float:
        """Compute the performance that keeps `min_gain` of the unmitigated model's gain over chance."""
        gain = max(unmitigated_performance - self.chance_performance, 0)
        return self.chance_performance + self.goal.min_gain * gain

    def compute_quota_threshold(self, scores: np.ndarray) -> float:
        """Compute the threshold at which eligible rows fill the selection rate. Without one, it is 0."""
        rate, population = self.goal.selection_rate, self.population
        return (
            0
            if rate is None
            else rate.compute_threshold(population.apply_eligibility(scores), population.weights)
        )

    def estimate_standard_error(self, performance: float = 0.5) -> float:
        """Approximate the standard error of a performance on these rows, ignoring `Population.scale`."""
        effective_rows = self.counts.effective_rows_by_outcome / max(self.population.scale, 1)
        return self.goal.performance.estimate_standard_error(effective_rows, performance)

    def restrict_to_point_estimates(self, row_indices: np.ndarray) -> Self:
        """Return an evaluator of some rows, whose lower bounds equal the estimates."""
        return type(self)(self.goal.with_confidence(0.5), self.population.take(row_indices))

    def check_comparable(self) -> None:
        """Raise a ParameterError unless each attribute has two groups with the constrained rates.

        Enough rows must also be eligible for the selection rate.
        """
        quota, population = self.goal.selection_rate, self.population
        eligible_share = np.average(population.is_eligible, weights=population.weights)
        if quota is not None and quota.share >= eligible_share:
            raise ParameterError(
                f"Only {eligible_share:.1%} of the rows pass ",
                Parameter("eligibility"),
                f", which leaves the model no choice at {quota.requirement}. Relax the rules, or lower "
                "that rate, which is the incumbent's if there is one.",
            )
        for comparison in self.comparisons:
            partition, has_rate = comparison.partition, comparison.weight > 0
            if partition.kind == ATTRIBUTE and has_rate.sum() < 2:
                names = np.array(partition.sides)[~has_rate & (comparison.people >= MIN_DISCLOSURE_COUNT)]
                rate = comparison.rate.replace("_", " ")
                cause = (
                    f"{format_values(names)} has no rows for a {rate}" if len(names) else "Check its groups"
                )
                raise ParameterError(
                    f"{partition.name!r} has under two groups to compare for {self.goal.constraint.name!r}. "
                    f"{cause}. Use another ",
                    Parameter("constraint"),
                    ", or omit the attribute.",
                )

    def measure_pairs(self, selection_counts: SelectionCounts) -> PairMeasures:
        """Measure each pair's fairness, for one set of decisions or for each candidate."""
        pairs, sides = self.pairs, self.pairs.compute_side_rates(selection_counts)
        lower, estimate = pairs.compute_lower_bounds(sides, self._margin_z), pairs.estimate_fairness(sides)
        if pairs.judged.all():
            return PairMeasures(lower, estimate, estimate, estimate)
        upper_bounds = (pairs.compute_upper_bounds(sides, z) for z in (self._noise_z, self._small_group_z))
        return PairMeasures(lower, estimate, *upper_bounds)

    def measure_candidates(
        self, selection_counts: SelectionCounts, typical_rate: float | None = None
    ) -> CandidateMeasures:
        """Measure each candidate.

        Parameters
        ----------
        selection_counts : SelectionCounts
            The decisions, with a candidate axis.
        typical_rate : float, optional
            A candidate with a lower favorable rate gets no wider intervals for small groups than one with
            this rate. Otherwise selecting fewer rows would hide a small group's disparity.

        Returns
        -------
        dict of ndarray
            "performance", "balanced_accuracy", "disparate_impact" and "favorable_rate", and:

            - "fairness", "bound": the lowest estimate and lower bound among the judged pairs.
            - "is_satisfied", "is_violated": the arguments of `compute_status`.
            - "is_feasible": whether no pair misses the requirement by more than sampling noise.
            - "has_margin": whether the widened lower bounds meet the requirement.
            - "log_probability_fair": the log-probability that every group meets the requirement.
        """
        batch_size = max(_MAX_BATCH_ELEMENTS // max(len(self.pairs), 1), 1)
        batches = [
            self._measure_fairness(selection_counts[start : start + batch_size], typical_rate)
            for start in range(0, len(selection_counts.selected), batch_size)
        ]
        return {
            "performance": self.goal.performance.compute_score(selection_counts),
            **{name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]},
            "balanced_accuracy": BALANCED_ACCURACY.compute_score(selection_counts),
            "disparate_impact": compute_finite_impact(selection_counts),
            "favorable_rate": selection_counts.favorable_rate,
        }

    def _measure_fairness(
        self, selection_counts: SelectionCounts, typical_rate: float | None
    ) -> CandidateMeasures:
        pairs, judged, min_fairness = self.pairs, self.pairs.judged, self.goal.min_fairness
        sides = pairs.compute_side_rates(selection_counts)
        estimates = pairs.estimate_fairness(sides)
        lower_bounds = pairs.compute_lower_bounds(sides, compute_z_score(self.goal.confidence))
        bound = lower_bounds[:, judged].min(axis=1, initial=1)

        def is_requirement_met(bounds: np.ndarray, pair_mask: np.ndarray) -> np.ndarray:
            return (bounds[:, pair_mask] >= min_fairness).all(axis=1)

        passes_small_groups: np.ndarray | bool = True
        if not judged.all():
            z = self._small_group_z
            if typical_rate:
                z = np.sqrt(np.minimum(selection_counts.favorable_rate / typical_rate, 1))[:, None] * z
            passes_small_groups = is_requirement_met(pairs.compute_upper_bounds(sides, z), ~judged)
        is_within_noise = is_requirement_met(pairs.compute_upper_bounds(sides, self._noise_z), judged)
        has_margin = is_requirement_met(pairs.compute_lower_bounds(sides, self._margin_z), judged)
        is_testable = all(comparison.is_testable for comparison in self.comparisons)
        return {
            "fairness": estimates[:, judged].min(axis=1, initial=1),
            "bound": bound,
            "is_satisfied": (bound >= min_fairness) & is_testable,
            "is_violated": (pairs.compute_upper_bounds(sides, self._violation_z) < min_fairness).any(axis=1),
            "is_feasible": passes_small_groups & is_within_noise,
            "has_margin": passes_small_groups & has_margin,
            "log_probability_fair": self._compute_log_probability_fair(sides, estimates),
        }

    def _compute_log_probability_fair(self, sides: SideRates, estimates: np.ndarray) -> np.ndarray:
        """Sum, over the groups, the normal log-probability that the group's worst pair meets the requirement.

        The z-scores are capped at `_margin_z`, and those of small groups are raised by `_violation_z`.
        """
        if not len(self.pairs):
            return np.zeros(len(estimates))
        estimates = estimates.clip(max=_MAX_ESTIMATE)
        errors = np.fmax(estimates - self.pairs.compute_lower_bounds(sides, 1), _MIN_STANDARD_ERROR)
        z = (estimates - self.goal.min_fairness) / errors
        z += np.where(self.pairs.judged, 0, self._violation_z)
        first_pair_indices = np.unique(self.pairs.first, return_index=True)[1]
        worst_z = np.minimum.reduceat(np.fmin(z, self._margin_z), first_pair_indices, axis=1)
        return log_ndtr(worst_z).sum(axis=1)

    @cached_property
    def _margin_z(self) -> np.ndarray:
        """The goal's critical value, widened because the best rule puts nearly every group at its bound."""
        judged_counts = np.array([comparison.judged.sum() for comparison in self.comparisons])
        other_counts = (judged_counts[self.pairs.comparison_indices] - 1).clip(min=1)
        return compute_z_score(self.goal.confidence) * (1 + CONFIG.bound_widening * np.log(other_counts))

    @cached_property
    def _violation_z(self) -> np.ndarray:
        return self.pairs.compute_violation_z(self.goal.confidence)

    @cached_property
    def _small_group_z(self) -> np.ndarray:
        """The critical value at which a group that is too small to judge excludes a candidate."""
        return CONFIG.small_group_tolerance * self._violation_z

    @cached_property
    def _noise_z(self) -> np.ndarray:
        """The critical value below which a disparity is attributed to sampling noise."""
        pairs = self.pairs
        # A small group's pairs with the larger groups are strongly correlated, so they count as one test.
        small_counts = np.array([(item.measurable & ~item.judged).sum() for item in self.comparisons])
        test_counts = 2 * np.where(pairs.judged, pairs.family_sizes, small_counts[pairs.comparison_indices])
        z = [compute_z_score(1 - CONFIG.small_group_significance / count) for count in test_counts.tolist()]
        return np.minimum(z, self._small_group_z)
