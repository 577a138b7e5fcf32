"""Verdicts that are validated on held-out rows and on the latest rows."""

import numpy as np
import pandas as pd
import pytest

from lale_orbis.fairness.counts import Population
from lale_orbis.fairness.goal import Goal
from lale_orbis.fairness.validation import check_latest_evidence, check_latest_rows, pool_verdict
from lale_orbis.groups import Groups

FAIR_COUNTS = {"a": (1500, 3000), "b": (1380, 3000)}


@pytest.mark.parametrize(
    ("held_out_counts", "is_next_period", "expected"),
    [
        ({"a": (100, 200), "b": (86, 200)}, False, "met"),  # inconclusive on its own
        ({"a": (100, 200), "b": (86, 200)}, True, "inconclusive"),
        ({"a": (500, 1000), "b": (480, 1000)}, True, "met"),
        ({"a": (500, 1000), "b": (480, 1000), "is_predictive": False}, True, "not met"),
        ({"a": (500, 1000), "b": (385, 1000)}, False, "inconclusive"),
        ({"a": (500, 1000), "b": (320, 1000)}, False, "not met"),
        ({"a": (0, 50), "b": (0, 50)}, False, "not met"),
    ],
)
def test_held_out_rows_are_pooled_unless_they_contradict(
    make_verdict, held_out_counts, is_next_period, expected
):
    cross_validated, held_out = make_verdict(**FAIR_COUNTS), make_verdict(**held_out_counts)
    assert cross_validated.status == "met"
    pooled = pool_verdict(cross_validated, held_out.selection_counts, is_next_period=is_next_period)
    assert pooled.status == expected


def test_fair_held_out_rows_do_not_override_a_failure_reason(make_verdict):
    failed = make_verdict(**FAIR_COUNTS, failure_reason="No signal.")
    assert pool_verdict(failed, failed.selection_counts).status == "not met"


def test_pooled_verdict_is_rarely_met_just_below_the_threshold(make_verdict):
    rng, statuses = np.random.default_rng(0), []
    for _ in range(200):
        cross_validated, held_out = (
            make_verdict(a=(rng.binomial(size, 0.5), size), b=(rng.binomial(size, 0.399), size))
            for size in (900, 300)
        )
        statuses.append(pool_verdict(cross_validated, held_out.selection_counts).status)
    assert statuses.count("met") <= 0.04 * len(statuses)


def simulate_check(seed, latest_ratio, check=check_latest_rows):
    """The true ratio is 0.88, except in the last 45 days of the year."""
    rng = np.random.default_rng(seed)
    is_female, day = rng.random(6000) < 0.5, rng.integers(365, size=6000)
    frame = pd.DataFrame({"sex": is_female * 1, "day": pd.Timestamp("2025") + pd.to_timedelta(day, "D")})
    decisions = rng.random(6000) < 0.5 * np.where(is_female, np.where(day < 320, 0.88, latest_ratio), 1)
    population = Population.from_outcomes(Groups.of(frame, [{"feature": "sex"}]), decisions)
    return check(Goal.from_parameters(), population, decisions, frame)


def test_stable_decisions_rarely_fail_the_check():
    assert sum(bool(simulate_check(seed, 0.88)) for seed in range(100)) <= 3


def test_late_decline_fails_the_check_and_names_the_column():
    assert all("'day'" in simulate_check(seed, 0.5) for seed in range(20))


def test_insignificant_decline_fails_only_the_evidence_check():
    assert sum(not simulate_check(seed, 0.72) for seed in range(40)) >= 10
    assert sum(not simulate_check(seed, 0.72, check_latest_evidence) for seed in range(40)) <= 2
    assert sum(not simulate_check(seed, 1, check_latest_evidence) for seed in range(40)) >= 34
