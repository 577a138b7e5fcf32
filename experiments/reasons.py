"""Reasons of default winners: time against shap, and how often the adverse feature ranks first.

Run: python -m experiments.reasons
"""

import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import expit

from lale_orbis import OrbisSearch, datasets

from .markdown import publish_tables

TRAINING_ROWS = 3000
SHAP_ROWS = 30
MERITS = {"income": 1.2, "savings": 1.0, "tenure": 0.9, "payments": 1.1, "score": 1.0}


def applicants(n_rows, seed, gap=1.0):
    """Five merits, a column of noise, and a district. Women's income is lower by `gap`."""
    rng = np.random.default_rng(seed)
    is_woman = rng.random(n_rows) < 0.4
    X = pd.DataFrame(rng.normal(size=(n_rows, 6)), columns=[*MERITS, "noise"])
    X["income"] -= gap * is_woman
    X["district"] = np.where(rng.random(n_rows) < np.where(is_woman, 0.75, 0.25), "north", "south")
    X["sex"] = np.where(is_woman, "F", "M")
    y = (rng.random(n_rows) < expit(X[list(MERITS)] @ pd.Series(MERITS))).astype(int)
    return X, y, {"favorable_labels": [1], "protected_attributes": [{"feature": "sex"}]}


def share_named_first(model, n_rows=2000):
    """Of denied applicants who are ordinary but for one merit, the share whose first reason is that one."""
    rng = np.random.default_rng(1)
    X = applicants(n_rows, seed=1)[0]
    merits, adverse_indices = (
        rng.normal(0, 0.3, (n_rows, len(MERITS))),
        rng.integers(len(MERITS), size=n_rows),
    )
    merits[np.arange(n_rows), adverse_indices] = -2.5
    X[list(MERITS)] = merits
    is_denied = model.predict(X) == 0
    return (model.reasons(X)["reason_1"] == np.array(list(MERITS))[adverse_indices])[is_denied].mean()


def measure_cpu_seconds(function, rows):
    function(rows[:2])  # imports and compiling
    start = time.process_time()
    function(rows)
    return time.process_time() - start


def create_shap_explainer(model, X):
    """Create shap's default explainer over 100 background rows, with values encoded as integers."""
    import shap

    X = X[model.features_]
    codes, values = zip(*(pd.factorize(X[name], use_na_sentinel=False) for name in X), strict=True)

    def score(matrix):
        columns = zip(X, values, matrix.astype(int).T, strict=True)
        return model.predict_score(
            pd.DataFrame({name: categories.take(index) for name, categories, index in columns})
        )

    matrix = np.column_stack(codes).astype(float)
    explainer = shap.Explainer(score, matrix[:100], seed=0)
    return lambda rows: explainer(rows, silent=True), matrix


def build_speed_table():
    results = {}
    for name in "loans", "adult", "meps19":
        X, y, info = datasets.load(name)
        train = np.random.default_rng(0).permutation(len(y))[:TRAINING_ROWS]
        model = OrbisSearch(**info, random_state=0).fit(X.iloc[train], y.iloc[train]).best_estimator_
        explain, matrix = create_shap_explainer(model, X.iloc[train])
        row = {"Rule": model.decision_rule_.name, "Learner": type(model.steps_[-1]).__name__}
        row[f"shap, {SHAP_ROWS} rows"] = measure_cpu_seconds(explain, matrix[:SHAP_ROWS])
        for n_rows in SHAP_ROWS, 10_000, 100_000:
            rows = X.sample(n_rows, replace=True, random_state=0)
            row[f"Ours, {n_rows:,} rows"] = measure_cpu_seconds(model.contributions, rows)
        results[name] = row
    return pd.DataFrame(results).T.rename_axis("Table")


def build_first_reason_table():
    results = {}
    for gap in 0.0, 0.5, 1.0, 1.5:
        samples = [applicants(TRAINING_ROWS, seed, gap) for seed in range(10, 15)]
        models = [OrbisSearch(**info, random_state=0).fit(X, y).best_estimator_ for X, y, info in samples]
        shares = list(map(share_named_first, models))
        results[gap] = {
            "Parity rules, of 5": str(sum(model.decision_rule_.name == "parity" for model in models)),
            "Named first, mean": np.mean(shares),
            "Named first, worst": min(shares),
        }
    return pd.DataFrame(results).T.rename_axis("Gap in income")


def main():
    warnings.simplefilter("ignore")
    tables = {"first reasons": build_first_reason_table(), "speed of reasons": build_speed_table()}
    publish_tables(tables, Path(__file__).with_suffix(".md"))


if __name__ == "__main__":
    main()
