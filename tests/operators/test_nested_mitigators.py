"""Lale's own mitigators as the estimator of `Orbis`."""

import numpy as np
import pandas as pd
import pytest
from lale.lib import aif360
from lale.lib.sklearn import LogisticRegression

from lale_orbis import Orbis

INFO = {"favorable_labels": ["accept"], "protected_attributes": [{"feature": "sex", "reference_group": [1]}]}
NO_REPAIR = {"bias_repair_level": 0, "imbalance_repair_level": 0}


@pytest.fixture(scope="module")
def table():
    rng = np.random.default_rng(0)
    is_male, skill = rng.random(300) < 0.6, rng.normal(size=300).round(1)
    X = pd.DataFrame(
        {"sex": is_male * 1.0, "skill": skill, "proxy": (is_male + rng.normal(size=300)).round(1)}
    )
    is_accepted = 2 * skill + 2 * is_male + rng.logistic(size=300) / 2 > 1.2
    return X, pd.Series(np.where(is_accepted, "accept", "reject"), name="y")


def create_mitigator(name):
    if name in ("Redacting", "DisparateImpactRemover"):
        return getattr(aif360, name)(**INFO) >> LogisticRegression()
    return getattr(aif360, name)(estimator=LogisticRegression(), **INFO)


@pytest.mark.parametrize("name", ["Redacting", "Reweighing", "DisparateImpactRemover"])
def test_redacted_model_ignores_the_protected_column(name, table, recwarn):
    X, y = table
    trained = Orbis(estimator=create_mitigator(name), **INFO, random_state=0).fit(X, y)
    assert any("redact=False" in str(warning.message) for warning in recwarn) == (name != "Redacting")
    assert (trained.predict(X) == y).mean() > 0.7
    for rows in X.assign(sex=1 - X.sex), X.drop(columns="sex"):
        np.testing.assert_array_equal(trained.predict_score(rows), trained.predict_score(X))


@pytest.mark.parametrize("name", ["Redacting", "Reweighing", "DisparateImpactRemover"])
def test_without_redaction_or_repair_decisions_are_lales(name, table):
    X, y = table
    mitigator = create_mitigator(name)
    trained = Orbis(estimator=mitigator, **INFO, **NO_REPAIR, redact=False).fit(X, y)
    np.testing.assert_array_equal(trained.predict(X), mitigator.fit(X, y).predict(X))


def test_postprocessor_requires_the_protected_column(table):
    X, y = table
    mitigator = create_mitigator("EqOddsPostprocessing")
    with pytest.raises(ValueError, match=r"EqOddsPostprocessing.*redact=False"):
        Orbis(estimator=mitigator, **INFO).fit(X, y)
    assert (Orbis(estimator=mitigator, **INFO, redact=False).fit(X, y).predict(X) == y).mean() > 0.7
    assert mitigator.hyperparams()["favorable_labels"] == ["accept"]
