import json
import re

import numpy as np
import pandas as pd
import pytest
from fairlearn.metrics import MetricFrame, equalized_odds_difference, selection_rate, true_positive_rate

from lale_orbis import audit
from lale_orbis.fairness.counts import OUTCOME_COUNT, SelectionCounts
from lale_orbis.fairness.verdict import compute_verdict

BY_GROUP = {"favorable_labels": [1], "protected_attributes": [{"feature": "group"}]}


def make_table(**groups):
    """Each group as (favorable rows, rows)."""
    X = pd.DataFrame({"group": [name for name, (_, rows) in groups.items() for _ in range(rows)]})
    return X, np.concatenate(
        [np.arange(rows) < selected_count for selected_count, rows in groups.values()]
    ).astype(int)


@pytest.mark.parametrize("as_ratio", [True, False])
@pytest.mark.parametrize(
    ("rates", "rows"),
    [
        ([0.3, 0.4], [200, 500]),
        ([0.3, 0.3], [100, 100]),
        ([0.02, 0.05], [300, 2000]),
        ([0.4] * 8, [150] * 8),
        ([0.2, 0.21, 0.22, 0.3, 0.31], [90, 900, 100, 90, 3000]),
        ([0.9, 0.97], [30, 60]),
    ],
)
def test_intervals_cover_the_true_worst_pair(rates, rows, as_ratio):
    expected = min(rates) / max(rates) if as_ratio else max(rates) - min(rates)
    X, y = make_table(**{f"g{index}": (1, size) for index, size in enumerate(rows)})
    options = {} if as_ratio else {"constraint": "equal_opportunity"}
    template = audit(X, np.ones_like(y), y, **BY_GROUP, **options).evidence
    intervals = []
    for selected_count in np.random.default_rng(0).binomial(rows, rates, size=(1000, len(rows))):
        selection_counts = SelectionCounts(
            template.selection_counts.counts, np.outer(selected_count, np.eye(OUTCOME_COUNT)[1])
        )
        (result,) = compute_verdict(template.goal, selection_counts).results
        intervals.append((result.low, result.high))
    low, high = np.array(intervals).T
    coverage = ((low <= expected) & (expected <= high)).mean()
    assert coverage >= 0.935
    if len(rates) == 2 and rates[0] != rates[1]:
        assert coverage <= 0.985  # and they are no wider than needed


def simulate_informative_weights(rng):
    """The lower group's selected 30% are sampled a quarter as often, and weigh four times as much."""
    group = rng.choice(["a", "b"], 1500)
    decisions = rng.random(1500) < np.where(group == "a", 0.4, 0.075 / 0.775)
    return pd.DataFrame({"group": group}), decisions, {"sample_weight": 1 + 3 * (decisions & (group == "b"))}


def simulate_repeated_persons(rng):
    group = rng.choice(["a", "b"], 400)
    decisions = rng.random(400) < np.where(group == "a", 0.4, 0.3)
    people = np.arange(400).repeat(rng.integers(1, 9, 400))
    return pd.DataFrame({"group": group[people]}), decisions[people], {"people": people}


def simulate_estimated_groups(rng):
    probability = rng.beta(0.7, 0.7, 1500)
    decisions = rng.random(1500) < np.where(rng.random(1500) < probability, 0.4, 0.3)
    attribute = {"feature": "group", "probabilities": {"a": "p_a", "b": "p_b"}}
    return (
        pd.DataFrame({"p_a": probability, "p_b": 1 - probability}),
        decisions,
        {"protected_attributes": [attribute]},
    )


@pytest.mark.parametrize(
    "simulate", [simulate_informative_weights, simulate_repeated_persons, simulate_estimated_groups]
)
def test_intervals_have_nominal_coverage_with_weights_persons_and_estimated_groups(simulate):
    rng, is_covered = np.random.default_rng(0), []
    for _ in range(300):
        X, decisions, options = simulate(rng)
        result = audit(X, None, decisions, **BY_GROUP | options).evidence.results[-1]
        is_covered.append(result.low <= 0.75 <= result.high)
    assert 0.92 <= np.mean(is_covered) <= 0.995


@pytest.mark.parametrize(
    ("selected_count", "rows", "verdict"),
    [(480, 1000, "met"), (41, 100, "inconclusive"), (300, 1000, "not met"), (0, 50, "not met")],
)
def test_the_verdict_follows_the_interval(selected_count, rows, verdict):
    result = audit(*make_table(a=(selected_count, rows), b=(500, 1000)), **BY_GROUP)
    assert result.verdict == verdict
    assert result.worst_pair[["lowest", "highest"]].tolist() == ["group=a", "group=b"]
    assert result.worst_pair.estimate == pytest.approx(selected_count / rows / 0.5)


def test_rates_agree_with_fairlearn(unseen_loans, loan_table):
    (X, y), favorable = unseen_loans, loan_table[2]["favorable_labels"]
    y_true = y.isin(favorable).to_numpy().astype(int)
    decisions = np.where(np.arange(len(y)) % 5 == 0, 1 - y_true, y_true)
    info = {"favorable_labels": [1], "protected_attributes": [{"feature": "sex"}]}
    is_known = X.sex.notna().to_numpy()
    measures = {"favorable_rate": selection_rate, "true_positive_rate": true_positive_rate}
    arguments = {
        "y_true": y_true[is_known],
        "y_pred": decisions[is_known],
        "sensitive_features": X.sex[is_known].astype(str),
    }
    expected = MetricFrame(metrics=measures, **arguments).by_group
    assert audit(X, y_true, decisions, **info).by_group[list(measures)].to_numpy() == pytest.approx(
        expected.to_numpy()
    )
    gap = audit(X, y_true, decisions, **info, constraint="equalized_odds").worst_pair.estimate
    assert gap == pytest.approx(equalized_odds_difference(**arguments))


def test_unfair_intersection_counts_unless_intersectional_is_false():
    X = pd.DataFrame({"sex": list("mmff") * 2000, "race": list("abab") * 2000})
    y = np.random.default_rng(0).random(8000) < np.where((X.sex == "m") == (X.race == "a"), 0.6, 0.3)
    attributes = [{"feature": "sex", "reference_group": ["m"]}, {"feature": "race", "reference_group": ["a"]}]
    result = audit(X, y, favorable_labels=[True], protected_attributes=attributes)
    assert result.comparisons.kind.tolist() == ["attribute", "attribute", "corner", "intersection"]
    assert (result.verdict, result.worst_pair.kind) == ("not met", "intersection")
    non_intersectional = audit(
        X, y, favorable_labels=[True], protected_attributes=attributes, intersectional=False
    )
    assert (non_intersectional.verdict, non_intersectional.worst_pair.kind) == ("met", "intersection")


def test_small_group_counts_only_if_its_violation_is_significant():
    large = {"a": (500, 1000), "b": (490, 1000)}
    insignificant = audit(*make_table(**large, c=(3, 9), d=(1, 3)), **BY_GROUP)
    assert (insignificant.verdict, insignificant.small_groups) == (
        "met",
        {"pooled": [], "left_out": ["group=c"]},
    )
    assert "group=c" in insignificant.summary() and "group=d" not in insignificant.summary()
    violated = audit(*make_table(**large, c=(0, 29), d=(25, 29)), **BY_GROUP)
    assert (violated.verdict, violated.worst_pair.lowest) == ("not met", "group=c")
    assert audit(*make_table(a=(500, 1000), c=(4, 9)), **BY_GROUP).verdict == "inconclusive"


def test_each_value_outside_the_reference_group_is_a_group():
    X, y = make_table(white=(430, 1000), black=(125, 500), asian=(300, 500))
    attributes = [{"feature": "group", "reference_group": ["white"]}]
    result = audit(X, y, favorable_labels=[1], protected_attributes=attributes)
    assert (result.verdict, result.worst_pair.estimate) == ("not met", pytest.approx(25 / 60))


def test_weights_count_in_the_rates():
    X, y = make_table(a=(500, 1000), b=(500, 1000))
    result = audit(X, y, **BY_GROUP, sample_weight=np.where((X.group == "b") & (y == 0), 3, 1))
    assert (result.verdict, result.worst_pair.estimate) == ("not met", pytest.approx(0.5))


def test_duplicate_records_do_not_narrow_the_interval():
    X = pd.DataFrame(np.random.default_rng(0).integers(5, size=(200, 8))).add_prefix("answer")
    X["group"], y = make_table(a=(45, 100), b=(50, 100))[0].group, make_table(a=(45, 100), b=(50, 100))[1]
    once, duplicated = audit(X, y, **BY_GROUP), audit(pd.concat([X] * 5), np.tile(y, 5), **BY_GROUP)
    assert duplicated.worst_pair.low == pytest.approx(once.worst_pair.low)


def test_mixed_types_and_unnested_range_raise():
    with pytest.raises(ValueError, match=r"\b1\b.*'1'"):
        audit(pd.DataFrame({"group": [1, "1", 2, 2] * 20}), [0, 1] * 40, **BY_GROUP)
    ages = [{"feature": "age", "reference_group": [25, 60]}]
    with pytest.raises(ValueError, match=r"\[\[25, 60\]\]"):
        audit(
            pd.DataFrame({"age": range(18, 78)}), [0, 1] * 30, favorable_labels=[1], protected_attributes=ages
        )


def test_unknown_values_are_counted_and_not_compared():
    X, y = make_table(a=(50, 100), b=(50, 100), gone=(0, 300))
    attributes = [{"feature": "group", "reference_group": ["a"]}]
    result = audit(X.replace("gone", None), y, favorable_labels=[1], protected_attributes=attributes)
    assert (result.unknown, result.worst_pair.estimate) == ({"group": 300}, 1)


def test_ratio_is_undefined_without_favorable_decisions():
    X, y = make_table(a=(50, 100), b=(50, 100))
    result = audit(X, y, 0 * y, **BY_GROUP)
    assert result.verdict == "inconclusive"
    assert "0 of 200" in repr(result)
    assert json.loads(json.dumps(result.to_dict(), allow_nan=False))["worst_pair"]["estimate"] is None


def test_html_escapes_group_names():
    page = audit(*make_table(**{"<script>": (10, 100), "b": (50, 100)}), **BY_GROUP)._repr_html_()
    assert "<table" in page
    assert "&lt;script&gt;" in page
    assert "<script>" not in page


def test_continuous_attribute_requires_a_reference_group():
    with pytest.raises(ValueError, match="reference_group"):
        audit(pd.DataFrame({"group": np.arange(5000.0)}), np.arange(5000) % 2, **BY_GROUP)


def test_group_without_positives_has_no_true_positive_rate():
    X, y = make_table(a=(500, 1000), b=(500, 1000), c=(0, 70))
    result = audit(X, y, y, **BY_GROUP, constraint="equal_opportunity")
    assert result.verdict == "inconclusive"
    assert re.search(r"group=c.*true positive rate.*\b70\b", result.summary())
