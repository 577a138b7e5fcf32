import numpy as np
import pandas as pd
import pytest

from lale_orbis import datasets
from lale_orbis.checks import find_giveaways
from lale_orbis.groups import Groups

RACES = {"White": 0.7, "Black": 0.15, "Asian": 0.1, "Native": 0.035, "Islander": 0.015}
SIZES = [1000, 3000, 40_000]


def find_stable_leaks(frame, *protected):
    """Return the leaking columns, and assert that a sample of 75% of the rows has the same ones."""
    entries = [{"feature": entry} if isinstance(entry, str) else entry for entry in protected]
    subset = frame.sample(frac=0.75, random_state=0)
    result, subset_result = (find_giveaways(rows, Groups.of(rows, entries)) for rows in (frame, subset))
    assert result == subset_result
    return result


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.mark.parametrize("row_count", SIZES)
def test_recodings_of_sex_leak_but_proxies_do_not(row_count, rng):
    male, married = rng.random(row_count) < 0.6, rng.random(row_count) < 0.45
    sex, is_corrupted = pd.Series(np.where(male, "M", "F")), rng.random(row_count) < 0.03
    leaks = {
        "code": male * 1,
        "is_female": ~male,
        "flipped": male ^ is_corrupted,
        "blanks": sex.mask(is_corrupted),
        "typos": sex.mask(is_corrupted, pd.Series(range(row_count)).astype(str)),
        "combined": sex + np.where(married, ", married", ", single"),
        "combined_code": male + 2 * rng.integers(8, size=row_count),
        "title": np.select([is_corrupted, male, married], ["Dr", "Mr", "Mrs"], "Miss"),
        "only_for_men": np.where(male, rng.normal(size=row_count), np.nan),
        "jittered": male + rng.normal(0, 0.05, row_count),
    }
    proxies = {
        "relationship": np.select([married & male, married], ["Husband", "Wife"], "Single"),
        "is_husband": married & male,
        "is_wife": married & ~male,
        "height": rng.normal(165 + 14 * male, 7).round(),
        "unique_text": np.arange(row_count).astype(str),
        "unique_number": rng.random(row_count),
    }
    frame = pd.DataFrame({"sex": sex, **leaks, **proxies})
    assert find_stable_leaks(frame, "sex") == dict.fromkeys(leaks, "sex")


@pytest.mark.parametrize("row_count", SIZES[1:])
def test_one_hot_race_columns_leak(row_count, rng):
    race = pd.Series(rng.choice(list(RACES), row_count, p=list(RACES.values())))
    flags = pd.get_dummies(race, dtype=int)
    frame = flags.assign(race=race, rare=rng.random(row_count) < 0.02, score=rng.normal(size=row_count))
    for protected in {"feature": "race"}, {"feature": "race", "reference_group": ["White"]}:
        assert find_stable_leaks(frame, protected) == dict.fromkeys(flags, "race")
    others = [*flags.columns.drop("White"), "race"]
    assert find_stable_leaks(frame, {"feature": "White", "reference_group": [1]}) == dict.fromkeys(
        others, "White"
    )


@pytest.mark.parametrize("row_count", SIZES)
@pytest.mark.parametrize("protected", ["age from 25", "age 25 to 60", "age", "band"])
def test_birth_dates_ages_and_bands_leak_each_other(row_count, protected, rng):
    years = rng.uniform(18, 75, row_count)
    applied = pd.Timestamp("2022-01-01") + pd.to_timedelta(rng.integers(730, size=row_count), "D")
    born = applied - pd.to_timedelta((years * 365.25).astype(int), "D")
    ages = {
        "age": years.astype(int),
        "band": pd.cut(years, [0, 30, 40, 50, 60, 99]).astype(str),
        "exact": years,
        "born": born,
        "year": born.year,
        "year_with_errors": np.where(rng.random(row_count) < 0.03, 1900, born.year),
    }
    frame = pd.DataFrame(ages).assign(applied=applied, credit=(years - 18) * rng.beta(4, 2, row_count))
    entry = {
        "age from 25": {"feature": "age", "reference_group": [[25, 200]]},
        "age 25 to 60": {"feature": "age", "reference_group": [[25, 60]]},
    }.get(protected, {"feature": protected})
    assert set(find_stable_leaks(frame, entry)) == set(ages) - {entry["feature"]}


@pytest.mark.parametrize("row_count", SIZES)
@pytest.mark.parametrize("code_count", [8, 40, 500])
def test_segregated_postal_code_does_not_leak(row_count, code_count, rng):
    code = rng.integers(code_count, size=row_count)
    fraction = 1 / (1 + np.exp(1 - np.linspace(-4.5, 4.5, code_count)))  # an AUC of about 0.92
    frame = pd.DataFrame(
        {"minority": rng.random(row_count) < fraction[code], "number": code, "text": code.astype(str)}
    )
    assert find_stable_leaks(frame, "minority") == {}


def test_dominant_group_causes_no_false_positives(rng):
    small = rng.random(3000) < 0.02
    frame = pd.DataFrame(rng.random((3000, 30)) < 0.02).assign(group=small, constant=1, empty=np.nan)
    frame["district"] = np.where(
        small, 0, rng.integers(12, size=3000)
    )  # District 0 also has many other rows.
    assert find_stable_leaks(frame.assign(copy=small), "group") == {"copy": "group"}


@pytest.mark.parametrize(("person_count", "rows_per_person"), [(400, 5), (100, 20)])
def test_repeated_person_values_do_not_leak(person_count, rows_per_person):
    X, _, info = datasets.make_loans(person_count)
    assert find_stable_leaks(pd.concat([X] * rows_per_person), *info["protected_attributes"]) == {}


@pytest.mark.parametrize("row_count", [100, 300, 3000])
def test_proxies_in_loans_do_not_leak(row_count):
    for seed in range(5):
        X, _, info = datasets.make_loans(row_count, random_state=seed)
        assert find_stable_leaks(X, *info["protected_attributes"], "ethnicity") == {}
        assert find_stable_leaks(X, "age") == {}


def test_tiny_group_survives_sampling(rng):
    group = np.where(np.arange(200_000) % 5000 == 0, 2, rng.integers(2, size=200_000))
    assert find_stable_leaks(pd.DataFrame({"group": group, "tiny": group == 2}), "group") == {"tiny": "group"}
