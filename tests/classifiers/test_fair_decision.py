import numpy as np
import pandas as pd
import pytest
from lightgbm import LGBMClassifier
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.ensemble import RandomForestClassifier
from sklearn.exceptions import NotFittedError
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import balanced_accuracy_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from sklearn.svm import LinearSVC

import lale_orbis
from lale_orbis import FairDecisionClassifier, Logistic, Orbis, OrbisClassifier, Prepare, load, save
from lale_orbis.learners import TablePreparation

NUMERIC_COLUMNS = ["income", "debt", "district"]


class OnlyProbabilities:
    def predict_proba(self, X):
        probability = 1 / (1 + np.exp(X["debt"] - 1.5 * X["income"]))
        return np.column_stack([1 - probability, probability])


class OneProbability:
    def predict_proba(self, X):
        return OnlyProbabilities().predict_proba(X)[:, 1]


class OnlyScores:
    def decision_function(self, X):
        return 600 + 40 * (1.5 * X["income"] - X["debt"])


def make_one_hot_pipeline(*columns):
    encoder = make_column_transformer((OneHotEncoder(), list(columns)), remainder="passthrough")
    return make_pipeline(encoder, LogisticRegression())


INCUMBENT_FACTORIES = {
    "probabilities": lambda X, y, info: OnlyProbabilities(),
    "one probability": lambda X, y, info: OneProbability(),
    "scores": lambda X, y, info: OnlyScores(),
    "some columns": lambda X, y, info: LogisticRegression().fit(X[NUMERIC_COLUMNS[::-1]], y),
    "margins": lambda X, y, info: LinearSVC().fit(X[NUMERIC_COLUMNS], y),
    "frozen": lambda X, y, info: FrozenEstimator(LogisticRegression().fit(X[NUMERIC_COLUMNS], y)),
    "reads the group": lambda X, y, info: make_one_hot_pipeline("group", "job").fit(X, y),
    "prepared": lambda X, y, info: make_pipeline(TablePreparation(), LogisticRegression()).fit(X, y),
    "LightGBM": lambda X, y, info: LGBMClassifier(n_estimators=30, verbose=-1, n_jobs=1).fit(
        X[NUMERIC_COLUMNS], y
    ),
    "OrbisClassifier": lambda X, y, info: OrbisClassifier(**info, method="weight").fit(X, y),
    "Lale": lambda X, y, info: (Prepare() >> Logistic()).fit(X, y),
    "Orbis": lambda X, y, info: Orbis(**info, method="weight").fit(X, y),
}


@pytest.fixture(scope="module")
def check_fair(applicants, worst_ratio):
    def check(model, convert=lambda X: X):
        X, y = applicants(20_000, seed=9)
        decisions = model.predict(convert(X))
        assert model.verdict_ == "met"
        assert worst_ratio(decisions, X.group) >= 0.8
        assert balanced_accuracy_score(y, decisions) > 0.73
        assert (model.predict(convert(X.assign(group="A"))) == decisions).all()
        score = model.decision_function(convert(X))
        assert ((score > 0) == decisions).all()
        assert (np.diff(model.predict_proba(convert(X))[np.argsort(score), 1]) >= 0).all()

    return check


@pytest.mark.parametrize("name", INCUMBENT_FACTORIES)
def test_prefit_model_gets_a_fair_rule_without_refitting(name, applicants, by_group, check_fair, monkeypatch):
    incumbent = INCUMBENT_FACTORIES[name](*applicants(1500, seed=1), by_group)
    if "fit" in vars(type(incumbent)):
        monkeypatch.setattr(type(incumbent), "fit", None)
    check_fair(
        FairDecisionClassifier(incumbent, **by_group, cv="prefit", random_state=0).fit(*applicants(4000))
    )


@pytest.mark.parametrize(
    "estimator", [None, make_one_hot_pipeline("group", "job"), make_pipeline(TablePreparation(), LinearSVC())]
)
def test_cross_validation_finds_a_fair_rule(estimator, applicants, by_group, check_fair):
    check_fair(FairDecisionClassifier(estimator, **by_group, random_state=0).fit(*applicants(4000)))


@pytest.mark.parametrize("first_column", [0, 1], ids=["with the attribute", "without it"])
def test_model_fitted_on_an_array(first_column, applicants, check_fair):
    def convert_to_array(X):
        return np.column_stack([X.group == "A", X[NUMERIC_COLUMNS]])

    (X, y), (earlier, outcomes) = applicants(4000), applicants(1500, seed=1)
    incumbent = LogisticRegression().fit(convert_to_array(earlier)[:, first_column:], outcomes)
    info = {"favorable_labels": [1], "protected_attributes": [{"feature": 0}]}
    check_fair(
        FairDecisionClassifier(incumbent, **info, cv="prefit", random_state=0).fit(convert_to_array(X), y),
        convert_to_array,
    )


@pytest.mark.parametrize("learner", [LogisticRegression(), LinearSVC()])
def test_favorable_label_that_sorts_first(learner, applicants, by_group):
    X, y = applicants(3000)
    decisions = []
    for labels, favorable in (y, 1), (y.map({1: "accept", 0: "reject"}), "accept"):
        incumbent = clone(learner).fit(X[NUMERIC_COLUMNS][:1000], labels[:1000])
        info = by_group | {"favorable_labels": [favorable]}
        model = FairDecisionClassifier(incumbent, **info, cv="prefit", random_state=0).fit(
            X[1000:], labels[1000:]
        )
        decisions.append(model.predict(X) == favorable)
    assert np.mean(decisions[0] == decisions[1]) > 0.999


@pytest.mark.filterwarnings("ignore::lale_orbis.PrivacyWarning")
@pytest.mark.parametrize("cv", [3, "prefit"])
def test_saved_model_decides_identically_without_protected_column(cv, applicants, by_group, tmp_path):
    X, y = applicants(3000)
    model = FairDecisionClassifier(
        make_one_hot_pipeline("group", "job").fit(X, y), **by_group, cv=cv, random_state=0
    ).fit(X, y)
    save(model, tmp_path / "model.skops")
    loaded = load(tmp_path / "model.skops")
    assert (loaded.decision_function(X.drop(columns="group")) == model.decision_function(X)).all()


@pytest.mark.parametrize("training_row_count", [3000, 1500], ids=["all rows", "half of the rows"])
def test_memorized_training_rows_cannot_give_met(training_row_count, applicants, by_group):
    X, y = applicants(3000)
    forest = RandomForestClassifier(20, random_state=0)
    forest.fit(X[NUMERIC_COLUMNS][:training_row_count], y[:training_row_count])
    model = FairDecisionClassifier(forest, **by_group, cv="prefit", random_state=0)
    with pytest.warns(lale_orbis.FairnessWarning, match="AUC"):
        model.fit(X, y)
    assert (model.verdict_, model.fair_shares_) == ("inconclusive", [])
    assert model.fit(*applicants(3000, seed=1)).verdict_ == "met"


def test_frozen_model_stays_fitted_through_clone(applicants, by_group):
    X, y = applicants(2000)
    model = FairDecisionClassifier(
        FrozenEstimator(LinearSVC().fit(X[NUMERIC_COLUMNS], y)), **by_group, random_state=0
    )
    assert (clone(model).fit(X, y).predict(X) == model.fit(X, y).predict(X)).all()


def test_single_threshold_is_preferred_and_can_be_required(applicants, by_group):
    unbiased = FairDecisionClassifier(OnlyScores(), **by_group, cv="prefit").fit(*applicants(4000, gap=0))
    assert (unbiased.verdict_, unbiased.estimates_groups_) == ("met", False)
    X, y = applicants(4000)
    thresholded = FairDecisionClassifier(OnlyScores(), **by_group, cv="prefit", estimate_groups=False).fit(
        X, y
    )
    scores, decisions = OnlyScores().decision_function(X), thresholded.predict(X) == 1
    assert scores[decisions].min() > scores[~decisions].max()


def test_prefit_model_is_checked_against_monotonic_cst(applicants, by_group):
    X, y = applicants(3000)
    model = FairDecisionClassifier(OnlyScores(), **by_group, cv="prefit", random_state=0)
    assert model.set_params(monotonic_cst={"income": 1, "debt": -1}).fit(X, y).estimates_groups_
    assert (model.decision_function(X.assign(income=X.income + 0.5)) >= model.decision_function(X)).all()
    with pytest.raises(ValueError, match=r"'debt'.*monotonic_cst"):
        model.set_params(monotonic_cst={"debt": 1}).fit(X, y)


def test_missing_integer_code_reaches_the_prefit_model(applicants, by_group):
    X, y = applicants(600)
    X["job"] = pd.factorize(X.job)[0]
    incumbent = LGBMClassifier(n_estimators=5, verbose=-1, n_jobs=1).fit(X[["income", "job"]], y)
    model = FairDecisionClassifier(incumbent, **by_group, cv="prefit", categorical_features=["job"]).fit(X, y)
    scores = model.decision_function(X.assign(job=X.job[1:]))
    assert np.isfinite(scores[0]) and (scores[1:] == model.decision_function(X)[1:]).all()


def test_non_finite_scores_are_counted_in_the_error(applicants, by_group):
    X, y = applicants(500)
    with pytest.raises(ValueError, match="7 rows"):
        FairDecisionClassifier(OnlyScores(), **by_group, cv="prefit").fit(X.assign(debt=X.debt[7:]), y)


def test_unusable_prefit_model_is_rejected(applicants, by_group):
    X, y = applicants(500)
    other_labels = LogisticRegression().fit(X[NUMERIC_COLUMNS], y.map({0: "no", 1: "yes"}))
    other_columns = LogisticRegression().fit(pd.DataFrame({"height": X.income}), y)
    for incumbent, error, message in [
        (LogisticRegression(), NotFittedError, "LogisticRegression"),
        (TablePreparation(), ValueError, "predict_proba or decision_function"),
        (other_labels, ValueError, "'no', 'yes'"),
        (other_columns, ValueError, "'height'"),
    ]:
        with pytest.raises(error, match=message):
            FairDecisionClassifier(incumbent, **by_group, cv="prefit").fit(X, y)
