import numpy as np
import pandas as pd
import pytest
from hypothesis import settings

from lale_orbis import datasets

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def loan_table():
    """`X`, `y` and `fairness_info` for 1,500 loans with one protected attribute. Copy before mutating."""
    X, y, info = datasets.load("loans")
    return X[:1500], y[:1500], info | {"protected_attributes": info["protected_attributes"][:1]}


@pytest.fixture(scope="session")
def unseen_loans():
    """`X` and `y` for the loans that are not in `loan_table`."""
    X, y, _ = datasets.load("loans")
    return X[1500:], y[1500:]


@pytest.fixture(scope="session")
def applicants():
    """A generator of `X` and `y` in which mean `income` falls and mean `district` rises with the group index.

    `shares` are the group proportions, and `gap` is the income difference between the first and last group.
    """

    def generate_applicants(n_rows, seed=0, shares=(0.55, 0.45), gap=0.7):
        rng = np.random.default_rng(seed)
        group_index = rng.choice(len(shares), n_rows, p=shares)
        disadvantage = group_index / (len(shares) - 1)
        X = pd.DataFrame(
            {
                "group": np.array(list("ABCDEF"))[group_index],
                "income": rng.normal(size=n_rows) - gap * disadvantage,
                "debt": rng.normal(size=n_rows),
                "district": rng.normal(size=n_rows) + 1.5 * disadvantage,
                "job": rng.choice(["clerk", "cook", "nurse"], n_rows),
            }
        )
        latent_score = 1.5 * X.income - X.debt + 0.5 * (X.job == "nurse") + rng.logistic(size=n_rows)
        return X, (latent_score > 1).astype(int).rename("approved")

    return generate_applicants


@pytest.fixture(scope="session")
def by_group():
    """The `fairness_info` of `applicants`."""
    return {"favorable_labels": [1], "protected_attributes": [{"feature": "group"}]}


@pytest.fixture(scope="session")
def worst_ratio():
    """A function that computes the ratio of the lowest group selection rate to the highest."""

    def compute_worst_ratio(decisions, groups, weights=None):
        rows = pd.DataFrame({"weight": 1.0 if weights is None else weights, "favorable": decisions == 1})
        sums = rows.assign(selected=rows.weight * rows.favorable).groupby(np.asarray(groups)).sum()
        rates = sums.selected / sums.weight
        return rates.min() / rates.max()

    return compute_worst_ratio
