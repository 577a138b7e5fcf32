"""The verdict on tables with given counts."""

import pytest


def test_small_group_without_selections_establishes_a_violation(make_verdict):
    verdict = make_verdict(a=(2000, 4000), b=(2000, 4000), c=(0, 29))
    assert (verdict.status, verdict.deciding_result.lowest) == ("not met", "g=c")


def test_reported_pair_prefers_a_judged_higher_side(make_verdict):
    result = make_verdict(a=(2000, 4000), b=(1200, 4000), c=(28, 29)).deciding_result
    assert (result.lowest, result.highest, result.estimate) == ("g=b", "g=a", pytest.approx(0.6))
    assert result.low < 0.6 < result.high


def test_small_group_is_named_unless_it_has_under_five_persons(make_verdict):
    counts = {"a": (2000, 4000), "b": (2000, 4000), "c": (8, 20)}
    verdict = make_verdict(**counts, tiny=(0, 4))
    assert (verdict.status, verdict.small_group_names) == ("met", ["g=c"])
    text = " ".join([verdict.describe_evidence(), *verdict.list_limitations()])
    assert "g=c" in text and "tiny" not in text
    assert len(verdict.list_limitations()) == len(make_verdict(**counts).list_limitations()) + 1


def test_rows_needed_make_the_verdict_conclusive(make_verdict):
    verdict = make_verdict(a=(2500, 5000), b=(66, 150))
    assert verdict.status == "inconclusive"
    row_count = 150 + verdict.rows_needed["g=b"]
    statuses = [
        make_verdict(a=(2500, 5000), b=(round(0.44 * size), size)).status
        for size in (row_count, row_count * 3 // 4)
    ]
    assert statuses == ["met", "inconclusive"]


def test_with_confidence_retests_the_counts_and_keeps_the_failure_reason(make_verdict):
    counts = {"a": (100, 200), "b": (86, 200)}
    verdict = make_verdict(**counts)
    assert (verdict.status, verdict.with_confidence(0.5).status) == ("inconclusive", "met")
    assert make_verdict(**counts, failure_reason="No signal.").with_confidence(0.5).status == "not met"
