"""The rows that make a verdict conclusive, checked on tables that have those rows."""

import numpy as np
import pandas as pd
import pytest

from lale_orbis.fairness.counts import Population
from lale_orbis.fairness.goal import Goal
from lale_orbis.fairness.verdict import compute_verdict
from lale_orbis.groups import Groups


def evaluate_cells(cells, rows_per_person=1):
    """`cells` has a row for each group, with its attributes, `rate` and `person_count`."""
    table = cells.loc[cells.index.repeat(cells.person_count)]
    decisions = table.groupby(level=0).cumcount() < (table.rate * table.person_count).round()
    people = np.arange(len(table)).repeat(rows_per_person)
    table, decisions = table.iloc[people].reset_index(drop=True), decisions.to_numpy()[people]
    attributes = [{"feature": name} for name in cells.columns.drop(["rate", "person_count"])]
    population = Population.from_outcomes(Groups.of(table, attributes), decisions, people=people)
    return compute_verdict(Goal.from_parameters(), population.count_selected(decisions))


def test_additional_rows_make_overlapping_groups_conclusive():
    rng, statuses = np.random.default_rng(0), []
    for _ in range(50):
        cells = pd.MultiIndex.from_product([range(2), range(2)], names=["a", "b"]).to_frame(index=False)
        cells["person_count"] = rng.choice([20, 40, 100, 400], len(cells))
        cells["rate"] = rng.choice([0.5, 0.55, 0.6], len(cells))
        verdict = evaluate_cells(cells)
        if verdict.status != "inconclusive" or verdict.sample_size.cause == "at_threshold":
            continue
        growth = np.ones(len(cells))
        for name, row_count in verdict.rows_needed.items():
            is_member = cells.eval(name.replace("=", "==").replace(",", " and"))
            growth = np.maximum(growth, is_member * (1 + row_count / cells.person_count[is_member].sum()))
        person_counts = np.ceil(cells.person_count * growth).astype(int)
        statuses.append(evaluate_cells(cells.assign(person_count=person_counts)).status)
    assert len(statuses) > 30 and "inconclusive" not in statuses


def test_repeated_rows_need_new_persons():
    cells = pd.DataFrame({"g": ["a", "b"], "rate": [0.5, 0.45], "person_count": [1000, 100]})
    once, repeated = (evaluate_cells(cells, count).sample_size for count in (1, 10))
    assert (once.cause, repeated.cause) == ("too_few_rows", "too_few_persons")
    assert repeated.people == once.rows
    assert repeated.rows == {name: 10 * count for name, count in once.rows.items()}


@pytest.mark.parametrize(
    ("counts", "expected"),
    [
        ({"a": (400, 1000), "b": (500, 1000)}, "at_threshold"),
        ({"a": (400, 1000), "b": (2, 3)}, "no_estimate"),
        ({"a": (50, 100), "b": (45, 100), "failure_reason": "No signal."}, "failure"),
    ],
)
def test_cause_is_given_if_no_row_count_suffices(make_verdict, counts, expected):
    verdict = make_verdict(**counts)
    assert (verdict.sample_size.cause, verdict.rows_needed) == (expected, {})
    assert verdict.list_limitations().count(verdict.sample_size.explanation) == 1


def test_disagreeing_estimators_are_the_cause():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"a": rng.random(20_000)}).eval("b = 1 - a")
    decisions = rng.random(20_000) < np.where(rng.random(20_000) < frame.a, 0.39, 0.6)
    groups = Groups.of(frame, [{"feature": "g", "probabilities": {"A": "a", "B": "b"}}])
    counts = Population.from_outcomes(groups, decisions).count_selected(decisions)
    assert compute_verdict(Goal.from_parameters(), counts).sample_size.cause == "estimators_disagree"
