"""scikit-learn's checks of its contracts.

They fit on random tables of their own, and no one `fairness_info` suits them all. So each fair estimator is
checked inside a wrapper that infers one from the table, and the checks that need no table take
the estimators as they are.
"""

import numpy as np
import pandas as pd
import pytest
from sklearn.base import BaseEstimator, clone
from sklearn.linear_model import LogisticRegression
from sklearn.utils import estimator_checks
from sklearn.utils.validation import check_is_fitted

from lale_orbis import FairDecisionClassifier, OrbisClassifier, OrbisSampler, OrbisSearch, ParityClassifier
from lale_orbis.learners import TablePreparation
from lale_orbis.learners.averages import AverageClassifier

pytestmark = pytest.mark.filterwarnings("ignore")
INFO = {"favorable_labels": [1], "protected_attributes": [{"feature": 0, "reference_group": [[0, np.inf]]}]}
LENIENT = {"threshold": 0.01, "confidence": 0.5, "redact": False}
FAIR_ESTIMATORS = [
    OrbisSampler(**INFO),
    OrbisClassifier(LogisticRegression(), **INFO, redact=False),
    OrbisClassifier(**INFO, method="weight", redact=False),
    ParityClassifier(LogisticRegression(), **INFO, **LENIENT),
    FairDecisionClassifier(LogisticRegression(), **INFO, **LENIENT),
    OrbisSearch(LogisticRegression(), **INFO, **LENIENT, max_evals=1, n_jobs=1),
]
WEIGHT_FAILURES = {
    f"check_sample_weight_equivalence_on_{kind}_data": "A weight of 2 is not two people."
    for kind in ("dense", "sparse")
}
ARGMAX_FAILURES = {
    "check_classifiers_train": "Decisions are favorable against the rest, by a rule or a threshold, so the "
    "decided label need not have the largest probability."
}


PREDICTION_METHODS = "predict", "predict_proba", "decision_function", "score"


def infer_fairness_info(X, y):
    """The last label is favorable, and every other value of the first column is in the reference group."""
    try:
        first, labels = pd.DataFrame(np.asarray(X)).iloc[:, 0], np.asarray(y).ravel()
        values = pd.unique(first[pd.to_numeric(first, errors="coerce").notna()]).tolist()
        attribute = {"feature": 0, "reference_group": [[value, value] for value in values[::2]]}
        return {"favorable_labels": [pd.Series(labels).dropna().max()], "protected_attributes": [attribute]}
    except ValueError, TypeError, IndexError:  # The estimator reports the invalid input.
        return INFO


class WithFairnessInfo(BaseEstimator):
    """Delegate each call to an estimator with an inferred `fairness_info`."""

    def __init__(self, estimator):
        self.estimator = estimator

    def fit(self, X, y, sample_weight=None):
        seed = {"random_state": 0} | infer_fairness_info(X, y)
        self.fitted_ = clone(self.estimator).set_params(**seed).fit(X, y, sample_weight=sample_weight)
        return self

    def __getattr__(self, name):
        if name in PREDICTION_METHODS or name in ("classes_", "n_features_in_", "feature_names_in_"):
            return getattr(self._get_delegate(), name)
        raise AttributeError(name)

    def _get_delegate(self):
        return vars(self).get("fitted_", self.estimator)

    def __sklearn_is_fitted__(self):
        try:
            check_is_fitted(self._get_delegate())
        except ValueError:
            return False
        return True

    def __sklearn_tags__(self):
        return self.estimator.__sklearn_tags__()


def get_expected_failures(estimator):
    is_fair_classifier = isinstance(estimator, WithFairnessInfo) and hasattr(estimator, "predict")
    return WEIGHT_FAILURES | ARGMAX_FAILURES if is_fair_classifier else {}


@estimator_checks.parametrize_with_checks(
    [
        TablePreparation(),
        AverageClassifier([LogisticRegression(), LogisticRegression(C=0.1)]),
        *map(WithFairnessInfo, FAIR_ESTIMATORS),
    ],
    expected_failed_checks=get_expected_failures,
)
def test_common_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("estimator", FAIR_ESTIMATORS, ids=lambda estimator: type(estimator).__name__)
def test_fit_does_not_modify_parameters(estimator):
    for check in (
        estimator_checks.check_estimator_cloneable,
        estimator_checks.check_no_attributes_set_in_init,
        estimator_checks.check_get_params_invariance,
        estimator_checks.check_set_params,
        estimator_checks.check_mixin_order,
    ):
        check(type(estimator).__name__, clone(estimator))
    X, fresh = np.random.default_rng(0).normal(size=(60, 3)), clone(estimator)
    before = repr(fresh.get_params())
    assert fresh.fit(X, (X[:, 1] > 0) * 1) is fresh and repr(fresh.get_params()) == before
    assert all(
        name.endswith("_") or name.startswith("_") for name in vars(fresh).keys() - vars(estimator).keys()
    )
