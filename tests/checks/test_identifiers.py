import numpy as np
import pandas as pd
import pytest

from lale_orbis import datasets
from lale_orbis.checks import check_columns


@pytest.mark.parametrize("row_count", [300, 2_000, 150_000])
def test_identifiers_are_distinguished_from_amounts(row_count):
    X, y, info = datasets.make_loans(row_count)
    rng = np.random.default_rng(0)
    identifiers = {
        "row": rng.permutation(row_count),
        "serial": 1000 + 37 * np.arange(row_count),
        "email": [f"{i}@example.invalid" for i in range(row_count)],
        "mobile": rng.integers(7 * 10**9, 8 * 10**9, row_count),
        "income_2024": rng.integers(10**8, size=row_count),
    }
    amounts = {
        "salary_id": np.sort(rng.lognormal(11, 0.5, row_count).round()),
        "skewed": (10**8 * (1 + rng.gamma(2, 0.5, row_count))).round(),
        "bell": rng.normal(5e8, 8e7, row_count).round(),
        "round": rng.integers(10**5, 10**6, row_count) * 1000,
        "related": rng.integers(10**8, 7 * 10**8, row_count) + (y == "approved") * 2 * 10**8,
        "branch_id": rng.integers(12, size=row_count),
        "applied": pd.date_range("2020-01-01", periods=row_count, freq="h"),
    }
    checks = check_columns(X[["sex", "age", "income"]].assign(**identifiers, **amounts), y, **info)
    assert (checks.identifiers, checks.doubtful) == (list(identifiers), [])


def test_ambiguous_numbers_are_doubtful():
    X, y, info = datasets.make_loans(60)
    rng = np.random.default_rng(0)
    checks = check_columns(X.assign(few=rng.integers(10**8, 10**9, 60), row=range(60)), y, **info)
    assert (checks.identifiers, checks.doubtful) == (["row"], ["few"])

    X, y, info = datasets.make_loans(1000)
    X = X.assign(growing=np.sort(rng.integers(10**8, 10**9, 1000)), rate=np.linspace(1, 5, 1000))
    assert check_columns(X, y, **info).doubtful == ["growing"]


def test_short_codes_in_small_table_are_features():
    X, y, info = datasets.make_loans(450)
    codes = np.random.default_rng(0).integers(100, 900, 450)
    X = X.assign(diagnosis=[f"V{code}" for code in codes], comment=[f"See letter {code}" for code in codes])
    assert check_columns(X, y, **info).identifiers == ["comment"]


def test_amounts_and_dates_stored_as_text_are_not_identifiers():
    X, y, info = datasets.make_loans(1000)
    amounts = pd.Series(np.random.default_rng(0).lognormal(11, 0.5, 1000))
    columns = {
        "mixed": amounts.astype(object).mask(amounts.index == 5, "n/a"),
        "currency": amounts.map("${:,.2f}".format),
        "integer": amounts.map("{:.0f}".format),
        "day": pd.date_range("2020", periods=1000).strftime("%Y-%m-%d"),
        "serial": amounts.index.astype(str),
        "account": amounts.map("{:09.0f}".format),
    }
    assert check_columns(X.assign(**columns), y, **info).identifiers == ["serial", "account"]
