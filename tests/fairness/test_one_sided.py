"""One-sided attributes, against a brute-force enumeration of the pairs of groups."""

from itertools import permutations

import numpy as np
import pandas as pd
import pytest

from lale_orbis.decisions.evaluator import CandidateEvaluator
from lale_orbis.fairness.counts import Population
from lale_orbis.fairness.disparity import compute_finite_impact
from lale_orbis.fairness.goal import Goal
from lale_orbis.fairness.results import compare_within_strata
from lale_orbis.fairness.validation import pool_verdict
from lale_orbis.fairness.verdict import compute_verdict
from lale_orbis.groups import Groups

AGE = {"feature": "age", "reference_group": ["young"], "one_sided": True}
SEX = {"feature": "sex", "reference_group": ["m"]}
RATE_OUTCOMES = {"favorable_rate": [0, 1], "true_positive_rate": [1], "false_positive_rate": [0]}


def simulate_table(rates, row_count=6000, seed=0):
    """`rates` maps each age to its favorable rate."""
    rng = np.random.default_rng(seed)
    columns = {"age": list(rates), "sex": ["f", "m"], "outcome": [0, 1]}
    table = pd.DataFrame({name: rng.choice(values, row_count) for name, values in columns.items()})
    return table.assign(decision=rng.random(row_count) < table.age.map(rates))


def count_selected(table, attributes):
    population = Population.from_outcomes(Groups.of(table, attributes), table.outcome.to_numpy() == 1)
    return population, population.count_selected(table.decision.to_numpy())


def evaluate_table(table, attributes, **parameters):
    return compute_verdict(Goal.from_parameters(parameters), count_selected(table, attributes)[1])


@pytest.mark.parametrize("constraint", ["disparate_impact", "equal_opportunity", "equalized_odds"])
@pytest.mark.parametrize("references", [{"age": "young"}, {"age": "young", "sex": "m"}])
@pytest.mark.parametrize("seed", range(3))
def test_worst_pair_matches_brute_force(constraint, references, seed):
    table = simulate_table(dict.fromkeys(["young", "middle", "old"], 0))
    rng, cells = np.random.default_rng(seed), table.groupby(["age", "sex"]).ngroup()
    table["decision"] = rng.random(len(table)) < rng.uniform(0.2, 0.9, 6)[cells]
    attributes = [AGE, SEX | {"one_sided": "sex" in references}]
    corner = table[(table.age == "young") == (table.sex == "m")].replace({"age": {"middle": "old"}})
    partitions = {
        "age": (table, ["age"]),
        "sex": (table, ["sex"]),
        "age by sex": (table, ["age", "sex"]),
        "age and sex (corner)": (corner, ["age", "sex"]),
    }
    verdict = evaluate_table(table, attributes, constraint=constraint)
    guarded_fairness = []
    for result in verdict.results:
        rows, columns = partitions[result.comparison]
        rows = rows[rows.outcome.isin(RATE_OUTCOMES[result.rate])]
        sides = rows.groupby(columns, as_index=False).decision.mean().to_dict("records")
        values = [
            low["decision"] / high["decision"]
            if constraint == "disparate_impact"
            else 1 + low["decision"] - high["decision"]
            for low, high in permutations(sides, 2)
            if not any(low.get(name) == value != high.get(name) for name, value in references.items())
        ]
        assert verdict.goal.constraint.to_fairness(result.estimate) == pytest.approx(min(1, *values))
        assert 0 <= result.low <= result.estimate <= result.high <= 1
        guarded_fairness += values * result.guarded

    population, _ = count_selected(table, attributes)
    candidates = population.count_selected(table[["decision"]].to_numpy())
    measures = CandidateEvaluator(verdict.goal, population).measure_candidates(candidates)
    assert measures["fairness"] == pytest.approx([min(1, *guarded_fairness)])
    assert measures["is_violated"] == [verdict.status == "not met"]


@pytest.mark.parametrize("constraint", ["disparate_impact", "equalized_odds"])
@pytest.mark.parametrize("reference_rate", [0, 0.3])
def test_reference_group_with_lower_rate_gives_parity(constraint, reference_rate):
    table = simulate_table({"young": reference_rate, "old": 0.8})
    verdict = evaluate_table(table, [AGE], constraint=constraint)
    result, parity = verdict.deciding_result, verdict.goal.constraint.to_measure(1)
    assert (verdict.status, result.lowest, result.highest) == ("met", "age=old", "age=young")
    assert (result.estimate, result.low, result.high) == (parity,) * 3
    assert compute_finite_impact(verdict.selection_counts) == 1
    assert pool_verdict(verdict, verdict.selection_counts, is_next_period=False).status == "met"
    population, counts = count_selected(table, [AGE])
    halves = np.array_split(np.arange(len(table)), 2)
    strata = [population.take(rows).count_selected(table.decision.to_numpy()[rows]) for rows in halves]
    stratified = compare_within_strata(verdict.goal, counts, strata, "segment", violations_only=False)
    assert {(result.estimate, result.verdict) for result in stratified} == {(parity, "met")}
    assert evaluate_table(table, [AGE | {"one_sided": False}], constraint=constraint).status == "not met"


@pytest.mark.parametrize(
    "rates",
    [{"young": 0.8, "old": 0.4}, {"young": 0.2, "old": 0.4, "middle": 0.8}],
    ids=["reference", "peer"],
)
def test_monitored_group_with_lower_rate_is_a_violation(rates):
    verdict = evaluate_table(simulate_table(rates), [AGE])
    assert (verdict.status, verdict.deciding_result.lowest) == ("not met", "age=old")


def test_benchmark_is_the_highest_compared_side():
    verdict = evaluate_table(simulate_table({"young": 0.2, "old": 0.4, "middle": 0.8}), [AGE])
    (comparison,) = verdict.comparisons
    sides = np.array(comparison.partition.sides)
    benchmarks = comparison.find_benchmarks(comparison.compute_rates(verdict.selection_counts)[0])
    expected = {"age=young": "age=young", "age=old": "age=middle", "age=middle": "age=middle"}
    assert dict(zip(sides, sides[benchmarks], strict=True)) == expected


def test_pool_of_small_groups_is_not_compared_across_the_exemption():
    table = simulate_table({"young": 0.3, "old": 0.9}, row_count=20_000)
    table["sex"] = np.where(table.index < 4000, (table.index % 20).astype(str), "m")
    verdict = evaluate_table(table, [AGE, {"feature": "sex"}])
    assert verdict.comparisons[-1].partition.has_pool
    assert verdict.results[-1].verdict == "met"


def test_estimated_groups_can_be_one_sided():
    table = simulate_table({"young": 0.3, "old": 0.8})
    table["p_young"] = np.where(table.age == "young", 0.95, 0.05)
    table["p_old"] = 1 - table.p_young
    table["p_m"] = np.where(table.sex == "m", 0.95, 0.05)
    table["p_f"] = 1 - table.p_m
    age = AGE | {"probabilities": {"young": "p_young", "old": "p_old"}}
    sex = {"feature": "sex", "probabilities": {"m": "p_m", "f": "p_f"}}
    assert evaluate_table(table, [age]).status == "met"
    assert evaluate_table(table, [age | {"reference_group": ["old"]}]).status == "not met"
    assert evaluate_table(table, [AGE, sex]).status == "met"
    with pytest.raises(ValueError, match=r"reference_group.*'other'"):
        evaluate_table(table, [age | {"reference_group": ["other"]}])


@pytest.mark.parametrize(
    ("attribute", "pattern"),
    [({"feature": "age", "one_sided": True}, "reference_group"), (AGE | {"one_sided": "no"}, "'no'")],
)
def test_invalid_one_sided_attribute_is_rejected(attribute, pattern):
    with pytest.raises(ValueError, match=f"one_sided.*{pattern}"):
        Groups.of(simulate_table({"young": 0.5, "old": 0.5}, row_count=20), [attribute])


@pytest.mark.parametrize("is_sex_one_sided", [False, True])
def test_combined_attribute_is_one_sided_only_if_all_are(is_sex_one_sided):
    table = simulate_table({"young": 0.5, "old": 0.5}, row_count=20)
    groups = Groups.of(table, [AGE, SEX | {"one_sided": is_sex_one_sided}]).combine_attributes("and")
    assert groups.attributes[0].is_one_sided == is_sex_one_sided
