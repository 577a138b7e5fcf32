import os

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

from lale_orbis import datasets
from lale_orbis.checks import (
    check_columns,
    find_calendar_columns,
    find_copies,
    find_giveaways,
    find_proxies,
    find_repair_mark,
)
from lale_orbis.groups import Groups, compute_favorable_mask

requires_data = pytest.mark.skipif(not os.environ.get("LALE_ORBIS_DATA"), reason="LALE_ORBIS_DATA is not set")


def test_leaks_are_detected_but_high_cardinality_noise_is_not():
    X, y, info = datasets.make_loans(3000)
    rng = np.random.default_rng(0)
    approved = (y == "approved").to_numpy()
    X = X.assign(
        status=np.where(approved ^ (rng.random(3000) < 0.01), "open", "closed"),
        score=approved * 4 + rng.normal(size=3000),
        rate=np.where(approved, rng.random(3000), np.nan),
        complaint=np.where(~approved & (rng.random(3000) < 0.2), "late", None),
        noise=rng.integers(1200, size=3000).astype(str),
    )
    leaks = {leak.column: leak for leak in check_columns(X, y, **info).leaks}
    assert {name: leak.through_missing for name, leak in leaks.items()} == {
        "status": False,
        "score": False,
        "rate": True,
        "complaint": True,
    }
    assert leaks["score"].auc == pytest.approx(roc_auc_score(approved, X["score"]), abs=0.01)


def test_leak_of_rare_outcome_survives_sampling():
    X, _, info = datasets.make_loans(100_000)
    y = pd.Series(np.where(np.arange(len(X)) % 4000 == 0, "approved", "denied"))
    leaks = check_columns(X.assign(payout=(y == "approved") * X["amount"]), y, **info).leaks
    assert [leak.column for leak in leaks] == ["payout"]


def test_simulated_proxies_rank_first():
    X, y, info = datasets.load("loans")
    info["protected_attributes"].append({"feature": "ethnicity"})
    proxies = check_columns(X, y, **info).proxies
    strongest = {attribute: associations[0].column for attribute, associations in proxies.items()}
    assert strongest == {"sex": "occupation", "age": "years_of_credit", "ethnicity": "region"}
    assert find_proxies(X, Groups.of(X, info["protected_attributes"])) == proxies


def test_noise_has_no_findings():
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.normal(size=(120, 40))).assign(sex=rng.integers(2, size=120), empty=np.nan)
    info = {"favorable_labels": [1], "protected_attributes": [{"feature": "sex", "reference_group": [1]}]}
    checks = check_columns(X, rng.integers(2, size=120), **info)
    assert (checks.identifiers, checks.leaks, checks.proxies) == ([], [], {"sex": []})


@requires_data
@pytest.mark.parametrize("name", datasets.names())
def test_default_datasets_have_no_findings(name):
    X, y, info = datasets.load(name)
    checks = check_columns(X, y, **info)
    assert (checks.identifiers, checks.doubtful, checks.leaks) == ([], [], [])
    for rows in X.index, X.sample(min(3000, len(X) * 3 // 4), random_state=0).index:
        frame, favorable = X.loc[rows], compute_favorable_mask(y.loc[rows], info["favorable_labels"])
        assert find_giveaways(frame, Groups.of(frame, info["protected_attributes"])) == {}
        assert find_calendar_columns(frame) == []
        assert find_copies(frame, favorable) is None
        assert find_repair_mark(frame) is None


@requires_data
@pytest.mark.parametrize(("name", "leak"), [("titanic", "boat"), ("ricci", "Combine")])
def test_known_leaks_are_detected(name, leak):
    X, y, info = datasets.load(name, "paper")
    assert check_columns(X, y, **info).leaks[0].column == leak
