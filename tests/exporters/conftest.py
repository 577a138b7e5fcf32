import numpy as np
import pandas as pd
import pytest

BANDS = ["<20%", "20%-<30%", "30%-<36%", "42", "50%-60%", ">60%", "Exempt"]
TOWNS = ["Île-de-France", "Große Straße", "ΟΔΟΣ Σοφίας", "İzmir", "New York", "None", "=1+1"]


@pytest.fixture(scope="session")
def applicants():
    """Every kind of column, each of which affects the outcome."""
    rng, row_count = np.random.default_rng(0), 3000
    sex, band, town = (
        rng.integers(2, size=row_count),
        rng.integers(7, size=row_count),
        rng.integers(7, size=row_count),
    )
    income, days = rng.normal(0.4 * sex + 3, 1), rng.integers(3000, size=row_count)
    branch, postcode, owns = (
        rng.integers(6, size=row_count),
        rng.integers(300, size=row_count),
        rng.random(row_count) < 0.4,
    )
    X = pd.DataFrame(
        {
            "sex": np.array(["f", "m"])[sex],
            "income": np.where(rng.random(row_count) < 0.05, np.nan, income),
            "months late": np.where(rng.random(row_count) < 0.05, 999_999_999, rng.poisson(3, row_count)),
            "debt": np.array(BANDS)[band],
            "town": pd.Series(np.array(TOWNS)[town]).mask(rng.random(row_count) < 0.05),
            "born": pd.Timestamp("1965-01-01") + pd.to_timedelta(days, unit="D"),
            "branch": branch,
            "postcode": [f"P{code}" for code in postcode],
            "owns": owns,
        }
    )
    latent_score = (
        income - 0.3 * band + town % 2 + days / 2000 + branch % 2 + owns + (postcode % 2) + 0.5 * sex
    )
    y = pd.Series(np.where(latent_score + rng.normal(size=row_count) > 5.5, "approved", "denied"))
    info = {
        "favorable_labels": ["approved"],
        "protected_attributes": [{"feature": "sex"}],
        "categorical_features": ["branch"],
        "keep_features": ["born"],
        "random_state": 0,
    }
    return X, y, info


@pytest.fixture(scope="session")
def new_rows(applicants):
    """With missing values, unseen categories, other spellings and numbers out of range."""
    X, rng = applicants[0][:1500].drop(columns="sex"), np.random.default_rng(1)
    unusual_values = {
        "income": 1e12,
        "months late": -4,
        "debt": "$1,000 to $2,000",
        "town": " NEW york  ",
        "postcode": "?",
    }
    X = X.assign(
        **{name: X[name].mask(rng.random(len(X)) < 0.1, value) for name, value in unusual_values.items()}
    )
    return X.mask(rng.random(X.shape) < 0.05)
