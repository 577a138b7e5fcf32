"""Audit each segment or period, and raise an alarm where the constraint is violated significantly.

One significance level is divided among all tested windows, which limits false alarms. The windows that end
with a period do not depend on later periods. So auditing a growing file every month raises the same alarms
as auditing it once at the end.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ..fairness.comparisons import (
    ATTRIBUTE,
    Comparison,
    GroupPairs,
    SideRates,
    list_comparisons,
    list_guarded_partitions,
)
from ..fairness.counts import Population, SelectionCounts
from ..fairness.goal import Goal
from ..fairness.inference import compute_wilson_interval
from ..fairness.results import ComparisonResult, compare_within_strata
from ..fairness.verdict import compute_verdict
from ..groups import MIN_DISCLOSURE_COUNT
from .impact import ScoredRows, reword_for_scores
from .inputs import PERIODS_PER_YEAR, Segments

# The probability of any false alarm in one year of periods, or among all segments.
_FALSE_ALARM_RATE = 0.05
# Fractions of a period's significance level: by window length, for longer windows, and for all periods so
# far. They sum to over 1 because the windows overlap; experiments/monitoring.py measures the resulting rate.
_SHORT_WINDOW_FRACTIONS, _LONG_WINDOW_FRACTION, _CUMULATIVE_FRACTION = {1: 0.1, 2: 0.5}, 0.25, 0.25
# The fraction of a window's level for the pairs with a group that is too small to judge.
_SMALL_GROUP_FRACTION = 0.2
# After a significant decline from the baseline periods, a violation need only be significant at this level.
_POST_DECLINE_LEVEL = 0.025
_BASELINE_PERIOD_COUNT = 12
# A period with fewer selected rows is pooled with the next in the table.
_MIN_SELECTED_COUNT = 10

# Consecutive segments are a range. Small segments that are pooled for disclosure control are a tuple.
type SegmentIndices = range | tuple[int, ...]


class MonitoringWindow(NamedTuple):
    """Consecutive periods, or one segment, tested for a constraint violation."""

    segment_indices: range
    significance_level: float
    baseline_indices: range = range(0)


class Alarm(NamedTuple):
    """The worst violating pair in a window. `estimate` is its ratio or gap."""

    segment_indices: range
    rate: str
    lowest: str
    highest: str
    estimate: float


class _PairTests(NamedTuple):
    """One comparison's tests. The arrays have pairs on the last axis, after any candidate axis."""

    pairs: GroupPairs
    estimates: np.ndarray
    is_violated: np.ndarray


def list_period_windows(period_index: int, periods_per_year: int) -> list[MonitoringWindow]:
    """List the windows that end with a period: the latest 1, 2, 4, ... periods, and all periods so far.

    A long window changes little from one period to the next, so it is tested every half of its length.
    """
    stop, level = period_index + 1, _FALSE_ALARM_RATE / max(periods_per_year, 12)
    windows, length = [], 1
    while length < stop and stop % max(length // 2, 1) == 0:
        start, fraction = stop - length, _SHORT_WINDOW_FRACTIONS.get(length, _LONG_WINDOW_FRACTION)
        baseline_indices = range(max(start - _BASELINE_PERIOD_COUNT, 0), start)
        windows.append(MonitoringWindow(range(start, stop), level * fraction, baseline_indices))
        length *= 2
    if stop <= 12 or stop % max(periods_per_year // 12, 1) == 0:
        windows.append(MonitoringWindow(range(stop), level * _CUMULATIVE_FRACTION))
    return windows


class FairnessMonitor:
    """Tests windows for violations of `goal`. `count_window` maps segment indices to their decisions."""

    def __init__(self, goal: Goal, count_window: Callable[[Any], SelectionCounts]) -> None:
        self.goal, self.count_window = goal, cache(count_window)
        self.partitions = list_guarded_partitions(goal, self.count_window(range(1)).counts.groups)

    def is_triggered(self, window: MonitoringWindow) -> np.ndarray:
        """Return whether the window raises an alarm, for each candidate if the counts have several."""
        return np.any([is_triggered for _, is_triggered in self._run_tests(window)], axis=0)

    def find_alarm(self, window: MonitoringWindow) -> Alarm | None:
        """Return the window's worst violation, if it has any."""
        violations = [
            (tests.estimates[index], tests.pairs, index)
            for tests, is_triggered in self._run_tests(window)
            if is_triggered
            for index in np.flatnonzero(tests.is_violated)
        ]
        if not violations:
            return None
        fairness, pairs, index = min(violations, key=lambda violation: violation[0])
        rate, estimate = pairs.comparisons[0].rate, float(self.goal.constraint.to_measure(fairness))
        return Alarm(window.segment_indices, rate, *pairs.get_side_names(index), estimate)

    def _run_tests(self, window: MonitoringWindow) -> Iterator[tuple[_PairTests, np.ndarray]]:
        """Yield, for each partition and rate, the first estimator's tests and whether all estimators fail."""
        counts = self.count_window(window.segment_indices).counts
        for partition in self.partitions:
            comparisons = list_comparisons(self.goal, counts, [partition])
            for rate in self.goal.constraint.rates:
                tests = [self._test_pairs(item, window) for item in comparisons if item.rate == rate]
                yield tests[0], np.all([test.is_violated.any(axis=-1) for test in tests], axis=0)

    def _test_pairs(self, comparison: Comparison, window: MonitoringWindow) -> _PairTests:
        """Test at the window's level, or at `_POST_DECLINE_LEVEL` after a significant decline."""
        pairs = GroupPairs.from_comparisons(self.goal.constraint, [comparison])
        min_fairness = self.goal.min_fairness
        sides = pairs.compute_side_rates(self.count_window(window.segment_indices))
        estimates = pairs.estimate_fairness(sides)
        # A very small group's rate is too noisy to be the benchmark for the others.
        has_benchmark = comparison.people[pairs.second] >= self.goal.min_group_size
        is_violated = has_benchmark & (estimates < min_fairness)
        if not is_violated.any():
            return _PairTests(pairs, estimates, is_violated)

        comparison_count = len(self.partitions) * len(self.goal.constraint.rates)
        fractions = np.where(pairs.judged, 1, _SMALL_GROUP_FRACTION) / comparison_count
        lenient_z = pairs.compute_familywise_z(_POST_DECLINE_LEVEL * fractions)
        is_violated &= _compute_corrected_upper_bounds(pairs, sides, lenient_z) < min_fairness
        z = pairs.compute_familywise_z(window.significance_level * fractions)
        upper_bounds = _compute_corrected_upper_bounds(pairs, sides, z)
        is_significant = upper_bounds < min_fairness
        if window.baseline_indices and (is_violated & ~is_significant).any():
            baseline_counts = self.count_window(window.baseline_indices)
            baseline_pairs = replace(pairs, comparisons=[replace(comparison, counts=baseline_counts.counts)])
            baseline_sides = baseline_pairs.compute_side_rates(baseline_counts)
            baseline = baseline_pairs.estimate_fairness(baseline_sides)
            with np.errstate(invalid="ignore"):
                baseline_margins = baseline - baseline_pairs.compute_lower_bounds(baseline_sides, z)
                is_significant |= baseline - estimates > np.hypot(upper_bounds - estimates, baseline_margins)
        return _PairTests(pairs, estimates, is_violated & is_significant)


def _compute_corrected_upper_bounds(pairs: GroupPairs, sides: SideRates, z: np.ndarray) -> np.ndarray:
    """Compute upper bounds with a continuity correction, which a large `z` needs where counts are small."""
    intervals = []
    for indices, correction in (pairs.first, 0.5), (pairs.second, -0.5):
        rates, sizes = sides.rates[..., indices], sides.effective_rows[..., indices]
        intervals.append(compute_wilson_interval((rates + correction / sizes).clip(0, 1), sizes, z))
    first, second = intervals
    return pairs.constraint.compute_upper_bound(first, second, pairs.correlation)


@dataclass(frozen=True, eq=False)
class MonitoringResult:
    """The audit of each segment or period. `Audit` describes `table` and `alarms`."""

    table: pd.DataFrame
    alarms: list[str]
    pools: Segments  # each row's row in `table`
    first_alarm: tuple[Alarm, np.ndarray] | None  # with the indices of the rows in its window
    undated_row_count: int
    stratified_results: tuple[ComparisonResult, ...]  # for periods, only those that miss the requirement

    @property
    def every(self) -> str | None:
        return self.pools.every

    @property
    def unit(self) -> str:
        return self.every or "segment"


class SegmentedDecisions:
    """Decisions indexed by segment or period. Only the rows that `has_decision` marks are tested."""

    def __init__(
        self,
        goal: Goal,
        population: Population,
        decisions: np.ndarray,
        has_decision: np.ndarray,
        by: Segments,
    ) -> None:
        self.goal, self.population, self.decisions = goal, population, decisions
        self.undated_row_count = int((has_decision & (by.codes < 0)).sum())
        self.segments = by.drop_empty(population.row_weights * has_decision)
        self.every, self.segment_count = by.every, len(self.segments.names)
        codes = np.where(has_decision, self.segments.codes, -1).astype(np.int16)
        order = np.argsort(codes, kind="stable")
        self.segment_rows = np.split(order, np.searchsorted(codes[order], np.arange(self.segment_count)))[1:]
        self.monitor = FairnessMonitor(goal, self._count_selected)

    def audit(
        self, overall: SelectionCounts, subject: str, scored_rows: ScoredRows | None
    ) -> MonitoringResult:
        """Audit each segment. `subject` and `scored_rows` determine the wording of the alarms."""
        every, single_segments = self.every, [range(index, index + 1) for index in range(self.segment_count)]
        if every is None:
            alarms, pools = self._find_segment_alarms(single_segments), self._pool_segments()
        else:
            alarms, pools = self._find_period_alarms(PERIODS_PER_YEAR[every]), self._pool_periods()
        alarm_indices = {
            item.segment_indices[-1] for item in alarms if every or len(item.segment_indices) == 1
        }
        table = pd.DataFrame(
            self._summarize_pool(pool) | {"alarm": not alarm_indices.isdisjoint(pool)} for pool in pools
        )
        if self._are_groups_nested():  # the segments' rates could reveal a suppressed group's rate
            table = table.drop(columns="favorable_rate")
        strata = list(map(self.monitor.count_window, single_segments))
        return MonitoringResult(
            table[table.people >= MIN_DISCLOSURE_COUNT],
            [reword_for_scores(self._describe_alarm(alarm, subject), scored_rows) for alarm in alarms],
            self.segments.merge(pools, table.segment.tolist()),
            (alarms[0], self._get_rows(alarms[0].segment_indices)) if alarms else None,
            self.undated_row_count,
            compare_within_strata(
                self.goal, overall, strata, every or "segment", violations_only=bool(every)
            ),
        )

    def _are_groups_nested(self) -> bool:
        """Return whether each group lies within one segment, as when `by` is a protected attribute."""
        group_codes, segment_codes = self.population.groups.codes, self.segments.codes
        group_segments = np.zeros(len(self.population.groups), dtype=int)
        group_segments[group_codes] = segment_codes
        return self.segment_count > 1 and bool((group_segments[group_codes] == segment_codes).all())

    def _find_segment_alarms(self, single_segments: list[range]) -> list[Alarm]:
        """Find each segment's alarm. That of all segments together is kept only if there is no other."""
        level = _FALSE_ALARM_RATE / (self.segment_count + 1)
        windows = [
            MonitoringWindow(indices, level) for indices in [*single_segments, range(self.segment_count)]
        ]
        alarms = list(filter(None, map(self.monitor.find_alarm, windows)))
        return [alarm for alarm in alarms if len(alarm.segment_indices) == 1 or len(alarms) == 1]

    def _find_period_alarms(self, periods_per_year: int) -> list[Alarm]:
        """Find, for each period, the alarm of the shortest window that raises one."""
        windows = (list_period_windows(index, periods_per_year) for index in range(self.segment_count))
        alarms = (next(filter(None, map(self.monitor.find_alarm, items)), None) for items in windows)
        return list(filter(None, alarms))

    def _pool_periods(self) -> list[SegmentIndices]:
        """Extend each pool of periods until it has enough rows. The remainder joins the last pool."""
        starts = [0]
        if self._has_enough_rows(range(self.segment_count)):
            for stop in range(1, self.segment_count + 1):
                if self._has_enough_rows(range(starts[-1], stop)):
                    starts.append(stop)
        starts = starts[:-1] or [0]
        return [range(start, stop) for start, stop in pairwise([*starts, self.segment_count])]

    def _pool_segments(self) -> list[SegmentIndices]:
        """Merge the smallest segments into one pool of at least five persons, for disclosure control."""
        person_counts = [self._count_persons((index,)) for index in range(self.segment_count)]
        pool: tuple[int, ...] = ()
        for index in np.argsort(person_counts, kind="stable").tolist():
            is_pool_too_small = bool(pool) and self._count_persons(pool) < MIN_DISCLOSURE_COUNT
            if person_counts[index] >= MIN_DISCLOSURE_COUNT and not is_pool_too_small:
                break
            pool += (index,)
        unpooled = [range(index, index + 1) for index in range(self.segment_count) if index not in pool]
        return [*unpooled, pool] if pool else [*unpooled]

    def _summarize_pool(self, indices: SegmentIndices) -> dict[str, Any]:
        """Return one row of `MonitoringResult.table`."""
        selection_counts = self.monitor.count_window(indices)
        verdict = compute_verdict(self.goal, selection_counts)
        result = verdict.deciding_result
        return {
            "segment": self._format_name(indices),
            "people": self._count_persons(indices),
            "rows": round(selection_counts.counts.rows.sum()),
            "favorable_rate": float(selection_counts.favorable_rate),
            **{name: getattr(result, name) for name in ("lowest", "highest", "estimate", "low", "high")},
            "verdict": verdict.status,
        }

    def _describe_alarm(self, alarm: Alarm, subject: str) -> str:
        name, every = self._format_name(alarm.segment_indices), self.segments.every
        is_single = len(alarm.segment_indices) == 1
        if every is None and is_single:
            name = f"the segment “{name}”"
        elif every and self.segments.names[0].isdigit():
            name = f"{every} {name}"
        elif every == "week":
            name = f"the {'week' if is_single else 'weeks'} of {name}"
        _, rate, lowest, highest, estimate = alarm
        clause = self.goal.constraint.describe_disparity(lowest, highest, estimate, rate, subject)
        return f"In {name}, the group {clause}."

    def _get_rows(self, indices: SegmentIndices) -> np.ndarray:
        return np.concatenate([self.segment_rows[index] for index in indices])

    def _count_selected(self, indices: SegmentIndices) -> SelectionCounts:
        rows = self._get_rows(indices)
        return self.population.take(rows).count_selected(self.decisions[rows])

    def _count_persons(self, indices: SegmentIndices) -> int:
        rows, person_codes = self._get_rows(indices), self.population.people
        return len(rows if person_codes is None else np.unique(person_codes[rows]))

    def _has_enough_rows(self, period_indices: range) -> bool:
        """Return whether some attribute has two groups to compare, and enough rows are selected."""
        selection_counts = self.monitor.count_window(period_indices)
        min_person_count = max(self.goal.min_group_size, MIN_DISCLOSURE_COUNT)
        has_pair = any(
            (partition.members @ selection_counts.counts.people >= min_person_count).sum() >= 2
            for partition in self.monitor.partitions
            if partition.kind == ATTRIBUTE
        )
        return has_pair and selection_counts.rows_by_group.sum() >= _MIN_SELECTED_COUNT

    def _format_name(self, indices: SegmentIndices) -> str:
        names = self.segments.names
        if isinstance(indices, tuple):
            # Only the last, largest segment of a pool can have enough persons to be named.
            disclosed = [names[indices[-1]]] * (self._count_persons(indices[-1:]) >= MIN_DISCLOSURE_COUNT)
            remainder = f"{len(indices) - len(disclosed):,} of under {MIN_DISCLOSURE_COUNT} people"
            return " and ".join([*disclosed, remainder])
        if len(indices) == 1:
            return names[indices[0]]
        return f"{names[indices[0]]} to {names[indices[-1]]}" if self.every else "all segments together"
