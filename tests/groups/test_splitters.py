import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.model_selection import cross_val_score

from lale_orbis import FairStratifiedKFold, OrbisClassifier, fair_stratified_train_test_split, metrics

INFO = {"favorable_labels": [1], "protected_attributes": [{"feature": "group"}]}
size_lists = st.lists(st.integers(1, 40), min_size=6, max_size=12)


def make_table(stratum_sizes):
    intersections = np.random.default_rng(0).permutation(
        np.repeat(np.arange(len(stratum_sizes)), stratum_sizes)
    )
    return pd.DataFrame({"group": intersections // 2}), intersections % 2, intersections


@given(size_lists, st.integers(2, 5), st.booleans())
def test_folds_partition_rows_and_balance_small_strata(stratum_sizes, n_splits, shuffle):
    X, y, intersections = make_table(stratum_sizes)
    folds = list(FairStratifiedKFold(**INFO, n_splits=n_splits, shuffle=shuffle, random_state=0).split(X, y))
    assert sorted(np.concatenate([test for _, test in folds])) == list(range(len(y)))
    assert all(sorted([*train, *test]) == list(range(len(y))) for train, test in folds)
    for strata in intersections, y, 0 * y:
        assert np.ptp([np.bincount(strata[test], minlength=20) for _, test in folds], axis=0).max() <= 1


@given(size_lists, st.floats(0.2, 0.8))
def test_test_set_is_stratified(stratum_sizes, test_size):
    X, y, intersections = make_table(stratum_sizes)
    X_train, X_test, _, y_test, _, test_intersections = fair_stratified_train_test_split(
        X, y, intersections, **INFO, test_size=test_size
    )
    assert len(X_test) == np.ceil(test_size * len(y)) == len(y) - len(X_train)
    assert (2 * X_test.group + y_test == test_intersections).all()
    assert (
        np.abs(
            np.bincount(test_intersections, minlength=len(stratum_sizes))
            - np.multiply(stratum_sizes, len(test_intersections) / len(y))
        ).max()
        <= 1
    )


def test_repeats_differ_and_are_reproducible():
    X, y, _ = make_table([30] * 4)
    splitter = FairStratifiedKFold(**INFO, n_repeats=2, random_state=1)
    tests = [test.tolist() for _, test in splitter.split(X, y)]
    assert len(tests) == splitter.get_n_splits() == 6
    assert tests[:3] != tests[3:]
    assert tests == [test.tolist() for _, test in splitter.split(X, y)]


def test_splitter_works_with_cross_val_score(loan_table):
    X, y, info = loan_table
    scores = cross_val_score(
        OrbisClassifier(**info), X, y, cv=FairStratifiedKFold(**info), scoring=metrics.geometric(**info)
    )
    assert len(scores) == 3
    assert scores.min() > 0.5


def test_impossible_split_is_rejected():
    X, y, _ = make_table([1] * 4)
    with pytest.raises(ValueError, match=r"4 rows.* 5"):
        next(FairStratifiedKFold(**INFO, n_splits=5).split(X, y))
    with pytest.raises(ValueError, match=r"test_size=1\.0"):
        fair_stratified_train_test_split(X, y, **INFO, test_size=1.0)


def test_misaligned_series_is_rejected():
    X, y, intersections = make_table([10] * 4)
    with pytest.raises(ValueError, match="index"):
        fair_stratified_train_test_split(X, y, pd.Series(intersections)[::-1], **INFO)
