"""Programs written for Lale's Orbis and BaggingOrbisClassifier, with only the import changed."""

import json

import jsonschema
import lale.json_operator
import numpy as np
import pandas as pd
import pytest
from joblib import parallel_config
from lale.lib.lale import ConcatFeatures, Hyperopt, Project
from lale.lib.sklearn import (
    DecisionTreeClassifier,
    LogisticRegression,
    OneHotEncoder,
    SimpleImputer,
    StandardScaler,
)
from sklearn.base import clone
from sklearn.dummy import DummyClassifier
from sklearn.metrics import balanced_accuracy_score

from lale_orbis import (
    BaggingOrbisClassifier,
    LinearSVM,
    Logistic,
    Orbis,
    Prepare,
    RepairWarning,
    default_estimators,
    metrics,
)

STRATEGIES = ["over", "under", "mixed", "minimum", "maximum"]
FULL_REPAIR = {"imbalance_repair_level": 1, "bias_repair_level": 1}


def make_preparation():
    numbers = Project(columns={"type": "number"}) >> SimpleImputer() >> StandardScaler()
    texts = Project(columns={"type": "string"}) >> OneHotEncoder(handle_unknown="ignore")
    return (numbers & texts) >> ConcatFeatures


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("operator", [Orbis, BaggingOrbisClassifier], ids=["Orbis", "Bagging"])
def test_each_strategy_repairs_a_lale_learner(operator, strategy, loan_table, unseen_loans):
    X, y, info = loan_table
    learner = LogisticRegression(max_iter=1000)
    if operator is Orbis:
        parameters = {"estimator": make_preparation() >> learner, "k_neighbors": 3}
    else:
        parameters = {"preparation": make_preparation(), "estimator": learner, "n_estimators": 2}
    shared = {"replacement": True, "n_jobs": 1, "combine": "error", "redact": True, "random_state": 0}
    trained = operator(**info, **parameters, **shared, **FULL_REPAIR, sampling_strategy=strategy).fit(X, y)
    X_test, y_test = unseen_loans
    assert balanced_accuracy_score(y_test, trained.predict(X_test)) > 0.72
    assert metrics.disparate_impact(**info)(trained, X_test, y_test) > 0.6
    assert trained.predict_proba(X_test).shape == (len(X_test), len(trained.classes_))


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("method", ["smote", "weight"])
@pytest.mark.parametrize("weighted", [False, True])
def test_full_repair_balances_three_classes(strategy, method, weighted, loan_table):
    X, y, info = loan_table
    y = y.astype(str).mask((y == "denied") & (np.arange(len(y)) % 4 == 0), "referred")
    weights = {"sample_weight": np.where(y == "referred", 0.1, 0.7)} if weighted else {}
    operator = Orbis(
        estimator=DummyClassifier(), **info, **FULL_REPAIR, sampling_strategy=strategy, method=method
    )
    assert operator.fit(X, y, **weights).predict_proba(X[:1])[0] == pytest.approx([1 / 3] * 3, abs=0.01)


def test_hyperopt_can_tune_the_strategy(loan_table, search_options):
    X, y, info = loan_table
    tuned = ["sampling_strategy", "replacement", *FULL_REPAIR]
    planned = Orbis.customize_schema(relevantToOptimizer=tuned)(estimator=Prepare() >> Logistic(), **info)
    search = Hyperopt(estimator=planned, max_evals=12, show_progressbar=False, **search_options).fit(X, y)
    assert set(search.summary().status) == {"ok"}
    trials = pd.DataFrame(search.get_pipeline(name).hyperparams() for name in search.summary().index)
    assert trials.sampling_strategy.nunique() >= 4
    assert set(trials.replacement) == {False, True}


def test_bagging_can_be_configured_by_hyperopt(loan_table, search_options):
    X, y, info = loan_table
    learner = DecisionTreeClassifier | Logistic
    planned = BaggingOrbisClassifier(
        **info, preparation=Prepare, estimator=learner, n_estimators=2, sampling_strategy="under"
    )
    best = planned.auto_configure(
        X, y, optimizer=Hyperopt, max_evals=3, show_progressbar=False, **search_options
    )
    assert best.hyperparams()["sampling_strategy"] == "under"
    assert search_options["scoring"](best, X, y) > 0.6


def test_bagging_outperforms_its_members_and_is_reproducible(loan_table, unseen_loans):
    (X, y, info), (X_test, y_test) = loan_table, unseen_loans
    operator = BaggingOrbisClassifier(**info, sampling_strategy="under", random_state=0)
    trained = operator.fit(X, y)
    expected = trained.predict(X_test.drop(columns="sex"))
    member_scores = [
        balanced_accuracy_score(y_test, member.predict(X_test)) for member in trained.estimators_
    ]
    assert len(set(member_scores)) == 10
    assert balanced_accuracy_score(y_test, expected) > max(member_scores)
    restored = lale.json_operator.from_json(json.loads(json.dumps(operator.to_json())))
    with parallel_config(backend="threading"):
        for copy in restored, clone(operator).set_params(n_jobs=2):
            assert (copy.fit(X, y).predict(X_test) == expected).all()


def test_members_without_probabilities_vote_and_a_rare_label_warns_once(loan_table):
    X, y, info = loan_table
    y = y.astype(str).mask(np.arange(len(y)) == 0, "lost")
    operator = BaggingOrbisClassifier(**info, estimator=Prepare() >> LinearSVM(), n_estimators=4)
    with pytest.warns(RepairWarning) as caught:
        trained = operator.fit(X, y)
    assert sum(warning.category is RepairWarning for warning in caught) == 1
    assert trained.classes_.tolist() == ["approved", "denied", "lost"]
    assert set(trained.predict_proba(X).ravel()) == {0, 0.25, 0.5, 0.75, 1}


@pytest.mark.parametrize(
    ("invalid_parameters", "message"),
    [
        ({"bias_level": 1}, "'bias_level'.*'bias_repair_level'"),
        ({"bias_repair_level": -1}, "bias_repair_level=-1.*0.*6"),
        ({"sampling_strategy": "down"}, "sampling_strategy='down'.*'over'.*'under'"),
        ({"sampling_strategy": "minimum"}, "imbalance_repair_level=1.*bias_repair_level=1"),
        ({"random_state": "seed"}, "random_state='seed'"),
        ({"protected_attributes": ["sex"]}, r"protected_attributes=\['sex'\].*feature"),
    ],
)
@pytest.mark.parametrize("operator", [Orbis, BaggingOrbisClassifier], ids=["Orbis", "Bagging"])
def test_invalid_hyperparameter_gets_a_short_error(operator, invalid_parameters, message, loan_table):
    with pytest.raises(jsonschema.ValidationError, match=message) as caught:
        operator(estimator=default_estimators(), **loan_table[2] | invalid_parameters)
    assert len(str(caught.value)) < 500


def test_errors_name_missing_and_learner_hyperparameters():
    with pytest.raises(ValueError, match=r"Orbis.*favorable_labels.*protected_attributes"):
        Orbis()
    with pytest.raises(ValueError, match=r"Logistic.*C=-1"):
        Logistic(C=-1)
