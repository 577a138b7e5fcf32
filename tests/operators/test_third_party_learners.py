"""Third-party estimators inside a Lale pipeline."""

import pickle

import numpy as np
import pytest
from catboost import CatBoostClassifier
from lale.lib.lale import Hyperopt, Project
from lale.lib.sklearn import VotingClassifier
from lightgbm import LGBMClassifier
from sklearn.base import clone
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier
from sklearn.pipeline import make_pipeline
from xgboost import XGBClassifier

from lale_orbis import Boosting, Logistic, Orbis, OrbisClassifier, OrbisSearch, Prepare
from lale_orbis.learners import convert_to_sklearn_steps
from lale_orbis.learners.steps import clone_estimator, is_lale


def make_catboost():
    return CatBoostClassifier(
        iterations=10, cat_features=["region"], verbose=0, allow_writing_files=False, thread_count=1
    )


@pytest.fixture(
    params=[
        lambda: (Prepare, XGBClassifier(n_estimators=10, n_jobs=1)),
        lambda: (Prepare, LGBMClassifier(n_estimators=10, n_jobs=1, verbose=-1)),
        lambda: (Prepare, HistGradientBoostingClassifier(max_iter=10)),
        lambda: (Prepare, RandomForestClassifier(10, max_depth=6, class_weight={"approved": 2, "denied": 1})),
        lambda: (Project(columns=["region", "income", "credit_score"]), make_catboost()),
    ],
    ids=["XGBoost", "LightGBM", "HistGradientBoosting", "RandomForest", "CatBoost"],
)
def steps(request):
    return request.param()


@pytest.fixture
def assert_no_output(capfd, caplog):
    yield
    assert capfd.readouterr() == ("", "")
    assert caplog.text == ""


@pytest.mark.usefixtures("assert_no_output")
def test_orbis_preserves_estimator_parameters(steps, loan_table):
    X, y, info = loan_table
    preparation, estimator = steps
    learner = preparation() >> estimator if preparation is Prepare else preparation >> estimator
    operator = Orbis(estimator=learner, **info, random_state=0)
    expected = operator.fit(X, y).predict_proba(X)
    assert np.ptp(expected[:, 1]) > 0.2
    for copy in (
        clone(operator),
        pickle.loads(pickle.dumps(operator)),
        Orbis(estimator=clone(learner), **info, random_state=0),
    ):
        assert copy.fit(X, y).predict_proba(X) == pytest.approx(expected)
    printed = {}
    exec(operator.pretty_print(), printed)
    assert printed["pipeline"].fit(X, y).predict_proba(X) == pytest.approx(expected)
    for copy in learner, clone(learner):
        assert repr(convert_to_sklearn_steps(copy)[-1][1].get_params()) == repr(estimator.get_params())


@pytest.mark.usefixtures("assert_no_output")
def test_search_preserves_estimator_parameters(steps, loan_table):
    X, y, info = loan_table
    preparation, estimator = steps
    search = OrbisSearch(preparation >> estimator, **info, max_evals=3, n_jobs=1, random_state=0).fit(X, y)
    assert (clone(search.get_pipeline()).fit(X, y).predict(X) == search.predict(X)).all()
    assert type(estimator).__name__ in search.get_pipeline().pretty_print()


def test_lale_hyperopt_tunes_levels_around_a_fixed_estimator(steps, loan_table, search_options):
    X, y, info = loan_table
    planned = Orbis(estimator=steps[0] >> steps[1], **info)
    search = Hyperopt(estimator=planned, max_evals=2, show_progressbar=False, **search_options).fit(X, y)
    assert search.summary().status.tolist() == ["ok", "ok"]


def test_set_params_reaches_an_estimator_in_a_pipeline(loan_table):
    operator = Orbis(estimator=Prepare() >> XGBClassifier(n_estimators=10), **loan_table[2])
    changed = clone(operator).set_params(estimator__XGBClassifier__max_depth=2)
    learners = [
        convert_to_sklearn_steps(item.hyperparams()["estimator"])[-1][1] for item in (operator, changed)
    ]
    assert [(learner.n_estimators, learner.max_depth) for learner in learners] == [(10, None), (10, 2)]


def test_estimator_that_clone_rejects_is_copied_at_any_depth(loan_table):
    X, y, info = loan_table
    X = X[["region", "income", "sex"]]
    fitted = make_catboost().fit(X[["region", "income"]], y)
    copy = clone_estimator(OrbisClassifier(make_pipeline(fitted), **info)).estimator[0]
    assert not copy.is_fitted()
    assert copy.get_params() == fitted.get_params()
    assert len(Orbis(estimator=fitted, **info).fit(X, y).predict(X)) == len(X)


def test_operators_in_a_list_are_converted(loan_table):
    voters = [("linear", Prepare() >> Logistic()), ("trees", Prepare() >> Boosting())]
    ((_, voting),) = convert_to_sklearn_steps(VotingClassifier(estimators=voters))
    assert not any(is_lale(step) for _, voter in voting.estimators for step in voter)
    ((_, inner),) = convert_to_sklearn_steps(Orbis(estimator=Prepare() >> Logistic(), **loan_table[2]))
    assert type(inner) is OrbisClassifier
