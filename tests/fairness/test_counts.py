"""The counts behind every rate, against plain loops, Fairlearn and simulation."""

import numpy as np
import pandas as pd
import pytest
from fairlearn.metrics import (
    demographic_parity_ratio,
    equal_opportunity_difference,
    equalized_odds_difference,
)
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest, hypergeom

from lale_orbis.fairness.comparisons import REGRESSION, WEIGHTED
from lale_orbis.fairness.counts import Population
from lale_orbis.fairness.goal import Goal
from lale_orbis.fairness.inference import compute_wilson_interval, compute_z_score
from lale_orbis.fairness.verdict import compute_verdict, is_better_than_chance
from lale_orbis.groups import Groups

ATTRIBUTES = [{"feature": "g"}]
ESTIMATED_ATTRIBUTES = [{"feature": "g", "probabilities": {"a": "p_a", "b": "p_b"}}]
ROWS = st.lists(
    st.tuples(
        st.sampled_from("abc"), st.sampled_from("xy"), st.integers(0, 2), st.booleans(), st.integers(1, 4)
    ),
    min_size=1,
    max_size=40,
).map(lambda rows: pd.DataFrame(rows, columns=["g", "h", "outcome", "selected", "weight"]))


def count_selections(rows, attributes=ATTRIBUTES, weights=None, people=None):
    outcomes = rows.outcome.to_numpy()
    population = Population.from_outcomes(
        Groups.of(rows, attributes), outcomes == 1, outcomes < 2, weights, people
    )
    return population.count_selected(rows.selected.to_numpy())


def assert_equal_results(results, expected_results):
    for result, expected in zip(results, expected_results, strict=True):
        assert (result.estimate, result.low, result.high) == pytest.approx(
            (expected.estimate, expected.low, expected.high)
        )


def simulate_rows(row_count, seed=0):
    rng = np.random.default_rng(seed)
    group = rng.integers(3, size=row_count)
    outcome = rng.integers(2, size=row_count)
    is_selected = rng.random(row_count) < 0.2 + 0.1 * group + 0.3 * outcome
    columns = {
        "g": group,
        "outcome": outcome,
        "selected": is_selected,
        "weight": rng.uniform(0.2, 3, row_count),
    }
    return pd.DataFrame(columns)


@given(ROWS)
def test_integer_weights_equal_repeated_rows(rows):
    weighted = count_selections(rows, weights=rows.weight.to_numpy(float))
    repeated = count_selections(rows.loc[rows.index.repeat(rows.weight)])
    assert weighted.selected.tolist() == repeated.selected.tolist()
    assert weighted.counts.weight.tolist() == repeated.counts.weight.tolist()
    assert weighted.selected.sum() == rows.weight[rows.selected].sum()


@given(ROWS, ROWS)
def test_merged_counts_equal_the_counts_of_the_concatenated_table(first, second):
    attributes = [{"feature": "g"}, {"feature": "h"}]

    def count_weighted(rows):
        return count_selections(rows, attributes, rows.weight.to_numpy(float))

    def tabulate_by_group(selection_counts):
        counts = selection_counts.counts
        arrays = [
            selection_counts.selected,
            selection_counts.squared_weights,
            selection_counts.rows,
            counts.rows,
            counts.weight,
            counts.squared_weights,
        ]
        return dict(zip(counts.groups.names, np.column_stack([*arrays, counts.people]).tolist(), strict=True))

    assert tabulate_by_group(count_weighted(first).merge_counts(count_weighted(second))) == tabulate_by_group(
        count_weighted(pd.concat([first, second]))
    )


@given(ROWS, st.booleans())
def test_vector_matrix_and_threshold_counting_agree(rows, is_weighted):
    outcomes, weights = rows.outcome.to_numpy(), rows.weight.to_numpy(float) if is_weighted else None
    population = Population.from_outcomes(Groups.of(rows, ATTRIBUTES), outcomes == 1, outcomes < 2, weights)
    bin_indices = np.arange(len(rows)) % 4
    decisions = bin_indices[:, None] > np.arange(3)
    expected = [population.count_selected(column).selected.tolist() for column in decisions.T]
    assert population.count_selected(decisions).selected.tolist() == expected
    assert population.count_by_threshold(bin_indices, 3).selected.tolist() == expected


@pytest.mark.parametrize(
    ("constraint", "oracle"),
    [
        ("disparate_impact", demographic_parity_ratio),
        ("equal_opportunity", equal_opportunity_difference),
        ("equalized_odds", equalized_odds_difference),
    ],
)
def test_weighted_estimates_match_fairlearn_at_any_weight_scale(constraint, oracle):
    rows, goal = simulate_rows(900), Goal.from_parameters({"constraint": constraint})
    small, large = (
        compute_verdict(goal, count_selections(rows, weights=rows.weight.to_numpy() * scale))
        for scale in (1e-3, 1e6)
    )
    expected = oracle(rows.outcome, rows.selected * 1, sensitive_features=rows.g, sample_weight=rows.weight)
    assert small.find_worst_result(small.guarded_results).estimate == pytest.approx(expected)
    assert_equal_results(small.results, large.results)


def test_repeated_rows_of_a_person_count_as_one_observation():
    rows = simulate_rows(300)
    repeated_counts = count_selections(rows.loc[rows.index.repeat(3)], people=np.arange(300).repeat(3))
    once, repeated = (
        compute_verdict(Goal.from_parameters(), selection_counts).deciding_result
        for selection_counts in (count_selections(rows), repeated_counts)
    )
    assert (repeated.low, repeated.high) == pytest.approx((once.low, once.high))
    assert repeated_counts.counts.people == pytest.approx(rows.g.value_counts().sort_index().to_numpy())


@pytest.mark.parametrize("selected_count", [0, 1, 12, 30])
def test_wilson_interval_matches_scipy(selected_count):
    rates = compute_wilson_interval(selected_count / 30, 30, compute_z_score(0.975))
    assert (rates.low, rates.high) == pytest.approx(
        binomtest(selected_count, 30).proportion_ci(method="wilson")
    )


@given(st.tuples(*[st.integers(1, 40)] * 4), st.sampled_from([0.0005, 0.025]))
def test_chance_test_is_a_one_sided_fisher_test(cells, significance_level):
    rows = pd.DataFrame({"g": "a", "outcome": [1, 1, 0, 0], "selected": [True, False, True, False]})
    true_positives, false_negatives, false_positives, _ = cells
    p_value = hypergeom.sf(
        true_positives - 1, sum(cells), true_positives + false_negatives, true_positives + false_positives
    )
    assert is_better_than_chance(
        count_selections(rows.loc[rows.index.repeat(cells)]), significance_level
    ) == (p_value < significance_level)


def test_weighted_ratio_bound_has_nominal_coverage():
    rng, goal, is_missed = np.random.default_rng(0), Goal.from_parameters({"confidence": 0.95}), []
    for _ in range(300):
        group, weights = rng.integers(2, size=600), rng.choice([1.0, 9.0], 600, p=[0.8, 0.2])
        probability = np.where(weights > 1, 0.5, 0.2) * np.where(group, 0.7, 1)
        rows = pd.DataFrame({"g": group, "outcome": 0, "selected": rng.random(600) < probability})
        is_missed.append(
            compute_verdict(goal, count_selections(rows, weights=weights)).deciding_result.low > 0.7
        )
    assert 0.01 < np.mean(is_missed) < 0.08


def simulate_estimated_groups(rng, row_count):
    """Calibrated probabilities of membership, and decisions that follow the true group."""
    p_a = rng.beta(1, 1, row_count)
    is_selected = rng.random(row_count) < np.where(rng.random(row_count) < p_a, 0.6, 0.3)
    return pd.DataFrame({"p_a": p_a, "p_b": 1 - p_a, "outcome": 0, "selected": is_selected})


def test_estimators_equal_the_weighted_mean_and_least_squares():
    rows = simulate_estimated_groups(np.random.default_rng(0), 20_000)
    verdict = compute_verdict(Goal.from_parameters(), count_selections(rows, ESTIMATED_ATTRIBUTES))
    rates = {
        comparison.estimator: comparison.compute_rates(verdict.selection_counts)[0]
        for comparison in verdict.comparisons
    }
    probabilities = rows[["p_a", "p_b"]].to_numpy()
    assert rates[WEIGHTED] == pytest.approx(
        rows.selected.to_numpy() @ probabilities / probabilities.sum(axis=0)
    )
    assert rates[REGRESSION] == pytest.approx(np.linalg.lstsq(probabilities, rows.selected * 1.0)[0])
    assert rates[REGRESSION] == pytest.approx([0.6, 0.3], abs=0.02)
    # The weighted estimate, 0.8, hides a true ratio of 0.5.
    assert verdict.status != "met"


def test_estimated_rates_have_the_reported_variance_and_correlation():
    rng = np.random.default_rng(0)
    rows = simulate_estimated_groups(rng, 500)
    population = Population.from_outcomes(Groups.of(rows, ESTIMATED_ATTRIBUTES), np.zeros(500, dtype=bool))
    selection_counts = population.count_selected(rng.random((500, 3000)) < 0.5)
    for comparison in compute_verdict(Goal.from_parameters(), selection_counts[0]).comparisons:
        rates, effective_rows = comparison.compute_rates(selection_counts)
        assert rates.var(axis=0) == pytest.approx(0.25 / effective_rows[0], rel=0.1)
        correlation = comparison.compute_correlation(np.array([0]), np.array([1]))
        assert np.corrcoef(rates.T)[0, 1] == pytest.approx(correlation[0], abs=0.05)


def test_counts_of_estimated_groups_can_be_merged():
    rows = simulate_estimated_groups(np.random.default_rng(1), 400)
    merged = count_selections(rows[:150], ESTIMATED_ATTRIBUTES).merge_counts(
        count_selections(rows[150:], ESTIMATED_ATTRIBUTES)
    )
    merged_results, expected_results = (
        compute_verdict(Goal.from_parameters(), selection_counts).results
        for selection_counts in (merged, count_selections(rows, ESTIMATED_ATTRIBUTES))
    )
    assert_equal_results(merged_results, expected_results)
