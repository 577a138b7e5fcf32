"""Tables on which a careless search says "met". The truth is measured on fresh rows."""

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import balanced_accuracy_score

from lale_orbis import (
    FairDecisionClassifier,
    FairnessWarning,
    HiddenColumnWarning,
    OrbisClassifier,
    OrbisSampler,
    OrbisSearch,
    ParityClassifier,
    audit,
)

pytestmark = pytest.mark.filterwarnings("ignore::lale_orbis.FairnessWarning", "error::RuntimeWarning")
parametrize_estimators = pytest.mark.parametrize(
    "estimator_type", [OrbisSearch, ParityClassifier, FairDecisionClassifier]
)


@parametrize_estimators
def test_each_value_outside_the_reference_group_is_constrained(estimator_type, applicants, worst_ratio):
    shares = 0.25, 0.5, 0.25  # pooled, those ahead of B and those behind it would cancel out
    info = {"favorable_labels": [1], "protected_attributes": [{"feature": "group", "reference_group": ["B"]}]}
    model = estimator_type(**info, random_state=0).fit(*applicants(8000, shares=shares))
    X, _ = applicants(40_000, 1, shares)
    assert model.verdict_ == "met"
    assert worst_ratio(model.predict(X), X.group) >= 0.8


def test_intersections_are_constrained(applicants, worst_ratio):
    def draw(n_rows, seed):
        X, y = applicants(n_rows, seed)
        sex = np.random.default_rng(seed + 10).random(n_rows) < 0.5
        return X.assign(sex=sex, group=(X.group == "A") ^ sex), y  # each attribute alone shows no gap

    info = {"favorable_labels": [1], "protected_attributes": [{"feature": "group"}, {"feature": "sex"}]}
    search, (X, _) = OrbisSearch(**info, random_state=0).fit(*draw(8000, 0)), draw(40_000, 1)
    cells = 2 * X.group + X.sex
    assert worst_ratio(search.unmitigated_estimator_.predict(X), cells) < 0.7
    assert search.verdict_ == "met" and worst_ratio(search.predict(X), cells) >= 0.8


def test_small_group_is_selected_or_named_in_a_not_met_verdict(applicants, by_group):
    X, y = applicants(4000, gap=0)
    lowest_rows = (X.income - X.debt).nsmallest(290).index[::10]
    X.loc[lowest_rows, "group"] = "C"
    search = OrbisSearch(**by_group, repairs=["none"], random_state=0).fit(X, y)
    assert search.predict(X.loc[lowest_rows]).sum() == 0
    assert search.verdict_ == "not met" and "group=C" in search.summary()
    repaired = OrbisSearch(**by_group, random_state=0).fit(X, y)
    assert repaired.verdict_ == "not met" or repaired.predict(X.loc[lowest_rows]).sum() >= 4


@parametrize_estimators
def test_survey_weights_count_in_the_ratio(estimator_type, applicants, by_group, worst_ratio):
    def draw(n_rows, seed):
        X, y = applicants(n_rows, seed, gap=0)
        return X, y, np.where((X.group == "B") & (X.income < 0), 4.0, 1.0)

    X, y, weights = draw(8000, 0)
    new, _, new_weights = draw(40_000, 1)
    unweighted, weighted = (
        estimator_type(**by_group, random_state=0).fit(X, y, given) for given in (None, weights)
    )
    assert worst_ratio(unweighted.predict(new), new.group, new_weights) < 0.7
    assert weighted.verdict_ == "met" and worst_ratio(weighted.predict(new), new.group, new_weights) >= 0.8


@pytest.mark.parametrize("estimator_type", [OrbisSearch, OrbisClassifier, FairDecisionClassifier])
def test_column_that_leaks_the_attribute_does_not_affect_scores(
    estimator_type, applicants, by_group, recwarn
):
    X, y = applicants(1500)
    X["code"] = np.where(X.group == "A", 1, 2)
    model = estimator_type(**by_group, random_state=0).fit(X, y)
    assert model.hidden_features_ == {"code": "gives group away"}
    messages = [str(warning.message) for warning in recwarn if warning.category is HiddenColumnWarning]
    assert "'code' gives group away" in (model.summary() if estimator_type is OrbisSearch else messages[0])
    assert (model.predict_score(X.assign(code=3 - X.code)) == model.predict_score(X)).all()
    kept = estimator_type(**by_group, keep_features=["code"], random_state=0).fit(X, y)
    assert "code" in kept.features_ and list(kept.kept_features_) == ["code"]


@pytest.mark.parametrize(
    "run", [lambda X, y, info: OrbisSearch(**info).fit(X, y), lambda X, y, info: audit(X, y, **info)]
)
def test_mixed_types_and_ambiguous_ranges_are_rejected(run, applicants, by_group):
    X, y = applicants(300)
    mixed = y.astype(object).mask(X.index % 2 == 0, y.astype(str))
    with pytest.raises(ValueError, match=r"labels holds both \d and the text"):
        run(X, mixed, by_group)
    with pytest.raises(ValueError, match=r"'group' holds both \d and the text"):
        run(X.assign(group=mixed[::-1].to_numpy()), y, by_group)
    ages = {"protected_attributes": [{"feature": "age", "reference_group": [25, 60]}]}
    with pytest.raises(ValueError, match=r"write \[\[25, 60\]\]"):
        run(X.assign(age=18 + X.index % 60), y, by_group | ages)


@parametrize_estimators
def test_model_that_learned_nothing_is_never_met(estimator_type, applicants, by_group):
    for seed in range(3):
        X, y = applicants(1500, seed)
        with pytest.warns(FairnessWarning, match="learned nothing"):
            model = estimator_type(**by_group, random_state=seed).fit(
                X, np.random.default_rng(seed + 9).permutation(y)
            )
        assert model.verdict_ == "not met"


def test_calendar_column_is_hidden(applicants, by_group):
    X, y = applicants(1500)
    X["applied"] = pd.date_range("2023-01-01", periods=1500, freq="8h")
    search = OrbisSearch(**by_group, random_state=0).fit(X, y)
    assert search.hidden_features_ == {"applied": "says when a row happened"}
    assert "applied" not in search.features_


def test_duplicate_records_add_no_evidence(by_group):
    rng = np.random.default_rng(0)
    X = (
        pd.DataFrame(rng.integers(5, size=(20_400, 8)))
        .add_prefix("q")
        .assign(group=rng.integers(2, size=20_400))
    )
    y = (X.q0 + X.q1 + 2 * rng.logistic(size=len(X)) > 5) * 1
    copies = np.tile(np.arange(400), 5)
    search = OrbisSearch(**by_group, random_state=0).fit(X.iloc[copies], y.iloc[copies])
    true = balanced_accuracy_score(y[400:], search.predict(X[400:]))
    assert search.best_.performance < true + 0.05
    assert "1,600 rows are duplicates" in search.summary()


@parametrize_estimators
def test_repaired_table_is_rejected_under_any_marker_name(estimator_type, applicants, by_group):
    X, y = applicants(800)
    repaired, labels = OrbisSampler(**by_group, random_state=0).fit_resample(X, y)
    with pytest.raises(ValueError, match="'generated'"):
        estimator_type(**by_group).fit(repaired.assign(generated=np.arange(len(labels)) >= 800), labels)


def test_too_few_rows_give_an_accurate_model_and_ask_for_more(applicants, by_group):
    shares = 0.03, 0.6, 0.31, 0.03, 0.03
    new, outcomes = applicants(20_000, 9, shares)
    for seed in range(3):
        search = OrbisSearch(**by_group, random_state=seed).fit(*applicants(1500, seed, shares))
        decisions, unmitigated = search.predict(new), search.unmitigated_estimator_.predict(new)
        assert (
            search.verdict_ == "inconclusive" and search.cross_validated_.sample_size.cause == "too_few_rows"
        )
        assert decisions.mean() < 0.6
        assert (
            balanced_accuracy_score(outcomes, decisions)
            > balanced_accuracy_score(outcomes, unmitigated) - 0.06
        )


@pytest.mark.parametrize("estimator_type", [OrbisSearch, FairDecisionClassifier])
@pytest.mark.parametrize("n_groups", [50, 500])
def test_many_groups(estimator_type, n_groups, applicants, by_group):
    X, y = applicants(3000)
    model = estimator_type(**by_group, random_state=0).fit(X.assign(group=X.index % n_groups), y)
    assert model.verdict_ == "inconclusive"
    assert balanced_accuracy_score(y, model.predict(X)) > 0.7


@parametrize_estimators
@pytest.mark.parametrize("n_rows", [12, 20, 40])
def test_tiny_tables(estimator_type, n_rows, applicants, by_group):
    X, _ = applicants(n_rows)
    X, y = X.assign(group=X.index % 2), (X.income > X.income.median()) * 1
    assert estimator_type(**by_group, random_state=0).fit(X, y).verdict_ != "met"


def test_folds_that_test_on_their_own_training_rows_are_rejected(applicants, by_group):
    rows = np.arange(1000)
    with pytest.raises(ValueError, match=r"^cv "):
        OrbisSearch(**by_group, cv=[(rows, rows[500:])]).fit(*applicants(1000))
