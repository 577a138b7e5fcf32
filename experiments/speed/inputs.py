"""Seeded tables of each shape, with a rare outcome. The protected column is named `group`."""

from functools import lru_cache

import numpy as np
import pandas as pd
from scipy.special import expit

from lale_orbis import datasets

INFO = {"favorable_labels": [1], "protected_attributes": [{"feature": "group", "reference_group": [1]}]}
_FACTORS = 6


def _generate_correlated_columns(n_rows, width, rng):
    """Columns driven by a few hidden factors, plus noise of their own, as real measurements are."""
    factors = rng.normal(size=(n_rows, _FACTORS))
    return factors @ rng.normal(size=(_FACTORS, width)) / _FACTORS**0.5 + 0.3 * rng.normal(
        size=(n_rows, width)
    )


@lru_cache(maxsize=1)
def generate_table(kind, n_rows, seed=0):
    rng = np.random.default_rng(seed)
    if kind in ("mixed", "high cardinality", "many groups"):
        X, y, _ = datasets.make_loans(n_rows=n_rows, random_state=seed)
        X = X.assign(group=(X.pop("sex") == "Male").astype(int))
        X = X.fillna(X.median(numeric_only=True)).fillna("unknown")  # the peers take no missing values
        if kind == "high cardinality":
            X["postcode"] = rng.integers(n_rows // 10, size=n_rows).astype(str)
        if kind == "many groups":
            X["group"] += 2 * rng.integers(20, size=n_rows)
        y = (y == "approved").astype(int)
    else:
        width = {"wide": 500, "categorical": 12}.get(kind, 20)
        values = (
            rng.normal(size=(n_rows, width))
            if kind == "independent"
            else _generate_correlated_columns(n_rows, width, rng)
        )
        group = (rng.random(n_rows) < expit(values[:, 0])).astype(int)
        y = pd.Series(rng.random(n_rows) < expit(values[:, :4].sum(axis=1) / 2 + 0.7 * group - 3), dtype=int)
        X = pd.DataFrame(values).add_prefix("x")
        if kind == "categorical":
            X = X.apply(lambda column: pd.cut(column, 8, labels=list("abcdefgh")))
        X["group"] = group
    return (
        X,
        y.rename("y"),
        INFO | {"protected_attributes": [{"feature": "group"}]} if kind == "many groups" else INFO,
    )


def list_text_columns(X):
    return X.select_dtypes(exclude="number").columns.tolist()
