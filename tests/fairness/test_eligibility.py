"""Eligibility rules in the verdict, against pandas and a linear program."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy.optimize import linprog

from lale_orbis.fairness.counts import Population
from lale_orbis.fairness.eligibility import ALL_RULES, build_rule_table, explain_rules
from lale_orbis.fairness.goal import Goal
from lale_orbis.fairness.validation import pool_verdict
from lale_orbis.groups import Groups

RULES = ["first rule", "second rule"]


def simulate_population(first_rates, second_rates=(0.95, 0.95), one_sided=False, row_count=40_000):
    """Each rule has a pass rate for group 0 and one for group 1, the reference group."""
    rng = np.random.default_rng(0)
    codes = rng.integers(2, size=row_count)
    attribute = {"feature": "g", "reference_group": [1], "one_sided": one_sided}
    groups = Groups.of(pd.DataFrame({"g": codes}), [attribute])
    failures = rng.random((row_count, 2)) > np.transpose([first_rates, second_rates])[codes]
    return replace(Population.from_outcomes(groups, rng.random(row_count) < 0.5), rule_failures=failures)


def explain_population(population, **parameters):
    return explain_rules(Goal.from_parameters(parameters), population, RULES, min_performance=0.6)


@pytest.mark.parametrize("constraint", ["disparate_impact", "equalized_odds"])
def test_table_has_each_impact_ratio(constraint):
    population = simulate_population((0.5, 0.9), (0.9, 0.8))
    passes = pd.DataFrame(~population.rule_failures, columns=RULES)
    passes[ALL_RULES] = passes.all(axis=1)
    rates = passes.groupby(population.groups.codes).mean()
    table = build_rule_table(Goal.from_parameters({"constraint": constraint}), population, RULES)
    assert table.rule.tolist() == passes.columns.tolist()
    assert table.impact_ratio.tolist() == pytest.approx((rates.min() / rates.max()).tolist())
    assert table.pass_rate.tolist() == pytest.approx(passes.mean().tolist())
    assert table.lowest.tolist() == ["g=0", "g=1", "g=0"]


@pytest.mark.parametrize("constraint", ["disparate_impact", "equal_opportunity"])
@pytest.mark.parametrize(
    ("first_rates", "second_rates", "expected"),
    [
        ((0.9, 0.9), (0.95, 0.95), []),
        ((0.5, 0.9), (0.95, 0.95), RULES[:1]),
        ((0.95, 0.95), (0.9, 0.5), RULES[1:]),
    ],
)
def test_only_the_rules_that_miss_the_requirement_are_named(constraint, first_rates, second_rates, expected):
    note = explain_population(simulate_population(first_rates, second_rates), constraint=constraint)
    assert [rule for rule in RULES if rule in note] == expected
    assert "unreachable" not in note


def test_rules_that_miss_only_together_are_all_named():
    note = explain_population(simulate_population((0.85, 1), (0.85, 1)))
    assert all(rule in note for rule in RULES)


def test_one_sided_reference_group_may_fail_a_rule_more_often():
    assert not explain_population(simulate_population((0.9, 0.01), one_sided=True))


@pytest.mark.parametrize("has_row_costs", [False, True])
def test_group_with_almost_no_eligible_rows_is_unreachable(has_row_costs):
    costs = np.random.default_rng(1).uniform(1, 10, (40_000, 2)) if has_row_costs else None
    population = replace(simulate_population((0.01, 0.9)), costs=costs)
    note = explain_rules(Goal.from_parameters({}, has_row_costs), population, RULES, min_performance=0.6)
    assert "unreachable" in note and RULES[0] in note and RULES[1] not in note


def test_selection_rate_is_unreachable_beyond_the_linear_program():
    population = simulate_population((0.3, 0.9), (1, 1))
    eligible = pd.Series(population.is_eligible).groupby(population.groups.codes)
    shares, bounds = eligible.size() / len(population), [(0, rate) for rate in eligible.mean()]
    max_rate = -linprog(-shares, A_ub=[[-1, 0.8], [0.8, -1]], b_ub=[0, 0], bounds=bounds).fun
    # A selection rate is met from 90% of its value.
    notes = [explain_population(population, selection_rate=max_rate / 0.9 * factor) for factor in (1, 1.05)]
    assert ["unreachable" in note for note in notes] == [False, True]


def test_note_survives_pooling_and_is_omitted_from_a_met_verdict(make_verdict):
    fair = replace(make_verdict(a=(1500, 3000), b=(1380, 3000)), rule_note="Rule note.")
    assert "Rule note." not in fair.list_limitations()
    for selected_count in 385, 320:
        held_out = make_verdict(a=(500, 1000), b=(selected_count, 1000)).selection_counts
        assert "Rule note." in pool_verdict(fair, held_out).with_confidence(0.99).list_limitations()
