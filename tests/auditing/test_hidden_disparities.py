"""Tables whose overall ratio meets the requirement, although part of the table contradicts it."""

import numpy as np
import pandas as pd
import pytest
from statsmodels.stats.contingency_tables import StratifiedTable

from lale_orbis import audit
from lale_orbis.utils.errors import ParameterError

BY_GROUP = {"protected_attributes": [{"feature": "group"}]}


def expand_counts(counts, columns=("group",)):
    """Expand tuples of (*column values, selected count, row count) into rows with a `hired` column."""
    rows = [
        (*values, index < selected_count)
        for *values, selected_count, row_count in counts
        for index in range(row_count)
    ]
    return pd.DataFrame(rows, columns=[*columns, "hired"])


def run_audit(table, **options):
    return audit(table, y_pred=table.hired, **BY_GROUP | options)


def make_strata(ratio, stratum_count=20):
    """Group "a" has `ratio` in every stratum, and applies mostly to the less selective ones."""
    counts = []
    for index in range(stratum_count):
        counts += [("a", 2 * index, round(60 * ratio), 100), ("b", 2 * index, 18, 30)]
        counts += [("a", 2 * index + 1, round(30 * ratio), 100), ("b", 2 * index + 1, 60, 200)]
    return expand_counts(counts, ["group", "office"])


@pytest.mark.parametrize("every", [None, "month"])
def test_strata_contradict_a_pooled_ratio(every):
    table = make_strata(0.7)
    assert run_audit(table).verdict == "met"
    result = run_audit(table, by="office", every=every)
    stratified = result.comparisons.set_index("kind").loc["stratified"]
    assert (result.verdict, result.passes, stratified.lowest) == ("not met", False, "group=a")
    assert stratified.low < stratified.estimate == pytest.approx(0.7)


def test_stratified_interval_covers_the_ratio_and_estimate_agrees_with_statsmodels():
    rng, is_covered = np.random.default_rng(0), []
    for _ in range(60):
        office = rng.integers(6, size=1500)
        is_first = rng.random(1500) < 0.2 + 0.1 * office
        is_hired = rng.random(1500) < (0.2 + 0.1 * office) * np.where(is_first, 0.7, 1)
        table = pd.DataFrame({"group": np.where(is_first, "a", "b"), "office": office, "hired": is_hired})
        result = run_audit(table, by="office").evidence.results[-1]
        is_covered.append(result.low <= 0.7 <= result.high)
    assert np.mean(is_covered) >= 0.9
    tables = [pd.crosstab(rows.group, ~rows.hired).to_numpy() for _, rows in table.groupby("office")]
    assert result.estimate == pytest.approx(StratifiedTable(tables).riskratio_pooled)


def test_fair_strata_and_strata_without_overlap_stay_met():
    counts = [(group, office, 200, 500) for group in "ab" for office in range(3)]
    table = expand_counts(counts, ["group", "office"])
    assert run_audit(table, by="office").verdict == run_audit(table, by="group").verdict == "met"


@pytest.mark.parametrize(
    ("small_group_count", "selected_count", "expected"),
    [(40, 8, "not met"), (40, 10, "inconclusive"), (40, 12, "met"), (4, 8, "met"), (6, 10, "met")],
)
def test_many_small_groups_are_compared_together(small_group_count, selected_count, expected):
    small_groups = [(f"s{index}", selected_count, 20) for index in range(small_group_count)]
    result = run_audit(expand_counts([("a", 600, 1000), ("b", 600, 1000), *small_groups]))
    assert result.verdict == expected
    assert len(result.small_groups["left_out"]) == small_group_count
    if expected != "met":
        assert result.worst_pair.estimate == pytest.approx(selected_count / 12)


@pytest.mark.parametrize(
    ("selected_count", "row_count", "expected"),
    [(0, 600, "inconclusive"), (1500, 1500, "inconclusive"), (0, 40, "met"), (1400, 3000, "met")],
)
def test_unknown_rows_withhold_met_only_if_they_could_reverse_it(selected_count, row_count, expected):
    table = expand_counts([("a", 950, 2000), ("b", 1000, 2000), (None, selected_count, row_count)])
    result = run_audit(table)
    assert result.verdict == expected
    assert result.to_dict()["unknown_rates"] == {"group": round(selected_count / row_count, 2)}
    assert result.evidence.rows_needed == {}
    assert run_audit(table, by=np.arange(len(table)) % 2).passes == (expected == "met")


@pytest.mark.parametrize(("missing_counts", "expected"), [((900, 0), "inconclusive"), ((900, 900), "met")])
def test_missing_decisions_withhold_met_only_if_they_are_uneven(missing_counts, expected):
    complete_rows = expand_counts([("a", 950, 2000), ("b", 1000, 2000)])
    table = pd.concat(
        [complete_rows, pd.DataFrame({"group": np.repeat(["a", "b"], missing_counts)})], ignore_index=True
    )
    result = run_audit(table)
    assert (result.verdict, result.worst_pair.estimate) == (expected, pytest.approx(0.95))
    assert result.to_dict()["missing_decisions"]["shares"]["group=a"] == pytest.approx(900 / 2900)


def test_audit_does_not_pass_when_the_estimators_disagree():
    rng = np.random.default_rng(0)
    probability = rng.beta(0.5, 1.5, 20_000)
    is_hired = rng.random(20_000) < np.where(rng.random(20_000) < probability, 0.39, 0.6)
    result = audit(
        pd.DataFrame({"a": probability, "b": 1 - probability}),
        y_pred=is_hired,
        protected_attributes=[{"feature": "group", "probabilities": {"A": "a", "B": "b"}}],
        by=rng.integers(12, size=20_000),
        every="month",
    )
    assert (result.verdict, result.passes, result.evidence.rows_needed) == ("inconclusive", False, {})
    assert all(name in result.evidence.blocking_reasons[0] for name in ("weighted", "regression"))


def test_impact_ratio_is_against_the_highest_group_with_two_percent_of_the_rows():
    result = run_audit(expand_counts([("a", 20, 29), ("b", 250, 500), ("c", 260, 500)]))
    expected = [1, 0.5 * 29 / 20, 0.52 * 29 / 20]
    assert result.impact.impact_ratio.tolist() == result.by_group.ratio.tolist() == pytest.approx(expected)
    assert (result.verdict, result.worst_pair.estimate) == ("inconclusive", pytest.approx(expected[1]))


def test_unknown_rows_are_counted_for_the_intersection():
    counts = [(sex, race, 20, 40) for sex in "FM" for race in "AB"]
    table = expand_counts(
        [*counts, (None, "A", 3, 6), ("F", None, 4, 8), (None, None, 2, 5)], ["sex", "race"]
    )
    result = run_audit(table, protected_attributes=[{"feature": "sex"}, {"feature": "race"}])
    assert result.unknown == {"sex": 11, "race": 13, "sex by race": 19}


@pytest.mark.parametrize(
    ("groups", "expected"),
    [
        ({"a": (0.39, 1000), "b": (0.5, 1000)}, "not met"),
        ({"a": (0.41, 1000), "b": (0.5, 1000)}, "met"),
        ({"a": (0.5, 40), "b": (0.46, 100), "c": (0.5, 900)}, "met"),
        ({"a": (0.68, 25), "b": (0.5, 300), "c": (0.52, 300)}, "not met"),
    ],
)
def test_rows_needed_are_conclusive_and_half_of_them_are_not(groups, expected):
    def audit_enlarged(additional_rows, fraction):
        sizes = {
            name: size + int(fraction * additional_rows.get(f"group={name}", 0))
            for name, (_, size) in groups.items()
        }
        return run_audit(
            expand_counts([(name, round(groups[name][0] * size), size) for name, size in sizes.items()])
        )

    rows_needed = audit_enlarged({}, 0).evidence.rows_needed
    assert [audit_enlarged(rows_needed, fraction).verdict for fraction in (0.5, 1)] == [
        "inconclusive",
        expected,
    ]


def test_no_row_count_suffices_at_the_threshold():
    result = run_audit(expand_counts([("a", 400, 1000), ("b", 500, 1000)]))
    assert (result.verdict, result.evidence.rows_needed) == ("inconclusive", {})
    assert len(result.evidence.list_limitations()) == 1


@pytest.mark.parametrize("sign", [1, -1])
def test_scores_are_split_at_the_median_of_each_segment(sign):
    table = pd.DataFrame({"group": ["a", "b"] * 1000, "level": np.repeat(["low", "high"], [1600, 400])})
    is_high = table.level == "high"
    scores = np.random.default_rng(0).normal(50 * is_high - 2 * (is_high & (table.group == "a")))
    rates = (scores[is_high] > np.median(scores[is_high])).reshape(-1, 2).mean(axis=0)
    result = audit(table, scores=sign * scores, lower_is_better=sign < 0, by="level", **BY_GROUP)
    segment = result.monitoring.table.set_index("segment").loc["high"]
    assert (segment.estimate, segment.lowest, segment.alarm) == (
        pytest.approx(rates[0] / rates[1]),
        "group=a",
        True,
    )
    assert result.scored_rows.median == pytest.approx(sign * np.median(scores))


def test_score_that_runs_against_the_outcome_requires_a_direction():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"group": ["a", "b"] * 300})
    risk = rng.normal(table.group == "a")
    options = {"y_true": risk + rng.normal(size=600) < 1, "favorable_labels": [True], **BY_GROUP}
    with pytest.raises(ParameterError, match=r"lower_is_better=True.*lower_is_better=False"):
        audit(table, scores=risk, **options)
    lower, higher = (
        audit(table, scores=risk, lower_is_better=is_lower_better, **options).scoring
        for is_lower_better in (True, False)
    )
    assert lower.impact_ratio.tolist() == pytest.approx(
        audit(table, scores=-risk, **options).scoring.impact_ratio
    )
    assert lower.impact_ratio[0] < 0.8 > higher.impact_ratio[1]
    assert lower.mean_score.tolist() == higher.mean_score.tolist()


def test_repeated_persons_are_detected():
    persons = expand_counts([("a", 25, 50), ("b", 25, 50)]).sample(frac=1, random_state=0)
    table = persons.assign(member=[f"M{index:03d}" for index in range(100)]).loc[persons.index.repeat(12)]
    result = run_audit(table.reset_index(drop=True))
    assert (result.verdict, result.by_group.people.tolist()) == ("inconclusive", [50, 50])
    assert "'member'" in result.summary()
    assert run_audit(table, people=range(len(table))).verdict == "met"


@pytest.mark.parametrize(("latest_ratio", "expected"), [(0.4, "inconclusive"), (1, "met")])
def test_latest_rows_contradict_the_verdict(latest_ratio, expected):
    rng = np.random.default_rng(0)
    days, group = rng.integers(360, size=12_000), rng.choice(["a", "b"], 12_000)
    is_hired = rng.random(12_000) < 0.5 * np.where((group == "a") & (days >= 320), latest_ratio, 1)
    table = pd.DataFrame({"group": group, "applied": np.datetime64("2025-01-01") + days, "hired": is_hired})
    assert run_audit(table).verdict == expected
    assert run_audit(table.drop(columns="applied")).verdict == "met"
