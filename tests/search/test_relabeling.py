"""The default search returns one learner on relabeled rows, which is about as accurate as a parity rule."""

import numpy as np
import pytest
from sklearn.metrics import balanced_accuracy_score

from lale_orbis import OrbisClassifier, OrbisSearch


@pytest.mark.parametrize("shares", [(0.55, 0.45), (0.4, 0.3, 0.2, 0.1)])
def test_default_winner_matches_the_parity_rule(shares, applicants, by_group, worst_ratio):
    rows, (X, y) = applicants(8000, shares=shares), applicants(40_000, seed=1, shares=shares)
    search = OrbisSearch(**by_group, random_state=0).fit(*rows)
    parity = OrbisSearch(**by_group, repairs=["parity"], random_state=0).fit(*rows)
    assert type(search.best_estimator_) is OrbisClassifier and search.best_estimator_.method == "relabel"
    assert search.verdict_ == "met" and worst_ratio(search.predict(X), X.group) >= 0.8
    assert (
        balanced_accuracy_score(y, search.predict(X)) > balanced_accuracy_score(y, parity.predict(X)) - 0.005
    )


def test_probabilities_are_calibrated_to_the_real_outcome(applicants, by_group):
    search = OrbisSearch(**by_group, random_state=0).fit(*applicants(8000))
    X, y = applicants(40_000, seed=1)
    probabilities = search.predict_proba(X)[:, 1]
    by_decile = (
        y.to_frame().assign(predicted=probabilities).groupby(probabilities.argsort().argsort() // 4000)
    )
    np.testing.assert_allclose(*by_decile.mean().T.to_numpy(), atol=0.03)


@pytest.mark.parametrize("seed", range(4))
def test_small_groups_do_not_cause_most_rows_to_be_selected(seed, applicants, by_group):
    X, y = applicants(4000, seed, shares=(0.55, 0.29, 0.045, 0.04, 0.04, 0.035))
    search = OrbisSearch(**by_group, random_state=seed).fit(X, y)
    assert search.best_.favorable_rate < 0.55
    assert search.best_.given_up < 0.04
