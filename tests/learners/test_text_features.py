"""Free text in the preparation and the default learners."""

import warnings

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.compose import make_column_transformer
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline

from lale_orbis.learners import TablePreparation, UnfamiliarValuesWarning, make_learner


def make_notes(row_count, seed, class_count=2):
    """Each of 1,000 terms, whose frequencies follow Zipf's law, has a small effect on the label."""
    effects, shares = np.random.default_rng(99).normal(0, 0.4, 1000), 1 / np.arange(10, 1010)
    rng = np.random.default_rng(seed)
    terms, income = rng.choice(1000, (row_count, 20), p=shares / shares.sum()), rng.normal(size=row_count)
    latent = effects[terms].sum(axis=1) + 0.5 * income + rng.logistic(size=row_count)
    notes = [" ".join(f"term{term}" for term in row) for row in terms]
    return pd.DataFrame({"income": income, "note": notes}), pd.qcut(latent, class_count, labels=False)


def make_model(learner, form="trees"):
    return make_pipeline(TablePreparation(form=form, text_features=["note"]), make_learner(learner))


@pytest.mark.parametrize("class_count", [2, 3])
@pytest.mark.parametrize("learner", ["logistic", "boosting"])
def test_accuracy_is_near_that_of_a_tfidf_pipeline(learner, class_count):
    training, test = make_notes(2000, 0, class_count), make_notes(2000, 1, class_count)
    vectorizer = make_column_transformer((TfidfVectorizer(), "note"), remainder="passthrough")
    expected = make_pipeline(vectorizer, LogisticRegression()).fit(*training).score(*test)
    assert make_model(learner).fit(*training).score(*test) > expected - 0.025


@pytest.mark.parametrize("form", ["onehot", "linear", "trees"])
def test_features_equal_those_of_scikit_learn(form):
    X, _ = make_notes(200, 0)
    expected = TfidfVectorizer(min_df=5, sublinear_tf=True).fit_transform(X.note).toarray()
    preparation = TablePreparation(form=form, text_features=["note"])
    for output in preparation.fit_transform(X), preparation.transform(X):
        terms = np.asarray(output)[:, -expected.shape[1] :]
        assert np.asarray(output).shape == output.shape
        np.testing.assert_allclose(terms / np.linalg.norm(terms, axis=1, keepdims=True), expected, atol=1e-6)


def test_vocabulary_counts_persons_rather_than_rows():
    X = pd.DataFrame({"note": ["shared private"] * 10 + ["shared"] * 4})
    preparation = TablePreparation(text_features=["note"]).fit(X, people=[0] * 10 + [1, 2, 3, 4])
    assert preparation.summaries_[0].terms == ["shared"]


@pytest.mark.parametrize("learner", ["logistic", "boosting"])
def test_missing_and_unseen_text_score_alike_in_any_batch(learner):
    X, y = make_notes(500, 0)
    model = make_model(learner).fit(X, y)
    rows = pd.DataFrame({"income": 0.0, "note": [None, "", "unseen words", X.note[0]]})
    scores = model.decision_function(rows)
    assert scores[0] == scores[1] == scores[2] != scores[3]
    assert scores.tolist() == [model.decision_function(record)[0] for record in rows.to_dict("records")]
    assert model[0].unfamiliar(rows).note.tolist() == [True, True, True, False]
    with pytest.warns(UnfamiliarValuesWarning, match="note"):
        model.predict(X.assign(note=np.nan))


@pytest.mark.parametrize("learner", ["logistic", "boosting"])
def test_term_contributions_are_centered_and_additive(learner):
    X, y = make_notes(500, 0)
    model = make_model(learner).fit(X, y)
    table = model[0].transform(X)
    base_values, contributions = model[1].explain_terms(table)
    scores = model[1].decision_function(table)
    table.terms = sparse.csr_array(table.terms.shape)
    np.testing.assert_allclose(base_values + contributions[0, 1], scores - model[1].decision_function(table))
    assert not contributions[0, 0].any() and abs(contributions[0, 1].mean()) < 1e-6


@pytest.mark.parametrize("learner", ["logistic", "boosting"])
def test_text_without_a_shared_term_is_ignored(learner):
    X, y = make_notes(200, 0)
    model = make_model(learner).fit(X.assign(note=[f"only{row}" for row in range(200)]), y)
    assert model[0].summaries_[1].terms == []
    assert np.isfinite(model.decision_function(X)).all()


@pytest.mark.parametrize("form", ["onehot", "trees"])
@pytest.mark.parametrize("empty", [None, np.nan, "", " "])
@pytest.mark.parametrize("column", ["income", "job", "born", "note"])
def test_one_empty_field_raises_no_warning(form, column, empty):
    X = make_notes(60, 0)[0].assign(
        job=["cook", "nurse"] * 30, born=pd.date_range("1950", periods=60, freq="YS")
    )
    preparation = TablePreparation(form=form, text_features=["note"]).fit(X)
    record, other = X[30:32].to_dict("records")
    expected = np.asarray(preparation.transform(X[30:31].assign(**{column: None})))
    with warnings.catch_warnings(action="error"):
        for other_count in 0, 1, 30:
            rows = [record | {column: empty}, *[other] * other_count]
            np.testing.assert_array_equal(np.asarray(preparation.transform(rows))[:1], expected)
        np.testing.assert_array_equal(preparation.transform(record | {column: empty}), expected)
