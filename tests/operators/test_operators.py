import json
import pickle
import subprocess
import sys
from inspect import signature

import jsonschema
import lale.json_operator
import numpy as np
import pytest
from lale.lib.lale import ConcatFeatures, GridSearchCV, Hyperopt, NoOp, Project
from lale.lib.sklearn import PCA, LogisticRegression, OneHotEncoder, SimpleImputer, StandardScaler
from sklearn import linear_model, model_selection, pipeline
from sklearn.base import clone

from lale_orbis import (
    MLP,
    Boosting,
    FairDecisionClassifier,
    LinearSVM,
    Logistic,
    Orbis,
    OrbisClassifier,
    OrbisSampler,
    OrbisSearch,
    Parity,
    ParityClassifier,
    Prepare,
    default_estimators,
    load,
    save,
)
from lale_orbis.classifiers.bagging import OrbisEnsemble
from lale_orbis.learners import TablePreparation
from lale_orbis.utils.schemas import convert_to_json, get_parameter_defaults, get_parameter_schemas

for_each_operator = pytest.mark.parametrize("operator", [Orbis, Parity], ids=["Orbis", "Parity"])


@pytest.mark.parametrize(
    ("estimator", "schema"),
    [
        (OrbisSampler, "orbis"),
        (OrbisClassifier, "orbis"),
        (ParityClassifier, "parity"),
        (FairDecisionClassifier, "fair_decision"),
        (OrbisEnsemble, "bagging"),
        (OrbisSearch, "search"),
    ],
)
def test_signatures_and_docstrings_follow_the_schemas(estimator, schema):
    signature_parameters = signature(estimator).parameters
    assert set(signature_parameters) == set(get_parameter_schemas(schema)) or (
        estimator is OrbisSampler and set(signature_parameters) < set(get_parameter_schemas(schema))
    )
    for name, parameter in signature_parameters.items():
        assert convert_to_json(parameter.default) == get_parameter_defaults(schema).get(name, parameter.empty)
        assert f"\n{name} : " in estimator.__doc__


def test_lale_validates_hyperparameters(loan_table):
    with pytest.raises(jsonschema.ValidationError, match="bias_repair_level"):
        Orbis(**loan_table[2], bias_repair_level=-1)


@pytest.mark.parametrize(
    ("operator", "classifier"), [(Orbis, OrbisClassifier), (Parity, ParityClassifier)], ids=["O", "P"]
)
def test_default_operator_equals_its_classifier(operator, classifier, loan_table):
    X, y, info = loan_table
    trained, expected = (
        estimator_type(**info, random_state=0).fit(X, y) for estimator_type in (operator, classifier)
    )
    assert (trained.predict(X) == expected.predict(X)).all()
    assert trained.predict_proba(X) == pytest.approx(expected.predict_proba(X))
    assert trained.score(X, y) == expected.score(X, y)
    assert trained.features_ == expected.features_


@for_each_operator
def test_clone_pickle_json_and_printed_code_round_trip(operator, loan_table):
    X, y, info = loan_table
    info = info | {"protected_attributes": [{"feature": "age", "reference_group": [[25, float("inf")]]}]}
    original = operator(estimator=Prepare() >> Logistic(C=0.5), **info, random_state=0)
    printed = {}
    exec(original.pretty_print(), printed)
    expected = original.fit(X, y).predict(X)
    restored = lale.json_operator.from_json(json.loads(json.dumps(original.to_json())))
    for copy in clone(original), pickle.loads(pickle.dumps(original)), restored, printed["pipeline"]:
        assert (copy.fit(X, y).predict(X) == expected).all()
    trained = pickle.loads(pickle.dumps(original.fit(X, y)))
    assert (trained.predict(X) == expected).all()
    assert (trained.to_json()["state"], clone(trained).to_json()["state"]) == ("trained", "trainable")
    assert (clone(trained).fit(X, y).freeze_trained().predict(X) == expected).all()


def test_printed_code_and_json_work_in_a_fresh_process(loan_table):
    planned = Orbis(estimator=default_estimators(), **loan_table[2])
    restore = f"import lale.json_operator as j\nassert j.from_json({planned.to_json()!r}).name() == 'Orbis'\n"
    subprocess.run([sys.executable, "-c", restore + planned.pretty_print()], check=True)


def test_visualize_draws_the_nested_choice(loan_table):
    source = Orbis(estimator=default_estimators(), **loan_table[2]).visualize(ipython_display=False).source
    assert all(name in source for name in ("Orbis", "Prepare", "Boosting", "Logistic"))


@pytest.mark.parametrize("method", ["smote", "weight"])
def test_branched_learner_is_converted_and_receives_weights(method, loan_table):
    X, y, info = loan_table
    numbers = (
        Project(columns={"type": "number"})
        >> SimpleImputer()
        >> StandardScaler()
        >> (PCA(n_components=2) & NoOp)
        >> ConcatFeatures()
    )
    texts = Project(columns=["region", "housing"]) >> OneHotEncoder(handle_unknown="ignore")
    learner = (numbers & texts) >> ConcatFeatures >> LogisticRegression()
    unrepaired, repaired = (
        Orbis(estimator=learner, **info, method=method, imbalance_repair_level=level).fit(X, y)
        for level in (0, 1)
    )
    assert repaired.predict(X).tolist().count("approved") > 2 * unrepaired.predict(X).tolist().count(
        "approved"
    )
    assert b"lale." not in pickle.dumps(repaired.estimator_)


def test_operators_nest_in_pipelines_branches_and_choices(loan_table, search_options):
    X, y, info = loan_table
    orbis, parity = (operator(estimator=Prepare() >> Logistic(), **info) for operator in (Orbis, Parity))
    stacked = Project(drop_columns=["region"]) >> (orbis & parity) >> ConcatFeatures >> LogisticRegression()
    assert stacked.fit(X, y).score(X, y) > 0.85
    best = (NoOp >> (orbis | parity)).auto_configure(
        X, y, optimizer=Hyperopt, max_evals=3, show_progressbar=False, **search_options
    )
    assert search_options["scoring"](best, X, y) > 0.7


def test_classifier_as_intermediate_step(loan_table):
    X, y, info = loan_table
    learner = Prepare() >> (Logistic() & NoOp) >> ConcatFeatures >> Boosting()
    assert Orbis(estimator=learner, **info, method="weight").fit(X, y).score(X, y) > 0.8


def test_lale_hyperopt_tunes_levels_and_learner(loan_table, search_options):
    X, y, info = loan_table
    planned = Orbis(estimator=default_estimators(), **info)
    search = Hyperopt(estimator=planned, max_evals=10, show_progressbar=False, **search_options).fit(X, y)
    assert search.summary().status.tolist() == ["ok"] * 10
    trials = [search.get_pipeline(name).hyperparams() for name in search.summary().index]
    assert min(levels := [item["bias_repair_level"] for item in trials]) < 1.5 < max(levels)
    assert {item["estimator"].steps_list()[-1].name() for item in trials} == {"Logistic", "Boosting"}
    assert all(item.get("sampling_strategy", "over") == "over" for item in trials)
    assert len(set(levels)) == 10


@pytest.mark.parametrize(
    ("learner", "name"),
    [
        (Prepare() >> Logistic(), "estimator__Logistic__C"),
        (
            pipeline.make_pipeline(TablePreparation(), linear_model.LogisticRegression()),
            "estimator__logisticregression__C",
        ),
    ],
    ids=["lale", "sklearn"],
)
def test_sklearn_grid_search(learner, name, loan_table, search_options):
    X, y, info = loan_table
    grid = {"bias_repair_level": [0, 2], name: [1e-3, 1]}
    search = model_selection.GridSearchCV(
        Orbis(estimator=learner, **info, random_state=0), grid, error_score="raise", **search_options
    ).fit(X, y)
    assert len(set(search.cv_results_["mean_test_score"])) == 4


def test_lale_grid_search(loan_table, search_options):
    X, y, info = loan_table
    planned = Orbis(estimator=Prepare >> (Logistic | LinearSVM), **info)
    search = GridSearchCV(estimator=planned, lale_num_samples=1, **search_options).fit(X, y)
    assert search_options["scoring"](search.get_pipeline(), X, y) > 0.7


@pytest.mark.parametrize("learner", [Logistic, LinearSVM, Boosting, MLP], ids=lambda learner: learner.name())
def test_each_learner_works_in_a_lale_pipeline(learner, loan_table):
    X, y, _ = loan_table
    assert np.mean((Prepare() >> learner()).fit(X, y).predict(X) == y) > 0.85


@for_each_operator
def test_group_names_are_escaped_in_printed_code(operator, loan_table):
    name = "x': exit(1), \"y\\"
    by_name = {"rule": {name: [-1, 1]}} if operator is Parity else {"group_shift": {name: 1}}
    printed = {}
    exec(operator(**loan_table[2], **by_name).pretty_print(), printed)
    assert all(dict(printed["pipeline"].hyperparams()[key]) == value for key, value in by_name.items())


def test_column_names_are_escaped_in_printed_code(loan_table):
    X, y, info = loan_table
    name = "x': exit(1), \"é\\\n"
    learner = Prepare(form="linear", monotonic_cst={name: 1}) >> Logistic()
    trained = Orbis(estimator=learner, **info).fit(X.rename(columns={"income": name}), y)
    printed = {}
    exec(trained.pretty_print(), printed)
    preparation = printed["pipeline"].hyperparams()["estimator"].steps_list()[0]
    assert dict(preparation.hyperparams()["monotonic_cst"]) == {name: 1}


@pytest.mark.parametrize(
    "learner", [Prepare, Logistic, LinearSVM, Boosting, MLP], ids=lambda item: item.name()
)
def test_learner_class_paths_are_those_in_journals(learner):
    assert learner.to_json()["class"] == f"lale_orbis.operators.learners._{learner.name()}Impl"
    assert pickle.loads(pickle.dumps(learner())).impl_class is learner.impl_class


def test_orbis_passes_eligibility_text_features_and_sample_costs(applicants, by_group, tmp_path):
    X, y = applicants(400)
    X = X.assign(note=X.job + np.where(X.income > 0, " with savings", " with arrears"))
    parameters = {"eligibility": [{"feature": "debt", "values": [(-np.inf, 1)]}], "text_features": ["note"]}
    parameters |= by_group | {"method": "weight", "random_state": 0}
    costs = np.column_stack([1 + X.debt.abs(), np.ones(len(X))])
    expected = OrbisClassifier(**parameters).fit(X, y, sample_costs=costs)
    operator = lale.json_operator.from_json(Orbis(**parameters).to_json())
    save(operator.fit(X, y, sample_costs=costs), tmp_path / "model.skops")
    loaded = load(tmp_path / "model.skops")
    assert loaded.policy_.has_row_costs and not loaded.predict(X[X.debt > 1]).any()
    np.testing.assert_array_equal(loaded.predict_score(X), expected.predict_score(X))
