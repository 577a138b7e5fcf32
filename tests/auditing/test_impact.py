import itertools
import re

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from lale_orbis import audit, report

RACE = {"protected_attributes": [{"feature": "race", "reference_group": ["White"]}]}


def make_applicants(**groups):
    """Each group as (selected, person_count)."""
    X = pd.DataFrame(
        {"race": [name for name, (_, person_count) in groups.items() for _ in range(person_count)]}
    )
    return X, np.concatenate(
        [np.arange(person_count) < selected_count for selected_count, person_count in groups.values()]
    ).astype(int)


def test_figures_match_solasai():
    """As printed by solas-ai 0.6.0: adverse_impact_ratio, and standardized_mean_difference over 100."""
    X, hired = make_applicants(White=(600, 1500), Black=(140, 500), Asian=(111, 300), Other=(1, 12))
    row = np.arange(len(X))
    scores = row * 37 % 101 + 12.0 * hired - 5 * (X.race == "Black")

    def get_tables(**weights):
        result = audit(X, None, hired, **RACE, scores=scores, **weights)
        others = ["race=Black", "race=Asian", "race=Other"]
        return (table.set_index("group").loc[others] for table in (result.impact, result.scoring))

    def approximate(*values, tolerance=1e-9):
        return pytest.approx(list(values), abs=tolerance)

    impact, scoring = get_tables()
    assert impact.impact_ratio.tolist() == approximate(0.7, 0.925, 0.2083333333)
    assert impact.p_value.tolist() == approximate(0.0000019395, 0.3651306203, 0.0342930456)
    # SolasAI's shortfalls are 60, none where the ratio is met, and 3.8.
    assert impact.to_parity.tolist() == [60, 9, 4]
    assert scoring.above_median.tolist() == [225, 152, 6]
    assert scoring.impact_ratio.tolist() == approximate(0.877763329, 0.9882964889, 0.9752925878)
    assert scoring.mean_score.tolist() == approximate(48.45, 54.3266666667, 52.0833333333)
    assert scoring.smd.tolist() == approximate(-0.211444952152, -0.014479164007, -0.089668032652)
    impact, scoring = get_tables(sample_weight=1 + row % 3)
    assert impact.impact_ratio.tolist() == approximate(0.6981981982, 0.925, 0.3125)
    assert scoring.smd.tolist() == approximate(
        -0.222785138814, -0.013919510797, 0.142032632638, tolerance=1e-4
    )


@pytest.mark.parametrize(("selected_count", "person_count"), [(0, 6), (3, 11), (7, 8), (30, 100), (39, 100)])
def test_p_values_match_scipy(selected_count, person_count):
    X, hired = make_applicants(White=(400, 1000), Asian=(10, 50), Black=(selected_count, person_count))
    scores = np.random.default_rng(0).normal(hired, 1 + (X.race == "Black"))
    result = audit(X, None, hired, **RACE, scores=scores)
    table = [[selected_count, person_count - selected_count], [400, 600]]
    test = stats.fisher_exact if person_count < 12 else stats.chi2_contingency
    assert result.impact.set_index("group").p_value["race=Black"] == pytest.approx(test(table).pvalue)
    welch = stats.ttest_ind(scores[X.race == "Black"], scores[X.race == "White"], equal_var=False)
    assert result.scoring.set_index("group").smd_p_value["race=Black"] == pytest.approx(welch.pvalue)


def test_large_groups_do_not_need_the_exact_test(monkeypatch):
    """Importing scipy.stats would dominate a cold audit, even if only the highest group were tested."""
    monkeypatch.setattr("lale_orbis.fairness.inference.run_fisher_test", None)
    X, hired = make_applicants(White=(999, 1000), Black=(500, 1000))
    assert audit(X, None, hired, **RACE).impact.set_index("group").p_value["race=Black"] < 1e-9


@pytest.mark.parametrize(("selected_count", "person_count"), [(0, 77), (100, 500), (160, 500), (33, 131)])
def test_shortfall_is_the_minimum_count_that_closes_the_gap(selected_count, person_count):
    def audit_with_extra_selections(extra_count):
        X, hired = make_applicants(White=(400, 1000), Black=(selected_count + extra_count, person_count))
        return audit(X, None, hired, **RACE).impact.set_index("group").loc["race=Black"]

    for extra_count, ratio in (
        (audit_with_extra_selections(0).to_threshold, 0.8),
        (audit_with_extra_selections(0).to_parity, 1),
    ):
        assert audit_with_extra_selections(extra_count).impact_ratio >= ratio - 1e-9
        assert extra_count == 0 or audit_with_extra_selections(extra_count - 1).impact_ratio < ratio


def test_group_under_two_percent_is_not_the_benchmark():
    X, hired = make_applicants(White=(400, 1000), Black=(360, 1000), Other=(6, 8))
    assert audit(X, None, hired, **RACE).impact.impact_ratio.tolist() == pytest.approx([0.9, 1, 1.875])


def test_scores_alone_are_split_at_the_median_of_scored_rows():
    X, _ = make_applicants(White=(0, 400), Black=(0, 500))
    scores = np.concatenate([np.arange(400) + 200, np.arange(400), [np.nan] * 100])
    result = audit(X, scores=scores, **RACE)
    assert (result.verdict, result.scoring.scoring_rate.tolist()) == ("not met", [0.25, 0.75])
    assert re.search(r"above the median.*0\.333", result.summary())
    assert any(re.search(r"score.*\b100\b", note) for note in result.list_notes())


def test_estimated_groups_get_both_estimates_of_rates_and_means():
    rng = np.random.default_rng(0)
    probability = rng.beta(0.7, 0.7, 40_000)
    scores = rng.normal(rng.random(len(probability)) < probability)
    X = pd.DataFrame({"a": probability, "b": 1 - probability})
    attribute = {"feature": "race", "probabilities": {"A": "a", "B": "b"}}
    table = audit(X, scores=scores, protected_attributes=[attribute]).scoring.set_index(
        ["group", "estimator"]
    )
    assert table.smd["race=B", "regression"] == pytest.approx(-1 / 1.25**0.5, abs=0.04)
    assert table.smd["race=B", "regression"] < table.smd["race=B", "weighted"] < 0


@pytest.mark.parametrize(
    ("name", "values", "favorable"),
    [
        (None, [0, 1], 1),
        ("prediction", [False, True], True),
        ("passedScreen", ["N", "Y"], "Y"),
        ("status", ["Not selected", "Selected"], "Selected"),
        ("rejection", ["REJECTED", "hired"], "hired"),
        ("rejected", [0, 1], None),
        ("not_hired", [0, 1], None),
        ("predicted_default", ["no", "yes"], None),
        ("decision", [1, 2], None),
        ("decision", [-1, 1], None),
        ("decision", ["hired", "withdrew"], None),
    ],
)
def test_favorable_decision_is_inferred_only_if_unambiguous(name, values, favorable):
    X, hired = make_applicants(White=(40, 100), Black=(20, 100))
    decisions = pd.Series(np.array(values)[hired], name=name)
    if favorable is None:
        with pytest.raises(ValueError, match="favorable_labels"):
            audit(X, None, decisions, **RACE)
    else:
        result = audit(X, None, decisions, **RACE)
        assert result.assumed_favorable == [favorable] and repr(favorable) in result.list_notes()[0]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "y_pred.*y_true.*scores"),
        ({"y_true": [0, 1] * 50}, "favorable_labels"),
        ({"scores": ["a", "b"] * 50}, "scores.*'a', 'b'"),
        ({"scores": [1, np.inf] * 50}, "scores.*infinite"),
        ({"y_pred": [0, 1] * 50, "every": "month"}, "every.*by"),
        ({"y_pred": [0, 1] * 50, "every": "month", "by": ["x", "y"] * 50}, "every.*by.*'x', 'y'"),
        ({"y_pred": [0, 1] * 50, "every": "hour", "by": range(100)}, "every.*day, week.*'hour'"),
    ],
)
def test_invalid_argument_is_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        audit(make_applicants(White=(0, 50), Black=(0, 50))[0], **RACE, **arguments)


def test_subtracting_disclosed_groups_never_leaves_under_five_persons():
    sizes = {"White": (500, 500), "Black": (300, 300), "Pacific": (9, 3), "Native": (8, 7)}
    rows = [
        (race, sex)
        for race in sizes
        for sex, size in zip("FM", sizes[race], strict=True)
        for _ in range(size)
    ]
    X = pd.DataFrame(rows, columns=["race", "sex"])
    attributes = [{"feature": "race"}, {"feature": "sex"}]
    result = audit(X, None, np.arange(len(X)) % 2, protected_attributes=attributes)
    people = result.impact.set_index("group").people
    assert {"race=Pacific", "sex=M", "race=Black, sex=M"} <= set(people.index)
    for total, person_count in people[people.index.str.count("=") == 1].items():
        subgroups = people[[total in name.split(", ") and name != total for name in people.index]]
        for count in range(1, len(subgroups) + 1):
            assert not any(
                0 < person_count - sum(subset) < 5 for subset in itertools.combinations(subgroups, count)
            )
    assert result.disclosure.withheld and all(name in result.summary() for name in result.disclosure.withheld)
    assert "race=Pacific, sex=M" not in str(result.to_dict()) + repr(result)


def test_totals_do_not_reveal_a_tiny_group(tmp_path):
    X, hired = make_applicants(White=(401, 1000), Black=(300, 800), Other=(1, 3))
    X["sex"] = np.resize(["F", "M"], len(X))
    by_office = audit(X, None, hired, **RACE, by=np.arange(len(X)) % 3).to_dict()
    assert by_office["overall"]["favorable_rate"] == 0.39
    assert "favorable_rate" not in by_office["by"][0]
    unknown = X.assign(race=X.race.mask(X.index < 50))
    assert "favorable_rate" not in audit(unknown, None, hired, **RACE, by="race").monitoring.table
    both = audit(X, None, hired, protected_attributes=[{"feature": "race"}, {"feature": "sex"}])
    with pytest.warns(UserWarning, match="under five people"):
        report.write_audit_workbook(both, tmp_path / "tables.xlsx")
    with pytest.raises(FileExistsError):
        report.write_audit_workbook(both, tmp_path / "tables.xlsx")
