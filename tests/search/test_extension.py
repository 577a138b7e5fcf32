"""A new repair method, rule, learner or option needs only its module, its schema and one registration."""

import json
import shutil

import numpy as np
import pytest
from sklearn.base import BaseEstimator, ClassifierMixin

from lale_orbis import Logistic, OrbisClassifier, OrbisSearch, Prepare, operators
from lale_orbis.decisions.rules import RULES, Rule
from lale_orbis.learners.steps import LEARNER_CLASSES
from lale_orbis.repair.methods import REPAIR_METHODS, RepairMethod
from lale_orbis.utils import schemas

pytestmark = pytest.mark.filterwarnings("ignore::lale_orbis.FairnessWarning")
LOGISTIC = Prepare >> Logistic


def test_search_tunes_a_new_repair_method(search_loans, loan_table, monkeypatch, request):
    copied_counts = []

    def copy_rows(resampler, pairs, rng):
        copied_counts.append(len(pairs.parents))
        return resampler.frame.take(pairs.parents[:, 0]).reset_index(drop=True)

    monkeypatch.setitem(REPAIR_METHODS, "copy", RepairMethod("copied rows added", copy_rows))
    schemas.register_choice("orbis", "method", "copy")
    request.addfinalizer(lambda: schemas.get_parameter_schemas("orbis")["method"]["enum"].remove("copy"))

    search = search_loans(LOGISTIC, repairs=["copy"])
    trials = search.trials_[search.trials_.repair == "copy"]
    assert set(trials.origin) == {"steered", "tpe"} and trials.bias_repair_level.nunique() > 2
    assert search.best_params_["method"] == "copy" and max(copied_counts) > 100
    X, y, info = loan_table
    assert (OrbisClassifier(**info, **search.best_params_).fit(X, y).predict(X) == search.predict(X)).all()


class FirstColumnClassifier(ClassifierMixin, BaseEstimator):
    def fit(self, X, y):
        self.classes_ = np.unique(y)
        return self

    def predict_proba(self, X):
        probabilities = 1 / (1 + np.exp(-np.asarray(X)[:, 0]))
        return np.column_stack([1 - probabilities, probabilities])


def test_search_selects_a_new_rule(request):
    class Interval(Rule):
        """Selects the rows whose log-odds are near 0."""

        name = "interval"
        radius: float = 0.0

        @classmethod
        def propose_rules(cls, evaluator, scores, is_monotone=False):
            return [] if is_monotone else [cls()]

        def score(self, scores):
            return self.radius - np.abs(scores.log_odds)

        def shift_threshold(self, threshold):
            return type(self)(self.radius - float(threshold))

    request.addfinalizer(lambda: RULES.pop("interval"))
    rng = np.random.default_rng(0)
    X = np.column_stack([rng.normal(size=2000), rng.integers(2, size=2000)])
    y = (np.abs(X[:, 0]) < 0.5) * 1  # a single threshold reaches a balanced accuracy of at most 0.75
    info = {"favorable_labels": [1], "protected_attributes": [{"feature": 1}]}

    search = OrbisSearch(FirstColumnClassifier(), **info, max_evals=1, n_jobs=1, random_state=0).fit(X, y)
    assert isinstance(search.best_estimator_.decision_rule_, Interval)
    assert search.best_score_ > 0.85 and (search.predict(X) == y).mean() > 0.85
    for model in OrbisClassifier(**info, **search.best_params_), search.get_pipeline():
        assert (model.fit(X, y).predict(X) == search.predict(X)).all()


def test_search_tunes_a_new_learner(search_loans, tmp_path, monkeypatch):
    depth = {
        "type": "integer",
        "minimum": 1,
        "maximumForOptimizer": 12,
        "distribution": "uniform",
        "default": 3,
    }
    schema = schemas.load_schema("logistic") | {
        "description": "A decision tree.",
        "relevantToOptimizer": ["max_depth"],
        "properties": {"max_depth": depth | {"description": "The maximum depth."}},
    }
    directory = shutil.copytree(schemas._SCHEMA_DIRECTORY, tmp_path / "schemas")
    (directory / "small_tree.json").write_text(json.dumps(schema))
    monkeypatch.setattr(schemas, "_SCHEMA_DIRECTORY", directory)
    monkeypatch.setitem(LEARNER_CLASSES, "small_tree", "sklearn.tree:DecisionTreeClassifier")

    search = search_loans(Prepare >> operators.create_learner_operator("small_tree"), repairs=["none"])
    depths = [estimator[-1].max_depth for estimator in search.cv_results_["param_estimator"]]
    assert depths[0] == 3 and len(set(depths)) > 2
    assert search.best_.learner == "SmallTree" and search.best_estimator_.estimator_[-1].tree_.node_count > 1


def test_search_passes_a_new_option_to_every_fit(loan_table, monkeypatch):
    class SearchWithOption(OrbisSearch):
        """Stands for one more constructor parameter."""

        def get_params(self, deep=True):
            parameters = OrbisSearch._get_param_names()
            return {name: getattr(self, name) for name in [*parameters, "k_neighbors"]}

    option_schema = schemas.get_parameter_schemas("orbis")["k_neighbors"]
    monkeypatch.setitem(schemas.get_parameter_schemas("search"), "k_neighbors", option_schema)
    X, y, info = loan_table

    def run_search(k_neighbors):
        search = SearchWithOption(LOGISTIC, **info, repairs=["smote"], max_evals=2, n_jobs=1, random_state=0)
        search.k_neighbors = k_neighbors
        return search.fit(X, y)

    few, many = run_search(1), run_search(25)
    assert (few.best_estimator_.k_neighbors, many.best_params_["k_neighbors"]) == (1, 25)
    assert few.best_.expected_performance != many.best_.expected_performance  # so the folds used it too
