"""Combine the results of all comparisons into one verdict, for searches, audits and reports alike."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, fields, replace
from functools import cached_property, reduce
from operator import or_
from typing import NamedTuple

import numpy as np

from ..groups import MIN_DISCLOSURE_COUNT
from .comparisons import ATTRIBUTE, Comparison, GroupPairs, list_comparisons, list_partitions
from .counts import KNOWN_OUTCOMES, GroupCounts, SelectionCounts, compute_ratio
from .goal import Goal
from .inference import compute_wilson_interval, compute_z_score, run_fisher_test
from .results import (
    INCONCLUSIVE,
    MET,
    NOT_MET,
    ComparisonResult,
    compute_status,
    evaluate_comparison,
    round_up_row_count,
)

NO_SIGNAL_REASON = "No learner clearly beat a constant decision, so this model may have learned nothing."
LOW_GAIN_REASON = "The model gains too little over a constant decision to be useful."
# Small, because the tested candidate is the best of several hundred.
_SIGNAL_SIGNIFICANCE_LEVEL = 0.0005
# From this many persons, a rate in whole percent does not reveal the decisions of a few by subtraction.
_MIN_ROUNDED_PERSON_COUNT = 100 * MIN_DISCLOSURE_COUNT
# The rate of the rows of unknown group is taken at this bound, so that noise alone reverses no verdict.
_UNKNOWN_RATE_CONFIDENCE = 0.975
_MAX_LISTED_GROUPS = 6
_MAX_ENLARGEMENT_ROUNDS = 6
_REPEATED_PERSONS_NOTE = "More rows of the same people add no evidence."


class SampleSize(NamedTuple):
    """The additional rows that make a verdict conclusive at the current rates, or why no number does.

    `cause` is "conclusive", "failure" (see `failure_reason`), "too_few_rows", "too_few_persons",
    "other_evidence" (see `inconclusive_reason`), "estimators_disagree", "missing_values", "no_estimate" or
    "at_threshold". `rows` and `people` map groups to additional counts. A row counts for each of its groups.
    """

    cause: str
    explanation: str
    rows: dict[str, int]
    people: dict[str, int]


def compute_verdict(
    goal: Goal,
    selection_counts: SelectionCounts,
    failure_reason: str = "",
    inconclusive_reason: str = "",
    *,
    undecided_counts: GroupCounts | None = None,
    stratified_results: tuple[ComparisonResult, ...] = (),
) -> Verdict:
    """Test one set of decisions against a goal. `Verdict` describes the arguments."""
    counts = selection_counts.counts
    comparisons = list_comparisons(goal, counts, list_partitions(counts.groups))
    results = [evaluate_comparison(goal, comparison, selection_counts) for comparison in comparisons]
    results += stratified_results
    return Verdict(
        goal, selection_counts, comparisons, results, failure_reason, inconclusive_reason, undecided_counts
    )


@dataclass(frozen=True, eq=False)
class Verdict:
    """The comparisons of one set of decisions. Its `status` is "met", "inconclusive" or "not met"."""

    goal: Goal
    selection_counts: SelectionCounts
    comparisons: list[Comparison]
    results: list[ComparisonResult]  # one for each comparison, then any within segments or periods
    failure_reason: str  # a sentence that forces "not met" regardless of the rates
    inconclusive_reason: str  # a sentence that rules out "met"
    undecided_counts: GroupCounts | None  # the rows that `selection_counts` omits for a missing decision
    rule_note: str = ""  # a sentence on the eligibility rules, which applies unless the status is "met"

    @cached_property
    def status(self) -> str:
        """For estimated groups, both "met" and "not met" require both estimators to agree."""
        is_satisfied = all(result.verdict == MET for result in self.guarded_results)
        is_violated = any(
            all(result.verdict == NOT_MET for result in results) for results in self._estimator_results
        )
        is_satisfied &= not self.blocking_reasons
        return str(compute_status(is_satisfied, is_violated or bool(self.failure_reason)))

    def with_confidence(self, confidence: float) -> Verdict:
        """Test the same decisions at another one-sided confidence. Stratified results are not retested."""
        return self._retest(self.goal.with_confidence(confidence), self.selection_counts, self._stratified)

    def _retest(self, goal: Goal, counts: SelectionCounts, stratified: list[ComparisonResult]) -> Verdict:
        new = compute_verdict(goal, counts, stratified_results=tuple(stratified))
        return replace(
            self, goal=goal, selection_counts=counts, comparisons=new.comparisons, results=new.results
        )

    @property
    def _stratified(self) -> list[ComparisonResult]:
        return self.results[len(self.comparisons) :]

    @property
    def guarded_results(self) -> list[ComparisonResult]:
        """The results that count toward `status`."""
        return [result for result in self.results if result.guarded]

    def find_worst_result(self, results: list[ComparisonResult]) -> ComparisonResult:
        """Return the result with the lowest fairness, preferring one that has an estimate."""
        fairness = [self.goal.constraint.to_fairness(result.estimate) for result in results]
        return results[np.nan_to_num(fairness, nan=np.inf).argmin()]

    @property
    def deciding_result(self) -> ComparisonResult:
        """The worst of the guarded results that have the worst status."""
        for status in NOT_MET, INCONCLUSIVE:
            if results := [result for result in self.guarded_results if result.verdict == status]:
                return self.find_worst_result(results)
        return self.find_worst_result(self.guarded_results)

    @cached_property
    def blocking_reasons(self) -> list[str]:
        """Sentences on what rules out "met", other than the sample size."""
        return list(self._blocking_reasons_by_cause.values())

    @cached_property
    def _blocking_reasons_by_cause(self) -> dict[str, str]:
        reasons = {
            "other_evidence": self.inconclusive_reason,
            "estimators_disagree": self._describe_disagreement(must_be_conclusive=True),
            "missing_values": self._describe_worst_reversal(),
        }
        return {cause: sentence for cause, sentence in reasons.items() if sentence}

    @property
    def missed_results(self) -> list[list[ComparisonResult]]:
        """The results of each guarded comparison whose estimates all miss the requirement."""
        return [results for results in self._estimator_results if all(map(self._is_missed, results))]

    @property
    def rows_needed(self) -> dict[str, int]:
        return self.sample_size.rows

    @cached_property
    def sample_size(self) -> SampleSize:
        """The rows that would make the verdict conclusive, verified on the enlarged counts.

        Groups overlap, so enlarging one can make another large enough to judge, which then needs rows too.
        """
        if self.status != INCONCLUSIVE:
            return SampleSize("failure" if self.failure_reason else "conclusive", self.failure_reason, {}, {})
        counts, enlarged = self.selection_counts.counts, self
        group_rows, growth = counts.rows.sum(axis=1), np.ones(len(counts.groups))
        members: dict[str, np.ndarray] = {}
        rows: dict[str, int] = {}
        for _ in range(_MAX_ENLARGEMENT_ROUNDS):
            if not (increments := enlarged._select_row_counts()):
                return SampleSize(*enlarged._explain_unbounded_size(), {}, {})
            for comparison in enlarged.comparisons:
                members.update(zip(comparison.partition.sides, comparison.partition.members, strict=True))
            for name, increment in increments.items():
                rows[name] = round_up_row_count(members[name] @ (group_rows * (growth - 1)) + increment)
            for name in increments:
                growth = np.maximum(growth, 1 + members[name] * rows[name] / (members[name] @ group_rows))
            if (enlarged := self._enlarge(growth)).status != INCONCLUSIVE:
                break
        else:
            return SampleSize("no_estimate", "No number of rows can be estimated for these groups.", {}, {})
        rows = dict(Counter(rows).most_common())
        people = {
            name: round(count * (members[name] @ counts.people) / (members[name] @ group_rows))
            for name, count in rows.items()
        }
        has_repeats = people != rows
        phrases = _join_phrases(
            f"about {count:,} of “{name}”" + f" from {people[name]:,} new people" * has_repeats
            for name, count in rows.items()
        )
        sentence = f"A conclusive verdict needs more rows, at these rates: {phrases}."
        if has_repeats:
            return SampleSize("too_few_persons", f"{sentence} {_REPEATED_PERSONS_NOTE}", rows, people)
        return SampleSize("too_few_rows", sentence, rows, people)

    def _select_row_counts(self) -> Counter[str]:
        """Select the fewest rows that establish one violation, or else that every comparison is satisfied."""
        options, totals = self.missed_results, []
        is_satisfiable = not any(self._is_missed(result) or result.note for result in self.guarded_results)
        if is_satisfiable and not self.blocking_reasons:
            options.append(self.guarded_results)
        for results in options:
            row_counts = [Counter(result.rows_needed) for result in results if result.verdict == INCONCLUSIVE]
            if all(row_counts):
                totals.append(reduce(or_, row_counts, Counter[str]()))  # the maximum for each group
        return min(totals, key=Counter.total, default=Counter())

    def _enlarge(self, growth: np.ndarray) -> Verdict:
        """Retest with each group's totals multiplied by `growth`. Stratified results become conclusive."""
        counts = self.selection_counts.counts
        factors = growth.max() if counts.is_estimated else growth  # a row is in several estimated groups

        def scale_totals[Totals: (GroupCounts, SelectionCounts)](totals: Totals) -> Totals:
            arrays = {field.name: getattr(totals, field.name) for field in fields(totals)[1:]}
            return replace(
                totals, **{name: (array.T * factors).T for name, array in arrays.items() if array is not None}
            )

        stratified = [
            replace(result, verdict=NOT_MET if self._is_missed(result) else MET)
            if result.rows_needed
            else result
            for result in self._stratified
        ]
        selection_counts = replace(scale_totals(self.selection_counts), counts=scale_totals(counts))
        return self._retest(self.goal, selection_counts, stratified)

    def _explain_unbounded_size(self) -> tuple[str, str]:
        """Return the `cause` and `explanation` of an inconclusive verdict that no row count resolves."""
        causes = list(self._blocking_reasons_by_cause.items())
        causes += [
            ("no_estimate", f"No number of rows can be estimated for {result.title}, since {result.note}.")
            for result in self.guarded_results
            if result.note
        ]
        if disagreement := self._describe_disagreement(must_be_conclusive=False):
            causes.append(("estimators_disagree", disagreement))
        name = self.goal.constraint.measure_name
        sentence = f"At these rates no number of rows is conclusive, since a {name} lies at the limit."
        return causes[0] if causes else ("at_threshold", sentence)

    @property
    def small_group_names(self) -> list[str]:
        """The groups that are too small to judge but large enough to name, largest first."""
        sizes = Counter(self._small_group_sizes).most_common()
        return [name for name, person_count in sizes if person_count >= MIN_DISCLOSURE_COUNT]

    def describe_evidence(self, subject: str = "decision") -> str:
        """Describe `deciding_result` in a sentence."""
        result, constraint = self.deciding_result, self.goal.constraint
        if math.isnan(result.estimate):
            return f"The {constraint.measure_name} for {result.title} is undefined, since {result.note}."
        clause = constraint.describe_disparity(
            result.lowest, result.highest, result.estimate, result.rate, subject
        )
        level = f"{2 * self.goal.confidence - 1:.0%} interval"
        # Both bounds are capped at parity if a one-sided reference group has the lower rate.
        interval = (
            f"{level} {result.low:.3f} to {result.high:.3f}"
            if result.low < result.high
            else f"throughout the {level}"
        )
        estimator = f", by the {result.estimator} estimate" if result.estimator else ""
        return f"The group {clause} ({interval}){estimator}."

    def list_limitations(self) -> list[str]:
        """List sentences on what prevents "met", and on the groups that the verdict does not cover."""
        reasons = [self.inconclusive_reason] if self.status == NOT_MET else self.blocking_reasons
        rule_note = "" if self.status == MET else self.rule_note
        sentences = [rule_note, self.failure_reason, *reasons, self.sample_size.explanation]
        if self.selection_counts.counts.is_estimated:
            sentences.append(
                "The groups are estimated from probabilities of membership, in two ways that must agree."
            )
        if names := self.small_group_names:
            sentences.append(f"Too small to judge: {_join_phrases(f'“{name}”' for name in names)}.")
        if unnamed_count := len(self._small_group_sizes) - len(names):
            groups = "One group has" if unnamed_count == 1 else f"{unnamed_count:,} groups have"
            sentences.append(f"{groups} under {MIN_DISCLOSURE_COUNT} people, too few to name or to judge.")
        return list(filter(None, dict.fromkeys(sentences)))

    def list_notes(self) -> list[str]:
        """List sentences on the rows whose group, decision or outcome is missing."""
        counts, sentences = self.selection_counts.counts, []
        attribute_counts, rates = counts.count_unknown_rows(), self.compute_unknown_rates()
        for name, row_count in counts.count_unknown_rows(with_intersection=True).items():
            is_redundant = name not in attribute_counts and row_count in attribute_counts.values()
            if row_count and not is_redundant:
                rate = f" Their favorable rate is {rates[name]:.0%}." if name in rates else ""
                rows = _format_row_count(row_count)
                sentences.append(f"{name} is unknown in {rows}, left out of the comparisons by {name}.{rate}")
        if (undecided := self.undecided_counts) is not None:
            shares = list(self.compute_undecided_shares(undecided).items())[:_MAX_LISTED_GROUPS]
            listed_shares = ", ".join(f"{share:.0%} of “{name}”" for name, share in shares)
            sentence = f"Rows without a decision, left out of the rates: {undecided.rows.sum():,.0f}."
            sentences.append(f"{sentence} They are {listed_shares}." if shares else sentence)
        if counts.rows_without_outcome:
            sentences.append(
                f"The outcome is missing in {_format_row_count(counts.rows_without_outcome)}. They count in "
                "selection rates and ratios, but not in accuracy, and no model of the outcome learns from "
                "them."
            )
        return sentences

    def compute_unknown_rates(self) -> dict[str, float]:
        """Compute the favorable rate of the rows of unknown group, by attribute, to two decimals.

        A rate that could describe fewer than five persons is omitted.
        """
        counts, selected = self.selection_counts.counts, self.selection_counts.selected
        min_count = _MIN_ROUNDED_PERSON_COUNT if counts.list_undisclosable_groups() else MIN_DISCLOSURE_COUNT
        return {
            name: round(float(selected[mask].sum() / counts.weight[mask].sum()), 2)
            for name, mask in counts.get_unknown_masks(with_intersection=True).items()
            if counts.people[mask].sum() >= min_count and counts.weight[mask].any()
        }

    def compute_undecided_shares(self, undecided_counts: GroupCounts) -> dict[str, float]:
        """Compute the fraction of each judged group's rows that have no decision, largest first.

        A group in which one to four persons have none is omitted.
        """
        shares = {}
        for comparison in self.comparisons:
            undecided = replace(comparison, counts=undecided_counts)
            is_disclosable = (undecided.people == 0) | (undecided.people >= MIN_DISCLOSURE_COUNT)
            is_listed = comparison.judged & is_disclosable & (comparison.partition.kind == ATTRIBUTE)
            for side in np.flatnonzero(is_listed):
                row_count = undecided.rows[side] + comparison.rows[side]
                shares[comparison.partition.sides[side]] = float(undecided.rows[side] / row_count)
        return dict(Counter(shares).most_common())

    @property
    def _guarded_comparisons(self) -> list[Comparison]:
        return [comparison for comparison in self.comparisons if comparison.partition.is_guarded(self.goal)]

    @cached_property
    def _estimator_results(self) -> list[list[ComparisonResult]]:
        """The guarded results, grouped by comparison and rate. Estimated groups have two in each list."""
        grouped_results = defaultdict(list)
        for result in self.guarded_results:
            grouped_results[result.comparison, result.rate].append(result)
        return list(grouped_results.values())

    @cached_property
    def _small_group_sizes(self) -> dict[str, float]:
        return {
            comparison.partition.sides[side]: comparison.people[side]
            for comparison in self._guarded_comparisons
            for side in np.flatnonzero(~comparison.judged & ~comparison.is_pool & (comparison.rows > 0))
        }

    def _is_missed(self, result: ComparisonResult) -> bool:
        return bool(self.goal.constraint.to_fairness(result.estimate) < self.goal.min_fairness)

    def _describe_disagreement(self, *, must_be_conclusive: bool) -> str:
        """Describe the first comparison whose two estimators lie on opposite sides of the requirement."""
        for results in self._estimator_results:
            is_conclusive = any(result.verdict != INCONCLUSIVE for result in results)
            if len(set(map(self._is_missed, results))) > 1 and (is_conclusive or not must_be_conclusive):
                estimates = " and ".join(f"{result.estimate:.3f} ({result.estimator})" for result in results)
                return (
                    f"The two estimators disagree on {results[0].comparison}: {estimates}. More rows do not "
                    "change that; it requires the true groups, or more accurate probabilities."
                )
        return ""

    def _describe_worst_reversal(self) -> str:
        """Run a sensitivity analysis for missing groups and decisions, on the pairs that meet the goal."""
        constraint, min_fairness, reversals = self.goal.constraint, self.goal.min_fairness, []
        has_unknown_rows = any(self.selection_counts.counts.count_unknown_rows().values())
        if self.undecided_counts is None and not has_unknown_rows:
            return ""
        for comparison in self._guarded_comparisons:
            pairs = GroupPairs.from_comparisons(constraint, [comparison], max_side_count=0)
            sides = pairs.compute_side_rates(self.selection_counts)
            pairs = pairs.take(pairs.judged & (pairs.estimate_fairness(sides) >= min_fairness))
            for assumption, first_rates, second_rates in self._iterate_imputations(comparison, sides.rates):
                estimates = constraint.compute_fairness(first_rates[pairs.first], second_rates[pairs.second])
                for index in np.flatnonzero(estimates < min_fairness):
                    lowest, highest = pairs.get_side_names(index)
                    sentence = (
                        f"{assumption.format(lowest=lowest, highest=highest)}, the {constraint.measure_name} "
                        f"of “{lowest}” against “{highest}” would be about "
                        f"{constraint.to_measure(estimates[index]):.2f}. "
                        "More rows do not change that; it requires the missing values."
                    )
                    reversals.append((estimates[index], sentence))
        return min(reversals)[1] if reversals else ""

    def _iterate_imputations(
        self, comparison: Comparison, rates: np.ndarray
    ) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
        """Yield each assumption, with the rates that it gives to a pair's first and second side.

        Rows of unknown group join one side, at their own rate. Rows without a decision are all unfavorable
        or all favorable. Values that are missing at random change little under either assumption.
        """

        def add_rows(weight: np.ndarray, rate: np.ndarray | float) -> np.ndarray:
            selected = rates * comparison.weight + rate * weight
            return np.where(weight > 0, compute_ratio(selected, comparison.weight + weight), rates)

        unknown_partition = replace(comparison.partition, members=comparison.partition.possible_members)
        unknown = replace(comparison, partition=unknown_partition, estimator="")
        z = compute_z_score(_UNKNOWN_RATE_CONFIDENCE)
        interval = compute_wilson_interval(*unknown.compute_rates(self.selection_counts), z)
        weight = unknown.weight * unknown.measurable
        yield "If the rows of unknown group belong to “{lowest}”", add_rows(weight, interval.high), rates
        yield "If the rows of unknown group belong to “{highest}”", rates, add_rows(weight, interval.low)
        if self.undecided_counts is not None:
            for rate, decision in enumerate(["unfavorable", "favorable"]):
                imputed_rates = add_rows(replace(comparison, counts=self.undecided_counts).weight, rate)
                yield f"If the rows without a decision are all {decision}", imputed_rates, imputed_rates


def is_better_than_chance(
    selection_counts: SelectionCounts, significance_level: float = _SIGNAL_SIGNIFICANCE_LEVEL
) -> bool:
    """Test whether the true positive rate exceeds the false positive rate, by Fisher's exact test."""
    counts = selection_counts.counts
    sizes = counts.effective_rows_by_outcome[KNOWN_OUTCOMES]
    if not sizes.all():
        return False
    rates = selection_counts.by_outcome[KNOWN_OUTCOMES] / counts.weight_by_outcome[KNOWN_OUTCOMES]
    negatives, positives = np.rint(sizes).astype(int).tolist()
    false_positives, true_positives = np.rint(rates.clip(0, 1) * sizes).astype(int).tolist()
    p_value = run_fisher_test(true_positives, positives, false_positives, negatives, "greater")
    return bool(rates[1] > rates[0] and p_value < significance_level)


def _format_row_count(row_count: int) -> str:
    return "1 row" if row_count == 1 else f"{row_count:,} rows"


def _join_phrases(phrases: Iterable[str]) -> str:
    phrases = list(phrases)
    omitted_count = len(phrases) - _MAX_LISTED_GROUPS
    suffix = f" and {omitted_count:,} more" if omitted_count > 0 else ""
    return ", ".join(phrases[:_MAX_LISTED_GROUPS]) + suffix
