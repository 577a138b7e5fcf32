"""Validate a verdict on held-out rows and on the latest rows.

Cross-validated rows are numerous, but the model was selected on them. Held-out rows are independent, but
few. experiments/verdicts measures how often a "met" from both is false.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from ..checks.calendar import extract_row_times
from ..groups.folds import select_latest_rows
from .counts import Population, SelectionCounts
from .goal import Goal
from .results import MET, NOT_MET
from .verdict import Verdict, compute_verdict, is_better_than_chance

# A model that is "met" in cross-validation has passed one test, so the pooled test's level is multiplied.
_SECOND_TEST_LEVEL_FACTOR = 5
_HELD_OUT_VIOLATION_CONFIDENCE = 0.975
_NEXT_PERIOD_CONFIDENCE = 0.95
_NEXT_PERIOD_SIGNAL_LEVEL = 0.025
# The latest fractions of the rows that are tested, with an undeclared and with a declared time column.
_WINDOW_SHARES = 1 / 2, 1 / 4, 1 / 8, 1 / 16
_DECLARED_WINDOW_SHARES = 1 / 2, 1 / 4
# Confidences for each window. Both are strict, because every table with a date column is tested.
_VIOLATION_CONFIDENCE, _DECLINE_CONFIDENCE = 0.9875, 0.9975
_PROBABLE_DECLINE_CONFIDENCE = 0.9
_EVIDENCE_SHARE, _EVIDENCE_CONFIDENCE = 0.1, 0.7


def pool_verdict(
    cross_validated: Verdict, held_out_counts: SelectionCounts, *, is_next_period: bool = False
) -> Verdict:
    """Compute one verdict from the cross-validated and the held-out rows, unless they contradict each other.

    With `is_next_period`, the held-out rows are the latest, and must also meet the goal on their own.
    """
    if cross_validated.status == NOT_MET:
        return cross_validated
    goal = cross_validated.goal
    held_out = compute_verdict(goal.with_confidence(_HELD_OUT_VIOLATION_CONFIDENCE), held_out_counts)
    if failure_reason := _explain_held_out_failure(held_out, is_next_period):
        return replace(held_out, failure_reason=failure_reason, rule_note=cross_validated.rule_note)

    reason = cross_validated.inconclusive_reason
    if _is_significantly_worse(held_out.with_confidence(goal.confidence), cross_validated):
        reason = "The held-out rows are significantly less fair than cross-validation predicted."
    elif is_next_period:
        latest = held_out.with_confidence(min(_NEXT_PERIOD_CONFIDENCE, goal.confidence))
        reason = _check_next_period(latest, cross_validated) or reason
    level = (1 - goal.confidence) * (_SECOND_TEST_LEVEL_FACTOR if cross_validated.status == MET else 1)
    pooled_counts = cross_validated.selection_counts.merge_counts(held_out_counts)
    pooled = compute_verdict(goal.with_confidence(max(1 - level, 0.5)), pooled_counts)
    return replace(pooled, inconclusive_reason=reason, rule_note=cross_validated.rule_note)


def _explain_held_out_failure(held_out: Verdict, is_next_period: bool) -> str:
    selections = held_out.selection_counts
    if held_out.status == NOT_MET:
        return "The held-out rows violate the requirement significantly."
    if not 0 < selections.favorable_rate < 1:
        return "The model gives every held-out row the same decision."
    has_outcomes = selections.counts.rows_without_outcome < selections.counts.rows.sum()
    if is_next_period and has_outcomes and not is_better_than_chance(selections, _NEXT_PERIOD_SIGNAL_LEVEL):
        return "On the latest rows, the model is not significantly better than chance."
    return ""


def _check_next_period(latest: Verdict, earlier: Verdict) -> str:
    """Return why `latest`, or the same decline once more, does not meet the goal, or an empty string."""
    if latest.status != MET:
        return "The latest rows alone do not establish the requirement, whatever earlier periods show."
    for fairness, lower_bound, _, earlier_fairness in _match_results(latest, earlier):
        if lower_bound - (earlier_fairness - fairness) < latest.goal.min_fairness:
            return "Fairness fell in the latest rows. If it falls as much again, it may miss the requirement."
    return ""


def _is_significantly_worse(verdict: Verdict, baseline: Verdict) -> bool:
    """Return whether some comparison misses the goal, with its interval below the estimate in `baseline`."""
    return any(
        fairness < verdict.goal.min_fairness and upper_bound < baseline_fairness
        for fairness, _, upper_bound, baseline_fairness in _match_results(verdict, baseline)
    )


def _match_results(verdict: Verdict, baseline: Verdict) -> Iterator[tuple[float, float, float, float]]:
    """Yield each guarded result's fairness, its lower and upper bound, and its fairness in `baseline`."""
    to_fairness = verdict.goal.constraint.to_fairness
    baseline_fairness = {result.title: to_fairness(result.estimate) for result in baseline.guarded_results}
    for result in verdict.guarded_results:
        fairness, *bounds = map(to_fairness, (result.estimate, result.low, result.high))
        yield fairness, min(bounds), max(bounds), baseline_fairness.get(result.title, -math.inf)


def check_latest_rows(
    goal: Goal,
    population: Population,
    decisions: np.ndarray,
    frame: pd.DataFrame,
    decline_confidence: float = _DECLINE_CONFIDENCE,
) -> str:
    """Return an `inconclusive_reason` if the latest rows, by any calendar column of `frame`, refute "met".

    They do if they violate the constraint significantly, or miss it and are less fair than all rows at
    `decline_confidence`.
    """
    for description, window_counts, overall in _count_windows(goal, population, decisions, frame):
        latest = compute_verdict(goal.with_confidence(_VIOLATION_CONFIDENCE), window_counts)
        if latest.status == NOT_MET or _has_decline(window_counts, overall, decline_confidence):
            return f"{description} miss the requirement, whatever earlier rows show."
    return ""


def check_latest_evidence(
    goal: Goal, population: Population, decisions: np.ndarray, frame: pd.DataFrame
) -> str:
    """Test whether the latest rows support "met" for future rows. Otherwise like `check_latest_rows`.

    A late change often affects too few rows to establish a violation. So no window may show a probable
    decline, and the latest tenth must meet the constraint on its own at a low confidence.
    """
    for description, window_counts, overall in _count_windows(goal, population, decisions, frame):
        if _has_decline(window_counts, overall):
            return f"{description} miss the requirement, and may show a decline."
    for description, window_counts, _ in _count_windows(
        goal, population, decisions, frame, [_EVIDENCE_SHARE]
    ):
        if compute_verdict(goal.with_confidence(_EVIDENCE_CONFIDENCE), window_counts).status != MET:
            return (
                f"{description} alone do not establish the requirement. "
                "Add recent rows, or drop that column if it is not the time of the decision."
            )
    return ""


def has_recent_decline(goal: Goal, population: Population, decisions: np.ndarray, times: np.ndarray) -> bool:
    """Return whether the latest rows by `times` miss the goal and are probably less fair than all rows."""
    if times.min() == times.max():
        return False
    overall = compute_verdict(goal, population.count_selected(decisions))
    windows = (np.flatnonzero(select_latest_rows(times, share)) for share in _DECLARED_WINDOW_SHARES)
    return any(
        _has_decline(population.take(rows).count_selected(decisions[rows]), overall) for rows in windows
    )


def _has_decline(
    window_counts: SelectionCounts, overall: Verdict, confidence: float = _PROBABLE_DECLINE_CONFIDENCE
) -> bool:
    latest = compute_verdict(overall.goal.with_confidence(confidence), window_counts)
    return _is_significantly_worse(latest, overall)


def _count_windows(
    goal: Goal,
    population: Population,
    decisions: np.ndarray,
    frame: pd.DataFrame,
    shares: Sequence[float] = _WINDOW_SHARES,
) -> Iterator[tuple[str, SelectionCounts, Verdict]]:
    """Yield the description and counts of each calendar column's latest rows, with the overall verdict."""
    overall = None
    for name, times in extract_row_times(frame).items():
        dated_rows = np.flatnonzero(~np.isnan(times))
        if len(np.unique(times[dated_rows])) < 2:
            continue
        overall = overall or compute_verdict(goal, population.count_selected(decisions))
        for share in shares:
            rows = dated_rows[select_latest_rows(times[dated_rows], share)]
            description = f"By column {name!r}, the latest {len(rows) / len(dated_rows):.0%} of the rows"
            yield description, population.take(rows).count_selected(decisions[rows]), overall


def build_period_table(period_verdicts: dict[str, Verdict]) -> pd.DataFrame:
    """Tabulate each period's row count, favorable rate, performance, worst comparison and status."""
    records = []
    for period, verdict in period_verdicts.items():
        worst, selection_counts = verdict.find_worst_result(verdict.guarded_results), verdict.selection_counts
        records.append(
            {
                "period": period,
                "rows": round(selection_counts.counts.rows.sum()),
                "favorable_rate": float(selection_counts.favorable_rate),
                "performance": float(verdict.goal.performance.compute_score(selection_counts)),
                **{name: getattr(worst, name) for name in ("lowest", "estimate", "low", "high")},
                "verdict": verdict.status,
            }
        )
    return pd.DataFrame(records)
