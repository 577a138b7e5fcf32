import numpy as np
import pytest

from lale_orbis.learners import BoostingClassifier, LogisticClassifier, TablePreparation, logistic
from lale_orbis.learners.base import sample_by_class


@pytest.fixture(scope="module")
def rare_outcome():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(20_000, 3))
    return TablePreparation(form="trees").fit_transform(X), X[:, 0] + rng.logistic(size=len(X)) > 3


def test_sample_keeps_all_rows_of_rare_classes_and_the_class_weights():
    targets = np.repeat([0, 2, 3], [9000, 50, 950])
    rows, weights = sample_by_class(targets, np.ones(len(targets)), 1050)
    assert np.bincount(targets[rows]).tolist() == [500, 0, 50, 500]
    assert np.bincount(targets[rows], weights) / len(rows) == pytest.approx([0.9, 0, 0.005, 0.095])


def test_trees_on_a_sample_keep_the_rate_of_the_outcome(rare_outcome):
    table, y = rare_outcome
    model = BoostingClassifier(max_samples=4000, n_estimators=20).fit(table, y)
    assert model.predict_proba(table)[:, 1].mean() == pytest.approx(y.mean(), abs=0.005)


def test_warm_start_from_sample_gives_nearly_the_same_logistic_model(rare_outcome, monkeypatch):
    table, y = rare_outcome
    expected = LogisticClassifier().fit(table, y).predict_proba(table)
    monkeypatch.setattr(logistic, "_MAX_WARM_START_ROWS", 4000)
    monkeypatch.setattr(logistic, "_MIN_WARM_START_ROWS", 4000)
    assert 0 < np.abs(LogisticClassifier().fit(table, y).predict_proba(table) - expected).mean() < 0.003
