"""Eligibility rules combined with an incumbent's scores and with reasons."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

from lale_orbis import run_search

pytestmark = pytest.mark.filterwarnings("ignore::lale_orbis.FairnessWarning")


@pytest.fixture(scope="module")
def book():
    """The learner scores a bankruptcy favorably, although a rule excludes it."""
    rng, row_count = np.random.default_rng(0), 1200
    income, is_bankrupt = rng.normal(size=row_count).round(2), rng.random(row_count) < 0.3
    columns = {
        "sex": rng.choice(["F", "M"], row_count),
        "income": income,
        "bankrupt": np.where(is_bankrupt, "Yes", "No"),
        "old_score": income + rng.normal(size=row_count),
        "repaid": rng.random(row_count) < expit(income + is_bankrupt),
    }
    return pd.DataFrame(columns)


@pytest.fixture(scope="module")
def result(book):
    return run_search(
        book,
        target="repaid",
        favorable_labels=[True],
        protected_attributes=[{"feature": "sex"}],
        eligibility=[{"feature": "bankrupt", "values": ["No"]}],
        incumbent="old_score",
        selection_rate=0.4,
        learners=["logistic"],
        max_evals=1,
        n_jobs=1,
    )


def test_incumbent_scores_select_the_best_eligible_rows(book, result):
    rows = book.loc[result.held_out.X.index]
    expected = rows.query("bankrupt == 'No'").old_score.nlargest(round(0.4 * len(rows))).index
    assert set(rows.index[result.held_out.incumbent]) == set(expected)


def test_only_eligible_value_is_never_a_reason(book, result):
    reasons = result.model.reasons(book, top=2)
    assert reasons.eq("bankrupt").any(axis=1).equals(book.bankrupt == "Yes")
    assert reasons.reason_1.notna().equals(pd.Series(~result.model.predict(book)))
