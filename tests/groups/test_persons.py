import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GroupKFold
from sklearn.neighbors import KNeighborsClassifier

from lale_orbis import (
    FairStratifiedKFold,
    OrbisSearch,
    ParityClassifier,
    audit,
    compare,
    fair_stratified_train_test_split,
)
from lale_orbis.groups.folds import make_stratified_folds

INFO = {"favorable_labels": [1], "protected_attributes": [{"feature": "sex", "reference_group": [1]}]}
SEARCH_OPTIONS = {"max_evals": 2, "n_jobs": 1, "random_state": 0}


@pytest.fixture(scope="module")
def visits():
    """Four equal rows for each person, with a random label that only memorization can predict."""
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.normal(size=(300, 3)), columns=list("abc")).assign(sex=rng.integers(2, size=300))
    people = np.repeat(np.arange(300), 4)
    return X.take(people).reset_index(drop=True), rng.integers(2, size=300)[people], people


def add_jitter(X):
    """Make all numbers distinct, so that neither duplicates nor an exact value reveal the persons."""
    return X.assign(**{name: X[name] + np.arange(len(X)) * 1e-6 for name in "abc"})


@given(st.lists(st.tuples(st.integers(0, 30), st.integers(0, 5)), min_size=1))
def test_folds_keep_persons_together(rows):
    people, strata = np.array([*rows, (31, 0), (32, 0)]).T
    folds = make_stratified_folds(strata, 3, np.random.default_rng(0), people)
    assert sorted(np.concatenate([test for _, test in folds])) == list(range(len(strata)))
    assert all(len(test) and set(people[train]).isdisjoint(people[test]) for train, test in folds)


def test_rare_outcome_is_in_every_fold():
    people, strata = np.repeat(np.arange(30), 2), np.zeros(60, dtype=int)
    strata[[1, 7, 13]] = 1
    assert [strata[test].sum() for _, test in make_stratified_folds(strata, 3, None, people)] == [1, 1, 1]


def test_split_detects_duplicates_and_keeps_them_together(visits):
    X, y, people = visits
    *_, train, test = fair_stratified_train_test_split(X, y, people, **INFO, random_state=0)
    assert set(train).isdisjoint(test) and len(test) == 300


def test_splitters_keep_persons_together_and_missing_ids_separate(visits):
    X, y, people = visits
    person_ids = pd.Series(people).where(people >= 100)
    *_, train, test = fair_stratified_train_test_split(
        X, y, person_ids, **INFO, people=person_ids, random_state=0
    )
    assert set(train.dropna()).isdisjoint(test.dropna())
    assert len(test) == pytest.approx(300, abs=40) and test.isna().sum() == pytest.approx(100, abs=30)
    for train, test in FairStratifiedKFold(**INFO).split(X, y, people):
        assert set(people[train]).isdisjoint(people[test])


@pytest.mark.filterwarnings("ignore::lale_orbis.FairnessWarning")
@pytest.mark.parametrize("options", [{}, {"cv": GroupKFold(3)}, {"screening_rows": 400}])
def test_search_score_is_not_inflated_by_memorized_persons(visits, options):
    X, y, people = visits
    search = OrbisSearch(
        KNeighborsClassifier(1), **INFO, **SEARCH_OPTIONS, repairs=["none"], threshold=0.1, **options
    )
    assert search.fit(X, y, people=people).best_.performance < 0.6 and not search.beats_chance_
    assert search.fit(X, y).best_.performance < 0.6  # Duplicates are detected.
    # Rows that differ slightly count as different persons, so memorization raises the score.
    jittered = add_jitter(X)
    assert search.set_params(cv=3).fit(jittered, y).best_.performance > 0.7 and search.beats_chance_


@pytest.mark.filterwarnings("ignore:No useful rule")
def test_parity_verdict_counts_persons(visits):
    X, _, people = visits
    X, people = X.loc[X.index.repeat(5)], people.repeat(5)
    X = add_jitter(X)
    model = ParityClassifier(LogisticRegression(), **INFO, threshold=0.9, random_state=0)
    assert model.fit(X, (X.a > 0) * 1).verdict_ == "met"
    assert model.fit(X, (X.a > 0) * 1, people=people).verdict_ == "inconclusive"


def test_comparison_score_is_not_inflated_by_memorized_persons(visits):
    X, y, people = visits
    settings = {
        "estimator": KNeighborsClassifier(1),
        "methods": ["search", "unmitigated"],
        "time_limit": None,
    }
    assert compare(X, y, **INFO, **SEARCH_OPTIONS, **settings, people=people).balanced_accuracy.max() < 0.6


def test_duplicate_rows_do_not_narrow_intervals(visits):
    X, y, people = visits
    decisions = (X.a > 0).to_numpy(int)
    original, duplicated = (
        audit(X[::4], y[::4], decisions[::4], **INFO),
        audit(X, y, decisions, **INFO, people=people),
    )
    pd.testing.assert_frame_equal(original.comparisons, duplicated.comparisons)
    assert duplicated.by_group.rate_low.tolist() == pytest.approx(original.by_group.rate_low.tolist())
    assert duplicated.overall["balanced_accuracy_low"] == pytest.approx(
        original.overall["balanced_accuracy_low"]
    )


def test_folds_that_split_persons_are_rejected(visits):
    X, y, people = visits
    folds = list(FairStratifiedKFold(**INFO, shuffle=True, random_state=0).split(X, y))
    with pytest.raises(ValueError, match=r"GroupKFold"):
        OrbisSearch(**INFO, **SEARCH_OPTIONS, cv=folds).fit(X, y, people=people)
    with pytest.raises(ValueError, match=r"people.*'a'"):
        OrbisSearch(**INFO, **SEARCH_OPTIONS).fit(X, y, people="a")
