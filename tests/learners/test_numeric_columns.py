"""The bins of numeric columns, and monotonic constraints on bands."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lale_orbis import FairDecisionClassifier, OrbisClassifier
from lale_orbis.learners import BoostingClassifier, TablePreparation
from lale_orbis.learners.numeric_columns import NumericSummary

PEOPLE = np.repeat(np.arange(30), 50)
BANDS = ["< 1 year", "1 year", *(f"{years} years" for years in range(2, 10)), "10+ years"]
FINITE = st.floats(allow_nan=False, allow_infinity=False) | st.floats(-3, 3)


@settings(max_examples=150)
@given(st.lists(FINITE, unique=True, max_size=30), FINITE | st.just(0.0), st.lists(st.floats(), max_size=30))
def test_lookup_table_agrees_with_binary_search(edges, center, others):
    summary = NumericSummary(center=center, edges=np.sort(edges), has_missing_indicator=True)
    with np.errstate(over="ignore"):
        adjacent = [*np.nextafter(edges, np.inf), *np.nextafter(edges, -np.inf)]
    numbers = np.array([*edges, *adjacent, *others, center, 0.0, -0.0, np.nan, np.inf, -np.inf])
    expected = np.where(np.isfinite(numbers), 1 + summary.edges.searchsorted(numbers), 0)
    assert np.array_equal(summary.encode_values(numbers), expected)
    assert np.array_equal(summary.encode_values(np.resize(numbers, 6000))[: len(numbers)], expected)


def test_bins_cover_the_range_of_few_persons():
    numbers = np.random.default_rng(0).uniform(0, 100, len(PEOPLE))
    summary = TablePreparation(form="trees").fit(pd.DataFrame({"x": numbers}), people=PEOPLE).summaries_[0]
    assert np.diff([0, *summary.edges, 100]).max() < 5
    assert summary.low < 2 and summary.high > 98


def test_boosting_bins_of_a_matrix_cover_the_range_of_few_persons():
    X = np.random.default_rng(0).uniform(0, 100, (len(PEOPLE), 1))
    y = X[:, 0] > 95
    model = BoostingClassifier().fit(X, y, people=PEOPLE)
    assert np.diff([0, *model.bins_[0].edges, 100]).max() < 5
    assert pd.Series(PEOPLE).groupby(model.encode_rows(X)[:, 0]).nunique().min() >= 5
    assert model.predict([[93], [97]]).tolist() == [False, True]


@pytest.mark.parametrize("seed", range(5))
def test_bins_and_range_describe_at_least_five_persons(seed):
    rng = np.random.default_rng(seed)
    numbers = rng.normal(size=len(PEOPLE)) + 3 * rng.normal(size=30)[PEOPLE]
    numbers[PEOPLE < 2] = 999
    numbers[PEOPLE == 2] = np.nan
    preparation = TablePreparation(form="trees")
    codes = preparation.fit_transform(pd.DataFrame({"x": numbers}), people=PEOPLE).codes[:, 0]
    summary = preparation.summaries_[0]
    assert pd.Series(PEOPLE).groupby(codes).nunique().min() >= 5
    assert not summary.has_missing_indicator and not len(summary.special_codes)
    assert len(set(PEOPLE[numbers >= summary.high - 0.1])) >= 5
    assert len(set(PEOPLE[numbers <= summary.low + 0.1])) >= 5


def test_score_is_monotone_in_bands(applicants, by_group):
    X, y = applicants(1200)
    X["tenure"] = np.array(BANDS)[pd.qcut(X.income + np.sin(5 * X.income), len(BANDS), labels=False)]
    X = X.drop(columns="income")

    def compute_changes(model):
        return np.diff([model.predict_score(X.assign(tenure=band)) for band in BANDS], axis=0)

    model = OrbisClassifier(**by_group, method="weight", random_state=0)
    assert compute_changes(model.fit(X, y)).min() < 0
    changes = compute_changes(model.set_params(monotonic_cst={"tenure": 1}).fit(X, y))
    assert changes.min() >= 0 and changes.max() > 0
    wrapper = FairDecisionClassifier(model, **by_group, cv="prefit", monotonic_cst={"tenure": -1})
    with pytest.raises(ValueError, match=r"monoton.*'tenure'"):
        wrapper.fit(X, y)
    assert (
        wrapper.set_params(monotonic_cst={"tenure": 1}, confidence=0.5).fit(X, y).features_ == model.features_
    )
