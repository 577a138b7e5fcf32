"""Column selections in a learner refer to all columns of X, including redacted ones."""

import numpy as np
import pandas as pd
import pytest
from lale.lib.lale import ConcatFeatures, Project
from lale.lib.sklearn import LogisticRegression, OneHotEncoder
from sklearn import linear_model, preprocessing
from sklearn.compose import make_column_transformer
from sklearn.metrics import balanced_accuracy_score
from sklearn.pipeline import make_pipeline

from lale_orbis import BaggingOrbisClassifier, Orbis, OrbisClassifier, OrbisSearch, ParityClassifier
from lale_orbis.classifiers.redaction import choose_constant


def make_lale_learner(texts, numbers):
    encoded = Project(columns=texts) >> OneHotEncoder(handle_unknown="ignore")
    return (encoded & Project(columns=numbers)) >> ConcatFeatures >> LogisticRegression()


def make_sklearn_learner(texts, numbers):
    columns = make_column_transformer((preprocessing.OneHotEncoder(), texts), ("passthrough", numbers))
    return make_pipeline(columns, linear_model.LogisticRegression())


@pytest.mark.parametrize("make_learner", [make_lale_learner, make_sklearn_learner])
@pytest.mark.parametrize("estimator_type", [Orbis, BaggingOrbisClassifier, ParityClassifier, OrbisSearch])
def test_names_and_indices_select_the_same_columns_despite_redaction(
    estimator_type, make_learner, applicants, by_group
):
    X, y = applicants(800)
    parameters = {
        OrbisSearch: {"max_evals": 1, "n_jobs": 1},
        BaggingOrbisClassifier: {"n_estimators": 2},
    }.get(estimator_type, {})
    by_name, by_index = (
        estimator_type(estimator=make_learner(*columns), **by_group, **parameters, random_state=0).fit(X, y)
        for columns in [(["group", "job"], ["income", "debt"]), ([0, 4], [1, 2])]
    )
    decisions = by_name.predict(X)
    assert balanced_accuracy_score(y, decisions) > 0.65
    for model in by_name, by_index:
        for rows in X.assign(group="B"), X.drop(columns="group"):
            assert (model.predict(rows) == decisions).all()


def test_projection_may_drop_the_protected_column(applicants, by_group):
    X, y = applicants(500)
    learner = Project(drop_columns=["group", "job"]) >> LogisticRegression()
    assert Orbis(estimator=learner, **by_group).fit(X, y).estimator_[-1].n_features_in_ == 3


def test_array_indices_include_the_protected_column():
    X = np.random.default_rng(0).normal(size=(400, 3))
    X[:, 0] = X[:, 0] > 0
    learner = make_pipeline(make_column_transformer(("passthrough", [1])), linear_model.LogisticRegression())
    model = OrbisClassifier(learner, favorable_labels=[True], protected_attributes=[{"feature": 0}])
    assert (model.fit(X, X[:, 1] > 0).predict(X) == (X[:, 1] > 0)).mean() > 0.95


def test_constant_is_never_a_rare_value():
    assert choose_constant(pd.Series(["a"] * 5 + ["b"])) == "a"
    assert choose_constant(pd.Series(["ann@example.org"] * 4 + ["b"])) == ""
    assert choose_constant(pd.Series([1, 1, 2, 10, 11])) == 5
    assert choose_constant(pd.Series(pd.to_datetime(["2000-01-01", "2000-01-03"]))) == "2000-01-02T00:00:00"
