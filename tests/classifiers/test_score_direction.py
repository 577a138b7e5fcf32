"""`decision_function` follows `classes_`; `predict_score` is favorable above 0."""

import numpy as np
import pytest
from sklearn.metrics import get_scorer, roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.tree import DecisionTreeClassifier

import lale_orbis
from lale_orbis.datasets import make_loans
from lale_orbis.learners import TablePreparation

pytestmark = pytest.mark.filterwarnings("ignore::lale_orbis.FairnessWarning")

X, y, INFO = make_loans(600)
INFO["protected_attributes"] = INFO["protected_attributes"][:1]
MODELS = {
    "OrbisClassifier": {"method": "weight"},
    "Orbis": {"method": "weight"},
    "ParityClassifier": {},
    "FairDecisionClassifier": {"cv": 2},
    "OrbisSearch": {"max_evals": 1, "n_jobs": 1},
}


@pytest.mark.parametrize("unfavorable_label", ["denied", "Denied"], ids=["sorts_last", "sorts_first"])
@pytest.mark.parametrize("name", MODELS)
def test_score_signs_do_not_depend_on_label_order(name, unfavorable_label):
    labels = np.where(y == "approved", "approved", unfavorable_label)
    model = getattr(lale_orbis, name)(**INFO, **MODELS[name], random_state=0).fit(X, labels)
    predictions, second_class = model.predict(X), model.classes_[1]
    assert np.array_equal(model.predict_score(X) > 0, predictions == "approved")
    assert np.array_equal(model.decision_function(X) > 0, predictions == second_class)
    expected_auc = roc_auc_score(labels == second_class, model.predict_proba(X)[:, 1])
    assert get_scorer("roc_auc")(model, X, labels) == pytest.approx(expected_auc, abs=0.03)


def test_tied_scores_agree_with_predict():
    learner = make_pipeline(TablePreparation(), DecisionTreeClassifier(min_samples_leaf=2))
    model = lale_orbis.OrbisClassifier(learner, **INFO, sampling_strategy="under", random_state=0).fit(X, y)
    assert (model.predict_score(X) == 0).any()
    assert np.array_equal(model.decision_function(X) > 0, model.predict(X) == model.classes_[1])


def test_bagging_score_agrees_with_predict_on_tied_votes():
    model = lale_orbis.BaggingOrbisClassifier(**INFO, n_estimators=2, random_state=0).fit(X, y)
    assert (model.predict_proba(X) == 0.5).any()
    assert np.array_equal(model.predict_score(X) > 0, model.predict(X) == "approved")
