import time

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import balanced_accuracy_score
from sklearn.pipeline import make_pipeline

from lale_orbis import compare, datasets
from lale_orbis.learners import TablePreparation

SERIAL_OPTIONS = {"n_jobs": 1, "time_limit": None, "random_state": 0}


@pytest.fixture(scope="module")
def loans():
    X, y, info = datasets.make_loans(1500)
    return X, y, info | {"protected_attributes": info["protected_attributes"][:1]}


def prepend_preparation(learner):
    return make_pipeline(TablePreparation(), learner)


class HangingClassifier(LogisticRegression):
    def fit(self, X, y, sample_weight=None):
        time.sleep(600)


class UnweightedClassifier(LogisticRegression):
    def fit(self, X, y, sample_weight=None):
        if sample_weight is not None:
            raise RuntimeError("no weights here")
        return super().fit(X, y)


class FirstColumnClassifier(LogisticRegression):
    def predict(self, X):
        return (X[:, 0] > 0).astype(int)


def test_measures_are_those_of_the_held_out_decisions():
    rng = np.random.default_rng(0)
    group = rng.choice(["a", "b", "c"], 900)
    X = pd.DataFrame({"group": group, "x": rng.normal(size=900) + (group == "a")})
    decisions = X["x"] > 0
    truth = X["x"] + rng.normal(size=900) > 0
    info = {"favorable_labels": ["hired"], "protected_attributes": [{"feature": "group"}]}
    y = np.where(truth, "hired", "rejected")
    row = compare(
        X, y, **info, estimator=FirstColumnClassifier(), methods=["unmitigated"], **SERIAL_OPTIONS
    ).iloc[0]
    rates = decisions.groupby(group).mean()
    assert row["balanced_accuracy"] == pytest.approx(balanced_accuracy_score(truth, decisions))
    assert row["accuracy"] == pytest.approx((truth == decisions).mean())
    assert row["disparate_impact"] == pytest.approx(rates.min() / rates.max())
    assert row["bound"] < row["disparate_impact"]
    assert row["verdict"] == "not met"


def test_comparison_does_not_depend_on_the_worker_count(loans):
    X, y, info = loans
    parameters = {
        "estimator": prepend_preparation(LogisticRegression()),
        "methods": ["search", "orbis", "dummy", "unmitigated", "threshold_optimizer_dp"],
        "max_evals": 4,
    }
    table = compare(X, y, **info, **parameters, **SERIAL_OPTIONS).set_index("method")
    assert table.index.tolist() == parameters["methods"]
    assert (table["status"] == "ok").all()
    assert table.loc["search", "disparate_impact"] > table.loc["unmitigated", "disparate_impact"]
    assert table.loc["dummy", ["balanced_accuracy", "verdict"]].tolist() == [0.5, "not met"]
    assert table["reads_protected"].tolist() == table["randomized"].tolist() == [False] * 4 + [True]

    parallel = compare(X, y, **info, **parameters, n_jobs=2, random_state=0).set_index("method")
    pd.testing.assert_frame_equal(parallel.drop(columns="seconds"), table.drop(columns="seconds"))


def test_failures_and_missing_libraries_keep_their_rows(loans, monkeypatch):
    X, y, info = loans
    monkeypatch.setattr("lale_orbis.baselines.mitigators.find_spec", lambda module: module != "fairlearn")
    methods = ["reweighing", "threshold_optimizer_eo", "unmitigated"]
    table = compare(
        X, y, **info, estimator=prepend_preparation(UnweightedClassifier()), methods=methods, **SERIAL_OPTIONS
    )
    assert table["status"].tolist() == ["failed", "not installed", "ok"]
    assert "RuntimeError: no weights here" in table["reason"][0]
    assert "'baselines' extra" in table["reason"][1]
    assert table["balanced_accuracy"].isna().tolist() == [True, True, False]


def test_hung_method_is_stopped_and_recorded(loans):
    X, y, info = loans
    learner = prepend_preparation(HangingClassifier())
    table = compare(X, y, **info, estimator=learner, methods=["smote"], time_limit=0.5, n_jobs=1)
    assert table["status"].tolist() == ["timed out"]
    assert table["verdict"].isna().all()


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"methods": ["smot"]}, r"methods .*\['smot'\]"),
        ({"methods": []}, r"methods .*\[\]"),
        ({"time_limit": 0}, "time_limit"),
        ({"threshold": 8}, "threshold"),
        ({"cv": 1}, "folds"),
        ({"favorable_labels": ["yes"]}, "'yes'"),
    ],
)
def test_invalid_parameters_are_rejected_before_any_fit(parameters, message, loans):
    X, y, info = loans
    with pytest.raises(ValueError, match=message):
        compare(X, y, **info | parameters)


def test_no_method_meets_the_threshold_on_noise(loans):
    X, y, info = loans
    noise, learner = np.random.default_rng(0).permutation(y), prepend_preparation(LogisticRegression())
    table = compare(
        X, noise, **info, estimator=learner, methods=["search", "orbis"], max_evals=2, **SERIAL_OPTIONS
    )
    assert table.disparate_impact.max() > 0.8 and set(table.verdict) == {"not met"}
