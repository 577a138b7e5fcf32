import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from lale_orbis.checks import check_columns, find_person, is_measurement, screen_columns
from lale_orbis.groups import Groups


@pytest.fixture
def panel():
    """300 people with three rows each, and an outcome that is mostly constant for each person."""
    rng, people = np.random.default_rng(0), np.repeat(np.arange(300), 3)
    outcome = rng.integers(2, size=300)[people] ^ (rng.random(900) < 0.1)
    return people, rng.integers(2, size=300)[people], outcome, rng


@pytest.mark.parametrize("rows_per_person", [2, 12, 50])
def test_person_is_distinguished_from_branch_loan_and_comment(rows_per_person):
    rng, people = np.random.default_rng(0), np.repeat(np.arange(100), rows_per_person)
    row_count = len(people)
    sex, outcome = rng.integers(2, size=100)[people], rng.integers(2, size=row_count)
    comments = np.where(rng.random(row_count) < 0.08, "fine", np.arange(row_count).astype(str))
    frame = pd.DataFrame(
        {"loan_id": range(row_count), "branch_id": rng.integers(40, size=row_count), "note": comments}
    )
    assert find_person(frame, sex, outcome) is None
    for identifiers in people, rng.integers(10**7, size=100)[people], [f"C{person:04}" for person in people]:
        assert find_person(frame.assign(x=identifiers), sex, outcome) == "x"
        assert find_person(frame.assign(x=identifiers).astype(str), sex, outcome) == "x"


def test_exact_amount_identifies_person_and_stays_feature(panel):
    people, sex, outcome, rng = panel
    frame = pd.DataFrame(
        {"debt": rng.random(900).round(2), "income": rng.lognormal(11, 0.5, 300).round()[people]}
    )
    assert find_person(frame, sex, outcome) == "income"
    assert is_measurement(frame["income"], outcome)

    frame = frame.assign(x=people + 1000, email=[f"{person}@example.invalid" for person in people])
    assert find_person(frame, sex, outcome) == "x"
    info = {"favorable_labels": [1], "protected_attributes": [{"feature": "sex"}]}
    assert check_columns(frame.assign(sex=sex), outcome, **info).identifiers == ["x", "email"]


def test_identifiers_assigned_by_group_are_detected(panel):
    people, _, outcome, _ = panel
    assert find_person(pd.DataFrame({"x": people}), (people > 150) * 1, outcome) == "x"


def test_household_identifier_is_detected_across_groups(panel):
    people, sex, outcome, rng = panel
    frame = pd.DataFrame({"x": rng.integers(10**8, size=300)[people]})
    assert find_person(frame, rng.permutation(sex), rng.permutation(outcome)) == "x"


def test_shared_attributes_are_not_person_identifiers(panel):
    people, sex, outcome, rng = panel

    def detect_person(column, groups, outcomes):
        return find_person(pd.DataFrame({"x": column}), groups, outcomes)

    assert detect_person(rng.random(300)[people], sex, rng.permutation(outcome)) is None
    names = np.array(["".join(rng.choice(list("aeiklmnor"), 6)) for _ in range(300)])
    assert detect_person(names[people], sex, sex ^ (rng.random(900) < 0.15)) is None
    born = rng.integers(1950, 2005, 900)
    assert detect_person(born, (born > 1995) * 1, rng.random(900) < (born - 1950) / 55) is None
    assert (
        detect_person(10_000 + people, rng.permutation(sex), rng.random(900) < rng.random(300)[people])
        is None
    )
    assert detect_person(np.where(people < 25, 0, rng.random(300)[people]), sex, outcome) is None


@pytest.mark.skipif(not os.environ.get("LALE_ORBIS_DATA"), reason="LALE_ORBIS_DATA is not set")
@pytest.mark.parametrize("row_count", [101_766, 20_000])
def test_patient_identifier_is_detected_without_column_names(row_count):
    path = Path(os.environ["LALE_ORBIS_DATA"], "diabetes.csv.gz")
    table = pd.read_csv(path, usecols=[*range(22), 49], low_memory=False).sample(row_count, random_state=0)
    table.columns = range(table.shape[1])
    y = table.pop(22)
    checks = check_columns(table, y, favorable_labels=["NO"], protected_attributes=[{"feature": 3}])
    # With fewer rows, the absence of collisions in the encounter numbers is not significant.
    assert (checks.identifiers, checks.doubtful) == (([0, 1], []) if row_count > 50_000 else ([1], [0]))
    sex, outcome = pd.factorize(table.pop(3))[0], pd.factorize(y)[0]
    assert find_person(table.astype(str), sex, outcome) == 1
    assert find_person(table.drop(columns=1), sex, outcome) is None


def make_panel(row_counts, seed=0):
    """A person index, a group and an outcome for each row. The outcome is mostly constant for each person."""
    rng, person = np.random.default_rng(seed), np.repeat(np.arange(len(row_counts)), row_counts)
    sex, outcome = rng.integers(2, size=(2, len(row_counts)))[:, person]
    return person, sex, outcome ^ (rng.random(len(person)) < 0.2)


def encode_as_names(person):
    return (
        pd.Series(person * 7919 % 1009).astype(str).str.translate(str.maketrans("0123456789", "abcdefghij"))
    )


@pytest.mark.parametrize(
    "row_counts", [[3] * 300, [24] * 200, [150] * 40, [400] + [15] * 40, [900, 600] + [8] * 60]
)
@pytest.mark.parametrize("encode", [pd.Series, encode_as_names])
def test_person_is_detected_for_any_row_counts_and_order(row_counts, encode):
    person, sex, outcome = make_panel(row_counts)
    frame = pd.DataFrame({"x": encode(person)})
    for rows in np.arange(len(person)), np.lexsort([outcome, sex]):
        assert find_person(frame.take(rows), sex[rows], outcome[rows]) == "x"


def test_sequential_identifiers_in_sorted_file_are_detected():
    member = np.repeat(np.arange(140), 12)
    assert find_person(pd.DataFrame({"x": member}), member // 70, member % 70 // 35) == "x"


def test_repeating_identifier_is_detected_without_agreement():
    rng = np.random.default_rng(0)
    emails = [f"{index}@example.invalid" for index in rng.integers(3000, size=1000)]
    sex, outcome = rng.integers(2, size=(2, 1000))
    assert find_person(pd.DataFrame({"x": emails}), sex, outcome) == "x"
    dates = pd.Timestamp("2020") + pd.to_timedelta(rng.integers(3000, size=1000), "D")
    assert find_person(pd.DataFrame({"x": dates.strftime("%d/%m/%Y")}), sex, outcome) is None


@pytest.mark.parametrize("row_count", [1000, 30_000])
def test_ages_postal_codes_diagnoses_and_jobs_are_not_persons(row_count):
    rng = np.random.default_rng(0)
    age, postal_code, diagnosis, job = rng.integers([18, 0, 0, 0], [80, 300, 150, 30], (row_count, 4)).T
    sex = (rng.random(row_count) < rng.beta(1, 1, 30)[job]).astype(int)
    log_odds = (age - 50) / 20 + rng.normal(size=300)[postal_code] + rng.normal(size=30)[job]
    outcome = rng.logistic(size=row_count) < log_odds + rng.normal(size=150)[diagnosis]
    frame = pd.DataFrame(
        {"age": age, "born": 2025 - age, "zip": 10_000 + postal_code, "job": encode_as_names(job)}
    )
    frame["diagnosis"] = [f"E{code}" for code in diagnosis]
    for groups in sex, age // 40, age // 10:
        assert find_person(frame, groups, outcome) is None


def test_person_attributes_stay_features():
    person, sex, outcome = make_panel([20] * 40)
    weight = np.random.default_rng(3).permutation(np.arange(55, 110))[person]
    frame = pd.DataFrame({"sex": sex, "employee": person, "weight": weight})
    groups = Groups.of(frame, [{"feature": "sex"}])
    screening = screen_columns(frame, groups, outcome == 1)
    assert (screening.person.column, list(screening.excluded)) == ("employee", ["employee"])
    assert not screen_columns(
        frame.drop(columns="employee"), groups, outcome == 1, has_person_ids=True
    ).excluded


@pytest.mark.parametrize("zero_share", [0.3, 0.95])
def test_zero_inflated_amount_is_not_person(zero_share):
    rng = np.random.default_rng(0)
    index, is_zero = rng.integers(400 if zero_share < 0.5 else 40, size=3000), rng.random(3000) < zero_share
    sex, noise = rng.integers(2, size=(2, 3000))
    outcome = np.where(is_zero, noise, rng.integers(2, size=400)[index])
    assert find_person(pd.DataFrame({"loss": np.where(is_zero, 0, 1 + index)}), sex, outcome) is None


def test_birth_date_is_not_person_identifier(panel):
    people, _, outcome, _ = panel
    born = pd.Timestamp("1950") + pd.to_timedelta(people * 50, unit="D")
    assert find_person(pd.DataFrame({"born": born}), (people > 150) * 1, outcome) is None
